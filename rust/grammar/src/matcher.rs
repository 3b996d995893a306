//! Follows one generation through a grammar, token by token.

use std::sync::{Arc, Mutex, PoisonError};

use crate::automaton::Term;
use crate::limits::{Exhausted, MAX_WORK};
use crate::mask::{Masker, Position};
use crate::utf8::Utf8;
use crate::{Grammar, Result, Token, Vocabulary, forced, lock};

/// A text in progress, which is always the start of a sentence. A clone goes its own way.
#[derive(Clone)]
pub struct Matcher {
    /// Shared with clones, since their positions are states of it.
    lease: Arc<Lease>,
    vocabulary: Vocabulary,
    /// The position before each token, and the current one.
    history: Vec<Position>,
    cache: bool,
}

/// The use of an automaton, which goes back to its grammar afterwards.
struct Lease {
    grammar: Grammar,
    masker: Mutex<Option<Masker>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let masker = self.masker.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        masker.into_iter().for_each(|masker| self.grammar.give_back(masker));
    }
}

impl std::fmt::Debug for Matcher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Matcher({} tokens)", self.accepted())
    }
}

impl Matcher {
    /// Fails if the grammar refers to a token that the vocabulary lacks.
    pub fn new(grammar: &Grammar, vocabulary: &Vocabulary) -> Result<Self> {
        let mut masker = grammar.borrow();
        masker.bind(grammar.program(), vocabulary)?;
        let history = vec![masker.position(grammar.program().start, Utf8::WHOLE)];
        let lease = Arc::new(Lease { grammar: grammar.clone(), masker: Mutex::new(Some(masker)) });
        Ok(Self { lease, vocabulary: vocabulary.clone(), history, cache: true })
    }

    /// Makes it try every token for every mask. The masks are the same, and far slower.
    pub fn without_cache(self) -> Self {
        Self { cache: false, ..self }
    }

    /// The vocabulary that it was made with.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Whether the text may end here.
    pub fn is_complete(&self) -> bool {
        self.position().complete
    }

    /// Whether a token reference in the grammar names `token`.
    pub fn names(&self, token: Token) -> bool {
        lock(&self.lease.masker).as_ref().is_some_and(|masker| masker.names(token))
    }

    /// The number of tokens that it has accepted.
    pub fn accepted(&self) -> usize {
        self.history.len() - 1
    }

    /// Takes back the last `tokens`, or all if there are fewer.
    pub fn rollback(&mut self, tokens: usize) {
        self.history.truncate(1 + self.accepted().saturating_sub(tokens));
    }

    /// Sets bit `t % 32` of word `t / 32` for each token `t` that may come next, and clears all others.
    ///
    /// # Panics
    /// If there are fewer words than [`Vocabulary::words`].
    pub fn fill_mask(&mut self, words: &mut [u32]) -> Result<()> {
        self.try_fill_mask(words, MAX_WORK)?.ok_or_else(|| Exhausted::Work.into())
    }

    /// Appends `token` if it is allowed. After an end token, only end tokens are.
    pub fn accept(&mut self, token: Token) -> Result<bool> {
        self.try_accept(token, MAX_WORK)?.ok_or_else(|| Exhausted::Work.into())
    }

    /// Like [`Self::fill_mask`], but gives up with `None` after `steps` of work, each a few
    /// nanoseconds, or if it would have to wait for a clone. Much of the work isn't lost.
    pub fn try_fill_mask(&mut self, words: &mut [u32], steps: u64) -> Result<Option<()>> {
        assert!(words.len() >= self.vocabulary.words(), "the mask is too short");
        let cache = self.cache;
        self.attempt(steps, |masker, vocabulary, position| {
            masker.fill(vocabulary, position, cache, words)
        })
    }

    /// Like [`Self::accept`], within `steps` as for [`Self::try_fill_mask`].
    pub fn try_accept(&mut self, token: Token, steps: u64) -> Result<Option<bool>> {
        if token as usize >= self.vocabulary.size() {
            return Ok(Some(false));
        }
        let next = self
            .attempt(steps, |masker, vocabulary, from| masker.advance(vocabulary, from, token))?;
        self.history.extend(next.flatten());
        Ok(next.map(|next| next.is_some()))
    }

    /// A guess at what follows `text`, which is the end of what it has accepted: up to about `limit`
    /// bytes that the grammar forces, with whitespace as `text` has it. It gives up rather than wait.
    pub fn forced_text(&self, text: &[u8], limit: usize) -> Vec<u8> {
        const STEPS: u64 = 20_000;
        let mut longer = text.to_vec();
        if let Ok(Some(masker)) = self.lease.masker.try_lock().as_deref_mut() {
            masker.automaton.fuel = STEPS;
            // What it has found when the work runs out is still a good guess.
            _ = forced::extend(
                &mut masker.automaton,
                self.position().state,
                &mut longer,
                text.len() + limit,
            );
        }
        longer.split_off(text.len())
    }

    fn position(&self) -> Position {
        self.history[self.accepted()]
    }

    fn attempt<T>(
        &mut self,
        steps: u64,
        work: impl FnOnce(&mut Masker, &Vocabulary, Position) -> Result<T, Exhausted>,
    ) -> Result<Option<T>> {
        let patient = steps >= MAX_WORK;
        if patient {
            self.compact();
        }
        let guard = if patient {
            Some(lock(&self.lease.masker))
        } else {
            self.lease.masker.try_lock().ok()
        };
        let Some(mut guard) = guard else { return Ok(None) };
        let masker = guard.as_mut().expect("a lease has its automaton until it is dropped");
        if !patient && masker.automaton.is_overgrown() {
            return Ok(None);
        }
        masker.automaton.fuel = steps.min(MAX_WORK);
        match work(masker, &self.vocabulary, self.position()) {
            Ok(result) => Ok(Some(result)),
            Err(Exhausted::Work) => Ok(None),
            Err(other) => Err(other.into()),
        }
    }

    /// Moves to a new automaton if this one has grown large. Clones stay with the old one.
    fn compact(&mut self) {
        let guard = lock(&self.lease.masker);
        let Some(old) = guard.as_ref().filter(|masker| masker.automaton.is_overgrown()) else {
            return;
        };
        let grammar = self.lease.grammar.clone();
        let mut states: Vec<Term> = self.history.iter().map(|position| position.state).collect();
        let masker = Mutex::new(Some(old.compacted(grammar.program(), &mut states)));
        drop(guard);
        self.history.iter_mut().zip(states).for_each(|(position, state)| position.state = state);
        self.lease = Arc::new(Lease { grammar, masker });
    }
}
