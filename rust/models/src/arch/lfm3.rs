//! LFM3: LFM2's convolutions between layers of full and of windowed attention, which have a gate for
//! each head. Every block is normalized again before it joins the residual stream.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, Op, Result, refuse};
use serde_json::json;

use super::builder::Builder;
use super::decoder::{self, Branch, Decoder, INNER, WINDOW, grouped_heads};
use super::gemma::{self, LOCAL_BASE};
use super::lfm2::{self, FFN, FFN_NORM, OPERATOR_NORM, Operator};
use super::names::Name;
use super::rope;
use crate::ModelPlan;
use crate::config::{Config, Key};

const FINAL_NORM: Name = Name::new("output_norm", "model.embedding_norm");
const AFTER_OPERATOR: Name = Name::new("post_attention_norm", "post_operator_norm");
const AFTER_FFN: Name = Name::new("post_ffw_norm", "post_ffn_norm");
const GATE: Name = Name::new("attn_gate", "self_attn.g_proj");

const PATTERN: Key = Key("attention.sliding_window_pattern", "");
const ROPES: Key = Key("", "rope_parameters");

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let mut config = with_defaults(lfm2::text_config(config, &mut b)?)?;
    b.rename(|name| Some(name.replace("self_attn.gate_proj", GATE.transformers)));
    let mut operators = lfm2::operators(&mut config, &mut b, |layer| match layer % 4 {
        2 => Operator::Attention,
        0 if layer > 0 => Operator::Sliding,
        _ => Operator::Convolution,
    })?;
    if config.dialect == Dialect::Gguf {
        for (layer, operator) in operators.iter_mut().enumerate() {
            match config.layer_flag(PATTERN, layer)? {
                None => refuse!("the setting {} is missing", config.name(PATTERN)),
                Some(true) if *operator == Operator::Attention => *operator = Operator::Sliding,
                Some(_) => {}
            }
        }
    }
    b.state(PATTERN, Vec::from_iter(operators.iter().map(|&it| it == Operator::Sliding)));

    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.final_norm = FINAL_NORM;
    let [global, local] = gemma::rope_settings(&config);
    config.only(Key("rope.dimension_count_swa", ""), heads.dim)?;
    d.ropes.push(rope::proportional(&global, &mut d.b, heads.dim, Pairing::Halves)?);
    d.ropes.push(rope::whole(&local, &mut d.b, heads.dim, Pairing::Halves)?);
    d.b.state(LOCAL_BASE, rope::base(&local)?);

    let has_second_norms = config.flag(Key("", "use_sandwich_norm"))?;
    let has_second_norms = has_second_norms.unwrap_or(d.b.peek(AFTER_FFN.at(0)).is_some());
    let add = |d: &mut Decoder<'_, '_>, branch, norm: Name<'_>| {
        if has_second_norms {
            return d.add_normed(branch, norm);
        }
        d.add(branch);
        Ok(())
    };
    for (layer, operator) in operators.into_iter().enumerate() {
        d.norm(OPERATOR_NORM.at(layer))?;
        let mixed = match operator {
            Operator::Convolution => lfm2::convolution(&mut d, layer)?,
            Operator::Attention => attention(&mut d, layer, None)?,
            Operator::Sliding => {
                attention(&mut d, layer, Some(config.require(WINDOW, Config::size)?))?
            }
        };
        add(&mut d, mixed, AFTER_OPERATOR.at(layer))?;

        d.norm(FFN_NORM.at(layer))?;
        let ffn = d.gated(FFN, layer, config.require(INNER, Config::size)?, Activation::Silu)?;
        add(&mut d, ffn, AFTER_FFN.at(layer))?;
    }
    d.finish(None)
}

/// Fills in what transformers takes for the settings that `config.json` leaves out.
fn with_defaults(mut config: Config) -> Result<Config> {
    for (key, value) in [
        (decoder::LAYERS, 24),
        (decoder::HIDDEN, 2048),
        (INNER, 7680),
        (decoder::HEADS, 16),
        (decoder::KV_HEADS, 4),
        (decoder::HEAD_SIZE, 128),
        (WINDOW, 256),
        (lfm2::TAPS, 7),
    ] {
        config.assume(key, value);
    }
    config.assume(Key("", "use_sandwich_norm"), true);
    config.assume(Key("", "use_attention_gate"), true);
    if config.dialect == Dialect::Gguf {
        return config.require(LOCAL_BASE, Config::positive).map(|_| config);
    }
    config.absent(Key("", "rope_scaling"))?;
    let usual = json!({
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    });
    match config.object(ROPES)? {
        None => config.set(ROPES, Some(usual)),
        Some(given) if given.values().all(|it| it.is_object() || it.is_null()) => {}
        Some(_) => refuse!("the setting {} must have an object for each type of layer", ROPES.1),
    }
    // A type of layer that has no base of its own takes the model's.
    config.set(LOCAL_BASE, config.get(rope::BASE).cloned().or(Some(1e6.into())));
    Ok(config)
}

/// Layers with a window have the second RoPE.
fn attention(d: &mut Decoder<'_, '_>, layer: usize, window: Option<usize>) -> Result<Branch> {
    let is_gated = d.config.flag(Key("", "use_attention_gate"))?;
    let is_gated = is_gated.unwrap_or(d.b.peek(GATE.at(layer)).is_some());
    let qkv = d.qkv(layer)?;
    let gates =
        is_gated.then(|| d.project(d.normed, GATE.at(layer), "head gates", d.heads.queries));
    let gates = gates.transpose()?;
    d.norm_heads(qkv, layer)?;
    d.live_slots = Vec::from_iter(gates);
    let attended = d.attend(qkv, layer, usize::from(window.is_some()), window)?;
    gates.into_iter().for_each(|gates| d.b.push(Op::HeadGate { gates, slot: attended.input }));
    Ok(attended)
}
