// CUDA's built-ins and kernels/intrinsics.cuh, on the emulated machine. It is included before each kernel source.
#pragma once
#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "machine.h"

#define EMULATED
#define DEVICE inline
#define __shared__ static
#define KERNEL(name, Params, threads, ...)                                                                             \
    static void name(const Params& p);                                                                                 \
    static bool name##_is_known = register_kernel(                                                                     \
        {MODULE, #name, [](const void* p) { name(*static_cast<const Params*>(p)); }, sizeof(Params), threads});        \
    static void name(const Params& p)

struct alignas(8) float2 {
    float x, y;
};

struct alignas(8) uint2 {
    u32 x, y;
};

struct alignas(16) uint4 {
    u32 x, y, z, w;
};

inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u32 __popc(u32 bits) { return std::popcount(bits); }
inline u32 __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline u32 masked_or(u32 bits, u32 mask, u32 more) { return (bits & mask) | more; }
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float fast_tanh(float x) { return tanhf(x); }
inline float at_most(float x, float limit) { return x > limit || limit != limit ? limit : x; }
inline float at_least(float x, float limit) { return x < limit || limit != limit ? limit : x; }
template <class T> T __ldcg(const T* pointer) { return *pointer; }
inline void atomicAdd(u32* counter, u32 value) { *counter += value; }
inline u32 atomicInc(u32* counter, u32 last) { return std::exchange(*counter, *counter >= last ? 0 : *counter + 1); }
inline void __threadfence() {}
inline void atomicOr(u32* word, u32 bits) { *word |= bits; }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    u32 bytes = 0;
    for (u32 i = 0; i < 4; i++) bytes |= ((u64(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return bytes;
}

inline void prefetch(const void* global, u32 bytes) {
    if ((size_t(global) | bytes) % 16 || bytes == 0) fail("a prefetch is not aligned");
    static_cast<const volatile u8*>(global)[bytes - 1];
}

inline void let_next_launch_start() {}
inline void await_earlier_launches() { this_thread->has_awaited_launches = true; }
inline u8* shared_memory() { return block_shared; }
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - block_shared; }

inline u32 to_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float2 widen_bf16x2(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
inline u32 to_bf16x2(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u32 to_f16(float x) { return std::bit_cast<unsigned short>(_Float16(x)); }
inline u32 to_f16x2(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline float from_f16(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
inline float2 from_f16x2(u32 pair) { return {from_f16(pair), from_f16(pair >> 16)}; }

inline u32 fma_bf16x2(u32 a, u32 b, u32 c) {
    float2 x = widen_bf16x2(a), y = widen_bf16x2(b), z = widen_bf16x2(c);
    return to_bf16x2(x.x * y.x + z.x, x.y * y.y + z.y);
}

// Warps

inline void __syncthreads() { wait_at(block_barrier); }
inline void __syncwarp() { wait_at(this_warp->barrier); }
inline u32 my_lane() { return threadIdx.x % WARP; }

// Returns a function from a lane to its `value`. Every lane must take part.
template <class T> auto exchange(const T& value) {
    auto& offers = this_warp->offers[this_thread->exchanges++ % 2];
    static_assert(sizeof(T) <= sizeof(offers[0]));
    memcpy(offers[my_lane()], &value, sizeof(T));
    __syncwarp();
    return [&offers](u32 lane) -> const T& { return *reinterpret_cast<const T*>(offers[lane]); };
}

template <class Join> u32 fold_lanes(u32 value, u32 result, Join join) {
    auto of = exchange(value);
    for (u32 lane = 0; lane < WARP; lane++) result = join(result, of(lane), lane);
    return result;
}

template <class T> T __shfl_sync(u32, T value, u32 lane) { return exchange(value)(lane % WARP); }
template <class T> T __shfl_xor_sync(u32, T value, u32 span) { return exchange(value)(my_lane() ^ span); }
inline u32 __reduce_max_sync(u32, u32 value) {
    return fold_lanes(value, 0, [](u32 a, u32 b, u32) { return max(a, b); });
}
inline u32 __reduce_min_sync(u32, u32 value) {
    return fold_lanes(value, ~0u, [](u32 a, u32 b, u32) { return min(a, b); });
}
inline u32 __ballot_sync(u32, bool vote) {
    return fold_lanes(vote, 0, [](u32 all, u32 one, u32 lane) { return all | one << lane; });
}

inline u32 __match_any_sync(u32, u32 value) {
    return fold_lanes(value, 0, [=](u32 all, u32 other, u32 lane) { return all | u32(other == value) << lane; });
}

// Copies

inline void copy_async_or_zero(void* shared, const void* global, bool copies) {
    if ((size_t(shared) | size_t(global)) % 16) fail("cp.async is not aligned");
    // The destination may change at any time from now on.
    memset(shared, 0xff, 16);
    this_thread->copies.push_back({shared, copies ? global : nullptr, this_thread->committed_groups});
}

inline void copy_async(void* shared, const void* global) { copy_async_or_zero(shared, global, true); }
inline void commit_copies() { this_thread->committed_groups++; }

template <u32 PENDING> void await_copies() {
    std::erase_if(this_thread->copies, [](Copy copy) {
        bool is_due = copy.group + PENDING < this_thread->committed_groups;
        if (is_due) copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
        return is_due;
    });
}

// Matrices

inline auto exchange_rows(const void* row) {
    if (size_t(row) % 16) fail("ldmatrix is not aligned");
    struct Row {
        unsigned short values[8];
    };
    return exchange(*static_cast<const Row*>(row));
}

inline void load_matrices(u32 (&m)[4], const void* row) {
    auto rows = exchange_rows(row);
    for (u32 i = 0; i < 4; i++) memcpy(&m[i], rows(8 * i + my_lane() / 4).values + my_lane() % 4 * 2, 4);
}

inline void load_matrices_transposed(u32 (&m)[4], const void* row) {
    auto rows = exchange_rows(row);
    auto at = [&](u32 matrix, u32 next) {
        return u32(rows(8 * matrix + my_lane() % 4 * 2 + next).values[my_lane() / 4]);
    };
    for (u32 i = 0; i < 4; i++) m[i] = at(i, 0) | at(i, 1) << 16;
}

template <float2 WIDEN(u32)> void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    using Inputs = float __attribute__((vector_size(16)));
    struct Fragments {
        Inputs rows[2], column;
    };
    auto inputs = [](u32 first, u32 second) {
        return Inputs{WIDEN(first).x, WIDEN(first).y, WIDEN(second).x, WIDEN(second).y};
    };
    auto of = exchange(Fragments{{inputs(a[0], a[2]), inputs(a[1], a[3])}, inputs(b0, b1)});
    for (u32 i = 0; i < 4; i++) {
        Inputs sum = {};
        for (u32 t = 0; t < 4; t++)
            sum += of(my_lane() / 4 * 4 + t).rows[i / 2] * of(my_lane() % 4 * 8 + i % 2 * 4 + t).column;
        d[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

constexpr auto mma_bf16 = mma<widen_bf16x2>, mma_f16 = mma<from_f16x2>;

// Hopper

struct SharedBarrier {
    // The low bit is the phase. Above it are the arrivals that a phase needs, and those that this one still lacks.
    u32 state;
    int pending_bytes;
};

inline void change_barrier(u64* address, u32 arrivals, int bytes) {
    auto& barrier = *reinterpret_cast<SharedBarrier*>(address);
    if (arrivals > barrier.state >> 16) fail("too many arrivals at a barrier");
    barrier.state -= arrivals << 16, barrier.pending_bytes += bytes;
    if (barrier.state >> 16 == 0 && barrier.pending_bytes == 0)
        barrier.state = (barrier.state ^ 1) | barrier.state / 2 << 16;
}

inline void barrier_init(u64* barrier, u32 arrivals) {
    *reinterpret_cast<SharedBarrier*>(barrier) = {arrivals << 16 | arrivals << 1, 0};
}
inline void barrier_arrive(u64* barrier) { change_barrier(barrier, 1, 0); }
inline void barrier_arrive_expecting(u64* barrier, u32 bytes) { change_barrier(barrier, 1, bytes); }
inline void barrier_arrive_after_copies(u64* barrier) { commit_copies(), await_copies<0>(), barrier_arrive(barrier); }
inline void barrier_await(u64* barrier, u32 parity) {
    wait_while(&reinterpret_cast<SharedBarrier*>(barrier)->state, 1, parity);
}

inline void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier) {
    if ((size_t(shared) | size_t(global) | bytes) % 16) fail("a bulk copy is not aligned");
    memcpy(shared, global, bytes), change_barrier(barrier, 0, -bytes);
}

inline void fence_async_proxy() {}
template <u32> void shrink_registers() {}
template <u32> void grow_registers() {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <u32> void wgmma_await() { __syncwarp(); }
inline void pin(float&) {}

// The eight pairs of one row of a wgmma's operand.
using Pairs = u32 __attribute__((vector_size(32)));

inline Pairs swizzled_pairs(u32 start, u32 line) {
    Pairs pairs;
    for (u32 piece = 0; piece < 2; piece++) {
        u32 address = start + line * LINE_BYTES + 16 * piece;
        memcpy(reinterpret_cast<u8*>(&pairs) + 16 * piece, block_shared + (address ^ (address >> 7 & 7) << 4), 16);
    }
    return pairs;
}

[[gnu::noinline]] inline void multiply_rows(float* d, u32 columns, const Pairs (&rows)[2], u32 b, bool adds) {
    using Floats = float __attribute__((vector_size(32)));
    for (u32 i = 0; i < columns / 2; i++) {
        Pairs row = rows[i / 2 % 2], column = swizzled_pairs(b, i / 4 * 8 + my_lane() % 4 * 2 + i % 2);
        Floats x = Floats(row << 16) * Floats(column << 16) + Floats(row & 0xffff0000) * Floats(column & 0xffff0000);
        d[i] = (adds ? d[i] : 0.0f) + (((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7])));
    }
}

template <u32 N> void wgmma(float* d, u32 a, u32 b, bool adds) {
    u32 row = threadIdx.x / WARP % 4 * 16 + my_lane() / 4;
    multiply_rows(d, N, {swizzled_pairs(a, row), swizzled_pairs(a, row + 8)}, b, adds);
}

template <u32 N> void wgmma(float* d, const u32 (&a)[4], u32 b, bool adds) {
    auto of = exchange(a);
    Pairs rows[2];
    for (u32 j = 0; j < 4; j++)
        for (u32 t = 0; t < 4; t++) rows[j % 2][j / 2 * 4 + t] = of(my_lane() / 4 * 4 + t)[j];
    multiply_rows(d, N, rows, b, adds);
}
