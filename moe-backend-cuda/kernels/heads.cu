// What happens to heads before attention: norm, rotation, and the store into the cache.
#include "cache.cuh"
#include "norm.cuh"

KERNEL(angles, AnglesParams, 1024) {
    begin();
    FOR_EACH_IN_GRID (i, p.len) {
        u64 token = i / p.count, pair = i % p.count;
        float sine, cosine;
        sincosf(__fmul_rn(float(p.positions[token]), p.frequencies[pair]), &sine, &cosine);
        p.out[2 * token * p.count + pair] = p.scale * cosine;
        p.out[(2 * token + 1) * p.count + pair] = p.scale * sine;
    }
}

constexpr u32 LANE_CHANNELS = HEAD_CHANNELS / WARP;

// What one channel needs. All of it is loaded before any is used, so that the kernel waits for memory once.
struct Channel {
    u32 index, partner;
    float x, weight, bias, cosine, sine;

    DEVICE void place(const HeadsParams& p, const Heads& heads, u32 channel) {
        u32 turning = channel - p.start, apart = p.is_adjacent ? 1 : p.pairs;
        bool is_second = p.is_adjacent ? turning % 2 : turning >= p.pairs;
        index = channel, partner = !heads.turns || turning >= 2 * p.pairs ? NONE
                                   : is_second                            ? channel - apart
                                                                          : channel + apart;
    }

    DEVICE void load(const HeadsParams& p, const Heads& heads, const float* row, const float* angles) {
        bool exists = index < heads.width, turns = partner != NONE;
        u32 pair = (min(index, partner) - p.start) >> p.is_adjacent;
        x = exists ? row[index] : 0.0f;
        weight = exists && heads.norm.weight ? heads.norm.weight[index] : 0.0f;
        bias = exists && heads.norm.bias ? heads.norm.bias[index] : 0.0f;
        cosine = turns ? angles[pair] : 0.0f, sine = turns ? angles[p.pairs + pair] : 0.0f;
    }
};

template <class Join> DEVICE float over_head(const HeadsParams& p, float value, Join join) {
    return p.warps_per_head > 1 ? block_reduce(value, join, 0.0f) : warp_reduce(value, join);
}

template <class T, class Encode>
DEVICE void store(const Channel (&channels)[LANE_CHANNELS], u32 width, T* to, Encode encode) {
    FOR_UNROLLED (const Channel& c : channels)
        if (c.index < width) to[c.index] = encode(c.x);
}

// A warp takes a head of one token, or a block does if heads are wide.
KERNEL(finish_heads, HeadsParams, 1024) {
    let_next_launch_start();
    if (blockIdx.x == 0)
        FOR_ROLLED (u32 i = 0; i < 2; i++) prefetch_normalizer(p.streams[i].norm, p.streams[i].width);
    // A step's angles have left L2 by the next layer.
    if (blockIdx.x == 0 && p.tokens <= MATVEC_TOKENS) prefetch_floats(p.angles, 2 * p.tokens * p.pairs);
    bool is_wide = p.warps_per_head > 1;
    u32 per_token = p.streams[0].heads + p.streams[1].heads + p.streams[2].heads;
    u32 index = is_wide ? blockIdx.x : blockIdx.x * (blockDim.x / WARP) + warp_id();
    u32 token = index / per_token, head = index % per_token, stream = 0;
    if (token >= p.tokens) return await_earlier_launches();
    while (head >= p.streams[stream].heads) head -= p.streams[stream++].heads;
    const Heads heads = p.streams[stream];
    u64 first = (u64(token) * heads.heads + head) * heads.width;
    float* row = &at<float>(shared_memory(), is_wide ? 0 : 4 * HEAD_CHANNELS * warp_id());
    auto total = [&](float value) { return over_head(p, value, Sum()); };
    Channel channels[LANE_CHANNELS];
    FOR_UNROLLED (u32 i = 0; i < LANE_CHANNELS; i++)
        channels[i].place(p, heads, (is_wide ? HEAD_CHANNELS * warp_id() : 0) + WARP * i + lane_id());

    u32 slot = heads.out ? 0 : p.slots[token];
    await_earlier_launches();
    FOR_UNROLLED (Channel& c : channels) c.load(p, heads, heads.x + first, p.angles + 2 * u64(token) * p.pairs);
    if (heads.norm.weight) {
        float mean = 0.0f, squares = 0.0f;
        if (heads.norm.centers)
            mean = total(channels[0].x + channels[1].x + channels[2].x + channels[3].x) / heads.width;
        FOR_UNROLLED (Channel& c : channels) squares += c.index < heads.width ? (c.x - mean) * (c.x - mean) : 0.0f;
        float factor = inverse_deviation(heads.norm, total(squares), heads.width);
        FOR_UNROLLED (Channel& c : channels) c.x = (c.x - mean) * factor * c.weight + c.bias;
    }
    FOR_UNROLLED (Channel& c : channels) row[c.index] = c.x;
    if (is_wide) __syncthreads();
    else __syncwarp();
    FOR_UNROLLED (Channel& c : channels) {
        if (c.partner != NONE) c.x = c.x * c.cosine + (c.partner < c.index ? row[c.partner] : -row[c.partner]) * c.sine;
    }

    const Cache& cache = heads.cache;
    if (!heads.out && slot / PAGE_TOKENS >= cache.pages) return;
    u8* page = head_of_page(cache, slot / PAGE_TOKENS, head);
    u32 start = slot % PAGE_TOKENS * heads.width;
    if (cache.kind == CacheKind::F32) {
        store(channels, heads.width, heads.out ? heads.out + first : &at<float>(page, 4 * start),
              [](float x) { return x; });
    } else if (cache.kind == CacheKind::F16) {
        store(channels, heads.width, &at<unsigned short>(page, 2 * start),
              [](float x) { return to_saturated_f16x2(x, 0.0f); });
    } else {
        float peak = 0.0f;
        FOR_UNROLLED (Channel& c : channels) peak = at_least(peak, fabsf(c.x));
        float scale = over_head(p, peak, [](float a, float b) { return at_least(a, b); }) / 127.0f;
        if (channels[0].index == 0) q8_scale(cache, page, slot % PAGE_TOKENS) = scale;
        store(channels, heads.width, &at<signed char>(page, start),
              [&](float x) { return scale > 0.0f ? int(roundf(x / scale)) : 0; });
    }
}
