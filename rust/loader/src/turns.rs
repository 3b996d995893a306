//! Executors that take turns on the process's cores with those of other models.

use std::ops::Range;
use std::sync::Arc;

use rushlight_kernels::{Cores, Pool};
use rushlight_plan::{
    EncoderExecutor, EncoderInput, Executor, Page, PageList, Profile, Result, Segment,
};

/// Runs each forward pass of another executor in a turn of its `pool`.
pub(crate) struct TakingTurns<E> {
    pub inner: E,
    pub pool: Pool,
    pub cores: Arc<Cores>,
}

impl<E: Executor> Executor for TakingTurns<E> {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        let _turn = self.pool.take_turn(&self.cores);
        self.inner.forward(batch)
    }

    fn embed(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        let _turn = self.pool.take_turn(&self.cores);
        self.inner.embed(batch)
    }

    fn profile(&self) -> Profile {
        self.inner.profile()
    }

    fn accept_drafts(&mut self, pages: &mut [PageList], drafts: Range<usize>) -> Result<()> {
        self.inner.accept_drafts(pages, drafts)
    }

    fn shift(
        &mut self,
        group: usize,
        pages: &mut [Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        self.inner.shift(group, pages, positions, distance)
    }
}

impl<E: EncoderExecutor> EncoderExecutor for TakingTurns<E> {
    fn encode(
        &mut self,
        batch: &[EncoderInput<'_>],
        should_stop: &dyn Fn() -> bool,
    ) -> Result<&[f32]> {
        let _turn = self.pool.take_turn(&self.cores);
        self.inner.encode(batch, should_stop)
    }
}
