//! The operations of a forward pass. They read and write slots: activation buffers with one row
//! for each token of the batch.

use std::ops::Range;

use rushlight_kernels::{Activation, LayerNorm, Rotated, Routing, Runs, Write};

use crate::{CacheLayer, Recurrence};

/// An index into `Plan::slots`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub usize);

/// An index into `Plan::weights`.
pub type WeightId = usize;

/// Some columns of a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Columns {
    pub slot: Slot,
    pub runs: Runs,
}

impl Columns {
    /// Consecutive columns.
    pub fn range(slot: Slot, columns: Range<usize>) -> Self {
        Self::strided(slot, columns.start, columns.len(), 1, 0)
    }

    /// `count` runs of `len` columns, which begin `stride` apart from `start` on.
    pub fn strided(slot: Slot, start: usize, len: usize, count: usize, stride: usize) -> Self {
        Self { slot, runs: Runs { start, len, count, stride } }
    }
}

/// One step of a forward pass.
#[allow(missing_docs)]
pub enum Op {
    /// Looks up each token's row, and scales it.
    Embed {
        table: WeightId,
        scale: f32,
        out: Slot,
    },
    /// Looks up the row of each token's position. It comes before `KeepOutputs`.
    EmbedPositions {
        table: WeightId,
        out: Slot,
    },
    LayerNorm {
        input: Slot,
        norm: LayerNorm,
        out: Slot,
    },
    RmsNorm {
        input: Slot,
        weight: Vec<f32>,
        epsilon: f32,
        out: Slot,
        write: Write,
    },
    /// An RMS norm in place, of each head among some columns.
    HeadNorm {
        slot: Slot,
        columns: Range<usize>,
        weight: Vec<f32>,
        epsilon: f32,
    },
    /// Matmuls with consecutive weights, whose results lie side by side.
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
    /// Applies an activation to a slot, in place.
    Activate {
        slot: Slot,
        activation: Activation,
    },
    /// Multiplies a slot by `activation(gates)`, in place.
    Gate {
        gates: Columns,
        activation: Activation,
        slot: Slot,
    },
    /// Multiplies each head of a slot by the sigmoid of its own column of `gates`, in place.
    HeadGate {
        gates: Slot,
        slot: Slot,
    },
    /// Gathers columns of one slot into the whole of another.
    Copy {
        from: Columns,
        out: Slot,
        write: Write,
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
        /// For each query head, a score that joins its softmax and has no value. It may be empty.
        sinks: Vec<f32>,
        out: Slot,
    },
    /// Runs the projections at the start of `input` through a layer of the recurrent state.
    Recurrent {
        input: Slot,
        recurrence: Recurrence,
        cache: CacheLayer,
        out: Slot,
    },
    /// The weighted sum of the experts that `scores` choose. Each has a gate, up and down weight.
    Experts {
        input: Slot,
        scores: Slot,
        routing: Routing,
        weights: Range<WeightId>,
        activation: Activation,
        out: Slot,
        write: Write,
    },
    /// Multiplies a slot by a number, in place.
    Scale {
        slot: Slot,
        factor: f32,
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
