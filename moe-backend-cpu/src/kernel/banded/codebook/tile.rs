//! The tile that multiplies codes as they are looked up, with the bits of [`GroupTile`](super::super::GroupTile).

use std::mem::offset_of;

use moe_core::format::{gguf::MAX_BLOCK, tiled::ROWS};

use super::{Book, PARTS};
use crate::{
    kernel::{
        BLOCK, Block,
        ahead::Ahead,
        banded::{Band, Factors, RUN, inputs::Header, is_signed, level_table, tile::read},
        product::Tile,
        tiled::STEP,
    },
    memory::LINE,
    simd::{Level, Simd},
    weights::Matrix,
};

/// The most tokens that it takes.
pub const TOKENS: usize = 2;

/// A band, or as much of one as two vectors hold.
#[derive(Clone, Copy)]
pub struct CodebookTile<'a, const WIDTH: usize, const ENTRIES: usize, const HIGH_BITS: usize> {
    book: Book<WIDTH, ENTRIES, HIGH_BITS>,
    band: Band,
    matrix: Matrix<'a>,
}

impl<'a, const WIDTH: usize, const ENTRIES: usize, const HIGH_BITS: usize> CodebookTile<'a, WIDTH, ENTRIES, HIGH_BITS> {
    const BLOCK_LINES: usize = Book::<WIDTH, ENTRIES, HIGH_BITS>::LINES.count;

    #[inline(always)]
    pub fn new(book: Book<WIDTH, ENTRIES, HIGH_BITS>, band: Band, matrix: Matrix<'a>) -> Self {
        let bytes = matrix.row_bytes.map(|bytes| bytes * ROWS);
        let has_these_blocks = bytes[0] == matrix.cols / MAX_BLOCK * Self::BLOCK_LINES * LINE;
        assert!(
            has_these_blocks && band.bytes() == bytes && band.factors == Factors::Stepped,
            "the tile fits the format"
        );
        Self { book, band, matrix }
    }
}

impl<S: Simd, const WIDTH: usize, const ENTRIES: usize, const HIGH_BITS: usize> Tile<S>
    for CodebookTile<'_, WIDTH, ENTRIES, HIGH_BITS>
{
    const ROWS: usize = if S::LANES == ROWS { ROWS } else { 2 * S::LANES };
    const IS_SEQUENTIAL: bool = true;
    const TOKENS: usize = TOKENS;

    #[inline(always)]
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead) {
        let Self { book, band, matrix } = self;
        let mut ahead = ahead;
        let strips = <Self as Tile<S>>::ROWS / S::LANES;
        let share = |lines: usize| (lines * <Self as Tile<S>>::ROWS).div_ceil(ROWS);
        let levels = level_table(simd, band.layout, is_signed::<S>(4, true));
        let [codes, scales] = matrix.bytes(row / ROWS * ROWS..(row / ROWS + 1) * ROWS);
        let (steps, halves) = scales.split_at(band.steps);
        let groups_in_part = 2 * RUN / band.group;
        let group_bytes = size_of::<Header>() + band.group;
        let mut totals = [[simd.splat(0.0); T]; 2];
        let mut first_group = 0;
        for (block, halves) in codes.chunks_exact(Self::BLOCK_LINES * LINE).zip(halves.chunks_exact(2 * ROWS)) {
            for part in 0..PARTS {
                ahead.advance(share(Book::<WIDTH, ENTRIES, HIGH_BITS>::lines_of(part)), Level::First);
                for strip in 0..strips {
                    let lane = row % ROWS + strip * S::LANES;
                    // SAFETY: a matrix holds whole bands, these lanes lie in one, and each input has every group.
                    unsafe {
                        let [a, b, c, d] = book.codes(simd, block.as_ptr().add(STEP * lane), part);
                        let half = simd.load_f16(halves.as_ptr().add(2 * lane));
                        let group = |index: usize| Group {
                            levels,
                            step: steps.as_ptr().wrapping_add((first_group + index) * ROWS + lane),
                            inputs: (first_group + index) * group_bytes,
                        };
                        let totals = &mut totals[strip];
                        if groups_in_part == 1 {
                            group(0).add_to(simd, [a, b, c, d], half, x, totals);
                        } else {
                            group(0).add_to(simd, [a, b], half, x, totals);
                            group(1).add_to(simd, [c, d], half, x, totals);
                        }
                    }
                }
                first_group += groups_in_part;
            }
            ahead.turn(share(Self::BLOCK_LINES));
        }
        for t in 0..T {
            for strip in 0..strips {
                simd.store(&mut y[t][row % BLOCK + strip * S::LANES..], totals[strip][t]);
            }
        }
    }
}

/// The weights of some lanes' rows that share a scale.
struct Group<I> {
    levels: I,
    /// The first lane's multiple of its block's scale.
    step: *const u8,
    /// Where its header is in each token.
    inputs: usize,
}

impl<I: Copy> Group<I> {
    /// Adds the products of its `codes` and each of `x` to `totals`. `half` is the scale of its block.
    ///
    /// # Safety
    /// It has a step for each lane, and each of `x` has its header and bytes.
    #[inline(always)]
    unsafe fn add_to<S: Simd<I = I>, const LINES: usize, const T: usize>(
        self,
        simd: S,
        codes: [I; LINES],
        half: S::F,
        x: [*const u8; T],
        totals: &mut [S::F; T],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [simd.splat_int(0); T];
            for t in 0..T {
                sums[t] = simd.splat_int(read(x[t], self.inputs + offset_of!(Header, seed)));
            }
            for step in 0..2 * LINES {
                let nibbles = simd.shift_right(codes[step / 2], step as i32 % 2 * 4);
                let weights = simd.look_up(self.levels, simd.and(nibbles, simd.splat_int(0x0f0f_0f0f)));
                for t in 0..T {
                    let bytes = simd.splat_int(read(x[t], self.inputs + size_of::<Header>() + step * STEP));
                    sums[t] = match is_signed::<S>(4, true) {
                        true => simd.dot_signed(sums[t], weights, bytes),
                        false => simd.dot(sums[t], weights, bytes),
                    };
                }
            }
            let weight_scale = simd.mul(half, simd.to_float(simd.load_i8(self.step)));
            for t in 0..T {
                let scale = simd.mul(weight_scale, simd.splat(read(x[t], self.inputs + offset_of!(Header, scale))));
                totals[t] = simd.mul_add(simd.to_float(sums[t]), scale, totals[t]);
            }
        }
    }
}
