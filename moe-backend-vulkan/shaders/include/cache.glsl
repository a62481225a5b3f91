// The paged cache. A page holds each head's 64 rows together; in Q8 their 64 scales follow them.

#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require

layout(constant_id = 4) const uint CACHE = 0;

const uint CACHE_F32 = 0, CACHE_F16 = 1, CACHE_Q8 = 2;
const uint PAGE = 64;
const uint VALUE_BYTES = CACHE == CACHE_F32 ? 4 : CACHE == CACHE_F16 ? 2 : 1;
const float F16_MAX = 65504;

layout(buffer_reference, buffer_reference_align = 2) buffer HalfAt { uint16_t value; };
layout(buffer_reference, buffer_reference_align = 1) buffer ByteAt { int8_t value; };

// One head's row of one token.
struct CacheRow { Ptr values, scale; };

CacheRow cache_row(Ptr cache, uint heads, uint width, uint page, uint head, uint place) {
    uint row_bytes = width * VALUE_BYTES;
    Ptr start = cache + Ptr(page * heads + head) * Ptr(PAGE * (row_bytes + (CACHE == CACHE_Q8 ? 4 : 0)));
    return CacheRow(start + place * row_bytes, start + PAGE * row_bytes + 4 * place);
}

// Channels `4 * quad..`, of which the first must exist, as `from_bits` takes them. Where rows are aligned it only
// loads, so that many can be in flight.
uvec4 cached_bits(CacheRow row, uint quad, uint width) {
    if (CACHE == CACHE_F32) return floatBitsToUint(load4(row.values, quad, width));
    uvec4 bits = uvec4(0);
    if (!ALIGNED) {
        for (uint i = 0; i < 4 && 4 * quad + i < width; i++) {
            Ptr at = row.values + (4 * quad + i) * VALUE_BYTES;
            if (CACHE == CACHE_F16) bits[i / 2] |= uint(HalfAt(at).value) << i % 2 * 16;
            else bits.x |= (uint(int(ByteAt(at).value)) & 255) << 8 * i;
        }
    } else if (CACHE == CACHE_F16) {
        bits.xy = PairIn(row.values + 8 * quad).value;
    } else {
        bits.x = load_uint(row.values, quad);
    }
    if (CACHE == CACHE_Q8) bits.y = load_uint(row.scale, 0);
    return bits;
}

// Zero bits give zeros.
vec4 from_bits(uvec4 bits) {
    if (CACHE == CACHE_F32) return uintBitsToFloat(bits);
    if (CACHE == CACHE_F16) return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
    return vec4(ivec4(bits.x) << ivec4(24, 16, 8, 0) >> 24) * uintBitsToFloat(bits.y);
}

// With zeros from `width` on.
vec4 cached4(CacheRow row, uint quad, uint width) { return from_bits(cached_bits(row, quad, width)); }

// The bits that the cache keeps of a value. Only Q8 has a scale.
uint encoded(float value, float scale) {
    if (CACHE == CACHE_F32) return floatBitsToUint(value);
    if (CACHE == CACHE_Q8) return uint(int(scale > 0 ? round(value / scale) : 0));
    // Rounded here, because packing may truncate.
    uint bits = floatBitsToUint(keep_between(value, -F16_MAX, F16_MAX));
    float nearest = is_nan(value) ? value : uintBitsToFloat(bits + 0xfff + (bits >> 13 & 1) & ~0x1fffu);
    return packHalf2x16(vec2(abs(value) < 6.1035156e-5 ? value : nearest, 0));
}

float decoded(uint bits, float scale) {
    return CACHE == CACHE_F32 ? uintBitsToFloat(bits) : CACHE == CACHE_F16 ? unpackHalf2x16(bits).x : int(bits) * scale;
}

void cache_channel(CacheRow row, uint channel, uint bits, float scale) {
    if (CACHE == CACHE_F32) store_uint(row.values, channel, bits);
    if (CACHE == CACHE_F16) HalfAt(row.values + 2 * channel).value = uint16_t(bits);
    if (CACHE == CACHE_Q8) ByteAt(row.values + channel).value = int8_t(int(bits));
    if (CACHE == CACHE_Q8 && channel == 0) store(row.scale, 0, scale);
}
