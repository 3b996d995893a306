//! Encoders, and the steps that they have in common.

pub(super) mod bert;
pub(super) mod modern_bert;
pub(super) mod nomic_bert;

use std::ops::Range;

use rushlight_kernels::{Activation, Heads, LayerNorm};
use rushlight_plan::Role::{Lookup, Ordinary, Sensitive};
use rushlight_plan::{Dialect, Encoder, EncoderLayer, Result, Rope, Sizes, Slot, WeightId, refuse};

use super::builder::Builder;
use super::decoder::{
    CONTEXT, HEAD_SIZE, HEADS, HIDDEN, INNER, KV_HEADS, LAYERS, SCALE, VALUE_SIZE, check_head_size,
};
use super::names::Name;
use crate::ModelPlan;
use crate::config::{Config, Key};

/// The names of encoders in GGUF.
pub(super) const FAMILIES: [&str; 3] = ["bert", "modern-bert", "nomic-bert"];

const CAUSAL: Key = Key("attention.causal", "is_decoder");
const EPSILON: Key = Key("attention.layer_norm_epsilon", "layer_norm_eps");
const ACTIVATION: Key = Key("hidden_activation", "hidden_act");

const TABLE: Name = Name::new("token_embd", "embeddings.word_embeddings");
const EMBEDDING_NORM: Name = Name::new("token_embd_norm", "embeddings.LayerNorm");
const TOKEN_TYPES: Name =
    Name::new("token_types.weight", "embeddings.token_type_embeddings.weight");

/// What a checkpoint for a task calls its encoder.
const PREFIXES: [&str; 4] = ["bert.", "roberta.", "model.", "nomic_bert."];
/// Heads for single tokens, on which no embedding or score depends, and buffers of indices.
const UNUSED: [&str; 7] = [
    "cls.predictions.",
    "cls.seq_relationship.",
    "lm_head.",
    "decoder.",
    "qa_outputs.",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
];
/// The parts of a head that classifies whole texts, where a checkpoint has one.
const CLASSIFIER_PARTS: [&str; 3] = ["classifier.", "pooler.", "head."];

struct EncoderBuilder<'a, 'b> {
    config: &'a Config,
    b: Builder<'b>,
    sizes: Sizes,
    inner: usize,
    epsilon: f32,
    ropes: Vec<Rope>,
}

impl<'a, 'b> EncoderBuilder<'a, 'b> {
    /// Checks the sizes. `layers` is how transformers' names of a layer's tensors begin.
    fn new(config: &'a Config, mut b: Builder<'b>, layers: &str) -> Result<Self> {
        config.only(CAUSAL, false)?;
        config.only(Key("", "is_causal"), false)?;
        config.only(Key("", "add_cross_attention"), false)?;
        config.absent(SCALE)?;
        if config.dialect == Dialect::Transformers {
            let classifies = super::classifier::is_for_sequences(config)?;
            b.rename(|name| plain_name(name, layers, classifies));
        }
        let hidden = config.require(HIDDEN, Config::size)?;
        let queries = config.require(HEADS, Config::size)?;
        let dim = hidden / queries;
        if dim * queries != hidden || !dim.is_multiple_of(4) {
            refuse!("{hidden} values can't be divided among {queries} heads in multiples of 4");
        }
        check_head_size(dim)?;
        config.only(KV_HEADS, queries)?;
        [HEAD_SIZE, VALUE_SIZE].into_iter().try_for_each(|key| config.only(key, dim))?;
        let sizes = Sizes {
            layers: config.require(LAYERS, Config::size)?,
            hidden,
            heads: Heads { queries, kv: queries, dim, ..Heads::default() },
            vocabulary: 0,
            context: config.require(CONTEXT, Config::size)?,
        };
        let inner = config.require(INNER, Config::size)?;
        let epsilon = config.positive(EPSILON)?.unwrap_or(1e-12);
        Ok(Self { config, b, sizes, inner, epsilon, ropes: Vec::new() })
    }

    /// Takes the embeddings of tokens and of their types, and returns an encoder with no layers.
    fn embeddings(
        &mut self,
        table: Name<'_>,
        norm: Name<'_>,
        activation: Activation,
    ) -> Result<Encoder> {
        let hidden = self.sizes.hidden;
        // If the table is missing or empty, taking it will say so.
        self.sizes.vocabulary = self.rows(table).unwrap_or(1);
        let table = self.b.matrix(table, [self.sizes.vocabulary, hidden], Lookup)?.start;
        let token_types = match self.rows(TOKEN_TYPES) {
            Some(types) => self.table(TOKEN_TYPES, types, 0)?,
            None => Vec::new(),
        };
        Ok(Encoder {
            table,
            positions: Vec::new(),
            token_types,
            embedding_norm: self.norm(norm)?,
            layers: Vec::new(),
            is_pre_norm: false,
            final_norm: None,
            activation,
        })
    }

    /// The rows of a table that has not been taken yet. Converters save one row as a vector.
    fn rows(&self, name: Name<'_>) -> Option<usize> {
        self.b.peek(name).map(|table| match table.shape[..] {
            [rows, _] => rows.max(1),
            _ => 1,
        })
    }

    /// Takes a small table in F32, without its first `skipped` rows.
    fn table(&mut self, name: Name<'_>, rows: usize, skipped: usize) -> Result<Vec<f32>> {
        let hidden = self.sizes.hidden;
        let values = self.b.parameter(name, &[rows, hidden])?.split_off(skipped * hidden);
        self.b.state_parameter(name, &[rows - skipped, hidden], values.clone());
        Ok(values)
    }

    fn norm(&mut self, name: Name<'_>) -> Result<LayerNorm> {
        let hidden = self.sizes.hidden;
        let weight = self.b.vector(name, hidden)?;
        let bias = self.b.optional_vector(name, ".bias", hidden)?;
        bias.iter().for_each(|bias| self.b.state_vector(name, ".bias", bias));
        Ok(LayerNorm { weight, bias: bias.unwrap_or(vec![0.0; hidden]), epsilon: self.epsilon })
    }

    /// The function that a setting names, or else the family's `usual` one.
    fn activation(&mut self, key: Key<'_>, usual: Activation) -> Result<Activation> {
        let Some(name) = self.config.text(key)? else { return Ok(usual) };
        let activation = match name {
            "gelu" | "gelu_python" | "geglu" => Activation::ExactGelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::Gelu,
            "silu" | "swish" | "swiglu" => Activation::Silu,
            _ => refuse!(
                "the setting {} is {name:?}, but only GELU and SiLU are supported",
                self.config.name(key)
            ),
        };
        self.b.state(key, name);
        Ok(activation)
    }

    /// Takes a matrix with the hidden states as its input, as so many `parts` of `rows` each.
    fn projection(&mut self, name: Name<'_>, parts: usize, rows: usize) -> Result<Range<WeightId>> {
        let whole = self.b.take(name, &[parts * rows, self.sizes.hidden], Ordinary)?;
        Ok(match parts {
            1 => self.b.add([whole]),
            _ => self.b.add((0..parts).map(|index| whole.part(index, rows))),
        })
    }

    /// Takes several such matrices, of `rows` each.
    fn projections(
        &mut self,
        names: &[Name<'_>],
        layer: usize,
        rows: usize,
    ) -> Result<Range<WeightId>> {
        let shape = [rows, self.sizes.hidden];
        let weights = names.iter().map(|name| self.b.take(name.at(layer), &shape, Ordinary));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        Ok(self.b.add(weights))
    }

    fn down(&mut self, name: Name<'_>, layer: usize) -> Result<Range<WeightId>> {
        self.b.matrix(name.at(layer), [self.sizes.hidden, self.inner], Sensitive { layer })
    }

    /// Builds each layer with `layer`.
    fn layers(
        &mut self,
        mut layer: impl FnMut(&mut Self, usize) -> Result<EncoderLayer>,
    ) -> Result<Vec<EncoderLayer>> {
        (0..self.sizes.layers).map(|index| layer(self, index)).collect()
    }

    fn finish(self, encoder: Encoder) -> Result<ModelPlan> {
        let Self { mut b, sizes, inner, epsilon, ropes, .. } = self;
        for (key, size) in [
            (LAYERS, sizes.layers),
            (CONTEXT, sizes.context),
            (HIDDEN, sizes.hidden),
            (INNER, inner),
            (HEADS, sizes.heads.queries),
        ] {
            b.state(key, size);
        }
        b.state(EPSILON, epsilon);
        b.state(CAUSAL, false);
        let mut planned = b.finish(sizes, ropes, Slot::default())?;
        if !encoder.positions.is_empty() {
            planned.limit_context(sizes.context, "it has no embeddings of positions");
        }
        planned.plan.encoder = Some(encoder);
        planned.is_embeddings_only = true;
        Ok(planned)
    }
}

/// A tensor's name without the prefix of its task, and with layers spelled as in a decoder.
fn plain_name(name: &str, layers: &str, classifies: bool) -> Option<String> {
    let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    if is_among(&UNUSED) || !classifies && is_among(&CLASSIFIER_PARTS) {
        return None;
    }
    let name = name.strip_prefix(layers).map_or(name.into(), |rest| format!("model.layers.{rest}"));
    // The first BERT checkpoints kept TensorFlow's names.
    Some(name.replace(".gamma", ".weight").replace(".beta", ".bias"))
}
