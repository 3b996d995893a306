//! ModernBERT: pre-LN, a gated feed-forward block, RoPE, and a window in two layers of three.

use rushlight_kernels::{Activation, Pairing};
use rushlight_plan::{Dialect, EncoderLayer, HeadLayer, Pooling, Result, refuse};

use super::{EPSILON, EncoderBuilder};
use crate::ModelPlan;
use crate::arch::builder::Builder;
use crate::arch::decoder::{CONTEXT, HEADS, HIDDEN, INNER, LAYERS, is_listed_as_sliding};
use crate::arch::names::Name;
use crate::arch::{classifier, decoder, rope};
use crate::config::{Config, Key};

/// The width of the window, which reaches half as far to each side.
const WINDOW: Key = Key("attention.sliding_window", "local_attention");
const PERIOD: Key = Key("attention.sliding_window_pattern", "global_attn_every_n_layers");
const GLOBAL_BASE: Key = Key("rope.freq_base", "global_rope_theta");
const LOCAL_BASE: Key = Key("rope.freq_base_swa", "local_rope_theta");
const ACTIVATION: Key = Key("hidden_activation", "hidden_activation");
const HEAD_POOLING: Key = Key("classifier.pooling_type", "classifier_pooling");
const HEAD_ACTIVATION: Key = Key("classifier.activation", "classifier_activation");

const TABLE: Name = Name::new("token_embd", "embeddings.tok_embeddings");
const EMBEDDING_NORM: Name = Name::new("token_embd_norm", "embeddings.norm");
const ATTENTION_NORM: Name = Name::new("attn_norm", "attn_norm");
const QKV: Name = Name::new("attn_qkv", "attn.Wqkv");
const ATTENTION_OUT: Name = Name::new("attn_output", "attn.Wo");
const FFN_NORM: Name = Name::new("ffn_norm", "mlp_norm");
const GATE_AND_UP: Name = Name::new("ffn_up", "mlp.Wi");
const DOWN: Name = Name::new("ffn_down", "mlp.Wo");
const FINAL_NORM: Name = Name::new("output_norm", "final_norm");
const HEAD_DENSE: Name = Name::new("cls", "head.dense");
const HEAD_NORM: Name = Name::new("cls.norm", "head.norm");

pub(in crate::arch) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    for (key, size) in
        [(LAYERS, 22), (HIDDEN, 768), (HEADS, 12), (INNER, 1152), (CONTEXT, 8192), (WINDOW, 128)]
    {
        config.assume(key, size);
    }
    // `config.json` may have BERT's name for this too, which transformers doesn't read.
    let stated = config.positive(Key(EPSILON.0, "norm_eps"))?;
    // Without that name, llama.cpp's converter takes it for the epsilon of an RMS norm.
    let epsilon = stated.or(config.positive(Key(decoder::EPSILON.0, ""))?).unwrap_or(1e-5);
    config.set(EPSILON, Some(epsilon.into()));
    let mut e = EncoderBuilder::new(&config, b, "layers.")?;
    let activation = e.activation(ACTIVATION, Activation::ExactGelu)?;
    let mut encoder = e.embeddings(TABLE, EMBEDDING_NORM, activation)?;
    add_ropes(&mut e)?;
    let window = config.size_or_zero(WINDOW)?;
    window.iter().for_each(|&window| e.b.state(WINDOW, window));

    let (hidden, inner) = (e.sizes.hidden, e.inner);
    encoder.layers = e.layers(|e, layer| {
        let reach = window.map(|width| width / 2);
        let reach = if is_local(e.config, layer)? { reach } else { None };
        Ok(EncoderLayer {
            qkv: e.projection(QKV.at(layer), 3, hidden)?,
            rope: Some(usize::from(reach.is_some())),
            reach,
            attention_out: e.projection(ATTENTION_OUT.at(layer), 1, hidden)?,
            // The embeddings' norm serves the first layer.
            attention_norm: (layer > 0).then(|| e.norm(ATTENTION_NORM.at(layer))).transpose()?,
            up: e.projection(GATE_AND_UP.at(layer), 2, inner)?,
            down: e.down(DOWN, layer)?,
            feed_forward_norm: e.norm(FFN_NORM.at(layer))?,
        })
    })?;
    e.b.state(PERIOD, Vec::from_iter(encoder.layers.iter().map(|layer| layer.reach.is_some())));
    encoder.is_pre_norm = true;
    encoder.final_norm = Some(e.norm(FINAL_NORM)?);
    classify(&mut e)?;
    e.finish(encoder)
}

fn is_local(config: &Config, layer: usize) -> Result<bool> {
    if let Some(is_listed) = is_listed_as_sliding(config, layer)? {
        return Ok(is_listed);
    } else if config.get(PERIOD).is_some_and(|pattern| pattern.is_array()) {
        return Ok(config.layer_flag(PERIOD, layer)? == Some(true));
    }
    Ok(!layer.is_multiple_of(config.size(PERIOD)?.unwrap_or(3)))
}

/// Adds the RoPE of the layers with full attention, and then that of the others.
fn add_ropes(e: &mut EncoderBuilder<'_, '_>) -> Result<()> {
    let config = e.config;
    for (kind, base, usual) in
        [("full_attention", GLOBAL_BASE, 160_000), ("sliding_attention", LOCAL_BASE, 10_000)]
    {
        let mut own = config.clone();
        let parameters = config.get(Key("", &format!("rope_parameters.{kind}"))).cloned();
        own.set(Key("", "rope_parameters"), parameters);
        own.set(rope::BASE, Some(config.get(base).cloned().unwrap_or(usual.into())));
        e.b.state(base, rope::base(&own)?);
        e.ropes.push(rope::whole(&own, &mut e.b, e.sizes.heads.dim, Pairing::Halves)?);
    }
    Ok(())
}

/// Takes the head of a cross-encoder, if this is one.
fn classify(e: &mut EncoderBuilder<'_, '_>) -> Result<()> {
    if e.b.peek(classifier::OUTPUT).is_none() {
        // A masked language model has the same layers before its own output.
        let is_head = |name: &str| name.starts_with("head.") || name.starts_with("cls.");
        e.b.rename(|name| (!is_head(name)).then(|| name.to_owned()));
        return Ok(());
    }
    let pooling = match (e.config.get(HEAD_POOLING), e.config.dialect) {
        (None, Dialect::Transformers) => Pooling::Cls,
        (None, Dialect::Gguf) => Pooling::Mean,
        (Some(mode), _) if *mode == "cls" || *mode == 2 => Pooling::Cls,
        (Some(mode), _) if *mode == "mean" || *mode == 1 => Pooling::Mean,
        (Some(mode), _) => refuse!(
            "the setting {} is {mode}, but only cls and mean are supported",
            e.config.name(HEAD_POOLING)
        ),
    };
    e.b.state(HEAD_POOLING, if pooling == Pooling::Cls { 2_usize } else { 1 });
    let hidden = e.sizes.hidden;
    let layers = vec![
        classifier::dense(&mut e.b, HEAD_DENSE, [hidden, hidden])?,
        HeadLayer::Activation(e.activation(HEAD_ACTIVATION, Activation::ExactGelu)?),
        HeadLayer::Norm(e.norm(HEAD_NORM)?),
    ];
    classifier::finish(&mut e.b, pooling, layers, hidden)
}
