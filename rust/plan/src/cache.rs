//! Cache groups: what a model's layers keep from one token to the next.
//!
//! Layers that keep the same thing form a group, and a page holds it for all layers of one group.
//! A layer with shared KV is in no group: its attention reads an earlier layer's pages.

use rushlight_kernels::{Heads, PAGE_TOKENS, PageLayout};

/// What the layers of a group keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Keys and values, in pages of [`PAGE_TOKENS`] positions.
    Attention {
        /// The shape of the keys and values.
        heads: Heads,
        /// The sliding window: the positions that a token attends to, its own included. `None` is
        /// full attention.
        window: Option<usize>,
        /// Which of the plan's RoPEs the keys are rotated with.
        rope: usize,
    },
    /// A state of fixed size that every token overwrites. A sequence has it in one page.
    Recurrent {
        /// The F32 values in one layer's state.
        values: usize,
    },
}

/// Layers that keep the same kind of cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    /// What they keep.
    pub kind: CacheKind,
    /// Their indexes in the model, in the order in which a page has them.
    pub layers: Vec<usize>,
}

/// Where one layer's cache is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLayer {
    /// An index into [`CacheLayout::groups`].
    pub group: usize,
    /// The layer's index within that group's pages.
    pub index: usize,
}

/// All the cache groups of a model. At most one is recurrent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CacheLayout {
    /// In the order of their first layers.
    pub groups: Vec<CacheGroup>,
    /// The layers that keep nothing, and read an earlier layer's keys and values.
    pub shared_layers: Vec<usize>,
    /// Whether keys and values come from embeddings of their positions. Then they can't be shifted,
    /// and no group's `rope` is used.
    pub has_learned_positions: bool,
}

impl CacheGroup {
    /// The shape of its keys and values, unless it is recurrent.
    pub fn heads(&self) -> Option<Heads> {
        if let CacheKind::Attention { heads, .. } = self.kind { Some(heads) } else { None }
    }

    /// Its sliding window, if it has one.
    pub fn window(&self) -> Option<usize> {
        if let CacheKind::Attention { window, .. } = self.kind { window } else { None }
    }

    /// Whether it keeps a state, and no keys and values.
    pub fn is_recurrent(&self) -> bool {
        matches!(self.kind, CacheKind::Recurrent { .. })
    }

    /// Whether it keeps every position.
    pub fn is_full(&self) -> bool {
        matches!(self.kind, CacheKind::Attention { window: None, .. })
    }

    /// `"full"`, `"window"` or `"recurrent"`.
    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            CacheKind::Attention { window: None, .. } => "full",
            CacheKind::Attention { .. } => "window",
            CacheKind::Recurrent { .. } => "recurrent",
        }
    }

    /// The shape of its pages, unless it is recurrent.
    pub fn page_layout(&self) -> Option<PageLayout> {
        self.heads().map(|heads| heads.layout(self.layers.len()))
    }

    /// The bytes of one layer in a page.
    pub fn layer_bytes(&self) -> usize {
        match self.kind {
            CacheKind::Attention { heads, .. } => heads.layout(1).bytes(),
            CacheKind::Recurrent { values } => values * size_of::<f32>(),
        }
    }

    /// The bytes of a page.
    pub fn page_bytes(&self) -> usize {
        self.layers.len() * self.layer_bytes()
    }

    /// The bytes that each position takes while it is kept.
    pub fn token_bytes(&self) -> usize {
        self.page_layout().map_or(0, PageLayout::token_bytes)
    }

    /// The most pages that one sequence holds at a time in a `context`, if it runs up to `chunk`
    /// tokens in a batch.
    pub fn peak_pages(&self, context: usize, chunk: usize) -> usize {
        let pages = |positions: usize| positions.div_ceil(PAGE_TOKENS);
        match self.kind {
            CacheKind::Recurrent { .. } => 1,
            CacheKind::Attention { window: None, .. } => pages(context),
            CacheKind::Attention { window: Some(window), .. } => {
                // A run of positions may straddle one page more than its length needs. A context
                // shift holds the window both where it is and where it moves to.
                let (running, shifting) = (pages(window + chunk) + 1, 2 * pages(window) + 3);
                running.max(shifting).min(pages(context))
            }
        }
    }
}

impl CacheLayout {
    /// Puts a layer in the group of this kind, which is added if it is the first.
    pub fn add(&mut self, kind: CacheKind, layer: usize) -> CacheLayer {
        let group = self.groups.iter().position(|group| group.kind == kind).unwrap_or_else(|| {
            self.groups.push(CacheGroup { kind, layers: Vec::new() });
            self.groups.len() - 1
        });
        assert!(self.groups.iter().filter(|group| group.is_recurrent()).count() <= 1);
        self.groups[group].layers.push(layer);
        CacheLayer { group, index: self.groups[group].layers.len() - 1 }
    }

    /// The index of the recurrent group, if there is one.
    pub fn recurrent_group(&self) -> Option<usize> {
        self.groups.iter().position(CacheGroup::is_recurrent)
    }

    /// The bytes that each position takes while every group keeps it.
    pub fn token_bytes(&self) -> usize {
        self.groups.iter().map(CacheGroup::token_bytes).sum()
    }

    /// [`CacheGroup::peak_pages`] of each group.
    pub fn peak_pages(&self, context: usize, chunk: usize) -> Vec<usize> {
        self.groups.iter().map(|group| group.peak_pages(context, chunk)).collect()
    }

    /// The bytes of so many pages of each group.
    pub fn bytes(&self, pages: &[usize]) -> usize {
        let sizes = self.groups.iter().zip(pages);
        let sizes = sizes.map(|(group, &count)| group.page_bytes().saturating_mul(count));
        sizes.fold(0, usize::saturating_add)
    }
}
