// Cooperative matrices: square fragments of f16, summed in f32.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_vote : require
// Only where it is required: it puts a barrier on each access to shared memory, which Mesa 22's lavapipe miscompiles.
#pragma use_vulkan_memory_model

layout(constant_id = 8) const uint SIDE = 16;
// Whether threads hold fragments as probe.comp expects, so that one can be filled without going through shared memory.
layout(constant_id = 9) const bool MAPPED = false;

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define HalfSums coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// The uvec4 that a row of a fragment takes, in f16 and in f32.
const uint HALF_QUADS = SIDE / 8, FULL_QUADS = SIDE / 4;

uvec4 to_halves(vec4 a, vec4 b) {
    return uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
}
