// What every kernel starts with: its place in the grid, memory access by address, and its arguments.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

// SignedZeroInfNanPreserve for 32 bits: masks and ties depend on infinities and NaN.
spirv_execution_mode(capabilities = [4466], 4461, 32);

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 256;
layout(constant_id = 1) const uint SUBGROUP = 32;
layout(constant_id = 2) const uint PUSH_WORDS = 32;
// Whether the kernel's rows are whole vectors of four. Its own constants follow, from 4.
layout(constant_id = 3) const bool ALIGNED = true;

#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
// For loops that go round once or twice. With few tokens a kernel's time goes on fetching its code.
#define ROLLED [[dont_unroll]]
#define STRIDED(i, count) ROLLED for (uint i = thread; i < (count); i += THREADS)
#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
const uint NONE = 0xffffffffu;
const uint SUBGROUPS = THREADS / SUBGROUP;

uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
float sum4(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
float peak4(vec4 v) { return max(max(abs(v.x), abs(v.y)), max(abs(v.z), abs(v.w))); }

// Orders the use of shared memory within an aligned run of `team` threads.
void team_barrier(uint team) {
    if (team > SUBGROUP) barrier();
    else controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

// A device address. Zero stands for an absent tensor.
#define Ptr uint64_t

layout(buffer_reference, buffer_reference_align = 4) readonly buffer WordIn { uint value; };
layout(buffer_reference, buffer_reference_align = 8) readonly buffer PairIn { uvec2 value; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer QuadIn { uvec4 value; };
layout(buffer_reference, buffer_reference_align = 4) writeonly buffer WordOut { uint value; };
layout(buffer_reference, buffer_reference_align = 8) writeonly buffer PairOut { uvec2 value; };
layout(buffer_reference, buffer_reference_align = 16) writeonly buffer QuadOut { uvec4 value; };

// The address of row `row` of a tensor of 4-byte elements.
Ptr row_of(Ptr tensor, uint row, uint cols) { return tensor + Ptr(row * cols) * 4; }

uint load_uint(Ptr base, uint index) { return WordIn(base + Ptr(index) * 4).value; }
float load(Ptr base, uint index) { return uintBitsToFloat(load_uint(base, index)); }
uvec4 load_quad(Ptr base, uint index) { return QuadIn(base + Ptr(index) * 16).value; }
void store_uint(Ptr base, uint index, uint value) { WordOut(base + Ptr(index) * 4).value = value; }
void store(Ptr base, uint index, float value) { store_uint(base, index, floatBitsToUint(value)); }

// Columns `4 * quad..` of a row, with zeros from `cols` on.
vec4 load4(Ptr row, uint quad, uint cols) {
    vec4 values = vec4(0);
    if (!ALIGNED) {
        for (uint i = 0; i < 4 && 4 * quad + i < cols; i++) values[i] = load(row, 4 * quad + i);
    } else if (4 * quad < cols) {
        values = uintBitsToFloat(load_quad(row, quad));
    }
    return values;
}

void store4(Ptr row, uint quad, uint cols, vec4 values) {
    if (!ALIGNED) {
        for (uint i = 0; i < 4 && 4 * quad + i < cols; i++) store(row, 4 * quad + i, values[i]);
    } else if (4 * quad < cols) {
        QuadOut(row + Ptr(quad) * 16).value = floatBitsToUint(values);
    }
}

// The address of the arguments that did not fit, the number of the first workgroup, then the arguments.
layout(push_constant) uniform Push { uint words[PUSH_WORDS]; } push;

uint workgroup = push.words[2] + gl_WorkGroupID.x;
// Numbered by subgroup, so that neighbouring threads can shuffle. The remainders tell the compiler the ranges.
uint thread = gl_SubgroupID % SUBGROUPS * SUBGROUP + gl_SubgroupInvocationID % SUBGROUP;

// A kernel declares its arguments as globals, in the order in which the host lists them. The cursor folds away.
uint cursor = 3;

uint next_uint() {
    uint at = cursor++;
    if (at < PUSH_WORDS) return push.words[min(at, PUSH_WORDS - 1)];
    return load_uint(packUint2x32(uvec2(push.words[0], push.words[1])), at - PUSH_WORDS);
}

float next_float() { return uintBitsToFloat(next_uint()); }
Ptr next_ptr() { return packUint2x32(uvec2(next_uint(), next_uint())); }
