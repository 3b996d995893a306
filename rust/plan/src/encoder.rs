//! The forward pass of an encoder such as BERT, which reads each text whole and keeps no cache.
//!
//! Encoders differ so little that one description fits them all, in place of a list of operations.

use std::ops::Range;

use rushlight_kernels::{Activation, LayerNorm};

use crate::{Result, Token, WeightId};

/// The layers of an encoder. Its matrices and RoPE are those of the [`Plan`](crate::Plan).
pub struct Encoder {
    /// The table of token embeddings.
    pub table: WeightId,
    /// `[position][hidden]`, or empty if positions aren't learned.
    pub positions: Vec<f32>,
    /// `[type][hidden]`, or empty. The second text of a pair has type 1, if there is such a row.
    pub token_types: Vec<f32>,
    /// Follows the sum of those embeddings.
    pub embedding_norm: LayerNorm,
    /// In order.
    pub layers: Vec<EncoderLayer>,
    /// Whether a block's norm is of its input (pre-LN), or else of the residual sum after it.
    pub is_pre_norm: bool,
    /// Follows the last layer.
    pub final_norm: Option<LayerNorm>,
    /// That of the feed-forward blocks.
    pub activation: Activation,
}

/// An attention block and a feed-forward block.
#[allow(missing_docs)]
pub struct EncoderLayer {
    /// Their results lie side by side: queries, keys and values.
    pub qkv: Range<WeightId>,
    /// An index into `Plan::ropes`.
    pub rope: Option<usize>,
    /// How many tokens on each side a token attends to, if not to all.
    pub reach: Option<usize>,
    pub attention_out: Range<WeightId>,
    pub attention_norm: Option<LayerNorm>,
    /// The up projection, or a gate and then the up projection.
    pub up: Range<WeightId>,
    pub down: Range<WeightId>,
    pub feed_forward_norm: LayerNorm,
}

impl Encoder {
    /// The weights that it multiplies by, in runs whose panels the threads divide in order.
    pub fn matmuls(&self) -> impl Iterator<Item = Range<WeightId>> {
        self.layers.iter().flat_map(|layer| {
            let whole = [&layer.qkv, &layer.attention_out, &layer.down].map(Range::clone);
            whole.into_iter().chain(layer.up.clone().map(|id| id..id + 1))
        })
    }
}

/// One text, or one pair of texts, of an encoder's batch.
#[derive(Clone, Copy)]
pub struct EncoderInput<'a> {
    /// At least one.
    pub tokens: &'a [Token],
    /// Where the tokens of type 1 start.
    pub second_start: usize,
    /// How many of the first tokens' hidden states are wanted.
    pub outputs: usize,
}

/// Runs an encoder.
pub trait EncoderExecutor: Send {
    /// Returns a row of hidden states for each output, in order. It asks `should_stop` before each
    /// layer, and fails with `Error::Cancelled` if that says so.
    fn encode(
        &mut self,
        batch: &[EncoderInput<'_>],
        should_stop: &dyn Fn() -> bool,
    ) -> Result<&[f32]>;
}
