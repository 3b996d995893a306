//! Qwen3: Qwen2 with a norm on each query and key.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::Result;

use super::builder::Builder;
use super::decoder::{Decoder, HEAD_SIZE, grouped_heads};
use super::names::{ATTENTION_NORM, FFN_NORM};
use super::{classifier, qwen2, rope};
use crate::ModelPlan;
use crate::config::Config;

pub(super) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    config.assume(HEAD_SIZE, 128);
    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.ropes.push(rope::whole(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    for layer in 0..d.sizes.layers {
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        d.norm_heads(qkv, layer)?;
        let attention = d.attend(qkv, layer, 0, qwen2::layer_window(&config, layer)?)?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        let ffn = d.feed_forward(layer, Activation::Silu)?;
        d.add(ffn);
    }
    classifier::of_decoder(&config, &mut d.b, d.sizes.hidden)?;
    d.finish(None)
}
