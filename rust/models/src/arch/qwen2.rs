//! Qwen2 and 2.5: a Llama with biases, whose later layers may have a sliding window.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, Result};

use super::builder::Builder;
use super::decoder::{Decoder, WINDOW, grouped_heads, is_listed_as_sliding};
use super::names::{ATTENTION_NORM, FFN_NORM};
use super::rope;
use crate::ModelPlan;
use crate::config::{Config, Key};

pub(super) fn plan(config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.ropes.push(rope::whole(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    for layer in 0..d.sizes.layers {
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        let attention = d.attend(qkv, layer, 0, layer_window(&config, layer)?)?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        let ffn = d.feed_forward(layer, Activation::Silu)?;
        d.add(ffn);
    }
    d.finish(None)
}

/// Qwen's files state a window that they don't use, unless they say so.
pub(super) fn window(config: &Config) -> Result<Option<usize>> {
    if config.dialect == Dialect::Gguf {
        return config.only(WINDOW, 0).map(|()| None);
    }
    if config.flag(Key("", "use_sliding_window"))? != Some(true) {
        return Ok(None);
    }
    if config.values.contains_key(WINDOW.1) { config.size_or_zero(WINDOW) } else { Ok(Some(4096)) }
}

pub(super) fn layer_window(config: &Config, layer: usize) -> Result<Option<usize>> {
    let first = config.count(Key("", "max_window_layers"))?.unwrap_or(28);
    let slides = is_listed_as_sliding(config, layer)?.unwrap_or(layer >= first);
    Ok(window(config)?.filter(|_| slides))
}
