//! Nomic BERT: BERT with RoPE in place of learned positions, and a gated feed-forward block.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, EncoderLayer, Result};

use super::{ACTIVATION, EPSILON, EncoderBuilder, TABLE, bert};
use crate::ModelPlan;
use crate::arch::builder::Builder;
use crate::arch::decoder::{CONTEXT, HEADS, HIDDEN, INNER, LAYERS};
use crate::arch::names::Name;
use crate::arch::rope;
use crate::config::{Config, Key};

const EMBEDDING_NORM: Name = Name::new("token_embd_norm", "emb_ln");
const QKV: Name = Name::new("attn_qkv", "attn.Wqkv");
const ATTENTION_OUT: Name = Name::new("attn_output", "attn.out_proj");
const ATTENTION_NORM: Name = Name::new("attn_output_norm", "norm1");
const GATE_AND_UP: [Name; 2] = [Name::new("ffn_gate", "mlp.fc12"), Name::new("ffn_up", "mlp.fc11")];
const DOWN: Name = Name::new("ffn_down", "mlp.fc2");
const FFN_NORM: Name = Name::new("layer_output_norm", "norm2");

pub(in crate::arch) fn plan(config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    let config = with_usual_names(config)?;
    let mut e = EncoderBuilder::new(&config, b, "encoder.layers.")?;
    let activation = e.activation(ACTIVATION, Activation::Silu)?;
    let mut encoder = e.embeddings(TABLE, EMBEDDING_NORM, activation)?;
    e.ropes.push(rope::whole(&config, &mut e.b, e.sizes.heads.dim, Pairing::Halves)?);
    let (hidden, inner, context) = (e.sizes.hidden, e.inner, e.sizes.context);
    encoder.layers = e.layers(|e, layer| {
        Ok(EncoderLayer {
            qkv: e.projection(QKV.at(layer), 3, hidden)?,
            rope: Some(0),
            reach: None,
            attention_out: e.projection(ATTENTION_OUT.at(layer), 1, hidden)?,
            attention_norm: Some(e.norm(ATTENTION_NORM.at(layer))?),
            up: e.projections(&GATE_AND_UP, layer, inner)?,
            down: e.down(DOWN, layer)?,
            feed_forward_norm: e.norm(FFN_NORM.at(layer))?,
        })
    })?;
    bert::classify(&mut e)?;
    let mut planned = e.finish(encoder)?;
    if config.get(Key("", "rotary_scaling_factor")).is_some() {
        planned.limit_context(context, "its RoPE depends on the text's length");
    }
    Ok(planned)
}

/// Nomic's own code, which its checkpoints were saved by, has other names than transformers.
fn with_usual_names(mut config: Config) -> Result<Config> {
    if config.dialect == Dialect::Gguf {
        return Ok(config);
    }
    for (key, own_name, default) in [
        (LAYERS, "n_layer", 12.into()),
        (HIDDEN, "n_embd", 768.into()),
        (HEADS, "n_head", 12.into()),
        (INNER, "n_inner", 3072.into()),
        (CONTEXT, "max_trained_positions", 2048.into()),
        (EPSILON, "layer_norm_epsilon", 1e-12.into()),
        (ACTIVATION, "activation_function", "silu".into()),
        (rope::BASE, "rotary_emb_base", 1000.into()),
    ] {
        let value = config.get(Key("", own_name)).cloned().unwrap_or(default);
        config.assume(key, value);
    }
    for flag in ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"] {
        config.only(Key("", flag), false)?;
    }
    config.only(Key("", "rotary_emb_fraction"), 1)?;
    config.only(Key("", "moe_every_n_layers"), 0)?;
    config.absent(Key("", "rotary_emb_scale_base"))?;
    // Dynamic scaling changes nothing within the trained context, which is then the limit.
    if config.get(Key("", "rope_parameters.rope_type")).is_some_and(|kind| kind == "dynamic") {
        let base = rope::base(&config)?;
        config.set(rope::BASE, Some(base.into()));
        config.set(Key("", "rope_parameters"), None);
        config.set(Key("", "rotary_scaling_factor"), Some(true.into()));
    }
    Ok(config)
}
