//! Vector kernels, behind safe functions that check lengths.
//!
//! Every output is summed in an order that depends only on the instruction set and on the operands' widths: never on
//! how many tokens share a tile, nor on the thread. That is what makes results independent of batching.
#![allow(unsafe_code)]

pub mod ahead;
#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
pub mod amx;
pub mod attention;
pub mod banded;
pub mod cache;
mod codes;
mod expanded;
mod float;
pub mod gemm;
pub mod gradients;
pub mod indexer;
pub mod inputs;
mod latent;
mod layouts;
pub mod low_rank;
pub mod picked;
pub mod product;
pub mod recurrent;
pub mod rows;
mod tiled;
mod trellis;
pub mod words;

/// Values that are encoded, or produced, together. It is the group of the tiled formats, so that one product's
/// outputs can be encoded for the next as soon as they exist.
pub const BLOCK: usize = moe_core::format::tiled::GROUP;

pub type Block = [f32; BLOCK];
