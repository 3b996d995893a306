//! A byte automaton for a context-free grammar, built as it is used.
//!
//! A state is a term, and a transition is the term's derivative by a byte. To take one, the term
//! is opened up into pairs of a part and what follows it, highest rank first, so that each part is
//! opened once, with all its continuations merged. That makes the continuations a graph-structured
//! stack, and the work polynomial however ambiguous the grammar is. Equal stacks are one term, so
//! transitions can be kept in a table, and a regular grammar becomes a lazy DFA.

mod left;
mod lower;
mod print;
mod terms;
mod words;

use std::collections::BinaryHeap;

pub(crate) use self::lower::Program;
use self::print::Kind;
pub(crate) use self::print::Print;
use self::terms::Rest;
pub(crate) use self::terms::{Node, REFERENCE, Term, Terms};
pub(crate) use self::words::Span;
use crate::bytes::ByteSet;
use crate::limits::{Exhausted, MAX_STATE_MEMORY, OPENING_COST, SPARE_STATE_MEMORY};

/// A transition that hasn't been worked out.
const UNKNOWN: Term = Term(u32::MAX);

pub(crate) struct Automaton {
    pub terms: Terms,
    /// The work that may still be done, in steps of about one trie node.
    pub fuel: u64,
    /// A row for each state that has been left, from its least first byte to its greatest.
    table: Vec<Term>,
    /// The memory of the grammar's own terms, and of all that were in use at the last compaction.
    base: usize,
    kept: usize,
    /// Parts to open, each with its rank and its continuation.
    agenda: BinaryHeap<(u32, Term, Term)>,
    beginnings: Vec<(Term, Rest)>,
    merged: Vec<Term>,
    leaves: Vec<(Term, Term)>,
}

impl Automaton {
    pub fn new(program: &Program) -> Self {
        Self {
            terms: program.terms.clone(),
            fuel: 0,
            table: vec![Term::NEVER],
            base: program.terms.memory(),
            kept: 0,
            agenda: BinaryHeap::new(),
            beginnings: Vec::new(),
            merged: Vec::new(),
            leaves: Vec::new(),
        }
    }

    /// The bytes that it has grown by.
    pub fn growth(&self) -> usize {
        self.terms.memory() + size_of_val(&self.table[..]) - self.base
    }

    /// Whether it is time to compact it.
    pub fn is_overgrown(&self) -> bool {
        self.growth() > SPARE_STATE_MEMORY + self.kept + self.kept / 2
    }

    /// A new automaton with only `states` in it, which it renumbers.
    pub fn compacted(&self, program: &Program, states: &mut [Term]) -> Self {
        let mut new = Self::new(program);
        new.terms.import(&self.terms, states);
        new.kept = new.growth();
        new
    }

    #[inline]
    pub fn spend(&mut self, work: usize) -> Result<(), Exhausted> {
        self.fuel = self.fuel.checked_sub(work as u64).ok_or(Exhausted::Work)?;
        Ok(())
    }

    /// The state after `byte`.
    #[inline]
    pub fn step(&mut self, state: Term, byte: u8) -> Result<Term, Exhausted> {
        let record = &self.terms[state];
        if !record.first.has(byte) {
            return Ok(Term::NEVER);
        } else if record.row != 0 {
            let next = self.table[record.row as usize + usize::from(byte - record.low)];
            if next != UNKNOWN {
                return Ok(next);
            }
        }
        self.derive(state, byte)
    }

    pub fn read(&mut self, state: Term, bytes: &[u8]) -> Result<Term, Exhausted> {
        bytes.iter().try_fold(state, |state, &byte| self.step(state, byte))
    }

    /// The state after a whole token, given which references take it.
    pub fn step_over(
        &mut self,
        state: Term,
        takes: impl Fn(u32) -> bool,
    ) -> Result<Term, Exhausted> {
        self.open(state, |terms, part| terms[part].first.has(REFERENCE), |_, _| false)?;
        let taken = |&(leaf, _): &(Term, Term)| matches!(self.terms[leaf].node, Node::Reference(index) if takes(index));
        self.merged.extend(self.leaves.drain(..).filter(taken).map(|(_, next)| next));
        self.merge()
    }

    pub fn either(&mut self, one: Term, other: Term) -> Result<Term, Exhausted> {
        self.merged.clear();
        self.merged.extend([one, other]);
        self.merge()
    }

    /// Lists the loops that `state` can begin with, each with its continuation, and returns a
    /// state for all its other beginnings.
    pub fn split(&mut self, state: Term, loops: &mut Vec<(Term, Term)>) -> Result<Term, Exhausted> {
        // A part that can be empty would bring along its continuation's loops.
        let whole = |terms: &Terms, part: Term| {
            terms[part].is_loop || !terms[part].has_loop && !terms[part].nullable
        };
        self.open(state, |terms, part| terms[part].first != ByteSet::NONE, whole)?;
        for (part, next) in self.leaves.drain(..) {
            if self.terms[part].is_loop {
                loops.push((part, next));
            } else {
                self.merged.push(self.terms.seq(part, next));
            }
        }
        self.merge()
    }

    #[inline(never)]
    fn derive(&mut self, state: Term, byte: u8) -> Result<Term, Exhausted> {
        // The bytes that take the same turns everywhere have the same derivative.
        let mut alike = self.terms[state].first;
        let wanted = |terms: &Terms, part: Term| {
            let first = terms[part].first;
            alike = alike & if first.has(byte) { first } else { !first };
            first.has(byte)
        };
        self.open(state, wanted, |_, _| false)?;

        let mut leaves = std::mem::take(&mut self.leaves);
        for (leaf, _) in &mut leaves {
            let print = self.terms[*leaf].print;
            let print = || Print::of(Kind::Words, [print, Print([byte.into(), 0])]);
            *leaf = match self.terms[*leaf].node {
                Node::Byte(rest) => rest,
                Node::Words(span) => {
                    alike = ByteSet::of(byte);
                    self.terms.words(self.terms.tables.words.after(span, byte), print())
                }
                Node::Except(all, span) => {
                    alike = ByteSet::of(byte);
                    // There is no other exception inside, so this recurses once.
                    let all = self.step(all, byte)?;
                    self.terms.except(all, self.terms.tables.words.after(span, byte), print())
                }
                _ => Term::NEVER,
            };
        }
        self.merged.extend(leaves.drain(..).map(|(rest, next)| self.terms.seq(rest, next)));
        self.leaves = leaves;
        let next = self.merge()?;

        let record = &mut self.terms[state];
        if let (0, Some((low, high))) = (record.row, record.first.bounds()) {
            (record.row, record.low) = (self.table.len() as u32, low);
            self.table.resize(self.table.len() + usize::from(high - low) + 1, UNKNOWN);
        }
        let row = &mut self.table[record.row as usize..];
        alike.iter().for_each(|byte| row[usize::from(byte - record.low)] = next);
        Ok(next)
    }

    /// Fills `leaves` with the innermost `wanted` parts that `state` can begin with, each with its
    /// continuation. A part that is to stay `whole` counts as innermost.
    #[inline]
    fn open(
        &mut self,
        state: Term,
        mut wanted: impl FnMut(&Terms, Term) -> bool,
        whole: impl Fn(&Terms, Term) -> bool,
    ) -> Result<(), Exhausted> {
        if self.growth() > MAX_STATE_MEMORY {
            return Err(Exhausted::Memory);
        }
        // Work that ran out of fuel leaves things behind.
        self.agenda.clear();
        self.merged.clear();
        self.leaves.clear();

        self.agenda.push((0, state, Term::EMPTY));
        while let Some((_, term, mut next)) = self.agenda.pop() {
            while self.agenda.peek().is_some_and(|entry| entry.1 == term) {
                self.merged.extend(self.agenda.pop().map(|entry| entry.2));
            }
            if !self.merged.is_empty() {
                self.merged.push(next);
                next = self.merge()?;
            }
            let is_leaf = matches!(
                self.terms[term].node,
                Node::Byte(_) | Node::Words(_) | Node::Except(..) | Node::Reference(_)
            );
            if is_leaf || whole(&self.terms, term) {
                self.leaves.push((term, next));
                continue;
            }
            let mut seen = 0;
            self.terms.beginnings(term, |part, rest| {
                seen += 1;
                if wanted(&self.terms, part) {
                    self.beginnings.push((part, rest));
                }
            });
            let work = seen + OPENING_COST * self.beginnings.len();
            for (part, rest) in self.beginnings.drain(..) {
                let rest = self.terms.rest(rest);
                let next = self.terms.seq(rest, next);
                self.agenda.push((self.terms[part].rank, part, next));
            }
            self.spend(work)?;
        }
        Ok(())
    }

    /// The union of `merged`, which it empties. Nested unions are flattened, or a regular grammar
    /// could have states without end.
    fn merge(&mut self) -> Result<Term, Exhausted> {
        self.merged.sort_unstable();
        self.merged.dedup();
        if self.merged.len() > 1 {
            for index in 0..self.merged.len() {
                if let [first, others @ ..] = self.terms.options(self.merged[index]) {
                    self.merged[index] = *first;
                    self.merged.extend(others);
                    self.spend(2 * others.len())?;
                }
            }
        }
        Ok(self.terms.alt(&mut self.merged))
    }
}
