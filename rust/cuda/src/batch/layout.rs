//! The shape of a batch, and where each array of its description is.

use crate::abi::Ptr;
use crate::params::{AttentionTile, RecurrentSequence, SplitRow, TopRequest};

/// All that a pass's launches depend on. Its pointers are relative to `base`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// The address of the upload.
    pub base: Ptr<u8>,
    /// Whether the pass ends at the hidden states.
    pub to_states: bool,
    pub tokens: Ptr<u32>,
    /// Each token's position, if the model has learned positions.
    pub positions: Option<Ptr<u32>>,
    /// The rows of each table that stays in its file, in the order of the operations.
    pub looked_up: Vec<Ptr<f32>>,
    /// For each cache group with keys and values, where each token's go.
    pub places: Vec<Option<Ptr<u32>>>,
    pub sequences: Option<Sequences>,
    /// Before `Op::KeepOutputs`, and after it.
    pub phases: [Phase; 2],
    /// The rows that it keeps, unless those are all.
    pub kept_rows: Option<Ptr<u32>>,
    /// One for each output, if any wants only its greatest logits.
    pub top_requests: Option<Ptr<TopRequest>>,
    pub words: Ptr<u32>,
}

/// What depends on the positions of the rows in use.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Phase {
    pub rows: usize,
    /// For each RoPE, `[row][cosines, sines]`.
    pub cos_sin: Vec<Ptr<f32>>,
    /// For each cache group with keys and values.
    pub attention: Vec<Option<Tiles>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tiles {
    pub start: Ptr<AttentionTile>,
    /// A power of two, made up with empty tiles, so that it seldom changes as contexts grow.
    pub count: usize,
    /// One for each row, if any is split.
    pub split_rows: Option<Ptr<SplitRow>>,
}

/// The sequences of a batch, for recurrent layers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Sequences {
    pub start: Ptr<RecurrentSequence>,
    pub count: usize,
    pub of_row: Ptr<u32>,
}

impl Layout {
    /// The address of one of its arrays.
    pub fn locate<T>(&self, relative: Ptr<T>) -> Ptr<T> {
        Ptr::new(self.base.0 + relative.0)
    }
}
