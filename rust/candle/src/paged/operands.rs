//! The parameters and the page table of paged attention, which all its kernels share.

use std::ops::Range;

use candle_core::Shape;
use rushlight_kernels::Heads;

/// The Metal kernel keeps a head's result in registers. This is the size of DeepSeek's latent.
pub(super) const MAX_VALUE_DIM: usize = 512;
/// The words that a page table has for each row.
pub(super) const ROW_WORDS: usize = 3;

/// The operation. Its operands are all [flat](crate::rows::flat):
///
/// - the queries, `[row][head * dim]` in F32, and if it `has_sinks` one more row that starts with
///   each head's attention sink, since candle allows only three operands;
/// - a layer of the cache, `[part][frame * PAGE_TOKENS][dim]` in F16;
/// - the [words](PageTable::into_words) of a page table, in U32.
///
/// Its result is `[row][head * value dim]` in F32.
#[derive(Clone, Copy)]
pub(crate) struct PagedAttention {
    pub heads: Heads,
    pub scale: f32,
    pub rows: usize,
    pub has_sinks: bool,
}

impl PagedAttention {
    /// Whether it can run such heads. The Metal kernel loads four cells at a time.
    pub fn supports(heads: Heads) -> bool {
        heads.dim.is_multiple_of(4)
            && heads.value_dim().is_multiple_of(4)
            && heads.value_dim() <= MAX_VALUE_DIM
    }

    /// The part of a layer that has the first head's values. A latent is its own value.
    pub(super) fn first_value_part(self) -> usize {
        if self.heads.latent.is_some() { 0 } else { self.heads.kv }
    }

    /// The values in the queries, after which any sinks come.
    pub(super) fn queries_len(self) -> usize {
        self.rows * self.heads.queries * self.heads.dim
    }

    pub(super) fn result_shape(self) -> Shape {
        (self.rows, self.heads.queries * self.heads.value_dim()).into()
    }
}

/// The frames of some sequences, and the positions among them that each row sees.
#[derive(Default)]
pub(crate) struct PageTable {
    /// For each row, where its sequence starts in `frames`, and the positions that it sees.
    rows: Vec<(usize, Range<usize>)>,
    frames: Vec<usize>,
}

impl PageTable {
    /// Adds a sequence, with a row for each of `seen`. Positions count from its first frame.
    pub fn add(
        &mut self,
        frames: impl Iterator<Item = usize>,
        seen: impl Iterator<Item = Range<usize>>,
    ) {
        self.rows.extend(seen.map(|seen| (self.frames.len(), seen)));
        self.frames.extend(frames);
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The table as the kernels read it. Each row has three words: the index of the word with its
    /// first frame, the first position that it sees, and the end of those. The frames follow.
    pub fn into_words(self) -> impl Iterator<Item = usize> {
        let header = ROW_WORDS * self.rows.len();
        let words = move |(frames, seen): (usize, Range<usize>)| -> [usize; ROW_WORDS] {
            [header + frames, seen.start, seen.end]
        };
        self.rows.into_iter().flat_map(words).chain(self.frames)
    }
}
