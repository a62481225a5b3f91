#version 460
// Gather from a loaded weight: a team of 16 threads per block.
#include "common.glsl"
#include "team.glsl"
#include "rotate.glsl"
#include "weight.glsl"

Ptr table = next_ptr(), ids = next_ptr(), result = next_ptr();
uint count = next_uint(), rows = next_uint(), cols = next_uint();

void main() {
    uint tiles = ceil_div(cols, TILE_COLS), block = (workgroup * THREADS + thread) / STEPS, step = thread % STEPS;
    uint row = block / tiles, tile = block % tiles, id = row < count ? load_uint(ids, row) : NONE;
    vec4 values = vec4(0);
    if (id < rows) {
        hold(0, strip_of(table, 0, id / TILE_ROWS, rows, cols), tile, id % TILE_ROWS);
        values = weights_at(0, id % TILE_ROWS, step, step / 4);
    }
    if (ROTATED) values = rotated(values);
    if (row < count) store4(row_of(result, row, cols), tile * STEPS + step, cols, values);
}
