//! Finding each parameter among the tensors, whose names are the same in every architecture.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use memmap2::Mmap;
use moe_core::{Format, HostMatrix};

use super::{Gguf, Shared, header::Entry, names};
use crate::{
    Error, Extent, Located, ModelSpec, Param, Result, WeightSource,
    checkpoint::{Place, matrix, pick_rows},
    spec::{Delta, ParamId, Part, Term},
};

/// Divides each rotary frequency.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// A tensor in its mapped file.
pub struct Tensor {
    pub entry: Entry,
    pub map: Arc<Mmap>,
    pub file: Arc<Path>,
}

impl Tensor {
    /// Its values as `count` matrices, which it must have the shape of.
    pub fn matrices(&self, count: usize, shape: [usize; 2]) -> Result<Vec<HostMatrix>> {
        let (format, range, file) = (self.entry.format, self.entry.range.clone(), Shared(self.map.clone()));
        let len = range.len() / count;
        let mut bytes = match format {
            Format::Gguf(_) => Bytes::from_owner(Lent { file, range }),
            _ => Bytes::from_owner(file).slice(range),
        };
        (0..count).map(|_| Ok(HostMatrix::new(format, shape, bytes.split_to(len), Bytes::new())?)).collect()
    }
}

/// Bytes that leave the process's memory when they are dropped, since a backend may have repacked them.
struct Lent {
    file: Shared,
    range: Range<usize>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.file.0[self.range.clone()]
    }
}

#[cfg(unix)]
impl Drop for Lent {
    #[expect(unsafe_code, reason = "advice about a mapped file")]
    fn drop(&mut self) {
        let (advice, start) = (memmap2::UncheckedAdvice::DontNeed, self.range.start);
        // SAFETY: the map is read-only and backed by its file, so a later read finds the same bytes again.
        let _ = unsafe { self.file.0.unchecked_advise_range(advice, start, self.range.len()) };
    }
}

/// The tensors of one parameter: one, or one for each expert.
struct Found<'a> {
    tensors: Vec<(&'a str, &'a Tensor)>,
    cut: Cut,
}

/// How a parameter's matrices come from the stored ones.
#[derive(Clone)]
struct Cut {
    /// Of a stored matrix, with all that is fused into it. A vector that is fused is a column.
    stored: [usize; 2],
    /// The parameter's rows, if there are others.
    runs: Option<Vec<Range<usize>>>,
    shape: [usize; 2],
}

impl Cut {
    fn apply(&self, stored: HostMatrix) -> Result<HostMatrix> {
        let Some(runs) = &self.runs else { return Ok(stored) };
        matrix(stored.format(), self.shape, &[pick_rows(&stored, runs)?.codes().clone()])
    }
}

impl Gguf {
    /// The format of each parameter. Refuses missing, misshapen and surplus tensors.
    pub(crate) fn formats(&self, spec: &ModelSpec) -> Result<HashMap<ParamId, Format>> {
        let (mut formats, mut used) = (HashMap::new(), HashSet::from([ROPE_DIVISORS]));
        for param in spec.params() {
            let Found { tensors, .. } = self.find(spec, &param)?;
            formats.insert(param.id, tensors[0].1.entry.format);
            used.extend(tensors.iter().map(|(name, _)| name));
        }
        let architecture: String = self.key(|keys| keys.get("general.architecture"))?;
        let further = spec.layers.len()..self.key(|keys| keys.get(&format!("{architecture}.block_count")))?;
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let is_spare = |name: &str| used.contains(name) || layer(name).is_some_and(|layer| further.contains(&layer));
        match self.tensors.keys().find(|name| !is_spare(name)) {
            Some(name) => Err(Error::tensor(name, "is in the file, but not in the model that its metadata describes")),
            None => Ok(formats),
        }
    }

    fn find(&self, spec: &ModelSpec, param: &Param) -> Result<Found<'_>> {
        let places = names::places(param.id.part);
        let is_here = |stored: &_| self.tensors.contains_key(&names::full_name(param.id, stored).replace("{e}", "0"));
        let stored = places.iter().find(|stored| is_here(stored)).unwrap_or(&places[0]);
        let mut cut = Cut { stored: param.shape, runs: None, shape: param.shape };
        if let Some(layer) = param.id.layer.filter(|_| !stored.fused.is_empty()) {
            let Place { shape, runs, .. } = Place::new(spec, &spec.layer_params(layer), *param, stored);
            if shape.iter().product::<usize>() > param.shape.iter().product() {
                (cut.stored, cut.runs) = (shape, Some(runs));
            }
        }
        let (name, [rows, cols]) = (names::full_name(param.id, stored), cut.stored);
        let tensors = match name.contains("{e}") {
            true => (0..param.count).map(|e| self.get(&name.replace("{e}", &e.to_string()), [1, rows, cols])).collect(),
            false => self.get(&name, [param.count, rows, cols]).map(|tensor| vec![tensor]),
        };
        Ok(Found { tensors: tensors?, cut })
    }

    fn get(&self, name: &str, shape: [usize; 3]) -> Result<(&str, &Tensor)> {
        let found = self.tensors.get_key_value(name);
        let (name, tensor) = found.ok_or_else(|| Error::tensor(name, "is missing from the file"))?;
        let axes = |shape: &[usize]| shape.iter().copied().filter(|&axis| axis != 1).collect::<Vec<_>>();
        match [axes(&tensor.entry.shape), axes(&shape)] {
            [found, wanted] if found == wanted => Ok((name, tensor)),
            [found, wanted] => {
                Err(Error::tensor(name, format!("has shape {found:?}, but the metadata implies {wanted:?}")))
            }
        }
    }
}

/// The parameters of a GGUF file.
pub struct Weights(pub Arc<Gguf>, pub ModelSpec);

impl Weights {
    /// What undoes the arithmetic that the converter does on a vector, if it does any.
    fn restoration(&self, param: &Param) -> Option<Box<dyn Fn(f32) -> f32>> {
        let offset = self.1.norm.offset;
        match param.id.part {
            Part::Delta(Delta::LogRate) => Some(Box::new(|rate| (-rate).ln())),
            Part::FinalNorm | Part::AttentionNorm | Part::FeedForwardNorm | Part::QueryNorm | Part::KeyNorm
                if offset != 0.0 && param.id.term == Term::Weight =>
            {
                Some(Box::new(move |weight| weight - offset))
            }
            _ => None,
        }
    }
}

impl WeightSource for Weights {
    fn matrices(&self, param: &Param) -> Result<Vec<HostMatrix>> {
        let Found { tensors, cut } = self.0.find(&self.1, param)?;
        let stored = tensors.iter().map(|(_, tensor)| tensor.matrices(param.count / tensors.len(), cut.stored));
        let stored = stored.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        match self.restoration(param) {
            Some(undo) => stored.map(|vector| Ok(HostMatrix::from_f32(vector.decode().mapv(&undo).view())?)).collect(),
            None => stored.map(|matrix| cut.apply(matrix)).collect(),
        }
    }

    fn locate(&self, param: &Param) -> Result<Option<Vec<Located>>> {
        let Found { tensors, cut } = self.0.find(&self.1, param)?;
        let located = tensors.iter().flat_map(|(_, Tensor { entry, file, .. })| {
            let (extent, format, cut) = (Extent::new(file, entry.range.clone()), entry.format, cut.clone());
            let assemble = move |bytes: &[Bytes]| cut.apply(matrix(format, cut.stored, bytes)?);
            Located::stacked(&[extent], param.count / tensors.len(), assemble)
        });
        Ok(self.restoration(param).is_none().then(|| located.collect()))
    }
}
