// What the two kernels for products with many tokens share: finding a workgroup's tile, and writing its results.
//
// A workgroup multiplies up to ROWS rows of activations, made by prepare.comp, with THREADS rows of weights.

#include "function.glsl"
#include "ragged.glsl"
#include "weight.glsl"

layout(constant_id = 6) const uint ROWS = 16;
// Whether half the rows of weights are the gate's and half the up map's, to be joined.
layout(constant_id = 7) const bool GATED = false;

const uint OUTPUTS = GATED ? THREADS / 2 : THREADS;

// Weights are multiplied by `gain` on their way to 16 bits.
struct Linear { Ptr weight, bias; float gain; };

Linear next_linear() { return Linear(next_ptr(), next_ptr(), next_float()); }

Ptr x = next_ptr(), row_scales = next_ptr();
// If present: the row of `x` for each row, and where each matrix's rows start.
Ptr sources = next_ptr(), offsets = next_ptr();
uint rows = next_uint(), matrices = next_uint(), outputs = next_uint(), cols = next_uint();
Linear main_map = next_linear(), up_map = next_linear();
Gating gating = next_gating();
Ptr result = next_ptr();

Tile tile;
uint first_output, steps;

// False if the workgroup has nothing to do. Neighbouring workgroups share weights or rows, for the cache's sake.
bool find_work(uint task) {
    if (offsets == 0) {
        uint slots = ceil_div(rows, ROWS), first = task % slots * ROWS;
        tile = Tile(0, first, min(ROWS, rows - first));
        first_output = task / slots * OUTPUTS;
    } else {
        uint across = ceil_div(outputs, OUTPUTS);
        tile = find_tile(offsets, matrices, rows, 1, ROWS, task / across);
        first_output = task % across * OUTPUTS;
    }
    // Rows without a matrix come out as zeros.
    steps = tile.run < matrices ? ceil_div(cols, TILE_COLS) : 0;
    return tile.count > 0;
}

// Strips past the end repeat the last.
Ptr strip_at(bool is_up, uint strip) {
    return strip_of(
        is_up ? up_map.weight : main_map.weight, tile.run, min(strip, (outputs - 1) / TILE_ROWS), outputs, cols);
}

// The row of `x` for a row of the tile. Rows past its end repeat the last.
uint source_of(uint row) {
    uint index = tile.first + min(row, tile.count - 1);
    return steps == 0 ? 0 : sources == 0 ? index : load_uint(sources, index);
}

vec4 biased(Linear map, uint quad, vec4 products) {
    return products + load4(row_of(map.bias, tile.run, outputs), quad, map.bias == 0 || steps == 0 ? 0 : outputs);
}

// Results `4 * quad..` of a row. `up` counts only if GATED.
vec4 finished(uint quad, vec4 products, vec4 up) {
    products = biased(main_map, quad, products);
    if (GATED) {
        up = biased(up_map, quad, up);
        UNROLLED(i, 4) products[i] = gated(gating, products[i], up[i]);
    }
    return products;
}
