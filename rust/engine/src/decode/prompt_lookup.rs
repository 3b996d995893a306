//! Prompt lookup: finds what followed the last few tokens earlier in a sequence.
//!
//! An index leads from each word to its earlier places, so a step doesn't scan the sequence.

use std::collections::{HashMap, VecDeque};

use rushlight_plan::Token;
use xxhash_rust::xxh3::xxh3_64;

use super::TokenTable;

/// Matches are told apart up to this length.
pub(super) const LONGEST_MATCH: usize = 4;
/// How far back a match is looked for.
const HORIZON: usize = 8192;
/// The most places of the last token that are tried, the latest first.
const CANDIDATES: usize = 128;

#[derive(Default)]
pub(super) struct PromptLookup {
    /// The latest position of each word, by its hash.
    latest: HashMap<u64, usize>,
    /// For each of the last positions up to `indexed`, the one before it that has the same word.
    earlier: VecDeque<Option<usize>>,
    indexed: usize,
}

impl PromptLookup {
    /// What followed the longest earlier match of the last tokens, and that match's length. Each
    /// call's `tokens` must go on from those of the last.
    pub fn continuation<'a>(
        &mut self,
        tokens: &'a [Token],
        tokenizer: &TokenTable,
        allows: impl Fn(Token) -> bool,
    ) -> (&'a [Token], usize) {
        // A word that was quoted has lost the space before it.
        let word =
            |token| tokenizer.piece(token).strip_prefix(b" ").unwrap_or(tokenizer.piece(token));
        let first = tokens.len().saturating_sub(HORIZON);
        for (position, &token) in tokens.iter().enumerate().skip(self.indexed.max(first)) {
            self.earlier.push_back(self.latest.insert(xxh3_64(word(token)), position));
        }
        self.indexed = tokens.len();
        self.earlier.drain(..self.earlier.len() - (tokens.len() - first));

        let same = |&(&earlier, &later): &(&Token, &Token)| {
            earlier == later || word(earlier) == tokenizer.piece(later)
        };
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(same).count()
        };
        let before = |&position: &usize| self.earlier[position - first].filter(|&it| it >= first);
        let places = std::iter::successors(tokens.len().checked_sub(1), before).skip(1);
        let candidates = places.take(CANDIDATES).map(|place| (matched(place + 1), place + 1));
        let best = candidates.filter(|&(length, end)| length > 0 && allows(tokens[end])).max();
        best.map_or((&[], 0), |(length, end)| (&tokens[end..], length))
    }
}
