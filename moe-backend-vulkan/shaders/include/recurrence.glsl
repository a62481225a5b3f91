// Where a sequence's rows and its state are.

#include "sequence.glsl"

Ptr starts = next_ptr(), positions = next_ptr(), state_slots = next_ptr(), states = next_ptr();
uint rows = next_uint(), sequences = next_uint(), state_count = next_uint(), state_size = next_uint();

// `count` rows from row `first`, which is at `position`. Without a slot, `state` is zero.
struct Run { uint first, count, position; Ptr state; };

Run run_of(uint sequence) {
    if (sequence >= sequences) return Run(0, 0, 0, Ptr(0));
    uint first = min(load_uint(starts, sequence), rows), end = clamp(load_uint(starts, sequence + 1), first, rows);
    uint slot = load_uint(state_slots, sequence), position = first < end ? load_uint(positions, first) : 0;
    return Run(first, end - first, position, slot < state_count ? row_of(states, slot, state_size) : Ptr(0));
}

layout(buffer_reference, buffer_reference_align = 4) buffer StateAt { float value; };

// A value of the state before the run's first row.
float remembered(Run run, uint index) { return run.position == 0 ? 0 : StateAt(run.state + Ptr(index) * 4).value; }

void remember(Run run, uint index, float value) { StateAt(run.state + Ptr(index) * 4).value = value; }
