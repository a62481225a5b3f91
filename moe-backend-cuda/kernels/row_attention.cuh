// Attention within whole sequences and its gradient, as tiles of queries against tiles of keys.
//
// A block owns a tile of rows of one head, and a tile of their channels, so every sum has a fixed order.
#pragma once
#include "float_tile.cuh"

using Tile = Sums<FLOAT_TILE>;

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

// One head of some rows of `[tokens, heads, width]`.
struct HeadRows {
    u64 corner;
    u32 pitch, width, count;

    DEVICE HeadRows(const RowAttentionParams& p, u32 first, u32 heads, u32 head, u32 width)
        : corner((u64(first) * heads + head) * width), pitch(heads * width), width(width),
          count(min(FLOAT_TILE, p.tokens - first)) {}

    // The block's channels.
    DEVICE u32 first_channel() const { return min(blockIdx.y * FLOAT_TILE, width); }
    DEVICE u32 channels() const { return min(FLOAT_TILE, width - first_channel()); }
    DEVICE Stream<FLOAT_TILE> rows(const float* values) const { return {{values + corner, pitch, true}, 0, count}; }

    DEVICE Tile dots(const float* values, const HeadRows& others, const float* theirs, bool rounds) const {
        Tile dots;
        dots.add(rows(values), others.rows(theirs), 0, width, rounds);
        return dots;
    }

    // Adds to each row of `sums` these rows, by that row of `weights`.
    DEVICE void add_to(Tile& sums, Tile& weights, const float* values, bool rounds) const {
        __shared__ Resident shared;
        Tile::for_each([&](u32 row, u32 col, u32 n) { shared.values[row][col] = weights[n]; });
        sums.add(shared, {{values + corner, pitch, false}, first_channel(), channels()}, 0, count, rounds);
    }

    DEVICE void store(Tile& sums, float* values) const {
        sums.store(values + corner + first_channel(), nullptr, pitch, count, channels());
    }
};

// What is known of a tile's queries. One that does not exist sees no key.
struct Queries {
    u32 first_key[FLOAT_TILE];
    float log_mass[FLOAT_TILE], mean_pull[FLOAT_TILE];

    DEVICE void find_keys(const RowAttentionParams& p, u32 first) {
        FOR_EACH_IN_BLOCK (i, FLOAT_TILE)
            first_key[i] = first + i < p.tokens ? OwnRows(p, first + i).first_seen_by(p, first + i) : NONE;
    }

    DEVICE bool sees(u32 first, u32 query, u32 key) const { return key >= first_key[query] && key <= first + query; }
};

// The output, or the gradients of queries and sinks. The longest rows start first.
KERNEL(attend_by_query, RowAttentionParams, 2 * FLOAT_TILE) {
    __shared__ Queries queries;
    __shared__ Resident scores;
    begin();
    u32 block = gridDim.x - 1 - blockIdx.x, first = block / p.heads * FLOAT_TILE, head = block % p.heads;
    u32 key_head = head / (p.heads / p.key_heads);
    HeadRows q(p, first, p.heads, head, p.width), out(p, first, p.heads, head, p.value_width);
    queries.find_keys(p, first);
    __syncthreads();
    u32 first_key = queries.first_key[0], end = first + q.count;

    // Two threads share each query.
    u32 own = threadIdx.x / 2, half = threadIdx.x % 2;
    float sink = p.sinks ? p.sinks[head] : -infinity(), peak = fmaxf(sink, -3e38f), mass = 0.0f, mean = 0.0f;
    FOR_ROLLED (u32 start = first_key; start < end; start += FLOAT_TILE) {
        Tile dots = q.dots(p.q, {p, start, p.key_heads, key_head, p.width}, p.keys, p.rounds);
        Tile::for_each([&](u32 row, u32 col, u32 n) {
            scores.values[row][col] = queries.sees(first, row, start + col) ? p.scale * dots[n] : -infinity();
        });
        __syncthreads();
        float higher = peak;
        FOR_ROLLED (u32 col = half; col < FLOAT_TILE; col += 2) higher = fmaxf(higher, scores.values[own][col]);
        mass *= expf(peak - higher), peak = higher;
        FOR_ROLLED (u32 col = half; col < FLOAT_TILE; col += 2) mass += expf(scores.values[own][col] - peak);
    }
    float highest = warp_reduce<2>(peak, Max());
    float log_mass = highest + logf(warp_reduce<2>(mass * expf(peak - highest), Sum()) + expf(sink - highest));
    bool has_gradient = p.d_out && own < q.count;
    u64 query = u64(first + own) * p.heads + head;
    FOR_ROLLED (u32 col = half; has_gradient && col < p.value_width; col += 2)
        mean += p.d_out[query * p.value_width + col] * p.out[query * p.value_width + col];
    mean = warp_reduce<2>(mean, Sum());
    if (half == 0) queries.log_mass[own] = log_mass, queries.mean_pull[own] = mean;
    if (half == 0 && has_gradient && blockIdx.y == 0) {
        at<float2>(p.summaries + 2 * query, 0) = {log_mass, mean};
        p.d_sinks[query] = -expf(sink - log_mass) * mean;
    }

    Tile result;
    FOR_ROLLED (u32 start = first_key; start < end; start += FLOAT_TILE) {
        HeadRows keys(p, start, p.key_heads, key_head, p.width), values(p, start, p.key_heads, key_head, p.value_width);
        Tile weights = q.dots(p.q, keys, p.keys, p.rounds);
        Tile pulls = p.d_out ? out.dots(p.d_out, values, p.values, p.rounds) : Tile();
        Tile::for_each([&](u32 row, u32 col, u32 n) {
            float slope = p.d_out ? p.scale * (pulls[n] - queries.mean_pull[row]) : 1.0f;
            float share = expf(p.scale * weights[n] - queries.log_mass[row]);
            weights[n] = queries.sees(first, row, start + col) ? share * slope : 0.0f;
        });
        HeadRows(p.d_out ? keys : values).add_to(result, weights, p.d_out ? p.keys : p.values, p.rounds);
    }
    HeadRows(p.d_out ? q : out).store(result, p.d_out ? p.d_q : p.out);
}

// The gradients of keys and values.
KERNEL(attend_by_key, RowAttentionParams, 2 * FLOAT_TILE) {
    __shared__ Queries queries;
    begin();
    u32 first = blockIdx.x / p.key_heads * FLOAT_TILE, key_head = blockIdx.x % p.key_heads;
    HeadRows keys(p, first, p.key_heads, key_head, p.width), values(p, first, p.key_heads, key_head, p.value_width);
    u32 group = p.heads / p.key_heads, last = first + keys.count - 1;
    OwnRows latest(p, last);
    Tile d_keys, d_values;
    FOR_ROLLED (u32 start = first; start <= last || (start < latest.end && latest.first_seen_by(p, start) <= last);
                start += FLOAT_TILE) {
        queries.find_keys(p, start);
        FOR_ROLLED (u32 head = key_head * group; head < (key_head + 1) * group; head++) {
            HeadRows q(p, start, p.heads, head, p.width), out(p, start, p.heads, head, p.value_width);
            FOR_EACH_IN_BLOCK (i, q.count) {
                float2 summary = read<float2>(p.summaries + 2 * (u64(start + i) * p.heads + head), 0);
                queries.log_mass[i] = summary.x, queries.mean_pull[i] = summary.y;
            }
            Tile shares = keys.dots(p.keys, q, p.q, p.rounds), slopes = values.dots(p.values, out, p.d_out, p.rounds);
            Tile::for_each([&](u32 row, u32 col, u32 n) {
                bool counts = queries.sees(start, col, first + row);
                shares[n] = counts ? expf(p.scale * shares[n] - queries.log_mass[col]) : 0.0f;
                slopes[n] = counts ? shares[n] * p.scale * (slopes[n] - queries.mean_pull[col]) : 0.0f;
            });
            out.add_to(d_values, shares, p.d_out, p.rounds);
            q.add_to(d_keys, slopes, p.q, p.rounds);
        }
    }
    keys.store(d_keys, p.d_keys);
    values.store(d_values, p.d_values);
}
