//! A checkpoint's settings for generating text.

use std::path::Path;

use serde::Deserialize;

use crate::{Config, Result, config::read_json};

/// How a model's makers want it sampled and stopped. The default is greedy and never stops.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Generation {
    /// The ids that end an answer: those of `config.json` and of `generation_config.json` together.
    pub end_tokens: Vec<u32>,
    /// Zero is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<u32>,
    /// Keeps the likeliest tokens that hold this share.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this share of the likeliest.
    pub min_p: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "invalid value: expected a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Default, Deserialize)]
struct File {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    /// Some makers write -1 for no limit.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
}

impl Generation {
    pub(super) fn read(folder: &Path, config: &Config) -> Result<Self> {
        let File { eos_token_id, do_sample, temperature, top_k, top_p, min_p } =
            read_json(&folder.join("generation_config.json"))?.unwrap_or_default();
        let end_tokens =
            [config.optional("eos_token_id")?, eos_token_id].into_iter().flatten().flat_map(|ids| match ids {
                Ids::One(id) => vec![id],
                Ids::Many(ids) => ids,
            });
        let temperature = if do_sample == Some(true) { temperature.unwrap_or(1.0) } else { 0.0 };
        let top_k = top_k.and_then(|k| u32::try_from(k).ok());
        Ok(Self { end_tokens: end_tokens.collect(), temperature, top_k, top_p, min_p })
    }
}
