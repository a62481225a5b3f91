//! AVX-512 with VNNI.

use std::arch::x86_64::*;

use half::bf16;

use super::{ByteDot, Simd, WordTable, intrinsics};

/// Exists only if this CPU has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Avx512 {
    vbmi: bool,
    bf16: bool,
    amx: bool,
}

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        let vbmi = is_x86_feature_detected!("avx512vbmi");
        let bf16 = vbmi && is_x86_feature_detected!("avx512bf16");
        found.then_some(Self { vbmi, bf16, amx: false })
    }

    /// The same with Intel's matrix unit, if this process may use one.
    #[cfg(target_os = "linux")]
    pub(super) fn detect_with_amx() -> Option<Self> {
        Self::detect().filter(|_| crate::kernel::amx::Amx::is_usable()).map(|simd| Self { amx: true, ..simd })
    }

    pub(crate) fn uses_amx(self) -> bool {
        self.amx
    }
}

impl Simd for Avx512 {
    type F = __m512;
    type I = __m512i;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const BYTE_DOT: ByteDot = ByteDot::Unsigned;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { call(body) }
    }

    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, sums: __m512, a: __m512i, b: __m512i) -> __m512 {
        // SAFETY: the caller has checked `has_bf16_dot`.
        unsafe { dot_bf16(sums, a, b) }
    }

    #[inline(always)]
    unsafe fn look_up_dealt<const RUN: usize>(self, table: &[bf16; 16], from: *const u8, part: usize) -> __m512i {
        // Each word has a nibble of every hand. Five bits index, so the table comes twice.
        let mut shifts = [0_u16; 32];
        for word in 0..32 {
            shifts[word] = (4 * ((32 * part + word) / (RUN / 4))) as u16;
        }
        // SAFETY: `self` proves that the CPU has the instructions, and the caller vouches for the pointer.
        unsafe {
            let words = match RUN {
                32 => _mm512_broadcast_i32x4(_mm_loadu_si128(from.cast())),
                _ => _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast())),
            };
            let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(table.as_ptr().cast()));
            _mm512_permutexvar_epi16(_mm512_srlv_epi16(words, bytemuck::cast(shifts)), twice)
        }
    }

    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: __m512i) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions, and each part has two vectors.
        unsafe {
            let parts = _mm512_and_si512(indices, _mm512_set1_epi16((N - 64) as i16));
            // Each part of the table replaces its own indices, and leaves the others.
            let mut words = indices;
            for (number, part) in table.as_chunks::<64>().0.iter().enumerate() {
                let own = _mm512_cmpeq_epi16_mask(parts, _mm512_set1_epi16(64 * number as i16));
                let low = _mm512_loadu_si512(part.as_ptr().cast());
                let high = _mm512_loadu_si512(part[32..].as_ptr().cast());
                words = _mm512_mask2_permutex2var_epi16(low, words, own, high);
            }
            words
        }
    }

    /// An instruction looks up twice as many bytes as words, in twice as many entries.
    #[inline(always)]
    fn look_up_twice<const N: usize>(self, table: &WordTable<N>, [first, second]: [__m512i; 2]) -> [__m512i; 2] {
        if !self.vbmi {
            return [self.look_up_words(table.words, first), self.look_up_words(table.words, second)];
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            const SELECT: i32 = 0xca;
            let even = _mm512_set1_epi16(0xff);
            let places = _mm512_ternarylogic_epi32::<SELECT>(even, first, _mm512_slli_epi16::<8>(second));
            let parts = [_mm512_srli_epi16::<7>(first), _mm512_slli_epi16::<1>(second)];
            let parts = _mm512_ternarylogic_epi32::<SELECT>(even, parts[0], parts[1]);
            let parts = _mm512_and_si512(parts, _mm512_set1_epi8((N / 128 - 1) as i8));
            let mut found = [_mm512_setzero_si512(); 2];
            for part in 0..N / 128 {
                let own = _mm512_cmpeq_epi8_mask(parts, _mm512_set1_epi8(part as i8));
                for (found, plane) in found.iter_mut().zip(&table.planes) {
                    *found = _mm512_or_si512(*found, look_up_own(&plane.as_chunks().0[part], places, own));
                }
            }
            let [low, high] = found;
            [
                _mm512_ternarylogic_epi32::<SELECT>(even, low, _mm512_slli_epi16::<8>(high)),
                _mm512_ternarylogic_epi32::<SELECT>(even, _mm512_srli_epi16::<8>(low), high),
            ]
        }
    }

    #[inline(always)]
    fn has_word_dot(self) -> bool {
        true
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn swap_lanes(a: __m512, span: usize) -> __m512 {
            match span {
                1 => _mm512_permute_ps::<0b1011_0001>(a),
                2 => _mm512_permute_ps::<0b0100_1110>(a),
                4 => _mm512_shuffle_f32x4::<0b1011_0001>(a, a),
                _ => _mm512_shuffle_f32x4::<0b0100_1110>(a, a),
            }
        }
        fn sum4(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let half = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
        }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: i32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn reinterpret(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }

        fn table(bytes: &[u8; 16]) -> __m512i { _mm512_broadcast_i32x4(bytemuck::cast(*bytes)) }
        fn look_up(table: __m512i, codes: __m512i) -> __m512i { _mm512_shuffle_epi8(table, codes) }
        fn look_up_low(table: __m512i, codes: __m512i) -> __m512i { _mm512_shuffle_epi8(table, codes) }

        fn dot_words(sums: __m512i, a: __m512i, b: __m512i) -> __m512i { dot_words(sums, a, b) }
        fn dot(sums: __m512i, codes: __m512i, bytes: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, codes, bytes) }

        #[pointer] fn splat_dealt(halves: [*const u8; 2]) -> __m512 {
            let first = _mm512_maskz_set1_epi16(0x00aa_00aa, halves[0].cast::<i16>().read_unaligned());
            _mm512_castsi512_ps(_mm512_mask_set1_epi16(first, 0xaa00_aa00, halves[1].cast::<i16>().read_unaligned()))
        }
        #[pointer] fn look_up_bytes(tables: &[[u8; 128]; 2], from: *const u8) -> [__m512i; 2] {
            // Unpacking works within quarters of a vector, so each first gets its share of both halves.
            let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), _mm512_loadu_si512(from.cast()));
            let low = look_up_128(bytemuck::cast(tables[0]), codes);
            let high = look_up_128(bytemuck::cast(tables[1]), codes);
            let high = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
            [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
        }
        #[pointer] fn look_up_nibbles(table: &[f32; 16], from: *const u8) -> __m512 {
            let bytes = _mm512_cvtepu8_epi64(_mm_loadu_si64(from));
            _mm512_permutexvar_ps(_mm512_mul_epu32(bytes, _mm512_set1_epi64(0x1000_0001)), _mm512_loadu_ps(table.as_ptr()))
        }
        #[pointer] fn load_e4m3(from: *const u8) -> __m512 { _mm512_cvtph_ps(super::avx2::e4m3_as_f16(_mm_loadu_si128(from.cast()))) }

        #[pointer] fn load_int(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        #[pointer] fn load_f16(from: *const u8) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        #[pointer] fn load_bf16(from: *const u8) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
        }
        #[pointer] fn load_i8(from: *const u8) -> __m512i { _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())) }
        #[pointer] fn store_f32(to: *mut u8, a: __m512) { _mm512_storeu_ps(to.cast(), a) }
        #[pointer] fn store_f16(to: *mut u8, a: __m512) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        #[pointer] fn store_i8(to: *mut u8, a: __m512i) { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(a)) }
    }
}

/// Assembly rather than the intrinsic, which would need every kernel built a second time with its feature.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn dot_bf16(mut sums: __m512, a: __m512i, b: __m512i) -> __m512 {
    // SAFETY: the instruction touches only these registers, and the caller has checked that it exists.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The entries that the low seven bits of each byte name. It is assembly for the same reason.
#[target_feature(enable = "avx512f")]
#[inline]
unsafe fn look_up_128(table: [__m512i; 2], mut codes: __m512i) -> __m512i {
    // SAFETY: the instruction touches only these registers, and the caller has checked that it exists.
    unsafe {
        std::arch::asm!(
            "vpermi2b {}, {}, {}",
            inout(zmm_reg) codes, in(zmm_reg) table[0], in(zmm_reg) table[1],
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    codes
}

/// The same for the bytes in `own`, and zero for the others.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
unsafe fn look_up_own(table: &[u8; 128], codes: __m512i, own: __mmask64) -> __m512i {
    let found;
    // SAFETY: the instructions read only `table`, and the caller has checked that they exist.
    unsafe {
        std::arch::asm!(
            "vmovdqu64 {found}, [{table}]",
            "vpermt2b {found} {{{own}}} {{z}}, {codes}, [{table} + 64]",
            found = out(zmm_reg) found, own = in(kreg) own, codes = in(zmm_reg) codes, table = in(reg) table,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    found
}

/// Assembly rather than the intrinsic, which the optimiser splits into a product and a sum.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dot_words(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction touches only these registers, and its feature is enabled.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
