//! Phi-3, 3.5 and 4: a Llama with fused matrices and LongRoPE, which may rotate part of a head.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::Result;

use super::builder::Builder;
use super::decoder::{Decoder, EPSILON, INNER, WINDOW, grouped_heads};
use super::names::{ATTENTION_NORM, FFN, FFN_NORM, Name};
use super::rope;
use crate::ModelPlan;
use crate::config::{Config, Key};

const GATE_AND_UP: Name = Name::new("ffn_up", "mlp.gate_up_proj");

pub(super) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    config.assume(EPSILON, 1e-5);
    config.assume(Key("", "original_max_position_embeddings"), 4096);
    let (heads, inner) = (grouped_heads(&config)?, config.require(INNER, Config::size)?);
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.ropes.push(rope::partial(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    for layer in 0..d.sizes.layers {
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        let attention = d.attend(qkv, layer, 0, config.size_or_zero(WINDOW)?)?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        let ffn = d.gated([GATE_AND_UP, GATE_AND_UP, FFN[2]], layer, inner, Activation::Silu)?;
        d.add(ffn);
    }
    // llama.cpp has wanted this even of a model without a window.
    d.b.state(WINDOW, 0_usize);
    d.finish(None)
}
