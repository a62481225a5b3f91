#version 460
// SparseAttention: rounds of the chosen entries, then rounds of the recent ones.
#include "common.glsl"
#include "attention.glsl"
#include "attend_rows.glsl"
#include "entries.glsl"

Entries entries = next_entries(), recent = next_entries();
Ptr chosen = next_ptr();
uint chosen_each = next_uint(), recent_window = next_uint();

uint sequence, seen, listed, recent_first, recent_end;

// The slot of each key, or ZEROS. NONE if it does not count.
shared uint round_slots[PAGE];

uint listed_slot(uint index) {
    uint entry = index >= listed ? NONE : chosen == 0 ? index : load_uint(chosen, row * chosen_each + index);
    return entry < seen ? entry_slot(entries, sequence, entry) : NONE;
}

uint recent_slot(uint index) {
    return index < recent_end - recent_first ? entry_slot(recent, sequence, recent_first + index) : NONE;
}

void fill_vectors() { load_queries(); }

void begin_round(uint round) {
    uint listed_rounds = ceil_div(listed, PAGE);
    keys = values = round < listed_rounds ? entries.cache : recent.cache;
    barrier();
    if (thread < PAGE) {
        uint index = round * PAGE + thread;
        round_slots[thread] = round < listed_rounds ? listed_slot(index) : recent_slot(index - listed_rounds * PAGE);
    }
    barrier();
}

bool counts(uint place) { return round_slots[place] != NONE; }
bool is_stored(uint place) { return round_slots[place] < ZEROS; }

CacheRow row_at(Ptr cache, uint stride, uint place) {
    return cache_row(cache, 1, stride, round_slots[place] / PAGE, 0, round_slots[place] % PAGE);
}

float bias_at(uint head, uint place) { return 0; }

void main() {
    uint position = load_uint(positions, row);
    sequence = sequence_of(starts, sequences, row);
    seen = visible(entries, position);
    listed = chosen == 0 ? seen : chosen_each;
    recent_end = recent.cache == 0 ? 0 : visible(recent, position);
    recent_first = recent_end - min(recent_end, recent_window);
    uint rounds = ceil_div(listed, PAGE) + ceil_div(recent_end - recent_first, PAGE);
    if (has_share(rounds)) attend(rounds);
}
