//! The names of tensors that several architectures have.

use rushlight_plan::{Dialect, Place};

/// A tensor's name in GGUF and in transformers, without `.weight`, and the layer that it is in.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    pub gguf: &'a str,
    pub transformers: &'a str,
    pub layer: Option<usize>,
}

impl<'a> Name<'a> {
    pub const fn new(gguf: &'a str, transformers: &'a str) -> Self {
        Self { gguf, transformers, layer: None }
    }

    pub fn at(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }

    pub fn spell(self, dialect: Dialect) -> String {
        match (dialect, self.layer) {
            (Dialect::Gguf, None) => self.gguf.into(),
            (Dialect::Gguf, Some(layer)) => format!("blk.{layer}.{}", self.gguf),
            (Dialect::Transformers, None) => self.transformers.into(),
            (Dialect::Transformers, Some(layer)) => {
                format!("model.layers.{layer}.{}", self.transformers)
            }
        }
    }

    /// The rows from `first` on of a tensor of this name and shape.
    pub fn place(self, dialect: Dialect, shape: &[usize], first: usize) -> Place {
        Place { tensor: self.spell(dialect), shape: shape.to_vec(), first, ..Place::default() }
    }
}

pub(super) const EMBEDDING: Name = Name::new("token_embd", "model.embed_tokens");
pub(super) const PER_LAYER_EMBEDDING: Name =
    Name::new("per_layer_token_embd", "model.embed_tokens_per_layer");
pub(super) const ATTENTION_NORM: Name = Name::new("attn_norm", "input_layernorm");
pub(super) const QUERY: Name = Name::new("attn_q", "self_attn.q_proj");
pub(crate) const KEY: Name = Name::new("attn_k", "self_attn.k_proj");
pub(crate) const VALUE: Name = Name::new("attn_v", "self_attn.v_proj");
/// Those three in one tensor.
pub(super) const QKV: Name = Name::new("attn_qkv", "self_attn.qkv_proj");
pub(super) const QUERY_NORM: Name = Name::new("attn_q_norm", "self_attn.q_norm");
pub(super) const KEY_NORM: Name = Name::new("attn_k_norm", "self_attn.k_norm");
pub(super) const ATTENTION_OUT: Name = Name::new("attn_output", "self_attn.o_proj");
pub(super) const FFN_NORM: Name = Name::new("ffn_norm", "post_attention_layernorm");
/// The gate, the up projection and the down projection.
pub(super) const FFN: [Name; 3] = [
    Name::new("ffn_gate", "mlp.gate_proj"),
    Name::new("ffn_up", "mlp.up_proj"),
    Name::new("ffn_down", "mlp.down_proj"),
];
pub(super) const FINAL_NORM: Name = Name::new("output_norm", "model.norm");
pub(crate) const CLASSIFIER: Name = Name::new("output", "lm_head");

/// Whether a tensor, named in either dialect, is a table of embeddings.
pub(crate) fn is_table(name: &str) -> bool {
    [EMBEDDING, PER_LAYER_EMBEDDING]
        .iter()
        .any(|table| [table.gguf, table.transformers].contains(&name))
}
