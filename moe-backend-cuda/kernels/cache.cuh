// Addresses in the paged cache.
#pragma once
#include "common.cuh"

// The 64 tokens of one head in one page.
DEVICE u32 head_bytes(const Cache& cache) {
    return PAGE_TOKENS * (cache.kind == CacheKind::F32   ? 4 * cache.width
                          : cache.kind == CacheKind::F16 ? 2 * cache.width
                                                         : cache.width + 4);
}

DEVICE u8* head_of_page(const Cache& cache, u32 page, u32 head) {
    return cache.bytes + (u64(page) * cache.heads + head) * head_bytes(cache);
}

DEVICE float& q8_scale(const Cache& cache, u8* head, u32 token) {
    return at<float>(head, PAGE_TOKENS * cache.width + 4 * token);
}

DEVICE float cached(const Cache& cache, u8* head, u32 token, u32 channel) {
    u32 index = token * cache.width + channel;
    switch (cache.kind) {
    case CacheKind::F32: return read<float>(head, 4 * index);
    case CacheKind::F16: return from_f16x2(read<unsigned short>(head, 2 * index)).x;
    default: return read<signed char>(head, index) * q8_scale(cache, head, token);
    }
}

// How many slots of tokens one slot of entries stands for.
DEVICE u32 entry_stride(u32 ratio) { return (ratio | PAGE_TOKENS) & -(ratio | PAGE_TOKENS); }

// The entries that one row sees.
struct SeenEntries {
    const Entries& entries;
    const u32* table;
    u32 count;

    DEVICE SeenEntries(const Entries& entries, u32 sequence, u32 table_pages, u32 position)
        : entries(entries), table(entries.pages + u64(sequence) * table_pages),
          count(table_pages ? (min(position, table_pages * PAGE_TOKENS - 1) + 1) / entries.ratio : 0) {}

    // NONE if it is past the cache's end, where an entry is zeros.
    DEVICE u32 slot(u32 entry) const {
        u32 last = (entry + 1) * entries.ratio - 1;
        u64 slot = (u64(table[last / PAGE_TOKENS]) * PAGE_TOKENS + last % PAGE_TOKENS) >>
                   (__ffs(entry_stride(entries.ratio)) - 1);
        return slot / PAGE_TOKENS < entries.cache.pages ? slot : NONE;
    }
};
