//! The vector operations that kernels are written in, once per instruction set.
//!
//! A kernel is a generic `#[inline(always)]` function. [`with_simd!`] inlines it into a function that has the chosen
//! instructions enabled, so a plain release build is as fast as a native one. Kernels use loops rather than closures,
//! which would be compiled without those instructions.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
use half::bf16;
use moe_core::{Error, Result};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// The bits of an E4M3 code, read as those of an f16, stand for a value that is so many times too small.
pub const E4M3_SHORTFALL: f32 = 256.0;

/// How an instruction set multiplies weight codes by signed bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ByteDot {
    /// Unsigned codes, exact sums.
    Unsigned,
    /// Unsigned codes, but each pair of products must fit in 16 bits. Sums of nibbles stay in 16 bits.
    Narrow,
    /// Signed codes, exact sums.
    Signed,
}

/// The bits of every other field of `width` bits, from the lowest on.
const fn even_fields(width: i32) -> i32 {
    (u32::MAX / ((1 << width) + 1)).cast_signed()
}

/// Entries for [`Simd::look_up_twice`]. `N` is a power of two, from 128 up.
#[repr(C, align(64))]
pub struct WordTable<const N: usize> {
    /// The low bytes of the entries, and their high ones.
    planes: [[u8; N]; 2],
    words: &'static [u16; N],
}

impl<const N: usize> WordTable<N> {
    pub const fn new(words: &'static [u16; N]) -> Self {
        let mut planes = [[0; N]; 2];
        let mut index = 0;
        while index < N {
            [planes[0][index], planes[1][index]] = words[index].to_le_bytes();
            index += 1;
        }
        Self { planes, words }
    }
}

/// An instruction set. A value of the type proves that this CPU has it.
///
/// Loads and stores need their pointer to be valid for one value per lane, at any alignment.
pub trait Simd: Copy + Send + Sync {
    /// One f32 per lane.
    type F: Copy;
    /// One i32, or four bytes, per lane.
    type I: Copy;
    const LANES: usize;
    /// Vector registers, which set the size of a kernel's tile.
    const REGISTERS: usize;
    const BYTE_DOT: ByteDot;

    /// Calls `body`, which must be `#[inline(always)]`, with these instructions enabled.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// NaN if `b` is.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// NaN if `b` is.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Lane `i` becomes lane `i ^ span`, for a power of two below [`Self::LANES`].
    fn swap_lanes(self, a: Self::F, span: usize) -> Self::F;
    /// The sum of each vector's lanes, added in the same order for all four.
    fn sum4(self, vectors: [Self::F; 4]) -> [f32; 4];

    fn splat_int(self, value: i32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn to_bits(self, a: Self::F) -> Self::I;
    fn reinterpret(self, a: Self::I) -> Self::F;

    /// Sixteen bytes, as [`Self::look_up`] wants them.
    fn table(self, bytes: &[u8; 16]) -> Self::I;
    /// Replaces each byte, which must be below 16, by that entry of the table.
    fn look_up(self, table: Self::I, codes: Self::I) -> Self::I;

    /// [`Self::look_up`] of the low nibble of each byte, which must be below 128.
    #[inline(always)]
    fn look_up_low(self, table: Self::I, codes: Self::I) -> Self::I {
        self.look_up(table, self.and(codes, self.splat_int(0x0f0f_0f0f)))
    }

    /// Cuts both into fields of `width` bits. Returns their even fields in turn, and their odd ones.
    #[inline(always)]
    fn interleave(self, a: Self::I, b: Self::I, width: i32) -> [Self::I; 2] {
        let even = self.splat_int(even_fields(width));
        let odd = self.splat_int(!even_fields(width));
        // Each of these is one instruction that selects bits, and a shift.
        [
            self.or(self.and(a, even), self.and(self.shift_left(b, width), odd)),
            self.or(self.and(self.shift_right(a, width), even), self.and(b, odd)),
        ]
    }

    /// Replaces each 16-bit half by the entry of `table` that its low bits name. `N` is a power of two, from 64 up.
    #[inline(always)]
    fn look_up_words<const N: usize>(self, table: &[u16; N], indices: Self::I) -> Self::I {
        let mut words: [u16; 2 * MAX_LANES] = bytemuck::cast(self.lanes(self.reinterpret(indices)));
        for word in &mut words[..2 * Self::LANES] {
            *word = table[usize::from(*word) % N];
        }
        // SAFETY: there are words for the most lanes.
        unsafe { self.load_int(words.as_ptr().cast()) }
    }

    /// [`Self::look_up_words`] for two vectors, which some instruction sets do faster together.
    #[inline(always)]
    fn look_up_twice<const N: usize>(self, table: &WordTable<N>, indices: [Self::I; 2]) -> [Self::I; 2] {
        [self.look_up_words(table.words, indices[0]), self.look_up_words(table.words, indices[1])]
    }

    /// Adds the products of each lane's four codes and four signed bytes. See [`ByteDot`].
    fn dot(self, sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I;
    /// [`Self::dot`] for any signed codes, and bytes above -128. Not for [`ByteDot::Unsigned`].
    #[inline(always)]
    fn dot_signed(self, sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I {
        self.dot(sums, codes, bytes)
    }
    /// [`Self::dot`] for codes below 16. Under [`ByteDot::Narrow`], a lane is two wrapping 16-bit sums.
    #[inline(always)]
    fn dot_nibbles(self, sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I {
        self.dot(sums, codes, bytes)
    }
    /// The i32 sums that [`Self::dot_nibbles`] stands for.
    #[inline(always)]
    fn widen_nibble_sums(self, sums: Self::I) -> Self::I {
        sums
    }

    #[inline(always)]
    fn byte_dot(self) -> ByteDot {
        Self::BYTE_DOT
    }

    /// Whether [`Self::dot_words`] may be called. It is, where that is faster than multiplying floats.
    #[inline(always)]
    fn has_word_dot(self) -> bool {
        false
    }
    /// Adds the products of each lane's two pairs of i16.
    #[inline(always)]
    fn dot_words(self, _sums: Self::I, _a: Self::I, _b: Self::I) -> Self::I {
        unreachable!("this instruction set has no product of words")
    }

    /// Whether [`Self::dot_bf16`], and what makes its operands, may be called.
    #[inline(always)]
    fn has_bf16_dot(self) -> bool {
        false
    }
    /// Adds the products of each lane's two pairs of bfloat16. Needs [`Self::has_bf16_dot`].
    #[inline(always)]
    unsafe fn dot_bf16(self, _sums: Self::F, _a: Self::I, _b: Self::I) -> Self::F {
        unreachable!("this instruction set has no bfloat16 product")
    }

    /// One vector of the entries of `table` that `RUN` nibbles name, 32 or 64, once those are dealt out to four hands.
    /// Needs [`Self::has_bf16_dot`].
    #[inline(always)]
    unsafe fn look_up_dealt<const RUN: usize>(self, _table: &[bf16; 16], _from: *const u8, _part: usize) -> Self::I {
        unreachable!("this instruction set has no bfloat16 product")
    }
    /// Of the vectors of 64 dealt nibbles, each lane gets the bfloat16 for its half. Needs [`Self::has_bf16_dot`].
    #[inline(always)]
    unsafe fn splat_dealt(self, _halves: [*const u8; 2]) -> Self::F {
        unreachable!("this instruction set has no bfloat16 product")
    }
    /// Two vectors of bfloat16 for 64 bytes. Each keeps its top bit as its sign, and the others look up its low byte
    /// and its high one. Needs [`Self::has_bf16_dot`].
    #[inline(always)]
    unsafe fn look_up_bytes(self, _tables: &[[u8; 128]; 2], _from: *const u8) -> [Self::I; 2] {
        unreachable!("this instruction set has no bfloat16 product")
    }
    /// The entries of `table` that a nibble for each lane names, low one first.
    unsafe fn look_up_nibbles(self, table: &[f32; 16], from: *const u8) -> Self::F;
    /// One E4M3 code for each lane, divided by [`E4M3_SHORTFALL`].
    unsafe fn load_e4m3(self, from: *const u8) -> Self::F;

    unsafe fn load_int(self, from: *const u8) -> Self::I;
    unsafe fn load_f16(self, from: *const u8) -> Self::F;
    unsafe fn load_bf16(self, from: *const u8) -> Self::F;
    /// Extends one signed byte to each lane.
    unsafe fn load_i8(self, from: *const u8) -> Self::I;
    unsafe fn store_f32(self, to: *mut u8, a: Self::F);
    unsafe fn store_f16(self, to: *mut u8, a: Self::F);
    /// Stores the low byte of each lane.
    unsafe fn store_i8(self, to: *mut u8, a: Self::I);

    #[inline(always)]
    unsafe fn load_f32(self, from: *const u8) -> Self::F {
        // SAFETY: the caller's promise.
        self.reinterpret(unsafe { self.load_int(from) })
    }

    /// The first lanes of `values`.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        // SAFETY: slicing checks the length.
        unsafe { self.load_f32(values[..Self::LANES].as_ptr().cast()) }
    }

    /// Overwrites the first lanes of `values`.
    #[inline(always)]
    fn store(self, values: &mut [f32], a: Self::F) {
        // SAFETY: slicing checks the length.
        unsafe { self.store_f32(values[..Self::LANES].as_mut_ptr().cast(), a) }
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn lanes(self, a: Self::F) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, a);
        lanes
    }
}

/// The cache that a prefetch fills.
#[derive(Clone, Copy)]
pub enum Level {
    First,
    Second,
    /// The first level, and then no other: the line displaces nothing in the larger caches.
    Bypass,
}

/// The most tokens in a tile that is bound by memory.
pub const STREAMED_TOKENS: usize = 4;

impl Level {
    /// Streaming is fastest into the first level, but a tile of many tokens needs that level for itself.
    #[inline(always)]
    pub fn for_tokens(tokens: usize) -> Self {
        if tokens <= STREAMED_TOKENS { Self::First } else { Self::Second }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8, level: Level) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match level {
            Level::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Level::Bypass => _mm_prefetch::<_MM_HINT_NTA>(address.cast()),
            Level::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        match level {
            Level::First => std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly)),
            Level::Bypass => std::arch::asm!("prfm pldl1strm, [{}]", in(reg) address, options(nostack, readonly)),
            Level::Second => std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly)),
        }
    }
    let _ = (address, level);
}

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 with VNNI, and its bfloat16 product where there is one: Ice Lake, Zen 4 and later. It may add AMX.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    /// AVX2 with AVX-VNNI: Intel's desktops and laptops from Alder Lake on.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    /// AVX2 with FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    /// NEON with the dot-product extension.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    /// Plain Rust.
    Portable(Portable),
}

impl Isa {
    /// All that this CPU has. There is always one, and the first is the default.
    pub fn available() -> Vec<Self> {
        Self::detect().collect()
    }

    /// Looks no further than it is asked to, since looking for AMX changes the process.
    fn detect() -> impl Iterator<Item = Self> {
        let detectors: &[fn() -> Option<Self>] = &[
            #[cfg(target_arch = "x86_64")]
            || Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            || Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            || Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            || Neon::detect().map(Self::Neon),
            || Some(Self::Portable(Portable)),
            // It has not run on hardware, so it is not the default.
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            || Avx512::detect_with_amx().map(Self::Avx512),
        ];
        detectors.iter().filter_map(|detect| detect())
    }

    /// The default, or the one that `MOE_CPU_ISA` names.
    pub fn chosen() -> Result<Self> {
        const VARIABLE: &str = "MOE_CPU_ISA";
        let wanted = std::env::var(VARIABLE).ok();
        Self::detect().find(|isa| wanted.as_ref().is_none_or(|name| *name == isa.to_string())).ok_or_else(|| {
            let names: Vec<_> = Self::detect().map(|isa| isa.to_string()).collect();
            Error::setting(VARIABLE, format!("this CPU has only {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) if simd.uses_amx() => "amx",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        })
    }
}

/// Evaluates `$body` with `$simd` bound to the instruction set `$isa`, and its instructions enabled.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $crate::simd::enabled!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::AvxVnni($simd) => $crate::simd::enabled!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $crate::simd::enabled!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $crate::simd::enabled!($simd, $body),
            $crate::simd::Isa::Portable($simd) => $crate::simd::enabled!($simd, $body),
        }
    };
}

/// Evaluates `$body` in a function of its own that has the instructions of `$simd`.
macro_rules! enabled {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enable(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}

/// Calls `body` in a function with vectors of at most 256 bits. With wider ones, the compiler turns plain loops that
/// move single bytes into scatters, which take three times as long.
#[inline(always)]
pub fn with_short_vectors(body: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = Avx2::<false>::detect() {
        return simd.enable(body);
    }
    body();
}

/// Writes [`Simd`] methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($(#[$pointer:ident])? fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(intrinsics!(@one $($pointer)? fn $name($($arg: $type),*) $(-> $result)? $body);)*
    };
    (@one fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block) => {
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { $body }
        }
    };
    (@one pointer fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block) => {
        #[inline(always)]
        unsafe fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions, and the caller vouches for the pointer.
            unsafe { $body }
        }
    };
}

pub(crate) use enabled;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
pub(crate) use with_simd;
