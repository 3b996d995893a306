//! A forward pass as a list of coarse operations, independent of the device that runs it.
//!
//! Operations read and write slots, each of which has one row per token of the batch.

use std::collections::BTreeMap;
use std::ops::Range;

use rushlight_kernels::{
    Activation, Heads, KvType, Layer, PageLayout, Pairing, Rotated, Routing, Write,
};

use crate::file::gguf::Metadata;
pub use crate::weight::{Strip, Weight};
use crate::{Error, Result};

/// An index into [`Plan::slots`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub usize);

/// An index into [`Plan::weights`].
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
    /// Rotates parts of each row by its position, with one of [`Plan::ropes`].
    Rope {
        slot: Slot,
        parts: Rotated,
        rope: usize,
    },
    /// Adds the keys and values at the end of `kv` to the cache, and attends to it with the
    /// queries at the start of `queries`.
    Attention {
        queries: Slot,
        kv: Slot,
        layer: Layer,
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

/// Rotary position embedding.
#[allow(missing_docs)]
pub struct Rope {
    /// Radians per position, for each pair of values that rotates.
    pub frequencies: Vec<f32>,
    /// Those to take instead if the context is longer than this.
    pub long: Option<(usize, Vec<f32>)>,
    pub pairing: Pairing,
    /// Multiplies what it rotates.
    pub magnitude: f32,
}

impl Rope {
    /// Fills a row for each position: the cosines of its angles, and then their sines.
    pub fn fill_turns(&self, positions: impl Iterator<Item = usize>, turns: &mut [f32]) {
        let pairs = self.frequencies.len();
        for (position, row) in positions.zip(turns.chunks_exact_mut(2 * pairs)) {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                // The angle is rounded to single precision, as it was in training.
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) =
                    (cos as f32 * self.magnitude, sin as f32 * self.magnitude);
            }
        }
    }

    /// Such a row that takes a key back by `distance` positions.
    pub fn turns_back(&self, distance: usize) -> Vec<f32> {
        let angles = self.frequencies.iter().map(|&turn| -(distance as f64) * f64::from(turn));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x as f32).collect()
    }
}

/// The sizes that the rest of the engine needs to know.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
}

/// A model's forward pass, with the weights that it needs.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Plan {
    pub sizes: Sizes,
    pub ropes: Vec<Rope>,
    /// Which of them each layer's keys have.
    pub layer_ropes: Vec<usize>,
    pub ops: Vec<Op>,
    /// The width of each slot.
    pub slots: Vec<usize>,
    pub logits: Slot,
    pub weights: Vec<Weight>,
    pub(crate) parameters: usize,
    /// Whether the weights are in a form that is too slow to convert at every load.
    pub(crate) needs_converting: bool,
    /// The norms' weights and the biases, by their names in the file, for the fingerprint.
    pub(crate) vectors: Vec<(String, Vec<f32>)>,
    /// Likewise every number that shapes the cache, and is no weight, size or part of a [`Rope`].
    pub(crate) settings: Vec<(&'static str, Vec<f32>)>,
    pub(crate) gguf: AsGguf,
}

/// What a GGUF file of the model would have, besides its matrices and its tokenizer.
#[derive(Default)]
pub(crate) struct AsGguf {
    pub architecture: &'static str,
    /// Without the architecture's prefix.
    pub settings: Metadata,
    pub vectors: BTreeMap<String, Vec<f32>>,
}

impl Plan {
    /// The shape of one page of this model's cache.
    pub fn layout(&self) -> PageLayout {
        self.sizes.heads.layout(self.sizes.layers)
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.shape.bytes()).sum()
    }

    /// Those that one token is multiplied by: not the embeddings, nor the experts that it leaves.
    pub(crate) fn active_bytes(&self) -> usize {
        let bytes = |ids: &Range<WeightId>| -> usize {
            self.weights[ids.clone()].iter().map(|weight| weight.shape.bytes()).sum()
        };
        let of_op = |op: &Op| match op {
            Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => bytes(parts),
            Op::Gated { gate, .. } => bytes(&(*gate..gate + 2)),
            Op::Experts { routing, weights, .. } => bytes(weights) / routing.experts * routing.used,
            _ => 0,
        };
        self.ops.iter().map(of_op).sum()
    }

    pub(crate) fn set_kv_type(&mut self, storage: KvType) -> Result<()> {
        let dim = self.sizes.heads.dim;
        if storage == KvType::Q8_0 && !dim.is_multiple_of(32) {
            return Err(Error::Invalid(format!(
                "a kv_type of q8_0 needs heads of a multiple of 32 values, but this model's have {dim}"
            )));
        }
        self.sizes.heads.storage = storage;
        Ok(())
    }

    /// Settles what depends on the context, so that nothing depends on a request's length.
    pub(crate) fn set_context(&mut self, context: usize) {
        for rope in &mut self.ropes {
            if let Some((_, long)) = rope.long.take().filter(|(original, _)| context > *original) {
                rope.frequencies = long;
            }
        }
    }
}
