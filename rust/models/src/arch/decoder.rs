//! The steps that decoders have in common. An architecture calls them in its own order.

use std::ops::Range;

use rushlight_kernels::{Activation, Heads, LayerNorm, Rotated, Write};
use rushlight_plan::Role::{Classifier, Ordinary, Sensitive};
use rushlight_plan::{
    CacheKind, Columns, Dialect, Op, Order, Result, Rope, Sizes, Slot, Weight, WeightId, refuse,
};

use super::builder::Builder;
use super::names::*;
use crate::ModelPlan;
use crate::config::{Config, Key};

pub(super) const LAYERS: Key = Key("block_count", "num_hidden_layers");
pub(super) const HIDDEN: Key = Key("embedding_length", "hidden_size");
pub(super) const INNER: Key = Key("feed_forward_length", "intermediate_size");
pub(super) const HEADS: Key = Key("attention.head_count", "num_attention_heads");
pub(super) const KV_HEADS: Key = Key("attention.head_count_kv", "num_key_value_heads");
pub(super) const HEAD_SIZE: Key = Key("attention.key_length", "head_dim");
pub(super) const VALUE_SIZE: Key = Key("attention.value_length", "");
pub(super) const SCALE: Key = Key("attention.scale", "");
pub(super) const EPSILON: Key = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps");
pub(super) const CONTEXT: Key = Key("context_length", "max_position_embeddings");
pub(super) const TIED: Key = Key("", "tie_word_embeddings");
pub(super) const WINDOW: Key = Key("attention.sliding_window", "sliding_window");
/// Our own mark on a GGUF file whose missing classifier doesn't mean tied embeddings.
const EMBEDDINGS_ONLY: Key = Key("embeddings_only", "");

pub(super) struct Decoder<'a, 'b> {
    pub config: &'a Config,
    pub b: Builder<'b>,
    pub sizes: Sizes,
    /// The shape of attention in the layer that is being built.
    pub heads: Heads,
    /// The residual stream, and its latest norm.
    pub x: Slot,
    pub normed: Slot,
    /// Whether [`Self::norm`] is LayerNorm with a bias, and not RMS norm.
    pub has_layer_norm: bool,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    /// Whether GGUF has the rows of queries and keys in pairs that transformers has in halves.
    pub reorders: bool,
    /// Multiplies the scores of attention.
    pub attention_scale: f32,
    /// The attention sinks of the layer that is being built, if it has any.
    pub sinks: Vec<f32>,
    pub final_norm: Name<'static>,
    /// Multiplies the logits.
    pub logit_scale: f32,
    pub ropes: Vec<Rope>,
    /// Of every norm.
    pub epsilon: f32,
    /// The last layer that writes to the cache.
    pub last_cached_layer: usize,
    /// Slots besides the residual stream that are filled before that write, and read after it.
    pub live_slots: Vec<Slot>,
    table: WeightId,
}

/// The last matmul of a block, which has yet to join the residual stream.
#[must_use]
pub(super) struct Branch {
    pub input: Slot,
    pub weights: Range<WeightId>,
}

/// The shape of grouped-query attention.
pub(super) fn grouped_heads(config: &Config) -> Result<Heads> {
    let queries = config.require(HEADS, Config::size)?;
    let kv = config.size(KV_HEADS)?.unwrap_or(queries);
    let dim = config.size(HEAD_SIZE)?.unwrap_or(config.require(HIDDEN, Config::size)? / queries);
    config.only(VALUE_SIZE, dim)?;
    checked_heads(queries, kv, dim)
}

pub(super) fn checked_heads(queries: usize, kv: usize, dim: usize) -> Result<Heads> {
    if !queries.is_multiple_of(kv) {
        refuse!("{queries} attention heads can't be shared evenly among {kv} key and value heads");
    } else if dim == 0 || !dim.is_multiple_of(2) {
        refuse!("the head size is {dim}, but rotary embedding needs a positive even one");
    }
    check_head_size(dim)?;
    Ok(Heads { queries, kv, dim, ..Heads::default() })
}

/// RoPE's tables are made before any tensor has confirmed the size of a head.
pub(super) fn check_head_size(dim: usize) -> Result<()> {
    const MAX_HEAD_SIZE: usize = 1 << 16;
    if dim > MAX_HEAD_SIZE {
        refuse!("the head size is {dim}, and the limit is {MAX_HEAD_SIZE}");
    }
    Ok(())
}

impl<'a, 'b> Decoder<'a, 'b> {
    /// Begins with the embedding of the tokens, times `scale`.
    pub fn new(config: &'a Config, mut b: Builder<'b>, heads: Heads, scale: f32) -> Result<Self> {
        let hidden = config.require(HIDDEN, Config::size)?;
        // Of two tensors that are tied, a file may keep either.
        if config.flag(TIED)? == Some(true) && b.peek(EMBEDDING).is_none() {
            b.rename(|name| Some(name.replace(CLASSIFIER.transformers, EMBEDDING.transformers)));
        }
        // If the table is missing or empty, taking it will say so.
        let vocabulary =
            b.peek(EMBEDDING).and_then(|table| table.shape.first()).map_or(1, |&rows| rows.max(1));
        let (layers, context) =
            (config.require(LAYERS, Config::size)?, config.size(CONTEXT)?.unwrap_or(2048));
        let [x, normed] = ["x", "normed"].map(|name| b.slot(name, hidden));
        let table = b.matrix(EMBEDDING, [vocabulary, hidden], Ordinary)?.start;
        b.push(Op::Embed { table, scale, out: x });
        let stated_scale = config.positive(SCALE)?;
        Ok(Self {
            config,
            b,
            sizes: Sizes { layers, hidden, heads, vocabulary, context },
            heads,
            last_cached_layer: layers - 1,
            live_slots: Vec::new(),
            x,
            normed,
            has_layer_norm: false,
            norm_offset: 0.0,
            reorders: false,
            attention_scale: stated_scale.unwrap_or(1.0 / (heads.dim as f32).sqrt()),
            sinks: Vec::new(),
            final_norm: FINAL_NORM,
            logit_scale: 1.0,
            ropes: Vec::new(),
            epsilon: config.positive(EPSILON)?.unwrap_or(1e-6),
            table,
        })
    }

    pub fn norm(&mut self, name: Name<'_>) -> Result<()> {
        if !self.has_layer_norm {
            return self.norm_into(name, self.x, self.normed, Write::Replace);
        }
        let hidden = self.sizes.hidden;
        let weight = self.norm_weight(name, hidden)?;
        let Some(bias) = self.b.optional_vector(name, ".bias", hidden)? else {
            refuse!("tensor {}.bias is missing", name.spell(self.config.dialect));
        };
        self.b.state_vector(name, ".bias", &bias);
        let norm = LayerNorm { weight, bias, epsilon: self.epsilon };
        self.b.push(Op::LayerNorm { input: self.x, norm, out: self.normed });
        Ok(())
    }

    pub fn norm_into(
        &mut self,
        name: Name<'_>,
        input: Slot,
        out: Slot,
        write: Write,
    ) -> Result<()> {
        let weight = self.norm_weight(name, self.sizes.hidden)?;
        self.b.push(Op::RmsNorm { input, weight, epsilon: self.epsilon, out, write });
        Ok(())
    }

    fn norm_weight(&mut self, name: Name<'_>, len: usize) -> Result<Vec<f32>> {
        let mut weights = self.b.vector(name, len)?;
        weights.iter_mut().for_each(|weight| *weight += self.norm_offset);
        self.b.state_vector(name, ".weight", &weights);
        Ok(weights)
    }

    /// Multiplies `input` by one matrix, into a slot of this name.
    pub fn project(
        &mut self,
        input: Slot,
        name: Name<'_>,
        slot: &'static str,
        width: usize,
    ) -> Result<Slot> {
        let weight = self.b.take(name, &[width, self.b.width(input)], Ordinary)?;
        Ok(self.linear(input, [weight], slot))
    }

    /// Multiplies `input` by several weights, whose results lie side by side in a slot of this name.
    pub fn linear<const N: usize>(
        &mut self,
        input: Slot,
        weights: [Weight; N],
        slot: &'static str,
    ) -> Slot {
        let out = self.b.slot(slot, weights.iter().map(|weight| weight.shape.rows).sum());
        let parts = self.b.add(weights);
        self.b.push(Op::Linear { input, parts, out, write: Write::Replace });
        out
    }

    /// Gathers some columns into a slot of this name.
    pub fn copy(&mut self, from: Columns, slot: &'static str) -> Slot {
        let out = self.b.slot(slot, from.runs.width());
        self.b.push(Op::Copy { from, out, write: Write::Replace });
        out
    }

    /// Each token's queries, keys and values, from three tensors or from one.
    pub fn qkv(&mut self, layer: usize) -> Result<Slot> {
        let (hidden, heads) = (self.sizes.hidden, self.heads);
        let (queries, keys) = (heads.queries * heads.dim, heads.kv * heads.dim);
        let mut parts = if self.b.peek(QKV.at(layer)).is_some() {
            let all = self.b.take(QKV.at(layer), &[heads.qkv_width(), hidden], Ordinary)?;
            [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys]
                .map(|rows| all.rows(rows))
        } else {
            let mut take =
                |name: Name<'_>, rows| self.b.take(name.at(layer), &[rows, hidden], Ordinary);
            [take(QUERY, queries)?, take(KEY, keys)?, take(VALUE, keys)?]
        };
        parts[2].role = Sensitive { layer };
        let order = Order::Interleaved { group: heads.dim, runs: 2, unit: 1 };
        for part in parts[..2].iter_mut().filter(|_| self.reorders) {
            match self.config.dialect {
                Dialect::Gguf => part.place_mut(Dialect::Transformers).order = order.inverse(),
                Dialect::Transformers => {
                    part.place_mut(Dialect::Gguf).order = order;
                    self.b.state_other_pairing();
                }
            }
        }
        Ok(self.linear(self.normed, parts, "qkv"))
    }

    /// Normalizes each query and each key by itself.
    pub fn norm_heads(&mut self, qkv: Slot, layer: usize) -> Result<()> {
        let Heads { queries, kv, dim, .. } = self.heads;
        self.norm_columns(qkv, 0..queries * dim, QUERY_NORM.at(layer), dim)?;
        self.norm_columns(qkv, queries * dim..(queries + kv) * dim, KEY_NORM.at(layer), dim)
    }

    /// Normalizes each `dim` values among some columns by themselves, in place.
    pub fn norm_columns(
        &mut self,
        slot: Slot,
        columns: Range<usize>,
        name: Name<'_>,
        dim: usize,
    ) -> Result<()> {
        let weight = self.norm_weight(name, dim)?;
        self.b.push(Op::HeadNorm { slot, columns, weight, epsilon: self.epsilon });
        Ok(())
    }

    /// Rotates the queries and keys with one of [`Self::ropes`], and attends.
    pub fn attend(
        &mut self,
        qkv: Slot,
        layer: usize,
        rope: usize,
        window: Option<usize>,
    ) -> Result<Branch> {
        let Heads { queries, kv, dim, .. } = self.heads;
        self.b.push(Op::Rope {
            slot: qkv,
            parts: Rotated { start: 0, count: queries + kv, stride: dim },
            rope,
        });
        let attended = self.attend_rotated([qkv, qkv], layer, rope, window);
        self.attention_out(attended, layer)
    }

    /// Stores the rotated keys and the values in the cache, and attends. Returns the result's slot.
    pub fn attend_rotated(
        &mut self,
        [queries, kv]: [Slot; 2],
        index: usize,
        rope: usize,
        window: Option<usize>,
    ) -> Slot {
        let out = self.b.slot("attended", self.heads.queries * self.heads.value_dim());
        let cache = self.b.cache(CacheKind::Attention { heads: self.heads, window, rope }, index);
        self.b.push(Op::Attention {
            queries,
            kv: Some(kv),
            cache,
            scale: self.attention_scale,
            sinks: std::mem::take(&mut self.sinks),
            out,
        });
        if let Some(window) = window {
            self.b.record("windows", &[index as f32, window as f32]);
            self.b.state(WINDOW, window);
        }
        self.after_cache_write(index, out);
        out
    }

    /// Follows a layer's write to the cache, whose result is in `out`. After the last such write,
    /// only the tokens that want logits need to go on.
    pub fn after_cache_write(&mut self, layer: usize, out: Slot) {
        if layer == self.last_cached_layer {
            self.b.push(Op::KeepOutputs { slots: [&[self.x, out], &self.live_slots[..]].concat() });
        }
    }

    pub fn attention_out(&mut self, input: Slot, layer: usize) -> Result<Branch> {
        let shape = [self.sizes.hidden, self.b.width(input)];
        Ok(Branch { input, weights: self.b.matrix(ATTENTION_OUT.at(layer), shape, Ordinary)? })
    }

    /// The usual gated block.
    pub fn feed_forward(&mut self, layer: usize, activation: Activation) -> Result<Branch> {
        self.gated(FFN, layer, self.config.require(INNER, Config::size)?, activation)
    }

    /// One with these names. If the first two are equal, that tensor has the gate and then the up.
    pub fn gated(
        &mut self,
        [gate, up, down]: [Name<'_>; 3],
        layer: usize,
        inner: usize,
        activation: Activation,
    ) -> Result<Branch> {
        let hidden = self.sizes.hidden;
        let mut take =
            |name: Name<'_>, rows| self.b.take(name.at(layer), &[rows, hidden], Ordinary);
        let pair = if gate.gguf == up.gguf {
            let both = take(gate, 2 * inner)?;
            [0, 1].map(|index| both.part(index, inner))
        } else {
            [take(gate, inner)?, take(up, inner)?]
        };
        let (gate, out) = (self.b.add(pair).start, self.b.slot("gated", inner));
        self.b.push(Op::Gated { input: self.normed, gate, activation, out });
        let weights = self.b.matrix(down.at(layer), [hidden, inner], Sensitive { layer })?;
        Ok(Branch { input: out, weights })
    }

    pub fn add(&mut self, Branch { input, weights: parts }: Branch) {
        self.b.push(Op::Linear { input, parts, out: self.x, write: Write::Add });
    }

    /// Adds a branch after a norm of its own.
    pub fn add_normed(
        &mut self,
        Branch { input, weights: parts }: Branch,
        norm: Name<'_>,
    ) -> Result<()> {
        self.b.push(Op::Linear { input, parts, out: self.normed, write: Write::Replace });
        self.norm_into(norm, self.normed, self.x, Write::Add)
    }

    /// Ends with the final norm and the logits, which `cap` may bound.
    pub fn finish(mut self, cap: Option<f32>) -> Result<ModelPlan> {
        self.norm(self.final_norm)?;
        self.b.push(Op::States { slot: self.normed });
        if self.logit_scale != 1.0 {
            // The classifier is linear, and its input is shorter than its output.
            self.b.push(Op::Scale { slot: self.normed, factor: self.logit_scale });
        }
        self.state_sizes()?;
        let Self { config, mut b, sizes, normed, table, .. } = self;
        // GGUF says that embeddings are tied by leaving the classifier out.
        let may_tie = config.flag(TIED)?.unwrap_or(config.dialect == Dialect::Gguf);
        let is_embeddings_only = b.peek(CLASSIFIER).is_none()
            && (b.is_for_embeddings && !may_tie
                || b.classifier.is_some()
                || config.flag(EMBEDDINGS_ONLY)? == Some(true));
        let parts = if is_embeddings_only {
            // A plan always ends in logits. The engine refuses requests for these.
            b.state(EMBEDDINGS_ONLY, true);
            b.tie(table)
        } else if may_tie && b.is_absent_or_copy(CLASSIFIER, table)? {
            b.tie(table)
        } else {
            b.matrix(CLASSIFIER, [sizes.vocabulary, sizes.hidden], Classifier)?
        };
        let logits = b.slot("logits", sizes.vocabulary);
        b.push(Op::Linear { input: normed, parts, out: logits, write: Write::Replace });
        cap.into_iter().for_each(|cap| b.push(Op::SoftCap { slot: logits, cap }));
        b.record("norm epsilon", &[self.epsilon]);
        b.record("attention scale", &[self.attention_scale]);
        Ok(ModelPlan { is_embeddings_only, ..b.finish(sizes, self.ropes, logits)? })
    }

    fn state_sizes(&mut self) -> Result<()> {
        let Sizes { layers, hidden, heads, vocabulary, context } = self.sizes;
        // An architecture whose layers differ in width has stated the list itself.
        let is_list = self.config.get(INNER).is_some_and(|inner| inner.is_array());
        let inner = if is_list { 0 } else { self.config.count(INNER)?.unwrap_or(0) };
        for (key, size) in [
            (LAYERS, layers),
            (CONTEXT, context),
            (HIDDEN, hidden),
            (INNER, inner),
            (HEADS, heads.queries),
            (KV_HEADS, heads.kv),
            (HEAD_SIZE, heads.dim),
            (VALUE_SIZE, heads.value_dim()),
            (Key("vocab_size", ""), vocabulary),
        ] {
            self.b.state(key, size);
        }
        if !self.has_layer_norm {
            self.b.state(EPSILON, self.epsilon);
        }
        Ok(())
    }
}

/// Whether `config.json` lists this layer as one with a sliding window, if it has such a list.
pub(super) fn is_listed_as_sliding(config: &Config, layer: usize) -> Result<Option<bool>> {
    is_listed_as(config, layer, "sliding_attention")
}

/// Whether `config.json` lists this layer as of a `kind` and not as full attention, if it has such a list.
pub(super) fn is_listed_as(config: &Config, layer: usize, kind: &str) -> Result<Option<bool>> {
    let Some(kinds) = config.list(Key("", "layer_types"), |kind| kind.as_str())? else {
        return Ok(None);
    };
    match kinds.get(layer).copied() {
        Some("full_attention") => Ok(Some(false)),
        Some(listed) if listed == kind => Ok(Some(true)),
        other => refuse!(
            "the setting layer_types has {} for layer {layer}, but only {kind} and full_attention are supported",
            other.unwrap_or("nothing")
        ),
    }
}
