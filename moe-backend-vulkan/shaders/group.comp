#version 460
// Group: a workgroup per expert, and one more for the dropped edges. Each subgroup looks at one run of edges.
#include "common.glsl"
#include "team.glsl"

Ptr edges = next_ptr(), offsets = next_ptr(), tokens = next_ptr(), experts = next_ptr(), rows = next_ptr();
uint count = next_uint(), k = next_uint(), expert_count = next_uint();

// The experts of edges `4 * quad..`, and NONE past the last. A buffer is whole quads long.
uvec4 experts_at(uint quad) {
    uvec4 found = min(load_quad(edges, min(quad, (count - 1) / 4)), expert_count);
    return mix(uvec4(NONE), found, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(count)));
}

uint count_of(bvec4 flags) { return uint(flags.x) + uint(flags.y) + uint(flags.z) + uint(flags.w); }

void main() {
    uint rounds = ceil_div(count, 4 * THREADS), first = gl_SubgroupID * rounds * SUBGROUP + gl_SubgroupInvocationID;
    uint lower = 0, own = 0;
    for (uint round = 0; round < rounds; round++) {
        uvec4 found = experts_at(first + round * SUBGROUP);
        lower += count_of(lessThan(found, uvec4(workgroup)));
        own += count_of(equal(found, uvec4(workgroup)));
    }
    uint offset = workgroup_scan(lower).y, next_row = offset + workgroup_scan(own).x - subgroupExclusiveAdd(own);
    if (thread == 0) store_uint(offsets, workgroup, offset);
    bool dropped = workgroup == expert_count;
    for (uint round = 0, end = next_row + subgroupAdd(own); next_row < end; round++) {
        uint quad = first + round * SUBGROUP;
        bvec4 is_own = equal(experts_at(quad), uvec4(workgroup));
        uint row = next_row + subgroupExclusiveAdd(count_of(is_own));
        next_row += subgroupAdd(count_of(is_own));
        UNROLLED(i, 4) if (is_own[i]) {
            store_uint(tokens, row, dropped ? NONE : (4 * quad + i) / k);
            store_uint(experts, row, dropped ? NONE : workgroup);
            store_uint(rows, 4 * quad + i, dropped ? NONE : row);
            row++;
        }
    }
}
