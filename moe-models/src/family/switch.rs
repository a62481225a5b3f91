//! Switch Transformer.

use moe_core::router::TopK;

use super::{Family, Names, Stored, common};
use crate::{
    Config, Error, ModelSpec, Result,
    spec::{
        AttentionSpec, Buckets, FeedForwardSpec, Hidden, LayerSpec, MoeSpec, NetworkSpec, Part, PositionSpec,
        Projection,
    },
};

pub const FAMILY: Family = Family { model_types: &["switch_transformers"], spec, names: Names::Stacks(stored) };

/// An encoder holds a score for each pair of tokens.
pub const MAX_CONTEXT: usize = 1 << 12;
const SPELLINGS: &[(&str, &str)] = &[
    ("hidden_size", "d_model"),
    ("num_hidden_layers", "num_decoder_layers"),
    ("num_attention_heads", "num_heads"),
    ("head_dim", "d_kv"),
    ("rms_norm_eps", "layer_norm_epsilon"),
];

fn spec(config: &Config) -> Result<ModelSpec> {
    config.only("is_gated_act", false)?;
    config.with_default("tie_word_embeddings", true).respelled(SPELLINGS, |config| {
        let attention = AttentionSpec { steps: Vec::new(), scale: 1.0, ..common::attention(config)? };
        let hidden = Hidden::Plain(common::activation(config, "dense_act_fn", "relu")?);
        let network = NetworkSpec { inner: common::width(config, "d_ff")?, hidden, biased: false };
        let experts = config.size(&["num_experts"], common::MAX_EXPERTS)?;
        let moe = MoeSpec {
            biased_logits: config.or("router_bias", false)?,
            ..MoeSpec::new(experts, TopK::switch().0, network)
        };
        let layer = |index: usize, step_key, capacity| {
            let step: usize = config.get(step_key)?;
            let is_sparse = step == 1 || index.checked_rem(step) == Some(1);
            let moe = FeedForwardSpec::Moe(MoeSpec { capacity, ..moe.clone() });
            Ok(LayerSpec::new(attention.clone(), if is_sparse { moe } else { FeedForwardSpec::Dense(network) }))
        };
        let capacity = Some(config.size(&["expert_capacity"], common::MAX_CONTEXT)?);
        let positions = (PositionSpec::Buckets(buckets(config)?), MAX_CONTEXT);
        let spec = common::transformer(config, positions, |index| layer(index, "decoder_sparse_step", None))?;
        Ok(ModelSpec {
            logit_scale: if spec.tied_head { (spec.width as f32).sqrt().recip() } else { 1.0 },
            encoder: common::stack(config, "num_layers", |index| layer(index, "encoder_sparse_step", capacity))?,
            ..spec
        })
    })
}

fn buckets(config: &Config) -> Result<Buckets> {
    let count = config.size(&["relative_attention_num_buckets"], MAX_CONTEXT)?;
    let reach = config.optional_size("relative_attention_max_distance", MAX_CONTEXT)?.unwrap_or(128);
    if !(4..2 * reach).contains(&count) {
        return Err(Error::config(
            "relative_attention_num_buckets",
            format!("is {count}, not between 4 and {}", 2 * reach - 1),
        ));
    }
    Ok(Buckets { count, reach })
}

fn stored(part: Part, stack: &str) -> Stored {
    let block = |place: usize, name: &str| Stored::at(format!("{stack}.block.{{l}}.layer.{place}.{name}"));
    let last = if stack == "encoder" { 1 } else { 2 };
    let matrix = |projection| if projection == Projection::Down { "wo" } else { "wi" };
    match part {
        Part::Embedding => Stored::at("shared"),
        Part::FinalNorm => Stored::at("decoder.final_layer_norm"),
        Part::EncoderNorm => Stored::at("encoder.final_layer_norm"),
        Part::Distances => Stored::at("decoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
        Part::EncoderDistances => Stored::at("encoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
        Part::AttentionNorm => block(0, "layer_norm"),
        Part::Query => block(0, "SelfAttention.q"),
        Part::Key => block(0, "SelfAttention.k"),
        Part::Value => block(0, "SelfAttention.v"),
        Part::Output => block(0, "SelfAttention.o"),
        Part::CrossNorm => block(1, "layer_norm"),
        Part::CrossQuery => block(1, "EncDecAttention.q"),
        Part::CrossKey => block(1, "EncDecAttention.k"),
        Part::CrossValue => block(1, "EncDecAttention.v"),
        Part::CrossOutput => block(1, "EncDecAttention.o"),
        Part::FeedForwardNorm => block(last, "layer_norm"),
        Part::Router => block(last, "mlp.router.classifier"),
        Part::Experts(projection) => block(last, &format!("mlp.experts.expert_{{e}}.{}", matrix(projection))),
        Part::Dense(projection) => block(last, &format!("mlp.{}", matrix(projection))),
        _ => common::stored(part),
    }
}
