// Attention in f32, in rounds of a page's worth of keys: a workgroup per row, HEADS query heads of one cache head, and
// share of the rounds. The last workgroup to finish joins the shares.

#include "team.glsl"
#include "handoff.glsl"

// At most four.
layout(constant_id = 8) const uint HEADS = 4;
// Threads that share a round's values for the same channels.
layout(constant_id = 9) const uint SLICES = 8;
// Whether there is more than one split.
layout(constant_id = 10) const bool IS_SPLIT = false;
// Whether one slot's key and value are in `vectors`, and not yet in the cache.
layout(constant_id = 11) const bool HAS_NEW = false;

const uint KEY_QUADS = (KEY_WIDTH + 3) / 4, VALUE_QUADS = (VALUE_WIDTH + 3) / 4;
// Four threads score a key, so THREADS is 4 * PAGE.
const uint KEY_STEPS = (KEY_QUADS + 3) / 4, KEY_BATCH = KEY_STEPS < 8 ? KEY_STEPS : 8;
const bool HAS_WHOLE_BATCHES = KEY_QUADS % (4 * KEY_BATCH) == 0;
const uint VALUE_BATCH = PAGE / SLICES < 8 ? PAGE / SLICES : 8;

uint given_splits = next_uint(), splits = IS_SPLIT ? given_splits : 1;
Ptr partials = next_ptr(), counters = next_ptr();

uint unit = workgroup / splits, split = workgroup % splits;
uint row = unit / (heads / HEADS), first_head = unit % (heads / HEADS) * HEADS, cache_head_id = first_head / heads_each;
uint value_quad = thread % VALUE_QUADS, slice = thread / VALUE_QUADS;
// The place in this round of the key that is not yet in the cache, and the workgroups that have a share of the row.
uint new_place = NONE, shares;

// The scaled queries, then the new key and value.
shared vec4 vectors[HEADS * KEY_QUADS + (HAS_NEW ? KEY_QUADS + VALUE_QUADS : 0)];
shared vec4 subgroup_bests[SUBGROUPS], masses[PAGE], slice_totals[SLICES];
shared vec4 slice_sums[HEADS * SLICES * VALUE_QUADS];

uvec4 held_keys[KEY_BATCH], held_values[VALUE_BATCH];
// Each has a component, or an element, for each head.
vec4 best, totals, sums[HEADS];

// The kernel defines these. All threads call the first, and the rest ask about one of that round's keys.
void begin_round(uint round);
bool counts(uint place);
// If a key counts and is neither stored nor new, it is zeros.
bool is_stored(uint place);
CacheRow row_at(Ptr cache, uint stride, uint place);
float bias_at(uint head, uint place);

void load_queries() {
    STRIDED(i, HEADS * KEY_QUADS) {
        Ptr query = row_of(queries, row * heads + first_head + i / KEY_QUADS, KEY_WIDTH);
        vectors[i] = score_scale * load4(query, i % KEY_QUADS, KEY_WIDTH);
    }
}

bool is_new(uint place) { return HAS_NEW && place == new_place; }

void load_keys(uint first) {
    CacheRow key = row_at(keys, KEY_WIDTH, thread / 4);
    UNROLLED(i, KEY_BATCH) held_keys[i] = uvec4(0);
    if (is_stored(thread / 4)) UNROLLED(i, KEY_BATCH) {
        uint quad = 4 * (first + i) + thread % 4;
        if (HAS_WHOLE_BATCHES || quad < KEY_QUADS) held_keys[i] = cached_bits(key, quad, KEY_WIDTH);
    }
}

void load_values(uint first) {
    UNROLLED(i, VALUE_BATCH) {
        uint place = (first + i) * SLICES + slice % SLICES;
        held_values[i] = uvec4(0);
        if (is_stored(place)) {
            held_values[i] = cached_bits(row_at(values, VALUE_STRIDE, place), value_quad, VALUE_WIDTH);
        }
    }
}

// Asks for a round's first keys and values, and does not wait for them.
void load_round(uint round) {
    begin_round(round);
    load_keys(0);
    load_values(0);
}

// The score of the thread's key for head `thread % 4`.
float score_key() {
    uint place = thread / 4, part = thread % 4;
    vec4 scores = vec4(0);
    ROLLED for (uint first = 0; first < KEY_STEPS; first += KEY_BATCH) {
        if (first > 0) load_keys(first);
        UNROLLED(i, KEY_BATCH) {
            uint quad = 4 * (first + i) + part;
            if (!HAS_WHOLE_BATCHES && quad >= KEY_QUADS) continue;
            vec4 key = is_new(place) ? vectors[HEADS * KEY_QUADS + quad] : from_bits(held_keys[i]);
            UNROLLED(h, HEADS) scores[h] += dot(key, vectors[h * KEY_QUADS + quad]);
        }
    }
    scores += subgroupShuffleXor(scores, 1);
    scores += subgroupShuffleXor(scores, 2);
    return counts(place) ? capped(scores[part]) + bias_at(first_head + min(part, HEADS - 1), place) : -INFINITY;
}

void start_sums() {
    best = vec4(LOWEST);
    totals = vec4(0);
    UNROLLED(h, HEADS) sums[h] = vec4(0);
}

// Fills `masses` from each thread's score, which counts `count` times, and puts the sums on their scale.
void weigh(float score, float count) {
    float local_best = score;
    [[unroll]] for (uint mask = 4; mask < SUBGROUP; mask *= 2) {
        local_best = max(local_best, subgroupShuffleXor(local_best, mask));
    }
    if (gl_SubgroupInvocationID < 4) subgroup_bests[gl_SubgroupID][thread % 4] = local_best;
    barrier();
    vec4 before = best;
    for (uint i = 0; i < SUBGROUPS; i++) best = max(best, subgroup_bests[i]);
    masses[thread / 4][thread % 4] = count * exp(score - best[thread % 4]);
    vec4 decay = exp(before - best);
    totals *= decay;
    UNROLLED(h, HEADS) sums[h] *= decay[h];
    barrier();
}

void add_values() {
    ROLLED for (uint first = 0; first < PAGE / SLICES && slice < SLICES; first += VALUE_BATCH) {
        if (first > 0) load_values(first);
        UNROLLED(i, VALUE_BATCH) {
            uint place = (first + i) * SLICES + slice;
            vec4 value = from_bits(held_values[i]), mass = masses[place];
            if (is_new(place)) value = vectors[(HEADS + 1) * KEY_QUADS + value_quad];
            totals += mass;
            UNROLLED(h, HEADS) sums[h] += mass[h] * value;
        }
    }
}

// A share's mean value for one head. After it come its best score and its total.
SharedQuad partial(uint share, uint h, uint quad) {
    return SharedQuad(partials + Ptr(((unit * splits + share) * HEADS + h) * (VALUE_QUADS + 1) + quad) * 16);
}

// Adds up the slices, into the result or into this share's partial one.
void write_sums(bool is_result) {
    if (slice < SLICES) {
        UNROLLED(h, HEADS) slice_sums[(h * SLICES + slice) * VALUE_QUADS + value_quad] = sums[h];
        if (value_quad == 0) slice_totals[slice] = totals;
    }
    barrier();
    STRIDED(i, HEADS * VALUE_QUADS) {
        uint h = i / VALUE_QUADS, quad = i % VALUE_QUADS, head = first_head + h;
        vec4 sum = vec4(0);
        float total = 0;
        for (uint s = 0; s < SLICES; s++) {
            sum += slice_sums[(h * SLICES + s) * VALUE_QUADS + quad];
            total += slice_totals[s][h];
        }
        sum *= total == 0 ? 0 : is_result ? normalizer(head, best[h], total) : 1 / total;
        if (is_result) {
            store4(row_of(result, row * heads + head, VALUE_WIDTH), quad, VALUE_WIDTH, sum);
        } else {
            partial(split, h, quad).value = sum;
            if (quad == 0) partial(split, h, VALUE_QUADS).value = vec4(best[h], total, 0, 0);
        }
    }
}

// One more round, in which each share is a key. So there are at most PAGE.
void join_shares() {
    const uint BATCH = 2;
    vec4 terms = partial(min(thread / 4, shares - 1), min(thread % 4, HEADS - 1), VALUE_QUADS).value;
    start_sums();
    ROLLED for (uint first = 0; first < shares; first += BATCH * SLICES) {
        vec4 means[BATCH * HEADS];
        UNROLLED(i, BATCH) UNROLLED(h, HEADS) {
            means[i * HEADS + h] = partial(min(first + i * SLICES + slice, shares - 1), h, value_quad).value;
        }
        if (first == 0) weigh(terms.x, thread / 4 < shares ? terms.y : 0);
        UNROLLED(i, BATCH) {
            vec4 mass = masses[first + i * SLICES + slice % SLICES];
            totals += mass;
            UNROLLED(h, HEADS) sums[h] += mass[h] * means[i * HEADS + h];
        }
    }
    write_sums(true);
}

// Sets `shares`. Joining them takes longer than a second round.
bool has_share(uint rounds) {
    shares = !IS_SPLIT || rounds <= 2 ? 1 : min(rounds, splits);
    return split < shares;
}

// The kernel has loaded round `split`, and then filled `vectors`.
void attend(uint rounds) {
    start_sums();
    barrier();
    for (uint round = split; round < rounds; round += shares) {
        if (round > split) load_round(round);
        weigh(score_key(), 1);
        add_values();
    }
    write_sums(!IS_SPLIT || shares == 1);
    if (IS_SPLIT && shares > 1 && arrives_last(counters, unit, shares)) join_shares();
}
