#version 460
// RotateStore: a team per `each` heads of a query, key or value. Rope has only queries, and Store only values.
#include "common.glsl"

layout(constant_id = 5) const uint HEAD_STEPS = 4;
layout(constant_id = 6) const bool HEAD_NORMS = false;

#include "team.glsl"
#include "function.glsl"
#include "norm.glsl"
#include "cache.glsl"
#include "head.glsl"

struct Heads { Ptr x, target; uint count, width; };

Heads next_heads() { return Heads(next_ptr(), next_ptr(), next_uint(), next_uint()); }

Heads queries = next_heads(), keys = next_heads(), values = next_heads();
Ptr slots = next_ptr();
uint rows = next_uint(), cache_pages = next_uint(), each = next_uint();
Rotary rotary = next_rotary();
Normalizer query_norm = next_normalizer(), key_norm = next_normalizer();

void main() {
    uint index = (workgroup * (THREADS / MAX_TEAM) + thread / MAX_TEAM) * each;
    uint all = queries.count + keys.count + values.count;
    uint token = index / all, head = index % all;
    bool is_query = head < queries.count, is_value = head >= queries.count + keys.count;
    Heads own = is_query ? queries : is_value ? values : keys;
    Normalizer norm = is_query ? query_norm : key_norm;
    if (!is_query) head -= queries.count + (is_value ? keys.count : 0);
    if (is_value) {
        norm.weight = 0;
        rotary.pairs = 0;
    }
    uint width = token < rows ? own.width : 0, slot = is_query || token >= rows ? NONE : load_uint(slots, token);
    prepare_heads(width, norm, rotary, token);
    ROLLED for (uint i = 0; i < each; i++, head++) {
        uint row = token * own.count + head;
        finish_head(row_of(own.x, row, width), width, norm);
        float scale = head_scale();
        if (is_query) {
            Ptr target = row_of(own.target, row, width);
            UNROLLED(step, HEAD_STEPS) if (channel_at(step) < width) store(target, channel_at(step), channels[step]);
        } else if (slot / PAGE < cache_pages) {
            cache_head(cache_row(own.target, own.count, width, slot / PAGE, head, slot % PAGE), width, scale);
        }
    }
}
