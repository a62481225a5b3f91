//! The floating-point tile. It reads row-major weights where they are mapped, as dot products along the inputs.

use std::cell::RefCell;

use moe_core::{Format, format::MXFP4_GROUP};

use super::{
    BLOCK, Block,
    inputs::Inputs,
    layouts::{Layout, STEP},
    product::{Ahead, Piece, Tile, product},
    rows::add_scaled,
};
use crate::{
    memory::{LINE, Line},
    simd::{Isa, Level, Simd},
    weights::{Matrix, Shape},
};

/// Rows that share a scale, and the logarithm of the steps that do. `None` unless the tile can read such a matrix.
#[inline(always)]
fn sharing(format: Format, cols: usize) -> Option<(usize, u32)> {
    let [rows, inputs] = match format {
        Format::F32 | Format::F16 | Format::Bf16 => [1, cols],
        Format::Fp8 { block_rows, block_cols } => [block_rows, block_cols],
        Format::Mxfp4 => [1, MXFP4_GROUP],
        Format::Int4 { group } => [1, group],
        Format::Tiled(_) | Format::Gguf(_) => return None,
    };
    let inputs = if inputs >= cols { cols.next_power_of_two() } else { inputs };
    (cols.is_multiple_of(STEP) && inputs.is_power_of_two() && inputs >= STEP).then(|| (rows, (inputs / STEP).ilog2()))
}

#[inline(always)]
pub fn reads_in_place(format: Format, cols: usize) -> bool {
    sharing(format, cols).is_some()
}

/// Two or four rows.
#[derive(Clone, Copy)]
pub struct FloatTile<'a, L, const ROWS: usize> {
    layout: L,
    matrix: Matrix<'a>,
    /// See [`sharing`].
    sharing: (usize, u32),
    /// The steps of each row that it multiplies. After the first span, it adds to its outputs.
    span: (usize, usize),
}

impl<'a, L: Layout, const ROWS: usize> FloatTile<'a, L, ROWS> {
    const STEP_BYTES: usize = STEP * L::BITS / 8;
    /// Of inputs.
    const INPUT_BYTES: usize = if L::IS_PAIRED { 2 } else { 4 };

    #[inline(always)]
    pub fn new(layout: L, matrix: Matrix<'a>) -> Self {
        let (sharing, steps) = (sharing(matrix.format, matrix.cols).expect("a float format"), matrix.cols / STEP);
        let tile = Self { layout, matrix, sharing, span: (0, steps) };
        let scale_bytes = if L::SCALE_BYTES > 0 { matrix.rows.div_ceil(sharing.0) * tile.scale_stride() } else { 0 };
        let bytes = [matrix.rows * steps * Self::STEP_BYTES, scale_bytes];
        assert!(bytes == [matrix.codes.len(), matrix.scales.len()], "the layout fits the matrix");
        tile
    }

    #[inline(always)]
    fn scale_stride(&self) -> usize {
        (((self.matrix.cols / STEP - 1) >> self.sharing.1) + 1) * L::SCALE_BYTES
    }

    /// Where the codes and the scales of a row start. Rows past the end are the last one.
    #[inline(always)]
    fn row(&self, row: usize) -> [*const u8; 2] {
        let (Matrix { codes, scales, .. }, row) = (self.matrix, row.min(self.matrix.rows - 1));
        let scale_row = if L::SCALE_BYTES > 0 && self.sharing.0 > 1 { row / self.sharing.0 } else { row };
        let offsets = [row * (self.matrix.cols / STEP) * Self::STEP_BYTES, scale_row * self.scale_stride()];
        [codes.as_ptr().wrapping_add(offsets[0]), scales.as_ptr().wrapping_add(offsets[1])]
    }

    /// # Safety
    /// The row is from [`Self::row`], the step lies in it and the part in the step. See also [`Layout::weights`].
    #[inline(always)]
    unsafe fn weights<S: Simd>(&self, simd: S, [codes, scales]: [*const u8; 2], step: usize, part: usize) -> S::F {
        // SAFETY: the caller's promise, and `new` has checked the sizes.
        unsafe {
            let scale = scales.add((step >> self.sharing.1) * L::SCALE_BYTES);
            let within = part * (S::LANES << usize::from(L::IS_PAIRED)) * L::BITS / 8;
            self.layout.weights(simd, codes.add(step * Self::STEP_BYTES + within), scale)
        }
    }
}

impl<S: Simd, L: Layout, const ROWS: usize> Tile<S> for FloatTile<'_, L, ROWS> {
    const ROWS: usize = ROWS;
    const IS_SEQUENTIAL: bool = false;
    // Three quarters of the registers hold sums.
    const TOKENS: usize = if S::REGISTERS >= 8 * ROWS { 6 } else { 2 };

    #[inline(always)]
    fn spans(&self) -> usize {
        // So many bytes of each of six tokens stay in any first-level cache while rows stream past.
        const SPAN_BYTES: usize = 4 << 10;
        (self.matrix.cols * Self::INPUT_BYTES).div_ceil(SPAN_BYTES)
    }

    #[inline(always)]
    fn span(self, index: usize, spans: usize) -> Self {
        let steps = self.matrix.cols / STEP;
        Self { span: (steps * index / spans, steps.min(steps * (index + 1) / spans)), ..self }
    }

    #[inline(always)]
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead) {
        let (mut rows, mut ahead) = ([self.row(row); ROWS], ahead);
        for r in 1..ROWS {
            rows[r] = self.row(row + r);
        }
        let (parts, consumed) = (STEP * Self::INPUT_BYTES / 4 / S::LANES, ROWS * Self::STEP_BYTES);
        let mut sums = [[simd.splat(0.0); ROWS]; T];
        // SAFETY: rows are whole steps, each input has one vector for each part of each step, and `product` has
        // checked for the bfloat16 instruction.
        unsafe {
            for step in self.span.0..self.span.1 {
                if step.is_multiple_of(LINE.div_ceil(consumed)) {
                    ahead.advance(consumed.div_ceil(LINE), Level::for_tokens(T));
                }
                for part in 0..parts {
                    let mut weights = [simd.splat(0.0); ROWS];
                    for r in 0..ROWS {
                        weights[r] = self.weights(simd, rows[r], step, part);
                    }
                    for t in 0..T {
                        let inputs = simd.load_f32(x[t].add((step * parts + part) * 4 * S::LANES));
                        for r in 0..ROWS {
                            sums[t][r] = match L::IS_PAIRED {
                                true => simd.dot_bf16(sums[t][r], simd.to_bits(weights[r]), simd.to_bits(inputs)),
                                false => simd.mul_add(weights[r], inputs, sums[t][r]),
                            };
                        }
                    }
                }
            }
        }
        for t in (0..T).step_by(4 / ROWS) {
            let [a, b] = [sums[t], sums[(t + 1).min(T - 1)]];
            let four =
                simd.sum4(if ROWS == 4 { [a[0], a[1], a[2 % ROWS], a[3 % ROWS]] } else { [a[0], a[1], b[0], b[1]] });
            for (y, sums) in y[t..].iter_mut().zip(four.chunks_exact(ROWS)) {
                let y = &mut y[row % BLOCK..][..ROWS];
                if self.span.0 == 0 { y.copy_from_slice(sums) } else { add_scaled(y, 1.0, sums) }
            }
        }
    }
}

/// Widens a piece once for many tokens, rather than in every tile. The sums are the same, term by term.
///
/// # Safety
/// A paired layout needs [`Simd::has_bf16_dot`].
#[inline(always)]
pub unsafe fn widen<S: Simd, L: Layout>(simd: S, layout: L, piece: Piece, out: &mut [f32]) {
    let (tile, parts) = (FloatTile::<L, 1>::new(layout, piece.matrix), (STEP / S::LANES) >> usize::from(L::IS_PAIRED));
    for (row, out) in piece.rows().zip(out.chunks_exact_mut(tile.span.1 * parts * S::LANES)) {
        let row = tile.row(row);
        for (step, out) in out.chunks_exact_mut(parts * S::LANES).enumerate() {
            for part in 0..parts {
                // SAFETY: `out` has as many steps as the row; the rest is the caller's promise.
                simd.store(&mut out[part * S::LANES..], unsafe { tile.weights(simd, row, step, part) });
            }
        }
    }
}

/// The product with a copy of the piece in `format`, which `fill` writes in rows of `cols` weights.
pub fn copied_product(
    isa: Isa,
    piece: Piece,
    (format, cols): (Format, usize),
    fill: &dyn Fn(&mut [f32]),
    (inputs, tokens): (Inputs, &[u32]),
    y: &mut [Block],
) {
    thread_local!(static COPY: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
    let shape = Shape::new(format, piece.rows().len(), cols);
    COPY.with_borrow_mut(|copy| {
        let lines = shape.rows * shape.row_bytes[0] / LINE;
        copy.resize(lines.max(copy.len()), bytemuck::Zeroable::zeroed());
        let values = bytemuck::cast_slice_mut(&mut copy[..lines]);
        fill(values);
        let piece = Piece { matrix: Matrix::from_floats(&shape, values), block: 0 };
        product(isa, piece, None, Inputs { cols, ..inputs }, tokens, y);
    });
}

/// The product for widths and blocks that no tile reads in place.
pub fn decoded_product(isa: Isa, piece: Piece, inputs: Inputs, tokens: &[u32], y: &mut [Block]) {
    let (cols, padded) = (piece.matrix.cols, piece.matrix.cols.next_multiple_of(BLOCK));
    let decode = |out: &mut [f32]| {
        for (row, out) in piece.rows().zip(out.chunks_exact_mut(padded)) {
            piece.matrix.decode_row(row, &mut out[..cols]);
            out[cols..].fill(0.0);
        }
    };
    copied_product(isa, piece, (Format::F32, padded), &decode, (inputs, tokens), y);
}
