// The edges of a few tokens, sorted for the matvecs.
#pragma once
#include "common.cuh"

struct Edge {
    u32 index;
    float weight;
};

struct alignas(16) Schedule {
    // Up to eight rows of one expert.
    struct alignas(8) Group {
        u32 expert;
        unsigned short first_row, rows;
    } groups[MATVEC_EDGES];

    // An edge, in order of expert. `term` is its place in order of token, then of expert.
    struct alignas(8) Row {
        float weight;
        unsigned short token, term;
    } rows[MATVEC_EDGES];

    // How many of each token's edges have an expert.
    u8 terms[ROUTE_WARPS];
    u32 group_count;
};
static_assert(sizeof(Schedule) == SCHEDULE_BYTES);

// One token's choices are distinct experts, so they need no sorting. Each lane has an edge.
DEVICE void schedule_alone(u32 k, Edge edge, Schedule& schedule) {
    schedule.groups[lane_id()] = {edge.index, u8(lane_id()), 1};
    schedule.rows[lane_id()] = {edge.weight, 0, u8(lane_id())};
    if (lane_id() == 0) schedule.terms[0] = k, schedule.group_count = k;
}

// There are so few edges that four threads just count those before each one.
DEVICE void make_schedule(const RouteParams& p, const Edge* edges, Schedule& schedule) {
    constexpr u32 SHARERS = ROUTE_WARPS * WARP / MATVEC_EDGES;
    __shared__ u32 first_rows[MATVEC_EDGES / 32];
    u32 count = p.tokens * p.k, index = threadIdx.x / SHARERS, token = index / p.k;
    if (threadIdx.x < MATVEC_EDGES / 32) first_rows[threadIdx.x] = 0;
    __syncthreads();
    Edge edge = edges[min(index, count - 1)];
    // Counters of one byte, which no count of edges overflows.
    constexpr u64 BEFORE = 1, ALIKE = 1 << 8, ALIKE_BEFORE = 1 << 16, BEFORE_IN_TOKEN = 1 << 24,
                  VALID_IN_TOKEN = 1ull << 32;
    u64 counters = 0;
    FOR_ROLLED (u32 other = threadIdx.x % SHARERS; other < count && index < count; other += SHARERS) {
        u32 theirs = edges[other].index;
        bool is_alike = theirs == edge.index, is_before = theirs < edge.index || (is_alike && other < index);
        bool is_in_token = other - token * p.k < p.k;
        counters += (is_before ? BEFORE + (is_alike ? ALIKE_BEFORE : 0) + (is_in_token ? BEFORE_IN_TOKEN : 0) : 0) +
                    (is_alike ? ALIKE : 0) + (is_in_token && theirs < p.expert_count ? VALID_IN_TOKEN : 0);
    }
    counters = warp_reduce<SHARERS>(counters, Sum());
    auto counted = [&](u64 counter) { return u32(counters / counter % 256); };
    u32 row = counted(BEFORE);
    bool writes = index < count && threadIdx.x % SHARERS == 0;
    bool leads = writes && edge.index < p.expert_count && counted(ALIKE_BEFORE) % MATVEC_TOKENS == 0;
    if (writes) schedule.rows[row] = {edge.weight, u8(token), u8(token * p.k + counted(BEFORE_IN_TOKEN))};
    if (writes && index == token * p.k) schedule.terms[token] = counted(VALID_IN_TOKEN);
    if (leads) atomicOr(&first_rows[row / 32], 1u << row % 32);
    __syncthreads();
    u32 group = 0, groups = 0;
    FOR_UNROLLED (u32 word = 0; word < MATVEC_EDGES / 32; word++) {
        groups += __popc(first_rows[word]);
        group += __popc(first_rows[word] & (word < row / 32 ? ~0u : word == row / 32 ? (1u << row % 32) - 1 : 0));
    }
    if (leads)
        schedule.groups[group] = {edge.index, u8(row), u8(min(counted(ALIKE) - counted(ALIKE_BEFORE), MATVEC_TOKENS))};
    if (threadIdx.x == 0) schedule.group_count = groups;
}
