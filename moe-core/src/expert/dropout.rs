//! Expert dropout.

use super::{Bank, Expert, ParamSpec, TwoLayer, sort_and_combine};
use crate::{Cx, Result, Routing, Seed, Tensor, op::Groups, setting};

/// In training, zeroes each hidden unit with probability `rate` and scales the others to keep the mean.
///
/// At inference it is `expert` itself, fused ops included.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dropout<E> {
    /// The network.
    pub expert: E,
    /// At least 0 and below 1.
    pub rate: f32,
}

impl<E> Dropout<E> {
    fn seed<'a>(&self, training: Option<Seed<'a>>) -> Option<Seed<'a>> {
        training.filter(|_| self.rate != 0.0).map(|seed| seed.fork("dropout"))
    }
}

impl<E: TwoLayer> Expert for Dropout<E> {
    fn params(&self, width: usize) -> Vec<ParamSpec> {
        self.expert.params(width)
    }

    fn forward(&self, cx: &Cx, bank: &Bank, rows: &Tensor, groups: &Groups, training: Option<Seed>) -> Result<Tensor> {
        let Some(seed) = self.seed(training) else { return self.expert.forward(cx, bank, rows, groups, training) };
        let hidden = seed.drop_out(cx, &self.expert.hidden(cx, bank, rows, groups)?, self.rate)?;
        cx.grouped_linear(&hidden, bank.get("down")?, groups)
    }

    fn mix(&self, cx: &Cx, bank: &Bank, x: &Tensor, routing: &Routing, training: Option<Seed>) -> Result<Tensor> {
        match self.seed(training) {
            Some(_) => sort_and_combine(self, cx, bank, x, routing, training),
            None => self.expert.mix(cx, bank, x, routing, training),
        }
    }

    fn check(&self) -> Result<()> {
        setting::below_one("dropout", self.rate)?;
        self.expert.check()
    }
}
