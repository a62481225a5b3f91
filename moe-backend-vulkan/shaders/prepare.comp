#version 460
// Readies activations for a product with many tokens: a workgroup per row, which it pads to whole tiles.
#include "common.glsl"
#include "team.glsl"
#include "rotate.glsl"

layout(constant_id = 4) const bool ROTATED = false;
// Unless it is zero, rows become f16, each scaled by a power of two so that it cannot overflow. With two terms, each
// tile is followed by what its rounding lost.
layout(constant_id = 5) const uint TERMS = 0;
// Both change the order within a tile to that in which gemm_matrix.comp has the weights.
layout(constant_id = 6) const bool INTEGER = false;
layout(constant_id = 7) const bool MAPPED = false;

Ptr x = next_ptr(), result = next_ptr(), row_scales = next_ptr();
uint cols = next_uint();

void main() {
    Ptr row = row_of(x, workgroup, cols);
    uint quads = ceil_div(cols, 64) * 16;
    float gain = 1;
    if (TERMS > 0) {
        float peak = 0;
        STRIDED(quad, quads) peak = max(peak, peak4(load4(row, quad, cols)));
        // The peak goes to just under 2^12, which leaves room for the rotation's factor of at most 8.
        uint exponent = clamp(workgroup_max(floatBitsToUint(peak)) >> 23, 32, 254);
        gain = uintBitsToFloat(254 + 11 - exponent << 23);
        if (thread == 0) store_uint(row_scales, workgroup, exponent - 11 << 23);
    }
    for (uint first = 0; first < quads; first += THREADS) {
        uint quad = first + thread;
        vec4 values = gain * load4(row, quad, cols);
        if (ROTATED) values = rotated(values);
        if (quad >= quads) continue;
        if (TERMS == 0) QuadOut(result + 16 * (Ptr(workgroup) * quads + quad)).value = floatBitsToUint(values);
        if (INTEGER) values = values.xzyw;
        UNROLLED(term, TERMS) {
            Ptr tile = result + 128 * ((Ptr(workgroup) * (quads / 16) + quad / 16) * TERMS + term);
            uvec2 halves = uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
            if (MAPPED) UNROLLED(i, 2) store_uint(tile, quad % 4 * 8 + quad % 16 / 4 + 4 * i, halves[i]);
            else PairOut(tile + quad % 16 * 8).value = halves;
            vec4 lost = values - vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
            values = mix(vec4(0), lost, lessThan(abs(values), vec4(INFINITY)));
        }
    }
}
