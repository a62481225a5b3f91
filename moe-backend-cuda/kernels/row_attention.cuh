// Attention within whole sequences and its gradient, in f32. A warp owns one head of one row, and each lane scores
// one of the rows that it meets, so every sum has a fixed order.
#pragma once
#include "common.cuh"

DEVICE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / WARP) + warp_id(); }

DEVICE float warp_dot(const float* a, const float* b, u32 len) {
    float sum = 0.0f;
    FOR_EACH_IN_WARP (i, len) sum += a[i] * b[i];
    return warp_reduce(sum, Sum());
}

DEVICE float lane_dot(const float* a, const float* b, u32 len) {
    float sum = 0.0f;
    _Pragma("unroll 4") for (u32 col = 0; col < len; col += 4) {
        Quad x = load_quad(a, col, len), y = load_quad(b, col, len);
        sum += (x.v[0] * y.v[0] + x.v[1] * y.v[1]) + (x.v[2] * y.v[2] + x.v[3] * y.v[3]);
    }
    return sum;
}

// One head of each row of `[tokens, heads, width]`.
template <class T> struct Head {
    T* first;
    u64 pitch;
    u32 width;

    DEVICE Head(T* values, u32 heads, u32 head, u32 width)
        : first(values + u64(head) * width), pitch(u64(heads) * width), width(width) {}

    DEVICE T* operator[](u32 row) const { return first + row * pitch; }
    DEVICE void clear(u32 row) const {
        FOR_EACH_IN_WARP (col, width) (*this)[row][col] = 0.0f;
    }

    // Adds to `out` the rows from `start` to `end`, at most a warp of them, each times its lane's weight.
    DEVICE void add_to(float* out, u32 start, u32 end, float weight) const {
        FOR_ROLLED (u32 base = 0; base < width; base += WARP) {
            u32 col = min(base + lane_id(), width - 1);
            float sum = 0.0f;
            _Pragma("unroll 8") for (u32 lane = 0; lane < min(WARP, end - start); lane++) sum +=
                __shfl_sync(ALL_LANES, weight, lane) * (*this)[start + lane][col];
            if (base + lane_id() < width) out[col] += sum;
        }
    }
};

// The rows of the sequence that has `token`. Whatever `starts` holds, they include it and exist.
struct OwnRows {
    u32 start, end;

    DEVICE OwnRows(const RowAttentionParams& p, u32 token) {
        u32 sequence = sequence_of_row(p, token);
        start = min(p.starts[sequence], token);
        end = min(max(p.starts[min(sequence + 1, p.sequences)], token + 1), p.tokens);
    }

    DEVICE u32 first_seen_by(const RowAttentionParams& p, u32 token) const {
        if (p.span == SpanKind::Causal) return start;
        u32 position = token - start;
        return token - (p.span == SpanKind::Window ? min(position, p.span_size - 1) : position % p.span_size);
    }
};

// The output, or the gradients of queries and sinks.
KERNEL(attend_by_query, RowAttentionParams, 256) {
    begin();
    u32 query = warp_in_grid(), token = query / p.heads, head = query % p.heads;
    if (token >= p.tokens) return;
    u32 key_head = head / (p.heads / p.key_heads), first = OwnRows(p, token).first_seen_by(p, token);
    Head<const float> keys(p.keys, p.key_heads, key_head, p.width),
        values(p.values, p.key_heads, key_head, p.value_width);
    auto score = [&](u32 key) { return p.scale * lane_dot(p.q + u64(query) * p.width, keys[key], p.width); };

    float sink = p.sinks ? p.sinks[head] : -infinity(), peak = fmaxf(sink, -3e38f), mass = 0.0f;
    FOR_ROLLED (u32 key = first + lane_id(); key <= token; key += WARP) {
        float own = score(key), higher = fmaxf(peak, own);
        mass = mass * expf(peak - higher) + expf(own - higher), peak = higher;
    }
    float highest = warp_reduce(peak, Max());
    float log_mass = highest + logf(warp_reduce(mass * expf(peak - highest), Sum()) + expf(sink - highest));

    float *out = p.out + u64(query) * p.value_width, mean = 0.0f;
    const float* d_out = p.d_out ? p.d_out + u64(query) * p.value_width : nullptr;
    if (d_out) {
        mean = warp_dot(d_out, out, p.value_width);
        if (lane_id() == 0) {
            at<float2>(p.summaries + 2 * u64(query), 0) = {log_mass, mean};
            p.d_sinks[query] = -expf(sink - log_mass) * mean;
        }
    }
    Head<float> result(d_out ? p.d_q : p.out, p.heads, head, d_out ? p.width : p.value_width);
    result.clear(token);
    FOR_ROLLED (u32 start = first; start <= token; start += WARP) {
        u32 key = min(start + lane_id(), token);
        float weight = expf(score(key) - log_mass);
        if (d_out) weight *= p.scale * (lane_dot(d_out, values[key], p.value_width) - mean);
        (d_out ? keys : values).add_to(result[token], start, token + 1, weight);
    }
}

// The gradients of keys and values.
KERNEL(attend_by_key, RowAttentionParams, 256) {
    begin();
    u32 key = warp_in_grid(), token = key / p.key_heads, key_head = key % p.key_heads, group = p.heads / p.key_heads;
    if (token >= p.tokens) return;
    OwnRows own(p, token);
    Head<float> d_keys(p.d_keys, p.key_heads, key_head, p.width),
        d_values(p.d_values, p.key_heads, key_head, p.value_width);
    d_keys.clear(token), d_values.clear(token);
    FOR_ROLLED (u32 head = key_head * group; head < (key_head + 1) * group; head++) {
        Head<const float> q(p.q, p.heads, head, p.width), d_out(p.d_out, p.heads, head, p.value_width);
        FOR_ROLLED (u32 start = token; start < own.end && own.first_seen_by(p, start) <= token; start += WARP) {
            u32 row = min(start + lane_id(), own.end - 1);
            float2 summary = read<float2>(p.summaries + 2 * (u64(row) * p.heads + head), 0);
            float score = p.scale * lane_dot(q[row], p.keys + u64(key) * p.width, p.width);
            float share = own.first_seen_by(p, row) <= token ? expf(score - summary.x) : 0.0f;
            float pull = lane_dot(d_out[row], p.values + u64(key) * p.value_width, p.value_width);
            d_out.add_to(d_values[token], start, own.end, share);
            q.add_to(d_keys[token], start, own.end, share * p.scale * (pull - summary.y));
        }
    }
}
