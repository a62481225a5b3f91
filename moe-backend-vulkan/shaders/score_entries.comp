#version 460
// The first half of SelectEntries: the sort key of each entry's score. Four threads share out an entry's heads.
#include "common.glsl"
#include "team.glsl"
#include "function.glsl"
#include "cache.glsl"
#include "entries.glsl"
#include "sequence.glsl"

// Heads for which a thread reads an entry once.
layout(constant_id = 5) const uint BATCH = 1;

Entries entries = next_entries();
Ptr positions = next_ptr(), ranks = next_ptr();
uint first_row = next_uint(), room = next_uint(), k = next_uint();
Ptr queries = next_ptr(), weights = next_ptr(), starts = next_ptr();
uint sequences = next_uint(), heads = next_uint(), width = next_uint();

void main() {
    uint parts = ceil_div(room, THREADS / 4), row = first_row + workgroup / parts;
    uint first_entry = workgroup % parts * (THREADS / 4), count = visible(entries, load_uint(positions, row));
    // If all are chosen, none needs a score.
    if (count <= k || first_entry >= count) return;
    uint entry = min(first_entry + thread / 4, count - 1);
    uint slot = entry_slot(entries, sequence_of(starts, sequences, row), entry);
    CacheRow key = cache_row(entries.cache, 1, width, slot / PAGE, 0, slot % PAGE);
    float score = 0;
    for (uint first = thread % 4 * BATCH; first < heads && slot != ZEROS; first += 4 * BATCH) {
        float products[BATCH];
        UNROLLED(i, BATCH) products[i] = 0;
        for (uint quad = 0; 4 * quad < width; quad++) {
            vec4 channels = cached4(key, quad, width);
            UNROLLED(i, BATCH) {
                Ptr query = row_of(queries, row * heads + min(first + i, heads - 1), width);
                products[i] += dot(channels, load4(query, quad, width));
            }
        }
        UNROLLED(i, BATCH) if (first + i < heads) {
            score += load(weights, row * heads + first + i) * (products[i] > 0 ? products[i] : 0);
        }
    }
    score = team_sum(score, 4);
    if (thread % 4 == 0 && first_entry + thread / 4 < count) {
        store_uint(ranks, workgroup / parts * room + entry, sort_key(score));
    }
}
