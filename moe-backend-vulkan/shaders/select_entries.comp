#version 460
// The second half of SelectEntries: a workgroup per row finds the k-th best key a byte at a time, then lists the
// entries that reach it. There is a thread for each value of a byte.
#include "common.glsl"
#include "team.glsl"
#include "function.glsl"
#include "cache.glsl"
#include "entries.glsl"

Entries entries = next_entries();
Ptr positions = next_ptr(), all_ranks = next_ptr();
uint first_row = next_uint(), room = next_uint(), k = next_uint();
Ptr all_ids = next_ptr();

Ptr ranks = row_of(all_ranks, workgroup, room), ids = row_of(all_ids, first_row + workgroup, k);

shared uint counts[THREADS];
// The lowest key that is chosen, as far as it is known, and how many of the entries that match it are.
shared uvec2 cut;

void main() {
    uint count = visible(entries, load_uint(positions, first_row + workgroup));
    if (count <= k) {
        STRIDED(i, k) store_uint(ids, i, i < count ? i : NONE);
        return;
    }
    uvec2 known = uvec2(0, k);
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[thread] = 0;
        barrier();
        STRIDED(i, count) {
            uint digit = (load_uint(ranks, i) ^ known.x) >> shift;
            if (digit < 256) atomicAdd(counts[255 - digit], 1);
        }
        barrier();
        uint own = counts[thread], above = workgroup_scan(own).x;
        if (above < known.y && known.y <= above + own) cut = uvec2(known.x | 255 - thread << shift, known.y - above);
        barrier();
        known = cut;
    }
    uint each = ceil_div(count, THREADS), first = thread * each, end = min(first + each, count), better = 0, ties = 0;
    for (uint i = first; i < end; i++) {
        better += uint(load_uint(ranks, i) > known.x);
        ties += uint(load_uint(ranks, i) == known.x);
    }
    ties = workgroup_scan(ties).x;
    uint place = workgroup_scan(better).x + min(ties, known.y);
    for (uint i = first; i < end; i++) {
        uint rank = load_uint(ranks, i);
        if (rank > known.x || rank == known.x && ties++ < known.y) store_uint(ids, place++, i);
    }
}
