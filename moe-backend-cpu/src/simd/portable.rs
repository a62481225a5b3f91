//! Plain Rust, for CPUs without one of the other instruction sets.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;
use moe_core::format::e4m3_to_f32;

use super::{ByteDot, E4M3_SHORTFALL, Simd};

/// Needs nothing of the CPU.
#[derive(Debug, Clone, Copy)]
pub struct Portable;

/// Writes [`Simd`] methods that treat each lane alike.
macro_rules! lanewise {
    ($($name:ident($($arg:ident),*): $type:ty = $lane:expr;)*) => {$(
        #[inline]
        fn $name(self, $($arg: $type),*) -> $type {
            from_fn(|lane| {
                $(let $arg = $arg[lane];)*
                $lane
            })
        }
    )*};
}

impl Simd for Portable {
    type F = [f32; 4];
    type I = [i32; 4];
    const LANES: usize = 4;
    const REGISTERS: usize = 8;
    const BYTE_DOT: ByteDot = ByteDot::Unsigned;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        add(a, b): Self::F = a + b;
        sub(a, b): Self::F = a - b;
        mul(a, b): Self::F = a * b;
        div(a, b): Self::F = a / b;
        // Not fused: without the instruction that would be a slow library call.
        mul_add(a, b, c): Self::F = a * b + c;
        max(a, b): Self::F = if a > b { a } else { b };
        min(a, b): Self::F = if a < b { a } else { b };
        add_int(a, b): Self::I = a.wrapping_add(b);
        and(a, b): Self::I = a & b;
        or(a, b): Self::I = a | b;
        xor(a, b): Self::I = a ^ b;
        dot(sums, codes, bytes): Self::I = {
            let pairs = codes.to_ne_bytes().into_iter().zip(bytes.to_ne_bytes());
            pairs.fold(sums, |sum, (code, byte)| sum + i32::from(code) * i32::from(byte.cast_signed()))
        };
    }

    fn splat(self, value: f32) -> Self::F {
        [value; 4]
    }

    fn swap_lanes(self, a: Self::F, span: usize) -> Self::F {
        from_fn(|lane| a[(lane ^ span) % 4])
    }

    fn sum4(self, vectors: [Self::F; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d]| (a + c) + (b + d))
    }

    fn splat_int(self, value: i32) -> Self::I {
        [value; 4]
    }

    fn shift_left(self, a: Self::I, bits: i32) -> Self::I {
        a.map(|lane| lane << bits)
    }

    fn shift_right(self, a: Self::I, bits: i32) -> Self::I {
        a.map(|lane| (lane.cast_unsigned() >> bits).cast_signed())
    }

    fn to_float(self, a: Self::I) -> Self::F {
        a.map(|lane| lane as f32)
    }

    fn to_bits(self, a: Self::F) -> Self::I {
        cast(a)
    }

    fn reinterpret(self, a: Self::I) -> Self::F {
        cast(a)
    }

    fn table(self, bytes: &[u8; 16]) -> Self::I {
        cast(*bytes)
    }

    fn look_up(self, table: Self::I, codes: Self::I) -> Self::I {
        let [table, codes]: [[u8; 16]; 2] = cast([table, codes]);
        cast(codes.map(|code| table[usize::from(code & 15)]))
    }

    unsafe fn look_up_nibbles(self, table: &[f32; 16], from: *const u8) -> Self::F {
        // SAFETY: the caller's promise.
        let word = u16::from_le_bytes(unsafe { from.cast::<[u8; 2]>().read() });
        from_fn(|lane| table[usize::from(word >> (4 * lane) & 15)])
    }

    unsafe fn load_e4m3(self, from: *const u8) -> Self::F {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[u8; 4]>().read() }.map(|code| e4m3_to_f32(code) / E4M3_SHORTFALL)
    }

    unsafe fn load_int(self, from: *const u8) -> Self::I {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Self::I>().read_unaligned() }
    }

    unsafe fn load_f16(self, from: *const u8) -> Self::F {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[f16; 4]>().read_unaligned() }.map(f16::to_f32)
    }

    unsafe fn load_bf16(self, from: *const u8) -> Self::F {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[u16; 4]>().read_unaligned() }.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    unsafe fn load_i8(self, from: *const u8) -> Self::I {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[i8; 4]>().read() }.map(i32::from)
    }

    unsafe fn store_f32(self, to: *mut u8, a: Self::F) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self::F>().write_unaligned(a) }
    }

    unsafe fn store_f16(self, to: *mut u8, a: Self::F) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[f16; 4]>().write_unaligned(a.map(f16::from_f32)) }
    }

    unsafe fn store_i8(self, to: *mut u8, a: Self::I) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[u8; 4]>().write(a.map(|lane| lane as u8)) }
    }
}
