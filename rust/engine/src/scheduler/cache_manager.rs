//! Where a sequence's pages come from and go to: other sequences, the prefix cache, a snapshot,
//! and the pool.

use std::collections::HashSet;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{KvPool, Page, Result};

use super::sequence::Sequence;
use crate::cache::{PrefixCache, Scope, Table, common_prefix};

pub(super) struct CacheManager {
    pub pool: KvPool,
    pub cache: PrefixCache,
}

/// The scopes that a sequence may join: that of its salt, and that of its snapshot if it helps.
fn scopes(sequence: &Sequence) -> impl Iterator<Item = (Scope, Table)> {
    let salt = &sequence.options.salt;
    let from_snapshot = sequence.options.snapshot.as_ref().and_then(|snapshot| {
        let common = common_prefix(snapshot.tokens(), sequence.reusable());
        let table = snapshot
            .table()
            .prefix(snapshot.table().reach(common, sequence.options.resumes.is_some()));
        let snapshot = Some((snapshot.id(), table.positions() / PAGE_TOKENS));
        (table.computed > 0).then(|| (Scope { salt: salt.clone(), snapshot }, table))
    });
    // The same tokens make another cache if they were shifted at other places, or never.
    let is_bound = from_snapshot.as_ref().is_some_and(|(_, table)| table.shifted.is_some());
    let open = (Scope { salt: salt.clone(), snapshot: None }, Table::default());
    (!is_bound).then_some(open).into_iter().chain(from_snapshot)
}

/// How many of the sequence's tokens `other` has too, whether it has computed them yet or not.
fn overlap(sequence: &Sequence, scope: &Scope, other: &Sequence) -> usize {
    let eligible = other.shares() && other.scope.as_ref() == Some(scope);
    if eligible { common_prefix(sequence.reusable(), &other.tokens) } else { 0 }
}

/// A running sequence that is about to compute a page or more of what this one would have to, and
/// the number of tokens that it has to go for that.
pub(super) fn leader(
    sequences: &[Sequence],
    index: usize,
    running: impl Iterator<Item = usize>,
) -> Option<(usize, usize)> {
    let sequence = &sequences[index];
    let scopes: Vec<_> = scopes(sequence).map(|(scope, _)| scope).collect();
    let gain = |leader: usize| {
        let other = &sequences[leader];
        let common = scopes.iter().map(|scope| overlap(sequence, scope, other)).max()?;
        let ahead = common.checked_sub(other.table.computed).filter(|&tokens| tokens > 0)?;
        (common >= sequence.table.computed + PAGE_TOKENS).then_some((common, leader, ahead))
    };
    running.filter_map(gain).max().map(|(_, leader, ahead)| (leader, ahead))
}

impl CacheManager {
    pub fn new(pool: KvPool) -> Self {
        Self { pool, cache: PrefixCache::default() }
    }

    /// Gives a sequence the longest start that it may have. It must then [claim](Self::claim) its
    /// last page or be detached, before anyone writes that.
    pub fn attach(&mut self, sequences: &mut [Sequence], index: usize) {
        let sequence = &sequences[index];
        let mut best: Option<(Scope, Table)> = None;
        for (scope, mut table) in scopes(sequence) {
            if table.shifted.is_none() {
                let (pages, computed) = self.cache.find(&scope, sequence.reusable());
                if computed > table.computed {
                    table.pages.truncate(scope.first_page());
                    table.pages.extend(pages);
                    table.computed = computed;
                }
            }
            for other in sequences.iter() {
                let continues = (sequence.options.resumes.is_some() || sequence.is_bookmark())
                    && sequence.options.window == other.options.window;
                let reach = other.table.reach(overlap(sequence, &scope, other), continues);
                // A device may have a snapshot's pages already, for another request.
                let is_distant = || !table.pages.iter().all(|page| self.pool.reaches(page));
                if reach > table.computed || reach == table.computed && is_distant() {
                    table = other.table.prefix(reach);
                }
            }
            if best.as_ref().is_none_or(|(_, best)| table.computed > best.computed) {
                best = Some((scope, table));
            }
        }
        if let Some((scope, table)) =
            sequence.options.stream.as_ref().and_then(|stream| stream.remains())
        {
            let reach = table.reach(sequence.tokens.len(), true);
            best = best
                .filter(|(_, best)| best.computed >= reach)
                .or_else(|| Some((scope, table.prefix(reach))));
        }
        let (scope, table) = best.expect("there is always a scope");
        (sequences[index].scope, sequences[index].table) = (Some(scope), table);
    }

    /// Leaves what a sequence has computed for later requests.
    pub fn publish(&mut self, sequence: &Sequence) {
        if let Some(scope) = sequence.scope.as_ref().filter(|_| sequence.shares()) {
            self.cache.insert(scope, &sequence.tokens, &sequence.table);
        }
    }

    /// Makes the pages that a sequence writes next its own, if the budget allows that. The cache
    /// gives way first, and then the `victims` in order, but only if that would be enough.
    pub fn claim(
        &mut self,
        sequences: &mut [Sequence],
        index: usize,
        victims: impl FnOnce(&[Sequence]) -> Vec<usize>,
    ) -> Result<bool> {
        let (writes, own) = (sequences[index].writes(), &sequences[index].table.pages);
        // Pages that a device has to be given count as written.
        let distant =
            (0..own.len()).filter(|at| !self.pool.reaches(&own[*at]) && !writes.contains(at));
        let mut writes: Vec<_> = distant.chain(writes.clone()).collect();
        writes.sort_unstable();
        if !self.make_room(&sequences[index], &writes) {
            let victims = victims(sequences);
            let leaving: HashSet<_> = victims.iter().chain([&index]).collect();
            let others = (0..sequences.len()).filter(|other| !leaving.contains(other));
            let staying = others.flat_map(|other| &sequences[other].table.pages);
            let read = own
                .iter()
                .enumerate()
                .filter(|(at, _)| writes.binary_search(at).is_err())
                .map(|(_, page)| page);
            if places(staying.chain(read)) + writes.len() > self.pool.capacity() {
                return Ok(false);
            }
            for victim in victims {
                self.publish(&sequences[victim]);
                sequences[victim].detach();
                if self.make_room(&sequences[index], &writes) {
                    break;
                }
            }
        }
        let sequence = &mut sequences[index];
        for at in writes {
            match sequence.table.pages.get_mut(at) {
                Some(page) => self.pool.make_writable(page)?,
                None => sequence.table.pages.push(self.pool.allocate()?),
            }
        }
        Ok(true)
    }

    /// Takes from the cache until the pages that a sequence lacks are free, if that is enough.
    fn make_room(&mut self, sequence: &Sequence, writes: &[usize]) -> bool {
        let written = || writes.iter().map(|&at| sequence.table.pages.get(at));
        let lacking = |pool: &KvPool| {
            written()
                .filter(|page| !page.is_some_and(Page::is_private))
                .count()
                .saturating_sub(pool.free())
        };
        self.cache.evict(lacking(&self.pool));
        // A page that only the cache and this sequence hold needn't be copied if the cache lets go.
        for page in written().flatten() {
            if lacking(&self.pool) > 0 {
                self.cache.forget(page);
            }
        }
        lacking(&self.pool) == 0
    }
}

/// The places in the budget that these pages take.
pub(super) fn places<'a>(pages: impl Iterator<Item = &'a Page>) -> usize {
    let mut taken = Vec::new();
    for place in pages.filter_map(Page::place) {
        taken.resize(taken.len().max(place + 1), false);
        taken[place] = true;
    }
    taken.into_iter().filter(|&taken| taken).count()
}
