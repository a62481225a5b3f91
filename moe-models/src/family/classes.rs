//! The names by which other programs know the families.

/// The entry of `architectures` in the config of a text model of this `model_type`. Other programs choose their code by it.
pub fn class_name(model_type: &str) -> Option<&'static str> {
    Some(match model_type {
        "dbrx" => "DbrxForCausalLM",
        "deepseek_v2" => "DeepseekV2ForCausalLM",
        "deepseek_v3" | "kimi_k2" | "kimi_k25" => "DeepseekV3ForCausalLM",
        "deepseek_v32" => "DeepseekV32ForCausalLM",
        "deepseek_v4" => "DeepseekV4ForCausalLM",
        "glm4_moe" => "Glm4MoeForCausalLM",
        "glm_moe_dsa" => "GlmMoeDsaForCausalLM",
        "gpt_oss" => "GptOssForCausalLM",
        "granitemoe" => "GraniteMoeForCausalLM",
        "granitemoeshared" => "GraniteMoeSharedForCausalLM",
        "llama" => "LlamaForCausalLM",
        "llama4" | "llama4_text" => "Llama4ForCausalLM",
        "mixtral" => "MixtralForCausalLM",
        "nllb-moe" => "NllbMoeForConditionalGeneration",
        "olmoe" => "OlmoeForCausalLM",
        "phimoe" => "PhiMoEForCausalLM",
        "qwen2_moe" => "Qwen2MoeForCausalLM",
        "qwen3_5_moe" | "qwen3_5_moe_text" => "Qwen3_5MoeForCausalLM",
        "qwen3_moe" => "Qwen3MoeForCausalLM",
        "qwen3_next" => "Qwen3NextForCausalLM",
        "switch_transformers" => "SwitchTransformersForConditionalGeneration",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::class_name;
    use crate::{
        Config,
        family::{FAMILIES, Names},
    };

    #[test]
    fn every_family_with_checkpoints_has_the_name_that_they_carry() {
        for family in FAMILIES {
            for name in family.model_types {
                assert_eq!(class_name(name).is_none(), matches!(family.names, Names::None), "{name}");
            }
        }
        let configs = moe_testing::checkpoints().into_iter().map(|folder| Config::read(&folder).unwrap().0);
        for config in configs.filter(|config| !config.contains_key("text_config")) {
            assert_eq!(class_name(config["model_type"].as_str().unwrap()), config["architectures"][0].as_str());
        }
    }
}
