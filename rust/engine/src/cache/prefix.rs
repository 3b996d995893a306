//! Pages that requests have left behind, found again by their tokens.
//!
//! They form a tree with a page in each node. A path is always used from its end to its start, so
//! the least recently used node is a leaf, and a prompt loses its last pages first.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{Page, Token};

use super::table::{Table, common_prefix};

/// Who may share a page.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scope {
    pub salt: Option<Arc<str>>,
    /// A snapshot's id and how many of its whole pages come first. What is computed after those
    /// depends on them, and so serves only requests that pass the same snapshot.
    pub snapshot: Option<(u64, usize)>,
}

impl Scope {
    /// The pages that come from the snapshot. The cache never holds on to those.
    pub fn first_page(&self) -> usize {
        self.snapshot.map_or(0, |(_, pages)| pages)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root(Scope),
    Node(u64),
}

/// A node's parent, and the tokens of its page.
type Key = (Parent, Arc<[Token]>);

struct Node {
    id: u64,
    page: Page,
    used: u64,
}

#[derive(Default)]
pub(crate) struct PrefixCache {
    nodes: BTreeMap<Key, Node>,
    by_use: BTreeMap<u64, Key>,
    /// A page is in one node at most, so that dropping the node can free it.
    by_place: HashMap<Option<usize>, Key>,
    clock: u64,
}

impl PrefixCache {
    /// The pages from the scope's first on that serve the most of `tokens`, and where they end.
    pub fn find(&mut self, scope: &Scope, tokens: &[Token]) -> (Vec<Page>, usize) {
        let (mut parent, mut path) = (Parent::Root(scope.clone()), Vec::new());
        let mut end = scope.first_page() * PAGE_TOKENS;
        for piece in tokens[end..].chunks(PAGE_TOKENS) {
            let Some((key, common)) = self.nearest(&(parent, piece.into())) else { break };
            (parent, end) = (Parent::Node(self.nodes[&key].id), end + common);
            path.push(key);
            if common < PAGE_TOKENS {
                break;
            }
        }
        let pages = path.iter().map(|key| self.nodes[key].page.clone()).collect();
        self.touch(path);
        (pages, end)
    }

    /// Keeps the pages of `table`, which holds the start of `tokens`, unless equal ones are here.
    pub fn insert(&mut self, scope: &Scope, tokens: &[Token], table: &Table) {
        let (mut parent, mut path) = (Parent::Root(scope.clone()), Vec::new());
        let pieces = tokens[..table.reach(tokens.len(), false)].chunks(PAGE_TOKENS);
        let pages = pieces.zip(&table.pages).skip(scope.first_page());
        for (piece, page) in pages.take_while(|(_, page)| page.place().is_some()) {
            let mut key = (parent, piece.into());
            match self.nearest(&key) {
                Some((known, common)) if common == piece.len() => key = known,
                other => {
                    // A partial page that this one continues is of no more use.
                    other
                        .filter(|(known, common)| *common == known.1.len())
                        .inspect(|(known, _)| self.remove(known));
                    // If the page is here already, it has lost its parent.
                    self.forget(page);
                    self.by_place.insert(page.place(), key.clone());
                    self.clock += 1;
                    self.nodes
                        .insert(key.clone(), Node { id: self.clock, page: page.clone(), used: 0 });
                }
            }
            parent = Parent::Node(self.nodes[&key].id);
            path.push(key);
        }
        self.touch(path);
    }

    /// Frees up to `count` pages: the least recently used of those that nobody else holds.
    pub fn evict(&mut self, count: usize) {
        let unheld = self.by_use.values().filter(|key| self.nodes[key].page.is_private());
        let keys: Vec<_> = unheld.take(count).cloned().collect();
        keys.iter().for_each(|key| self.remove(key));
    }

    /// Lets go of a page, if it is here.
    pub fn forget(&mut self, page: &Page) {
        self.by_place.get(&page.place()).cloned().inspect(|key| self.remove(key));
    }

    /// The sibling that begins with the most of the key's tokens, if any, and with how many.
    fn nearest(&self, key: &Key) -> Option<(Key, usize)> {
        let before = self.nodes.range(..=key).next_back();
        let after = self.nodes.range((Excluded(key), Unbounded)).next();
        let siblings = after.into_iter().chain(before).filter(|(other, _)| other.0 == key.0);
        let measured = siblings.map(|(other, _)| (other, common_prefix(&other.1, &key.1)));
        let (nearest, common) = measured.max_by_key(|&(_, common)| common)?;
        (common > 0).then(|| (nearest.clone(), common))
    }

    fn touch(&mut self, path: Vec<Key>) {
        for key in path.into_iter().rev() {
            self.clock += 1;
            let node = self.nodes.get_mut(&key).expect("a path has only nodes that exist");
            self.by_use.remove(&std::mem::replace(&mut node.used, self.clock));
            self.by_use.insert(self.clock, key);
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(node) = self.nodes.remove(key) {
            self.by_use.remove(&node.used);
            self.by_place.remove(&node.page.place());
        }
    }
}
