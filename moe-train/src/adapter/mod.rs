//! Low-rank adapters in PEFT's format: reading, writing, and adding them to a model's weights.

mod layout;
mod peft;

use std::{collections::HashMap, sync::Arc};

use half::{bf16, f16, slice::HalfFloatSliceExt};
pub(crate) use layout::check_target;
use moe_core::{Format, HostMatrix};
use moe_models::{Checkpoint, Located, Param, Storage, WeightSource, checkpoint, spec::ParamId};
use ndarray::{Array2, linalg::general_mat_mul};
use rayon::prelude::*;

/// Changes to some of a model's matrices.
#[derive(Debug, Clone, Default)]
pub struct Adapter {
    /// By parameter, and by the place of the matrix among that parameter's.
    pub factors: HashMap<(ParamId, usize), Factors>,
}

/// The change `scale * b a` to one matrix.
#[derive(Debug, Clone)]
pub struct Factors {
    /// `[rank, inputs]`.
    pub a: Array2<f32>,
    /// `[outputs, rank]`.
    pub b: Array2<f32>,
    /// Usually alpha over the rank.
    pub scale: f32,
}

impl Factors {
    fn transposed(self) -> Self {
        Self { a: self.b.reversed_axes(), b: self.a.reversed_axes(), ..self }
    }
}

impl Adapter {
    /// Makes `checkpoint` add the products to its matrices when they are loaded.
    ///
    /// Those matrices get the type `float`, or else the checkpoint's float type, even if they were quantised: rounding
    /// them to a few bits again would lose the change.
    pub fn apply(self, mut checkpoint: Checkpoint, float: Option<Format>) -> Checkpoint {
        if self.factors.is_empty() {
            return checkpoint;
        }
        let (storage, float) = (&checkpoint.storage, float.unwrap_or(checkpoint.storage.float));
        let format = |param: Param| (param.id, if self.touches(&param) { float } else { storage.format(&param) });
        checkpoint.storage = Storage {
            float: storage.float,
            recipe: None,
            listed: Arc::new(checkpoint.spec.params().map(format).collect()),
        };
        checkpoint.weights = Box::new(Adapted {
            base: checkpoint.weights,
            adapter: Arc::new(self),
            storage: checkpoint.storage.clone(),
        });
        checkpoint
    }

    /// Matrix `index` of `param` with its change, in the float type `format`.
    fn add_to(
        &self,
        matrix: &HostMatrix,
        param: &Param,
        index: usize,
        format: Format,
    ) -> moe_models::Result<HostMatrix> {
        let mut values = matrix.decode();
        if let Some(Factors { a, b, scale }) = self.factors.get(&(param.id, index)) {
            general_mat_mul(*scale, b, a, 1.0, &mut values);
        }
        let values = values.as_slice().expect("a decoded matrix is row-major");
        let codes = match format {
            Format::Bf16 => rounded::<bf16>(values),
            Format::F16 => rounded::<f16>(values),
            _ => bytemuck::cast_slice(values).to_vec(),
        };
        // This only checks that every value fits.
        checkpoint::as_floats(param, &HostMatrix::new(format, param.shape, codes.into(), <_>::default())?, format)
    }

    fn touches(&self, param: &Param) -> bool {
        (0..param.count).any(|index| self.factors.contains_key(&(param.id, index)))
    }
}

/// The bytes of `values` in a 16-bit type, converted many at a time.
fn rounded<T: bytemuck::Pod>(values: &[f32]) -> Vec<u8>
where
    [T]: HalfFloatSliceExt,
{
    let mut halves = vec![T::zeroed(); values.len()];
    halves.convert_from_f32_slice(values);
    bytemuck::cast_slice(&halves).to_vec()
}

struct Adapted {
    base: Box<dyn WeightSource>,
    adapter: Arc<Adapter>,
    storage: Storage,
}

impl WeightSource for Adapted {
    fn matrices(&self, param: &Param) -> moe_models::Result<Vec<HostMatrix>> {
        let matrices = self.base.checked(param)?;
        if !self.adapter.touches(param) {
            return Ok(matrices);
        }
        let format = self.storage.format(param);
        let adapt = |(index, matrix)| self.adapter.add_to(&matrix, param, index, format);
        matrices.into_par_iter().enumerate().map(adapt).collect()
    }

    fn locate(&self, param: &Param) -> moe_models::Result<Option<Vec<Located>>> {
        let located = self.base.locate(param)?;
        if !self.adapter.touches(param) {
            return Ok(located);
        }
        let adapt = |(index, located): (usize, Located)| {
            let (adapter, param, format) = (self.adapter.clone(), *param, self.storage.format(param));
            located.map(move |matrix| adapter.add_to(&matrix, &param, index, format))
        };
        Ok(located.map(|all| all.into_iter().enumerate().map(adapt).collect()))
    }

    fn storage(&self) -> Option<&Storage> {
        Some(&self.storage)
    }
}
