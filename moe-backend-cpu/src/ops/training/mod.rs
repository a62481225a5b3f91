//! The ops of training.
#![allow(unsafe_code)]

mod attention;
mod products;
mod rows;
mod update;

use moe_core::{Result, op::Training};

use super::{Executor, RUN};

pub fn supports(op: &Training) -> bool {
    match op {
        Training::RowAttention(op) => attention::own_starts(op).is_some(),
        Training::RowAttentionGrad(op) => attention::own_starts(&op.attention).is_some(),
        _ => true,
    }
}

impl Executor {
    pub(super) fn train(&mut self, op: &Training) -> Result<()> {
        match op {
            Training::Product(op) => self.product(op),
            Training::OuterProduct(op) => self.outer_product(op),
            Training::Scatter(op) => self.scatter(op),
            Training::RowDots(op) => self.row_dots(op),
            Training::Gate(op) => self.gate(op),
            Training::GateGrad(op) => self.gate_grad(op),
            Training::NormGrad(op) => self.norm_grad(op),
            Training::RowAttention(op) => self.row_attention(op),
            Training::RowAttentionGrad(op) => self.row_attention_grad(op),
            Training::CrossEntropy(op) => self.cross_entropy(op),
            Training::SumSquares(op) => self.sum_squares(op),
            Training::Blend(op) => self.blend(op),
            Training::AdamStep(op) => self.adam_step(op),
        }
    }
}
