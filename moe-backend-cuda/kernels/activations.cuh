// Turns f32 activations into the bfloat16 lines that products read. Sixteen neighbouring threads share a line.
#pragma once
#include "common.cuh"

constexpr u32 LINE_QUADS = TILE_INPUTS / 4;

// The 64-point Hadamard rotation of the tiled formats, which is its own inverse.
DEVICE Quad rotate(Quad x) {
    float a = x.v[0] + x.v[1], b = x.v[0] - x.v[1], c = x.v[2] + x.v[3], d = x.v[2] - x.v[3];
    x = {{0.125f * (a + c), 0.125f * (b + d), 0.125f * (a - c), 0.125f * (b - d)}};
    FOR_UNROLLED (u32 span = 1; span < LINE_QUADS; span *= 2) {
        float sign = lane_id() & span ? -1.0f : 1.0f;
        FOR_UNROLLED (u32 i = 0; i < 4; i++) x.v[i] = __shfl_xor_sync(ALL_LANES, x.v[i], span) + sign * x.v[i];
    }
    return x;
}

struct Lines {
    u8* bytes;
    u64 pitch, plane_pitch;
};

// Which four inputs a thread has. Whole warps take part, so the last threads may be past the last row.
struct QuadPlace {
    u32 row, col;

    DEVICE QuadPlace(u32 line, const Divisor& depth)
        : row(line / depth), col(line % depth * TILE_INPUTS + threadIdx.x % LINE_QUADS * 4) {}
};

DEVICE void store_lines(const Activations& form, const Lines& lines, QuadPlace place, u32 rows, Quad x) {
    if (form.rotates) x = rotate(x);
    if (place.row >= rows) return;
    u8* line = lines.bytes + place.row * lines.pitch + place.col / TILE_INPUTS * LINE_BYTES;
    u32 quad = place.col % TILE_INPUTS / 4;
    FOR_ROLLED (u32 plane = 0; plane < form.planes; plane++, line += lines.plane_pitch) {
        u32 a = take_bf16x2(x.v[0], x.v[1]), b = take_bf16x2(x.v[2], x.v[3]);
        if (form.by_lane) {
            // Lane `t` of a product takes pairs `t`, `t + 4`, ... of a line, and finds them side by side.
            at<u32>(line, quad % 2 * 64 + quad / 2 * 4) = a;
            at<u32>(line, quad % 2 * 64 + quad / 2 * 4 + 32) = b;
        } else {
            at<uint2>(line, quad * 8) = {a, b};
        }
    }
}

// Converts `rows` rows from `x`, as block `block` of `blocks`.
DEVICE void convert_rows(const Activations& form, const float* x, u32 rows, const Lines& lines, u32 block, u32 blocks) {
    constexpr u32 IN_FLIGHT = 3;
    u32 step = blockDim.x / LINE_QUADS, mine = threadIdx.x / LINE_QUADS, count = rows * form.depth.value;
    FOR_ROLLED (u32 first = block * IN_FLIGHT * step; first < count; first += blocks * IN_FLIGHT * step) {
        Quad quads[IN_FLIGHT] = {};
        FOR_UNROLLED (u32 i = 0; i < IN_FLIGHT; i++) {
            QuadPlace place(first + i * step + mine, form.depth);
            if (place.row < rows) quads[i] = load_quad(x + u64(place.row) * form.width, place.col, form.width);
        }
        FOR_ROLLED (u32 line = first; line < min(count, first + IN_FLIGHT * step); line += step) {
            store_lines(form, lines, QuadPlace(line + mine, form.depth), rows, quads[0]);
            FOR_UNROLLED (u32 i = 1; i < IN_FLIGHT; i++) quads[i - 1] = quads[i];
        }
    }
}
