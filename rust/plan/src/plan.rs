//! A forward pass as a list of coarse operations, independent of the device that runs it.

use std::ops::Range;

use rushlight_kernels::{Heads, KvType};

use crate::weight::Weight;
use crate::{CacheKind, CacheLayout, Encoder, Error, Op, Result, Role, Rope, Slot, WeightId};

/// The sizes that the rest of the engine needs to know.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Sizes {
    pub layers: usize,
    pub hidden: usize,
    /// If layers differ, those of the layers with full attention.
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
    pub cache: CacheLayout,
    pub ops: Vec<Op>,
    /// What an encoder has in place of a cache, operations and slots.
    pub encoder: Option<Encoder>,
    /// The width of each slot.
    pub slots: Vec<usize>,
    pub logits: Slot,
    pub weights: Vec<Weight>,
    pub parameters: usize,
    /// The norms' weights and the biases, by their names in the file, for the fingerprint.
    pub vectors: Vec<(String, Vec<f32>)>,
    /// Likewise every number that shapes the cache, and is no weight, size or part of a [`Rope`].
    pub settings: Vec<(&'static str, Vec<f32>)>,
}

impl Plan {
    /// The weights that an executor has to hold: all but the lookup tables.
    pub fn resident_weights(&self) -> impl Iterator<Item = &Weight> {
        self.weights.iter().filter(|weight| weight.role != Role::Lookup)
    }

    /// Those that one token is multiplied by: not the embeddings, nor the experts that it leaves.
    pub fn active_bytes(&self) -> usize {
        let bytes = |ids: &Range<WeightId>| -> usize {
            self.weights[ids.clone()].iter().map(|weight| weight.shape.bytes()).sum()
        };
        let of_op = |op: &Op| match op {
            Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => bytes(parts),
            Op::Gated { gate, .. } => bytes(&(*gate..gate + 2)),
            Op::Experts { routing, weights, .. } => bytes(weights) / routing.experts * routing.used,
            _ => 0,
        };
        let of_encoder = self.encoder.iter().flat_map(Encoder::matmuls).map(|ids| bytes(&ids));
        self.ops.iter().map(of_op).chain(of_encoder).sum()
    }

    /// Chooses how the KV cache stores its values.
    pub fn set_kv_type(&mut self, storage: KvType) -> Result<()> {
        for group in &mut self.cache.groups {
            let CacheKind::Attention { heads, .. } = &mut group.kind else { continue };
            if storage == KvType::Q8_0 && !heads.dim.is_multiple_of(32) {
                return Err(Error::Invalid(format!(
                    "a kv_type of q8_0 needs heads of a multiple of 32 values, but this model's have {}",
                    heads.dim
                )));
            }
            heads.storage = storage;
        }
        self.sizes.heads.storage = storage;
        Ok(())
    }

    /// Settles what depends on the context, so that nothing depends on a request's length.
    pub fn set_context(&mut self, context: usize) {
        for rope in &mut self.ropes {
            if let Some((_, long)) = rope.long.take().filter(|(original, _)| context > *original) {
                rope.frequencies = long;
            }
        }
    }
}
