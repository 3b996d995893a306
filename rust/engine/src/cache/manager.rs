//! The KV cache manager: gives sequences their pages within `kv_memory`, and takes them back into
//! the prefix cache.

use std::cell::Cell;
use std::ops::Range;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{CacheGroup, CacheLayout, Checkpoint, KvPool, Page, PageId, Result};

use super::lookup::{Hit, key, longest_hit};
use super::prefix::{PrefixCache, Priority};
use super::retention::first_page_needed;
use crate::sequence::Sequence;

pub(crate) struct CacheManager {
    pool: KvPool,
    prefixes: PrefixCache,
    max_chunk: usize,
    /// The bytes that sequences hold, unless a page may have changed hands since they were counted.
    held_bytes: Cell<Option<usize>>,
}

/// A place in a page table: a cache group, and an index into its pages.
type Entry = (usize, usize);

impl CacheManager {
    /// The pool must hold a sequence of `context` tokens that runs a page at a time.
    pub fn new(pool: KvPool, context: usize, batch_tokens: usize) -> Self {
        let fits = |&chunk: &usize| pool.fits(&pool.layout().peak_pages(context, chunk));
        let mut chunks = (PAGE_TOKENS..=batch_tokens).rev();
        let max_chunk = chunks.find(fits).unwrap_or(batch_tokens.min(PAGE_TOKENS));
        Self { pool, prefixes: PrefixCache::default(), max_chunk, held_bytes: Cell::default() }
    }

    pub fn layout(&self) -> &CacheLayout {
        self.pool.layout()
    }

    /// The most tokens that a sequence runs in one batch. A window group holds a chunk on top of
    /// its window, so this is less than a whole batch if `kv_memory` is that tight.
    pub fn max_chunk(&self) -> usize {
        self.max_chunk
    }

    /// The longest computed prefix of a sequence. Its last page and its state may be shared with
    /// one of the `others`, so they must be copied or released before that one runs.
    pub fn look_up<'a>(
        &mut self,
        sequence: &Sequence,
        others: impl Iterator<Item = &'a Sequence> + Clone,
    ) -> Hit {
        self.held_bytes.take();
        let hit = longest_hit(sequence, others, &self.prefixes, &self.pool);
        for (group, index) in self.deepest_first(hit.table.positions()) {
            hit.table.page(group, index).inspect(|page| self.prefixes.touch(page));
        }
        hit
    }

    /// Puts all that a sequence holds in the prefix cache. Shifted positions stay out.
    pub fn publish(&mut self, sequence: &Sequence) {
        self.held_bytes.take();
        let Some(scope) = sequence.scope.as_ref().filter(|_| sequence.shares_pages()) else {
            return;
        };
        let end = sequence.table.unshifted();
        for (group, index) in self.deepest_first(end) {
            let Some(page) = sequence.table.page(group, index) else { continue };
            if self.layout().groups[group].is_recurrent() {
                self.prefixes.insert_state(key(sequence, scope, group, end), page);
            } else {
                let key = key(sequence, scope, group, end.min((index + 1) * PAGE_TOKENS));
                self.prefixes.insert_page(key, page, Priority::Normal);
            }
        }
    }

    /// The entries of a table of so many positions, in the order in which they should be evicted:
    /// the state, and then the pages from the last to the first. What is left is then a prefix,
    /// which a full group can use by itself.
    fn deepest_first(&self, positions: usize) -> Vec<Entry> {
        let (groups, recurrent) = (0..self.layout().groups.len(), self.layout().recurrent_group());
        let groups = groups.filter(|&group| Some(group) != recurrent);
        let indexes = (0..positions.div_ceil(PAGE_TOKENS)).rev();
        let pages = indexes.flat_map(|index| groups.clone().map(move |group| (group, index)));
        recurrent
            .filter(|_| positions > 0)
            .map(|group| (group, 0))
            .into_iter()
            .chain(pages)
            .collect()
    }

    /// Moves what a sequence no longer needs to the prefix cache: the checkpoints that it has just
    /// filled, and the pages that are behind a sliding window at `position`.
    pub fn release_unneeded(&mut self, sequence: &mut Sequence, position: usize) {
        let Self { pool, prefixes, held_bytes, .. } = self;
        let checkpoints = std::mem::take(&mut sequence.table.checkpoints);
        let scope = sequence.scope.clone().filter(|_| sequence.shares_pages());
        for (group, kind) in pool.layout().groups.iter().enumerate() {
            if let Some(scope) = scope.as_ref().filter(|_| kind.is_recurrent()) {
                for Checkpoint { position, state } in &checkpoints {
                    prefixes.insert_state(key(sequence, scope, group, *position), state);
                }
            }
            let Some(window) = kind.window() else { continue };
            for index in 0..first_page_needed(kind, position, sequence.options.shift) {
                let end = (index + 1) * PAGE_TOKENS;
                let Some(page) = sequence.table.pages[group][index].take() else { continue };
                held_bytes.take();
                if let Some(scope) = scope.as_ref().filter(|_| end <= sequence.table.unshifted()) {
                    // A prompt that branches up to a page before a branch point attends to it too.
                    let seen_from = index * PAGE_TOKENS + 1..end + window + PAGE_TOKENS;
                    let is_needed = sequence.branch_points.any_in(seen_from);
                    let priority = if is_needed { Priority::Normal } else { Priority::Low };
                    prefixes.insert_page(key(sequence, scope, group, end), &page, priority);
                }
            }
        }
    }

    /// Says whether evicted pages stay in memory, for the pages that they make room for.
    pub fn keep_freed(&self, keep: bool) {
        self.pool.keep_freed(keep);
    }

    /// Empties the prefix cache.
    pub fn clear(&mut self) {
        self.held_bytes.take();
        self.prefixes = PrefixCache::default();
    }

    /// The indexes of the pages of a group that a sequence writes next.
    ///
    /// A full group reserves the whole prompt at once, so that a prompt starts only if it can end.
    /// A window group takes a chunk at a time, and releases as much.
    fn written(&self, sequence: &Sequence, group: &CacheGroup) -> Range<usize> {
        let start = sequence.table.positions();
        let positions = match sequence.options.shift.filter(|_| sequence.must_shift()) {
            Some(shift) => shift.targets(group),
            None if group.is_recurrent() => return 0..1,
            None if group.is_full() => start..start + sequence.runnable(),
            None => start..start + sequence.runnable().min(self.max_chunk),
        };
        positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
    }

    /// The pages that must be a sequence's own before it runs, in order: those that it writes, and
    /// those of a snapshot that a device has to be given.
    fn needed(&self, sequence: &Sequence) -> Vec<Entry> {
        let mut needed = Vec::new();
        for (group, kind) in self.layout().groups.iter().enumerate() {
            let written = self.written(sequence, kind);
            if self.pool.is_on_device() {
                let pages = sequence.table.pages[group].iter().enumerate();
                let uploads = pages.filter(|(index, page)| {
                    !written.contains(index)
                        && page.as_ref().is_some_and(|page| !self.pool.is_readable(page))
                });
                needed.extend(uploads.map(|(index, _)| (group, index)));
            }
            needed.extend(written.map(|index| (group, index)));
        }
        needed.sort_unstable();
        needed
    }

    /// Evicts from the prefix cache until a sequence's next pages fit. If that isn't enough, it
    /// evicts nothing and returns false.
    pub fn evict_for(&mut self, sequence: &Sequence) -> bool {
        let (mut pages, mut to_copy) = (self.pool.used(), Vec::new());
        for (group, index) in self.needed(sequence) {
            let page = sequence.table.page(group, index);
            if page.is_none_or(|page| page.holders() != 1) {
                pages[group] += 1;
                to_copy.extend(page);
            }
        }
        self.prefixes.evict(&self.pool, pages, &to_copy)
    }

    /// Whether a sequence's next pages would fit if only the `staying` sequences kept theirs.
    pub fn would_fit<'a>(
        &self,
        sequence: &'a Sequence,
        staying: impl Iterator<Item = &'a Sequence>,
    ) -> bool {
        let needed = self.needed(sequence);
        let lists = sequence.table.pages.iter().enumerate();
        let entries = lists.flat_map(|(group, list)| (0..list.len()).map(move |at| (group, at)));
        let only_read = entries.filter(|entry| needed.binary_search(entry).is_err());
        let only_read = only_read.filter_map(|(group, index)| sequence.table.page(group, index));
        let mut pages = self.count(staying.flat_map(|it| it.table.all_pages()).chain(only_read));
        needed.iter().for_each(|&(group, _)| pages[group] += 1);
        self.pool.fits(&pages)
    }

    /// Allocates or copies the pages that a sequence writes next, once they are known to fit.
    pub fn allocate_for(&mut self, sequence: &mut Sequence) -> Result<()> {
        for (group, index) in self.needed(sequence) {
            let list = &mut sequence.table.pages[group];
            list.resize(list.len().max(index + 1), None);
            if list[index].as_ref().is_none_or(|page| page.holders() != 1) {
                self.held_bytes.take();
            }
            match &mut list[index] {
                Some(page) => self.pool.make_writable(group, page)?,
                empty => *empty = Some(self.pool.allocate(group)?),
            }
        }
        Ok(())
    }

    /// Allocates a checkpoint for each branch point among a sequence's next `tokens`, for the
    /// executor to fill. A checkpoint only saves later work, so no sequence is preempted for one.
    pub fn allocate_checkpoints(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        let Some(group) = self.layout().recurrent_group() else { return Ok(()) };
        if !sequence.shares_pages() || sequence.is_decoding() {
            return Ok(());
        }
        let start = sequence.table.computed;
        for position in sequence.branch_points.checkpoints(start..start + tokens) {
            let mut pages = self.pool.used();
            pages[group] += 1;
            if self.prefixes.evict(&self.pool, pages, &[]) {
                self.held_bytes.take();
                let state = self.pool.allocate(group)?;
                sequence.table.checkpoints.push(Checkpoint { position, state });
            }
        }
        Ok(())
    }

    /// The bytes of `kv_memory` that are in use.
    pub fn used_bytes(&self) -> usize {
        self.layout().bytes(&self.pool.used())
    }

    /// Those of them that sequences hold, all of which must be given. Most decoding steps move no
    /// page, and then nothing is counted.
    pub fn bytes_held_by<'a>(
        &self,
        sequences: impl Iterator<Item = &'a Sequence> + Clone,
    ) -> usize {
        let count = || {
            let pages = sequences.clone().flat_map(|sequence| sequence.table.all_pages());
            self.layout().bytes(&self.count(pages))
        };
        let held = self.held_bytes.get().unwrap_or_else(count);
        debug_assert_eq!(held, count(), "a page has changed hands unnoticed");
        self.held_bytes.set(Some(held));
        held
    }

    /// The pages of each group among these that count against the budget, a shared one only once.
    fn count<'a>(&self, pages: impl Iterator<Item = &'a Page>) -> Vec<usize> {
        let mut seen = vec![Vec::new(); self.layout().groups.len()];
        for PageId { group, number } in pages.filter_map(Page::id) {
            let seen = &mut seen[group];
            seen.resize(seen.len().max(number + 1), false);
            seen[number] = true;
        }
        seen.iter().map(|seen| seen.iter().filter(|&&seen| seen).count()).collect()
    }
}
