//! The prefix cache: pages and recurrent states that requests have left, found again by their tokens.
//!
//! Every entry stands alone, under the hash of the tokens before its page and the tokens within it.
//! A window's pages can thus be found after those before them have been evicted.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use rushlight_plan::{KvPool, Page, PageId, Token};

use super::hash::PrefixHash;
use super::table::common_prefix;

/// Who may share a page.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scope {
    pub salt: Option<Arc<str>>,
    /// A snapshot's id. What is computed on top of a snapshot serves only the requests that pass
    /// that snapshot, so a file that is damaged or forged reaches no others.
    pub snapshot: Option<u64>,
    /// Whether that snapshot's shifted positions are in use. The same tokens make another cache if
    /// they were shifted at other places, or never.
    pub shifted: bool,
}

/// Keys that differ only in their tokens are neighbours in the order of keys.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub prefix: PrefixHash,
    pub group: usize,
    pub scope: Scope,
    /// The tokens that the page holds. For a state, those from the last page boundary up to it.
    pub tokens: Arc<[Token]>,
}

impl Key {
    fn is_sibling(&self, other: &Self) -> bool {
        self.prefix == other.prefix && self.group == other.group && self.scope == other.scope
    }
}

/// Which entries are evicted first. Within a priority, the least recently used go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    /// A page behind a sliding window, at a place where no prompt is expected to branch.
    Low,
    Normal,
}

/// A priority and the time of the last use.
type EvictionRank = (Priority, u64);

struct Entry {
    page: Page,
    rank: EvictionRank,
}

#[derive(Default)]
pub(super) struct PrefixCache {
    entries: BTreeMap<Key, Entry>,
    by_rank: BTreeMap<EvictionRank, Key>,
    /// A page is in one entry at most, so that removing the entry can free it.
    by_page: HashMap<PageId, Key>,
    clock: u64,
}

impl PrefixCache {
    /// The page that begins with the most of the key's tokens, and with how many.
    pub fn find_page(&self, key: &Key) -> Option<(&Page, usize)> {
        self.nearest(key).map(|(key, common)| (&self.entries[key].page, common))
    }

    /// The states after any start of the key's tokens, each with the length of that start.
    pub fn find_states(&self, key: &Key) -> Vec<(&Page, usize)> {
        let first = Key { tokens: key.tokens[..1].into(), ..key.clone() };
        let candidates = self.entries.range(&first..=key);
        let starts = candidates.filter(|(other, _)| key.tokens.starts_with(&other.tokens));
        starts.map(|(other, entry)| (&entry.page, other.tokens.len())).collect()
    }

    /// Keeps a page of keys and values, unless one with the same tokens or more is here.
    pub fn insert_page(&mut self, key: Key, page: &Page, priority: Priority) {
        match self.nearest(&key).map(|(known, common)| (known.clone(), common)) {
            Some((known, common)) if common == key.tokens.len() => {
                return self.touch_key(known, priority);
            }
            // A partial page that this one continues is of no more use.
            Some((known, common)) if common == known.tokens.len() => self.remove(&known),
            _ => {}
        }
        self.add(key, page, priority);
    }

    /// Keeps a recurrent state, unless the one after the same tokens is here.
    pub fn insert_state(&mut self, key: Key, state: &Page) {
        if self.entries.contains_key(&key) {
            self.touch_key(key, Priority::Normal);
        } else {
            self.add(key, state, Priority::Normal);
        }
    }

    /// Marks a page as just used, if it is here.
    pub fn touch(&mut self, page: &Page) {
        if let Some(key) = self.key_of(page).cloned() {
            self.touch_key(key, Priority::Normal);
        }
    }

    /// Evicts until the pool can hold `pages` of each group, counting those in use now. If it
    /// can't, nothing is evicted.
    ///
    /// `to_copy` are pages that the caller is about to copy on write, and has counted the copies of.
    /// As a last resort the cache lets go of those, which then need no copy.
    pub fn evict(&mut self, pool: &KvPool, mut pages: Vec<usize>, to_copy: &[&Page]) -> bool {
        let unused = self.by_rank.values().filter(|key| self.entries[key].page.holders() == 1);
        let shared_with_caller = to_copy.iter().filter(|page| page.holders() == 2);
        let mut candidates = unused.chain(shared_with_caller.filter_map(|page| self.key_of(page)));
        let mut evicted = Vec::new();
        while !pool.fits(&pages) {
            let Some(key) = candidates.find(|key| pool.is_over(&pages, key.group)) else {
                return false;
            };
            pages[key.group] -= 1;
            evicted.push(key.clone());
        }
        evicted.iter().for_each(|key| self.remove(key));
        true
    }

    fn key_of(&self, page: &Page) -> Option<&Key> {
        self.by_page.get(&page.id()?)
    }

    /// The sibling that begins with the most of the key's tokens, if any, and with how many.
    fn nearest(&self, key: &Key) -> Option<(&Key, usize)> {
        let before = self.entries.range(..=key).next_back();
        let after = self.entries.range((Excluded(key), Unbounded)).next();
        let siblings = after.into_iter().chain(before).filter(|(other, _)| other.is_sibling(key));
        let measured =
            siblings.map(|(other, _)| (other, common_prefix(&other.tokens, &key.tokens)));
        measured.max_by_key(|&(_, common)| common).filter(|&(_, common)| common > 0)
    }

    /// A snapshot's own pages have no id and are left out: the cache must not keep it borrowed.
    fn add(&mut self, key: Key, page: &Page, priority: Priority) {
        let Some(id) = page.id() else { return };
        self.by_page.get(&id).cloned().inspect(|earlier| self.remove(earlier));
        self.clock += 1;
        let rank = (priority, self.clock);
        self.by_page.insert(id, key.clone());
        self.by_rank.insert(rank, key.clone());
        self.entries.insert(key, Entry { page: page.clone(), rank });
    }

    /// An entry's priority is never lowered.
    fn touch_key(&mut self, key: Key, priority: Priority) {
        self.clock += 1;
        let entry = self.entries.get_mut(&key).expect("only a known key is touched");
        self.by_rank.remove(&entry.rank);
        entry.rank = (priority.max(entry.rank.0), self.clock);
        self.by_rank.insert(entry.rank, key);
    }

    fn remove(&mut self, key: &Key) {
        if let Some(Entry { page, rank }) = self.entries.remove(key) {
            self.by_rank.remove(&rank);
            page.id().and_then(|id| self.by_page.remove(&id));
        }
    }
}
