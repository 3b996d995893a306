//! The pages that hold the cache for the start of a list of tokens.

use rushlight_kernels::{PAGE_TOKENS, PageLayout};
use rushlight_plan::{Page, Result, Token};

#[derive(Clone, Default)]
pub(crate) struct Table {
    pub pages: Vec<Page>,
    /// The tokens that have gone through the model, dropped ones included.
    pub computed: usize,
    pub shifted: Option<Shifted>,
}

/// How a cache has made room for more tokens than the context holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shifted {
    /// The first tokens, which are as they were.
    pub kept: usize,
    /// The tokens after those, which are gone.
    pub dropped: usize,
    /// The tokens that had been computed at the last shift. No earlier state can be had from this.
    pub at: usize,
}

impl Table {
    pub fn dropped(&self) -> usize {
        self.shifted.map_or(0, |shifted| shifted.dropped)
    }

    /// The positions that are filled.
    pub fn positions(&self) -> usize {
        self.computed - self.dropped()
    }

    /// How many tokens it can spare a request that shares `common` with it. Shifted positions
    /// serve only one that `continues` the same generation.
    pub fn reach(&self, common: usize, continues: bool) -> usize {
        let common = common.min(self.computed);
        match self.shifted {
            Some(shifted) if !continues || common < shifted.at => common.min(shifted.kept),
            _ => common,
        }
    }

    /// Its state after a number of tokens that [`Self::reach`] gave. The pages are shared.
    pub fn prefix(&self, computed: usize) -> Self {
        let shifted = self.shifted.filter(|shifted| computed >= shifted.at);
        let mut prefix = Self { pages: Vec::new(), computed, shifted };
        prefix.pages = self.pages[..prefix.positions().div_ceil(PAGE_TOKENS)].to_vec();
        prefix
    }

    /// The same outside the budget. A partial last page is copied, since its sequence writes on.
    pub fn lent(&self, layout: PageLayout) -> Result<Self> {
        let (full, last) = self.pages.split_at(self.positions() / PAGE_TOKENS);
        let mut pages: Vec<_> = full.iter().map(|page| page.lent(layout)).collect::<Result<_>>()?;
        if !self.positions().is_multiple_of(PAGE_TOKENS) {
            pages.push(last[0].copied(layout)?);
        }
        Ok(Self { pages, ..*self })
    }
}

/// The number of tokens that both begin with.
pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    const STRIDE: usize = 64;
    let strides = a.as_chunks::<STRIDE>().0.iter().zip(b.as_chunks().0);
    let same = STRIDE * strides.take_while(|(a, b)| a == b).count();
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}
