//! Counts the tokens that a text needs in order to end, and masks those that leave too few.
//!
//! Each position has one planned ending: at each step, the first byte that lowers the distance. Its
//! cost is the fewest tokens that spell that ending. So a position of cost n has a token that leads
//! to one of cost n - 1, and a text that keeps within its limit can always be finished.

use super::set::{forbid, has};
use super::{Masker, Position, Step, Vocabulary, after};
use crate::Token;
use crate::automaton::{REFERENCE, Term};
use crate::bytes::ByteSet;
use crate::entries::has_quote;
use crate::limits::{EXPANSION_COST, Exhausted, MAX_ENDING};
use crate::utf8::Utf8;

/// The cost of an ending that the vocabulary can't spell, or that is beyond [`MAX_ENDING`].
const NEVER: u32 = u32::MAX;

/// Of the bytes that end a text equally soon, these are taken first. They make common tokens.
const PREFERRED: &[u8] = b"\"}],:aeiou0123456789bcdfghjklmnpqrstvwxyz";

/// An ending of up to this many bytes is always counted, even if it plainly can't fit.
const SHORT_ENDING: u32 = 4096;

/// The most tokens that are each given a state of their own beside a check for repeats.
const MAX_CHECKED_TOKENS: u32 = if cfg!(test) { 8 } else { 512 };

impl Masker {
    /// The tokens of the planned ending of `position`, if it has one.
    pub fn tokens_to_end(
        &mut self,
        vocabulary: &Vocabulary,
        position: Position,
    ) -> Result<Option<usize>, Exhausted> {
        if self.distance(position)? > MAX_ENDING {
            return Ok(None);
        }
        let cost = self.cost(vocabulary, position)?;
        Ok((cost != NEVER).then_some(cost as usize))
    }

    /// Whether `token` is allowed at `from`, and the text can end within `left` tokens after it.
    pub fn ends_in_time(
        &mut self,
        vocabulary: &Vocabulary,
        (from, token): (Position, Token),
        left: usize,
    ) -> Result<bool, Exhausted> {
        self.automaton.spend(8 + vocabulary.text(token).len())?;
        let Some(next) = self.advance(vocabulary, from, token)? else { return Ok(false) };
        let longest_token = usize::from(vocabulary.0.trie.nodes[0].height).max(1);
        let most_bytes = left.saturating_mul(longest_token).max(SHORT_ENDING as usize);
        Ok(next.complete
            || self.distance(next)? as usize <= most_bytes
                && self.tokens_to_end(vocabulary, next)?.is_some_and(|tokens| tokens <= left))
    }

    /// Clears the tokens of `words` after which the text can't end within `left` more.
    pub fn keep_timely(
        &mut self,
        vocabulary: &Vocabulary,
        from: Position,
        left: usize,
        words: &mut [u32],
    ) -> Result<(), Exhausted> {
        // Inside a string that is checked for repeats, every token leads to a state of its own. Those
        // that stay in the string are tried without the check, if that can't change the answer.
        // Otherwise, if there are many, only single bytes, the planned ending's tokens and the first
        // few that could end the string are tried.
        let mut checks = Vec::new();
        let unchecked = self.automaton.without_checks(from.state, &mut checks)?;
        let matters = checks.iter().any(|scan| scan.entries.may_repeat || scan.reserve() > 0);
        let unchecked = unchecked.filter(|_| !matters);
        let allowed: u32 = words.iter().map(|word| word.count_ones()).sum();
        let planned = match unchecked {
            None if allowed > MAX_CHECKED_TOKENS => Some(self.planned_text(vocabulary, from)?),
            _ => None,
        };
        let mut spare = MAX_CHECKED_TOKENS / 4;
        for token in 0..vocabulary.size() as Token {
            if !has(words, token) {
                continue;
            }
            let text = vocabulary.text(token);
            let stays = !text.is_empty() && !has_quote(text);
            let state = unchecked.filter(|_| stays).unwrap_or(from.state);
            let is_extra = text.len() > 1
                && planned.as_ref().is_some_and(|planned| !planned.starts_with(text));
            let is_skipped = is_extra && (stays || spare == 0);
            spare -= u32::from(is_extra && !is_skipped);
            if is_skipped
                || !self.ends_in_time(vocabulary, (Position { state, ..from }, token), left)?
            {
                forbid(words, token);
            }
        }
        Ok(())
    }

    /// As much of the planned ending as one token could spell.
    fn planned_text(
        &mut self,
        vocabulary: &Vocabulary,
        mut position: Position,
    ) -> Result<Vec<u8>, Exhausted> {
        let mut text = Vec::new();
        while text.len() < vocabulary.0.trie.nodes[0].height.into()
            && !position.complete
            && let Some(Step::Byte(byte, next)) = self.planned_step(vocabulary, position)?
        {
            text.push(byte);
            position = next;
        }
        Ok(text)
    }

    fn distance(&mut self, position: Position) -> Result<u32, Exhausted> {
        let distance = self.endings.distances.of(&mut self.automaton, position.state)?;
        // A token reference can leave a character unfinished in a state that may end.
        Ok(distance.max(position.utf8.missing() as u32))
    }

    /// A depth-first search over the ways to cut the planned ending into tokens.
    fn cost(&mut self, vocabulary: &Vocabulary, root: Position) -> Result<u32, Exhausted> {
        if let Some(&cost) = self.endings.costs.get(&root) {
            return Ok(cost);
        }
        // Each entry has a position, the positions after its tokens, and the best cost so far.
        let mut stack = vec![(root, self.onward(vocabulary, root)?, NEVER)];
        while let Some((position, onward, best)) = stack.last_mut() {
            let Some(&next) = onward.last() else {
                let cost = if position.complete { 0 } else { best.saturating_add(1) };
                self.endings.costs.insert(*position, cost);
                stack.pop();
                continue;
            };
            if let Some(&cost) = self.endings.costs.get(&next) {
                *best = cost.min(*best);
                onward.pop();
            } else if stack.len() > 2 * MAX_ENDING as usize {
                // Only an ending that the distances lead astray is this long.
                self.endings.costs.insert(next, NEVER);
            } else {
                stack.push((next, self.onward(vocabulary, next)?, NEVER));
            }
        }
        Ok(self.endings.costs[&root])
    }

    /// The positions after each token that the planned ending of `from` begins with.
    fn onward(
        &mut self,
        vocabulary: &Vocabulary,
        from: Position,
    ) -> Result<Vec<Position>, Exhausted> {
        let (trie, mut found) = (&vocabulary.0.trie, Vec::new());
        let (mut node, mut position) = (0, from);
        self.automaton.spend(EXPANSION_COST)?;
        while !position.complete {
            match self.planned_step(vocabulary, position)? {
                Some(Step::Token(next)) if node == 0 => return Ok(vec![next]),
                Some(Step::Byte(byte, next)) => {
                    let Some(child) = trie.child(node, byte) else { break };
                    (node, position) = (child, next);
                }
                _ => break,
            }
            self.automaton.spend(EXPANSION_COST)?;
            let mut tokens = trie.nodes[node].own().map(|entry| trie.tokens[entry]);
            if let Some(token) = tokens.find(|&token| !self.names(token)) {
                found.extend(self.advance(vocabulary, from, token)?);
            }
        }
        Ok(found)
    }

    /// The first step that lowers the distance, or else the one to the least distance.
    fn planned_step(
        &mut self,
        vocabulary: &Vocabulary,
        from: Position,
    ) -> Result<Option<Step>, Exhausted> {
        if let Some(&step) = self.endings.steps.get(&from) {
            return Ok(step);
        }
        let (first, distance) = (self.automaton.terms[from.state].first, self.distance(from)?);
        let referenced = match first.has(REFERENCE) {
            true => self.reference_samples(vocabulary, from),
            false => Vec::new(),
        };
        let first = first & from.utf8.next_bytes();
        let mut bytes: Vec<_> = PREFERRED.iter().copied().filter(|&byte| first.has(byte)).collect();
        let printable_first = (first & ByteSet::range(b' '..=0xff)).iter();
        let others = printable_first.chain((first & ByteSet::range(0..=0x1f)).iter());
        bytes.extend(others.filter(|byte| !PREFERRED.contains(byte)));
        let trie = &vocabulary.0.trie;
        bytes.sort_by_key(|&it| trie.child(0, it).is_none_or(|at| trie.nodes[at].own().is_empty()));

        let mut best: Option<(u32, Step)> = None;
        for index in 0..referenced.len() + bytes.len() {
            self.automaton.spend(8)?;
            let step = match index.checked_sub(referenced.len()).map(|index| bytes[index]) {
                None => self.advance(vocabulary, from, referenced[index])?.map(Step::Token),
                Some(byte) => {
                    let state = self.automaton.step(from.state, byte)?;
                    let utf8 = from.utf8.read(&[byte]).filter(|_| state != Term::NEVER);
                    utf8.map(|utf8| Step::Byte(byte, self.position(state, utf8)))
                }
            };
            let Some(step @ (Step::Byte(_, next) | Step::Token(next))) = step else { continue };
            let left = self.distance(next)?;
            if best.is_none_or(|(least, _)| left < least) {
                best = Some((left, step));
            }
            if left < distance {
                break;
            }
        }
        let step = best.map(|(_, step)| step);
        self.endings.steps.insert(from, step);
        Ok(step)
    }

    /// Tokens to try for a reference: one from each run of ids that the references treat alike.
    fn reference_samples(&self, vocabulary: &Vocabulary, from: Position) -> Vec<Token> {
        if from.utf8 != Utf8::WHOLE {
            return vocabulary.0.continuations.clone();
        }
        let is_whole = |token: &Token| {
            !vocabulary.ends().contains(token) && after(vocabulary, from, *token) == Some(from.utf8)
        };
        let bounds =
            [&[0], &self.references.boundaries[..], &[vocabulary.size() as Token]].concat();
        let sample = |run: &[Token]| (run[0]..run[1]).find(is_whole).or((run[0]..run[1]).next());
        let mut samples: Vec<_> = bounds.windows(2).filter_map(sample).collect();
        samples.retain(|token| !vocabulary.ends().contains(token));
        // Where a grammar takes a token by reference, it names it. Other tokens would be text.
        samples.sort_by_key(|&token| !self.names(token));
        samples
    }
}
