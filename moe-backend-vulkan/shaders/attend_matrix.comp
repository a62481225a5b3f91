#version 460
// Attention on cooperative matrices: a workgroup per cache head, CHANNELS of its values, and SIDE queries of one
// sequence for each subgroup.
//
// Only shared memory tells which row an element of a fragment is in, so the softmax seldom asks. Masses are relative to
// a score near their row's best, which moves only when another is far above it. All else goes element by element.
#include "common.glsl"
#include "matrix.glsl"
#include "attention.glsl"
#include "ragged.glsl"

// Keys in a round. They divide a page.
layout(constant_id = 10) const uint KEYS = 64;
layout(constant_id = 11) const uint CHANNELS = 64;

const uint QUERIES = SUBGROUPS * SIDE;
// Scores are in bits. One may be this far above its row's reference, and its mass is still far within f16.
const float LOG2_E = 1.44269504, SLACK = 8;
// A unit of staging is a uvec4 of eight f16. The padding keeps rows on different banks.
const uint KEY_ROW = KEY_WIDTH / 8 + 1, VALUE_ROW = CHANNELS / 8 + 1, SQUARE_ROW = FULL_QUADS + 1;
const uint LOADS = (KEYS * (KEY_WIDTH > CHANNELS ? KEY_WIDTH : CHANNELS) / 8 + THREADS - 1) / THREADS;
// The quads of a row of a fragment that each of its threads takes.
const uint OWN_QUADS = FULL_QUADS * SIDE / SUBGROUP;

shared uvec4 staged_keys[KEYS * KEY_ROW], staged_values[KEYS * VALUE_ROW];
// For each subgroup, room to take one fragment apart or to make one.
shared uvec4 squares[QUERIES * SQUARE_ROW];
// The last round in which a score was far above. Subgroups act on it together, because lavapipe counts their barriers
// as the workgroup's.
shared uint last_rise;

uint cache_head_id = workgroup % cache_heads, task = workgroup / cache_heads / (VALUE_WIDTH / CHANNELS);
uint first_channel = workgroup / cache_heads % (VALUE_WIDTH / CHANNELS) * CHANNELS;
uint query = gl_SubgroupID * SIDE + thread % SIDE, first_quad = gl_SubgroupInvocationID / SIDE * OWN_QUADS;
uint square = gl_SubgroupID * SIDE * SQUARE_ROW, own_row = query * SQUARE_ROW;
uvec4 held[LOADS];
// The thread's part of its query's row of the fragment that is taken apart or put together.
vec4 own[OWN_QUADS];
Tile tile;
uvec2 tile_span;

uint token_of(uint query) { return (tile.first + min(query, tile.count - 1)) / heads_each; }
uint head_of(uint query) { return cache_head_id * heads_each + (tile.first + query) % heads_each; }

vec4 saturated(vec4 values) {
    UNROLLED(i, 4) values[i] = keep_between(values[i], -F16_MAX, F16_MAX);
    return values;
}

// Rows that no query sees become zeros, because a mass of zero would not hide a NaN.
void load_round(Ptr cache, uint stride, uint first_unit, uint units, uint first, uint page) {
    UNROLLED(i, LOADS) {
        uint key = (i * THREADS + thread) / units, unit = first_unit + (i * THREADS + thread) % units;
        CacheRow row = cache_row(cache, cache_heads, stride, page, cache_head_id, first % PAGE + key);
        held[i] = uvec4(0);
        if (key < KEYS && page < cache_pages && first + key >= tile_span.x && first + key <= tile_span.y) {
            if (CACHE == CACHE_F16) held[i] = load_quad(row.values, unit);
            else held[i] = uvec4(cached_bits(row, 2 * unit, stride).xy, cached_bits(row, 2 * unit + 1, stride).xy);
        }
    }
}

uvec4 held_halves(uint i) {
    if (CACHE == CACHE_F16) return held[i];
    return to_halves(saturated(from_bits(held[i])), saturated(from_bits(held[i].zwzw)));
}

#define STAGE(target, units) \
    UNROLLED(i, LOADS) { \
        uint index = i * THREADS + thread; \
        if (index < KEYS * (units)) target[index + index / (units)] = held_halves(i); \
    } \
    barrier()

void take_apart(Sums fragment) {
    team_barrier(SUBGROUP);
    coopMatStore(fragment, squares, square, SQUARE_ROW, BY_ROWS);
    team_barrier(SUBGROUP);
    UNROLLED(i, OWN_QUADS) own[i] = uintBitsToFloat(squares[own_row + first_quad + i]);
}

Sums put_together() {
    team_barrier(SUBGROUP);
    UNROLLED(i, OWN_QUADS) squares[own_row + first_quad + i] = floatBitsToUint(own[i]);
    team_barrier(SUBGROUP);
    Sums fragment;
    coopMatLoad(fragment, squares, square, SQUARE_ROW, BY_ROWS);
    return fragment;
}

Left as_left(Sums fragment) {
    Left left;
    if (MAPPED) {
        UNROLLED(i, 8) left[i] = float16_t(fragment[i]);
    } else {
        team_barrier(SUBGROUP);
        coopMatStore(HalfSums(fragment), squares, square, SQUARE_ROW, BY_ROWS);
        team_barrier(SUBGROUP);
        coopMatLoad(left, squares, square, SQUARE_ROW, BY_ROWS);
    }
    return left;
}

#define EACH_ELEMENT(e) [[unroll]] for (int e = 0; e < reference.length(); e++)
#define EACH_SHARER(mask) [[unroll]] for (uint mask = SIDE; mask < SUBGROUP; mask *= 2)

void main() {
    // The last tiles see the most pages, so they start first.
    uint last_slot = rows * heads_each / QUERIES + sequences;
    tile = find_tile(starts, sequences, rows, heads_each, QUERIES, last_slot - task);
    if (tile.count == 0) return;
    uvec2 first_span = span_of(token_of(0)), last_span = span_of(token_of(QUERIES)), span = span_of(token_of(query));
    tile_span = uvec2(first_span.x, last_span.y);
    if (thread == 0) last_rise = NONE;
    uint own_head = token_of(query) * heads + head_of(query);
    uint start = tile_span.x / KEYS * KEYS, page = page_of(tile.run, start / PAGE);

    const uint QUERY_BATCH = KEY_WIDTH / SIDE % 4 == 0 ? 4 : 1;
    Left own_queries[KEY_WIDTH / SIDE];
    UNROLLED(batch, KEY_WIDTH / SIDE / QUERY_BATCH) {
        vec4 loaded[QUERY_BATCH * OWN_QUADS];
        UNROLLED(j, QUERY_BATCH) UNROLLED(i, OWN_QUADS) {
            uint quad = (batch * QUERY_BATCH + j) * FULL_QUADS + first_quad + i;
            loaded[j * OWN_QUADS + i] = uintBitsToFloat(load_quad(row_of(queries, own_head, KEY_WIDTH), quad));
        }
        UNROLLED(j, QUERY_BATCH) {
            UNROLLED(i, OWN_QUADS) own[i] = saturated(score_scale * LOG2_E * loaded[j * OWN_QUADS + i]);
            own_queries[batch * QUERY_BATCH + j] = as_left(put_together());
        }
    }
    load_round(keys, KEY_WIDTH, 0, KEY_WIDTH / 8, start, page);
    Sums sums[CHANNELS / SIDE], reference = Sums(LOWEST), totals = Sums(0);
    UNROLLED(i, CHANNELS / SIDE) sums[i] = Sums(0);
    float own_reference = LOWEST;

    for (uint first = start; first <= tile_span.y; first += KEYS) {
        STAGE(staged_keys, KEY_WIDTH / 8);
        load_round(values, VALUE_STRIDE, first_channel / 8, CHANNELS / 8, first, page);
        page = page_of(tile.run, (first + KEYS) / PAGE);
        Sums scores[KEYS / SIDE];
        UNROLLED(j, KEYS / SIDE) scores[j] = Sums(0);
        UNROLLED(i, KEY_WIDTH / SIDE) UNROLLED(j, KEYS / SIDE) {
            Right some_keys;
            coopMatLoad(some_keys, staged_keys, j * SIDE * KEY_ROW + i * HALF_QUADS, KEY_ROW, BY_COLUMNS);
            scores[j] = coopMatMulAdd(own_queries[i], some_keys, scores[j]);
        }
        if (soft_cap != 0) UNROLLED(j, KEYS / SIDE) EACH_ELEMENT(e) scores[j][e] = LOG2_E * capped(scores[j][e] / LOG2_E);
        if (first < last_span.x || first + KEYS - 1 > first_span.y) UNROLLED(j, KEYS / SIDE) {
            UNROLLED(i, OWN_QUADS) {
                uvec4 offsets = first + j * SIDE + 4 * (first_quad + i) + uvec4(0, 1, 2, 3) - span.x;
                own[i] = vec4(greaterThan(offsets, uvec4(span.y - span.x)));
            }
            Sums hidden = put_together();
            EACH_ELEMENT(e) scores[j][e] = hidden[e] != 0 ? -INFINITY : scores[j][e];
        }

        Sums bests = scores[0];
        bool is_far_above = false;
        EACH_ELEMENT(e) {
            UNROLLED(j, KEYS / SIDE) bests[e] = max(bests[e], scores[j][e]);
            if (bests[e] > reference[e] + SLACK) is_far_above = true;
        }
        if (is_far_above) atomicExchange(last_rise, first);

        STAGE(staged_values, CHANNELS / 8);
        load_round(keys, KEY_WIDTH, 0, KEY_WIDTH / 8, first + KEYS, page);
        if (last_rise == first) {
            take_apart(bests);
            UNROLLED(i, OWN_QUADS) UNROLLED(e, 4) own_reference = max(own_reference, own[i][e]);
            EACH_SHARER(mask) own_reference = max(own_reference, subgroupShuffleXor(own_reference, mask));
            UNROLLED(i, OWN_QUADS) own[i] = vec4(own_reference);
            Sums decays = reference;
            reference = put_together();
            EACH_ELEMENT(e) decays[e] = exp2(decays[e] - reference[e]);
            totals = totals * decays;
            UNROLLED(i, CHANNELS / SIDE) sums[i] = sums[i] * decays;
        }
        UNROLLED(j, KEYS / SIDE) {
            EACH_ELEMENT(e) scores[j][e] = exp2(scores[j][e] - reference[e]);
            totals = totals + scores[j];
            Left masses = as_left(scores[j]);
            UNROLLED(i, CHANNELS / SIDE) {
                Right some_values;
                coopMatLoad(some_values, staged_values, j * SIDE * VALUE_ROW + i * HALF_QUADS, VALUE_ROW, BY_ROWS);
                sums[i] = coopMatMulAdd(masses, some_values, sums[i]);
            }
        }
    }

    take_apart(totals);
    float total = 0;
    UNROLLED(i, OWN_QUADS) total += sum4(own[i]);
    EACH_SHARER(mask) total += subgroupShuffleXor(total, mask);
    float factor = normalizer(head_of(query), own_reference / LOG2_E, total);
    UNROLLED(j, CHANNELS / SIDE) {
        take_apart(sums[j]);
        UNROLLED(i, OWN_QUADS) if (query < tile.count) {
            uint quad = first_channel / 4 + j * FULL_QUADS + first_quad + i;
            store4(row_of(result, own_head, VALUE_WIDTH), quad, VALUE_WIDTH, factor * own[i]);
        }
    }
}
