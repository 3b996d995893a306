//! Branch points: the positions in a sequence from which a later prompt is likely to go on.
//!
//! A recurrent state can't be rewound, so a checkpoint of it is kept at each branch point. A sliding
//! window's pages before a branch point are evicted later than the others behind the window.

use std::collections::BTreeSet;
use std::ops::Range;

use rushlight_kernels::PAGE_TOKENS;

/// Positions between the checkpoints of a long prompt. A state takes about as much memory as the
/// keys and values of 1,500 tokens in Qwen3.5, so these take less than the prompt's own pages.
const CHECKPOINT_INTERVAL: usize = 2048;

#[derive(Clone, Default)]
pub(crate) struct BranchPoints(BTreeSet<usize>);

impl BranchPoints {
    pub fn insert(&mut self, position: usize) {
        self.0.insert(position);
    }

    /// Adds a branch point, unless another one lies less than a page before it.
    /// Reading so few tokens again is cheaper than keeping a state.
    pub fn insert_unless_near(&mut self, position: usize) {
        let near = position.saturating_sub(PAGE_TOKENS - 1).max(1)..position + 1;
        if !self.any_in(near) {
            self.insert(position);
        }
    }

    pub fn any_in(&self, positions: Range<usize>) -> bool {
        self.0.range(positions.start..).next().is_some_and(|&point| point < positions.end)
    }

    /// The positions that get a checkpoint while the tokens at `run` are computed, in order.
    pub fn checkpoints(&self, run: Range<usize>) -> impl Iterator<Item = usize> {
        (run.start + 1..=run.end)
            .filter(|position| position % CHECKPOINT_INTERVAL == 0 || self.0.contains(position))
    }
}
