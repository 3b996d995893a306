//! Gemma 4's text model. Beside Gemma 3's norms and windows, it has larger heads in the layers with
//! full attention. The E models add per-layer embeddings and layers with shared KV, and the large
//! ones use keys as values, and experts beside the dense block.

mod layers;
mod per_layer_inputs;

use rushlight_kernels::{Activation, Heads, Pairing, Rotated, Write};
use rushlight_plan::Role::Ordinary;
use rushlight_plan::{Columns, Op, Result, Slot};
use serde_json::json;

use self::layers::Layer;
use self::per_layer_inputs::PerLayerInputs;
use super::builder::Builder;
use super::decoder::{self, Branch, Decoder, HIDDEN, SCALE, WINDOW};
use super::experts::{self, EXPERT_INNER, ExpertNames};
use super::gemma::{self, AFTER_ATTENTION, AFTER_FFN, BEFORE_FFN, LOCAL_BASE};
use super::names::{ATTENTION_NORM, FFN, KEY, KEY_NORM, Name, QKV, QUERY, QUERY_NORM, VALUE};
use super::{rope, text_model};
use crate::ModelPlan;
use crate::config::{Config, Key};

const LAYER_SCALE: Name = Name::new("layer_output_scale", "layer_scalar");
const EXPERTS: ExpertNames = ExpertNames { router: "router.proj", experts: "experts" };
const ROUTER_NORM: Name = Name::new("ffn_gate_inp.scale", "router.scale");
const EXPERT_SCALES: Name = Name::new("ffn_down_exps.scale", "router.per_expert_scale");
const AFTER_DENSE: Name = Name::new("post_ffw_norm_1", "post_feedforward_layernorm_1");
const BEFORE_EXPERTS: Name = Name::new("pre_ffw_norm_2", "pre_feedforward_layernorm_2");
const AFTER_EXPERTS: Name = Name::new("post_ffw_norm_2", "post_feedforward_layernorm_2");

const HAS_EXPERTS: Key = Key("", "enable_moe_block");
const LOCAL_ROTATED: Key = Key("rope.dimension_count_swa", "");

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let config = with_defaults(text_model::unwrap(config, &mut b));
    config.only(Key("", "hidden_activation"), "gelu_pytorch_tanh")?;
    let (layers, hidden) = (layers::read(&config, &mut b)?, config.require(HIDDEN, Config::size)?);
    let mut d = Decoder::new(&config, b, layers.full_heads, (hidden as f32).sqrt())?;
    d.attention_scale = config.positive(SCALE)?.unwrap_or(1.0);
    // Layers with shared KV write no cache, so only the tokens that want logits go through them.
    d.last_cached_layer = layers.with_own_kv - 1;
    let ([global, local], local_dim) = (gemma::rope_settings(&config), layers.window_dim);
    config.only(LOCAL_ROTATED, local_dim)?;
    d.ropes.push(rope::proportional(&global, &mut d.b, layers.full_heads.dim, Pairing::Halves)?);
    d.ropes.push(rope::whole(&local, &mut d.b, local_dim, Pairing::Halves)?);
    d.b.state(LOCAL_BASE, rope::base(&local)?);
    d.b.state(LOCAL_ROTATED, local_dim);
    let inputs = PerLayerInputs::compute(&mut d)?;

    for (index, layer) in layers.all.iter().enumerate() {
        d.heads = layer.heads;
        d.norm(ATTENTION_NORM.at(index))?;
        let attention = match layer.kv_source {
            Some(source) => attend_to_shared(&mut d, index, layer, source)?,
            None => attend(&mut d, index, layer)?,
        };
        d.add_normed(attention, AFTER_ATTENTION.at(index))?;

        d.norm(BEFORE_FFN.at(index))?;
        let dense = d.gated(FFN, index, layer.inner, Activation::Gelu)?;
        if config.flag(HAS_EXPERTS)?.unwrap_or(d.b.peek(EXPERTS.router(index)).is_some()) {
            add_with_experts(&mut d, index, dense)?;
        } else {
            d.add_normed(dense, AFTER_FFN.at(index))?;
        }
        inputs.iter().try_for_each(|inputs| inputs.add_to_layer(&mut d, index))?;
        if d.b.peek(LAYER_SCALE.at(index)).is_some() {
            let factor = d.b.vector(LAYER_SCALE.at(index), 1)?[0];
            d.b.push(Op::Scale { slot: d.x, factor });
        }
    }
    let cap = gemma::logit_cap(&config, &mut d.b)?;
    d.finish(cap)
}

/// Fills in what transformers takes for the settings that `config.json` leaves out.
fn with_defaults(mut config: Config) -> Config {
    for (key, value) in [
        (HIDDEN, 2304),
        (decoder::INNER, 9216),
        (decoder::LAYERS, 30),
        (decoder::HEADS, 8),
        (decoder::KV_HEADS, 4),
        (decoder::HEAD_SIZE, 256),
        (decoder::CONTEXT, 131_072),
        (WINDOW, if config.architecture.contains("unified") { 1024 } else { 512 }),
    ] {
        config.assume(key, value);
    }
    if config.get(HAS_EXPERTS).is_some() && config.get(EXPERT_INNER).is_none() {
        config.set(EXPERT_INNER, config.get(Key("", "expert_intermediate_size")).cloned());
    }
    config.assume(decoder::TIED, true);
    let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25});
    config.assume(Key("", "rope_parameters"), json!({"full_attention": full}));
    config
}

/// Attention in a layer that has its own keys and values.
fn attend(d: &mut Decoder<'_, '_>, index: usize, layer: &Layer) -> Result<Branch> {
    let (Heads { queries: count, kv, dim, .. }, hidden) = (layer.heads, d.sizes.hidden);
    let (queries, keys) = (count * dim, kv * dim);
    // The slot of the queries, and the one that ends with the keys and values.
    let (query_slot, kv_slot) = if layer.keys_as_values {
        let mut take = |name: Name<'_>, rows| d.b.take(name.at(index), &[rows, hidden], Ordinary);
        let parts = [take(QUERY, queries)?, take(KEY, keys)?];
        let both = d.linear(d.normed, parts, "queries and keys");
        (both, d.copy(Columns::strided(both, queries, keys, 2, 0), "keys twice"))
    } else {
        let qkv = d.qkv(index)?;
        (qkv, qkv)
    };
    let start = d.b.width(kv_slot) - 2 * keys;
    prepare_queries(d, query_slot, index, layer)?;
    d.norm_columns(kv_slot, start..start + keys, KEY_NORM.at(index), dim)?;
    let parts = Rotated { start, count: kv, stride: dim };
    d.b.push(Op::Rope { slot: kv_slot, parts, rope: layer.rope() });
    // Values are normalized too, with no weight.
    let (columns, weight) = (start + keys..start + 2 * keys, vec![1.0; dim]);
    d.b.push(Op::HeadNorm { slot: kv_slot, columns, weight, epsilon: d.epsilon });
    let attended = d.attend_rotated([query_slot, kv_slot], index, layer.rope(), layer.window);
    d.attention_out(attended, index)
}

/// Attention to the keys and values of an earlier layer.
fn attend_to_shared(
    d: &mut Decoder<'_, '_>,
    index: usize,
    layer: &Layer,
    source: usize,
) -> Result<Branch> {
    let (width, keys) = (layer.heads.queries * layer.heads.dim, layer.heads.kv * layer.heads.dim);
    // Some checkpoints have tensors for this layer's keys and values, which nothing reads.
    [KEY, VALUE, KEY_NORM].into_iter().for_each(|name| d.b.ignore(name.at(index)));
    let queries = if d.b.peek(QKV.at(index)).is_some() {
        let parts = [(QUERY, width), (KEY, keys), (VALUE, keys)];
        let [weight, ..] = d.b.take_fused(QKV.at(index), parts, d.sizes.hidden)?;
        d.linear(d.normed, [weight], "queries")
    } else {
        d.project(d.normed, QUERY.at(index), "queries", width)?
    };
    prepare_queries(d, queries, index, layer)?;
    let out = d.b.slot("attended", width);
    let cache = d.b.share_cache(index, source);
    d.b.push(Op::Attention {
        queries,
        kv: None,
        cache,
        scale: d.attention_scale,
        sinks: Vec::new(),
        out,
    });
    d.attention_out(out, index)
}

/// Normalizes and rotates the queries at the start of a slot.
fn prepare_queries(d: &mut Decoder<'_, '_>, slot: Slot, index: usize, layer: &Layer) -> Result<()> {
    let Heads { queries: count, dim, .. } = layer.heads;
    d.norm_columns(slot, 0..count * dim, QUERY_NORM.at(index), dim)?;
    d.b.push(Op::Rope {
        slot,
        parts: Rotated { start: 0, count, stride: dim },
        rope: layer.rope(),
    });
    Ok(())
}

/// Adds the `dense` block and the experts to the residual stream. Each has a norm of its own, and
/// their sum has another.
fn add_with_experts(d: &mut Decoder<'_, '_>, index: usize, dense: Branch) -> Result<()> {
    let hidden = d.sizes.hidden;
    let [part, sum] = ["feed-forward part", "feed-forward sum"].map(|name| d.b.slot(name, hidden));
    d.b.push(Op::Linear {
        input: dense.input,
        parts: dense.weights,
        out: part,
        write: Write::Replace,
    });
    d.norm_into(AFTER_DENSE.at(index), part, sum, Write::Replace)?;

    let (count, used) = (Key("expert_count", "num_experts"), Key(experts::USED.0, "top_k_experts"));
    let mut routing = experts::routing(d.config, count, used)?;
    let mut parameter = |name: Name<'_>, len: usize| -> Result<Vec<f32>> {
        let values = d.b.parameter(name.at(index), &[len])?;
        d.b.state_parameter(name.at(index), &[len], values.clone());
        Ok(values)
    };
    (routing.normalize, routing.expert_scales) =
        (true, Some(parameter(EXPERT_SCALES, routing.experts)?));
    let weight =
        parameter(ROUTER_NORM, hidden)?.iter().map(|x| x / (hidden as f32).sqrt()).collect();
    d.b.push(Op::RmsNorm {
        input: d.x,
        weight,
        epsilon: d.epsilon,
        out: d.normed,
        write: Write::Replace,
    });
    let scores = d.route(EXPERTS, index, routing.experts)?;

    d.norm(BEFORE_EXPERTS.at(index))?;
    d.run_experts(EXPERTS, index, (scores, routing), Activation::Gelu, (part, Write::Replace))?;
    d.norm_into(AFTER_EXPERTS.at(index), part, sum, Write::Add)?;
    d.norm_into(AFTER_FFN.at(index), sum, d.x, Write::Add)
}
