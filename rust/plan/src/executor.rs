//! What the scheduler asks of a device: one forward pass over a flat batch.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use rushlight_kernels::{Format, History, Pool};

use crate::{Frames, Page, Plan, Profile, Progress, Result, Token};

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

impl History for Segment<'_> {
    fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }

    fn page(&self, index: usize) -> &[u8] {
        self.pages[index].bytes()
    }
}

/// Runs a model.
pub trait Executor: Send {
    /// Extends each segment's cache, and returns a row of logits for each output, in order.
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]>;

    /// The same with a row of hidden states for each output, of which there may be any number.
    fn embed(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]>;

    /// Where the time of its passes has gone, if it knows.
    fn profile(&self) -> Profile {
        Profile::default()
    }

    /// Moves the cache at `positions` back by `distance`, as if it had been computed there. The
    /// pages that it lands in are the sequence's own.
    fn shift(&mut self, pages: &mut [Page], positions: Range<usize>, distance: usize)
    -> Result<()>;
}

/// Something other than the CPU executor that can run a plan, in memory of its own.
pub trait Device: Debug + Send + Sync {
    /// As users name it.
    fn name(&self) -> &str;

    /// The format in which it keeps weights of this one.
    fn stores(&self, format: Format) -> Format;

    /// The bytes that it has free, or `None` if its memory is the process's.
    fn free_memory(&self) -> Result<Option<usize>>;

    /// Takes the plan's weights, and makes room for so many pages. `pool` is for converting.
    fn load(
        &self,
        plan: Plan,
        pages: usize,
        pool: &mut Pool,
        progress: &mut Progress<'_>,
    ) -> Result<Loaded>;
}

/// A plan on a [`Device`].
pub struct Loaded {
    /// Every page of its batches must be in one of the `frames`.
    pub executor: Box<dyn Executor>,
    /// The memory of its cache.
    pub frames: Arc<dyn Frames>,
    /// What the user may want to know about the load.
    pub notes: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
}
