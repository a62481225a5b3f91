// Communication among threads, for any subgroup size. Every thread of the workgroup must make each call.

const uint MAX_TEAM = 32;

shared vec4 mailbox[SUBGROUP < MAX_TEAM ? THREADS : 1];
shared uint subgroup_results[SUBGROUPS];

// The value of thread `thread ^ mask`, within a team: an aligned run of at most MAX_TEAM threads.
vec4 across(vec4 value, uint mask) {
    if (mask < SUBGROUP) return subgroupShuffleXor(value, mask);
    barrier();
    mailbox[thread] = value;
    barrier();
    return mailbox[thread ^ mask];
}

float across(float value, uint mask) {
    return mask < SUBGROUP ? subgroupShuffleXor(value, mask) : across(vec4(value), mask).x;
}

float team_sum(float value, uint team) {
    [[unroll]] for (uint mask = 1; mask < team; mask *= 2) value += across(value, mask);
    return value;
}

float team_max(float value, uint team) {
    [[unroll]] for (uint mask = 1; mask < team; mask *= 2) value = max(value, across(value, mask));
    return value;
}

// Puts each subgroup's result where the whole workgroup can read it.
void share_result(uint result) {
    barrier();
    if (gl_SubgroupInvocationID == 0) subgroup_results[gl_SubgroupID] = result;
    barrier();
}

#define EACH_RESULT(i) ROLLED for (uint i = gl_SubgroupInvocationID; i < SUBGROUPS; i += SUBGROUP)

float workgroup_sum(float value) {
    share_result(floatBitsToUint(subgroupAdd(value)));
    float sum = 0;
    EACH_RESULT(i) sum += uintBitsToFloat(subgroup_results[i]);
    return subgroupAdd(sum);
}

uint workgroup_max(uint value) {
    share_result(subgroupMax(value));
    EACH_RESULT(i) value = max(value, subgroup_results[i]);
    return subgroupMax(value);
}

// The sum of the values of lower threads, then that of all.
uvec2 workgroup_scan(uint value) {
    share_result(subgroupAdd(value));
    uvec2 sums = uvec2(0);
    EACH_RESULT(i) sums += subgroup_results[i] * uvec2(i < gl_SubgroupID, 1);
    return subgroupAdd(sums) + uvec2(subgroupExclusiveAdd(value), 0);
}

// An integer above zero that sorts as `x` does, with NaN as minus infinity and the two zeros equal.
uint sort_key(float x) {
    uint bits = is_nan(x) ? 0xff800000u : floatBitsToUint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float from_sort_key(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

// The largest key of any thread, and the lowest index that has it.
uvec2 workgroup_best(uint key, uint index) {
    uint best = workgroup_max(key);
    return uvec2(best, ~workgroup_max(key == best ? ~index : 0));
}
