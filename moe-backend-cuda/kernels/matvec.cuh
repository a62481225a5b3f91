// Products of a few tokens, which only have to keep memory busy.
//
// A block takes every `job_blocks`th job, and a warp every 16th of a job's *tasks*: the ways of its units. The warp
// streams their tiles through a ring of its own, which runs ahead across jobs, and is filled before the previous launch
// has ended wherever the addresses are known by then.
#pragma once
#include "activations.cuh"
#include "guess.cuh"
#include "matvec_work.cuh"

DEVICE u32 way_of(const MatvecParams& p, u32 task) { return task & ((1u << p.way_bits) - 1); }
DEVICE u32 first_tile(const MatvecParams& p, u32 way) { return p.input.depth.value * way >> p.way_bits; }

// A place in the order in which a warp multiplies its tiles: `left` tiles from `next`, and then task `task` of `job`.
template <class L, class W> struct Cursor {
    u32 job, task, left = 0;
    const u8* next = nullptr;

    DEVICE bool has_more(const W& work, u32 jobs, u32 tasks) {
        while (left == 0 && job < jobs) {
            if (task < tasks) {
                Strip strip = work.strip(job, task >> work.p.way_bits);
                u32 way = way_of(work.p, task), first = first_tile(work.p, way);
                next = strip.tiles + (strip.index * work.p.input.depth.value + first) * L::BYTES;
                left = first_tile(work.p, way + 1) - first;
            }
            task += MATVEC_WARPS;
            if (task >= tasks) task = warp_id(), job += work.p.job_blocks;
        }
        return left > 0;
    }

    DEVICE const u8* take(u32 tiles) {
        left -= tiles, next += tiles * L::BYTES;
        return next - tiles * L::BYTES;
    }
};

template <class L, class W> struct Ring {
    static constexpr u32 SHALLOW = MATVEC_RING_BYTES / L::BYTES;
    const W& work;
    u32 jobs, tasks, bytes;
    u8* tiles;
    Cursor<L, W> cursor;
    u32 oldest = 0;
    bool has_ended = false;

    // Replaces the oldest tile.
    DEVICE void fetch() {
        if (cursor.has_more(work, jobs, tasks)) {
            fetch_tile<L>(tiles + oldest, cursor.take(1));
        } else if (!has_ended) {
            has_ended = true, work.after_last_fetch();
        }
        commit_copies();
        oldest = oldest + L::BYTES == bytes ? 0 : oldest + L::BYTES;
    }

    DEVICE void fill() {
        FOR_ROLLED (u32 byte = 0; byte < bytes; byte += L::BYTES) fetch();
        Cursor<L, W> ahead = cursor;
        FOR_ROLLED (u32 wanted = work.p.tiles_ahead; wanted > 0 && ahead.has_more(work, jobs, tasks);) {
            u32 count = min(wanted, ahead.left);
            const u8* from = ahead.take(count);
            if (lane_id() == 0) prefetch(from, count * L::BYTES);
            wanted -= count;
        }
    }

    DEVICE const u8* await_oldest() const {
        if (work.p.is_deep) await_copies<2 * SHALLOW - 1>();
        else await_copies<SHALLOW - 1>();
        __syncwarp();
        return tiles + oldest;
    }
};

// Converts `(x + scale * branch) * weight`, and finds the factor that makes it an RMS norm. Applying that to the
// products instead lets the conversion go ahead without a sum over the row.
DEVICE void add_norm_rows(const MatvecParams& p, const Lines& lines, float* squares, float* factors) {
    const NormParams& norm = p.add_norm;
    u32 rows = p.input.rows, depth = p.input.depth.value, mine = threadIdx.x / LINE_QUADS;
    FOR_ROLLED (u32 line = mine; line - mine < rows * depth; line += blockDim.x / LINE_QUADS) {
        QuadPlace place(line, p.input.depth);
        Quad weight = load_quad(norm.norm.weight, place.col, norm.width),
             x = norm_input(norm, min(place.row, rows - 1), place.col);
        float sum = 0.0f;
        FOR_UNROLLED (u32 i = 0; i < 4; i++) sum += x.v[i] * x.v[i], x.v[i] *= weight.v[i];
        store_lines(p.input, lines, place, rows, x);
        sum = warp_reduce<LINE_QUADS>(sum, Sum());
        if (threadIdx.x % LINE_QUADS == 0 && place.row < rows) squares[line] = sum;
    }
    __syncthreads();
    if (warp_id() >= rows) return;
    float sum = 0.0f;
    FOR_EACH_IN_WARP (line, depth) sum += squares[warp_id() * depth + line];
    sum = warp_reduce(sum, Sum());
    if (lane_id() == 0) factors[warp_id()] = inverse_deviation(norm.norm, sum, norm.width);
}

// The lines of the block's input rows: those made by an earlier launch, or its own in `staging`.
template <class W> DEVICE Lines input_lines(const W& work, u8* staging, float* spare) {
    const Activations& input = work.p.input;
    u64 pitch = u64(input.depth.value) * LINE_BYTES;
    if (input.lines) return {input.lines + work.first_row() * pitch, pitch, input.rows * pitch};
    pitch += MATVEC_ROW_PADDING;
    Lines lines = {staging, pitch, work.rows() * pitch};
    if (W::MAY_NORMALIZE && work.p.add_norm.branch) {
        add_norm_rows(work.p, lines, spare, work.header.factors);
    } else {
        convert_rows(input, input.x + u64(work.first_row()) * input.width, work.rows(), lines, 0, 1);
        __syncthreads();
    }
    return lines;
}

// Adds one tile times one plane's line to `sums`.
template <class L> DEVICE void multiply_tile(float (&sums)[4], const u8* tile, uint4 first, uint4 second) {
    u32 x[2 * STEPS] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    Decoder<L> decoder(tile, lane_id());
    // Two chains of instructions, each half as long. Small terms have their own, since the instruction truncates.
    float chains[2][4] = {};
    FOR_UNROLLED (u32 step = 0; step < STEPS; step++) {
        u32 terms[L::TERMS][4];
        decoder.terms(step, terms);
        FOR_UNROLLED (u32 term = 0; term < L::TERMS; term++)
            mma_bf16(chains[L::TERMS > 1 ? term > 0 : step % 2], terms[term], x[2 * step], x[2 * step + 1]);
    }
    FOR_UNROLLED (u32 i = 0; i < 4; i++)
        sums[i] += (chains[0][i] + chains[1][i]) * (i < 2 ? decoder.scales.x : decoder.scales.y);
}

// Shared memory is the header, two sets of slots, the rings, and the staged input.
template <class L, class W> DEVICE void matvec(const MatvecParams& p) {
    W work = {{p, at<MatvecHeader>(shared_memory(), 0)}};
    work.start();
    if (W::MAY_NORMALIZE && blockIdx.x >= p.job_blocks) {
        u32 row = blockIdx.x - p.job_blocks, norm_end = p.job_blocks + p.input.rows;
        if (blockIdx.x >= norm_end) return guess_experts(p, blockIdx.x - norm_end, gridDim.x - norm_end);
        await_earlier_launches();
        return normalize_row(p.add_norm, row);
    }
    u32 jobs = work.jobs(), tasks = work.units() << p.way_bits, g = lane_id() / 4, t = lane_id() % 4;
    u32 set_floats = p.slots * STRIP_ROWS, ring_bytes = (Ring<L, W>::SHALLOW * L::BYTES) << p.is_deep;
    float* sets = &at<float>(shared_memory(), MATVEC_HEADER_BYTES);
    u8* rings = &at<u8>(sets + 2 * set_floats, 0);
    Ring<L, W> ring = {work, jobs, tasks, ring_bytes, rings + warp_id() * ring_bytes, {blockIdx.x, warp_id()}};
    ring.fill();
    work.after_first_fetches();
    u32 guess = W::MAY_NORMALIZE ? guess_to_prefetch(p.guess) : NONE;
    Lines lines = input_lines(work, rings + MATVEC_WARPS * ring_bytes, sets + set_floats);
    if (guess != NONE) prefetch_guess(p.guess, guess);

    FOR_ROLLED (u32 job = blockIdx.x, set = 0; job < jobs; job += p.job_blocks, set ^= set_floats) {
        FOR_ROLLED (u32 task = warp_id(); task < tasks; task += MATVEC_WARPS) {
            u32 unit = task >> p.way_bits, way = way_of(p, task), columns = work.columns(job, unit);
            const u8* line = lines.bytes + work.input_row(job, unit, min(g, columns - 1)) * lines.pitch +
                             first_tile(p, way) * LINE_BYTES + 32 * t;
            float sums[4] = {};
            FOR_ROLLED (u32 left = first_tile(p, way + 1) - first_tile(p, way); left > 0; left--, line += LINE_BYTES) {
                uint4 first = read<uint4>(line, 0), second = read<uint4>(line, 16);
                const u8* tile = ring.await_oldest();
                FOR_ROLLED (u32 plane = 1;; plane++) {
                    multiply_tile<L>(sums, tile, first, second);
                    if (L::INTEGER || plane == p.input.planes) break;
                    const u8* next = line + plane * lines.plane_pitch;
                    first = read<uint4>(next, 0), second = read<uint4>(next, 16);
                }
                __syncwarp();
                ring.fetch();
            }
            FOR_UNROLLED (u32 i = 0; i < 2; i++) {
                if (2 * t + i >= columns) continue;
                Term term = work.term(job, unit, 2 * t + i, way == 0, {sums[i], sums[2 + i]});
                at<float2>(sets + set + ((term.slot << p.way_bits) + way) * STRIP_ROWS, 8 * g) = term.sums;
            }
        }
        __syncthreads();
        work.finish(job, threadIdx.x / STRIP_ROWS, {sets + set, p.way_bits, threadIdx.x % STRIP_ROWS});
    }
}
