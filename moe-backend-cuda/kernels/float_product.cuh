// A product of f32 matrices in any orientation, for weights that change at every step and so are never packed.
#pragma once
#include "common.cuh"

constexpr u32 FLOAT_DEPTH = 32;
constexpr u32 FLOAT_SHARE = FLOAT_TILE * FLOAT_DEPTH / FLOAT_THREADS;

// A tile's lines of one factor, on their way to shared memory. They keep their orientation, padded so that a warp's
// fragment meets every bank once.
struct Stream {
    static constexpr u32 DEEP_PITCH = FLOAT_DEPTH + 4, WIDE_PITCH = FLOAT_TILE + 8;
    static constexpr u32 FLOATS = FLOAT_TILE * DEEP_PITCH;

    Factor factor;
    u32 lines;
    float* shared;
    float held[FLOAT_SHARE];

    DEVICE Stream(Factor whole, u64 offset, u32 first_line, u32 lines, float* shared)
        : factor{whole.values + offset + u64(first_line) * (whole.is_deep ? whole.pitch : 1), whole.pitch,
                 whole.is_deep},
          lines(lines), shared(shared) {}

    DEVICE u32 across() const { return factor.is_deep ? FLOAT_DEPTH : FLOAT_TILE; }

    DEVICE void fetch(u32 first, u32 end) {
        u32 minor = threadIdx.x % across(), major = threadIdx.x / across(), step = FLOAT_THREADS / across();
        u32 majors = factor.is_deep ? lines : end - first, minors = factor.is_deep ? end - first : lines;
        const float* from = factor.values + u64(first) * (factor.is_deep ? 1 : factor.pitch) + minor;
        FOR_UNROLLED (u32 i = 0; i < FLOAT_SHARE; i++, major += step)
            held[i] = major < majors && minor < minors ? from[u64(major) * factor.pitch] : 0.0f;
    }

    DEVICE void share() {
        u32 pitch = factor.is_deep ? DEEP_PITCH : WIDE_PITCH, step = FLOAT_THREADS / across() * pitch;
        float* to = shared + threadIdx.x / across() * pitch + threadIdx.x % across();
        FOR_UNROLLED (u32 i = 0; i < FLOAT_SHARE; i++) to[i * step] = held[i];
    }

    DEVICE float value(u32 line, u32 depth) const {
        return shared[factor.is_deep ? line * DEEP_PITCH + depth : depth * WIDE_PITCH + line];
    }

    // Both factors pair the same two places, which is all that a sum needs.
    DEVICE u32 pair(u32 line, u32 depth) const { return to_bf16x2(value(line, depth), value(line, depth + 4)); }
};

// A warp's quarter of the tile, as tensor cores hold it.
struct Quarter {
    float sums[2][4][4] = {};
    u32 top = warp_id() / 2 * 32, left = warp_id() % 2 * 32;

    DEVICE u32 row(u32 i, u32 place) const { return top + 16 * i + place / 2 * 8 + lane_id() / 4; }
    DEVICE u32 col(u32 j, u32 place) const { return left + 8 * j + lane_id() % 4 * 2 + place % 2; }

    DEVICE void add_rounded(const Stream& a, const Stream& b) {
        FOR_ROLLED (u32 depth = lane_id() % 4; depth < FLOAT_DEPTH; depth += 16) {
            u32 rows[2][4];
            FOR_UNROLLED (u32 i = 0; i < 8; i++)
                rows[i / 4][i % 4] = a.pair(row(i / 4, i % 2 * 2), depth + i % 4 / 2 * 8);
            FOR_UNROLLED (u32 j = 0; j < 4; j++) {
                u32 line = left + 8 * j + lane_id() / 4, low = b.pair(line, depth), high = b.pair(line, depth + 8);
                FOR_UNROLLED (u32 i = 0; i < 2; i++) mma_bf16(sums[i][j], rows[i], low, high);
            }
        }
    }

    DEVICE void add_exact(const Stream& a, const Stream& b) {
        FOR_ROLLED (u32 depth = 0; depth < FLOAT_DEPTH; depth++)
            FOR_UNROLLED (u32 n = 0; n < 32; n++) {
                u32 i = n / 16, j = n / 4 % 4, place = n % 4;
                sums[i][j][place] += a.value(row(i, place), depth) * b.value(col(j, place), depth);
            }
    }
};

// The rows of one group that a block computes, and what it sums over.
struct Piece {
    u32 first_row, rows, first_depth, end_depth;
    u64 right_offset, out_offset;
};

// Offsets that do not ascend are held in order, so that no two blocks write the same row.
DEVICE Piece piece_of_rows(const FloatProductParams& p, u32 tile) {
    FOR_ROLLED (u32 group = 0, start = 0; group <= p.groups; group++) {
        // The rows after the last group come last, and have nothing to sum.
        u32 end = group < p.groups && p.offsets ? min(max(p.offsets[group + 1], start), p.rows) : p.rows;
        u32 tiles = div_ceil(end - start, FLOAT_TILE), first = start + tile * FLOAT_TILE;
        if (tile < tiles)
            return {first, min(FLOAT_TILE, end - first), 0, group < p.groups ? p.depth : 0, group * p.group_len, 0};
        tile -= tiles, start = end;
    }
    return {};
}

DEVICE Piece piece_of_outer(const FloatProductParams& p, u32 tile) {
    u32 tiles = div_ceil(p.rows, FLOAT_TILE), matrix = tile / tiles, first = tile % tiles * FLOAT_TILE;
    u32 group = matrix % p.groups, split = matrix / p.groups;
    u32 end = p.offsets ? min(p.offsets[group + 1], p.depth) : p.depth;
    u32 start = p.offsets ? min(p.offsets[group], end) : 0;
    auto bound = [&](u32 part) { return start + u32(u64(end - start) * part / p.splits); };
    return {first, min(FLOAT_TILE, p.rows - first), bound(split), bound(split + 1), 0, u64(matrix) * p.rows * p.cols};
}

KERNEL(float_product, FloatProductParams, FLOAT_THREADS) {
    __shared__ float staged[2][Stream::FLOATS];
    begin();
    u32 across = div_ceil(p.cols, FLOAT_TILE), first_col = blockIdx.x % across * FLOAT_TILE;
    Piece piece = p.is_outer ? piece_of_outer(p, blockIdx.x / across) : piece_of_rows(p, blockIdx.x / across);
    Stream a(p.left, 0, piece.first_row, piece.rows, staged[0]);
    Stream b(p.right, piece.right_offset, first_col, min(FLOAT_TILE, p.cols - first_col), staged[1]);
    Quarter quarter;
    // Each round fetches the next values while it multiplies the last.
    FOR_ROLLED (u32 depth = piece.first_depth; depth < piece.end_depth + FLOAT_DEPTH; depth += FLOAT_DEPTH) {
        bool has_more = depth < piece.end_depth;
        if (has_more) a.fetch(depth, piece.end_depth), b.fetch(depth, piece.end_depth);
        if (depth > piece.first_depth) p.rounds ? quarter.add_rounded(a, b) : quarter.add_exact(a, b);
        __syncthreads();
        if (has_more) a.share(), b.share();
        __syncthreads();
    }
    FOR_UNROLLED (u32 n = 0; n < 32; n++) {
        u32 row = quarter.row(n / 16, n % 4), col = quarter.col(n / 4 % 4, n % 4);
        u64 at = piece.out_offset + u64(piece.first_row + row) * p.cols + first_col + col;
        if (row < a.lines && col < b.lines)
            p.out[at] = quarter.sums[n / 16][n / 4 % 4][n % 4] + (p.plus ? p.plus[at] : 0.0f);
    }
}
