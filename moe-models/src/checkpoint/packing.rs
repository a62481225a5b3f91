//! The quantisations that models are published in.

use bytes::Bytes;
use moe_core::{
    Format, HostMatrix,
    format::{e8m0_to_f32, int4_to_e4m3},
};
use safetensors::Dtype;

use super::files::RawTensor;
use crate::{Config, Error, Param, Result, Role, quantize::layout};

const MAX_BLOCK: usize = 1 << 17;

/// What a config says of the quantisation that its makers applied. Each tensor's own type has the last word.
#[derive(Debug, Clone, Copy, Default)]
pub struct Packing {
    /// Of routed experts.
    experts: Option<Format>,
    /// Of the other matrices in layers.
    others: Option<Format>,
}

impl Packing {
    /// `None` for a checkpoint that is not quantised, or is in a way that is not one of these.
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let Some(keys) = config.optional::<Config>("quantization_config")? else { return Ok(None) };
        Ok(Some(match keys.get::<String>("quant_method")?.as_str() {
            "fp8" => {
                let [block_rows, block_cols] = keys.get("weight_block_size")?;
                if ![block_rows, block_cols].iter().all(|side| (1..=MAX_BLOCK).contains(side)) {
                    return Err(Error::config("weight_block_size", format!("must be between 1 and {MAX_BLOCK}")));
                }
                let fp8 = Some(Format::Fp8 { block_rows, block_cols });
                let has_fp4 = config.optional::<String>("expert_dtype")?.is_some_and(|name| name == "fp4");
                Self { experts: if has_fp4 { Some(Format::Mxfp4) } else { fp8 }, others: fp8 }
            }
            "mxfp4" => Self { experts: Some(Format::Mxfp4), others: None },
            "compressed-tensors" => Self { experts: Some(int4(&keys)?), others: None },
            _ => return Ok(None),
        }))
    }

    /// The format that a parameter is expected to have in memory, unless that is the checkpoint's float.
    pub fn format(&self, param: &Param) -> Option<Format> {
        let format = match param.role {
            Role::Expert => self.experts,
            Role::Attention | Role::Dense => self.others,
            _ => None,
        };
        format.filter(|format| format.byte_lens(param.shape[0], param.shape[1]).is_some())
    }

    /// The rows and columns that share a scale, in block FP8 or in INT4.
    pub(super) fn block(&self) -> Option<[usize; 2]> {
        match self.others.or(self.experts)? {
            Format::Fp8 { block_rows, block_cols } => Some([block_rows, block_cols]),
            Format::Int4 { group } => Some([1, group]),
            _ => None,
        }
    }
}

/// The format that holds the weights of a `compressed-tensors` config exactly.
fn int4(keys: &Config) -> Result<Format> {
    keys.only("format", "pack-quantized".to_owned())?;
    let groups: Vec<Config> =
        keys.get::<std::collections::BTreeMap<String, Config>>("config_groups")?.into_values().collect();
    let [group] = &groups[..] else { return Err(Error::config("config_groups", "must have exactly one group")) };
    let weights: Config = group.get("weights")?;
    weights.only("type", "int".to_owned())?;
    weights.only("num_bits", 4)?;
    weights.only("symmetric", true)?;
    weights.only("strategy", "group".to_owned())?;
    Ok(Format::Int4 { group: weights.size(&["group_size"], MAX_BLOCK)? })
}

/// The tensors of one stored matrix, checked but not read.
#[derive(Clone, Copy)]
pub enum Packed<T> {
    Float(Format, T),
    Fp8 {
        format: Format,
        codes: T,
        scales: T,
    },
    Mxfp4 {
        codes: T,
        scales: T,
    },
    /// Nibbles, low one first, with 8 for zero. `format` is the FP8 that holds them where [`Format::Int4`] cannot.
    Int4 {
        format: Format,
        codes: T,
        scales: T,
    },
    /// 64-bit integers below a bound.
    Indices(T, usize),
}

impl<T> Packed<T> {
    /// The same packing of other tensors. Codes are mapped before scales.
    pub fn map<'a, U>(&'a self, mut other: impl FnMut(&'a T) -> U) -> Packed<U> {
        match *self {
            Self::Float(format, ref tensor) => Packed::Float(format, other(tensor)),
            Self::Fp8 { format, ref codes, ref scales } => {
                Packed::Fp8 { format, codes: other(codes), scales: other(scales) }
            }
            Self::Mxfp4 { ref codes, ref scales } => Packed::Mxfp4 { codes: other(codes), scales: other(scales) },
            Self::Int4 { format, ref codes, ref scales } => {
                Packed::Int4 { format, codes: other(codes), scales: other(scales) }
            }
            Self::Indices(ref tensor, bound) => Packed::Indices(other(tensor), bound),
        }
    }

    /// The rows that share their scales.
    pub fn block_rows(&self) -> usize {
        match *self {
            Self::Fp8 { format: Format::Fp8 { block_rows, .. }, .. }
            | Self::Int4 { format: Format::Fp8 { block_rows, .. }, .. } => block_rows,
            _ => 1,
        }
    }
}

impl Packed<&RawTensor> {
    /// The matrix. Only indices, and what has scales of an unusual type, are copied.
    pub fn read(&self, name: &str, shape: [usize; 2]) -> Result<HostMatrix> {
        let (format, codes, scales) = match *self {
            Self::Float(format, tensor) => (format, tensor.bytes.clone(), Bytes::new()),
            Self::Fp8 { format, codes, scales } => (format, codes.bytes.clone(), as_f32(name, scales)?),
            Self::Mxfp4 { codes, scales } => (Format::Mxfp4, codes.bytes.clone(), scales.bytes.clone()),
            Self::Int4 { format: Format::Fp8 { block_cols: group, .. }, codes, scales }
                if scales.dtype == Dtype::BF16 && (Format::Int4 { group }).byte_lens(shape[0], shape[1]).is_some() =>
            {
                (Format::Int4 { group }, codes.bytes.clone(), scales.bytes.clone())
            }
            Self::Int4 { format, codes, scales } => (format, int4_to_e4m3(&codes.bytes), as_f32(name, scales)?),
            Self::Indices(tensor, bound) => {
                let indices = tensor.bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
                (Format::F32, expert_table(name, indices, bound)?, Bytes::new())
            }
        };
        HostMatrix::new(format, shape, codes, scales)
            .map_err(|error| Error::tensor(name, format!("is damaged: {error}")))
    }
}

/// The codes, in [`Format::F32`], of a table that names some of `bound` experts.
pub fn expert_table(name: &str, indices: impl Iterator<Item = i64> + Clone, bound: usize) -> Result<Bytes> {
    match indices.clone().find(|index| !(0..bound as i64).contains(index)) {
        Some(index) => Err(Error::tensor(name, format!("names expert {index}, but there are {bound}"))),
        None => Ok(indices.flat_map(|index| (index as f32).to_le_bytes()).collect()),
    }
}

/// The format of a tensor of floats.
pub fn float_format(tensor: &RawTensor) -> Option<Format> {
    layout::FLOATS.into_iter().find(|&(_, dtype)| dtype == tensor.dtype).map(|(format, _)| format)
}

fn as_f32(name: &str, scales: &RawTensor) -> Result<Bytes> {
    let values: Vec<f32> = match (scales.dtype, float_format(scales)) {
        (Dtype::F32, _) => return Ok(scales.bytes.clone()),
        (Dtype::F8_E8M0, _) => scales.bytes.iter().map(|&code| e8m0_to_f32(code)).collect(),
        (_, Some(format)) => {
            let len = scales.bytes.len() * 8 / scales.dtype.bitsize();
            HostMatrix::new(format, [1, len], scales.bytes.clone(), Bytes::new())?.decode().into_iter().collect()
        }
        (other, None) => return Err(Error::tensor(name, format!("has scales of type {other}, which is no float"))),
    };
    Ok(values.into_iter().flat_map(f32::to_le_bytes).collect())
}
