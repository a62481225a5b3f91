// The three kinds of work that a matvec does.
//
// Work comes in *jobs*, each giving 16 outputs per token. A job has *units*, which are strips to multiply. A unit is
// cut along its inputs into *ways*, whose sums go to neighbouring *slots* in shared memory.
#pragma once
#include "norm.cuh"
#include "route.cuh"

struct MatvecHeader {
    Schedule schedule;
    // What each token's sums are multiplied by after a fused norm.
    float factors[MATVEC_TOKENS];
};
static_assert(sizeof(MatvecHeader) <= MATVEC_HEADER_BYTES);

// A strip of one of a part's matrices.
struct Strip {
    const u8* tiles;
    u64 index;
};

// A way's sums for one token and two neighbouring outputs, and the first of the slots for all its ways.
struct Term {
    u32 slot;
    float2 sums;
};

// What a thread needs to finish output `row` of a strip.
struct JobSums {
    const float* slots;
    u32 way_bits, row;

    // Adds all ways of `count` neighbouring terms.
    DEVICE float total(u32 first, u32 count = 1) const {
        const float* next = slots + (first << way_bits) * STRIP_ROWS + row;
        float sum = 0.0f;
        FOR_ROLLED (int left = count << way_bits; left > 0; left -= 8, next += 8 * STRIP_ROWS) {
            FOR_UNROLLED (int i = 0; i < 8; i++) sum += i < left ? next[i * STRIP_ROWS] : 0.0f;
        }
        return sum;
    }
};

DEVICE float bias_of(const Part& part, u32 expert, u32 row) {
    return part.bias && row < part.rows ? part.bias[u64(expert) * part.rows + row] : 0.0f;
}

// Turns a projection's job into a strip of the part that it returns.
DEVICE const Part& part_of(const MatvecParams& p, u32& job) {
    u32 first = div_ceil(p.parts[0].rows, STRIP_ROWS), second = first + div_ceil(p.parts[1].rows, STRIP_ROWS);
    u32 part = (job >= first) + (job >= second);
    job -= job >= second ? second : job >= first ? first : 0;
    return p.parts[part];
}

// Keeps memory busy while this launch ends and the next starts. A block asks L2 for sixteen shares.
DEVICE void prefetch_next(const MatvecParams& p, u32 share) {
    constexpr u32 SHARE_BYTES = 4096;
    u32 byte = (blockIdx.x * MATVEC_WARPS + share) * SHARE_BYTES;
    if (byte < p.next_bytes) prefetch(p.next_weights + byte, min(p.next_bytes - byte, SHARE_BYTES));
}

struct Work {
    static constexpr bool MAY_NORMALIZE = false;
    const MatvecParams& p;
    MatvecHeader& header;

    DEVICE u32 first_row() const { return 0; }
    DEVICE u32 rows() const { return p.input.rows; }
    DEVICE void after_first_fetches() const { await_earlier_launches(); }
};

// Up to three matrices times the eight tokens that `blockIdx.y` names. A job is a strip.
struct Projection : Work {
    static constexpr bool MAY_NORMALIZE = true;

    DEVICE void start() const {
        let_next_launch_start();
        if (blockIdx.x == 0) prefetch_normalizer(p.add_norm.norm, p.add_norm.width);
    }

    DEVICE u32 first_row() const { return blockIdx.y * MATVEC_TOKENS; }
    DEVICE u32 rows() const { return min(p.input.rows - first_row(), MATVEC_TOKENS); }
    DEVICE u32 jobs() const { return p.strips.value; }
    DEVICE u32 units() const { return 1; }
    DEVICE u32 columns(u32, u32) const { return rows(); }
    DEVICE u32 input_row(u32, u32, u32 column) const { return column; }
    DEVICE Term term(u32, u32, u32 column, bool, float2 sums) const { return {column, sums}; }

    DEVICE Strip strip(u32 job, u32) const {
        const Part& part = part_of(p, job);
        return {part.tiles, job};
    }

    DEVICE void finish(u32 job, u32 column, JobSums sums) const {
        if (column >= rows()) return;
        const Part& part = part_of(p, job);
        u32 row = job * STRIP_ROWS + sums.row;
        float bias = bias_of(part, 0, row), factor = p.add_norm.branch ? header.factors[column] : 1.0f;
        float out = factor * sums.total(column) + bias;
        if (row < part.rows) at<float>(part.out, 4 * (u64(first_row() + column) * part.rows + row)) = out;
    }
};

// The gated activations of each row of the schedule. A job is a strip of gate and of up, for one group.
struct GateUp : Work {
    // Every block routes for itself, which is quicker than waiting for another launch to do so.
    DEVICE void start() const {
        const RouteParams& route = p.route;
        if (blockIdx.x == 0) prefetch_floats(route.bias, route.expert_count);
        await_earlier_launches();
        // The slots and the rings are not in use yet.
        Edge* edges = &at<Edge>(shared_memory(), MATVEC_HEADER_BYTES);
        bool is_alone = route.logits && route.tokens == 1;
        if (route.logits && warp_id() < route.tokens) {
            u32* scores = &at<u32>(edges + MATVEC_EDGES, 4 * warp_id() * route.expert_count);
            Edge edge = route_token(route, warp_id(), scores);
            if (is_alone) schedule_alone(route.k, edge, header.schedule);
            else if (lane_id() < route.k) edges[warp_id() * route.k + lane_id()] = edge;
            if (blockIdx.x == 0) store_edge(route, warp_id(), edge);
        }
        if (!route.logits && threadIdx.x < route.tokens * route.k)
            edges[threadIdx.x] = {route.experts[threadIdx.x], route.weights[threadIdx.x]};
        if (!is_alone) make_schedule(route, edges, header.schedule);
        __syncthreads();
    }

    // The down product reads the schedule without waiting for this launch to end, so it must not start earlier.
    DEVICE void after_first_fetches() const {
        if (blockIdx.x == gridDim.x - 1) {
            if (threadIdx.x < SCHEDULE_BYTES / 16) {
                at<uint4>(p.route.schedule, 16 * threadIdx.x) = read<uint4>(&header.schedule, 16 * threadIdx.x);
                __threadfence();
            }
            __syncthreads();
        }
        let_next_launch_start();
    }

    DEVICE Schedule::Group group(u32 job) const { return header.schedule.groups[job / p.strips]; }
    DEVICE u32 jobs() const { return header.schedule.group_count * p.strips.value; }
    DEVICE u32 units() const { return 2; }
    DEVICE u32 columns(u32 job, u32) const { return group(job).rows; }
    DEVICE u32 input_row(u32 job, u32, u32 column) const {
        return header.schedule.rows[group(job).first_row + column].token;
    }
    DEVICE Term term(u32, u32 unit, u32 column, bool, float2 sums) const { return {2 * column + unit, sums}; }
    DEVICE Strip strip(u32 job, u32 unit) const {
        return {p.parts[unit].tiles, u64(group(job).expert) * p.strips.value + job % p.strips};
    }

    DEVICE void finish(u32 job, u32 column, JobSums sums) const {
        Schedule::Group rows = group(job);
        u32 row = job % p.strips * STRIP_ROWS + sums.row, inner = p.parts[0].rows;
        if (column >= rows.rows || row >= inner) return;
        auto of = [&](u32 unit) { return bias_of(p.parts[unit], rows.expert, row) + sums.total(2 * column + unit); };
        at<float>(p.parts[0].out, 4 * (u64(rows.first_row + column) * inner + row)) = gate(p.gating, of(0), of(1));
    }
};

// The down product and the weighted sum. A job is one strip of every group's matrix, so a block has all of a sum's
// terms.
struct Down : Work {
    DEVICE void start() const {
        let_next_launch_start();
        if (threadIdx.x < SCHEDULE_BYTES / 16)
            at<uint4>(&header.schedule, 16 * threadIdx.x) =
                __ldcg(reinterpret_cast<const uint4*>(p.route.schedule) + threadIdx.x);
        __syncthreads();
    }

    DEVICE u32 jobs() const { return p.strips.value; }
    DEVICE u32 units() const { return header.schedule.group_count; }
    DEVICE u32 columns(u32, u32 group) const { return header.schedule.groups[group].rows; }
    DEVICE u32 input_row(u32, u32 group, u32 column) const { return header.schedule.groups[group].first_row + column; }
    DEVICE Strip strip(u32 job, u32 group) const {
        return {p.parts[0].tiles, u64(header.schedule.groups[group].expert) * jobs() + job};
    }

    DEVICE Term term(u32 job, u32 group, u32 column, bool is_first_way, float2 sums) const {
        Schedule::Row edge = header.schedule.rows[input_row(job, group, column)];
        if (is_first_way && p.parts[0].bias) {
            u32 expert = header.schedule.groups[group].expert, row = job * STRIP_ROWS + lane_id() / 4 * 2;
            sums = {sums.x + bias_of(p.parts[0], expert, row), sums.y + bias_of(p.parts[0], expert, row + 1)};
        }
        return {edge.term, {edge.weight * sums.x, edge.weight * sums.y}};
    }

    DEVICE void finish(u32 job, u32 token, JobSums sums) const {
        const Part& part = p.parts[0];
        u32 row = job * STRIP_ROWS + sums.row;
        if (token >= p.route.tokens || row >= part.rows) return;
        at<float>(part.out, 4 * (u64(token) * part.rows + row)) =
            sums.total(token * p.route.k, header.schedule.terms[token]);
    }
};
