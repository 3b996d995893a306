//! The operations of a forward pass. They read and write slots: activation buffers with one row
//! for each token of the batch.

use std::ops::Range;

use rushlight_kernels::{Activation, Rotated, Routing, Write};

use crate::CacheLayer;

/// An index into `Plan::slots`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub usize);

/// An index into `Plan::weights`.
pub type WeightId = usize;

/// One step of a forward pass.
#[allow(missing_docs)]
pub enum Op {
    /// Looks up each token's row, and scales it.
    Embed {
        table: WeightId,
        scale: f32,
        out: Slot,
    },
    RmsNorm {
        input: Slot,
        weight: Vec<f32>,
        epsilon: f32,
        out: Slot,
        write: Write,
    },
    /// The same in place, for each head among some columns.
    HeadNorm {
        slot: Slot,
        columns: Range<usize>,
        weight: Vec<f32>,
        epsilon: f32,
    },
    /// Products with consecutive weights, side by side.
    Linear {
        input: Slot,
        parts: Range<WeightId>,
        out: Slot,
        write: Write,
    },
    /// `activation(gate * x) * (up * x)`, where `up` is the weight after `gate`.
    Gated {
        input: Slot,
        gate: WeightId,
        activation: Activation,
        out: Slot,
    },
    /// The same from the two products, side by side.
    Gate {
        input: Slot,
        activation: Activation,
        out: Slot,
    },
    /// Multiplies the start of each head by its own weight. The rest of the head is carried over.
    PerHead {
        input: Slot,
        heads: Range<WeightId>,
        out: Slot,
    },
    /// Rotates parts of each row by its position, with one of `Plan::ropes`.
    Rope {
        slot: Slot,
        parts: Rotated,
        rope: usize,
    },
    /// Adds the keys and values at the end of `kv` to a layer of the cache, and attends to that
    /// with the queries at the start of `queries`. A layer with shared KV has no `kv`.
    Attention {
        queries: Slot,
        kv: Option<Slot>,
        cache: CacheLayer,
        /// Multiplies the scores.
        scale: f32,
        out: Slot,
    },
    /// Adds the work of the experts that `scores` choose. Each has a gate, up and down weight.
    Experts {
        input: Slot,
        scores: Slot,
        routing: Routing,
        weights: Range<WeightId>,
        out: Slot,
    },
    /// `cap * tanh(x / cap)`
    SoftCap {
        slot: Slot,
        cap: f32,
    },
    /// From here on only the tokens that want logits go on, so these slots keep only their rows.
    KeepOutputs {
        slots: Vec<Slot>,
    },
    /// A pass for embeddings ends here, with the hidden states in this slot.
    States {
        slot: Slot,
    },
}
