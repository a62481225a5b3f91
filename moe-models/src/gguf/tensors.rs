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

use super::{
    Gguf, Shared,
    header::{Entry, without_leading_ones},
};
use crate::{
    Error, Extent, Located, ModelSpec, Param, Result, Role, WeightSource,
    checkpoint::matrix,
    spec::{ParamId, Part},
};

/// Divides each rotary frequency.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The name of a parameter, or of one expert's matrix in the files that keep those apart.
pub fn name(id: ParamId, expert: Option<usize>) -> String {
    let part = match id.part {
        Part::Embedding => "token_embd",
        Part::FinalNorm => "output_norm",
        Part::Head => "output",
        Part::AttentionNorm => "attn_norm",
        Part::Query => "attn_q",
        Part::Key => "attn_k",
        Part::Value => "attn_v",
        Part::Output => "attn_output",
        Part::QueryNorm => "attn_q_norm",
        Part::KeyNorm => "attn_k_norm",
        Part::FeedForwardNorm => "ffn_norm",
        Part::Router => "ffn_gate_inp",
        Part::Experts(projection) => &match expert {
            Some(expert) => format!("ffn_{}.{expert}", projection.name()),
            None => format!("ffn_{}_exps", projection.name()),
        },
        Part::Shared(projection) => &format!("ffn_{}_shexp", projection.name()),
        Part::Dense(projection) => &format!("ffn_{}", projection.name()),
        // No architecture that is read from GGUF has the others, so a file would lack this name.
        _ => return id.to_string(),
    };
    format!("{}{part}.{}", id.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default(), id.term)
}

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

impl Gguf {
    /// The format of each parameter. Refuses missing, misshapen and surplus tensors.
    pub(crate) fn formats(&self, spec: &ModelSpec) -> Result<HashMap<ParamId, Format>> {
        let (mut formats, mut used) = (HashMap::new(), HashSet::from([ROPE_DIVISORS]));
        for param in spec.params() {
            let tensors = self.find(&param)?;
            formats.insert(param.id, tensors[0].1.entry.format);
            used.extend(tensors.iter().map(|(name, _)| name));
        }
        match self.tensors.keys().find(|name| !used.contains(name.as_str())) {
            Some(name) => Err(Error::tensor(name, "is in the file, but not in the model that its metadata describes")),
            None => Ok(formats),
        }
    }

    /// The one tensor that holds `param`, or one for each expert.
    fn find(&self, param: &Param) -> Result<Vec<(&str, &Tensor)>> {
        let [rows, cols] = param.shape;
        if param.role == Role::Expert && self.tensors.contains_key(&name(param.id, Some(0))) {
            return (0..param.count).map(|expert| self.get(&name(param.id, Some(expert)), &param.shape)).collect();
        }
        Ok(vec![self.get(&name(param.id, None), &[param.count, rows, cols])?])
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<(&str, &Tensor)> {
        let found = self.tensors.get_key_value(name);
        let (name, tensor) = found.ok_or_else(|| Error::tensor(name, "is missing from the file"))?;
        match (&tensor.entry.shape, without_leading_ones(shape)) {
            (found, wanted) if found == wanted => Ok((name, tensor)),
            (found, wanted) => {
                Err(Error::tensor(name, format!("has shape {found:?}, but the metadata implies {wanted:?}")))
            }
        }
    }
}

/// The parameters of a GGUF file.
pub struct Weights(pub Arc<Gguf>);

impl WeightSource for Weights {
    fn matrices(&self, param: &Param) -> Result<Vec<HostMatrix>> {
        let tensors = self.0.find(param)?;
        let matrices = tensors.iter().map(|(_, tensor)| tensor.matrices(param.count / tensors.len(), param.shape));
        Ok(matrices.collect::<Result<Vec<_>>>()?.concat())
    }

    fn locate(&self, param: &Param) -> Result<Option<Vec<Located>>> {
        let (tensors, shape) = (self.0.find(param)?, param.shape);
        let located = tensors.iter().flat_map(|(_, Tensor { entry, file, .. })| {
            let (extent, format) = (Extent::new(file, entry.range.clone()), entry.format);
            Located::stacked(&[extent], param.count / tensors.len(), move |bytes| matrix(format, shape, bytes))
        });
        Ok(Some(located.collect()))
    }
}
