// How the warps of a matvec divide the weights that a later launch reads.
#pragma once
#include "common.cuh"

DEVICE u32 share_ahead() { return blockIdx.x * MATVEC_WARPS + warp_id(); }

// Which of the matrices, in the order in which they are wanted, this warp has a share of.
DEVICE u32 matrix_ahead(const Ahead& ahead) { return ahead.share_bytes ? share_ahead() / ahead.shares : NONE; }

DEVICE void prefetch_share(const Ahead& ahead, u32 part, u32 expert) {
    u64 byte = u64(share_ahead() % ahead.shares) * ahead.share_bytes, left = ahead.matrix_bytes - byte;
    if (lane_id() == 0)
        prefetch(ahead.tiles[part] + expert * ahead.matrix_bytes + byte,
                 left < ahead.share_bytes ? left : ahead.share_bytes);
}
