//! GPT-2: learned positions, LayerNorm, and a feed-forward block without a gate.

use rushlight_kernels::{Activation, Shape, Write};
use rushlight_plan::Role::{Ordinary, Positions, Sensitive};
use rushlight_plan::{Columns, Dialect, Op, Result, Role, Weight, refuse};

use super::builder::Builder;
use super::decoder::{Branch, CONTEXT, Decoder, HEADS, HIDDEN, LAYERS, TIED, grouped_heads};
use super::interleaved;
use super::names::Name;
use crate::ModelPlan;
use crate::config::{Config, Key};

const INNER: Key = Key("feed_forward_length", "n_inner");
const EPSILON: Key = Key("attention.layer_norm_epsilon", "layer_norm_epsilon");
/// llama.cpp's GPT-2 has no such key, and always takes the tanh approximation.
const ACTIVATION: Key = Key("hidden_activation", "activation_function");
/// transformers takes the usual key of a size too, and prefers it. Then come GPT-2's own, and its default.
const SIZES: [(Key, &str, usize); 4] = [
    (LAYERS, "n_layer", 12),
    (HIDDEN, "n_embd", 768),
    (HEADS, "n_head", 12),
    (CONTEXT, "n_positions", 1024),
];

const POSITIONS: Name = Name::new("position_embd", "transformer.wpe");
const FINAL_NORM: Name = Name::new("output_norm", "transformer.ln_f");

pub(super) fn plan(mut config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    if config.dialect == Dialect::Transformers {
        read_sizes(&mut config)?;
        b.rename(tensor_name);
    }
    config.only(Key("", "add_cross_attention"), false)?;
    if config.rope.base.or(config.rope.scale).is_some() {
        refuse!("GPT-2 has learned positions and no RoPE, so RoPE's base and scale can't be set");
    }
    let heads = grouped_heads(&config)?;
    let mut d = Decoder::new(&config, b, heads, 1.0)?;
    (d.has_layer_norm, d.final_norm) = (true, FINAL_NORM);
    d.epsilon = config.positive(EPSILON)?.unwrap_or(1e-5);
    let (hidden, context) = (d.sizes.hidden, d.sizes.context);
    let inner = config.size(INNER)?.unwrap_or(4 * hidden);
    let activation = activation(&config, &mut d.b)?;
    let is_scaled = config.flag(Key("", "scale_attn_weights"))?.unwrap_or(true);
    let by_layer = config.flag(Key("", "scale_attn_by_inverse_layer_idx"))? == Some(true);
    let scale = if is_scaled { d.attention_scale } else { 1.0 };
    d.b.state(INNER, inner);
    d.b.state(EPSILON, d.epsilon);

    let table = d.b.matrix(POSITIONS, [context, hidden], Positions)?.start;
    d.b.push(Op::EmbedPositions { table, out: d.normed });
    d.b.push(Op::Copy { from: Columns::range(d.normed, 0..hidden), out: d.x, write: Write::Add });
    for layer in 0..d.sizes.layers {
        let spell = |gguf: &str, transformers: &str| {
            [format!("blk.{layer}.{gguf}"), format!("transformer.h.{layer}.{transformers}")]
        };
        let norm = |d: &mut Decoder<'_, '_>, [gguf, transformers]: [String; 2]| {
            d.norm(Name::new(&gguf, &transformers))
        };
        let sensitive = Sensitive { layer };

        norm(&mut d, spell("attn_norm", "ln_1"))?;
        let (width, attended) = (heads.qkv_width(), heads.queries * heads.dim);
        let all = conv1d(&mut d, spell("attn_qkv", "attn.c_attn"), [width, hidden], Ordinary)?;
        let first_value = width - heads.kv * heads.dim;
        let mut values = all.rows(first_value..width);
        values.role = sensitive;
        let qkv = d.linear(d.normed, [all.rows(0..first_value), values], "qkv");
        d.attention_scale = if by_layer { scale / (layer + 1) as f32 } else { scale };
        d.b.record("attention scale of each layer", &[d.attention_scale]);
        let input = d.attend_rotated([qkv, qkv], layer, 0, None);
        let out =
            conv1d(&mut d, spell("attn_output", "attn.c_proj"), [hidden, attended], Ordinary)?;
        let weights = d.b.add([out]);
        d.add(Branch { input, weights });

        norm(&mut d, spell("ffn_norm", "ln_2"))?;
        let up = conv1d(&mut d, spell("ffn_up", "mlp.c_fc"), [inner, hidden], Ordinary)?;
        let input = d.linear(d.normed, [up], "inner");
        d.b.push(Op::Activate { slot: input, activation });
        let down = conv1d(&mut d, spell("ffn_down", "mlp.c_proj"), [hidden, inner], sensitive)?;
        let weights = d.b.add([down]);
        d.add(Branch { input, weights });
    }
    let mut planned = d.finish(None)?;
    planned.plan.cache.has_learned_positions = true;
    planned.limit_context(context, "it has no embeddings of positions");
    Ok(planned)
}

fn read_sizes(config: &mut Config) -> Result<()> {
    config.assume(TIED, true);
    for (usual, own, default) in SIZES {
        let size = config.size(usual)?.or(config.size(Key("", own))?).unwrap_or(default);
        config.set(usual, Some(size.into()));
    }
    let [hidden, heads] = [HIDDEN, HEADS].map(|key| config.require(key, Config::size));
    if !hidden?.is_multiple_of(heads?) {
        refuse!("the setting n_embd must be a multiple of n_head");
    }
    Ok(())
}

/// The first checkpoints have no prefix, and store each layer's causal mask.
fn tensor_name(name: &str) -> Option<String> {
    match name.strip_prefix("transformer.").unwrap_or(name) {
        bare if bare.ends_with(".attn.bias") || bare.ends_with(".attn.masked_bias") => None,
        "wte.weight" => Some("model.embed_tokens.weight".into()),
        bare if bare.starts_with("lm_head.") => Some(bare.into()),
        bare => Some(format!("transformer.{bare}")),
    }
}

fn activation(config: &Config, b: &mut Builder<'_>) -> Result<Activation> {
    match config.text(ACTIVATION)? {
        None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Activation::Gelu),
        Some("gelu" | "gelu_python") => {
            b.record("exact GELU", &[1.0]);
            b.state(ACTIVATION, "gelu");
            Ok(Activation::ExactGelu)
        }
        Some(other) => {
            refuse!(
                "the setting {} is {other:?}, but only GELU is supported",
                config.name(ACTIVATION)
            )
        }
    }
}

/// Takes a matrix with its bias. transformers' `Conv1D` stores it transposed, and GGUF doesn't.
fn conv1d(
    d: &mut Decoder<'_, '_>,
    [gguf, transformers]: [String; 2],
    [rows, columns]: [usize; 2],
    role: Role,
) -> Result<Weight> {
    let (b, name) = (&mut d.b, Name::new(&gguf, &transformers));
    if d.config.dialect == Dialect::Gguf {
        return b.take(name, &[rows, columns], role);
    }
    let stored = format!("{transformers}.weight");
    let tensor =
        b.take_raw(Name::new("", &stored), &[columns, rows], rows.saturating_mul(columns))?;
    let shape = Shape { format: tensor.known_format()?, rows, columns };
    let mut weight =
        Weight::new(tensor.name.clone(), shape, interleaved::transposed_whole(tensor, shape));
    (weight.role, weight.bias) = (role, b.optional_vector(name, ".bias", rows)?);
    for dialect in [Dialect::Gguf, Dialect::Transformers] {
        *weight.place_mut(dialect) = name.place(dialect, &[rows, columns], 0);
    }
    Ok(weight)
}
