//! NEON with the dot-product extension.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use super::{ByteDot, Simd, intrinsics};

/// Exists only if this CPU has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl Simd for Neon {
    type F = float32x4_t;
    type I = int32x4_t;
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const BYTE_DOT: ByteDot = ByteDot::Signed;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        #[inline(never)]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { call(body) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self::F { vdupq_n_f32(value) }
        fn add(a: Self::F, b: Self::F) -> Self::F { vaddq_f32(a, b) }
        fn sub(a: Self::F, b: Self::F) -> Self::F { vsubq_f32(a, b) }
        fn mul(a: Self::F, b: Self::F) -> Self::F { vmulq_f32(a, b) }
        fn div(a: Self::F, b: Self::F) -> Self::F { vdivq_f32(a, b) }
        fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F { vfmaq_f32(c, a, b) }
        fn max(a: Self::F, b: Self::F) -> Self::F { vmaxq_f32(a, b) }
        fn min(a: Self::F, b: Self::F) -> Self::F { vminq_f32(a, b) }
        fn swap_lanes(a: Self::F, span: usize) -> Self::F { if span == 1 { vrev64q_f32(a) } else { vextq_f32::<2>(a, a) } }
        fn sum4(vectors: [Self::F; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let mut sums = [0.0; 4];
            vst1q_f32(sums.as_mut_ptr(), vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
            sums
        }

        fn splat_int(value: i32) -> Self::I { vdupq_n_s32(value) }
        fn add_int(a: Self::I, b: Self::I) -> Self::I { vaddq_s32(a, b) }
        fn and(a: Self::I, b: Self::I) -> Self::I { vandq_s32(a, b) }
        fn or(a: Self::I, b: Self::I) -> Self::I { vorrq_s32(a, b) }
        fn xor(a: Self::I, b: Self::I) -> Self::I { veorq_s32(a, b) }
        fn shift_left(a: Self::I, bits: i32) -> Self::I { vshlq_s32(a, vdupq_n_s32(bits)) }
        fn shift_right(a: Self::I, bits: i32) -> Self::I {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-bits)))
        }
        fn to_float(a: Self::I) -> Self::F { vcvtq_f32_s32(a) }
        fn to_bits(a: Self::F) -> Self::I { vreinterpretq_s32_f32(a) }
        fn reinterpret(a: Self::I) -> Self::F { vreinterpretq_f32_s32(a) }

        fn table(bytes: &[u8; 16]) -> Self::I { vreinterpretq_s32_u8(vld1q_u8(bytes.as_ptr())) }
        fn look_up(table: Self::I, codes: Self::I) -> Self::I {
            vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(codes)))
        }

        fn dot(sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I { signed_dot(sums, codes, bytes) }

        #[pointer] fn look_up_nibbles(table: &[f32; 16], from: *const u8) -> Self::F {
            let word = vdupq_n_u32(from.cast::<u16>().read_unaligned().into());
            let index = vandq_u32(vshlq_u32(word, vld1q_s32([0, -4, -8, -12].as_ptr())), vdupq_n_u32(15));
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), index, 0x0404_0404);
            vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), vreinterpretq_u8_u32(bytes)))
        }
        #[pointer] fn load_e4m3(from: *const u8) -> Self::F {
            // As `e4m3_as_f16` does for AVX2.
            let shifted = vget_low_s16(vshll_n_s8::<7>(vcreate_s8(from.cast::<u32>().read_unaligned().into())));
            let halves = veor_s16(shifted, vand_s16(vadd_s16(shifted, vdup_n_s16(0x80)), vdup_n_s16(0x4000)));
            Self(()).load_f16(std::ptr::from_ref(&halves).cast())
        }

        #[pointer] fn load_int(from: *const u8) -> Self::I { vreinterpretq_s32_u8(vld1q_u8(from)) }
        #[pointer] fn load_f16(from: *const u8) -> Self::F {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u8(from), options(pure, nomem, nostack));
            wide
        }
        #[pointer] fn load_bf16(from: *const u8) -> Self::F {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
        }
        #[pointer] fn load_i8(from: *const u8) -> Self::I {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        }
        #[pointer] fn store_f32(to: *mut u8, a: Self::F) { vst1q_u8(to, vreinterpretq_u8_f32(a)) }
        #[pointer] fn store_f16(to: *mut u8, a: Self::F) {
            let narrow;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) a, options(pure, nomem, nostack));
            vst1_u8(to, narrow)
        }
        #[pointer] fn store_i8(to: *mut u8, a: Self::I) {
            let bytes = vmovn_s16(vcombine_s16(vmovn_s32(a), vdup_n_s16(0)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)))
        }
    }
}

/// Stable Rust has no intrinsic for this instruction.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers, and its feature is enabled.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}
