#version 460
// CausalConv: a thread per row and channel. A sequence's first row does all that needs the state, so none races for it.
#include "common.glsl"
#include "recurrence.glsl"

Ptr x = next_ptr(), taps = next_ptr(), result = next_ptr();
uint channels = next_uint(), kept = next_uint();

uint row = (workgroup * THREADS + thread) / channels, channel = (workgroup * THREADS + thread) % channels;

// Input `index` of the `kept` that the state holds followed by the run's own.
float input_at(Run run, uint index) {
    if (index < kept) return remembered(run, index * channels + channel);
    return load(x, (run.first + index - kept) * channels + channel);
}

void main() {
    if (row >= rows) return;
    Run run = run_of(sequence_of(starts, sequences, row));
    uint offset = row - run.first;
    if (offset >= run.count || run.state == 0) {
        store(result, row * channels + channel, 0);
        return;
    }
    uint end = offset == 0 ? min(kept, run.count) : offset < kept ? offset : offset + 1;
    for (uint at = offset; at < end; at++) {
        float sum = 0;
        for (uint tap = 0; tap <= kept; tap++) sum += load(taps, tap * channels + channel) * input_at(run, at + tap);
        store(result, (run.first + at) * channels + channel, sum);
    }
    for (uint i = 0; i < kept && offset == 0; i++) remember(run, i * channels + channel, input_at(run, run.count + i));
}
