//! AVX2 with FMA and F16C, and with or without AVX-VNNI.

use std::arch::x86_64::*;

use super::{ByteDot, Simd, even_fields, intrinsics};

/// Exists only if this CPU has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = __m256;
    type I = __m256i;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const BYTE_DOT: ByteDot = if VNNI { ByteDot::Unsigned } else { ByteDot::Narrow };

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn call_with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { if const { VNNI } { call_with_vnni(body) } else { call(body) } }
    }

    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: __m256i) -> __m256i {
        // SAFETY: `self` proves that the CPU has the instructions, and the masks keep each pair in the table.
        unsafe {
            let mut halves = [indices, _mm256_srli_epi32::<16>(indices)];
            for half in &mut halves {
                let pair = _mm256_and_si256(*half, _mm256_set1_epi32(N as i32 - 2));
                let shift = _mm256_and_si256(_mm256_slli_epi32::<4>(*half), _mm256_set1_epi32(16));
                *half = _mm256_srlv_epi32(_mm256_i32gather_epi32::<2>(table.as_ptr().cast(), pair), shift);
            }
            _mm256_blend_epi16::<0xaa>(halves[0], _mm256_slli_epi32::<16>(halves[1]))
        }
    }

    /// No instruction selects bits, so it flips those that differ.
    #[inline(always)]
    fn interleave(self, a: __m256i, b: __m256i, width: i32) -> [__m256i; 2] {
        let differing = self.and(self.xor(self.shift_right(a, width), b), self.splat_int(even_fields(width)));
        [self.xor(a, self.shift_left(differing, width)), self.xor(b, differing)]
    }

    #[inline(always)]
    fn has_word_dot(self) -> bool {
        true
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn swap_lanes(a: __m256, span: usize) -> __m256 {
            match span {
                1 => _mm256_permute_ps::<0b1011_0001>(a),
                2 => _mm256_permute_ps::<0b0100_1110>(a),
                _ => _mm256_permute2f128_ps::<1>(a, a),
            }
        }
        fn sum4(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }

        fn splat_int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: i32) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m256i, bits: i32) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn to_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn reinterpret(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }

        fn table(bytes: &[u8; 16]) -> __m256i { _mm256_broadcastsi128_si256(bytemuck::cast(*bytes)) }
        fn look_up(table: __m256i, codes: __m256i) -> __m256i { _mm256_shuffle_epi8(table, codes) }
        fn look_up_low(table: __m256i, codes: __m256i) -> __m256i { _mm256_shuffle_epi8(table, codes) }

        fn dot_words(sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if const { VNNI } { dot_words(sums, a, b) } else { pin(_mm256_add_epi32(sums, _mm256_madd_epi16(a, b))) }
        }
        fn dot(sums: __m256i, codes: __m256i, bytes: __m256i) -> __m256i {
            if const { VNNI } {
                return _mm256_dpbusd_avx_epi32(sums, codes, bytes);
            }
            pin(_mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, bytes), _mm256_set1_epi16(1))))
        }
        fn dot_signed(sums: __m256i, codes: __m256i, bytes: __m256i) -> __m256i {
            Self(()).dot(sums, _mm256_abs_epi8(codes), _mm256_sign_epi8(bytes, codes))
        }
        fn dot_nibbles(sums: __m256i, codes: __m256i, bytes: __m256i) -> __m256i {
            if const { VNNI } { Self(()).dot(sums, codes, bytes) } else { pin(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, bytes))) }
        }
        fn widen_nibble_sums(sums: __m256i) -> __m256i {
            if const { VNNI } { sums } else { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
        }

        #[pointer] fn look_up_nibbles(table: &[f32; 16], from: *const u8) -> __m256 {
            let word = _mm256_set1_epi32(from.cast::<i32>().read_unaligned());
            let index = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), index);
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr().add(8)), index);
            _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(index)))
        }
        #[pointer] fn load_e4m3(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm256_castsi256_si128(e4m3_as_f16(_mm_loadu_si64(from)))) }

        #[pointer] fn load_int(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        #[pointer] fn load_f16(from: *const u8) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        #[pointer] fn load_bf16(from: *const u8) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        #[pointer] fn load_i8(from: *const u8) -> __m256i { _mm256_cvtepi8_epi32(_mm_loadu_si64(from)) }
        #[pointer] fn store_f32(to: *mut u8, a: __m256) { _mm256_storeu_ps(to.cast(), a) }
        #[pointer] fn store_f16(to: *mut u8, a: __m256) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        #[pointer] fn store_i8(to: *mut u8, a: __m256i) {
            let low = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c08_0400));
            _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }
    }
}

/// Moves sign, exponent and mantissa to their places. The shift leaves a second sign in the exponent's top bit. Adding
/// one to the rest carries into it for NaN alone, so the `xor` clears it for all others.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn e4m3_as_f16(codes: __m128i) -> __m256i {
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes));
    let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)))
}

/// Hides a running sum from the optimiser, which would otherwise regroup integer additions and spill the products.
#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut sums: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sums, options(pure, nomem, nostack, preserves_flags)) };
    sums
}

/// Assembly rather than the intrinsic, which the optimiser splits into a product and a sum.
#[target_feature(enable = "avxvnni")]
#[inline]
fn dot_words(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction touches only these registers, and its feature is enabled.
    unsafe {
        std::arch::asm!(
            "{{vex}} vpdpwssd {}, {}, {}",
            inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
