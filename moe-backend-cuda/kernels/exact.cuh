// The grouped product with the accuracy of f32. A block does one task: 128 weight rows times up to 32 tokens.
//
// Both operands are split into bfloat16 terms in registers, and products of terms below 2^-24 are left out. Tensor
// cores truncate their sums, an error that would add up along a row, so each tile's sum starts from zero.
#pragma once
#include "activations.cuh"
#include "gemm.cuh"

// A tile's worth of a token, padded to spread the banks.
constexpr u32 EXACT_PITCH = 4 * TILE_INPUTS + 32, EXACT_BLOCKS = EXACT_TOKENS / 8;
using ExactSums = float[2][EXACT_BLOCKS][4];

// Adds a warp's two tiles times all tokens to `sums`. Columns past the batch's rows hold leftovers.
template <class L> DEVICE void add_exactly(ExactSums& sums, const Decoder<L> (&tiles)[2], const u8* inputs) {
    ExactSums of_tile = {};
    inputs += lane_id() / 4 * EXACT_PITCH + lane_id() % 4 * 8;
    FOR_UNROLLED (u32 step = 0; step < STEPS; step++) {
        u32 weights[2][L::TERMS][4], planes[EXACT_BLOCKS][EXACT_PLANES][2];
        FOR_UNROLLED (u32 half = 0; half < 2; half++) tiles[half].terms(step, weights[half]);
        FOR_UNROLLED (u32 block = 0; block < EXACT_BLOCKS; block++)
            FOR_UNROLLED (u32 i = 0; i < 2; i++) {
                float2 x = read<float2>(inputs, 8 * block * EXACT_PITCH + 64 * step + 32 * i);
                FOR_UNROLLED (u32 plane = 0; plane < EXACT_PLANES; plane++)
                    planes[block][plane][i] = take_bf16x2(x.x, x.y);
            }
        FOR_UNROLLED (u32 term = 0; term < L::TERMS; term++)
            FOR_UNROLLED (u32 plane = 0; plane + term < EXACT_PLANES; plane++)
                FOR_UNROLLED (u32 block = 0; block < EXACT_BLOCKS; block++)
                    FOR_UNROLLED (u32 half = 0; half < 2; half++)
                        mma_bf16(of_tile[half][block], weights[half][term], planes[block][plane][0],
                                 planes[block][plane][1]);
    }
    FOR_UNROLLED (u32 half = 0; half < 2; half++)
        FOR_UNROLLED (u32 block = 0; block < EXACT_BLOCKS; block++)
            FOR_UNROLLED (u32 i = 0; i < 4; i++)
                sums[half][block][i] += of_tile[half][block][i] * (i < 2 ? tiles[half].scales.x : tiles[half].scales.y);
}

template <class L> DEVICE void multiply_exactly(const GemmParams& p) {
    constexpr u32 ROWS_AT_ONCE = GEMM_WARPS * WARP / LINE_QUADS, PASSES = EXACT_TOKENS / ROWS_AT_ONCE;
    begin();
    if constexpr (!L::INTEGER) {
        if (blockIdx.x >= task_count(p)) return;
        Task<GEMM_WARPS> task(p, blockIdx.x, run_of_task(p, blockIdx.x));
        Stages<L, EXACT_TOKENS * EXACT_PITCH> stages(p, task);
        u32 width = p.input.width, depth = p.input.depth.value, my_row = threadIdx.x / LINE_QUADS,
            my_col = threadIdx.x % LINE_QUADS * 4;
        const float* rows[PASSES];
        FOR_UNROLLED (u32 pass = 0; pass < PASSES; pass++)
            rows[pass] = p.input.x + u64(task.input_row(p, min(pass * ROWS_AT_ONCE + my_row, task.rows - 1))) * width;
        auto my_quad = [&](u32 k, u32 pass) {
            return &at<Quad>(stages.inputs(k), (pass * ROWS_AT_ONCE + my_row) * EXACT_PITCH + 4 * my_col);
        };
        auto fetch_rows = [&](u32 k) {
            u32 col = k * TILE_INPUTS + my_col;
            FOR_UNROLLED (u32 pass = 0; pass < PASSES; pass++) {
                if (width % 4) *my_quad(k, pass) = load_quad(rows[pass], col, width);
                else copy_async_or_zero(my_quad(k, pass), rows[pass] + min(col, width - 4), col < width);
            }
        };

        ExactSums sums = {};
        bool has_strips = task.strip(p.is_gated, warp_id(), 0) * STRIP_ROWS < p.parts[task.part].rows,
             converts = p.spare.lines && task.part + task.first_strip == 0;
        Lines spare = {p.spare.lines + u64(task.first_row) * depth * LINE_BYTES, u64(depth) * LINE_BYTES, 0};
        stages.run(depth, fetch_rows, [&](u32 k) {
            if (has_strips)
                add_exactly<L>(sums, {{stages.tile(k, 0), lane_id()}, {stages.tile(k, 1), lane_id()}},
                               stages.inputs(k));
            if (!converts) return;
            FOR_UNROLLED (u32 pass = 0; pass < PASSES; pass++) {
                u32 row = pass * ROWS_AT_ONCE + my_row;
                Quad x = p.spare.rotates ? rotate(*my_quad(k, pass)) : *my_quad(k, pass);
                if (row < task.rows)
                    at<uint2>(spare.bytes, row * spare.pitch + k * LINE_BYTES +
                                               2 * my_col) = {to_bf16x2(x.v[0], x.v[1]), to_bf16x2(x.v[2], x.v[3])};
            }
        });
        finish_task(p, task, sums);
    }
}
