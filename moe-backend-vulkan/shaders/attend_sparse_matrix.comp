#version 460
// SparseAttention on cooperative matrices. Only the heads of one row share keys, so the subgroups of that row's
// workgroups each take SIDE of its heads and CHANNELS of their values.
#include "common.glsl"
#include "matrix.glsl"
#include "attention.glsl"
#include "attend_tiles.glsl"
#include "listing.glsl"

const uint PARTS = VALUE_WIDTH / CHANNELS;
// Slots are looked up this many at a time, while the last batch is still in use.
const uint BATCH = 128;

shared uint batch_slots[2 * BATCH];
uint round_start;

uint slot_of(uint place) { return batch_slots[place % (2 * BATCH)]; }

void begin_round(uint round) {
    round_start = round * KEYS;
    keys = cache_at(round_start);
    if (round_start % BATCH != 0) return;
    STRIDED(i, BATCH) batch_slots[round_start % (2 * BATCH) + i] = slot_at(round_start + i);
    barrier();
}

bool is_stored(uint key) { return slot_of(round_start + key) < ZEROS; }
CacheRow row_at(Ptr cache, uint stride, uint key) { return entry_at(cache, stride, slot_of(round_start + key)); }
bool hides(uint round, uint key) { return slot_of(round * KEYS + key) == NONE; }

bool hides_any(uint round) {
    bool any = false;
    for (uint key = gl_SubgroupInvocationID; key < KEYS; key += SUBGROUP) any = any || hides(round, key);
    return subgroupAny(any);
}

void main() {
    uint each = ceil_div(ceil_div(heads, SIDE) * PARTS, SUBGROUPS), row = workgroup / each;
    uint task = workgroup % each * SUBGROUPS + gl_SubgroupID, head = task / PARTS * SIDE + query % SIDE;
    attend(start_listing(row, KEYS), row, min(head, heads - 1), head < heads, task % PARTS * CHANNELS);
}
