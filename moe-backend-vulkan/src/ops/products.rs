//! The ops that multiply by weights: which kernels each one gets.

use moe_core::{
    DType, Result, Tensor,
    op::{ExpertGlu, Linear, MatMul, Project, matrix_dims},
};

use super::few_tokens;
use crate::{
    pipeline::kernel,
    program::Program,
    weight::{Layout, Weight},
};

/// The layout that kernels get a weight in.
pub(super) fn layout(weight: &Tensor) -> Layout {
    weight.buffer::<Weight>().map_or(Layout::F32, |weight| weight.layout)
}

impl Program<'_> {
    /// A loaded weight as it is, or plain f32 repacked into scratch memory.
    pub(super) fn weight(&mut self, weight: &Tensor) -> Result<Weight> {
        if weight.dtype() != DType::F32 {
            return weight.buffer().cloned();
        }
        let [count, rows, cols] = matrix_dims(weight);
        let words = count * Layout::F32.matrix_bytes(rows, cols) / 4;
        let memory = self.scratch(words)?;
        self.for_each(kernel!("repack").rows_of([cols]), words / 4, &[weight, &memory, &(words / 4), &rows, &cols])?;
        Ok(Weight { memory, layout: Layout::F32, gain: 1.0 })
    }

    pub(super) fn matmul(&mut self, MatMul { x, weight, offsets, precision, out }: &MatMul) -> Result<()> {
        let map = Linear::from(weight.clone());
        match offsets {
            Some(offsets) => self.grouped_matmul(x, &map, offsets, *precision, out),
            None => self.project(&Project { x: x.clone(), parts: vec![(map, out.clone())], precision: *precision }),
        }
    }

    pub(super) fn project(&mut self, op: &Project) -> Result<()> {
        let Project { x, parts, precision } = op;
        let alike = parts.chunk_by(|a, b| layout(&a.0.weight) == layout(&b.0.weight));
        let is_loaded = parts.iter().all(|(map, _)| map.weight.dtype() != DType::F32);
        let mut was_few = false;
        for parts in alike.flat_map(|parts| parts.chunks(few_tokens::MAX_PARTS)) {
            let op = Project { x: x.clone(), parts: parts.to_vec(), precision: *precision };
            let is_few = few_tokens::suits_project(&op, self.limits());
            self.overlap_if(is_few && was_few && is_loaded);
            if is_few { self.project_few(None, &op, None) } else { self.project_many(&op) }?;
            was_few = is_few;
        }
        Ok(())
    }

    pub(super) fn expert_glu(&mut self, op: &ExpertGlu) -> Result<()> {
        if few_tokens::suits_experts(op) { self.experts_few(op) } else { self.experts_many(op) }
    }
}
