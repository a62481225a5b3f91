//! The tile for every format that has bands. Only the unpacking of codes is compiled apart; groups and scales vary at run time.

use std::mem::offset_of;

use moe_core::format::{gguf::MAX_BLOCK, tiled::ROWS};

use super::{Band, Factors, RUN, inputs::Header, is_signed, level_table};
use crate::{
    kernel::{
        BLOCK, Block,
        ahead::Ahead,
        product::Tile,
        tiled::{IntegerTile, STEP},
    },
    memory::LINE,
    simd::{Level, Simd},
    weights::Matrix,
};

/// `STRIPS` vectors of rows. With `LEVELS`, codes are looked up in a table.
#[derive(Clone, Copy)]
pub struct GroupTile<'a, const BITS: usize, const LEVELS: bool, const STRIPS: usize> {
    matrix: Matrix<'a>,
    band: Band,
}

impl<'a, const BITS: usize, const LEVELS: bool, const STRIPS: usize> GroupTile<'a, BITS, LEVELS, STRIPS> {
    /// Whether sums may stay narrow; see [`Simd::dot_nibbles`].
    const HAS_NIBBLES: bool = BITS <= 4 && !LEVELS;

    #[inline(always)]
    pub fn new(band: Band, matrix: Matrix<'a>) -> Self {
        let fits = band.bits() == BITS && band.has_levels() == LEVELS;
        assert!(
            fits && band.expanded_bytes() == matrix.row_bytes.map(|bytes| bytes * ROWS),
            "the tile fits the format"
        );
        Self { matrix, band }
    }

    /// The codes of one of the four steps of the run at `lines`.
    #[inline(always)]
    unsafe fn unpack<S: Simd>(simd: S, lines: *const u8, step: usize) -> S::I {
        // SAFETY: the caller points at `BITS / 2` lines.
        unsafe {
            match BITS {
                2 => simd.and(simd.shift_right(simd.load_int(lines), 2 * step as i32), simd.splat_int(0x0303_0303)),
                4 => IntegerTile::<4, 1>::unpack(simd, lines.add(step / 2 * LINE), step % 2),
                6 => IntegerTile::<6, 1>::unpack(simd, lines, step),
                _ if is_signed::<S>(BITS, LEVELS) => {
                    simd.xor(simd.load_int(lines.add(step * LINE)), simd.splat_int(0x0101_0101 << 7))
                }
                _ => simd.load_int(lines.add(step * LINE)),
            }
        }
    }

    /// The scales or minimums of one group, from the strips' first steps and first wider factors.
    #[inline(always)]
    unsafe fn factors<S: Simd>(&self, simd: S, first: &[[*const u8; 2]; STRIPS], group: usize) -> [S::F; STRIPS] {
        let mut factors = [simd.splat(0.0); STRIPS];
        for (factors, [steps, wide]) in factors.iter_mut().zip(first) {
            // SAFETY: the caller's group is inside the band, which has whatever its scaling reads.
            *factors = unsafe {
                match self.band.factors {
                    Factors::Half => simd.load_f16(wide.add(group * ROWS * 2)),
                    Factors::Stepped => {
                        let half = simd.load_f16(wide.add(group * self.band.group / MAX_BLOCK * ROWS * 2));
                        simd.mul(half, simd.to_float(simd.load_i8(steps.add(group * ROWS))))
                    }
                    // The least scale, 2^-128, becomes zero.
                    Factors::Power => {
                        let exponent = simd.shift_right(simd.shift_left(simd.load_i8(steps.add(group * ROWS)), 24), 1);
                        simd.mul(simd.reinterpret(exponent), simd.splat(0.5))
                    }
                    Factors::Fp8 if LEVELS => simd.mul(simd.load_e4m3(steps.add(group * ROWS)), simd.load_f32(*wide)),
                    Factors::ZeroPoint { shift } if BITS == 4 && !LEVELS => {
                        let words = simd.load_int(wide.add((group >> shift) * ROWS * 4));
                        simd.reinterpret(simd.and(words, simd.splat_int(!15)))
                    }
                    Factors::Fp8 | Factors::ZeroPoint { .. } => simd.splat(f32::NAN),
                }
            };
        }
        factors
    }

    /// The minimums of one group, from the same pointers as its scales.
    #[inline(always)]
    unsafe fn minimums<S: Simd>(&self, simd: S, first: &[[*const u8; 2]; STRIPS], group: usize) -> [S::F; STRIPS] {
        // SAFETY: the caller's group is inside a band that has minimums or zero points.
        unsafe {
            let Factors::ZeroPoint { shift } = self.band.factors else {
                let mut first = *first;
                first.as_flattened_mut().iter_mut().for_each(|first| *first = first.add(self.band.scales));
                return self.factors(simd, &first, group);
            };
            let mut minimums = self.factors(simd, first, group);
            for (minimum, [_, wide]) in minimums.iter_mut().zip(first) {
                let zero = simd.and(simd.load_int(wide.add((group >> shift) * ROWS * 4)), simd.splat_int(15));
                *minimum = simd.mul(*minimum, simd.sub(simd.splat(self.band.layout.zero.into()), simd.to_float(zero)));
            }
            minimums
        }
    }
}

impl<S: Simd, const BITS: usize, const LEVELS: bool, const STRIPS: usize> Tile<S>
    for GroupTile<'_, BITS, LEVELS, STRIPS>
{
    const ROWS: usize = <IntegerTile<4, STRIPS> as Tile<S>>::ROWS;
    const IS_SEQUENTIAL: bool = <IntegerTile<4, STRIPS> as Tile<S>>::IS_SEQUENTIAL;
    const TOKENS: usize = <IntegerTile<4, STRIPS> as Tile<S>>::TOKENS;

    #[inline(always)]
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead) {
        let Self { matrix, band } = self;
        let mut ahead = ahead;
        let layout = band.layout;
        let [code_bytes, scale_bytes] = band.expanded_bytes();
        let has_zero_points = BITS == 4 && !LEVELS && matches!(band.factors, Factors::ZeroPoint { .. });
        let wide_bytes = if has_zero_points || band.factors == Factors::Fp8 { 4 } else { 2 };
        let mut codes = [matrix.codes.as_ptr(); STRIPS];
        let mut scales = [[matrix.scales.as_ptr(); 2]; STRIPS];
        for strip in 0..STRIPS {
            let first = row + strip * S::LANES;
            let index = first.min(matrix.rows - 1) / ROWS;
            let lane = first % ROWS;
            codes[strip] = codes[strip].wrapping_add(index * code_bytes + lane * STEP);
            let start = matrix.scales.as_ptr().wrapping_add(index * scale_bytes);
            scales[strip] = [start.wrapping_add(lane), start.wrapping_add(band.steps + wide_bytes * lane)];
        }
        let is_signed = is_signed::<S>(BITS, LEVELS);
        let levels = level_table(simd, layout, is_signed);
        let groups = matrix.cols >> band.group.trailing_zeros();
        let runs = band.group / RUN;
        let fetched = (BITS / 2 * STRIPS * S::LANES).div_ceil(ROWS);
        let mut totals = [[simd.splat(0.0); STRIPS]; T];
        let mut packed = 0;
        let mut input = 0;
        // SAFETY: a matrix holds whole bands, each strip stays inside one, and each input has every group.
        unsafe {
            for group in 0..groups {
                let header = input;
                ahead.fetch_inputs(x, header);
                let mut sums = [[simd.splat_int(0); STRIPS]; T];
                for t in 0..T {
                    sums[t] = [simd.splat_int(read(x[t], header + offset_of!(Header, seed))); STRIPS];
                }
                input += size_of::<Header>();
                let mut left = runs;
                loop {
                    ahead.advance(fetched, Level::for_tokens(T));
                    for step in 0..RUN / STEP {
                        let mut weights = [simd.splat_int(0); STRIPS];
                        for strip in 0..STRIPS {
                            let codes = Self::unpack(simd, codes[strip].add(packed), step);
                            weights[strip] = if LEVELS { simd.look_up(levels, codes) } else { codes };
                        }
                        for t in 0..T {
                            let bytes = simd.splat_int(read(x[t], input + step * STEP));
                            for strip in 0..STRIPS {
                                sums[t][strip] = match Self::HAS_NIBBLES {
                                    true => simd.dot_nibbles(sums[t][strip], weights[strip], bytes),
                                    false if is_signed => simd.dot_signed(sums[t][strip], weights[strip], bytes),
                                    false => simd.dot(sums[t][strip], weights[strip], bytes),
                                };
                            }
                        }
                    }
                    packed += BITS / 2 * LINE;
                    input += RUN;
                    left -= 1;
                    if left == 0 {
                        break;
                    }
                }
                ahead.turn(runs * fetched);
                let weight_scales = self.factors(simd, &scales, group);
                for t in 0..T {
                    let input_scale = simd.splat(read(x[t], header + offset_of!(Header, scale)));
                    for strip in 0..STRIPS {
                        let sum = sums[t][strip];
                        let sum = simd.to_float(if Self::HAS_NIBBLES { simd.widen_nibble_sums(sum) } else { sum });
                        let scale = simd.mul(weight_scales[strip], input_scale);
                        totals[t][strip] = simd.mul_add(sum, scale, totals[t][strip]);
                    }
                }
            }
            if layout.has_minimums || has_zero_points {
                for group in 0..groups {
                    let minimums = self.minimums(simd, &scales, group);
                    let header = group * (size_of::<Header>() + band.group);
                    for t in 0..T {
                        let sum = simd.splat(read(x[t], header + offset_of!(Header, sum)));
                        for strip in 0..STRIPS {
                            totals[t][strip] = simd.mul_add(minimums[strip], sum, totals[t][strip]);
                        }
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

#[inline(always)]
pub(super) unsafe fn read<T>(input: *const u8, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { input.add(offset).cast::<T>().read_unaligned() }
}
