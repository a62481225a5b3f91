// The keys of one row of a SparseAttention: rounds of the chosen entries, then rounds of the recent ones.

#include "entries.glsl"
#include "sequence.glsl"

Entries entries = next_entries(), recent = next_entries();
Ptr chosen = next_ptr();
uint chosen_each = next_uint(), recent_window = next_uint();

// `listed` entries are looked at, and take `listed_places` places: whole rounds.
struct Listing { uint row, sequence, seen, listed, listed_places, recent_first, recent_count; };

Listing listing;

// Returns the number of rounds.
uint start_listing(uint row, uint round_keys) {
    uint position = load_uint(positions, row), seen = visible(entries, position);
    uint listed = chosen == 0 ? seen : chosen_each;
    uint recent_end = recent.cache == 0 ? 0 : visible(recent, position), recent_count = min(recent_end, recent_window);
    uint sequence = sequence_of(starts, sequences, row), rounds = ceil_div(listed, round_keys);
    listing = Listing(row, sequence, seen, listed, rounds * round_keys, recent_end - recent_count, recent_count);
    return rounds + ceil_div(recent_count, round_keys);
}

Ptr cache_at(uint place) { return place < listing.listed_places ? entries.cache : recent.cache; }

// The slot of a key, or ZEROS. NONE if it does not count.
uint slot_at(uint place) {
    if (place >= listing.listed) {
        uint index = place - listing.listed_places;
        return index < listing.recent_count ? entry_slot(recent, listing.sequence, listing.recent_first + index) : NONE;
    }
    uint entry = chosen == 0 ? place : load_uint(chosen, listing.row * chosen_each + place);
    return entry < listing.seen ? entry_slot(entries, listing.sequence, entry) : NONE;
}
