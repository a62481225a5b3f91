#version 460
// Reduce: a workgroup per row, or a thread per row if they are SHORT.
#include "common.glsl"
#include "team.glsl"

layout(constant_id = 4) const bool SHORT = false;

Ptr x = next_ptr(), result = next_ptr();
uint rows = next_uint(), cols = next_uint();
bool is_max = next_uint() != 0;

void main() {
    uint row = SHORT ? workgroup * THREADS + thread : workgroup, best = sort_key(-INFINITY);
    float sum = 0;
    for (uint col = SHORT ? 0 : thread; col < cols && row < rows; col += SHORT ? 1 : THREADS) {
        float value = load(x, row * cols + col);
        sum += value;
        best = max(best, sort_key(value));
    }
    if (!SHORT) {
        sum = workgroup_sum(sum);
        best = workgroup_max(best);
    }
    if (SHORT ? row < rows : thread == 0) store(result, row, is_max ? from_sort_key(best) : sum);
}
