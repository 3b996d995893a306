//! A Gated DeltaNet layer: projections, a causal convolution, the gated delta rule, and a gated norm.
//!
//! llama.cpp's converter reorders the value heads, so that they take the key heads in turn. A model
//! runs in the order of its own file, and each weight's place says how the other order differs.

use rushlight_kernels::{Activation, DeltaShape, DeltaWeights};
use rushlight_plan::Role::{HighPrecision, Ordinary, Sensitive};
use rushlight_plan::{CacheKind, Columns, Dialect, Op, Order, Recurrence, Result, Weight, refuse};

use super::builder::Builder;
use super::decoder::{Branch, Decoder};
use super::names::Name;
use crate::config::{Config, Key};

const QKV: Name = Name::new("attn_qkv", "linear_attn.in_proj_qkv");
const GATE: Name = Name::new("attn_gate", "linear_attn.in_proj_z");
const BETA: Name = Name::new("ssm_beta", "linear_attn.in_proj_b");
const ALPHA: Name = Name::new("ssm_alpha", "linear_attn.in_proj_a");
/// Newer GGUF files have those four as two tensors.
const QKV_AND_GATE: Name = Name::new("attn_qkv_gate", "");
const BETA_AND_ALPHA: Name = Name::new("ssm_beta_alpha", "");
const OUT: Name = Name::new("ssm_out", "linear_attn.out_proj");
const NORM: Name = Name::new("ssm_norm", "linear_attn.norm");
const CONVOLUTION: Name = Name::new("ssm_conv1d.weight", "linear_attn.conv1d.weight");
/// transformers stores the logarithm of its negative.
const DECAY_RATE: Name = Name::new("ssm_a", "linear_attn.A_log");
const DECAY_BIAS: Name = Name::new("ssm_dt.bias", "linear_attn.dt_bias");

const TAPS: Key = Key("ssm.conv_kernel", "linear_conv_kernel_dim");
const KEY_DIM: Key = Key("ssm.state_size", "linear_key_head_dim");
const KEY_HEADS: Key = Key("ssm.group_count", "linear_num_key_heads");
const VALUE_HEADS: Key = Key("ssm.time_step_rank", "linear_num_value_heads");
const VALUE_DIM: Key = Key("", "linear_value_head_dim");
const VALUE_WIDTH: Key = Key("ssm.inner_size", "");

pub(super) fn shape(config: &Config, b: &mut Builder<'_>) -> Result<DeltaShape> {
    let mut config = config.clone();
    let usual = [(TAPS, 4), (KEY_DIM, 128), (KEY_HEADS, 16), (VALUE_HEADS, 32), (VALUE_DIM, 128)];
    usual.into_iter().for_each(|(key, value)| config.assume(key, value));
    let size = |key| config.require(key, Config::size);
    let (key_heads, value_heads) = (size(KEY_HEADS)?, size(VALUE_HEADS)?);
    let alternating = config.dialect == Dialect::Gguf;
    let width = if alternating { size(VALUE_WIDTH)? } else { value_heads * size(VALUE_DIM)? };
    if value_heads % key_heads != 0 || width % value_heads != 0 {
        refuse!(
            "the delta rule can't divide {width} values among {value_heads} value heads, and those among {key_heads} key heads"
        );
    }
    let (key_dim, taps) = (size(KEY_DIM)?, size(TAPS)?);
    let sizes = [
        (TAPS, taps),
        (KEY_DIM, key_dim),
        (KEY_HEADS, key_heads),
        (VALUE_HEADS, value_heads),
        (VALUE_WIDTH, width),
    ];
    sizes.into_iter().for_each(|(key, size)| b.state(key, size));
    b.record("delta rule", &sizes.map(|(_, size)| size as f32));
    Ok(DeltaShape {
        key_heads,
        value_heads,
        key_dim,
        value_dim: width / value_heads,
        taps,
        alternating,
    })
}

pub(super) fn layer(d: &mut Decoder<'_, '_>, layer: usize, shape: DeltaShape) -> Result<Branch> {
    let (hidden, width) = (d.sizes.hidden, shape.output_width());
    let projections = projections(d, layer, shape)?;
    let input = d.linear(d.normed, projections, "delta rule inputs");
    let weights = vectors(d, layer, shape)?;
    let cache = d.b.cache(CacheKind::Recurrent { values: shape.state_len() }, layer);
    let out = d.b.slot("delta rule outputs", width);
    d.b.push(Op::Recurrent {
        input,
        recurrence: Recurrence::DeltaRule(shape, weights),
        cache,
        out,
    });
    d.live_slots = vec![input];
    d.after_cache_write(layer, out);

    // Unlike the model's other norms, this one's weight has no offset of 1.
    let weight = d.b.vector(NORM.at(layer), shape.value_dim)?;
    d.b.push(Op::HeadNorm { slot: out, columns: 0..width, weight, epsilon: d.epsilon });
    let gates = Columns::range(input, shape.input_width()..shape.input_width() + width);
    d.b.push(Op::Gate { gates, activation: Activation::Silu, slot: out });

    let mut weight = d.b.take(OUT.at(layer), &[hidden, width], Ordinary)?;
    let (other, order) = other_order(d.config.dialect, shape, shape.value_dim);
    weight.place_mut(other).column_order = order;
    Ok(Branch { input: out, weights: d.b.add([weight]) })
}

/// The dialect that a model is not in, and how it orders value heads of `unit` rows each.
fn other_order(own: Dialect, shape: DeltaShape, unit: usize) -> (Dialect, Order) {
    let in_gguf = Order::Interleaved { group: shape.value_heads, runs: shape.key_heads, unit };
    match own {
        Dialect::Transformers => (Dialect::Gguf, in_gguf),
        Dialect::Gguf => (Dialect::Transformers, in_gguf.inverse()),
    }
}

/// Queries and keys, values, betas, alphas, and the gate of the output.
fn projections(d: &mut Decoder<'_, '_>, layer: usize, shape: DeltaShape) -> Result<[Weight; 5]> {
    let (hidden, channels, width) = (d.sizes.hidden, shape.channels(), shape.output_width());
    let mut take_pair = |fused: Name<'_>, parts: [(Name<'_>, usize); 2]| {
        if d.b.peek(fused.at(layer)).is_some() {
            return d.b.take_fused(fused.at(layer), parts, hidden);
        }
        let [first, second] =
            parts.map(|(name, rows)| d.b.take(name.at(layer), &[rows, hidden], Ordinary));
        Ok([first?, second?])
    };
    let [mut qkv, mut gate] = take_pair(QKV_AND_GATE, [(QKV, channels), (GATE, width)])?;
    let [mut beta, mut alpha] =
        take_pair(BETA_AND_ALPHA, [(BETA, shape.value_heads), (ALPHA, shape.value_heads)])?;
    qkv.role = Sensitive { layer };
    let (queries_and_keys, mut values) =
        (qkv.rows(0..channels - width), qkv.rows(channels - width..channels));
    // An error in a decay compounds from token to token, and these two matrices are tiny.
    (beta.role, alpha.role) = (HighPrecision, HighPrecision);

    let by_head = [
        (&mut values, shape.value_dim),
        (&mut gate, shape.value_dim),
        (&mut beta, 1),
        (&mut alpha, 1),
    ];
    for (weight, unit) in by_head {
        let (other, order) = other_order(d.config.dialect, shape, unit);
        weight.place_mut(other).order = order;
    }
    Ok([queries_and_keys, values, beta, alpha, gate])
}

fn vectors(d: &mut Decoder<'_, '_>, layer: usize, shape: DeltaShape) -> Result<DeltaWeights> {
    let (DeltaShape { value_heads, value_dim, taps, .. }, channels) = (shape, shape.channels());
    let dialect = d.config.dialect;
    let convolution = d.b.parameter(CONVOLUTION.at(layer), &[channels, taps])?;
    let decay_bias = d.b.parameter(DECAY_BIAS.at(layer), &[value_heads])?;
    let mut decay_rate = d.b.parameter(DECAY_RATE.at(layer), &[value_heads])?;
    if dialect == Dialect::Transformers {
        decay_rate.iter_mut().for_each(|rate| *rate = -f64::from(*rate).exp() as f32);
    }

    // Each of them ends with so many values for every value head.
    let in_gguf = |values: &[f32], unit: usize| {
        let (other, order) = other_order(dialect, shape, unit);
        let order = if other == Dialect::Gguf { order } else { Order::Same };
        let (start, heads) = values.split_at(values.len() - value_heads * unit);
        start.iter().copied().chain((0..heads.len()).map(|at| heads[order.source(at)])).collect()
    };
    d.b.state_parameter(
        CONVOLUTION.at(layer),
        &[channels, taps],
        in_gguf(&convolution, value_dim * taps),
    );
    d.b.state_parameter(DECAY_RATE.at(layer), &[value_heads], in_gguf(&decay_rate, 1));
    d.b.state_parameter(DECAY_BIAS.at(layer), &[value_heads], in_gguf(&decay_bias, 1));

    let by_tap = (0..taps).flat_map(|tap| convolution[tap..].iter().step_by(taps));
    Ok(DeltaWeights { convolution: by_tap.copied().collect(), decay_rate, decay_bias })
}
