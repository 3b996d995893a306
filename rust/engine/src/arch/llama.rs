//! Llama 1 to 3, and the many models of the same shape.

use rushlight_kernels::{Heads, Pairing, Write};

use super::builder::{Builder, Name};
use super::rope;
use crate::config::{Config, Dialect, Key};
use crate::error::refuse;
use crate::plan::Role::{Classifier, Ordinary, Sensitive};
use crate::plan::{Op, Plan, Rope, Sizes};
use crate::{Error, Result};

const EMBEDDING: Name = Name::new("token_embd", "model.embed_tokens");
const ATTENTION_NORM: Name = Name::new("attn_norm", "input_layernorm");
const QUERY: Name = Name::new("attn_q", "self_attn.q_proj");
const KEY: Name = Name::new("attn_k", "self_attn.k_proj");
const VALUE: Name = Name::new("attn_v", "self_attn.v_proj");
const ATTENTION_OUT: Name = Name::new("attn_output", "self_attn.o_proj");
const FFN_NORM: Name = Name::new("ffn_norm", "post_attention_layernorm");
const GATE: Name = Name::new("ffn_gate", "mlp.gate_proj");
const UP: Name = Name::new("ffn_up", "mlp.up_proj");
const DOWN: Name = Name::new("ffn_down", "mlp.down_proj");
const FINAL_NORM: Name = Name::new("output_norm", "model.norm");
const CLASSIFIER: Name = Name::new("output", "lm_head");

pub(super) fn plan(config: &Config, mut b: Builder<'_>) -> Result<Plan> {
    let sizes @ Sizes { layers, hidden, heads, vocabulary, .. } = sizes(config, &b)?;
    let inner = config.require(Key("feed_forward_length", "intermediate_size"), Config::size)?;
    let epsilon =
        config.positive(Key("attention.layer_norm_rms_epsilon", "rms_norm_eps"))?.unwrap_or(1e-6);
    let scale =
        config.positive(Key("attention.scale", ""))?.unwrap_or(1.0 / (heads.dim as f32).sqrt());
    b.record("norm epsilon", &[epsilon]);
    b.record("attention scale", &[scale]);
    config.only(Key("", "hidden_act"), "silu")?;
    config.only(Key("expert_count", "num_local_experts"), 0)?;
    config.only(Key("attention.causal", "is_causal"), true)?;

    let (query_width, kv_width) = (heads.queries * heads.dim, heads.kv * heads.dim);
    let [x, normed, qkv, attended, gated, logits] =
        [hidden, hidden, heads.qkv_width(), query_width, inner, vocabulary]
            .map(|width| b.slot(width));
    let norm = |b: &mut Builder<'_>, name| {
        let weight = b.vector(name, hidden)?;
        b.push(Op::RmsNorm { input: x, weight, epsilon, out: normed });
        Ok::<_, Error>(())
    };

    let table = b.matrix(EMBEDDING, vocabulary, hidden, Ordinary)?;
    b.push(Op::Embed { table, out: x });
    for layer in 0..layers {
        norm(&mut b, ATTENTION_NORM.at(layer))?;
        let parts = [
            (QUERY.at(layer), query_width, Ordinary),
            (KEY.at(layer), kv_width, Ordinary),
            (VALUE.at(layer), kv_width, Sensitive { layer }),
        ];
        let parts = b.matrices(&parts, hidden)?;
        b.push(Op::Linear { input: normed, parts, out: qkv, write: Write::Replace });
        b.push(Op::Rope { qkv });
        b.push(Op::Attention { qkv, layer, scale, out: attended });
        if layer + 1 == layers {
            b.push(Op::KeepOutputs { slots: vec![x, attended] });
        }
        let parts = b.matrices(&[(ATTENTION_OUT.at(layer), hidden, Ordinary)], query_width)?;
        b.push(Op::Linear { input: attended, parts, out: x, write: Write::Add });

        norm(&mut b, FFN_NORM.at(layer))?;
        let pair = b.matrices(&[GATE, UP].map(|name| (name.at(layer), inner, Ordinary)), hidden)?;
        b.push(Op::Gated { input: normed, gate: pair.start, out: gated });
        let parts = b.matrices(&[(DOWN.at(layer), hidden, Sensitive { layer })], inner)?;
        b.push(Op::Linear { input: gated, parts, out: x, write: Write::Add });
    }
    norm(&mut b, FINAL_NORM)?;
    // GGUF says that embeddings are tied by leaving the classifier out.
    let may_tie =
        config.flag(Key("", "tie_word_embeddings"))?.unwrap_or(config.dialect == Dialect::Gguf);
    let classifier = if may_tie && b.is_absent_or_copy(CLASSIFIER, table) {
        b.tie(table)
    } else {
        b.matrix(CLASSIFIER, vocabulary, hidden, Classifier)?
    };
    b.push(Op::Linear {
        input: normed,
        parts: classifier..classifier + 1,
        out: logits,
        write: Write::Replace,
    });

    // The converter to GGUF reorders the rows of queries and keys, so that pairs lie together.
    let pairing = if config.dialect == Dialect::Gguf { Pairing::Adjacent } else { Pairing::Halves };
    let frequencies = rope::frequencies(config, &mut b, heads.dim)?;
    b.finish(sizes, Rope { frequencies, pairing }, logits)
}

fn sizes(config: &Config, b: &Builder<'_>) -> Result<Sizes> {
    let hidden = config.require(Key("embedding_length", "hidden_size"), Config::size)?;
    let queries =
        config.require(Key("attention.head_count", "num_attention_heads"), Config::size)?;
    let kv = config.size(Key("attention.head_count_kv", "num_key_value_heads"))?.unwrap_or(queries);
    let dim = config.size(Key("attention.key_length", "head_dim"))?.unwrap_or(hidden / queries);
    config.only(Key("attention.value_length", ""), dim)?;
    if queries % kv != 0 {
        refuse!("{queries} attention heads can't be shared evenly among {kv} key and value heads");
    } else if dim == 0 || dim % 2 != 0 {
        refuse!("the head size is {dim}, but rotary embedding needs a positive even one");
    }
    Ok(Sizes {
        layers: config.require(Key("block_count", "num_hidden_layers"), Config::size)?,
        hidden,
        heads: Heads { queries, kv, dim },
        // If the table is missing or empty, taking it will say so.
        vocabulary: b
            .peek(EMBEDDING)
            .and_then(|table| table.shape.first())
            .map_or(1, |&rows| rows.max(1)),
        context: config.size(Key("context_length", "max_position_embeddings"))?.unwrap_or(2048),
    })
}
