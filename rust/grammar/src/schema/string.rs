//! Strings: constants, lengths, patterns and formats.

use super::compiler::Compiler;
use super::format;
use super::language::{Language, overlap};
use super::logic::rewrite;
use super::spelling::{canonical, quoted};
use super::term::{Id, Set, Term};
use crate::Result;
use crate::ast::{Count, Expr};
use crate::regex::{Dfa, Reading};

/// The constraints of one case (a conjunction of literals) of a string formula.
pub(super) struct StringConstraints<'a> {
    pub length: Count,
    /// The fewest constants that it is limited to, though not all need be in it.
    pub among: Option<Set<&'a str>>,
    excluded: Vec<&'a str>,
    /// Its literals about patterns and formats.
    pub matched: Vec<Id>,
}

impl<'a> Compiler<'a, '_> {
    pub fn string(&mut self, formula: Id) -> Result<Expr> {
        self.strings_except(formula, None)
    }

    /// The strings in `formula`. Given `declared`, they are the names of other members than those.
    pub fn strings_except(&mut self, formula: Id, declared: Option<&[&'a str]>) -> Result<Expr> {
        let mut options = Vec::new();
        for case in self.terms.cases(formula)? {
            let mut text = self.text(case);
            for &constant in text.among.iter().flat_map(|set| set.iter()) {
                if self.has_string(case, constant, Reading::Narrow)? {
                    options.push(self.b.literal(&quoted(constant)));
                }
            }
            if text.among.is_none() {
                text.excluded.extend(declared.unwrap_or_default());
                let content = self.content(text, declared.is_some())?;
                options.push(self.b.seq([self.spelling.quote, content, self.spelling.quote]));
                self.b.check_size()?;
            }
        }
        Ok(self.b.alt(options))
    }

    pub fn text(&self, case: Id) -> StringConstraints<'a> {
        let mut text = StringConstraints {
            length: Count::ANY,
            among: None,
            excluded: Vec::new(),
            matched: Vec::new(),
        };
        for &part in self.terms.parts(case).iter() {
            match self.terms.literal(part) {
                (Term::MinLength(min), true) => text.length.min = text.length.min.max(min),
                (Term::MinLength(min), false) => {
                    text.length = overlap(text.length, Count { min: 0, max: Some(min - 1) });
                }
                (Term::Strings(set), true) => {
                    text.among = text.among.into_iter().chain([set]).min_by_key(|set| set.len());
                }
                (Term::Strings(set), false) => text.excluded.extend(set.iter()),
                _ => text.matched.push(part),
            }
        }
        text
    }

    /// What goes between the quotes.
    fn content(&mut self, mut text: StringConstraints<'a>, is_name: bool) -> Result<Expr> {
        loop {
            match self.enforced_content(&text, is_name)? {
                Ok(content) => return Ok(content),
                Err(pattern) => {
                    self.patterns.refuse(pattern, &mut self.refusals)?;
                    text.matched
                        .retain(|&part| self.terms.literal(part).0 != Term::Pattern(pattern));
                }
            }
        }
    }

    /// The string's content, or the index of a pattern that can't be enforced.
    fn enforced_content(
        &mut self,
        text: &StringConstraints<'a>,
        is_name: bool,
    ) -> Result<Result<Expr, usize>> {
        let spelling = self.spelling;
        if text.matched.is_empty() && text.excluded.is_empty() {
            let character = if is_name { spelling.canonical } else { spelling.character };
            return Ok(Ok(self.b.repeat(character, text.length)));
        }
        if text.matched.is_empty() && text.length == Count::ANY {
            self.terms.spend(text.excluded.len())?;
            let words: Vec<_> = text.excluded.iter().map(|word| quoted(word)).collect();
            let words = words.iter().map(|word| &word[1..word.len() - 1]);
            return Ok(Ok(self.b.except(spelling.canonical, words)));
        }
        let pattern = match self.patterns.intersect_literals(
            &text.matched,
            &text.excluded,
            &mut self.terms,
        )? {
            Ok(Language { dfa, length }) => {
                let length = overlap(length, text.length);
                let possible = length.max.is_none_or(|max| length.min <= max);
                self.terms.spend(Dfa::cost(Some(&dfa)))?;
                return Ok(Ok(if possible {
                    dfa.graph(self.b, length, canonical)
                } else {
                    Expr::NEVER
                }));
            }
            Err(pattern) => pattern,
        };
        // A pattern that stands alone needs no automaton.
        let alone = text.matched == [self.terms.add(Term::Pattern(pattern))]
            && text.excluded.is_empty()
            && text.length == Count::ANY;
        let parsed = self.patterns.parsed(pattern).filter(|_| alone);
        Ok(parsed.and_then(|parsed| parsed.spell_search(self.b, canonical)).ok_or(pattern))
    }

    /// Whether `text` is in `formula`: for every validator, or under the wide reading for any.
    pub fn has_string(&mut self, formula: Id, text: &str, reading: Reading) -> Result<bool> {
        let outcome = rewrite(self, formula, |this, fact, wanted| {
            let leaning = if wanted { reading } else { !reading };
            let holds = match fact {
                Term::Strings(set) => set.contains(text),
                Term::MinLength(min) => text.chars().count() >= min as usize,
                Term::Format(index) => format::language(index, leaning).contains(text),
                Term::Pattern(index) => {
                    match this.patterns.language(index, leaning, &mut this.terms)? {
                        Some(language) => language.contains(text),
                        None if reading == Reading::Wide => wanted,
                        None => this.patterns.refuse(index, &mut this.refusals).map(|()| wanted)?,
                    }
                }
                _ => unreachable!("a fact about strings"),
            };
            this.terms.spend(text.len() / 16).map(|()| Some(holds.into()))
        })?;
        Ok(outcome == Id::TRUE)
    }

    /// Whether patterns plainly leave nothing to write for `formula`.
    pub fn has_no_text(&mut self, formula: Id) -> Result<bool> {
        for case in self.terms.cases(formula)? {
            let matched = self.text(case).matched;
            let met = self.patterns.intersect_literals(&matched, &[], &mut self.terms)?;
            if !met.is_ok_and(|language| language.dfa.is_empty()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
