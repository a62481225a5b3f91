#version 460
// The first half of SelectEntries: the sort key of each entry's score. A workgroup stages ENTRIES entries of one row,
// some channels at a time, and a thread multiplies a few of them with a few heads.
#include "common.glsl"
#include "team.glsl"
#include "function.glsl"
#include "cache.glsl"
#include "entries.glsl"
#include "sequence.glsl"

layout(constant_id = 5) const uint OWN_HEADS = 1;

// Threads with the same heads, and the entries that each has.
const uint LANES = 32, OWN_ENTRIES = 4, ENTRIES = LANES * OWN_ENTRIES, TEAMS = THREADS / LANES;
// Of an entry at a time. The padding keeps entries on different banks.
const uint QUADS = 8, STRIDE = QUADS + 1, LOADS = ENTRIES * QUADS / THREADS;

Entries entries = next_entries();
Ptr positions = next_ptr(), ranks = next_ptr();
uint first_row = next_uint(), room = next_uint(), k = next_uint();
Ptr queries = next_ptr(), weights = next_ptr(), starts = next_ptr();
uint sequences = next_uint(), heads = next_uint(), width = next_uint();

uint parts = ceil_div(room, ENTRIES), row = first_row + workgroup / parts, first_entry = workgroup % parts * ENTRIES;
uint team = thread / LANES, lane = thread % LANES, slots[LOADS];

shared vec4 staged[ENTRIES * STRIDE];
shared float team_scores[TEAMS * ENTRIES];

void stage(uint first_quad) {
    uint quad = first_quad + thread % QUADS;
    uvec4 held[LOADS];
    UNROLLED(i, LOADS) {
        held[i] = uvec4(0);
        if (slots[i] < ZEROS && 4 * quad < width) {
            held[i] = cached_bits(entry_at(entries.cache, width, slots[i]), quad, width);
        }
    }
    barrier();
    UNROLLED(i, LOADS) staged[(i * THREADS + thread) / QUADS * STRIDE + thread % QUADS] = from_bits(held[i]);
    barrier();
}

// Those of the thread's entries, from its heads. Heads past the last repeat it and add nothing.
vec4 scores_from(uint first_head) {
    vec4 products[OWN_HEADS], scores = vec4(0);
    UNROLLED(h, OWN_HEADS) products[h] = vec4(0);
    for (uint first_quad = 0; 4 * first_quad < width; first_quad += QUADS) {
        stage(first_quad);
        for (uint quad = 0; quad < min(QUADS, ceil_div(width, 4) - first_quad); quad++) {
            vec4 own[OWN_ENTRIES];
            UNROLLED(i, OWN_ENTRIES) own[i] = staged[(i * LANES + lane) * STRIDE + quad];
            UNROLLED(h, OWN_HEADS) {
                Ptr source = row_of(queries, row * heads + min(first_head + h, heads - 1), width);
                vec4 query = ALIGNED ? uintBitsToFloat(load_quad(source, first_quad + quad))
                    : load4(source, first_quad + quad, width);
                UNROLLED(i, OWN_ENTRIES) UNROLLED(j, 4) products[h][i] = fma(own[i][j], query[j], products[h][i]);
            }
        }
    }
    UNROLLED(h, OWN_HEADS) if (first_head + h < heads) {
        scores += load(weights, row * heads + first_head + h)
            * mix(vec4(0), products[h], greaterThan(products[h], vec4(0)));
    }
    return scores;
}

void main() {
    uint count = visible(entries, load_uint(positions, row)), sequence = sequence_of(starts, sequences, row);
    // If all are chosen, none needs a score.
    if (count <= k || first_entry >= count) return;
    UNROLLED(i, LOADS) {
        slots[i] = entry_slot(entries, sequence, min(first_entry + (i * THREADS + thread) / QUADS, count - 1));
    }
    vec4 scores = vec4(0);
    for (uint first = 0; first < heads; first += TEAMS * OWN_HEADS) scores += scores_from(first + team * OWN_HEADS);
    UNROLLED(i, OWN_ENTRIES) team_scores[team * ENTRIES + i * LANES + lane] = scores[i];
    barrier();
    if (thread >= ENTRIES || first_entry + thread >= count) return;
    float score = 0;
    UNROLLED(i, TEAMS) score += team_scores[i * ENTRIES + thread];
    store_uint(ranks, workgroup / parts * room + first_entry + thread, sort_key(score));
}
