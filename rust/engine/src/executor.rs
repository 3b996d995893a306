//! What the scheduler asks of a device: one forward pass over a flat batch.

use std::ops::Range;

use crate::{Page, Profile, Result, Token};

/// The largest batch that an executor is prepared for.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// Tokens, over all segments.
    pub tokens: usize,
    /// Tokens that want logits.
    pub outputs: usize,
}

/// Consecutive tokens of one sequence. Prefill and decode differ only in how many there are.
pub struct Segment<'a> {
    /// At least one.
    pub tokens: &'a [Token],
    /// The position of the first of them.
    pub position: usize,
    /// The sequence's cache: filled up to `position`, with room for these tokens.
    pub pages: &'a mut [Page],
    /// How many of the last tokens want logits.
    pub outputs: usize,
}

/// Runs a model.
pub trait Executor: Send {
    /// Extends each segment's cache, and returns a row of logits for each output, in order.
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> &mut [f32];

    /// Where the time of its passes has gone, if it knows.
    fn profile(&self) -> Profile {
        Profile::default()
    }

    /// Moves the cache at `positions` back by `distance`, as if it had been computed there. The
    /// pages that it lands in are the sequence's own.
    fn shift(&mut self, pages: &mut [Page], positions: Range<usize>, distance: usize)
    -> Result<()>;
}
