#version 460
// Attention on cooperative matrices: a workgroup per cache head, CHANNELS of its values, and QUERIES queries of one
// sequence.
#include "common.glsl"
#include "matrix.glsl"
#include "attention.glsl"
#include "attend_tiles.glsl"
#include "ragged.glsl"

const uint PARTS = VALUE_WIDTH / CHANNELS;

uint cache_head_id = workgroup % cache_heads;
Tile tile;
// Those of the tile's first query, of its last, and of the thread's own.
uvec2 first_span, last_span, span;
uint round_start, page, next_page;

uint row_of_query(uint query) { return (tile.first + min(query, tile.count - 1)) / heads_each; }
uint position_of(uint round, uint key) { return (first_span.x / KEYS + round) * KEYS + key; }

void begin_round(uint round) {
    round_start = position_of(round, 0);
    page = next_page;
    next_page = page_of(tile.run, (round_start + KEYS) / PAGE);
}

// Keys that no query sees become zeros, because a mass of zero would not hide a NaN.
bool is_stored(uint key) {
    return page < cache_pages && round_start + key >= first_span.x && round_start + key <= last_span.y;
}

CacheRow row_at(Ptr cache, uint stride, uint key) {
    return cache_row(cache, cache_heads, stride, page, cache_head_id, round_start % PAGE + key);
}

bool hides_any(uint round) {
    return position_of(round, 0) < last_span.x || position_of(round, KEYS - 1) > first_span.y;
}

bool hides(uint round, uint key) { return position_of(round, key) - span.x > span.y - span.x; }

void main() {
    // The last tiles see the most pages, so they start first.
    uint last_slot = rows * heads_each / QUERIES + sequences;
    tile = find_tile(starts, sequences, rows, heads_each, QUERIES, last_slot - workgroup / cache_heads / PARTS);
    if (tile.count == 0) return;
    first_span = span_of(row_of_query(0));
    last_span = span_of(row_of_query(QUERIES));
    span = span_of(row_of_query(query));
    next_page = page_of(tile.run, first_span.x / PAGE);
    uint rounds = max(last_span.y, first_span.x) / KEYS - first_span.x / KEYS + 1;
    uint head = cache_head_id * heads_each + (tile.first + query) % heads_each;
    attend(rounds, row_of_query(query), head, query < tile.count, workgroup / cache_heads % PARTS * CHANNELS);
}
