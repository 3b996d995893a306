//! Terms: languages over bytes, each stored once.
//!
//! A term is both a part of the grammar and a state of the automaton, namely all that may still
//! follow. Every term but [`Term::NEVER`] has a sentence, which is why no prefix is a dead end.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use hashbrown::HashTable;

use super::print::{Kind, Print};
use super::words::{Span, Words};
use crate::ast::Count;
use crate::bytes::ByteSet;
use crate::paths::Paths;

/// Stands for a token reference among a term's first bytes. UTF-8 never has it.
pub(crate) const REFERENCE: u8 = 0xff;

/// The fewest first bytes of a loop whose tokens are worth remembering apart from its context.
const WIDE_LOOP: u32 = 4;
/// The same for a recursive rule, whose tokens no other grammar can use.
const WIDE_RULE: u32 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Term(pub u32);

impl Term {
    pub const NEVER: Self = Self(0);
    pub const EMPTY: Self = Self(1);
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Node {
    /// One of the term's first bytes, and then this.
    Byte(Term),
    /// The rest of any of these words, none of which is finished.
    Words(Span),
    /// A term with no bound on its length, but for the rest of these words.
    Except(Term, Span),
    /// A token reference, by its index in the grammar.
    Reference(u32),
    Seq(Term, Term),
    /// A range of [`Terms::options`].
    Alt(u32, u32),
    Repeat(Term, Count),
    /// A graph, a state in it, and the edges that remain.
    Walk(u32, u32, Count),
    /// An index in [`Tables::rules`]. Only a rule can lead back to itself.
    Rule(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub node: Node,
    pub print: Print,
    pub nullable: bool,
    pub first: ByteSet,
    /// Greater than the rank of each term that this one can begin with.
    pub rank: u32,
    /// Whether many tokens fit inside it, as in a string's content.
    pub is_loop: bool,
    /// Whether it can begin with such a term, or is one.
    pub has_loop: bool,
    /// Where its transitions start in the automaton's table, or 0 if it has none yet.
    pub row: u32,
    /// The byte of the first of them.
    pub low: u8,
}

/// What follows the part that a term begins with. Counting is put off until it is needed.
#[derive(Clone, Copy)]
pub(super) enum Rest {
    Term(Term),
    Repeat(Term, Count),
    Walk(u32, u32, Count),
}

#[derive(Clone)]
pub(super) struct Graph {
    /// Whether each state accepts, and its edges.
    pub states: Vec<(bool, Vec<(Term, u32)>)>,
    pub paths: Arc<Paths>,
    pub print: Print,
}

/// What is fixed once the grammar is compiled.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub words: Words,
    pub(super) graphs: Vec<Graph>,
    /// The ways in which each rule can begin: a part that takes the first byte, and the rest.
    pub(super) rules: Vec<Vec<(Term, Term)>>,
}

#[derive(Clone)]
pub(crate) struct Terms {
    pub tables: Arc<Tables>,
    records: Vec<Record>,
    options: Vec<Term>,
    known: HashTable<Term>,
}

impl Index<Term> for Terms {
    type Output = Record;

    #[inline]
    fn index(&self, term: Term) -> &Record {
        &self.records[term.0 as usize]
    }
}

impl IndexMut<Term> for Terms {
    fn index_mut(&mut self, term: Term) -> &mut Record {
        &mut self.records[term.0 as usize]
    }
}

impl Terms {
    pub(super) fn new(capacity: usize) -> Self {
        let mut terms = Self {
            tables: Arc::default(),
            records: Vec::with_capacity(capacity),
            options: Vec::new(),
            known: HashTable::with_capacity(capacity),
        };
        for nullable in [false, true] {
            terms.add(Node::Alt(0, 0), Print([nullable.into(), 0]), nullable, ByteSet::NONE);
        }
        terms
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn memory(&self) -> usize {
        self.records.len() * (size_of::<Record>() + 8) + size_of_val(&self.options[..])
    }

    pub(super) fn tables_mut(&mut self) -> &mut Tables {
        Arc::make_mut(&mut self.tables)
    }

    pub(super) fn byte(&mut self, bytes: ByteSet, rest: Term) -> Term {
        let [a, b, c, d] = bytes.0;
        let print = Print::of(Kind::Byte, [Print([a, b]), Print([c, d]), self[rest].print]);
        self.find(print).unwrap_or_else(|| self.add(Node::Byte(rest), print, false, bytes))
    }

    /// `print` stands for the words and for the bytes read so far.
    pub(super) fn words(&mut self, span: Span, print: Print) -> Term {
        let (finished, span) = self.tables.words.split_finished(span);
        if span.len() == 0 {
            return if finished { Term::EMPTY } else { Term::NEVER };
        }
        let rest = self.find(print).unwrap_or_else(|| {
            self.add(Node::Words(span), print, false, self.tables.words.next_bytes(span))
        });
        if finished { self.alt(&mut vec![Term::EMPTY, rest]) } else { rest }
    }

    /// `print` is as for [`Self::words`].
    pub(super) fn except(&mut self, term: Term, span: Span, print: Print) -> Term {
        if span.len() == 0 || term == Term::NEVER {
            return term;
        }
        let print = Print::of(Kind::Except, [self[term].print, print]);
        let nullable = self[term].nullable && !self.tables.words.split_finished(span).0;
        self.find(print).unwrap_or_else(|| {
            self.add(Node::Except(term, span), print, nullable, self[term].first)
        })
    }

    pub(super) fn reference(&mut self, index: u32) -> Term {
        self.add(Node::Reference(index), Print::unique(), false, ByteSet::of(REFERENCE))
    }

    /// A rule that has yet to be defined.
    pub(super) fn rule(&mut self, nullable: bool) -> Term {
        let index = self.tables.rules.len() as u32;
        self.tables_mut().rules.push(Vec::new());
        self.add(Node::Rule(index), Print::unique(), nullable, ByteSet::NONE)
    }

    /// The terms that begin with it are out of date until they are settled.
    pub(super) fn define(&mut self, rule: Term, beginnings: Vec<(Term, Term)>) {
        let Node::Rule(index) = self[rule].node else { unreachable!("only rules are defined") };
        self.tables_mut().rules[index as usize] = beginnings;
    }

    pub(super) fn seq(&mut self, head: Term, tail: Term) -> Term {
        match (head, tail) {
            (Term::NEVER, _) | (_, Term::NEVER) => Term::NEVER,
            (Term::EMPTY, only) | (only, Term::EMPTY) => only,
            _ => {
                let print = Print::of(Kind::Seq, [self[head].print, self[tail].print]);
                let nullable = self[head].nullable && self[tail].nullable;
                self.intern(Node::Seq(head, tail), print, nullable)
            }
        }
    }

    /// Empties `options`.
    pub(super) fn alt(&mut self, options: &mut Vec<Term>) -> Term {
        options.retain(|&option| option != Term::NEVER);
        options.sort_unstable();
        options.dedup();
        if options.len() < 2 {
            return options.pop().unwrap_or(Term::NEVER);
        }
        let sum = Print::sum(options.iter().map(|&option| self[option].print));
        let print = Print::of(Kind::Alt, [sum]);
        let term = self.find(print).unwrap_or_else(|| {
            let nullable = options.iter().any(|&option| self[option].nullable);
            let start = self.options.len() as u32;
            self.options.extend_from_slice(options);
            self.add(Node::Alt(start, self.options.len() as u32), print, nullable, ByteSet::NONE)
        });
        options.clear();
        term
    }

    pub(super) fn repeat(&mut self, body: Term, mut count: Count) -> Term {
        if self[body].nullable {
            count.min = 0;
        }
        match (body, count.min, count.max) {
            (Term::EMPTY, ..) | (Term::NEVER, 0, _) | (_, _, Some(0)) => Term::EMPTY,
            (Term::NEVER, ..) | (_, 1, Some(1)) => body,
            _ => {
                let print = Print::of(Kind::Repeat, [self[body].print, Print::counter(0, count)]);
                self.intern(Node::Repeat(body, count), print, count.min == 0)
            }
        }
    }

    /// The state must be able to finish within `count`.
    pub(super) fn walk(&mut self, graph: u32, state: u32, count: Count) -> Term {
        let Graph { states, print, .. } = &self.tables.graphs[graph as usize];
        let print = Print::of(Kind::Walk, [*print, Print::counter(state, count)]);
        let nullable = states[state as usize].0 && count.min == 0;
        self.intern(Node::Walk(graph, state, count), print, nullable)
    }

    pub(super) fn rest(&mut self, rest: Rest) -> Term {
        match rest {
            Rest::Term(term) => term,
            Rest::Repeat(body, count) => self.repeat(body, count),
            Rest::Walk(graph, state, count) => self.walk(graph, state, count),
        }
    }

    /// The options of an alternation, and none for any other term.
    pub(super) fn options(&self, term: Term) -> &[Term] {
        let Node::Alt(start, end) = self[term].node else { return &[] };
        &self.options[start as usize..end as usize]
    }

    /// Visits each way in which a compound term can begin: the part that takes the first byte, and
    /// what follows it.
    #[inline]
    pub(super) fn beginnings(&self, term: Term, mut visit: impl FnMut(Term, Rest)) {
        const NOTHING: Rest = Rest::Term(Term::EMPTY);
        match self[term].node {
            Node::Byte(_) | Node::Words(_) | Node::Except(..) | Node::Reference(_) => {}
            Node::Seq(head, tail) => {
                visit(head, Rest::Term(tail));
                if self[head].nullable {
                    visit(tail, NOTHING);
                }
            }
            Node::Alt(..) => self.options(term).iter().for_each(|&option| visit(option, NOTHING)),
            Node::Repeat(body, count) => {
                count.after_one().into_iter().for_each(|left| visit(body, Rest::Repeat(body, left)))
            }
            Node::Walk(graph, state, count) => {
                let Graph { states, paths, .. } = &self.tables.graphs[graph as usize];
                let Some(left) = count.after_one() else { return };
                for &(label, next) in &states[state as usize].1 {
                    if paths.can_finish(next, left) {
                        visit(label, Rest::Walk(graph, next, left));
                    }
                }
            }
            Node::Rule(index) => (self.tables.rules[index as usize].iter())
                .for_each(|&(part, rest)| visit(part, Rest::Term(rest))),
        }
    }

    /// Works out what follows from the terms that this one begins with.
    pub(super) fn settle(&mut self, term: Term) {
        let (mut first, mut rank, mut has_loop) = (self[term].first, 0, false);
        self.beginnings(term, |part, _| {
            first = first | self[part].first;
            rank = rank.max(self[part].rank + 1);
            has_loop |= self[part].has_loop;
        });
        let is_loop = match self[term].node {
            Node::Repeat(_, Count::OPTIONAL) => false,
            Node::Repeat(..) | Node::Walk(..) => first.len() >= WIDE_LOOP,
            Node::Rule(_) => first.len() >= WIDE_RULE,
            Node::Except(..) => true,
            _ => false,
        };
        self[term] = Record { first, rank, is_loop, has_loop: has_loop | is_loop, ..self[term] };
    }

    /// A fingerprint that is the same for terms that no text of up to `horizon` bytes tells apart
    /// by their counters, so that a long string's positions share their masks.
    pub fn print_within(&self, term: Term, horizon: u32) -> Print {
        match self[term].node {
            Node::Repeat(body, Count { min, max }) => {
                let count =
                    Count { min: min.min(horizon + 1), max: max.filter(|&max| max <= horizon) };
                Print::of(Kind::Repeat, [self[body].print, Print::counter(0, count)])
            }
            Node::Walk(graph, state, Count { min, max }) => {
                let Graph { states, print, .. } = &self.tables.graphs[graph as usize];
                // With room for a detour through every state, the bound rules out no prefix.
                let max = max.filter(|&max| max - min <= horizon + states.len() as u32);
                Print::of(Kind::Walk, [*print, Print::counter(state, Count { min, max })])
            }
            _ => self[term].print,
        }
    }

    /// Copies `roots` from `other`, which grew from a clone of these terms, and renumbers them.
    pub(super) fn import(&mut self, other: &Self, roots: &mut [Term]) {
        let shared = self.len();
        // A part comes before its users, so one pass down finds what is needed.
        let mut needed = vec![false; other.len()];
        roots.iter().for_each(|root| needed[root.0 as usize] = true);
        for index in (shared..other.len()).rev() {
            if needed[index] {
                let term = Term(index as u32);
                let parts = match other[term].node {
                    Node::Seq(head, tail) => &[head, tail],
                    Node::Except(part, _) => &[part][..],
                    _ => other.options(term),
                };
                parts.iter().for_each(|part| needed[part.0 as usize] = true);
            }
        }
        let mut copies: Vec<_> = (0..other.len() as u32).map(Term).collect();
        for index in (shared..other.len()).filter(|&index| needed[index]) {
            let (term, copy) = (Term(index as u32), |part: Term| copies[part.0 as usize]);
            let Record { node, print, nullable, first, .. } = other[term];
            let node = match node {
                Node::Seq(head, tail) => Node::Seq(copy(head), copy(tail)),
                Node::Except(part, span) => Node::Except(copy(part), span),
                Node::Alt(..) => {
                    let start = self.options.len() as u32;
                    self.options.extend(other.options(term).iter().copied().map(copy));
                    Node::Alt(start, self.options.len() as u32)
                }
                // The parts of any other term are the grammar's own.
                _ => node,
            };
            copies[index] = self.add(node, print, nullable, first);
        }
        roots.iter_mut().for_each(|root| *root = copies[root.0 as usize]);
    }

    fn intern(&mut self, node: Node, print: Print, nullable: bool) -> Term {
        self.find(print).unwrap_or_else(|| self.add(node, print, nullable, ByteSet::NONE))
    }

    fn find(&self, print: Print) -> Option<Term> {
        self.known.find(print.0[0], |&term| self[term].print == print).copied()
    }

    fn add(&mut self, node: Node, print: Print, nullable: bool, first: ByteSet) -> Term {
        let term = Term(self.records.len() as u32);
        let (rank, is_loop, has_loop, row, low) = (0, false, false, 0, 0);
        self.records.push(Record {
            node,
            print,
            nullable,
            first,
            rank,
            is_loop,
            has_loop,
            row,
            low,
        });
        self.known.insert_unique(print.0[0], term, |term| self.records[term.0 as usize].print.0[0]);
        self.settle(term);
        term
    }
}
