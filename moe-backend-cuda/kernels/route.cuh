// Token-choice routing by one warp: scores, group limit, top-k and weights. It takes up to 32 choices and 32 groups.
#pragma once
#include "schedule.cuh"

// A bit for each group that the token may use. A lane ranks one group.
DEVICE u32 best_groups(const RouteParams& p, const u32* keys) {
    u32 lane = lane_id(), size = p.expert_count / p.group_count;
    float sum = 0.0f;
    u64 limit = ~0ull;
    __syncwarp();
    FOR_ROLLED (u32 n = 0; n < p.group_rank_by && lane < p.group_count; n++) {
        u64 best = 0;
        // Each lane starts elsewhere in its group, to read from another bank.
        u32 member = lane % size;
#pragma unroll 4
        for (u32 i = 0; i < size; i++, member = member + 1 == size ? 0 : member + 1) {
            u64 rank = rank_of(keys[lane * size + member], member);
            if (rank < limit && rank > best) best = rank;
        }
        limit = best;
        sum += from_order_key(best >> 32);
    }
    u64 mine = rank_of(order_key(sum), lane);
    u32 better = 0;
    FOR_ROLLED (u32 group = 0; group < p.group_count; group++) better += __shfl_sync(ALL_LANES, mine, group) > mine;
    return __ballot_sync(ALL_LANES, better < p.group_keep);
}

// Each lane has `COUNT` experts in registers, since a few tokens' routing is a chain of latencies.
template <u32 COUNT> DEVICE Edge route_in_registers(const RouteParams& p, const float* logits, u32* shared) {
    auto expert = [](u32 i) { return i * WARP + lane_id(); };
    float scores[COUNT], biases[COUNT];
    FOR_UNROLLED (u32 i = 0; i < COUNT; i++) {
        scores[i] = expert(i) < p.expert_count ? __ldcg(logits + expert(i)) : -infinity();
        biases[i] = expert(i) < p.expert_count && p.bias ? __ldcg(p.bias + expert(i)) : 0.0f;
    }
    if (p.score == ScoreKind::Softmax) {
        float peak = -infinity(), mass = 0.0f;
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) peak = fmaxf(peak, scores[i]);
        peak = from_order_key(__reduce_max_sync(ALL_LANES, order_key(peak)));
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) mass += scores[i] = expf(scores[i] - peak);
        float share = fast_reciprocal(warp_reduce(mass, Sum()));
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) scores[i] *= share;
    } else if (p.score == ScoreKind::Sigmoid) {
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) scores[i] = sigmoid(scores[i]);
    } else if (p.score == ScoreKind::SqrtSoftplus) {
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) scores[i] = sqrtf(softplus(scores[i]));
    }

    u32 keys[COUNT];
    FOR_UNROLLED (u32 i = 0; i < COUNT; i++)
        keys[i] = expert(i) < p.expert_count ? order_key(scores[i] + biases[i]) : 0;
    if (p.group_count) {
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++)
            if (keys[i]) shared[expert(i)] = keys[i];
        u32 kept = best_groups(p, shared), size = p.expert_count / p.group_count;
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++)
            if (keys[i] && !(kept >> expert(i) / size & 1)) keys[i] = order_key(-infinity());
        __syncwarp();
    }
    FOR_UNROLLED (u32 i = 0; i < COUNT; i++)
        if (keys[i]) shared[expert(i)] = __float_as_uint(scores[i]);

    u32 chosen = 0;
    FOR_ROLLED (u32 j = 0; j < p.k; j++) {
        u32 top = 0, winner = NONE;
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) top = max(top, keys[i]);
        top = __reduce_max_sync(ALL_LANES, top);
        FOR_UNROLLED (u32 i = COUNT; i-- > 0;) winner = keys[i] == top ? expert(i) : winner;
        winner = __reduce_min_sync(ALL_LANES, winner);
        FOR_UNROLLED (u32 i = 0; i < COUNT; i++) keys[i] = winner == expert(i) ? 0 : keys[i];
        if (lane_id() == j) chosen = winner;
    }
    __syncwarp();
    return {chosen, __uint_as_float(shared[chosen])};
}

// Lane `j` gets the token's `j`th edge. `shared` is memory for one value per expert.
DEVICE Edge route_token(const RouteParams& p, u32 token, u32* shared) {
    const float* logits = p.logits + u64(token) * p.expert_count;
    Edge edge = p.expert_count <= 4 * WARP ? route_in_registers<4>(p, logits, shared)
                                           : route_in_registers<ROUTE_MAX_EXPERTS / WARP>(p, logits, shared);
    bool has_edge = lane_id() < p.k;
    float weight = edge.weight;
    if (p.weighting == WeightingKind::Softmax)
        weight = expf(weight - warp_reduce(has_edge ? weight : -infinity(), Max()));
    // After a softmax the sum is at least one, so the guard against 0/0 changes nothing.
    if (p.weighting != WeightingKind::Score) weight /= warp_reduce(has_edge ? weight : 0.0f, Sum()) + 1e-20f;
    return {edge.index, weight * p.scale};
}

DEVICE void store_edge(const RouteParams& p, u32 token, Edge edge) {
    u64 place = u64(token) * p.k + lane_id();
    if (lane_id() < p.k) p.experts[place] = edge.index, p.weights[place] = edge.weight;
}
