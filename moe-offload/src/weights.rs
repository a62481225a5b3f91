//! The weights of single experts in host memory, and banks of them.

use std::sync::Arc;

use moe_core::{Bank, Cx, Error, HostMatrix, Result};
use moe_models::{Param, WeightSource, model::RoutedExperts};

/// One expert's matrix of each of its layer's parameters.
pub type Weights = Arc<[HostMatrix]>;

/// Some experts of one layer, each with its id. Ids ascend.
pub type Wave = [(usize, Weights)];

/// A bank whose slots hold the experts of `wave`. On the CPU it copies nothing.
pub fn bank(cx: &Cx, layer: &RoutedExperts, wave: &Wave) -> Result<Bank> {
    layer.bank_from(cx, &Source { layer, wave }, wave.len()).map_err(|error| match error {
        moe_models::Error::Core(error) => error,
        other => Error::Device(other.to_string()),
    })
}

struct Source<'a> {
    layer: &'a RoutedExperts,
    wave: &'a Wave,
}

impl WeightSource for Source<'_> {
    fn matrices(&self, param: &Param) -> moe_models::Result<Vec<HostMatrix>> {
        let index = self.layer.params.iter().position(|own| own.id == param.id).expect("a bank asks for its own");
        Ok(self.wave.iter().map(|(_, weights)| weights[index].clone()).collect())
    }
}
