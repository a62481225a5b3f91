#version 460
// Puts plain f32 matrices in the layout of loaded ones: a thread per piece.
#include "common.glsl"

Ptr matrices = next_ptr(), result = next_ptr();
uint count = next_uint(), rows = next_uint(), cols = next_uint();

void main() {
    uint index = workgroup * THREADS + thread, quads = ceil_div(cols, 64) * 16, strips = ceil_div(rows, 16);
    uint strip = index / 16 / quads, row = strip % strips * 16 + (index % 16 ^ index / 64 % 4 * 2);
    if (index >= count) return;
    vec4 piece = load4(row_of(matrices, strip / strips * rows + row, cols), index / 16 % quads, row < rows ? cols : 0);
    QuadOut(result + Ptr(index) * 16).value = floatBitsToUint(piece);
}
