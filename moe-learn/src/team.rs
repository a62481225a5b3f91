//! Learning together with other processes.

use moe_core::{Cx, Result, Tensor};

use crate::Parameter;

/// The ranks that each take some rows of every step. All call these methods in the same order.
pub trait Team: Send {
    /// This process's number, which makes its noise its own.
    fn rank(&self) -> usize;

    /// Replaces each value by its sum over all ranks.
    fn sum(&self, values: &mut [f64]) -> Result<()>;

    /// Whether each rank holds other values of `parameter`, rather than a copy.
    fn is_sharded(&self, parameter: &Parameter) -> bool;

    /// Replaces each gradient by its sum over all ranks. They are those of the parameters that are not sharded.
    fn sum_gradients(&self, cx: &Cx, gradients: &[&Tensor]) -> Result<()>;
}

/// A team of one.
pub(crate) struct Alone;

impl Team for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn sum(&self, _: &mut [f64]) -> Result<()> {
        Ok(())
    }

    fn is_sharded(&self, _: &Parameter) -> bool {
        false
    }

    fn sum_gradients(&self, _: &Cx, _: &[&Tensor]) -> Result<()> {
        Ok(())
    }
}
