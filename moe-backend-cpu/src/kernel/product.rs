//! Some rows of a weight matrix times some tokens: the loop around the tiles, and what it prefetches.
//!
//! Decode and prefill are the same code. With one tile of tokens it streams the weights once, at the speed of memory;
//! with more, the weights stay in cache while the next ones arrive.

use std::ops::Range;

use moe_core::{
    Format,
    format::{Bits, tiled},
};

use super::{
    BLOCK, Block,
    ahead::{Ahead, STREAM_LEAD},
    banded::{
        Band, GroupTile, Grouping,
        codebook::{self, CodebookTile, with_book},
    },
    expanded,
    float::{self, FloatTile},
    inputs::{Encoding, Inputs},
    layouts::{self, Layout},
    tiled::IntegerTile,
    trellis::TrellisTile,
};
use crate::{
    memory::LINE,
    simd::{ByteDot, Isa, Level, STREAMED_TOKENS, Simd, enabled, with_simd},
    weights::Matrix,
};

/// The most weight bytes that are multiplied by all tokens in turn. These and the next must fit in any L2 cache.
const RESIDENT_BYTES: usize = 128 << 10;

/// The most bytes of inputs that are prefetched. The processor follows longer rows by itself.
const INPUT_LEAD: usize = 16 << 10;

/// Up to this many tiles of tokens, memory still sets the pace, and rows are best read a few at a time.
const FEW_PASSES: usize = 3;

/// Some rows of a matrix, all in one block of [`BLOCK`] rows.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub matrix: Matrix<'a>,
    first: usize,
    height: usize,
}

impl<'a> Piece<'a> {
    /// The `index`th of the pieces of `height` rows, of which the last may have fewer.
    #[inline]
    pub fn new(matrix: Matrix<'a>, height: usize, index: usize) -> Self {
        assert!(height.is_power_of_two() && (tiled::ROWS..=BLOCK).contains(&height), "whole tiles divide a block");
        Self { matrix, first: index * height, height }
    }

    pub fn rows(&self) -> Range<usize> {
        self.first..self.matrix.rows.min(self.first + self.height)
    }

    /// Where its outputs are in a [`Block`].
    pub fn places(&self) -> Range<usize> {
        self.first % BLOCK..self.first % BLOCK + self.rows().len()
    }

    /// Its codes and its scales.
    #[inline]
    pub fn bytes(&self) -> [&'a [u8]; 2] {
        self.matrix.bytes(self.first..self.first + self.height)
    }

    /// The piece after this one in its matrix.
    pub fn successor(self) -> Option<Self> {
        (self.rows().end < self.matrix.rows).then_some(Self { first: self.first + self.height, ..self })
    }

    /// Moves the outputs of a product with a copy of its rows to their [places](Self::places).
    pub(super) fn move_outputs(&self, y: &mut [Block]) {
        let places = self.places();
        if places.start > 0 {
            y.iter_mut().for_each(|y| y.copy_within(..places.len(), places.start));
        }
    }
}

/// How a product fetches ahead.
#[derive(Clone, Copy, Default)]
pub struct Fetch<'a> {
    /// The piece that this thread will probably want next.
    pub next: Option<Piece<'a>>,
    /// Whether weights that are read once [bypass](crate::bypass) the larger caches.
    pub bypasses: bool,
    /// Whether the inputs are consecutive rows that this core has not read lately.
    pub has_cold_inputs: bool,
}

/// `y[i][r % BLOCK] = matrix[r] · inputs[tokens[i]]` for the piece's rows. Other values of `y` are unspecified.
pub fn product(isa: Isa, piece: Piece, fetch: Fetch, inputs: Inputs, tokens: &[u32], y: &mut [Block]) {
    #[cfg(all(test, target_os = "linux"))]
    crate::numa::tests::note_reading(piece);
    let matrix = piece.matrix;
    let is_read_in_place = match matrix.format {
        Format::Tiled(bits) if bits.is_trellis() => tokens.len() <= with_simd!(isa, |simd| trellis_tokens(simd)),
        Format::Gguf(kind) => kind.layout().codebook.is_none() || tokens.len() <= codebook::TOKENS,
        _ => true,
    };
    if is_read_in_place {
        return multiply(isa, piece, fetch, inputs, tokens, y);
    }
    let next = fetch.next.map_or(piece.bytes()[0].as_ptr_range().end, |next| next.bytes()[0].as_ptr());
    expanded::with_rows(isa, matrix, piece.rows(), next, |matrix| {
        multiply(isa, Piece::new(matrix, BLOCK, 0), Fetch { bypasses: false, ..fetch }, inputs, tokens, y);
    });
    piece.move_outputs(y);
}

/// The most tokens for which q2 and q3 are decoded in registers.
fn trellis_tokens<S: Simd>(_: S) -> usize {
    <TrellisTile<2> as Tile<S>>::TOKENS
}

/// The [`product`] with a piece that a tile can read.
fn multiply(isa: Isa, piece: Piece, fetch: Fetch, inputs: Inputs, tokens: &[u32], y: &mut [Block]) {
    let matrix = piece.matrix;
    let stride = inputs.encoding.stride(matrix.cols);
    assert!(inputs.cols == matrix.cols && tokens.len() == y.len(), "inputs and outputs fit the matrix");
    assert!(tokens.iter().all(|&token| (token as usize + 1) * stride <= inputs.bytes.len()), "tokens are inputs");
    let job = Job { isa, piece, fetch, inputs, stride, tokens };
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    if job.try_matrix_unit(y) {
        return;
    }
    with_simd!(isa, |simd| match (matrix.format, inputs.encoding) {
        (Format::Tiled(Bits::Two), Encoding::Int8(Bits::Eight)) => job.run(simd, TrellisTile::<2>::new(matrix), y),
        (Format::Tiled(Bits::Three), Encoding::Int8(Bits::Eight)) => job.run(simd, TrellisTile::<3>::new(matrix), y),
        (Format::Tiled(Bits::Four), Encoding::Int8(Bits::Four)) => job.run_integer::<_, 4>(simd, y),
        (Format::Tiled(Bits::Six), Encoding::Int8(Bits::Six)) => job.run_integer::<_, 6>(simd, y),
        (Format::Tiled(Bits::Eight), Encoding::Int8(Bits::Eight)) => job.run_integer::<_, 8>(simd, y),
        (Format::Tiled(Bits::Eight), Encoding::WholeInt8) if simd.byte_dot() == ByteDot::Narrow => {
            job.run(simd, IntegerTile::<8, 2, true>::new(matrix), y)
        }
        (format, Encoding::Grouped(grouping)) => {
            let band = Band::of(format, matrix.cols).filter(|band| Grouping::of(band) == grouping);
            let band = band.expect("the inputs were made for these weights");
            let has_indices = matrix.row_bytes[0] * tiled::ROWS != band.codes;
            if let Format::Gguf(kind) = format
                && has_indices
            {
                return with_book!(kind, |book| job.run(simd, CodebookTile::new(book, band, matrix), y));
            }
            match band.bits() {
                _ if band.has_levels() => job.run_grouped::<_, 4, true>(simd, band, y),
                2 => job.run_grouped::<_, 2, false>(simd, band, y),
                4 => job.run_grouped::<_, 4, false>(simd, band, y),
                6 => job.run_grouped::<_, 6, false>(simd, band, y),
                _ => job.run_grouped::<_, 8, false>(simd, band, y),
            }
        }
        (format, Encoding::F32) if !float::reads_in_place(format, matrix.cols) => {
            float::decoded_product(isa, piece, inputs, tokens, y)
        }
        // A copy of packed weights is dealt as its inputs are.
        (Format::Bf16, Encoding::Bf16 | Encoding::Dealt(_)) if simd.has_bf16_dot() =>
            job.run_float(simd, layouts::Bf16Pairs, y),
        (Format::Bf16, Encoding::F32) => job.run_float(simd, layouts::Bf16, y),
        (Format::F16, Encoding::F32) => job.run_float(simd, layouts::F16, y),
        (Format::F32, Encoding::F32) => job.run_float(simd, layouts::F32, y),
        (Format::Mxfp4, Encoding::Dealt(_)) if simd.has_bf16_dot() =>
            job.run_packed(simd, layouts::Mxfp4Pairs::new(), y),
        (Format::Fp8 { .. }, Encoding::Bf16) if simd.has_bf16_dot() => job.run_float(simd, layouts::Fp8Pairs::new(), y),
        (Format::Int4 { group }, Encoding::Dealt(_)) if simd.has_bf16_dot() =>
            job.run_float(simd, layouts::Int4Pairs::new(group), y),
        (Format::Mxfp4, Encoding::F32) => job.run_packed(simd, layouts::Mxfp4::new(), y),
        (Format::Fp8 { .. }, Encoding::F32) => job.run_packed(simd, layouts::Fp8, y),
        (Format::Int4 { .. }, Encoding::F32) => job.run_packed(simd, layouts::Int4, y),
        (format, encoding) => unreachable!("{encoding:?} inputs were not made for {format} weights"),
    });
}

/// A register tile: some rows of one matrix times up to six tokens.
pub(super) trait Tile<S: Simd>: Copy {
    /// Divides [`BLOCK`].
    const ROWS: usize;
    const TOKENS: usize;
    /// Whether it reads its weights in the order of their addresses.
    const IS_SEQUENTIAL: bool;

    /// Into how many spans it cuts the inputs. Each is multiplied by all tokens before the next, in order.
    #[inline(always)]
    fn spans(&self) -> usize {
        1
    }

    /// The tile for one span.
    #[inline(always)]
    fn span(self, _index: usize) -> Self {
        self
    }

    /// Writes `y[t][row % BLOCK..][..ROWS]`. Rows past the matrix give unspecified values.
    ///
    /// # Safety
    /// `row` is a multiple of `ROWS` and inside the matrix. Each input is one row, encoded for this tile.
    unsafe fn multiply<const T: usize>(self, simd: S, row: usize, x: [*const u8; T], y: &mut [Block; T], ahead: Ahead);
}

struct Job<'a> {
    isa: Isa,
    piece: Piece<'a>,
    fetch: Fetch<'a>,
    inputs: Inputs<'a>,
    stride: usize,
    tokens: &'a [u32],
}

impl Job<'_> {
    /// Does the job with AMX and returns true, if that is chosen and suits it.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    fn try_matrix_unit(&self, y: &mut [Block]) -> bool {
        use super::amx;
        let Self { isa: Isa::Avx512(simd), piece, fetch, inputs, tokens, .. } = *self else { return false };
        let is_wanted = simd.uses_amx() && amx::suits(piece, inputs, tokens.len());
        let Some(mut unit) = is_wanted.then(amx::Amx::start).flatten() else { return false };
        amx::product(simd, &mut unit, piece, fetch, inputs, tokens, y);
        true
    }

    #[inline(always)]
    fn run_float<S: Simd, L: Layout>(&self, simd: S, layout: L, y: &mut [Block]) {
        // Memory is fastest when read in order, and one sum keeps up with it if each product takes a whole line.
        if const { L::IS_PAIRED && L::BITS == 16 } && self.tokens.len() <= <FloatTile<L, 1> as Tile<S>>::TOKENS {
            return self.run(simd, FloatTile::<L, 1>::new(layout, self.piece.matrix), y);
        }
        // Few tokens need four rows to hide the latency of their sums. Many may leave registers for only two.
        let has_room_for_more = const { <FloatTile<L, 2> as Tile<S>>::TOKENS > <FloatTile<L, 4> as Tile<S>>::TOKENS };
        if has_room_for_more && self.tokens.len() > <FloatTile<L, 4> as Tile<S>>::TOKENS {
            self.run(simd, FloatTile::<L, 2>::new(layout, self.piece.matrix), y);
        } else {
            self.run(simd, FloatTile::<L, 4>::new(layout, self.piece.matrix), y);
        }
    }

    #[inline(always)]
    fn run_packed<S: Simd, L: Layout>(&self, simd: S, layout: L, y: &mut [Block]) {
        if self.tokens.len() <= FEW_PASSES * <FloatTile<L, 4> as Tile<S>>::TOKENS {
            return self.run(simd, FloatTile::<L, 4>::new(layout, self.piece.matrix), y);
        }
        let shape = (if L::IS_PAIRED { Format::Bf16 } else { Format::F32 }, self.piece.matrix.cols);
        // SAFETY: `product` chooses a paired layout only where the CPU has its instructions.
        let widen = |out: &mut [f32]| enabled!(simd, unsafe { float::widen(simd, layout, self.piece, out) });
        float::copied_product(self.isa, self.piece, shape, &widen, (self.inputs, self.tokens), y);
    }

    #[inline(always)]
    fn run_integer<S: Simd, const BITS: usize>(&self, simd: S, y: &mut [Block]) {
        // Few tokens are bound by memory, which is fastest when read in order. More need two vectors of rows, so
        // that each broadcast of activations feeds two products.
        if const { S::LANES == tiled::ROWS } && self.tokens.len() <= <IntegerTile<BITS, 1> as Tile<S>>::TOKENS {
            self.run(simd, IntegerTile::<BITS, 1>::new(self.piece.matrix), y);
        } else {
            self.run(simd, IntegerTile::<BITS, 2>::new(self.piece.matrix), y);
        }
    }

    #[inline(always)]
    fn run_grouped<S: Simd, const BITS: usize, const LEVELS: bool>(&self, simd: S, band: Band, y: &mut [Block]) {
        if const { S::LANES == tiled::ROWS } && self.tokens.len() <= <GroupTile<BITS, LEVELS, 1> as Tile<S>>::TOKENS {
            self.run(simd, GroupTile::<BITS, LEVELS, 1>::new(band, self.piece.matrix), y);
        } else {
            self.run(simd, GroupTile::<BITS, LEVELS, 2>::new(band, self.piece.matrix), y);
        }
    }

    #[inline(always)]
    fn run<S: Simd, K: Tile<S>>(&self, simd: S, tile: K, y: &mut [Block]) {
        let rows = self.piece.rows();
        let passes = self.tokens.len().div_ceil(K::TOKENS);
        let [codes, scales] = self.piece.bytes();
        let next = (self.fetch.next)
            .map_or([codes, scales].map(|bytes| bytes.as_ptr_range().end), |next| next.bytes().map(<[u8]>::as_ptr));
        let [row_codes, row_scales] = self.piece.matrix.row_bytes;
        let mut resident_rows = if passes > FEW_PASSES { BLOCK } else { K::ROWS };
        let spans = if passes > 1 { tile.spans() } else { 1 };
        while resident_rows > K::ROWS && resident_rows * row_codes > RESIDENT_BYTES * spans {
            resident_rows /= 2;
        }
        // Rows that are read side by side are all needed as soon as their tile starts.
        let lead_rows =
            resident_rows * if passes == 1 && !K::IS_SEQUENTIAL { 1 + STREAM_LEAD / (K::ROWS * row_codes) } else { 1 };
        let lead = if passes == 1 && K::IS_SEQUENTIAL { STREAM_LEAD } else { lead_rows * row_codes };
        // The prefetch takes as long as all passes and spans to cover the rows. Rounding up only makes it early.
        let share = |bytes: usize, parts: usize| if parts > 1 { bytes.div_ceil(parts) } else { bytes };
        let [code_share, scale_share] = [row_codes, row_scales].map(|bytes| share(K::ROWS * bytes, passes * spans));
        let mut scales = Pace { bytes: scales, next: next[1], offset: lead_rows * row_scales, share: scale_share };
        let mut codes = Pace { bytes: codes, next: next[0], offset: lead, share: code_share };
        let step = share(LINE, passes);
        // What is read once need not stay in cache.
        let rows_together = if passes * spans > 1 { resident_rows } else { BLOCK };
        // A tile may be taller than the piece.
        let mut start = rows.start - rows.start % K::ROWS;
        while start < rows.end {
            for span in 0..spans {
                let tile = if spans > 1 { tile.span(span) } else { tile };
                let mut first = 0;
                for left in (1..=passes).rev() {
                    // Even tiles, since a nearly empty one costs almost as much as a full one.
                    let count = share(self.tokens.len() - first, left);
                    let rows = start..rows.end.min(start + rows_together);
                    let sweep = Sweep { rows, first, y: &mut y[first..], codes: &mut codes, scales: &mut scales, step };
                    match count {
                        1 => self.sweep::<S, K, 1>(simd, tile, sweep),
                        2 => self.sweep::<S, K, 2>(simd, tile, sweep),
                        3 if const { K::TOKENS >= 3 } => self.sweep::<S, K, 3>(simd, tile, sweep),
                        4 if const { K::TOKENS >= 4 } => self.sweep::<S, K, 4>(simd, tile, sweep),
                        5 if const { K::TOKENS >= 5 } => self.sweep::<S, K, 5>(simd, tile, sweep),
                        6 if const { K::TOKENS >= 6 } => self.sweep::<S, K, 6>(simd, tile, sweep),
                        _ => unreachable!("a tile has 1 to 6 tokens"),
                    }
                    first += count;
                }
            }
            start += rows_together;
        }
    }

    #[inline(always)]
    fn sweep<S: Simd, K: Tile<S>, const T: usize>(&self, simd: S, tile: K, sweep: Sweep) {
        let Sweep { rows, first, y, codes, scales, step } = sweep;
        let mut x = [self.inputs.bytes.as_ptr(); T];
        for (x, &token) in x.iter_mut().zip(&self.tokens[first..first + T]) {
            *x = x.wrapping_add(token as usize * self.stride);
        }
        let y = y.first_chunk_mut().expect("one output per token");
        let is_first = rows.start <= self.piece.rows().start;
        let fetches_inputs = self.fetch.has_cold_inputs && T * self.stride <= INPUT_LEAD;
        let input_lead = if fetches_inputs && is_first { T * self.stride } else { 0 };
        // The hint is a part of the instruction, so each has its own loop.
        macro_rules! all_rows {
            ($bypasses:literal) => {
                enabled!(simd, {
                    for row in rows.step_by(K::ROWS) {
                        scales.take(LINE, $bypasses).advance(scales.share.div_ceil(LINE), Level::First);
                        let mut ahead = codes.take(step, $bypasses);
                        ahead.input_lead = input_lead;
                        // SAFETY: `product` checked the tokens and chose the tile by the inputs' encoding; `run` gives
                        // whole tiles.
                        unsafe { tile.multiply(simd, row, x, y, ahead) };
                    }
                })
            };
        }
        if const { T <= STREAMED_TOKENS } && self.fetch.bypasses && self.tokens.len() == T {
            all_rows!(true)
        } else {
            all_rows!(false)
        }
    }
}

/// Some rows times one tile of tokens, from `first` on.
struct Sweep<'a, 'b> {
    rows: Range<usize>,
    first: usize,
    y: &'a mut [Block],
    codes: &'a mut Pace<'b>,
    scales: &'a mut Pace<'b>,
    /// See [`Ahead::step`].
    step: usize,
}

/// Hands each tile its share of what is to be prefetched.
struct Pace<'a> {
    bytes: &'a [u8],
    next: *const u8,
    offset: usize,
    share: usize,
}

impl Pace<'_> {
    #[inline(always)]
    fn take(&mut self, step: usize, bypasses: bool) -> Ahead {
        self.offset += self.share;
        Ahead::new(self.bytes, self.next, self.offset - self.share, step, bypasses)
    }
}
