//! The calibration pass: the model's own forward pass, on a backend that quantises each weight just before its use.
//!
//! All text is one batch, so each weight is used once, sees all its inputs, and is let go. Those inputs have come
//! through the quantised layers before it. Since only ops are watched, any family is served.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use moe_core::{
    Backend, Buffer, CacheType, CheckedOp, Cx, DType, Device, Error, HostMatrix, NONE, Op, PAGE_TOKENS, Result,
    Wrapper, op::Sequences,
};
use moe_models::{
    Checkpoint, Model, Param, Role, WeightSource,
    model::{Batch, KvCache, LogitRows, Traces},
    quantize::Output,
};

use crate::{
    Unreached,
    products::{Products, Stored},
};

/// Writes every weight of `source` that takes part in a product to `output`.
pub fn run(
    device: &Device,
    source: &Checkpoint,
    sequences: &[Vec<u32>],
    output: &Output,
) -> moe_models::Result<Vec<Unreached>> {
    let products = Products::new(device.clone(), output.clone());
    let watcher = Arc::new(Watcher { device: device.clone(), params: Mutex::default(), products });
    let cx = Cx::new(watcher.clone());
    let model = Model::load(&cx, &source.spec, &Labelled { source: &*source.weights, watcher: &watcher })?;
    let (batch, pages) = batch(&cx, sequences)?;
    let cache = KvCache::for_one_pass(&cx, &source.spec, CacheType::F16, pages, sequences.len())?;
    // The logits of so many rows would be gigabytes, and nothing needs them.
    let (features, _) = model.features(&cx, &batch, &cache, Traces::Off)?;
    for (param, x) in source.spec.outer_params().into_iter().filter(|param| param.role == Role::Head).zip(features) {
        watcher.products.head(&x, &Stored { param, matrices: source.weights.matrices(&param)? })?;
    }
    Ok(watcher.products.unreached())
}

/// All sequences as one batch, and the pages of cache that it fills.
fn batch(cx: &Cx, sequences: &[Vec<u32>]) -> Result<(Batch, usize)> {
    let table_width = sequences.iter().map(|tokens| tokens.len().div_ceil(PAGE_TOKENS)).max().unwrap_or(1);
    let (mut starts, mut positions, mut slots, mut table, mut pages) = (vec![0], vec![], vec![], vec![], 0);
    for tokens in sequences {
        let own_pages = tokens.len().div_ceil(PAGE_TOKENS);
        positions.extend(0..tokens.len() as u32);
        slots.extend((0..tokens.len()).map(|position| (pages * PAGE_TOKENS + position) as u32));
        table.extend((0..table_width).map(|page| if page < own_pages { (pages + page) as u32 } else { NONE }));
        starts.push(positions.len() as u32);
        pages += own_pages;
    }
    let list = |values: &[u32]| cx.tensor(&[values.len()], values);
    let table = cx.tensor(&[sequences.len(), table_width], &table)?;
    let states = Some(list(&(0..sequences.len() as u32).collect::<Vec<_>>())?);
    let layout = Sequences { starts: list(&starts)?, positions: list(&positions)?, pages: table };
    Ok((
        Batch {
            ids: list(&sequences.concat())?,
            sequences: layout,
            slots: list(&slots)?,
            windows: None,
            states,
            sources: None,
            logits: LogitRows::All,
        },
        pages,
    ))
}

/// A backend that holds weights back from `device` until an op needs them.
struct Watcher {
    device: Device,
    /// The parameter that each weight is, by [`address`].
    params: Mutex<HashMap<usize, Param>>,
    products: Products,
}

/// A source that tells a watcher what it hands out, since a backend is given only bytes.
struct Labelled<'a> {
    source: &'a dyn WeightSource,
    watcher: &'a Watcher,
}

fn address(matrices: &[HostMatrix]) -> usize {
    matrices.first().map_or(0, |matrix| matrix.codes().as_ptr() as usize)
}

impl WeightSource for Labelled<'_> {
    fn matrices(&self, param: &Param) -> moe_models::Result<Vec<HostMatrix>> {
        let matrices = self.source.matrices(param)?;
        self.watcher.params.lock().unwrap_or_else(PoisonError::into_inner).insert(address(&matrices), *param);
        Ok(matrices)
    }
}

impl Wrapper for Watcher {
    fn inner(&self) -> &dyn Backend {
        &*self.device
    }

    fn supports(&self, _: &Op) -> bool {
        true
    }

    fn holds_int4(&self) -> bool {
        true
    }

    fn load(&self, matrices: &[HostMatrix]) -> Result<Buffer> {
        let param = self.params.lock().unwrap_or_else(PoisonError::into_inner).remove(&address(matrices));
        let param = param.ok_or_else(|| Error::operands("quantize", "a weight is no parameter of the model"))?;
        Ok(Arc::new(Stored { param, matrices: matrices.into() }))
    }

    fn run(&self, op: &CheckedOp) -> Result<()> {
        let (cx, mut op) = (Cx::new(self.device.clone()), op.clone().into_inner());
        match &mut op {
            Op::Project(op) => self.products.project(op)?,
            Op::ExpertGlu(op) => self.products.expert_glu(op)?,
            _ => {}
        }
        for (tensor, _) in op.operands_mut() {
            if let (DType::Weight(_), Ok(stored)) = (tensor.dtype(), tensor.buffer::<Stored>()) {
                *tensor = cx.load(&stored.matrices)?;
            }
        }
        cx.issue(op)
    }
}
