//! A page table: the pages of each cache group that hold the start of a list of tokens.

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{CacheLayout, Checkpoint, Page, PageList, Result, Token};

use super::retention::{ContextShift, first_page_needed};

#[derive(Clone, Default)]
pub(crate) struct Table {
    /// For each cache group. A recurrent group's page is its state after the computed tokens.
    pub pages: Vec<PageList>,
    /// Recurrent states at other positions: in a snapshot, one token back, and in a running
    /// sequence, those that the coming batch is to fill.
    pub checkpoints: Vec<Checkpoint>,
    /// The tokens that have gone through the model, dropped ones included.
    pub computed: usize,
    pub shifted: Option<Shifted>,
}

/// What context shifting has done to a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shifted {
    /// The first tokens, which are as they were.
    pub kept: usize,
    /// The tokens after those, which are gone.
    pub dropped: usize,
    /// The tokens that had been computed at the last shift. The table can't go back before that.
    pub at: usize,
}

impl Table {
    /// A table of no tokens.
    pub fn new(layout: &CacheLayout) -> Self {
        Self { pages: vec![PageList::new(); layout.groups.len()], ..Self::default() }
    }

    pub fn dropped(&self) -> usize {
        self.shifted.map_or(0, |shifted| shifted.dropped)
    }

    /// The positions that are filled.
    pub fn positions(&self) -> usize {
        self.computed - self.dropped()
    }

    /// The first tokens, which no shift has touched. Any request that begins with them may share them.
    pub fn unshifted(&self) -> usize {
        self.shifted.map_or(self.computed, |shifted| shifted.kept)
    }

    pub fn page(&self, group: usize, index: usize) -> Option<&Page> {
        self.pages.get(group)?.get(index)?.as_ref()
    }

    pub fn all_pages(&self) -> impl Iterator<Item = &Page> {
        let checkpoints = self.checkpoints.iter().map(|checkpoint| &checkpoint.state);
        self.pages.iter().flatten().flatten().chain(checkpoints)
    }

    /// The recurrent `group`'s states that have been computed, each with its position.
    pub fn states(&self, group: usize) -> impl Iterator<Item = (usize, &Page)> {
        let earlier = self.checkpoints.iter().map(|it| (it.position, &it.state));
        let current = self.page(group, 0).map(|state| (self.computed, state));
        earlier.chain(current).filter(|(position, _)| (1..=self.computed).contains(position))
    }

    /// A shifted table as it was after `computed` tokens, if it still has all that a sequence needs
    /// to go on from there. The pages are shared.
    pub fn rewound(
        &self,
        layout: &CacheLayout,
        computed: usize,
        shift: Option<ContextShift>,
    ) -> Option<Self> {
        self.shifted.filter(|shifted| computed >= shifted.at)?;
        let mut table = Self { computed, ..self.clone() };
        let positions = table.positions();
        table.release_before(layout, positions, shift);
        let end = positions.div_ceil(PAGE_TOKENS);
        for (group, pages) in layout.groups.iter().zip(&mut table.pages) {
            pages.truncate(end);
            let first = first_page_needed(group, positions, shift);
            pages.get(first..end)?.iter().all(Option::is_some).then_some(())?;
        }
        Some(table)
    }

    /// Drops the pages that a sequence at `position` will never read again.
    pub fn release_before(
        &mut self,
        layout: &CacheLayout,
        position: usize,
        shift: Option<ContextShift>,
    ) {
        for (group, pages) in layout.groups.iter().zip(&mut self.pages) {
            let first = first_page_needed(group, position, shift);
            pages.iter_mut().take(first).for_each(|page| *page = None);
        }
    }

    /// The filled pages in the host's memory and outside the budget, as a snapshot holds them.
    pub fn exported(&self, layout: &CacheLayout) -> Result<Self> {
        let positions = self.positions();
        let mut table = Self { computed: self.computed, shifted: self.shifted, ..Self::default() };
        for (group, pages) in layout.groups.iter().zip(&self.pages) {
            let export = |(index, page): (usize, &Option<Page>)| {
                // A running sequence may be about to write a partial page or a state, in this very step.
                let is_written = group.is_recurrent() || index == positions / PAGE_TOKENS;
                page.as_ref()
                    .map(if is_written { Page::copied } else { Page::exported })
                    .transpose()
            };
            let filled = pages.iter().take(positions.div_ceil(PAGE_TOKENS));
            table.pages.push(filled.enumerate().map(export).collect::<Result<_>>()?);
        }
        Ok(table)
    }
}

/// The number of tokens that both begin with.
pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    const STRIDE: usize = 64;
    let strides = a.as_chunks::<STRIDE>().0.iter().zip(b.as_chunks().0);
    let same = STRIDE * strides.take_while(|(a, b)| a == b).count();
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}
