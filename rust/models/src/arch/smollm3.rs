//! SmolLM3: a Llama in which every fourth layer has no position embedding (NoPE).

use rushlight_kernels::Activation;
use rushlight_plan::{Dialect, Result, Rope};

use super::builder::Builder;
use super::decoder::{CONTEXT, KV_HEADS, TIED, WINDOW, is_listed_as_sliding};
use super::names::{ATTENTION_NORM, FFN_NORM};
use super::{llama, rope};
use crate::ModelPlan;
use crate::config::{Config, Key};

/// Despite its name in `config.json`, this is true for each layer with RoPE.
pub(super) const ROPE_LAYERS: Key = Key("attention.rope_pattern", "no_rope_layers");
const INTERVAL: Key = Key("", "no_rope_layer_interval");

pub(super) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    config.assume(KV_HEADS, 4);
    config.assume(CONTEXT, 32_768);
    config.assume(TIED, true);
    config.assume(rope::BASE, 2e6);
    let mut d = llama::begin(&config, b, 1.0)?;
    // NoPE is a rotation by zero, so that a context shift leaves those layers' keys as they are.
    let (frequencies, pairing) = (vec![0.0; d.heads.dim / 2], d.ropes[0].pairing);
    d.ropes.push(Rope::new(frequencies, pairing));

    let interval = config.size(INTERVAL)?.unwrap_or(4);
    let mut pattern = Vec::new();
    for layer in 0..d.sizes.layers {
        let listed = config.layer_flag(ROPE_LAYERS, layer)?;
        let rotates = listed.unwrap_or(!(layer + 1).is_multiple_of(interval));
        pattern.push(rotates);
        d.b.record("layers with RoPE", &[rotates.into()]);
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        let window = window(&config, layer, rotates)?;
        let attention = d.attend(qkv, layer, usize::from(!rotates), window)?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        let ffn = d.feed_forward(layer, Activation::Silu)?;
        d.add(ffn);
    }
    d.b.state(ROPE_LAYERS, pattern);
    d.finish(None)
}

/// Unless the layers are listed, a window that is switched on is for those without RoPE.
fn window(config: &Config, layer: usize, rotates: bool) -> Result<Option<usize>> {
    if config.dialect == Dialect::Gguf {
        return config.only(WINDOW, 0).map(|()| None);
    }
    let is_on = config.flag(Key("", "use_sliding_window"))? == Some(true);
    let slides = is_listed_as_sliding(config, layer)?.unwrap_or(is_on && !rotates);
    Ok(config.size_or_zero(WINDOW)?.filter(|_| slides))
}
