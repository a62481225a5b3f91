// Attention on cooperative matrices, in rounds of KEYS keys of one cache head. A subgroup takes SIDE queries and
// CHANNELS of their values.
//
// Only shared memory tells which row an element of a fragment is in, so the softmax seldom asks. Masses are relative to
// a score near their row's best, which moves only when another is far above it. All else goes element by element.

// Keys in a round. They divide a page.
layout(constant_id = 10) const uint KEYS = 64;
layout(constant_id = 11) const uint CHANNELS = 64;
// Whether values are the first channels of keys, which are staged already.
layout(constant_id = 12) const bool LATENT = false;

const uint QUERIES = SUBGROUPS * SIDE;
// Scores are in bits. One may be this far above its row's reference, and its mass is still far within f16.
const float LOG2_E = 1.44269504, SLACK = 8;
// A unit of staging is a uvec4 of eight f16. The padding keeps rows on different banks.
const uint KEY_ROW = KEY_WIDTH / 8 + 1, VALUE_ROW = CHANNELS / 8 + 1, SQUARE_ROW = FULL_QUADS + 1;
const uint LOADS = (KEYS * (KEY_WIDTH > CHANNELS ? KEY_WIDTH : CHANNELS) / 8 + THREADS - 1) / THREADS;
// The quads of a row of a fragment that each of its threads takes.
const uint OWN_QUADS = FULL_QUADS * SIDE / SUBGROUP;

shared uvec4 staged_keys[KEYS * KEY_ROW], staged_values[LATENT ? 1 : KEYS * VALUE_ROW];
// For each subgroup, room to take one fragment apart or to make one.
shared uvec4 squares[QUERIES * SQUARE_ROW];
// The last round in which a score was far above. Subgroups act on it together, because lavapipe counts their barriers
// as the workgroup's.
shared uint last_rise;

// The thread's query is this row of its subgroup's fragments.
uint query = gl_SubgroupID * SIDE + thread % SIDE, first_quad = gl_SubgroupInvocationID / SIDE * OWN_QUADS;
uint square = gl_SubgroupID * SIDE * SQUARE_ROW, own_row = query * SQUARE_ROW;
uvec4 held[LOADS];
// The thread's part of its query's row of the fragment that is taken apart or put together.
vec4 own[OWN_QUADS];

// The kernel defines these. All threads call the first, for each round and one more, and the next two are about that
// round.
void begin_round(uint round);
bool is_stored(uint key);
CacheRow row_at(Ptr cache, uint stride, uint key);
// These are about the last round that began, or the one before. The first gives all threads the same answer.
bool hides_any(uint round);
bool hides(uint round, uint key);

vec4 saturated(vec4 values) {
    UNROLLED(i, 4) values[i] = keep_between(values[i], -F16_MAX, F16_MAX);
    return values;
}

void load_round(Ptr cache, uint stride, uint first_unit, uint units) {
    UNROLLED(i, LOADS) {
        uint key = (i * THREADS + thread) / units, unit = first_unit + (i * THREADS + thread) % units;
        held[i] = uvec4(0);
        if (key < KEYS && is_stored(key)) {
            CacheRow row = row_at(cache, stride, key);
            if (CACHE == CACHE_F16) held[i] = load_quad(row.values, unit);
            else held[i] = uvec4(cached_bits(row, 2 * unit, stride).xy, cached_bits(row, 2 * unit + 1, stride).xy);
        }
    }
}

void load_keys(uint round) {
    begin_round(round);
    load_round(keys, KEY_WIDTH, 0, KEY_WIDTH / 8);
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

// The thread's query is head `head` of row `row`. Unless it `exists`, that only stands in for it.
void attend(uint rounds, uint row, uint head, bool exists, uint first_channel) {
    uint own_head = row * heads + head;
    if (thread == 0) last_rise = NONE;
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
    load_keys(0);
    Sums sums[CHANNELS / SIDE], reference = Sums(LOWEST), totals = Sums(0);
    UNROLLED(i, CHANNELS / SIDE) sums[i] = Sums(0);
    float own_reference = LOWEST;

    for (uint round = 0; round < rounds; round++) {
        STAGE(staged_keys, KEY_WIDTH / 8);
        if (LATENT) load_keys(round + 1);
        else load_round(values, VALUE_STRIDE, first_channel / 8, CHANNELS / 8);
        Sums scores[KEYS / SIDE];
        UNROLLED(j, KEYS / SIDE) scores[j] = Sums(0);
        UNROLLED(i, KEY_WIDTH / SIDE) UNROLLED(j, KEYS / SIDE) {
            Right some_keys;
            coopMatLoad(some_keys, staged_keys, j * SIDE * KEY_ROW + i * HALF_QUADS, KEY_ROW, BY_COLUMNS);
            scores[j] = coopMatMulAdd(own_queries[i], some_keys, scores[j]);
        }
        if (soft_cap != 0) UNROLLED(j, KEYS / SIDE) {
            EACH_ELEMENT(e) scores[j][e] = LOG2_E * capped(scores[j][e] / LOG2_E);
        }
        if (hides_any(round)) UNROLLED(j, KEYS / SIDE) {
            UNROLLED(i, OWN_QUADS) UNROLLED(e, 4) own[i][e] = float(hides(round, j * SIDE + 4 * (first_quad + i) + e));
            Sums hidden = put_together();
            EACH_ELEMENT(e) scores[j][e] = hidden[e] != 0 ? -INFINITY : scores[j][e];
        }

        Sums bests = scores[0];
        bool is_far_above = false;
        EACH_ELEMENT(e) {
            UNROLLED(j, KEYS / SIDE) bests[e] = max(bests[e], scores[j][e]);
            if (bests[e] > reference[e] + SLACK) is_far_above = true;
        }
        if (is_far_above) atomicExchange(last_rise, round);

        if (LATENT) {
            barrier();
        } else {
            STAGE(staged_values, CHANNELS / 8);
            load_keys(round + 1);
        }
        if (last_rise == round) {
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
                uint corner = j * SIDE * (LATENT ? KEY_ROW : VALUE_ROW) + i * HALF_QUADS;
                if (LATENT) coopMatLoad(some_values, staged_keys, corner + first_channel / 8, KEY_ROW, BY_ROWS);
                else coopMatLoad(some_values, staged_values, corner, VALUE_ROW, BY_ROWS);
                sums[i] = coopMatMulAdd(masses, some_values, sums[i]);
            }
        }
        if (LATENT) barrier();
    }

    take_apart(totals);
    float total = 0;
    UNROLLED(i, OWN_QUADS) total += sum4(own[i]);
    EACH_SHARER(mask) total += subgroupShuffleXor(total, mask);
    float factor = total == 0 ? 0 : normalizer(head, own_reference / LOG2_E, total);
    UNROLLED(j, CHANNELS / SIDE) {
        take_apart(sums[j]);
        UNROLLED(i, OWN_QUADS) if (exists) {
            uint quad = first_channel / 4 + j * FULL_QUADS + first_quad + i;
            store4(row_of(result, own_head, VALUE_WIDTH), quad, VALUE_WIDTH, factor * own[i]);
        }
    }
}
