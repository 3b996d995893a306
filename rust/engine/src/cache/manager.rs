//! The KV cache manager: gives sequences their pages, from other sequences, the prefix cache, a
//! snapshot or free memory, and takes them back.

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{KvPool, Page, Result};

use super::prefix::{PrefixCache, Scope};
use super::table::{Table, common_prefix};
use crate::sequence::Sequence;

pub(crate) struct CacheManager {
    pool: KvPool,
    prefixes: PrefixCache,
}

/// A running sequence that is about to compute a prefix that another one needs too.
pub(crate) struct Leader {
    /// Among the running sequences.
    pub index: usize,
    pub common_tokens: usize,
}

/// The scopes that a sequence may join: that of its salt, and that of its snapshot if it helps.
fn scopes(sequence: &Sequence) -> impl Iterator<Item = (Scope, Table)> {
    let salt = &sequence.options.salt;
    let from_snapshot = sequence.options.snapshot.as_ref().and_then(|snapshot| {
        let common = common_prefix(snapshot.tokens(), sequence.reusable());
        let table = snapshot.table();
        let table = table.prefix(table.reach(common, sequence.options.resumes));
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
    let eligible = other.shares_pages() && other.scope.as_ref() == Some(scope);
    if eligible { common_prefix(sequence.reusable(), &other.tokens) } else { 0 }
}

/// The running sequence that is worth waiting for: one that will save `sequence` a page or more.
pub(crate) fn find_leader<'a>(
    sequence: &Sequence,
    running: impl Iterator<Item = &'a Sequence>,
) -> Option<Leader> {
    let scopes: Vec<_> = scopes(sequence).map(|(scope, _)| scope).collect();
    let as_leader = |(index, other): (usize, &Sequence)| {
        let common = scopes.iter().map(|scope| overlap(sequence, scope, other)).max()?;
        let helps =
            common > other.table.computed && common >= sequence.table.computed + PAGE_TOKENS;
        helps.then_some(Leader { index, common_tokens: common })
    };
    running.enumerate().filter_map(as_leader).max_by_key(|leader| leader.common_tokens)
}

impl CacheManager {
    pub fn new(pool: KvPool) -> Self {
        Self { pool, prefixes: PrefixCache::default() }
    }

    /// The longest computed prefix of a sequence. Its last page may be shared with one of the
    /// `others`, so it must be copied or released before that one runs.
    pub fn look_up<'a>(
        &mut self,
        sequence: &Sequence,
        others: impl Iterator<Item = &'a Sequence> + Clone,
    ) -> (Scope, Table) {
        let mut best: Option<(Scope, Table)> = None;
        for (scope, mut table) in scopes(sequence) {
            if table.shifted.is_none() {
                let (pages, computed) = self.prefixes.find(&scope, sequence.reusable());
                if computed > table.computed {
                    table.pages.truncate(scope.first_page());
                    table.pages.extend(pages);
                    table.computed = computed;
                }
            }
            for other in others.clone() {
                let continues = (sequence.options.resumes || sequence.options.stream.is_some())
                    && sequence.options.shift == other.options.shift;
                let reach = other.table.reach(overlap(sequence, &scope, other), continues);
                // A device may have a snapshot's pages already, for another request.
                let needs_upload = || !table.pages.iter().all(|page| self.pool.reaches(page));
                if reach > table.computed || reach == table.computed && needs_upload() {
                    table = other.table.prefix(reach);
                }
            }
            if best.as_ref().is_none_or(|(_, best)| table.computed > best.computed) {
                best = Some((scope, table));
            }
        }
        let stream = sequence.options.stream.as_ref();
        if let Some((scope, table)) = stream.and_then(|stream| stream.shifted_cache()) {
            let reach = table.reach(sequence.tokens.len(), true);
            best = best
                .filter(|(_, best)| best.computed >= reach)
                .or_else(|| Some((scope, table.prefix(reach))));
        }
        best.expect("there is always a scope")
    }

    /// Puts what a sequence has computed in the prefix cache.
    pub fn publish(&mut self, sequence: &Sequence) {
        if let Some(scope) = sequence.scope.as_ref().filter(|_| sequence.shares_pages()) {
            self.prefixes.insert(scope, &sequence.tokens, &sequence.table);
        }
    }

    /// Empties the prefix cache.
    pub fn clear(&mut self) {
        self.prefixes = PrefixCache::default();
    }

    /// A table's pages outside the budget, in the host's memory.
    pub fn export(&self, table: &Table) -> Result<Table> {
        let pages = table.pages.iter().map(|page| page.lent(self.pool.layout()));
        Ok(Table { pages: pages.collect::<Result<_>>()?, ..*table })
    }

    /// The pages that must be a sequence's own before it runs: those that it writes, and those
    /// that a device has to be given.
    fn needed(&self, sequence: &Sequence) -> Vec<usize> {
        let (writes, pages) = (sequence.pages_to_write(), &sequence.table.pages);
        let uploads =
            (0..pages.len()).filter(|at| !self.pool.reaches(&pages[*at]) && !writes.contains(at));
        let mut needed: Vec<_> = uploads.chain(writes.clone()).collect();
        needed.sort_unstable();
        needed
    }

    /// Evicts from the prefix cache until a sequence's next pages fit, and says whether they do.
    pub fn evict_for(&mut self, sequence: &Sequence) -> bool {
        let needed = self.needed(sequence);
        let pages = || needed.iter().map(|&at| sequence.table.pages.get(at));
        let lacking = |pool: &KvPool| {
            let new = pages().filter(|page| !page.is_some_and(Page::is_private)).count();
            new.saturating_sub(pool.free())
        };
        self.prefixes.evict(lacking(&self.pool));
        // A page that only the cache and this sequence hold needn't be copied if the cache lets go.
        for page in pages().flatten() {
            if lacking(&self.pool) > 0 {
                self.prefixes.forget(page);
            }
        }
        lacking(&self.pool) == 0
    }

    /// Whether a sequence's next pages would fit if only the `staying` sequences kept theirs.
    pub fn would_fit<'a>(
        &self,
        sequence: &'a Sequence,
        staying: impl Iterator<Item = &'a Sequence>,
    ) -> bool {
        let needed = self.needed(sequence);
        let own = sequence.table.pages.iter().enumerate();
        let read = own.filter(|(at, _)| needed.binary_search(at).is_err()).map(|(_, page)| page);
        distinct(staying.flat_map(|it| &it.table.pages).chain(read)) + needed.len()
            <= self.pool.capacity()
    }

    /// Allocates or copies the pages that a sequence writes next, once they are known to fit.
    pub fn allocate_for(&mut self, sequence: &mut Sequence) -> Result<()> {
        for at in self.needed(sequence) {
            match sequence.table.pages.get_mut(at) {
                Some(page) => self.pool.make_writable(page)?,
                None => sequence.table.pages.push(self.pool.allocate()?),
            }
        }
        Ok(())
    }

    /// The pages of the budget that are in use.
    pub fn used(&self) -> usize {
        self.pool.used()
    }

    /// Those of them that these sequences hold.
    pub fn held_by<'a>(&self, sequences: impl Iterator<Item = &'a Sequence>) -> usize {
        distinct(sequences.flat_map(|sequence| &sequence.table.pages))
    }
}

/// The pages of the budget that these take, a shared one counting once.
fn distinct<'a>(pages: impl Iterator<Item = &'a Page>) -> usize {
    let mut taken = Vec::new();
    for place in pages.filter_map(Page::place) {
        taken.resize(taken.len().max(place + 1), false);
        taken[place] = true;
    }
    taken.into_iter().filter(|&taken| taken).count()
}
