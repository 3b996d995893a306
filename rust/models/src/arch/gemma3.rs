//! Gemma 3's text model: norms around every block, and a sliding window in five layers of six.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, Result};

use super::builder::Builder;
use super::decoder::{self, Decoder, HIDDEN, SCALE, WINDOW, grouped_heads, is_listed_as_sliding};
use super::gemma::{
    AFTER_ATTENTION, AFTER_FFN, BEFORE_FFN, LOCAL_BASE, PATTERN, PERIOD, logit_cap, rope_settings,
};
use super::names::ATTENTION_NORM;
use super::{rope, text_model};
use crate::ModelPlan;
use crate::config::{Config, Key};

const QUERY_SCALAR: Key = Key("", "query_pre_attn_scalar");

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let config = with_defaults(config, &mut b);
    config.only(Key("", "hidden_activation"), "gelu_pytorch_tanh")?;
    let (heads, hidden) = (grouped_heads(&config)?, config.require(HIDDEN, Config::size)?);
    let mut d = Decoder::new(&config, b, heads, (hidden as f32).sqrt())?;
    // The converter to GGUF has added the 1.
    d.norm_offset = f32::from(config.dialect == Dialect::Transformers);
    // GGUF leaves the scalar out. It is the head size in all but the 27B, which has 62 layers.
    let usual = (d.sizes.layers == 62).then(|| (hidden / heads.queries) as f32);
    if let Some(scalar) = config.positive(QUERY_SCALAR)?.or(usual) {
        d.attention_scale = 1.0 / scalar.sqrt();
        d.b.state(SCALE, d.attention_scale);
    }
    let [global, local] = rope_settings(&config);
    for config in [&global, &local] {
        d.ropes.push(rope::whole(config, &mut d.b, heads.dim, Pairing::Halves)?);
    }
    d.b.state(LOCAL_BASE, rope::base(&local)?);

    let mut pattern = Vec::new();
    for layer in 0..d.sizes.layers {
        pattern.push(slides(&config, layer)?);
        let window = if pattern[layer] { config.size_or_zero(WINDOW)? } else { None };
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        d.norm_heads(qkv, layer)?;
        let attention = d.attend(qkv, layer, window.is_some().into(), window)?;
        d.add_normed(attention, AFTER_ATTENTION.at(layer))?;

        d.norm(BEFORE_FFN.at(layer))?;
        let ffn = d.feed_forward(layer, Activation::Gelu)?;
        d.add_normed(ffn, AFTER_FFN.at(layer))?;
    }
    let cap = logit_cap(&config, &mut d.b)?;
    if (1..).zip(&pattern).any(|(count, &slides)| slides == (count % PERIOD == 0)) {
        d.b.state(PATTERN, pattern);
    }
    d.finish(cap)
}

/// Leaves out the image encoder of the larger models, whose settings omit what is usual.
fn with_defaults(config: Config, b: &mut Builder<'_>) -> Config {
    let mut config = text_model::unwrap(config, b);
    for (key, value) in [
        (HIDDEN, 2304),
        (decoder::INNER, 9216),
        (decoder::LAYERS, 26),
        (decoder::HEADS, 8),
        (decoder::KV_HEADS, 4),
        (decoder::HEAD_SIZE, 256),
        (decoder::CONTEXT, 131_072),
        (QUERY_SCALAR, 256),
        (WINDOW, 4096),
    ] {
        config.assume(key, value);
    }
    config.assume(decoder::TIED, true);
    config
}

fn slides(config: &Config, layer: usize) -> Result<bool> {
    if let Some(listed) = config.get(PATTERN).and_then(|pattern| pattern.get(layer)?.as_bool()) {
        return Ok(listed);
    }
    let by_period = !(layer + 1).is_multiple_of(config.size(PATTERN)?.unwrap_or(PERIOD));
    Ok(is_listed_as_sliding(config, layer)?.unwrap_or(by_period))
}
