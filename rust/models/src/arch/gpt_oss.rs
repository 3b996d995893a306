//! gpt-oss: attention with a sink in each head and a window in every other layer, and experts with
//! biases and a clamped SwiGLU, which are published in MXFP4.

use rushlight_kernels::{Activation, Format, Pairing, Write};
use rushlight_plan::{Dialect, Result, Role, Weight, refuse};
use serde_json::{Value, json};

use super::builder::Builder;
use super::decoder::{self, Decoder, INNER, WINDOW, grouped_heads};
use super::experts::{self, DOWNS, ExpertNames, GATES, UPS};
use super::names::{ATTENTION_NORM, Name};
use super::{interleaved, rope};
use crate::ModelPlan;
use crate::config::{Config, Key};

const SINKS: Name = Name::new("attn_sinks", "self_attn.sinks");
const FFN_NORM: Name = Name::new("post_attention_norm", "post_attention_layernorm");
const EXPERTS: ExpertNames = ExpertNames { router: "mlp.router", experts: "mlp.experts" };

const EXPERT_COUNT: Key = Key("expert_count", "num_local_experts");
const PATTERN: Key = Key("attention.sliding_window_pattern", "");
const TRUNCATE: Key = Key("rope.scaling.yarn_truncate", "");

pub(super) fn plan(config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let config = with_defaults(config);
    if config.get(Key("rope.freq_base_swa", "")).is_some() {
        config.only(Key("rope.freq_base_swa", ""), config.get(rope::BASE).cloned())?;
    }
    config.absent(Key("swiglu_clamp_exp", ""))?;
    config.only(Key(experts::NORMALIZE.0, ""), true)?;
    let alpha = config.positive(Key("", "swiglu_alpha"))?.unwrap_or(1.702);
    let limit = config.positive(Key("", "swiglu_limit"))?.unwrap_or(7.0);
    b.record("swiglu_alpha and swiglu_limit", &[alpha, limit]);
    let mut routing = experts::routing(&config, EXPERT_COUNT, experts::USED)?;
    // A softmax of the chosen scores is the softmax of all, normalized.
    routing.normalize = true;
    config.only(Key("expert_weights_scale", ""), 1)?;

    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    d.ropes.push(rope::whole(&config, &mut d.b, heads.dim, Pairing::Halves)?);
    // Unless RoPE has said otherwise. See `with_defaults` for what no key would mean.
    d.b.state(TRUNCATE, true);
    let (window, mut pattern) = (config.size_or_zero(WINDOW)?, Vec::new());
    for layer in 0..d.sizes.layers {
        pattern.push(has_window(&config, layer)?);
        if pattern[layer] && window.is_none() {
            refuse!("layer {layer} has a window, but {} gives no size", config.name(WINDOW));
        }
        d.norm(ATTENTION_NORM.at(layer))?;
        let qkv = d.qkv(layer)?;
        d.sinks = d.b.vector(SINKS.at(layer), heads.queries)?;
        let attention = d.attend(qkv, layer, 0, window.filter(|_| pattern[layer]))?;
        d.add(attention);

        d.norm(FFN_NORM.at(layer))?;
        let scores = d.route(EXPERTS, layer, routing.experts)?;
        let weights = expert_weights(&mut d, layer, routing.experts)?;
        let (activation, out) = (Activation::ClampedSwish { alpha, limit }, (d.x, Write::Add));
        d.run_given_experts(weights, layer, (scores, routing.clone()), activation, out)?;
    }
    d.b.state(WINDOW, window.unwrap_or(0));
    d.b.state(PATTERN, pattern);
    d.finish(None)
}

/// Fills in what transformers takes for the settings that `config.json` leaves out.
fn with_defaults(mut config: Config) -> Config {
    if let Some(count) = config.get(Key("", "num_experts")).cloned() {
        config.set(EXPERT_COUNT, Some(count));
    }
    for (key, value) in [
        (decoder::LAYERS, 36),
        (decoder::HIDDEN, 2880),
        (INNER, 2880),
        (decoder::HEADS, 64),
        (decoder::KV_HEADS, 8),
        (decoder::HEAD_SIZE, 64),
        (decoder::CONTEXT, 131_072),
        (WINDOW, 128),
        (EXPERT_COUNT, 128),
        (experts::USED, 4),
        (rope::BASE, 150_000),
    ] {
        config.assume(key, value);
    }
    config.assume(decoder::EPSILON, 1e-5);
    let scalings = ["rope_parameters", "rope_scaling"].map(|name| Key("", name));
    if config.dialect == Dialect::Gguf {
        // The published files are older than this key, and their models were trained without
        // truncation. Elsewhere no key means what it does in other architectures.
        let is =
            |key, number: f64| config.get(Key(key, "")).and_then(Value::as_f64) == Some(number);
        if is("rope.scaling.factor", 32.0) && is("rope.scaling.original_context_length", 4096.0) {
            config.values.entry(config.name(TRUNCATE)).or_insert(Value::Bool(false));
        }
    } else if scalings.iter().all(|&key| config.get(key).is_none()) {
        let yarn = json!({
            "rope_type": "yarn",
            "factor": 32,
            "truncate": false,
            "original_max_position_embeddings": 4096,
        });
        config.set(scalings[0], Some(yarn));
    }
    config
}

fn has_window(config: &Config, layer: usize) -> Result<bool> {
    if let Some(listed) = decoder::is_listed_as_sliding(config, layer)? {
        return Ok(listed);
    } else if config.get(PATTERN).is_some_and(Value::is_array) {
        return Ok(config.layer_flag(PATTERN, layer)? == Some(true));
    }
    // Otherwise GGUF gives the distance between layers with full attention, and 0 means none.
    Ok(!(layer + 1).is_multiple_of(config.count(PATTERN)?.unwrap_or(2)))
}

/// Each expert's gate, up and down projection, with their biases.
fn expert_weights(d: &mut Decoder<'_, '_>, layer: usize, count: usize) -> Result<Vec<[Weight; 3]>> {
    let mut all = if d.config.dialect == Dialect::Gguf {
        let mut all = d.expert_weights(EXPERTS.experts, layer, count)?;
        for (index, stack) in [GATES, UPS, DOWNS].into_iter().enumerate() {
            let (name, rows) = (format!("{}.bias", stack.gguf), all[0][index].shape.rows);
            let biases = d.b.parameter(Name::new(&name, "").at(layer), &[count, rows])?;
            for (three, bias) in all.iter_mut().zip(biases.chunks_exact(rows)) {
                three[index].bias = Some(bias.to_vec());
            }
        }
        all
    } else {
        let (hidden, inner) = (d.sizes.hidden, d.config.require(INNER, Config::size)?);
        d.b.check_room_for(3 * count)?;
        let [both, down] = ["gate_up", "down"].map(|it| format!("{}.{it}_proj", EXPERTS.experts));
        let pairs = interleaved::take(&mut d.b, (&both, layer), [count, inner, hidden])?;
        let downs = interleaved::take(&mut d.b, (&down, layer), [count, hidden, inner])?;
        pairs.into_iter().zip(downs).map(|([gate, up], [down])| [gate, up, down]).collect()
    };
    all.iter_mut().for_each(|[_, _, down]| down.role = Role::Sensitive { layer });
    for weight in all.iter_mut().flatten().filter(|it| it.shape.format == Format::MXFP4) {
        weight.role = Role::TrainedQuantized;
    }
    Ok(all)
}
