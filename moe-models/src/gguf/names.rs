//! The names of tensors, which are the same in every architecture but for a few spellings.

use crate::{
    family::{Stored, Weave},
    spec::{Block, Delta, ParamId, Part, Pool, Term},
};

const DELTA_INPUTS: &[Part] =
    &[Part::Delta(Delta::Query), Part::Delta(Delta::Key), Part::Delta(Delta::Value), Part::Delta(Delta::Gate)];
const DELTA_RATES: &[Part] = &[Part::Delta(Delta::Strength), Part::Delta(Delta::Interval)];

/// Where a file may keep a part, the usual place first. Names lack their layer and their ending.
pub fn places(part: Part) -> Vec<Stored> {
    let own = |names: &[&str]| names.iter().map(|&name| Stored::at(name)).collect();
    let fused = |name: &str, parts, weave| Stored::at(name).fused(parts, weave);
    let qkv = || fused("attn_qkv", &[Part::Query, Part::Key, Part::Value], Weave::Whole);
    let gated = || fused("attn_q", &[Part::Query, Part::OutputGate], Weave::Heads);
    let delta_inputs = |usual| {
        vec![usual, fused("attn_qkv_gate", DELTA_INPUTS, Weave::Whole), fused("ssm_in", DELTA_INPUTS, Weave::Heads)]
    };
    let delta_rates = |name| {
        vec![
            Stored::at(name),
            fused("ssm_ba", DELTA_RATES, Weave::Heads),
            fused("ssm_beta_alpha", DELTA_RATES, Weave::Whole),
        ]
    };
    let expanded = |name| vec![Stored::at(name), fused("attn_kv_b", &[Part::KeyUp, Part::ValueUp], Weave::Whole)];
    let pool = |owner: &str, part: Pool| {
        own(&[&format!("{owner}_compressor_{}", ["kv", "gate", "ape", "norm"][part as usize])])
    };
    match part {
        Part::Embedding => own(&["token_embd"]),
        Part::FinalNorm => own(&["output_norm"]),
        Part::Head => own(&["output"]),
        Part::AttentionNorm => own(&["attn_norm"]),
        Part::Query => vec![gated(), qkv()],
        Part::OutputGate => vec![gated()],
        Part::Key => vec![Stored::at("attn_k"), qkv()],
        Part::Value => vec![Stored::at("attn_v"), qkv()],
        Part::Output => own(&["attn_output", "attn_output_b"]),
        Part::OutputDown => own(&["attn_output_a"]),
        Part::QueryNorm => own(&["attn_q_norm", "attn_q_a_norm"]),
        Part::KeyNorm => own(&["attn_k_norm", "attn_kv_a_norm"]),
        Part::Sinks => own(&["attn_sinks"]),
        Part::QueryDown => own(&["attn_q_a"]),
        Part::QueryUp => own(&["attn_q_b"]),
        Part::Latent => own(&["attn_kv_a_mqa", "attn_kv"]),
        Part::KeyUp => expanded("attn_k_b"),
        Part::ValueUp => expanded("attn_v_b"),
        Part::Compressor(part) => pool("attn", part),
        Part::IndexCompressor(part) => pool("indexer", part),
        Part::Blend(Block::Attention, part) => own(&[&format!("hc_attn_{}", part.hub_name())]),
        Part::Blend(Block::FeedForward, part) => own(&[&format!("hc_ffn_{}", part.hub_name())]),
        Part::Blend(_, part) => own(&[&format!("output_hc_{}", part.hub_name())]),
        Part::IndexQuery => own(&["indexer.attn_q_b"]),
        Part::IndexWeights => own(&["indexer.proj"]),
        Part::IndexKey => own(&["indexer.attn_k"]),
        Part::IndexKeyNorm => own(&["indexer.k_norm"]),
        Part::Delta(Delta::Query | Delta::Key | Delta::Value) => {
            delta_inputs(fused("attn_qkv", &DELTA_INPUTS[..3], Weave::Whole))
        }
        Part::Delta(Delta::Gate) => delta_inputs(Stored::at("attn_gate")),
        Part::Delta(Delta::Strength) => delta_rates("ssm_beta"),
        Part::Delta(Delta::Interval) => delta_rates("ssm_alpha"),
        Part::Delta(Delta::IntervalBias) => own(&["ssm_dt"]),
        Part::Delta(Delta::LogRate) => own(&["ssm_a"]),
        Part::Delta(Delta::Taps) => own(&["ssm_conv1d"]),
        Part::Delta(Delta::Norm) => own(&["ssm_norm"]),
        Part::Delta(Delta::Output) => own(&["ssm_out"]),
        Part::FeedForwardNorm => own(&["ffn_norm", "post_attention_norm", "attn_output_norm"]),
        Part::Router => own(&["ffn_gate_inp"]),
        Part::Balance => own(&["exp_probs_b"]),
        Part::RouteTable => own(&["ffn_gate_tid2eid"]),
        Part::Experts(projection) => {
            let name = projection.name();
            let mut places: Vec<_> = own(&[&format!("ffn_{name}_exps"), &format!("ffn_{name}.{{e}}")]);
            let both = fused("ffn_gate_up_exps", Stored::GATE_UP, Weave::Whole);
            places.extend(Stored::GATE_UP.contains(&part).then_some(both));
            places
        }
        Part::Shared(projection) => own(&[&format!("ffn_{}_shexp", projection.name())]),
        Part::SharedGate => own(&["ffn_gate_inp_shexp"]),
        Part::Dense(projection) => own(&[&format!("ffn_{}", projection.name())]),
        // No architecture that is read from GGUF has the others, so a file would lack this name.
        other => own(&[&format!("{other:?}")]),
    }
}

/// The whole name, which may still have `{e}` for the expert.
pub fn full_name(id: ParamId, stored: &Stored) -> String {
    let ending = match (id.part, id.term) {
        (Part::Delta(Delta::LogRate), _) => "",
        (Part::Balance | Part::Delta(Delta::IntervalBias), _) | (_, Term::Bias) => ".bias",
        (_, Term::Weight) => ".weight",
    };
    format!("{}{}{ending}", id.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default(), stored.name)
}
