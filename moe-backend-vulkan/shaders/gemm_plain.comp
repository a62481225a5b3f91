#version 460
// Products with many tokens in f32. Each thread keeps its weights in registers and reads the rows from shared memory.
#include "common.glsl"
#include "gemm.glsl"

shared vec4 staged[ROWS * STEPS];
shared float products[ROWS * THREADS];

vec4 products_at(uint first) {
    return vec4(products[first], products[first + 1], products[first + 2], products[first + 3]);
}

void main() {
    if (!find_work(workgroup)) return;
    Ptr strip = strip_at(thread >= OUTPUTS, (first_output + thread % OUTPUTS) / TILE_ROWS);
    uint lane = thread % TILE_ROWS;
    for (uint row = 0; row < tile.count; row++) products[row * THREADS + thread] = 0;
    for (uint step = 0; step < steps; step++) {
        hold(0, strip, step, lane);
        barrier();
        STRIDED(i, tile.count * STEPS) {
            staged[i] = uintBitsToFloat(load_quad(x, (source_of(i / STEPS) * steps + step) * STEPS + i % STEPS));
        }
        vec4 weights[STEPS];
        UNROLLED(i, STEPS) weights[i] = weights_at(0, lane, i, i / 4);
        barrier();
        for (uint row = 0; row < tile.count; row++) {
            vec4 sums = vec4(0);
            UNROLLED(i, STEPS) sums = fma(weights[i], staged[row * STEPS + i], sums);
            products[row * THREADS + thread] += sum4(sums);
        }
    }
    barrier();
    STRIDED(i, tile.count * OUTPUTS / 4) {
        uint row = i / (OUTPUTS / 4), quad = i % (OUTPUTS / 4), first = row * THREADS + 4 * quad;
        vec4 results = finished(first_output / 4 + quad, products_at(first), products_at(first + THREADS - OUTPUTS));
        store4(row_of(result, tile.first + row, outputs), first_output / 4 + quad, outputs, results);
    }
}
