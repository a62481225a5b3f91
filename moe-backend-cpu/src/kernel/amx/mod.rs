//! Products of tiled weights and many tokens on Intel's matrix unit, AMX, with the bits of the [vector kernel](super::tiled).
//!
//! One instruction multiplies a tile of weights by 16 tokens. Its sums are exact integers, which vector code scales and
//! adds in the order of the other kernel.
//!
//! The two kinds of register meet only in memory, and a load waits until the store before it has reached the cache. So
//! each stage runs a [`Batch`] behind the last: unpacking, multiplying, storing the sums, and adding them up.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod hardware;
mod operands;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, ops::Range};

use bytemuck::{Pod, Zeroable};
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub use hardware::Amx;
use moe_core::{
    Format,
    format::tiled::{GROUP, ROWS},
};
use operands::{Strip, TokenScales, WeightScales};

use super::{
    BLOCK, Block,
    ahead::Ahead,
    inputs::{Encoding, Inputs},
    product::{Fetch, Piece},
};
use crate::{
    memory::LINE,
    simd::{Level, Simd, enabled},
};

/// The lines of a tile register. Each is a token, or four inputs of all rows.
const LINES: usize = 16;
/// The products that are under way at once. They are of consecutive groups, which form a *span*.
const SLOTS: usize = 4;
/// The tokens that share one unpacking of the weights. They and their outputs stay in the first-level cache.
const TOKENS: usize = 4 * LINES;
/// With fewer tokens, most of a tile would be idle and memory sets the pace anyway.
const FEWEST_TOKENS: usize = 8;
/// Sums are added up this many batches after their products start.
const LAG: usize = 2;
/// Scales are kept for this many strips and spans: those of the pending batches, the current one and the next.
const RING: usize = LAG + 2;

/// The contents of a tile register.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Register([[u8; LINE]; LINES]);

/// A register for each group of a span.
type Span = [Register; SLOTS];

/// What a matrix unit does.
pub trait MatrixUnit {
    /// Writes the last product of a `slot` to `sums`, a line of i32 for each token, and starts the slot's next.
    ///
    /// Both operands are signed bytes, and `weights` are laid out as a tile of q8.
    fn exchange(&mut self, slot: usize, sums: &mut Register, tokens: &Register, weights: &Register);
}

/// One thread's copies of operands and sums. Each that has several is written while another is read.
#[derive(Zeroable)]
struct Workspace {
    tokens: [Span; TOKENS / LINES],
    weights: [Span; 2],
    sums: [Span; LAG],
    weight_scales: [WeightScales; RING],
    token_scales: [[TokenScales; TOKENS / LINES]; RING],
}

/// A span of one strip of rows, times up to [`LINES`] tokens.
#[derive(Clone, Copy, Default)]
struct Batch {
    /// How many strips were unpacked before its own, and how many spans of tokens gathered.
    strip: usize,
    span: usize,
    first_token: usize,
    tokens: usize,
    /// Where the strip's outputs are in a [`Block`].
    place: usize,
}

impl Batch {
    /// Which of the workspace's registers have its tokens.
    fn tile(self) -> usize {
        self.first_token % TOKENS / LINES
    }
}

/// Whether [`product`] takes these operands, and is worth it.
pub fn suits(piece: Piece, inputs: Inputs, tokens: usize) -> bool {
    let is_plain = matches!((piece.matrix.format, inputs.encoding), (Format::Tiled(bits), Encoding::Int8(wanted)) if bits == wanted);
    is_plain && tokens >= FEWEST_TOKENS
}

/// [`product`](super::product::product) for operands that [suit](suits) it.
pub fn product<S: Simd>(
    simd: S,
    unit: &mut impl MatrixUnit,
    piece: Piece,
    fetch: Fetch,
    inputs: Inputs,
    tokens: &[u32],
    y: &mut [Block],
) {
    thread_local!(static WORKSPACE: RefCell<Box<Workspace>> = RefCell::new(bytemuck::zeroed_box()));
    let spans = inputs.cols.div_ceil(GROUP).div_ceil(SLOTS);
    let batches = spans * piece.rows().len().div_ceil(ROWS) * tokens.len().div_ceil(LINES);
    let next = fetch.next.unwrap_or(piece).bytes();
    WORKSPACE.with_borrow_mut(|workspace| {
        enabled!(simd, {
            let share = |bytes: &[u8]| bytes.len().div_ceil(LINE * batches);
            let prefetches = next.map(|bytes| (Ahead::new(&[], bytes.as_ptr(), 0, LINE, false), share(bytes)));
            let pipeline = Pipeline { unit, workspace, y, pending: Default::default(), turn: 0, prefetches };
            pipeline.run(simd, piece, inputs, tokens);
        });
    });
}

struct Pipeline<'a, U> {
    unit: &'a mut U,
    workspace: &'a mut Workspace,
    y: &'a mut [Block],
    /// The batches whose sums have not been added up, the older first.
    pending: [Batch; LAG],
    /// Which of the workspace's sums are the older's.
    turn: usize,
    /// Of the next piece's codes and scales, with the lines that each batch fetches.
    prefetches: [(Ahead, usize); 2],
}

impl<U: MatrixUnit> Pipeline<'_, U> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S, piece: Piece, inputs: Inputs, tokens: &[u32]) {
        let groups = inputs.cols.div_ceil(GROUP);
        let strips = piece.rows().len().div_ceil(ROWS);
        let span_from = |first: usize| first..groups.min(first + SLOTS);
        let mut span = 0;
        let mut strip = 0;
        self.y.fill(Zeroable::zeroed());
        self.unpack(simd, Strip::of(piece, 0, span_from(0)), strip);
        for (pass, tokens) in tokens.chunks(TOKENS).enumerate() {
            for first in (0..groups).step_by(SLOTS) {
                let Workspace { tokens: registers, token_scales, .. } = self.workspace;
                operands::gather(inputs, tokens, span_from(first), registers, &mut token_scales[span % RING]);
                for index in 0..strips {
                    let next = match first + SLOTS {
                        _ if index + 1 < strips => Strip::of(piece, index + 1, span_from(first)),
                        later if later < groups => Strip::of(piece, 0, span_from(later)),
                        _ => Strip::of(piece, 0, span_from(0)),
                    };
                    self.unpack(simd, next, strip + 1);
                    let place = piece.places().start + index * ROWS;
                    for (tile, own) in tokens.chunks(LINES).enumerate() {
                        let first_token = pass * TOKENS + tile * LINES;
                        self.advance(simd, Batch { strip, span, first_token, tokens: own.len(), place });
                    }
                    strip += 1;
                }
                span += 1;
            }
        }
        for _ in 0..LAG {
            self.advance(simd, Batch::default());
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(&mut self, simd: S, strip: Strip, number: usize) {
        let Workspace { weights, weight_scales, .. } = self.workspace;
        strip.unpack(simd, &mut weights[number % 2], &mut weight_scales[number % RING]);
    }

    /// Starts `batch`, stores the sums of the one before it, and adds up those of the one before that.
    #[inline(always)]
    fn advance<S: Simd>(&mut self, simd: S, batch: Batch) {
        const SHARE: usize = LINES / SLOTS;
        let [older, newer] = self.pending;
        self.pending = [newer, batch];
        let Workspace { tokens, weights, sums: [even, odd], weight_scales, token_scales } = self.workspace;
        let (ready, arriving) = if self.turn == 0 { (even, odd) } else { (odd, even) };
        self.turn = 1 - self.turn;
        for (ahead, lines) in &mut self.prefetches {
            ahead.advance(*lines, Level::Second);
        }
        let tokens = &tokens[batch.tile()];
        let weights = &weights[batch.strip % 2];
        let sums = Sums {
            sums: ready,
            weight_scales: &weight_scales[older.strip % RING],
            token_scales: &token_scales[older.span % RING][older.tile()],
            // This changes nothing, but spares each token a check of bounds.
            place: older.place % BLOCK / ROWS * ROWS,
        };
        let y = &mut self.y[older.first_token..][..older.tokens];
        // The unit and the vector ports work at once only if their instructions are mixed.
        macro_rules! each_slot {
            ($($slot:literal)*) => {$(
                self.unit.exchange($slot, &mut arriving[$slot], &tokens[$slot], &weights[$slot]);
                sums.add_up(simd, $slot * SHARE..($slot + 1) * SHARE, y);
            )*};
        }
        each_slot!(0 1 2 3);
    }
}

/// The products of a batch.
#[derive(Clone, Copy)]
struct Sums<'a> {
    sums: &'a Span,
    weight_scales: &'a WeightScales,
    token_scales: &'a TokenScales,
    place: usize,
}

impl Sums<'_> {
    /// Adds some `lines` to their tokens' outputs, if `y` has such tokens.
    #[inline(always)]
    fn add_up<S: Simd>(self, simd: S, lines: Range<usize>, y: &mut [Block]) {
        for row in (0..ROWS).step_by(S::LANES) {
            let mut weight_scales = [simd.splat(0.0); SLOTS];
            for group in 0..SLOTS {
                weight_scales[group] = simd.load(&self.weight_scales[group][row..]);
            }
            for line in lines.clone() {
                let Some(y) = y.get_mut(line) else { break };
                let y = &mut y[self.place + row..];
                let mut total = simd.load(y);
                for group in 0..SLOTS {
                    // SAFETY: a vector from `row` stays inside the line.
                    let sum = unsafe { simd.load_int(self.sums[group].0[line][4 * row..].as_ptr()) };
                    let scale = simd.mul(weight_scales[group], simd.splat(self.token_scales[line][group]));
                    total = simd.mul_add(simd.to_float(sum), scale, total);
                }
                simd.store(y, total);
            }
        }
    }
}
