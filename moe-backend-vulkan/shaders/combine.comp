#version 460
// Combine: a workgroup per token.
#include "common.glsl"

layout(constant_id = 4) const uint MAX_EDGES = 64;
// Whether `y` is in bfloat16. Its rows are then aligned.
layout(constant_id = 5) const bool ROUNDED = false;

Ptr y = next_ptr(), rows = next_ptr(), weights = next_ptr(), result = next_ptr();
uint row_count = next_uint(), cols = next_uint(), k = next_uint();

shared uint sorted_rows[MAX_EDGES];
shared float sorted_weights[MAX_EDGES];

vec4 load_y(uint row, uint quad) {
    if (!ROUNDED) return load4(row_of(y, row, cols), quad, cols);
    uvec2 pairs = PairIn(row_of(y, row, cols / 2) + 8 * quad).value;
    return uintBitsToFloat(uvec4(pairs << 16, pairs & 0xffff0000u).xzyw);
}

void main() {
    uint first = workgroup * k;
    STRIDED(j, k) {
        uint row = load_uint(rows, first + j), rank = 0;
        for (uint i = 0; i < k; i++) {
            uint other = load_uint(rows, first + i);
            rank += uint(other < row || other == row && i < j);
        }
        sorted_rows[rank] = row;
        sorted_weights[rank] = load(weights, first + j);
    }
    barrier();
    uint kept = k;
    while (kept > 0 && sorted_rows[kept - 1] >= row_count) kept--;
    STRIDED(quad, ceil_div(cols, 4)) {
        precise vec4 sum = vec4(0);
        // Dropped edges sort last.
        for (uint j = 0; j < kept; j++) sum += sorted_weights[j] * load_y(sorted_rows[j], quad);
        store4(row_of(result, workgroup, cols), quad, cols, sum);
    }
}
