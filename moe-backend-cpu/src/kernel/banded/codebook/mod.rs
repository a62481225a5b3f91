//! Turns the [indices](moe_core::format::bands::indices) of a band into 4-bit codes: in registers for a few tokens, and
//! once in memory for more. Both ways give the same sums.

mod tile;

use moe_core::format::{
    bands::indices::{EXPANDED_LINES, Lines},
    codebook::OCTET,
    gguf::Kind,
    tiled::ROWS,
};
pub use tile::{CodebookTile, TOKENS};

use crate::{
    kernel::ahead::Ahead,
    memory::LINE,
    simd::{Level, Simd, WordTable, enabled},
};

const EACH_HALF: i32 = 0x1_0001;
const EACH_NIBBLE: i32 = 0x1111_1111;
/// The lines of codes that are looked up together. They are two runs.
const PART_LINES: usize = 4;
/// In a block.
const PARTS: usize = EXPANDED_LINES / PART_LINES;

/// A codebook of `ENTRIES` entries of `WIDTH` weights, whose indices have `HIGH_BITS` above their low byte.
#[derive(Clone, Copy)]
pub struct Book<const WIDTH: usize, const ENTRIES: usize, const HIGH_BITS: usize>(&'static WordTable<ENTRIES>);

/// Evaluates `$body` with `$book` bound to the [`Book`] of a [`Kind`] that has one.
macro_rules! with_book {
    ($kind:expr, |$book:ident| $body:expr) => {
        $crate::kernel::banded::codebook::with_book!(
            $kind, $book, $body,
            IQ1_S | IQ1_M => IQ1, IQ2_XXS => IQ2_XXS, IQ2_XS => IQ2_XS, IQ2_S => IQ2_S, IQ3_XXS => IQ3_XXS, IQ3_S => IQ3_S
        )
    };
    ($kind:expr, $book:ident, $body:expr, $($($kinds:ident)|+ => $name:ident),+) => {
        match $kind {
            $($(moe_core::format::gguf::Kind::$kinds)|+ => {
                let $book = $crate::kernel::banded::codebook::$name;
                $body
            })+
            other => unreachable!("{other} has no codebook"),
        }
    };
}
pub(crate) use with_book;

pub const IQ1: Book<8, 2048, 4> = Book(&table_of(Kind::IQ1_S));
pub const IQ2_XXS: Book<8, 256, 0> = Book(&table_of(Kind::IQ2_XXS));
pub const IQ2_XS: Book<8, 512, 1> = Book(&table_of(Kind::IQ2_XS));
pub const IQ2_S: Book<8, 1024, 2> = Book(&table_of(Kind::IQ2_S));
pub const IQ3_XXS: Book<4, 256, 0> = Book(&table_of(Kind::IQ3_XXS));
pub const IQ3_S: Book<4, 512, 1> = Book(&table_of(Kind::IQ3_S));

const fn table_of<const ENTRIES: usize>(kind: Kind) -> WordTable<ENTRIES> {
    let codebook = kind.layout().codebook.expect("the type has a codebook");
    WordTable::new(codebook.entries.as_array().expect("the book has as many entries as its type"))
}

/// Looks up whole blocks of indices, and fills `out` with their codes.
#[inline(always)]
pub fn expand<S: Simd>(simd: S, kind: Kind, blocks: &[u8], out: &mut [u8], ahead: Ahead) {
    with_book!(kind, |book| enabled!(simd, book.expand(simd, blocks, out, ahead)));
}

impl<const WIDTH: usize, const ENTRIES: usize, const HIGH_BITS: usize> Book<WIDTH, ENTRIES, HIGH_BITS> {
    /// Without signs, the top bit of an index is a flag that all its weights share.
    const HAS_SIGNS: bool = 256 << HIGH_BITS == ENTRIES;
    const LINES: Lines = Lines::new(WIDTH, HIGH_BITS, Self::HAS_SIGNS);

    /// The share of a block's lines that goes with one part, so that a prefetch keeps pace.
    #[inline(always)]
    fn lines_of(part: usize) -> usize {
        Self::LINES.count * (part + 1) / PARTS - Self::LINES.count * part / PARTS
    }

    #[inline(always)]
    fn expand<S: Simd>(self, simd: S, blocks: &[u8], out: &mut [u8], mut ahead: Ahead) {
        let blocks = blocks.chunks_exact(Self::LINES.count * LINE);
        for (block, out) in blocks.zip(out.chunks_exact_mut(EXPANDED_LINES * LINE)) {
            for (part, out) in out.chunks_exact_mut(PART_LINES * LINE).enumerate() {
                ahead.advance(Self::lines_of(part), Level::Second);
                for lane in (0..ROWS).step_by(S::LANES) {
                    // SAFETY: these lanes lie in each of the block's lines, and in those of its codes.
                    unsafe {
                        let codes = self.codes(simd, block.as_ptr().add(4 * lane), part);
                        for line in 0..PART_LINES {
                            simd.store_f32(out.as_mut_ptr().add(line * LINE + 4 * lane), simd.reinterpret(codes[line]));
                        }
                    }
                }
            }
        }
    }

    /// The lines of codes of one of a block's [`PARTS`].
    ///
    /// # Safety
    /// `from` points at some lanes' words of a block's first line.
    #[inline(always)]
    unsafe fn codes<S: Simd>(self, simd: S, from: *const u8, part: usize) -> [S::I; PART_LINES] {
        let lines_each = WIDTH / 4;
        let pairs = PART_LINES / (2 * lines_each);
        let number_bits = simd.splat_int(if WIDTH == OCTET { 3 } else { 7 } * EACH_NIBBLE);
        let mut codes = [number_bits; PART_LINES];
        for pair in 0..pairs {
            let first = 2 * (part * pairs + pair);
            // SAFETY: the caller's promise.
            let indices = unsafe { [Self::indices(simd, from, first), Self::indices(simd, from, first + 1)] };
            let found = simd.look_up_twice(self.0, indices);
            for own in 0..2 * lines_each {
                let line = 2 * lines_each * pair + own;
                let flags = if Self::HAS_SIGNS {
                    // SAFETY: the caller's promise.
                    let signs = unsafe { simd.load_int(from.add((Self::LINES.first_signs + part) * LINE)) };
                    simd.shift_left(signs, 3 - line as i32)
                } else {
                    Self::shared_flags(simd, indices[own / lines_each])
                };
                let entries = simd.shift_right(found[own / lines_each], 2 * (own % lines_each) as i32);
                let flags = simd.and(flags, simd.splat_int(EACH_NIBBLE << 3));
                codes[line] = simd.or(simd.and(entries, number_bits), flags);
            }
        }
        codes
    }

    /// The two indices of each row for one look-up.
    ///
    /// # Safety
    /// As for [`Self::codes`].
    #[inline(always)]
    unsafe fn indices<S: Simd>(simd: S, from: *const u8, look_up: usize) -> S::I {
        // SAFETY: the caller's promise.
        let low = unsafe { simd.load_int(from.add(look_up / 2 * LINE)) };
        let low = simd.and(simd.shift_right(low, look_up as i32 % 2 * 8), simd.splat_int(255 * EACH_HALF));
        if HIGH_BITS == 0 {
            return low;
        }
        let field = look_up * HIGH_BITS;
        // SAFETY: the caller's promise.
        let high = unsafe { simd.load_int(from.add((Self::LINES.first_high + field / 16) * LINE)) };
        let high = simd.shift_left(simd.shift_right(high, field as i32 % 16), 8);
        simd.or(low, simd.and(high, simd.splat_int((((1 << HIGH_BITS) - 1) * EACH_HALF) << 8)))
    }

    /// Copies the flag above each index to the top of every nibble of its half.
    #[inline(always)]
    fn shared_flags<S: Simd>(simd: S, indices: S::I) -> S::I {
        let first = simd.and(simd.shift_right(indices, ENTRIES.ilog2() as i32 - 3), simd.splat_int(8 * EACH_HALF));
        let two = simd.or(first, simd.shift_left(first, 4));
        simd.or(two, simd.shift_left(two, 8))
    }
}
