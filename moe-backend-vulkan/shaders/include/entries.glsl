// A cache with one entry for each block of `ratio` tokens, and the page table that it goes by.

// In place of a slot that is out of range.
const uint ZEROS = NONE - 1;

struct Entries { Ptr cache, table; uint cache_pages, table_width, ratio, stride; };

Entries next_entries() { return Entries(next_ptr(), next_ptr(), next_uint(), next_uint(), next_uint(), next_uint()); }

uint visible(Entries entries, uint position) {
    return min(min(position, NONE - 1) + 1, entries.table_width * PAGE) / entries.ratio;
}

CacheRow entry_at(Ptr cache, uint width, uint slot) { return cache_row(cache, 1, width, slot / PAGE, 0, slot % PAGE); }

// The slot of a visible entry, or ZEROS.
uint entry_slot(Entries entries, uint sequence, uint entry) {
    uint last = (entry + 1) * entries.ratio - 1, each = PAGE / entries.stride;
    uint page = load_uint(entries.table, sequence * entries.table_width + last / PAGE);
    return page / entries.stride < entries.cache_pages ? page * each + last % PAGE / entries.stride : ZEROS;
}
