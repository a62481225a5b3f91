//! Products with weights in [bands](moe_core::format::bands).

pub mod codebook;
mod inputs;
mod tile;

pub use inputs::{Grouping, encode};
pub use moe_core::format::bands::Band;
use moe_core::format::{
    bands::{Factors, RUN},
    gguf::Layout,
};
pub(super) use tile::GroupTile;

use crate::simd::{ByteDot, Simd};

/// Whether weights are multiplied as signed bytes, because their levels may be too large for [`Simd::dot`].
#[inline(always)]
fn is_signed<S: Simd>(bits: usize, has_levels: bool) -> bool {
    S::BYTE_DOT != ByteDot::Unsigned && (bits == 8 || has_levels)
}

/// The level of each code, less that of zero if weights are multiplied as signed bytes.
#[inline(always)]
fn level_table<S: Simd>(simd: S, layout: &Layout, is_signed: bool) -> S::I {
    let zero = if is_signed { layout.zero } else { 0 };
    simd.table(&layout.levels.unwrap_or(&[0; 16]).map(|level| level.wrapping_sub(zero)))
}
