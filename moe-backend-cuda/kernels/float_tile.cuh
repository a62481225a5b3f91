// A square tile of a product of f32 matrices in any orientation. Weights that change at every step are never packed.
#pragma once
#include "common.cuh"

constexpr u32 FLOAT_DEPTH = FLOAT_PITCH - 4;

// Values in shared memory.
struct View {
    const float* values;
    u32 line_step, depth_step;

    DEVICE float operator()(u32 line, u32 depth) const { return values[line * line_step + depth * depth_step]; }
    // Both factors pair the same two places, which is all that a sum needs.
    DEVICE u32 pair(u32 line, u32 depth) const { return to_bf16x2((*this)(line, depth), (*this)(line, depth + 4)); }
};

// Up to `TILE` lines of one factor, which pass through two stages of shared memory. They keep their orientation there,
// padded so that a warp's fragment meets every bank once.
template <u32 TILE> struct Stream {
    Factor factor;
    u32 lines;

    DEVICE Stream(Factor whole, u32 first_line, u32 lines) : factor(whole), lines(lines) {
        factor.values += u64(first_line) * (whole.is_deep ? whole.pitch : 1);
    }

    DEVICE u32 pitch() const { return factor.is_deep ? FLOAT_PITCH : TILE + 8; }
    DEVICE View view(const float* stage, u32) const {
        return {stage, factor.is_deep ? pitch() : 1, factor.is_deep ? 1 : pitch()};
    }

    DEVICE void fetch(float* stage, u32 first, u32 end) const {
        u32 majors = factor.is_deep ? lines : end - first, minors = factor.is_deep ? end - first : lines;
        u32 across = factor.is_deep ? FLOAT_DEPTH : TILE;
        const float* corner = factor.values + u64(first) * (factor.is_deep ? 1 : factor.pitch);
        bool is_aligned = (u64(corner) / 4 | factor.pitch | min(minors, across)) % 4 == 0;
        FOR_EACH_IN_BLOCK (quad, TILE * FLOAT_DEPTH / 4) {
            u32 major = factor.is_deep ? quad / (FLOAT_DEPTH / 4) : quad / (TILE / 4),
                minor = 4 * quad - major * across;
            const float* from = corner + u64(major) * factor.pitch + minor;
            float* to = stage + major * pitch() + minor;
            bool exists = major < majors && minor < minors;
            if (is_aligned) copy_async_or_zero(to, exists ? from : corner, exists);
            else
                FOR_ROLLED (u32 i = 0; i < 4; i++) to[i] = exists && minor + i < minors ? from[i] : 0.0f;
        }
    }
};

// A factor that is in shared memory already, from depth 0.
struct Resident {
    static constexpr u32 PITCH = FLOAT_TILE + 4;
    float values[FLOAT_TILE][PITCH];

    DEVICE View view(const float*, u32 depth) const { return {values[0] + depth, PITCH, 1}; }
    DEVICE void fetch(float*, u32, u32) const {}
};

// A thread's share of the tile, as tensor cores hold it. A block has `2 * TILE` threads.
template <u32 TILE> struct Sums {
    static constexpr u32 STRIPS = TILE / 32, STAGE = TILE * FLOAT_PITCH;
    float sums[STRIPS][4][4] = {};

    static DEVICE u32 row(u32 strip, u32 place) {
        return warp_id() % 2 * (TILE / 2) + 16 * strip + place / 2 * 8 + lane_id() / 4;
    }
    static DEVICE u32 first_col(u32 j) { return warp_id() / 2 * 32 + 8 * j; }
    static DEVICE u32 col(u32 j, u32 place) { return first_col(j) + lane_id() % 4 * 2 + place % 2; }

    // Calls `visit(row, col, index)` for each of its sums.
    template <class Visit> static DEVICE void for_each(Visit visit) {
        FOR_UNROLLED (u32 n = 0; n < 16 * STRIPS; n++) visit(row(n / 16, n % 4), col(n / 4 % 4, n % 4), n);
    }
    DEVICE float& operator[](u32 n) { return sums[n / 16][n / 4 % 4][n % 4]; }

    DEVICE void add_rounded(View a, View b) {
        FOR_ROLLED (u32 depth = lane_id() % 4; depth < FLOAT_DEPTH; depth += 16) {
            u32 rows[STRIPS][4];
            FOR_UNROLLED (u32 i = 0; i < 4 * STRIPS; i++)
                rows[i / 4][i % 4] = a.pair(row(i / 4, i % 2 * 2), depth + i % 4 / 2 * 8);
            FOR_UNROLLED (u32 j = 0; j < 4; j++) {
                u32 line = first_col(j) + lane_id() / 4, low = b.pair(line, depth), high = b.pair(line, depth + 8);
                FOR_UNROLLED (u32 i = 0; i < STRIPS; i++) mma_bf16(sums[i][j], rows[i], low, high);
            }
        }
    }

    DEVICE void add_exact(View a, View b) {
        FOR_ROLLED (u32 depth = 0; depth < FLOAT_DEPTH; depth++)
            for_each([&](u32 row, u32 col, u32 n) { (*this)[n] += a(row, depth) * b(col, depth); });
    }

    // Adds the products of the factors' lines from depth `first` to `end`. The whole block takes part.
    template <class Left> DEVICE void add(const Left& a, const Stream<TILE>& b, u32 first, u32 end, bool rounds) {
        float* stages = reinterpret_cast<float*>(shared_memory());
        // Each round fetches the next values while it multiplies the last.
        FOR_ROLLED (u32 depth = first, stage = 0; depth < end + FLOAT_DEPTH;
                    depth += FLOAT_DEPTH, stage = 2 * STAGE - stage) {
            if (depth < end) a.fetch(stages + stage, depth, end), b.fetch(stages + stage + STAGE, depth, end);
            commit_copies();
            if (depth > first) {
                const float* last = stages + (2 * STAGE - stage);
                View left = a.view(last, depth - FLOAT_DEPTH), right = b.view(last + STAGE, 0);
                rounds ? add_rounded(left, right) : add_exact(left, right);
            }
            await_copies<0>();
            __syncthreads();
        }
    }

    // Writes `rows` by `cols` of the tile, added to `plus` if there is one.
    DEVICE void store(float* out, const float* plus, u64 pitch, u32 rows, u32 cols) {
        for_each([&](u32 row, u32 col, u32 n) {
            u64 at = row * pitch + col;
            if (row < rows && col < cols) out[at] = (*this)[n] + (plus ? plus[at] : 0.0f);
        });
    }
};
