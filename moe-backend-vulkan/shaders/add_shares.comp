#version 460
// Adds up the shares of a product whose inputs were shared out: a thread per four results.
#include "common.glsl"

Ptr shares = next_ptr(), result = next_ptr();
uint count = next_uint(), splits = next_uint();

void main() {
    uint quad = workgroup * THREADS + thread;
    vec4 sum = vec4(0);
    for (uint split = 0; split < splits; split++) sum += load4(row_of(shares, split, count), quad, count);
    store4(result, quad, count, sum);
}
