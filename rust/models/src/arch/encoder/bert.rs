//! BERT, and RoBERTa and XLM-RoBERTa, which differ from it only in how they count positions.

use rushlight_kernels::Activation;
use rushlight_plan::{Dialect, EncoderLayer, HeadLayer, Pooling, Result, refuse};

use super::{ACTIVATION, EMBEDDING_NORM, EncoderBuilder, TABLE};
use crate::ModelPlan;
use crate::arch::builder::Builder;
use crate::arch::classifier;
use crate::arch::decoder::{CONTEXT, HEADS, HIDDEN, INNER, LAYERS};
use crate::arch::names::Name;
use crate::config::{Config, Key};

const POSITIONS: Name = Name::new("position_embd.weight", "embeddings.position_embeddings.weight");
const QKV: [Name; 3] = [
    Name::new("attn_q", "attention.self.query"),
    Name::new("attn_k", "attention.self.key"),
    Name::new("attn_v", "attention.self.value"),
];
const FUSED_QKV: Name = Name::new("attn_qkv", "");
const ATTENTION_OUT: Name = Name::new("attn_output", "attention.output.dense");
const ATTENTION_NORM: Name = Name::new("attn_output_norm", "attention.output.LayerNorm");
const UP: Name = Name::new("ffn_up", "intermediate.dense");
const DOWN: Name = Name::new("ffn_down", "output.dense");
const FFN_NORM: Name = Name::new("layer_output_norm", "output.LayerNorm");
const POOLER: Name = Name::new("cls", "pooler.dense");

pub(in crate::arch) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    for (key, size) in [(LAYERS, 12), (HIDDEN, 768), (HEADS, 12), (INNER, 3072), (CONTEXT, 512)] {
        config.assume(key, size);
    }
    config.only(Key("", "position_embedding_type"), "absolute")?;
    let mut e = EncoderBuilder::new(&config, b, "encoder.layer.")?;
    let activation = e.activation(ACTIVATION, Activation::ExactGelu)?;
    let mut encoder = e.embeddings(TABLE, EMBEDDING_NORM, activation)?;

    // RoBERTa's first position is the one after its padding token's id. GGUF has only those in use.
    let rows = e.sizes.context;
    let unused = match config.architecture.as_str() {
        "bert" => 0,
        _ => config.count(Key("", "pad_token_id"))?.unwrap_or(1) + 1,
    };
    if unused >= rows {
        refuse!("max_position_embeddings is {rows}, which leaves no position after pad_token_id");
    }
    encoder.positions = e.table(POSITIONS, rows, unused)?;
    e.sizes.context = rows - unused;

    let (hidden, inner) = (e.sizes.hidden, e.inner);
    encoder.layers = e.layers(|e, layer| {
        Ok(EncoderLayer {
            qkv: match e.b.peek(FUSED_QKV.at(layer)) {
                Some(_) => e.projection(FUSED_QKV.at(layer), 3, hidden)?,
                None => e.projections(&QKV, layer, hidden)?,
            },
            rope: None,
            reach: None,
            attention_out: e.projection(ATTENTION_OUT.at(layer), 1, hidden)?,
            attention_norm: Some(e.norm(ATTENTION_NORM.at(layer))?),
            up: e.projection(UP.at(layer), 1, inner)?,
            down: e.down(DOWN, layer)?,
            feed_forward_norm: e.norm(FFN_NORM.at(layer))?,
        })
    })?;
    classify(&mut e)?;
    e.finish(encoder)
}

/// Takes the head of a cross-encoder, if this is one: a dense layer and `tanh` on the first token.
pub(super) fn classify(e: &mut EncoderBuilder<'_, '_>) -> Result<()> {
    let (b, hidden) = (&mut e.b, e.sizes.hidden);
    // RoBERTa's classifier has that layer itself, and doesn't use the pooler even if it is saved.
    if b.peek(Name::new("", "classifier.dense")).is_some() {
        b.rename(|name| {
            let renamed = name.replace("classifier.dense", POOLER.transformers);
            (!name.starts_with("pooler.")).then(|| renamed.replace(".out_proj", ""))
        });
    }
    if b.peek(classifier::OUTPUT).is_none() {
        b.rename(|name| (!name.starts_with("pooler.")).then(|| name.to_owned()));
        return Ok(());
    }
    let mut layers = Vec::new();
    if e.config.dialect == Dialect::Gguf && b.peek(POOLER).is_none() {
        b.warnings.push(
            "this reranker lacks its pooler (cls.weight), which llama.cpp's converter drops, so \
             its scores aren't the original's; load that, or convert it with rushlight convert"
                .into(),
        );
    } else {
        layers.extend([classifier::dense(b, POOLER, [hidden, hidden])?, HeadLayer::Tanh]);
    }
    classifier::finish(b, Pooling::Cls, layers, hidden)
}
