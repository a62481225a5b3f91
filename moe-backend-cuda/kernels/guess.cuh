// Fetches experts before they are chosen. No result depends on it.
//
// While one token's gate is multiplied and routed, memory would be idle. But attention changes the residual little, so
// the gate can be tried on the residual from before attention. Spare blocks of the projection before attention do that,
// and the one after attention asks L2 for the best experts' weights.
#pragma once
#include "ahead.cuh"
#include "layouts.cuh"
#include "norm.cuh"

// The experts that the gate is likely to choose, best first.
struct Guesses {
    u32 finished_blocks, experts[WARP];
    float logits[ROUTE_MAX_EXPERTS];
};
static_assert(sizeof(Guesses) == GUESSES_BYTES);

// One strip of the bfloat16 gate times `x`, by the whole block.
DEVICE void guess_logits(const MatvecParams& p, u32 strip, const float* x, float* of_warps) {
    u32 depth = p.input.depth.value;
    float sums[2] = {};
    FOR_ROLLED (u32 tile = warp_id(); tile < depth; tile += MATVEC_WARPS)
        FOR_UNROLLED (u32 step = 0; step < STEPS; step++) {
            float2 pairs[4];
            Bf16::values(p.guess.gate.tiles + (strip * depth + tile) * Bf16::BYTES, lane_id(), step, pairs);
            FOR_UNROLLED (u32 j = 0; j < 4; j++) {
                float2 inputs = read<float2>(x + tile * TILE_INPUTS + 16 * step + j / 2 * 8, lane_id() % 4 * 8);
                sums[j % 2] += pairs[j].x * inputs.x + pairs[j].y * inputs.y;
            }
        }
    FOR_UNROLLED (float& sum : sums) sum = warp_reduce<4>(sum, Sum());
    __syncthreads();
    if (lane_id() % 4 == 0) at<float2>(of_warps + warp_id() * STRIP_ROWS, 2 * lane_id()) = {sums[0], sums[1]};
    __syncthreads();
    if (threadIdx.x >= STRIP_ROWS) return;
    float logit = 0.0f;
    FOR_ROLLED (u32 warp = 0; warp < MATVEC_WARPS; warp++) logit += of_warps[warp * STRIP_ROWS + threadIdx.x];
    p.guess.guesses->logits[strip * STRIP_ROWS + threadIdx.x] = logit;
    __threadfence();
}

// As block `block` of `blocks`. The norm's factor and the router's bias are left out.
DEVICE void guess_experts(const MatvecParams& p, u32 block, u32 blocks) {
    const GuessParams& guess = p.guess;
    u32 depth = p.input.depth.value, experts = guess.gate.rows, strip_bytes = depth * Bf16::BYTES;
    if (threadIdx.x == 0) prefetch(guess.gate.tiles + block * strip_bytes, strip_bytes);
    prefetch_floats(guess.norm_weight, p.add_norm.width);
    await_earlier_launches();
    u32* keys = &at<u32>(shared_memory(), 0);
    float *of_warps = &at<float>(keys + ROUTE_MAX_EXPERTS, 0), *x = of_warps + MATVEC_WARPS * STRIP_ROWS;
    FOR_EACH_IN_BLOCK (quad, depth * TILE_INPUTS / 4) {
        Quad weight = load_quad(guess.norm_weight, 4 * quad, p.add_norm.width),
             sum = norm_input(p.add_norm, 0, 4 * quad);
        FOR_UNROLLED (u32 i = 0; i < 4; i++) sum.v[i] *= weight.v[i];
        at<Quad>(x, 16 * quad) = sum;
    }
    __syncthreads();
    FOR_ROLLED (u32 strip = block; strip * STRIP_ROWS < experts; strip += blocks) guess_logits(p, strip, x, of_warps);

    // The last block to finish ranks the experts.
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(&guess.guesses->finished_blocks, blocks - 1) == blocks - 1;
    __syncthreads();
    if (!is_last) return;
    if (threadIdx.x < experts) keys[threadIdx.x] = order_key(__ldcg(guess.guesses->logits + threadIdx.x));
    __syncthreads();
    if (threadIdx.x >= experts) return;
    u32 better = 0;
#pragma unroll 8
    for (u32 other = 0; other < experts; other++)
        better += rank_of(keys[other], other) > rank_of(keys[threadIdx.x], threadIdx.x);
    if (better < guess.count) guess.guesses->experts[better] = threadIdx.x;
}

// The expert that this warp prefetches some of, or NONE.
DEVICE u32 guess_to_prefetch(const GuessParams& guess) {
    u32 rank = matrix_ahead(guess.ahead) / 2;
    return rank < guess.count ? guess.guesses->experts[rank] : NONE;
}

DEVICE void prefetch_guess(const GuessParams& guess, u32 expert) {
    prefetch_share(guess.ahead, matrix_ahead(guess.ahead) % 2, expert);
}
