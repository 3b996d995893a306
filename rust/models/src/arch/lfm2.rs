//! LFM2 and LFM2.5, dense or with experts: most layers have a gated short convolution in the place of
//! attention. LFM3 shares the convolution, and the way that settings are spelled.

use rushlight_kernels::{Activation, Heads, Pairing, Rotated, ShortConvolution, Write};
use rushlight_plan::Role::Ordinary;
use rushlight_plan::{CacheKind, Dialect, Error, Op, Recurrence, Result, refuse};

use super::builder::Builder;
use super::decoder::{self, Branch, Decoder, INNER, KV_HEADS, WINDOW, grouped_heads};
use super::experts::{self, ExpertNames};
use super::names::Name;
use super::{rope, text_model};
use crate::ModelPlan;
use crate::config::{Config, Key};

pub(super) const OPERATOR_NORM: Name = Name::new("attn_norm", "operator_norm");
pub(super) const FFN_NORM: Name = Name::new("ffn_norm", "ffn_norm");
pub(super) const FFN: [Name; 3] = [
    Name::new("ffn_gate", "feed_forward.w1"),
    Name::new("ffn_up", "feed_forward.w3"),
    Name::new("ffn_down", "feed_forward.w2"),
];
/// Despite both its names, this norm comes last.
const FINAL_NORM: Name = Name::new("token_embd_norm", "model.embedding_norm");
const QUERY_NORM: Name = Name::new("attn_q_norm", "self_attn.q_layernorm");
const KEY_NORM: Name = Name::new("attn_k_norm", "self_attn.k_layernorm");
const ATTENTION_OUT: Name = Name::new("attn_output", "self_attn.out_proj");
const CONVOLUTION_IN: Name = Name::new("shortconv.in_proj", "conv.in_proj");
const CONVOLUTION: Name = Name::new("shortconv.conv.weight", "conv.conv.weight");
const CONVOLUTION_BIAS: Name = Name::new("shortconv.conv.bias", "conv.conv.bias");
const CONVOLUTION_OUT: Name = Name::new("shortconv.out_proj", "conv.out_proj");
const EXPERTS: ExpertNames =
    ExpertNames { router: "feed_forward.gate", experts: "feed_forward.experts" };
const CHOICE_BIAS: Name = Name::new("exp_probs_b.bias", "feed_forward.expert_bias");

pub(super) const TAPS: Key = Key("shortconv.l_cache", "conv_L_cache");
pub(super) const LAYER_TYPES: Key = Key("", "layer_types");
const EPSILON: Key = Key(decoder::EPSILON.0, "norm_eps");
const EXPERT_COUNT: Key = Key("expert_count", "num_experts");
const DENSE_LAYERS: Key = Key("leading_dense_block_count", "num_dense_layers");
const EXPERT_SCALE: Key = Key("expert_weights_scale", "routed_scaling_factor");
const GATING: Key = Key("expert_gating_func", "");
/// GGUF's number for a router whose scores are sigmoids.
const SIGMOID: usize = 2;

/// What mixes a layer's tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operator {
    Convolution,
    Attention,
    /// Attention with a window, as `layer_types` lists it.
    Sliding,
}

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let (mut config, has_experts) = (text_config(config, &mut b)?, b.family() == "lfm2moe");
    config.assume(TAPS, 3);
    config.assume(KV_HEADS, 8);
    config.assume(rope::BASE, 1e6);
    let listed = config.list(Key("", "full_attn_idxs"), |index| index.as_u64())?;
    let operators = operators(&mut config, &mut b, |layer| match &listed {
        Some(listed) if !listed.contains(&(layer as u64)) => Operator::Convolution,
        _ => Operator::Attention,
    })?;
    if operators.contains(&Operator::Sliding) {
        refuse!("the setting layer_types has sliding_attention, which LFM2 doesn't support");
    }
    // In a dense model's GGUF file, this is the window of all attention. transformers has none.
    let window = config.size_or_zero(Key(WINDOW.0, ""))?;
    let mut dense_layers = operators.len();
    if has_experts {
        config.only(Key(WINDOW.0, ""), 0)?;
        config.assume(DENSE_LAYERS, 2);
        dense_layers = config.count(DENSE_LAYERS)?.unwrap_or(0);
        b.state(DENSE_LAYERS, dense_layers);
        b.rename(|name| Some(usual_expert_name(name)));
    } else if config.dialect == Dialect::Transformers {
        config.set(INNER, Some(adjusted_inner(&config)?.into()));
    }

    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.final_norm = FINAL_NORM;
    d.ropes.push(rope::whole(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    for (layer, operator) in operators.into_iter().enumerate() {
        d.norm(OPERATOR_NORM.at(layer))?;
        let mixed = match operator {
            Operator::Convolution => convolution(&mut d, layer)?,
            _ => attention(&mut d, layer, window)?,
        };
        d.add(mixed);

        d.norm(FFN_NORM.at(layer))?;
        if layer < dense_layers {
            let ffn =
                d.gated(FFN, layer, config.require(INNER, Config::size)?, Activation::Silu)?;
            d.add(ffn);
        } else {
            add_experts(&mut d, layer)?;
        }
    }
    d.finish(None)
}

/// The settings of the text model, with those that Liquid AI spells otherwise under their usual names.
pub(super) fn text_config(config: Config, b: &mut Builder<'_>) -> Result<Config> {
    config.only(Key("", "text_config.model_type"), config.architecture.trim_end_matches("_vl"))?;
    // These classes give the same tensors attention in both directions.
    let classes = config.list(Key("", "architectures"), |name| name.as_str())?.unwrap_or_default();
    let is_causal =
        |name: &&str| !name.contains("Bidirectional") && (*name, b.family()) != ("D1Model", "lfm3");
    if let Some(name) = classes.into_iter().find(|name| !is_causal(name)) {
        refuse!("the setting architectures has {name}, whose attention isn't causal");
    }
    let mut config = text_model::unwrap(config, b);
    if let Some(is_tied) = config.flag(Key("", "tie_embedding"))? {
        config.set(decoder::TIED, Some(is_tied.into()));
    }
    config.assume(decoder::TIED, true);
    config.assume(decoder::CONTEXT, 128_000);
    // Only LFM3's config class takes the usual name too.
    if b.family() != "lfm3" || config.get(decoder::EPSILON).is_none() {
        config.set(decoder::EPSILON, Some(config.positive(EPSILON)?.unwrap_or(1e-5).into()));
    }
    Ok(config)
}

/// Each layer's operator, which is the `usual` one if `config.json` lists none. GGUF marks a
/// convolution by 0 in a list of each layer's KV heads, which this replaces with the one count.
pub(super) fn operators(
    config: &mut Config,
    b: &mut Builder<'_>,
    usual: impl Fn(usize) -> Operator,
) -> Result<Vec<Operator>> {
    let counts = match config.get(Key(KV_HEADS.0, "")).is_some_and(|it| it.is_array()) {
        true => config.list(KV_HEADS, |count| count.as_u64())?,
        false => None,
    };
    let (kinds, mut operators) = (config.list(LAYER_TYPES, |kind| kind.as_str())?, Vec::new());
    for layer in 0..config.require(decoder::LAYERS, Config::size)? {
        // A file can't claim more layers than it has.
        b.expect(OPERATOR_NORM.at(layer))?;
        let missing =
            |key| Error::Load(format!("the setting {} has no layer {layer}", config.name(key)));
        operators.push(match (&counts, &kinds) {
            (Some(counts), _) => match counts.get(layer).ok_or_else(|| missing(KV_HEADS))? {
                0 => Operator::Convolution,
                _ => Operator::Attention,
            },
            (_, Some(kinds)) => match *kinds.get(layer).ok_or_else(|| missing(LAYER_TYPES))? {
                "conv" => Operator::Convolution,
                "full_attention" => Operator::Attention,
                "sliding_attention" => Operator::Sliding,
                other => refuse!("the setting layer_types has {other}, which is not supported"),
            },
            _ if config.dialect == Dialect::Gguf => Operator::Attention,
            _ => usual(layer),
        });
    }
    if operators.iter().all(|&operator| operator == Operator::Convolution) {
        refuse!("no layer has attention, but this architecture needs one");
    }
    if let Some(mut counts) = counts {
        counts.retain(|&count| count > 0);
        if counts.iter().any(|&count| count != counts[0]) {
            refuse!("the setting {} differs among layers with attention", config.name(KV_HEADS));
        }
        config.set(KV_HEADS, Some(counts[0].into()));
    }
    let kv = grouped_heads(config)?.kv;
    let count = |operator: &Operator| if *operator == Operator::Convolution { 0 } else { kv };
    b.state_for_layers(KV_HEADS, operators.iter().map(count).collect());
    b.state(TAPS, config.require(TAPS, Config::size)?);
    Ok(operators)
}

/// The gated short convolution of the latest norm.
pub(super) fn convolution(d: &mut Decoder<'_, '_>, layer: usize) -> Result<Branch> {
    let (hidden, taps) = (d.sizes.hidden, d.config.require(TAPS, Config::size)?);
    if taps < 2 {
        refuse!("the setting {} is {taps}, but must be at least 2", d.config.name(TAPS));
    }
    let input = d.project(d.normed, CONVOLUTION_IN.at(layer), "convolution inputs", 3 * hidden)?;
    let by_channel = d.b.parameter(CONVOLUTION.at(layer), &[hidden, taps])?;
    let weights = (0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps));
    let weights = weights.copied().collect();
    d.b.state_parameter(CONVOLUTION.at(layer), &[hidden, taps], by_channel);
    let bias = d.b.optional_vector(CONVOLUTION_BIAS.at(layer), "", hidden)?;
    bias.iter().for_each(|bias| d.b.state_vector(CONVOLUTION_BIAS.at(layer), "", bias));

    let bias = bias.unwrap_or(vec![0.0; hidden]);
    let recurrence = Recurrence::Convolution(ShortConvolution { weights, bias });
    let cache = d.b.cache(CacheKind::Recurrent { values: recurrence.state_len() }, layer);
    let out = d.b.slot("convolution outputs", hidden);
    d.b.push(Op::Recurrent { input, recurrence, cache, out });
    d.live_slots.clear();
    d.after_cache_write(layer, out);
    let weights = d.b.matrix(CONVOLUTION_OUT.at(layer), [hidden, hidden], Ordinary)?;
    Ok(Branch { input: out, weights })
}

fn attention(d: &mut Decoder<'_, '_>, layer: usize, window: Option<usize>) -> Result<Branch> {
    let (Heads { queries, kv, dim, .. }, qkv) = (d.heads, d.qkv(layer)?);
    d.norm_columns(qkv, 0..queries * dim, QUERY_NORM.at(layer), dim)?;
    d.norm_columns(qkv, queries * dim..(queries + kv) * dim, KEY_NORM.at(layer), dim)?;
    let parts = Rotated { start: 0, count: queries + kv, stride: dim };
    d.b.push(Op::Rope { slot: qkv, parts, rope: 0 });
    let (input, shape) =
        (d.attend_rotated([qkv, qkv], layer, 0, window), [d.sizes.hidden, queries * dim]);
    Ok(Branch { input, weights: d.b.matrix(ATTENTION_OUT.at(layer), shape, Ordinary)? })
}

/// The width of a dense model's feed-forward block. `config.json` may give that of an ungated one,
/// which is then cut to two thirds and rounded up.
fn adjusted_inner(config: &Config) -> Result<usize> {
    const MULTIPLIER: Key = Key("", "block_ffn_dim_multiplier");
    let older = config.size(Key("", "block_ff_dim"))?;
    let stated = older.map_or_else(|| config.require(INNER, Config::size), Ok)?;
    if config.flag(Key("", "block_auto_adjust_ff_dim"))? == Some(false) {
        return Ok(stated);
    }
    // The product is cut to an integer, so it needs transformers' double precision.
    let multiplier = config.positive(MULTIPLIER)?.and(config.get(MULTIPLIER));
    let multiplier = multiplier.and_then(|given| given.as_f64()).unwrap_or(1.0);
    let inner = (multiplier * (2 * stated / 3) as f64) as u32;
    let multiple = config.size(Key("", "block_multiple_of"))?.unwrap_or(256);
    Ok((inner as usize).next_multiple_of(multiple))
}

/// The published checkpoints call each expert's matrices as they do a dense block's.
fn usual_expert_name(name: &str) -> String {
    let renames = [(".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];
    let renames = renames.iter().filter(|_| name.contains(".experts."));
    renames.fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}

fn add_experts(d: &mut Decoder<'_, '_>, layer: usize) -> Result<()> {
    let config = d.config;
    config.only(GATING, SIGMOID)?;
    let mut routing = experts::routing(config, EXPERT_COUNT, experts::USED)?;
    routing.normalize |= config.get(experts::NORMALIZE).is_none();
    (routing.sigmoid, routing.epsilon) = (true, 1e-6);
    routing.scale = config.positive(EXPERT_SCALE)?.unwrap_or(1.0);
    let scores = d.route(EXPERTS, layer, routing.experts)?;
    let name = CHOICE_BIAS.at(layer);
    let is_usual = config.dialect == Dialect::Transformers || d.b.peek(name).is_some();
    if config.flag(Key("", "use_expert_bias"))?.unwrap_or(is_usual) {
        routing.bias = Some(d.b.parameter(name, &[routing.experts])?);
    }
    // llama.cpp needs a bias, and zeros choose the same experts as none does.
    d.b.state_vector(name, "", &routing.bias.clone().unwrap_or(vec![0.0; routing.experts]));
    d.b.state(GATING, SIGMOID);
    d.b.state(EXPERT_SCALE, routing.scale);
    d.run_experts(EXPERTS, layer, (scores, routing), Activation::Silu, (d.x, Write::Add))
}
