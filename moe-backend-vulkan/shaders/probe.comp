#version 460
// Vulkan does not say which thread holds which element of a fragment. This finds out whether a subgroup of 32 holds
// those of side 16 as MAPPED assumes: four threads share a column of a Right, and Sums lie as a Left does.
#include "common.glsl"
#include "matrix.glsl"

Ptr verdict = next_ptr();

// Each element is its own number.
shared uvec4 halves[SIDE * HALF_QUADS], floats[SIDE * FULL_QUADS];

void main() {
    STRIDED(i, SIDE * HALF_QUADS) {
        vec4 low = 8 * i + vec4(0, 1, 2, 3);
        halves[i] = to_halves(low, low + 4);
        UNROLLED(j, 2) floats[2 * i + j] = floatBitsToUint(low + 4 * j);
    }
    barrier();
    Left left;
    Right right;
    Sums sums;
    coopMatLoad(left, halves, 0, HALF_QUADS, BY_ROWS);
    coopMatLoad(right, halves, 0, HALF_QUADS, BY_COLUMNS);
    coopMatLoad(sums, floats, 0, FULL_QUADS, BY_ROWS);
    bool matches = left.length() == 8 && right.length() == 8 && sums.length() == 8;
    if (matches) UNROLLED(i, 8) {
        uint column = thread / 4 + i / 4 * 8, depth = thread % 4 * 2 + i % 2 + i / 2 % 2 * 8;
        matches = matches && float(right[i]) == column * SIDE + depth && float(left[i]) == sums[i];
    }
    matches = subgroupAll(matches);
    if (thread == 0) store_uint(verdict, 0, uint(matches));
}
