//! A forward pass as a list of coarse operations, independent of the device that runs it.
//!
//! Operations read and write slots, each of which has one row per token of the batch.

use std::ops::Range;

use rushlight_kernels::{Heads, PageLayout, Pairing, Shape, Write};

use crate::file::Bytes;

/// An index into [`Plan::slots`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(pub usize);

/// An index into [`Plan::weights`].
pub(crate) type WeightId = usize;

pub(crate) enum Op {
    /// Looks up each token's row.
    Embed {
        table: WeightId,
        out: Slot,
    },
    RmsNorm {
        input: Slot,
        weight: Vec<f32>,
        epsilon: f32,
        out: Slot,
    },
    /// Products with consecutive weights, side by side.
    Linear {
        input: Slot,
        parts: Range<WeightId>,
        out: Slot,
        write: Write,
    },
    /// `silu(gate * x) * (up * x)`, where `up` is the weight after `gate`.
    Gated {
        input: Slot,
        gate: WeightId,
        out: Slot,
    },
    /// Rotates the queries and keys by their positions.
    Rope {
        qkv: Slot,
    },
    /// Adds the keys and values to the cache, and attends to it.
    Attention {
        qkv: Slot,
        layer: usize,
        scale: f32,
        out: Slot,
    },
    /// From here on only the tokens that want logits go on, so these slots keep only their rows.
    KeepOutputs {
        slots: Vec<Slot>,
    },
}

/// What a matrix does, as far as its quantization cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Classifier,
    /// The value or down projection of a layer.
    Sensitive {
        layer: usize,
    },
    Ordinary,
}

/// A matrix, still in its file.
pub(crate) struct Weight {
    pub name: String,
    pub role: Role,
    pub shape: Shape,
    pub data: Bytes,
    pub bias: Option<Vec<f32>>,
}

impl Weight {
    /// Cuts the rows into strips of a few megabytes, in multiples of `step` rows, and lets each
    /// leave memory after its visit. Reading a model thus never holds much of the file.
    pub fn for_strips(
        &self,
        step: usize,
        mut visit: impl FnMut(usize, &[u8]) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let row_bytes = self.shape.row_bytes();
        let rows = (8_usize << 20).div_ceil(row_bytes).next_multiple_of(step);
        for (index, strip) in self.data.chunks(rows * row_bytes).enumerate() {
            visit(index * rows, strip)?;
            let start = index * rows * row_bytes;
            self.data.release(start..start + strip.len());
        }
        Ok(())
    }
}

/// Rotary position embedding.
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's values.
    pub frequencies: Vec<f32>,
    pub pairing: Pairing,
}

/// The sizes that the rest of the engine needs to know.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
}

impl Sizes {
    pub fn layout(self) -> PageLayout {
        self.heads.layout(self.layers)
    }
}

/// A model's forward pass, with the weights that it needs.
pub struct Plan {
    pub(crate) sizes: Sizes,
    pub(crate) rope: Rope,
    pub(crate) ops: Vec<Op>,
    /// The width of each slot.
    pub(crate) slots: Vec<usize>,
    pub(crate) logits: Slot,
    pub(crate) weights: Vec<Weight>,
    pub(crate) parameters: usize,
    /// The norms' weights and the biases, by their names in the file, for the fingerprint.
    pub(crate) vectors: Vec<(String, Vec<f32>)>,
    /// Every number that shapes the cache and is neither a weight nor a size, likewise.
    pub(crate) settings: Vec<(&'static str, Vec<f32>)>,
}

impl Plan {
    /// The shape of one page of this model's cache.
    pub fn layout(&self) -> PageLayout {
        self.sizes.layout()
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.data.len()).sum()
    }
}
