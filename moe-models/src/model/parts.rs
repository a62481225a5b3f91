//! Parameters on a backend, from which blocks take what they need.

use std::collections::HashMap;

use moe_core::{
    Cx, Tensor,
    op::{Linear, NormKind, Normalizer, UnaryFn},
};

use crate::{
    ModelSpec, Param, Result, WeightSource,
    spec::{NormSpec, Part, Term},
};

/// The loaded parameters of one layer, or those outside the layers.
pub struct Parts<'a> {
    pub cx: &'a Cx,
    pub spec: &'a ModelSpec,
    tensors: HashMap<(Part, Term), Tensor>,
}

impl<'a> Parts<'a> {
    pub fn load(cx: &'a Cx, spec: &'a ModelSpec, source: &dyn WeightSource, params: &[Param]) -> Result<Self> {
        let load = |param: &Param| Ok(((param.id.part, param.id.term), source.tensor(cx, param)?));
        Ok(Self { cx, spec, tensors: params.iter().map(load).collect::<Result<_>>()? })
    }

    /// A part that only some specs have.
    pub fn optional(&self, part: Part) -> Option<Linear> {
        let weight = self.tensors.get(&(part, Term::Weight))?.clone();
        Some(Linear { weight, bias: self.tensors.get(&(part, Term::Bias)).cloned() })
    }

    pub fn linear(&self, part: Part) -> Linear {
        self.optional(part).expect("a spec lists the parameters of all its parts")
    }

    pub fn tensor(&self, part: Part) -> Tensor {
        self.linear(part).weight
    }

    /// A norm of the model's own kind.
    pub fn norm(&self, part: Part) -> moe_core::Result<Normalizer> {
        self.norm_as(self.spec.norm, part)
    }

    pub fn norm_as(&self, NormSpec { kind, eps, offset, .. }: NormSpec, part: Part) -> moe_core::Result<Normalizer> {
        let Linear { mut weight, bias } = self.linear(part);
        if offset != 0.0 {
            weight = self.cx.unary(UnaryFn::Affine { scale: 1.0, offset }, &weight)?;
        }
        Ok(Normalizer { kind, eps, weight, bias })
    }

    /// An RMS norm without parameters, whose result is multiplied by `gain`.
    pub fn fixed_norm(&self, width: usize, eps: f32, gain: f32) -> moe_core::Result<Normalizer> {
        Ok(Normalizer { kind: NormKind::Rms, eps, weight: self.cx.filled(&[width], gain)?, bias: None })
    }
}
