//! Computes loop masks. A loop is a repetition that many tokens fit inside, like a string's
//! content.
//!
//! Nearly every token that a string's content allows stays inside the string. Those tokens are
//! context-independent, and are found once for all grammars. Only the suffixes of the few that
//! leave the loop are tried on what follows it.

use std::sync::Arc;

use super::Vocabulary;
use super::alphabet::Lookahead;
use super::loop_cache::LoopMask;
use super::set::TokenSet;
use super::trie::{Entry, Trie};
use crate::automaton::{Automaton, Term};
use crate::bytes::ByteSet;
use crate::limits::Exhausted;
use crate::lock;

/// The steps that sorting one suffix into a trie counts for.
const SUFFIX_COST: usize = 32;

/// With fewer entries below a node, reading them is quicker than looking ahead.
const FEW_ENTRIES: usize = if cfg!(test) { 1 } else { 6 };

/// The trie node that a walk starts from, and its depth.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub trie: &'a Trie,
    pub node: usize,
    pub depth: u16,
}

impl LoopMask {
    /// Looks up or computes the mask of the loop `term` for the entries below `origin`. `follow`
    /// has the bytes that can come after the loop.
    pub fn of(
        automaton: &mut Automaton,
        lookahead: &mut Lookahead,
        vocabulary: &Vocabulary,
        origin: Origin<'_>,
        term: Term,
        follow: ByteSet,
    ) -> Result<Arc<Self>, Exhausted> {
        let horizon = origin.trie.nodes[origin.node].height.into();
        let key = (
            origin.trie.id,
            origin.node,
            automaton.terms.fingerprint_within(term, horizon),
            follow,
        );
        if let Some(loop_mask) = lock(&vocabulary.0.loop_masks).get(&key) {
            return Ok(loop_mask);
        }
        let loop_mask =
            Arc::new(Self::compute(automaton, lookahead, vocabulary, origin, term, follow)?);
        lock(&vocabulary.0.loop_masks).insert(key, Arc::clone(&loop_mask));
        Ok(loop_mask)
    }

    fn compute(
        automaton: &mut Automaton,
        lookahead: &mut Lookahead,
        vocabulary: &Vocabulary,
        Origin { trie, node, depth: start }: Origin<'_>,
        term: Term,
        follow: ByteSet,
    ) -> Result<Self, Exhausted> {
        let (mut inside, mut suffixes) = (Vec::new(), Vec::new());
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
                    automaton.spend(SUFFIX_COST * below.all().len())?;
                    suffixes.extend(below.all().map(|entry| Entry {
                        token: trie.tokens[entry],
                        skip: trie.skips[entry] + exit,
                    }));
                }
            }
        }
        Ok(Self {
            inside: Arc::new(TokenSet::new(&inside, vocabulary.words())),
            suffixes: Trie::new(&vocabulary.0.spellings, suffixes),
        })
    }
}
