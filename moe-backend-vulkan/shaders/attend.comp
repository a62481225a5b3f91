#version 460
// Attention and BiasedAttention row by row. A round is a page.
//
// With one row it may take in the RotateStore before it. Every workgroup then makes the new key and value for itself
// and reads them from shared memory, so none waits for the one that stores them.
#include "common.glsl"
#include "attention.glsl"
#include "attend_rows.glsl"

layout(constant_id = 12) const bool HEAD_NORMS = false;
layout(constant_id = 13) const bool BIASED = false;

const uint HEAD_STEPS = ((KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) + 31) / 32;

#include "norm.glsl"
#include "head.glsl"
#include "sequence.glsl"

Ptr raw_queries = next_ptr(), new_keys = next_ptr(), new_values = next_ptr(), slots = next_ptr();
Rotary rotary = next_rotary();
Normalizer query_norm = next_normalizer(), key_norm = next_normalizer();
Ptr biases = next_ptr();
uint distances = next_uint();

uint new_slot = HAS_NEW ? load_uint(slots, 0) : NONE;
uint sequence, first_position, page, next_page;
uvec2 span;

// A team for each query, one for the key and one for the value.
void rotate_and_store() {
    uint team = thread / MAX_TEAM;
    bool is_query = team < HEADS, is_value = team > HEADS;
    uint width = team > HEADS + 1 ? 0 : is_value ? VALUE_WIDTH : KEY_WIDTH;
    uint head = is_query ? first_head + team : cache_head_id;
    Normalizer norm = is_query ? query_norm : key_norm;
    if (is_value) {
        norm.weight = 0;
        rotary.pairs = 0;
    }
    prepare_heads(width, norm, rotary, 0);
    finish_head(row_of(is_query ? raw_queries : is_value ? new_values : new_keys, head, width), width, norm);
    float scale = head_scale();
    UNROLLED(step, HEAD_STEPS) {
        uint channel = channel_at(step);
        float kept = is_query ? score_scale * channels[step] : decoded(encoded(channels[step], scale), scale);
        if (channel / 4 < ceil_div(width, 4)) vectors[team * KEY_QUADS + channel / 4][channel % 4] = kept;
        if (is_query && split == 0 && channel < width) store(queries, head * width + channel, channels[step]);
    }
    if (!is_query && split == 0 && first_head % heads_each == 0 && new_slot / PAGE < cache_pages) {
        Ptr cache = is_value ? values : keys;
        cache_head(cache_row(cache, cache_heads, width, new_slot / PAGE, head, new_slot % PAGE), width, scale);
    }
}

bool counts(uint place) { return first_position + place - span.x <= span.y - span.x; }

void begin_round(uint round) {
    first_position = (span.x / PAGE + round) * PAGE;
    page = next_page;
    next_page = page_of(sequence, span.x / PAGE + round + shares);
    new_place = page < cache_pages && page == new_slot / PAGE && counts(new_slot % PAGE) ? new_slot % PAGE : NONE;
}

bool is_stored(uint place) { return counts(place) && page < cache_pages && !is_new(place); }

CacheRow row_at(Ptr cache, uint stride, uint place) {
    return cache_row(cache, cache_heads, stride, page, cache_head_id, place);
}

float bias_at(uint head, uint place) {
    return BIASED ? load(biases, head * distances + min(span.y - first_position - place, distances - 1)) : 0;
}

void main() {
    sequence = sequence_of(starts, sequences, row);
    // Without a span the page is known before the position arrives.
    next_page = page_of(sequence, split);
    span = span_of(row);
    uint rounds = span.y / PAGE - span.x / PAGE + 1;
    if (!has_share(rounds)) return;
    if (span.x >= PAGE) next_page = page_of(sequence, span.x / PAGE + split);
    load_round(split);
    if (HAS_NEW) rotate_and_store();
    else load_queries();
    attend(rounds);
}
