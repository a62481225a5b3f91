//! Has earlier matvecs ask L2 for the weights of later ones, so that memory works while launches change over.
//!
//! No result depends on any of it.

use super::{Builder, GUESSES_AT};
use crate::{kernel::Module, params::*};

/// What each warp asks for when it has fetched its last tile: for the experts' down product, and for a projection.
const DOWN_SHARE_BYTES: u32 = 4096;
const PROJECTION_SHARE_BYTES: u32 = 4096;
/// What each warp asks for of the guessed experts. All together should arrive by the time that routing is done.
const GUESS_SHARE_BYTES: u32 = 8192;
/// A guessing block keeps a row in shared memory.
const MOST_GUESS_DEPTH: u32 = 128;

impl Ahead {
    fn new(tiles: [u64; 2], matrix_bytes: usize, share_bytes: u32) -> Self {
        match u32::try_from(matrix_bytes.div_ceil(share_bytes.max(1) as usize)) {
            Ok(shares @ 1..) => {
                Self { tiles, matrix_bytes: matrix_bytes as u64, shares: Divisor::new(shares), share_bytes }
            }
            _ => Self::default(),
        }
    }

    pub fn of_down(tiles: u64, matrix_bytes: usize) -> Self {
        Self::new([tiles, 0], matrix_bytes, DOWN_SHARE_BYTES)
    }
}

impl Builder {
    /// Has the last launch fetch the start of this projection's weights, if that is a matvec.
    pub(super) fn prefetch_earlier(&mut self, layout: Layout, projection: &MatvecParams) {
        let Part { tiles, rows, .. } = projection.parts[0];
        let bytes = layout.matrix_bytes([rows, projection.input.width].map(|n| n as usize));
        if let Some(earlier) = self.launches.last_mut().and_then(|launch| launch.params_mut::<MatvecParams>()) {
            earlier.next = Ahead::new([tiles, 0], bytes, PROJECTION_SHARE_BYTES);
        }
    }

    /// Sets up `kernels/guess.cuh`, if one token has just passed attention and then a bfloat16 gate.
    pub(super) fn guess_experts(&mut self, route: &RouteParams, gate_up: &[Part], matrix_bytes: usize) -> Option<()> {
        let (gate_launch, earlier) = self.launches.split_last_mut()?;
        let is_bf16 = gate_launch.kernel.0 == Module::Weights(Layout::Bf16);
        let gate = *gate_launch.params_mut::<MatvecParams>()?;
        let (after_launch, earlier) = earlier.split_last_mut()?;
        let after = after_launch.params_mut::<MatvecParams>()?;
        let is_gate = gate.parts[0].out == route.logits && gate.parts[0].rows == route.expert_count;
        let follows_attention = gate.add_norm.branch == after.parts[0].out && gate.input.rows == 1;
        if !(is_bf16 && is_gate && follows_attention && gate.input.depth.value <= MOST_GUESS_DEPTH) {
            return None;
        }
        let (launch, norm) = earlier.iter_mut().rev().find_map(|launch| {
            let norm = launch.params_mut::<MatvecParams>()?.add_norm;
            (norm.sum != 0).then_some((launch, norm))
        })?;
        // The guessing blocks must not wait for a multiprocessor, nor outlast the others.
        let (strips, idle) = (gate.strips.value, self.limits.multiprocessors.saturating_sub(launch.grid.blocks[0]));
        if (norm.sum, norm.width) != (gate.add_norm.x, gate.add_norm.width) || strips > 2 * idle {
            return None;
        }
        let guess = GuessParams { guesses: self.scratch + GUESSES_AT, count: route.k, ..Default::default() };
        launch.grid.blocks[0] += strips.min(idle);
        launch.params_mut::<MatvecParams>()?.guess =
            GuessParams { gate: gate.parts[0], norm_weight: gate.add_norm.norm.weight, ..guess };
        let ahead = Ahead::new([gate_up[0].tiles, gate_up[1].tiles], matrix_bytes, GUESS_SHARE_BYTES);
        after.guess = GuessParams { ahead, ..guess };
        Some(())
    }
}
