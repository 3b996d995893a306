//! Architectures. Each is one function from settings and tensors to a plan, and a line in the table.

mod builder;
mod classifier;
mod decoder;
mod deepseek;
mod delta_net;
mod encoder;
mod experts;
mod gemma;
mod gemma3;
mod gemma4;
mod glm4_moe_lite;
mod gpt2;
mod gpt_oss;
mod granite;
mod interleaved;
mod lfm2;
mod lfm3;
mod llama;
mod mistral;
mod mistral3;
pub(crate) mod names;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3_moe;
mod rope;
mod scaled;
mod smollm3;
pub(crate) mod text_model;

use rushlight_plan::{Dialect, Result, refuse};

use self::builder::Builder;
use crate::config::{Config, Key};
use crate::{ModelPlan, Tensor};

type Architecture = fn(Config, Builder<'_>) -> Result<ModelPlan>;

/// The name in GGUF, the names in `config.json`, and the function. A GGUF file gets the first row
/// that has its name.
const ARCHITECTURES: &[(&str, &[&str], Architecture)] = &[
    ("llama", &["llama"], llama::plan),
    ("llama", &["mistral", "ministral"], mistral::plan),
    ("mistral3", &["mistral3", "ministral3"], mistral3::plan),
    ("smollm3", &["smollm3"], smollm3::plan),
    ("granite", &["granite"], granite::plan),
    ("granitemoe", &["granitemoe"], granite::plan),
    ("qwen2", &["qwen2"], qwen2::plan),
    ("qwen3", &["qwen3"], qwen3::plan),
    ("qwen3moe", &["qwen3_moe"], qwen3_moe::plan),
    ("qwen35", &["qwen3_5", "qwen3_5_text"], qwen35::plan),
    ("qwen35moe", &["qwen3_5_moe", "qwen3_5_moe_text"], qwen35::plan),
    ("gemma3", &["gemma3", "gemma3_text"], gemma3::plan),
    ("gemma4", &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], gemma4::plan),
    ("phi3", &["phi3"], phi3::plan),
    ("deepseek2", &["deepseek_v2", "deepseek_v3"], deepseek::plan),
    ("deepseek2", &["glm4_moe_lite"], glm4_moe_lite::plan),
    ("gpt2", &["gpt2"], gpt2::plan),
    ("gpt-oss", &["gpt_oss"], gpt_oss::plan),
    ("lfm2", &["lfm2", "lfm2_vl"], lfm2::plan),
    ("lfm2moe", &["lfm2_moe"], lfm2::plan),
    ("lfm3", &["lfm3", "lfm3_vl"], lfm3::plan),
    ("bert", &["bert", "roberta", "xlm-roberta", "camembert"], encoder::bert::plan),
    ("modern-bert", &["modernbert"], encoder::modern_bert::plan),
    ("nomic-bert", &["nomic_bert"], encoder::nomic_bert::plan),
];

/// Settings that change the arithmetic in some family, with the value at which they don't.
const NEUTRAL: &[(Key, f32)] = &[
    (Key("attn_logit_softcapping", "attn_logit_softcapping"), 0.0),
    (Key("router_logit_softcapping", ""), 0.0),
    (Key("attention.clamp_kqv", "clip_qkv"), 0.0),
    (Key("attention.max_alibi_bias", ""), 0.0),
    (Key("attention.output_scale", ""), 1.0),
    (Key("attention.value_scale", ""), 1.0),
];

pub(crate) fn plan(config: &Config, tensors: &[Tensor]) -> Result<ModelPlan> {
    let (in_gguf, plan) = find(config)?;
    plan(config.clone(), Builder::new(config, in_gguf, tensors)?)
}

/// Refuses a model whose settings alone show that it can't be run.
pub(crate) fn check(config: &Config) -> Result<()> {
    find(config).map(drop)
}

/// The architecture's name in GGUF and its function, unless its settings alone rule the model out.
fn find(config: &Config) -> Result<(&'static str, Architecture)> {
    let names = |entry: &'static (&str, &[&str], _)| {
        if config.dialect == Dialect::Gguf { std::slice::from_ref(&entry.0) } else { entry.1 }
    };
    let name = config.architecture.as_str();
    let Some((in_gguf, _, plan)) = ARCHITECTURES.iter().find(|entry| names(entry).contains(&name))
    else {
        let mut names: Vec<_> = ARCHITECTURES.iter().flat_map(names).copied().collect();
        names.dedup();
        refuse!("the architecture {name:?} is not supported; these are: {}", names.join(", "));
    };
    refuse_what_is_not_implemented(&config.clone().within("text_config"), in_gguf)?;
    Ok((in_gguf, *plan))
}

/// `family` is the architecture's name in GGUF.
fn refuse_what_is_not_implemented(config: &Config, family: &str) -> Result<()> {
    NEUTRAL.iter().try_for_each(|&(key, value)| config.only(key, value))?;
    if encoder::FAMILIES.contains(&family) {
        return Ok(());
    }
    if !family.starts_with("granite") {
        let multipliers =
            [granite::EMBEDDING_SCALE, granite::RESIDUAL_SCALE, granite::LOGIT_DIVISOR];
        multipliers.into_iter().try_for_each(|key| config.only(key, 1))?;
    }
    if family == "mistral3" {
        mistral3::wraps_mistral(config)?;
    } else {
        config.only(Key(rope::QUERY_SCALE.0, "rope_parameters.llama_4_scaling_beta"), 0)?;
    }
    if family != "smollm3" {
        let key = Key(smollm3::ROPE_LAYERS.0, "");
        if config.list(key, |rotates| rotates.as_bool())?.is_some_and(|all| all.contains(&false)) {
            refuse!(
                "the setting {} has layers without RoPE, which this architecture doesn't support",
                config.name(key)
            );
        }
    }
    for name in ["text_config", "rope_parameters", "rope_scaling"] {
        config.object(Key("", name))?;
    }
    config.only(Key("attention.causal", "is_causal"), true)?;
    // Attention that is bidirectional within an image is causal in text.
    let bidirectional = Key("", "use_bidirectional_attention");
    if config.get(bidirectional).is_none_or(|within| within != "vision") {
        config.only(bidirectional, false)?;
    }
    if !family.starts_with("qwen35") {
        config.absent(Key("rope.dimension_sections", "rope_scaling.mrope_section"))?;
    }
    config.absent(Key("", "dual_chunk_attention_config"))?;
    if !family.starts_with("gemma") {
        config.only(Key("", "hidden_act"), "silu")?;
        config.only(gemma::LOGIT_CAP, 0)?;
    }
    Ok(())
}
