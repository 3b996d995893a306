//! Qwen3-MoE: Qwen3 with a mixture of experts in most layers.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, Result};

use super::builder::Builder;
use super::decoder::{Decoder, grouped_heads};
use super::experts::{NORMALIZE, USED, routing};
use super::names::{ATTENTION_NORM, FFN, FFN_NORM};
use super::{qwen2, rope};
use crate::ModelPlan;
use crate::config::{Config, Key};

pub(super) fn plan(config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    let counts = [Key("expert_count", "num_local_experts"), Key("expert_count", "num_experts")];
    let mut routing = routing(&config, counts[usize::from(config.get(counts[0]).is_none())], USED)?;
    // GGUF doesn't say, and every published model does.
    routing.normalize |= config.dialect == Dialect::Gguf && config.get(NORMALIZE).is_none();
    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.ropes.push(rope::whole(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    for layer in 0..d.sizes.layers {
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        d.norm_heads(qkv, layer)?;
        let attention = d.attend(qkv, layer, 0, qwen2::window(&config)?)?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        if d.b.peek(FFN[0].at(layer)).is_some() {
            let ffn = d.feed_forward(layer, Activation::Silu)?;
            d.add(ffn);
        } else {
            d.add_experts(layer, routing.clone())?;
        }
    }
    d.finish(None)
}
