//! Products with q2 and q3. Their [trellis](moe_core::format::trellis) codes become bytes like those of q8: in
//! registers for a few tokens, and once in memory for more. Both ways give the same sums.

use std::mem::offset_of;

use moe_core::{
    Format,
    format::{
        Bits,
        tiled::{GROUP, ROWS},
        trellis,
    },
};

use super::{BLOCK, Block, ahead::Ahead, inputs::Quantized, product::Tile, tiled::STEP};
use crate::{
    memory::LINE,
    simd::{ByteDot, Level, Simd},
    weights::Matrix,
};

/// Steps in each half of a group.
const HALF_STEPS: usize = GROUP / STEP / 2;

/// The level of each code, as a signed byte or as the code that q8 has for it.
#[inline(always)]
fn level_table<S: Simd>(simd: S, bits: Bits, is_signed: bool) -> S::I {
    let levels = simd.table(bytemuck::cast_ref(trellis::levels(bits)));
    if is_signed { levels } else { simd.xor(levels, simd.splat_int(0x0101_0101 << 7)) }
}

/// The steps of one `half` of a group, as entries of `table`.
///
/// # Safety
/// `lines` points at some lanes' words of a tile's first line.
#[inline(always)]
unsafe fn decode<S: Simd, const BITS: usize>(
    simd: S,
    table: S::I,
    lines: *const u8,
    half: usize,
) -> [S::I; HALF_STEPS] {
    // SAFETY: the caller's promise.
    let [even, odd, first_top, second_top] = unsafe {
        let tops = lines.add((2 + half * (BITS - 1)) * LINE);
        let second = tops.add((BITS - 2) * LINE);
        [simd.load_int(lines), simd.load_int(lines.add(LINE)), simd.load_int(tops), simd.load_int(second)]
    };
    // Bit 0 of a code is the step two before its own, and bit 1 the parity of its own and those one and three before.
    let zeroth = simd.shift_left(if half == 0 { even } else { odd }, 1);
    let first = match half {
        0 => simd.xor(even, simd.xor(simd.shift_left(odd, 1), simd.shift_left(odd, 2))),
        _ => simd.xor(odd, simd.xor(even, simd.shift_left(even, 1))),
    };
    let pairs = simd.interleave(zeroth, first, 1);
    let mut tops = [first_top, second_top];
    if BITS == 2 {
        // With the top bit of every nibble clear, the look-ups need no mask.
        let even_bits = simd.splat_int(0x5555_5555);
        tops = [simd.and(first_top, even_bits), simd.and(simd.shift_right(first_top, 1), even_bits)];
    }
    let mut steps = [table; HALF_STEPS];
    for index in 0..2 {
        let nibbles = simd.interleave(pairs[index], tops[index], 2);
        for step in 0..4 {
            let codes = simd.shift_right(nibbles[step / 2], step as i32 % 2 * 4);
            steps[4 * index + step] = match BITS {
                2 => simd.look_up_low(table, codes),
                _ => simd.look_up(table, simd.and(codes, simd.splat_int(0x0f0f_0f0f))),
            };
        }
    }
    steps
}

/// What the levels of some lanes' rows are multiplied by.
///
/// # Safety
/// `bytes` points at a scale for each lane.
#[inline(always)]
unsafe fn load_scales<S: Simd>(simd: S, bytes: *const u8) -> S::F {
    /// Read as an f32, the fields of an f16 stand for a value that is so many times too small.
    const SHORTFALL: f32 = (1_u128 << 112) as f32;
    // SAFETY: the caller's promise.
    let fields = simd.shift_right(simd.shift_left(unsafe { simd.load_i8(bytes) }, 24), 4);
    simd.mul(simd.reinterpret(fields), simd.splat(SHORTFALL * trellis::UNIT))
}

/// Writes whole tiles of codes and of scales as those of q8, which holds them exactly.
#[inline(always)]
pub fn expand<S: Simd, const BITS: usize>(simd: S, tiles: [&[u8]; 2], out: [&mut [u8]; 2], mut ahead: Ahead) {
    let bits = if BITS == 2 { Bits::Two } else { Bits::Three };
    let table = level_table(simd, bits, false);
    let [codes, scales] = tiles;
    let [out_codes, out_scales] = out;
    let sources = codes.chunks_exact(bits.tile_bytes()).zip(scales.chunks_exact(ROWS));
    let targets = out_codes.chunks_exact_mut(Bits::Eight.tile_bytes()).zip(out_scales.chunks_exact_mut(2 * ROWS));
    for ((codes, scales), (out_codes, out_scales)) in sources.zip(targets) {
        ahead.advance(2 * BITS, Level::Second);
        for lane in (0..ROWS).step_by(S::LANES) {
            // SAFETY: each slice is one tile, in which these lanes lie.
            unsafe {
                for half in 0..2 {
                    let steps = decode::<S, BITS>(simd, table, codes.as_ptr().add(STEP * lane), half);
                    let out = out_codes.as_mut_ptr().add(half * HALF_STEPS * LINE + STEP * lane);
                    for step in 0..HALF_STEPS {
                        simd.store_f32(out.add(step * LINE), simd.reinterpret(steps[step]));
                    }
                }
                simd.store_f16(out_scales.as_mut_ptr().add(2 * lane), load_scales(simd, scales.as_ptr().add(lane)));
            }
        }
    }
}

/// A row of tiles, or as much of one as two vectors hold, for the few tokens that leave memory to set the pace.
#[derive(Clone, Copy)]
pub struct TrellisTile<'a, const BITS: usize>(Matrix<'a>);

impl<'a, const BITS: usize> TrellisTile<'a, BITS> {
    #[inline(always)]
    pub fn new(matrix: Matrix<'a>) -> Self {
        assert!(matches!(matrix.format, Format::Tiled(bits) if bits.count() == BITS), "the tile fits the format");
        Self(matrix)
    }

    /// The products of one row of a tile in each lane, and the bytes of each token.
    ///
    /// # Safety
    /// As for [`decode`], and each of `blocks` is a [`Quantized`].
    #[inline(always)]
    unsafe fn sums<S: Simd, const T: usize>(
        simd: S,
        table: S::I,
        lines: *const u8,
        blocks: [*const u8; T],
    ) -> [S::I; T] {
        // A sum for each half, so that a product does not wait for the one before it.
        let mut sums = [[simd.splat_int(0); T]; 2];
        // SAFETY: the caller's promise.
        unsafe {
            for t in 0..T {
                sums[0][t] = simd.splat_int(blocks[t].add(offset_of!(Quantized, seed)).cast::<i32>().read_unaligned());
            }
            // A loop would be too long for the compiler to unroll.
            macro_rules! halves {
                ($($half:literal)*) => {$(
                    let steps = decode::<S, BITS>(simd, table, lines, $half);
                    for step in 0..HALF_STEPS {
                        for t in 0..T {
                            let bytes = blocks[t].add(($half * HALF_STEPS + step) * STEP).cast::<i32>().read_unaligned();
                            sums[$half][t] = simd.dot(sums[$half][t], steps[step], simd.splat_int(bytes));
                        }
                    }
                )*};
            }
            halves!(0 1);
        }
        for t in 0..T {
            sums[0][t] = simd.add_int(sums[0][t], sums[1][t]);
        }
        sums[0]
    }
}

impl<S: Simd, const BITS: usize> Tile<S> for TrellisTile<'_, BITS> {
    const ROWS: usize = if S::LANES == ROWS { ROWS } else { 2 * S::LANES };
    const IS_SEQUENTIAL: bool = true;
    const TOKENS: usize = if S::LANES == ROWS { 4 } else { 2 };

    #[inline(always)]
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead) {
        let matrix = self.0;
        let mut ahead = ahead;
        let bits = if BITS == 2 { Bits::Two } else { Bits::Three };
        let table = level_table(simd, bits, S::BYTE_DOT == ByteDot::Signed);
        let strips = <Self as Tile<S>>::ROWS / S::LANES;
        let fetched = 2 * BITS * <Self as Tile<S>>::ROWS / ROWS;
        let groups = matrix.cols.div_ceil(GROUP);
        let mut totals = [[simd.splat(0.0); T]; 2];
        let mut blocks = x;
        for tile in row / ROWS * groups..(row / ROWS + 1) * groups {
            ahead.advance(fetched, Level::First);
            ahead.turn(fetched);
            for strip in 0..strips {
                let lane = row % ROWS + strip * S::LANES;
                // SAFETY: a matrix holds whole tiles, these lanes lie in one, and each input has a block for every group.
                unsafe {
                    let lines = matrix.codes.as_ptr().add(tile * bits.tile_bytes() + STEP * lane);
                    let sums = Self::sums(simd, table, lines, blocks);
                    let weight_scale = load_scales(simd, matrix.scales.as_ptr().add(tile * ROWS + lane));
                    for t in 0..T {
                        let input_scale = blocks[t].add(offset_of!(Quantized, scale)).cast::<f32>().read_unaligned();
                        let scale = simd.mul(weight_scale, simd.splat(input_scale));
                        totals[strip][t] = simd.mul_add(simd.to_float(sums[t]), scale, totals[strip][t]);
                    }
                }
            }
            for block in &mut blocks {
                *block = block.wrapping_add(size_of::<Quantized>());
            }
        }
        for t in 0..T {
            for strip in 0..strips {
                simd.store(&mut y[t][row % BLOCK + strip * S::LANES..], totals[strip][t]);
            }
        }
    }
}
