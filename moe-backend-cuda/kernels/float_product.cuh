// Products with a plain weight, with its transpose, and of two activations.
#pragma once
#include "float_tile.cuh"

// The rows of one group that a block computes, and what it sums over.
struct Piece {
    u32 first_row, rows, first_depth, end_depth;
    u64 right_offset, out_offset;
};

// Offsets that do not ascend are held in order, so that no two blocks write the same row.
DEVICE Piece piece_of_rows(const FloatProductParams& p, u32 tile, u32 size) {
    FOR_ROLLED (u32 group = 0, start = 0; group <= p.groups; group++) {
        // The rows after the last group come last, and have nothing to sum.
        u32 end = group < p.groups && p.offsets ? min(max(p.offsets[group + 1], start), p.rows) : p.rows;
        u32 tiles = div_ceil(end - start, size), first = start + tile * size;
        if (tile < tiles)
            return {first, min(size, end - first), 0, group < p.groups ? p.depth : 0, group * p.group_len, 0};
        tile -= tiles, start = end;
    }
    return {};
}

DEVICE Piece piece_of_outer(const FloatProductParams& p, u32 tile, u32 size) {
    u32 tiles = div_ceil(p.rows, size), matrix = tile / tiles, first = tile % tiles * size;
    u32 group = matrix % p.groups, split = matrix / p.groups;
    u32 end = p.offsets ? min(p.offsets[group + 1], p.depth) : p.depth;
    u32 start = p.offsets ? min(p.offsets[group], end) : 0;
    auto bound = [&](u32 part) { return start + u32(u64(end - start) * part / p.splits); };
    return {first, min(size, p.rows - first), bound(split), bound(split + 1), 0, u64(matrix) * p.rows * p.cols};
}

template <u32 TILE> DEVICE void multiply_tile(const FloatProductParams& p, bool rounds) {
    begin();
    u32 across = div_ceil(p.cols, TILE), first_col = blockIdx.x % across * TILE, cols = min(TILE, p.cols - first_col);
    Piece piece =
        p.is_outer ? piece_of_outer(p, blockIdx.x / across, TILE) : piece_of_rows(p, blockIdx.x / across, TILE);
    Factor right = {p.right.values + piece.right_offset, p.right.pitch, p.right.is_deep};
    Sums<TILE> sums;
    sums.add(Stream<TILE>(p.left, piece.first_row, piece.rows), {right, first_col, cols}, piece.first_depth,
             piece.end_depth, rounds);
    u64 corner = piece.out_offset + u64(piece.first_row) * p.cols + first_col;
    sums.store(p.out + corner, p.plus ? p.plus + corner : nullptr, p.cols, piece.rows, cols);
}

KERNEL(float_product, FloatProductParams, 2 * FLOAT_TILE) { multiply_tile<FLOAT_TILE>(p, p.rounds); }

// It reads half as much for the same sums.
KERNEL(wide_float_product, FloatProductParams, 2 * WIDE_FLOAT_TILE, 2) { multiply_tile<WIDE_FLOAT_TILE>(p, true); }
