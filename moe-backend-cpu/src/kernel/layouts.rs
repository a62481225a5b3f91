//! How the float tile reads each row-major format. Every weight comes out exactly as its format defines it.

use std::{array::from_fn, sync::LazyLock};

use half::bf16;
use moe_core::format::{e2m1_to_f32, e8m0_to_f32};

use crate::simd::{E4M3_SHORTFALL, Simd};

/// Inputs that a tile takes at a time. No scale changes within them.
pub const STEP: usize = 32;

/// How codes become a vector of weights, which meets one vector of inputs.
pub trait Layout: Copy {
    /// Of a weight.
    const BITS: usize;
    /// Of a scale.
    const SCALE_BYTES: usize = 0;
    /// Whether a lane is two bfloat16, for [`Simd::dot_bf16`], rather than one f32.
    const IS_PAIRED: bool = false;

    /// # Safety
    /// `codes` is valid for a vector of weights, and `scale` for a scale. A paired layout needs [`Simd::has_bf16_dot`].
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, scale: *const u8) -> S::F;
}

#[derive(Clone, Copy)]
pub struct F32;
#[derive(Clone, Copy)]
pub struct F16;
#[derive(Clone, Copy)]
pub struct Bf16;
#[derive(Clone, Copy)]
pub struct Bf16Pairs;
#[derive(Clone, Copy)]
pub struct Fp8;
#[derive(Clone, Copy)]
pub struct Int4;
#[derive(Clone, Copy)]
pub struct Mxfp4(&'static Tables<[f32; 16]>);
#[derive(Clone, Copy)]
pub struct Mxfp4Pairs(&'static Tables<[bf16; 16]>);

impl Layout for F32 {
    const BITS: usize = 32;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, _: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.load_f32(codes) }
    }
}

impl Layout for F16 {
    const BITS: usize = 16;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, _: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.load_f16(codes) }
    }
}

impl Layout for Bf16 {
    const BITS: usize = 16;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, _: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.load_bf16(codes) }
    }
}

impl Layout for Bf16Pairs {
    const BITS: usize = 16;
    const IS_PAIRED: bool = true;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, _: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.load_f32(codes) }
    }
}

impl Layout for Fp8 {
    const BITS: usize = 8;
    const SCALE_BYTES: usize = 4;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, scale: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.mul(simd.load_e4m3(codes), simd.splat(scale.cast::<f32>().read_unaligned() * E4M3_SHORTFALL)) }
    }
}

impl Layout for Int4 {
    const BITS: usize = 4;
    const SCALE_BYTES: usize = 2;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, scale: *const u8) -> S::F {
        const LEVELS: [f32; 16] =
            [-8.0, -7.0, -6.0, -5.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
        // SAFETY: the caller's promise.
        unsafe {
            let scale = simd.splat_int(i32::from(scale.cast::<i16>().read_unaligned()) << 16);
            simd.mul(simd.look_up_nibbles(&LEVELS, codes), simd.reinterpret(scale))
        }
    }
}

impl Layout for Mxfp4 {
    const BITS: usize = 4;
    const SCALE_BYTES: usize = 1;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, scale: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.look_up_nibbles(&self.0.0[usize::from(*scale)], codes) }
    }
}

impl Layout for Mxfp4Pairs {
    const BITS: usize = 4;
    const SCALE_BYTES: usize = 1;
    const IS_PAIRED: bool = true;

    #[inline(always)]
    unsafe fn weights<S: Simd>(self, simd: S, codes: *const u8, scale: *const u8) -> S::F {
        // SAFETY: the caller's promise.
        unsafe { simd.reinterpret(simd.look_up_nibble_pairs(&self.0.0[usize::from(*scale)], codes)) }
    }
}

/// For each MXFP4 scale, the value of each code. A matrix uses few scales, so their tables stay in cache.
#[repr(align(64))]
pub struct Tables<T>([T; 256]);

fn tables<T>(convert: fn(f32) -> T) -> Tables<[T; 16]> {
    Tables(from_fn(|scale| from_fn(|code| convert(e2m1_to_f32(code as u8) * e8m0_to_f32(scale as u8)))))
}

impl Mxfp4 {
    pub fn new() -> Self {
        static TABLES: LazyLock<Tables<[f32; 16]>> = LazyLock::new(|| tables(f32::from));
        Self(&TABLES)
    }
}

impl Mxfp4Pairs {
    pub fn new() -> Self {
        // A value has two significant bits, so nothing is rounded.
        static TABLES: LazyLock<Tables<[bf16; 16]>> = LazyLock::new(|| tables(bf16::from_f32));
        Self(&TABLES)
    }
}

#[cfg(test)]
mod tests {
    use moe_core::format::e4m3_to_f32;

    use super::*;
    use crate::simd::{Isa, with_simd};

    #[test]
    fn every_fp8_code_has_its_value() {
        for (isa, code) in Isa::available().into_iter().flat_map(|isa| (0..=255).map(move |code| (isa, code))) {
            let (codes, scale, expected) = ([code; 16], 3.0_f32.to_le_bytes(), 3.0 * e4m3_to_f32(code));
            let found = with_simd!(isa, |simd| {
                // SAFETY: there is a code for each lane, and a scale.
                let weights = unsafe { Fp8.weights(simd, codes.as_ptr(), scale.as_ptr()) };
                simd.lanes(weights)[3]
            });
            assert!(found == expected || (found.is_nan() && expected.is_nan()), "{isa}: {code} is {found}");
        }
    }
}
