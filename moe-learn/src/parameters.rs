//! The tensors that learn, and how they get into a model.

use std::sync::{Mutex, PoisonError};

use moe_core::{Cx, HostMatrix, Tensor};
use moe_models::{Param, Result, Role, WeightSource};

use crate::{Settings, settings::is_inner_matrix};

/// How the optimiser treats a parameter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Of attention or of a feed-forward network. Only these get Muon.
    Matrix,
    /// An embedding, a head or an adapter.
    Table,
    /// A gate. It moves at the router's rate.
    Router,
    /// A norm's weight or a bias. It does not decay.
    Vector,
}

impl Kind {
    fn of(param: &Param) -> Self {
        match param.role {
            Role::Vector => Self::Vector,
            Role::Router => Self::Router,
            _ if is_inner_matrix(param) => Self::Matrix,
            _ => Self::Table,
        }
    }
}

/// Values that the optimiser moves.
#[derive(Debug, Clone)]
pub struct Parameter {
    /// Unique in its model. For the model's own, it is the [`ParamId`](moe_models::spec::ParamId).
    pub name: String,
    /// How it is treated.
    pub kind: Kind,
    /// f32, and `[matrices, outputs, inputs]` unless it is a vector.
    pub values: Tensor,
}

impl Parameter {
    pub(crate) fn of(param: &Param, values: Tensor) -> Self {
        Self { name: param.id.to_string(), kind: Kind::of(param), values }
    }
}

/// Gives a model plain f32 tensors for what is trained, and remembers every tensor that it gave.
pub(crate) struct Masters<'a> {
    pub source: &'a dyn WeightSource,
    pub settings: &'a Settings,
    pub given: Mutex<Vec<(Param, Tensor)>>,
}

impl WeightSource for Masters<'_> {
    fn matrices(&self, param: &Param) -> Result<Vec<HostMatrix>> {
        self.source.matrices(param)
    }

    fn tensor(&self, cx: &Cx, param: &Param) -> Result<Tensor> {
        let tensor = if self.settings.trains(param) && param.role != Role::Vector {
            let values = self.source.tensor(cx, &Param { role: Role::Vector, ..*param })?;
            values.reshape(&[param.count, param.shape[0], param.shape[1]])?
        } else {
            self.source.tensor(cx, param)?
        };
        self.given.lock().unwrap_or_else(PoisonError::into_inner).push((*param, tensor.clone()));
        Ok(tensor)
    }
}

/// Today's values of whatever a model holds as f32, and `base` for the rest.
pub(crate) struct Current<'a> {
    pub cx: &'a Cx,
    pub held: &'a [(Param, Tensor)],
    pub base: &'a dyn WeightSource,
}

impl WeightSource for Current<'_> {
    fn matrices(&self, param: &Param) -> Result<Vec<HostMatrix>> {
        let is_plain =
            |(held, tensor): &&(Param, Tensor)| held.id == param.id && tensor.dtype() == moe_core::DType::F32;
        let Some((_, tensor)) = self.held.iter().find(is_plain) else { return self.base.matrices(param) };
        let values = self.cx.read_array::<f32>(tensor)?;
        let matrices = values.axis_chunks_iter(ndarray::Axis(0), param.shape[0]).map(HostMatrix::from_f32);
        Ok(matrices.collect::<moe_core::Result<_>>()?)
    }
}
