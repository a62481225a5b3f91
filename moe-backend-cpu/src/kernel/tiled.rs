//! The integer tile, for [`Format::Tiled`] weights. Each lane is one row, so sums never cross lanes.

use std::mem::offset_of;

use moe_core::{
    Format,
    format::tiled::{GROUP, ROWS},
};

use super::{BLOCK, Block, ahead::Ahead, inputs::Quantized, product::Tile};
use crate::{
    memory::LINE,
    simd::{ByteDot, Level, Simd},
    weights::Matrix,
};

/// Inputs that one product instruction takes per lane.
pub(super) const STEP: usize = 4;

/// `STRIPS` vectors of rows. With `WHOLE`, it takes [`WholeInt8`](super::inputs::Encoding::WholeInt8) inputs.
#[derive(Clone, Copy)]
pub struct IntegerTile<'a, const BITS: usize, const STRIPS: usize, const WHOLE: bool = false>(Matrix<'a>);

impl<'a, const BITS: usize, const STRIPS: usize, const WHOLE: bool> IntegerTile<'a, BITS, STRIPS, WHOLE> {
    const TILE_BYTES: usize = ROWS * GROUP * BITS / 8;
    /// The steps that are packed together, and the lines that they fill.
    pub(super) const PACKED: (usize, usize) = match BITS {
        4 => (2, 1),
        6 => (4, 3),
        _ => (1, 1),
    };

    #[inline(always)]
    pub fn new(matrix: Matrix<'a>) -> Self {
        assert!(matches!(matrix.format, Format::Tiled(bits) if bits.count() == BITS), "the tile fits the format");
        Self(matrix)
    }

    /// The codes of one of the steps that are packed at `lines`.
    #[inline(always)]
    pub(super) unsafe fn unpack<S: Simd>(simd: S, lines: *const u8, step: usize) -> S::I {
        const EACH_BYTE: i32 = 0x0101_0101;
        // SAFETY: the caller points at `PACKED.1` lines.
        unsafe {
            match (BITS, step) {
                (4, _) => {
                    simd.and(simd.shift_right(simd.load_int(lines), 4 * step as i32), simd.splat_int(15 * EACH_BYTE))
                }
                (6, 0..3) => simd.and(simd.load_int(lines.add(step * LINE)), simd.splat_int(63 * EACH_BYTE)),
                (6, _) => {
                    let mut codes = simd.splat_int(0);
                    for n in 0..3 {
                        let top =
                            simd.and(simd.load_int(lines.add(n * LINE)), simd.splat_int(EACH_BYTE.wrapping_mul(192)));
                        codes = simd.or(codes, simd.shift_right(top, 6 - 2 * n as i32));
                    }
                    codes
                }
                _ if WHOLE || S::BYTE_DOT == ByteDot::Signed => {
                    simd.xor(simd.load_int(lines), simd.splat_int(EACH_BYTE << 7))
                }
                _ => simd.load_int(lines),
            }
        }
    }
}

impl<S: Simd, const BITS: usize, const STRIPS: usize, const WHOLE: bool> Tile<S>
    for IntegerTile<'_, BITS, STRIPS, WHOLE>
{
    const ROWS: usize = STRIPS * S::LANES;
    const IS_SEQUENTIAL: bool = STRIPS * S::LANES <= ROWS;
    const TOKENS: usize = match S::REGISTERS {
        32 if STRIPS == 1 => 4,
        32 => 6,
        16 if WHOLE => 4,
        16 => 5,
        _ => 2,
    };

    #[inline(always)]
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead) {
        let matrix = self.0;
        let mut ahead = ahead;
        let groups = matrix.cols.div_ceil(GROUP);
        let mut codes = [matrix.codes.as_ptr(); STRIPS];
        let mut scales = [matrix.scales.as_ptr(); STRIPS];
        for strip in 0..STRIPS {
            let first = row + strip * S::LANES;
            let tile = first.min(matrix.rows - 1) / ROWS * groups;
            codes[strip] = codes[strip].wrapping_add(tile * Self::TILE_BYTES + first % ROWS * STEP);
            scales[strip] = scales[strip].wrapping_add((tile * ROWS + first % ROWS) * 2);
        }
        let (steps, lines) = Self::PACKED;
        let fetched = (lines * STRIPS * S::LANES).div_ceil(ROWS);
        // A few sums would each wait for their last product, which is too slow to keep up with memory.
        let has_two_chains = steps > 1 && T * STRIPS < 4 && S::BYTE_DOT != ByteDot::Narrow;
        let mut totals = [[simd.splat(0.0); STRIPS]; T];
        // SAFETY: a matrix holds whole tiles, each strip stays inside one row of them, and each input has a block
        // for every group.
        unsafe {
            for group in 0..groups {
                let block = group * size_of::<Quantized>();
                ahead.fetch_inputs(x, block);
                let [mut sums, mut other_sums] = [[[simd.splat_int(0); STRIPS]; T]; 2];
                for t in 0..T {
                    sums[t] = [simd
                        .splat_int(x[t].add(block + offset_of!(Quantized, seed)).cast::<i32>().read_unaligned());
                        STRIPS];
                }
                for pack in 0..GROUP / STEP / steps {
                    let packed = group * Self::TILE_BYTES + pack * lines * LINE;
                    ahead.advance(fetched, Level::for_tokens(T));
                    for step in 0..steps {
                        let mut weights = [simd.splat_int(0); STRIPS];
                        for strip in 0..STRIPS {
                            weights[strip] = Self::unpack(simd, codes[strip].add(packed), step);
                        }
                        let is_other = has_two_chains && step % 2 == 1;
                        let sums = if is_other { &mut other_sums } else { &mut sums };
                        for t in 0..T {
                            let bytes = x[t].add(block + (pack * steps + step) * STEP).cast::<i32>().read_unaligned();
                            for strip in 0..STRIPS {
                                sums[t][strip] = match BITS {
                                    4 => simd.dot_nibbles(sums[t][strip], weights[strip], simd.splat_int(bytes)),
                                    _ if WHOLE => {
                                        simd.dot_signed(sums[t][strip], weights[strip], simd.splat_int(bytes))
                                    }
                                    _ => simd.dot(sums[t][strip], weights[strip], simd.splat_int(bytes)),
                                };
                            }
                        }
                    }
                }
                ahead.turn(GROUP / STEP / steps * fetched);
                for strip in 0..STRIPS {
                    let weight_scale = simd.load_f16(scales[strip].add(group * ROWS * 2));
                    for t in 0..T {
                        let input_scale = x[t].add(block + offset_of!(Quantized, scale)).cast::<f32>().read_unaligned();
                        let mut sum = if BITS == 4 { simd.widen_nibble_sums(sums[t][strip]) } else { sums[t][strip] };
                        if has_two_chains {
                            sum = simd.add_int(sum, other_sums[t][strip]);
                        }
                        let scale = simd.mul(weight_scale, simd.splat(input_scale));
                        totals[t][strip] = simd.mul_add(simd.to_float(sum), scale, totals[t][strip]);
                    }
                }
            }
        }
        for t in 0..T {
            for strip in 0..STRIPS {
                simd.store(&mut y[t][row % BLOCK + strip * S::LANES..], totals[t][strip]);
            }
        }
    }
}
