//! Qwen3.5, and 3.6 and 3.8, which share its architecture: delta-rule layers, with gated attention
//! in every fourth, and a dense feed-forward block or experts beside a gated shared one.

use rushlight_kernels::{Activation, Heads, Pairing, Rotated, Write};
use rushlight_plan::Role::{Ordinary, Router, Sensitive};
use rushlight_plan::{Columns, Dialect, Op, Result, refuse};

use super::builder::Builder;
use super::decoder::{self, Branch, Decoder, grouped_heads};
use super::experts::{self, MLP_EXPERTS};
use super::names::{ATTENTION_NORM, KEY, KEY_NORM, Name, QKV, QUERY, QUERY_NORM, VALUE};
use super::{delta_net, rope, text_model};
use crate::ModelPlan;
use crate::config::{Config, Key};

const FFN_NORM: Name = Name::new("post_attention_norm", "post_attention_layernorm");
const SHARED: [Name; 3] = [
    Name::new("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    Name::new("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    Name::new("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];
/// One number for each token, whose sigmoid scales the shared expert.
const SHARED_GATE: Name = Name::new("ffn_gate_inp_shexp", "mlp.shared_expert_gate");

const EXPERTS: Key = Key("expert_count", "num_experts");
const SHARED_INNER: Key =
    Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
const INTERVAL: Key = Key("full_attention_interval", "full_attention_interval");
const RECURRENT: Key = Key("attention.recurrent_layers", "");
const SECTIONS: Key = Key("rope.dimension_sections", "rope_parameters.mrope_section");

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let mut config = text_model::unwrap(config, &mut b);
    text_model::drop_prediction_layers(&mut config, &mut b)?;
    config.assume(decoder::HEAD_SIZE, 256);
    config.assume(Key("", "partial_rotary_factor"), 0.25);
    config.only(Key("", "attn_output_gate"), true)?;
    let (heads, delta) = (grouped_heads(&config)?, delta_net::shape(&config, &mut b)?);
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    // The converter to GGUF has added the 1.
    d.norm_offset = f32::from(config.dialect == Dialect::Transformers);
    // The sections of multimodal RoPE take their angles from time, height and width. In text all
    // three are the position, so they make no difference.
    d.ropes.push(rope::partial(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    let sections = config.list(SECTIONS, |size| i32::try_from(size.as_i64()?).ok())?;
    let mut sections = sections.unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    d.b.state(SECTIONS, sections);

    let mut recurrent = Vec::new();
    for layer in 0..d.sizes.layers {
        recurrent.push(is_recurrent(&config, layer)?);
        d.norm(ATTENTION_NORM.at(layer))?;
        let mixed = match recurrent[layer] {
            true => delta_net::layer(&mut d, layer, delta)?,
            false => gated_attention(&mut d, layer)?,
        };
        d.add(mixed);

        d.norm(FFN_NORM.at(layer))?;
        let ffn = match config.architecture.contains("moe") {
            true => add_experts(&mut d, layer)?,
            false => d.feed_forward(layer, Activation::Silu)?,
        };
        d.add(ffn);
    }
    if recurrent.iter().all(|&it| it) {
        refuse!("no layer has full attention, but Qwen3.5 needs one");
    }
    d.b.state(INTERVAL, config.size(INTERVAL)?.unwrap_or(4));
    d.b.state(RECURRENT, recurrent);
    d.finish(None)
}

fn is_recurrent(config: &Config, layer: usize) -> Result<bool> {
    let listed = decoder::is_listed_as(config, layer, "linear_attention")?;
    let listed = listed.or(config.layer_flag(RECURRENT, layer)?);
    Ok(listed.unwrap_or(!(layer + 1).is_multiple_of(config.size(INTERVAL)?.unwrap_or(4))))
}

/// Attention whose output is multiplied by a sigmoid. The query projection has each head's query,
/// and then its gate.
fn gated_attention(d: &mut Decoder<'_, '_>, layer: usize) -> Result<Branch> {
    let (Heads { queries: count, kv, dim, .. }, hidden) = (d.heads, d.sizes.hidden);
    let (keys_start, keys) = (2 * count * dim, kv * dim);
    let mut parts = if d.b.peek(QKV.at(layer)).is_some() {
        d.b.take_fused(QKV.at(layer), [(QUERY, keys_start), (KEY, keys), (VALUE, keys)], hidden)?
    } else {
        let mut take = |name: Name<'_>, rows| d.b.take(name.at(layer), &[rows, hidden], Ordinary);
        [take(QUERY, keys_start)?, take(KEY, keys)?, take(VALUE, keys)?]
    };
    parts[2].role = Sensitive { layer };
    let projected = d.linear(d.normed, parts, "queries, gates, keys and values");

    let per_head = |start| Columns::strided(projected, start, dim, count, 2 * dim);
    let queries = d.copy(per_head(0), "queries");
    d.norm_columns(queries, 0..count * dim, QUERY_NORM.at(layer), dim)?;
    d.norm_columns(projected, keys_start..keys_start + keys, KEY_NORM.at(layer), dim)?;
    for (slot, start, count) in [(queries, 0, count), (projected, keys_start, kv)] {
        d.b.push(Op::Rope { slot, parts: Rotated { start, count, stride: dim }, rope: 0 });
    }
    d.live_slots = vec![projected];
    let attended = d.attend_rotated([queries, projected], layer, 0, None);
    d.b.push(Op::Gate { gates: per_head(dim), activation: Activation::Sigmoid, slot: attended });
    d.attention_out(attended, layer)
}

/// Adds the routed experts, and returns the shared one.
fn add_experts(d: &mut Decoder<'_, '_>, layer: usize) -> Result<Branch> {
    let mut routing = experts::routing(d.config, EXPERTS, experts::USED)?;
    routing.normalize = true;
    let scores = d.route(MLP_EXPERTS, layer, routing.experts)?;
    d.run_experts(MLP_EXPERTS, layer, (scores, routing), Activation::Silu, (d.x, Write::Add))?;

    let inner = d.config.require(SHARED_INNER, Config::size)?;
    d.b.state(SHARED_INNER, inner);
    let shared = d.gated(SHARED, layer, inner, Activation::Silu)?;
    let weight = d.b.take(SHARED_GATE.at(layer), &[1, d.sizes.hidden], Router)?;
    let gate = d.linear(d.normed, [weight], "shared expert's gate");
    // The down projection is linear, so scaling its input scales its output.
    let gates = Columns::strided(gate, 0, 1, inner, 0);
    d.b.push(Op::Gate { gates, activation: Activation::Sigmoid, slot: shared.input });
    Ok(shared)
}
