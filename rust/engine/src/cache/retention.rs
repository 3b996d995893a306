//! Which positions a sequence still needs, under sliding windows and context shifting.

use std::ops::Range;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::CacheGroup;

/// Context shifting. When the context is full, the first `keep` tokens stay, the older half of the
/// rest is dropped, and the newer half moves back. A shifted cache is a function of this and of the
/// tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextShift {
    pub context: usize,
    /// Less than the context.
    pub keep: usize,
}

impl ContextShift {
    /// The positions that one shift drops.
    pub fn distance(self) -> usize {
        (self.context - self.keep).div_ceil(2)
    }

    /// The positions that are filled after a shift.
    pub fn remaining(self) -> usize {
        self.context - self.distance()
    }

    /// The positions of a group that a shift writes. Their content comes from `distance` later.
    pub fn targets(self, group: &CacheGroup) -> Range<usize> {
        self.keep.max(window_start(group, self.remaining()))..self.remaining()
    }

    /// The oldest position of a group that is read by the next shift, or attended to after it. A
    /// window can then reach back into the kept tokens.
    fn oldest_needed(self, group: &CacheGroup) -> usize {
        let start = window_start(group, self.remaining());
        if start < self.keep { start } else { start + self.distance() }
    }
}

/// The start of the first page that the token at `position` attends to. Pages are kept and moved
/// whole, so that every page in a table is valid from its start.
fn window_start(group: &CacheGroup, position: usize) -> usize {
    let first = group.window().map_or(0, |window| (position + 1).saturating_sub(window));
    first - first % PAGE_TOKENS
}

/// The index of the first page of a group that a sequence needs if its next token is at `position`.
pub(crate) fn first_page_needed(
    group: &CacheGroup,
    position: usize,
    shift: Option<ContextShift>,
) -> usize {
    let for_shift = shift.map_or(usize::MAX, |shift| shift.oldest_needed(group));
    window_start(group, position).min(for_shift) / PAGE_TOKENS
}
