// The arguments and rules that the attention kernels share.

#include "function.glsl"
#include "cache.glsl"

layout(constant_id = 5) const uint KEY_WIDTH = 64;
layout(constant_id = 6) const uint VALUE_WIDTH = 64;
// The width of the rows that values are read from: that of the keys in latent attention.
layout(constant_id = 7) const uint VALUE_STRIDE = 64;

// Lower than any score, yet finite, so that differences of maxima are never NaN.
const float LOWEST = -3e38;

Ptr queries = next_ptr(), keys = next_ptr(), values = next_ptr(), result = next_ptr();
uint rows = next_uint(), heads = next_uint(), cache_heads = next_uint(), cache_pages = next_uint();
Ptr starts = next_ptr(), positions = next_ptr(), pages = next_ptr();
uint sequences = next_uint(), pages_each = next_uint();
// The last three are zero if absent.
float score_scale = next_float(), soft_cap = next_float();
uint window = next_uint(), chunk = next_uint();
Ptr sinks = next_ptr();

uint heads_each = heads / cache_heads;

// The first and last position that a row sees, held within the page table.
uvec2 span_of(uint row) {
    uint last = min(load_uint(positions, row), max(pages_each, 1) * PAGE - 1);
    return uvec2(window != 0 ? last + 1 - min(window, last + 1) : chunk != 0 ? last - last % chunk : 0, last);
}

uint page_of(uint sequence, uint index) {
    return sequence < sequences && index < pages_each ? load_uint(pages, sequence * pages_each + index) : NONE;
}

float capped(float score) { return soft_cap == 0 ? score : soft_cap * hyperbolic_tangent(score / soft_cap); }

// What a head's weighted sum of values is multiplied by, given its best score and its total mass relative to that.
float normalizer(uint head, float best, float total) {
    return 1 / (sinks == 0 ? total : total + exp(load(sinks, head) - best));
}
