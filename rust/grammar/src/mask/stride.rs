//! How the tokens fall across one loop of a grammar, whatever surrounds it.
//!
//! Nearly every token that a string's content allows stays inside the string. Those are worked out
//! once for all grammars. Only the endings of the few that leave it are tried on what follows.

use std::sync::Arc;

use foldhash::HashMap;

use super::Vocabulary;
use super::alphabet::Lookahead;
use super::set::TokenSet;
use super::trie::{Entry, Trie};
use crate::automaton::{Automaton, Print, Term};
use crate::bytes::ByteSet;
use crate::limits::{Exhausted, STRIDE_MEMORY};
use crate::lock;

/// The steps that sorting one ending into a trie counts for.
const ENDING_COST: usize = 32;

/// With fewer entries below a node, reading them is quicker than looking ahead.
const FEW_ENTRIES: usize = if cfg!(test) { 1 } else { 6 };

pub(super) struct Stride {
    /// The tokens that end inside the loop, or at its end.
    pub inside: Arc<TokenSet>,
    /// What remains of the others wherever they can leave it.
    pub endings: Trie,
}

/// A node of a trie, at this depth.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub trie: &'a Trie,
    pub node: usize,
    pub depth: u16,
}

/// A trie, a node, a loop, and the bytes that can follow the loop.
type Key = (Print, usize, Print, ByteSet);

/// Two generations: when the newer is full, what wasn't used in its time is dropped.
#[derive(Default)]
pub(super) struct Strides {
    newer: HashMap<Key, Arc<Stride>>,
    older: HashMap<Key, Arc<Stride>>,
    newer_memory: usize,
}

impl Strides {
    fn get(&mut self, key: &Key) -> Option<Arc<Stride>> {
        self.newer.get(key).cloned().or_else(|| {
            self.older.remove(key).inspect(|stride| self.insert(*key, Arc::clone(stride)))
        })
    }

    fn insert(&mut self, key: Key, stride: Arc<Stride>) {
        if self.newer_memory > STRIDE_MEMORY / 2 {
            (self.older, self.newer_memory) = (std::mem::take(&mut self.newer), 0);
        }
        self.newer_memory += 400 + stride.inside.memory() + stride.endings.memory();
        self.newer.insert(key, stride);
    }
}

impl Stride {
    /// For the entries below `origin`, which start in `term` and may go on with `follow` after it.
    pub fn of(
        automaton: &mut Automaton,
        lookahead: &mut Lookahead,
        vocabulary: &Vocabulary,
        origin: Origin<'_>,
        term: Term,
        follow: ByteSet,
    ) -> Result<Arc<Self>, Exhausted> {
        let horizon = origin.trie.nodes[origin.node].height.into();
        let key =
            (origin.trie.id, origin.node, automaton.terms.print_within(term, horizon), follow);
        if let Some(stride) = lock(&vocabulary.0.strides).get(&key) {
            return Ok(stride);
        }
        let stride =
            Arc::new(Self::measure(automaton, lookahead, vocabulary, origin, term, follow)?);
        lock(&vocabulary.0.strides).insert(key, Arc::clone(&stride));
        Ok(stride)
    }

    fn measure(
        automaton: &mut Automaton,
        lookahead: &mut Lookahead,
        vocabulary: &Vocabulary,
        Origin { trie, node, depth: start }: Origin<'_>,
        term: Term,
        follow: ByteSet,
    ) -> Result<Self, Exhausted> {
        let (mut inside, mut endings) = (Vec::new(), Vec::new());
        // The depths on the current path at which a token can leave the loop.
        let mut exits: Vec<u16> = Vec::new();
        // A node, its state and its depth, and whether the byte that leads to it can be an exit.
        let mut todo = vec![(node as u32, term, start, false)];
        while let Some((node, state, depth, is_exit)) = todo.pop() {
            while exits.last().is_some_and(|&exit| exit + 1 >= depth) {
                exits.pop();
            }
            exits.extend(is_exit.then(|| depth - 1));
            let children = trie.nodes[node as usize].children();
            let may_leave = depth > start && automaton.terms[state].nullable;
            automaton.spend(children.len())?;
            for child in children {
                let (byte, below) = (trie.bytes[child], &trie.nodes[child]);
                let is_exit = may_leave && follow.has(byte);
                let next = automaton.step(state, byte)?;
                if next != Term::NEVER {
                    let takes_all = match trie.alphabets[child] {
                        Some((utf8, alphabet)) if below.longer().len() >= FEW_ENTRIES => {
                            below.height <= lookahead.depth(automaton, (next, utf8, alphabet))?
                        }
                        _ => below.height == 0,
                    };
                    inside.extend(&trie.tokens[if takes_all { below.all() } else { below.own() }]);
                    if !takes_all {
                        todo.push((child as u32, next, depth + 1, is_exit));
                    }
                    continue;
                }
                for exit in exits.iter().copied().chain(is_exit.then_some(depth)) {
                    automaton.spend(ENDING_COST * below.all().len())?;
                    endings.extend(below.all().map(|entry| Entry {
                        token: trie.tokens[entry],
                        skip: trie.skips[entry] + exit,
                    }));
                }
            }
        }
        Ok(Self {
            inside: Arc::new(TokenSet::new(&inside, vocabulary.words())),
            endings: Trie::new(&vocabulary.0.spellings, endings),
        })
    }
}
