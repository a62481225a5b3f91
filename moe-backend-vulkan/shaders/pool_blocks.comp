#version 460
// PoolBlocks: a thread per row and channel. A row that ends a block pools its entry from the rows before it. A
// sequence's first row makes the entries that need the state, and then the next state, so none races for it.
#include "common.glsl"
#include "recurrence.glsl"

Ptr values = next_ptr(), scores = next_ptr(), bias = next_ptr(), slots = next_ptr();
Ptr result = next_ptr(), entry_slots = next_ptr(), entry_positions = next_ptr();
uint width = next_uint(), pieces = next_uint(), ratio = next_uint(), stride = next_uint();

uint row = (workgroup * THREADS + thread) / width, channel = (workgroup * THREADS + thread) % width;

// The largest score, the sum of weights and the weighted sum of the pool that takes piece `piece` of block `block`,
// after `count` rows of the run. Blocks count from the run's first.
vec3 pooled(Run run, uint block, uint piece, uint count) {
    vec3 pool = vec3(0);
    uint lead = run.position % ratio, held = 3 * ((piece - block) * width + channel);
    if (block <= piece) pool = vec3(remembered(run, held), remembered(run, held + 1), remembered(run, held + 2));
    for (uint place = block <= piece ? lead : (block - piece) * ratio; place < lead + count; place++) {
        uint col = (piece + place / ratio - block) * width + channel;
        uint index = (run.first + place - lead) * pieces * width + col;
        float score = load(scores, index) + load(bias, place % ratio * pieces * width + col);
        float before = pool.y == 0 ? -INFINITY : pool.x, peak = max(score, before);
        pool = vec3(peak, pool.yz * exp(before - peak) + exp(score - peak) * vec2(1, load(values, index)));
    }
    return pool;
}

void place_entry() {
    uint position = load_uint(positions, row), slot = load_uint(slots, row);
    store_uint(entry_slots, row, position % ratio == ratio - 1 && slot != NONE ? slot / stride : NONE);
    store_uint(entry_positions, row, position - position % ratio);
}

void main() {
    if (row >= rows) return;
    if (channel == 0) place_entry();
    Run run = run_of(sequence_of(starts, sequences, row));
    uint offset = row - run.first, lead = run.position % ratio;
    bool is_kept = offset < run.count && run.state != 0, ends_block = (lead + offset + 1) % ratio == 0;
    if (!is_kept || !ends_block) store(result, row * width + channel, 0);
    if (!is_kept) return;

    uint own = (lead + offset) / ratio, ended = (lead + run.count) / ratio;
    uint end = offset == 0 ? min(pieces, ended) : own + uint(ends_block && own >= pieces);
    for (uint block = own; block < end; block++) {
        uint count = (block + 1) * ratio - lead;
        vec3 pool = pooled(run, block, pieces - 1, count);
        store(result, (run.first + count - 1) * width + channel, pool.z / pool.y);
    }
    // Pools move up by a piece a block, so the last goes first.
    for (uint piece = pieces - 1; piece < pieces && offset == 0; piece--) {
        vec3 pool = pooled(run, ended, piece, run.count);
        UNROLLED(i, 3) remember(run, 3 * (piece * width + channel) + i, pool[i]);
    }
}
