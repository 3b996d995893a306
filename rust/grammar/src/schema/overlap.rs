//! Finds unsatisfiable schemas, and partitions the values of one member or item by their effect on
//! a formula.

use super::compiler::Compiler;
use super::logic::rewrite;
use super::term::{Id, Kind, Term, Terms};
use crate::Result;
use crate::regex::Reading;

/// How many levels of members are searched for a contradiction.
const MAX_DEPTH: usize = 3;

/// One part of such a partition: a set of values, and the formula that remains given one of them.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub values: Id,
    pub rest: Id,
}

impl<'a> Compiler<'a, '_> {
    /// Whether no validator accepts anything under `schema`. It may miss an unsatisfiable schema,
    /// which only leaves the grammar with branches that lead nowhere.
    pub fn is_unsatisfiable(&mut self, schema: Id) -> Result<bool> {
        if schema <= Id::FALSE || self.unsatisfiable_depth > MAX_DEPTH {
            return Ok(schema == Id::FALSE);
        }
        if let Some(&unsatisfiable) = self.unsatisfiable.get(&schema) {
            return Ok(unsatisfiable);
        }
        self.unsatisfiable_depth += 1;
        let mut unsatisfiable = true;
        for kind in Kind::ALL {
            let formula = self.terms.formula(schema, kind)?;
            unsatisfiable =
                unsatisfiable && (formula == Id::FALSE || self.is_void_for(formula, kind)?);
        }
        self.unsatisfiable_depth -= 1;
        self.unsatisfiable.insert(schema, unsatisfiable);
        Ok(unsatisfiable)
    }

    fn is_void_for(&mut self, formula: Id, kind: Kind) -> Result<bool> {
        let cases = match (kind, &self.terms[formula]) {
            (Kind::Number | Kind::String, _) => self.terms.cases(formula)?,
            (_, Term::Any(options)) => options.to_vec(),
            _ => vec![formula],
        };
        for case in cases {
            let unsatisfiable = match kind {
                Kind::Number => self.quantity(case).has_none(),
                Kind::String => self.is_void_text(case)?,
                Kind::Object => self.shape(case).and_then(|shape| self.is_void_shape(&shape))?,
                _ => false,
            };
            if !unsatisfiable {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_void_text(&mut self, case: Id) -> Result<bool> {
        let text = self.text(case);
        let Some(constants) = text.among else {
            let too_short = text.length.max.is_some_and(|max| max < text.length.min);
            return Ok(
                too_short || self.patterns.exclude_each_other(&text.matched, &mut self.terms)?
            );
        };
        for constant in constants.iter() {
            if self.has_string(case, constant, Reading::Wide)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn are_disjoint(&mut self, a: Id, b: Id) -> Result<bool> {
        let both = self.terms.all([a, b]);
        self.is_unsatisfiable(both)
    }

    pub fn implies(&mut self, a: Id, b: Id) -> Result<bool> {
        let not_b = self.terms.not(b);
        self.are_disjoint(a, not_b)
    }

    /// Divides `start.values` by the facts in `start.rest` that ask whether the value is in some
    /// schema. `asks` gives that schema, and `answer` what becomes of the fact.
    pub fn cells(
        &mut self,
        start: Cell,
        asks: impl Fn(&Term<'a>) -> Option<Id>,
        answer: impl Fn(&mut Terms<'a>, &Term<'a>, bool) -> Id,
    ) -> Result<Vec<Cell>> {
        let (mut cells, mut pending) = (Vec::new(), vec![(start, Vec::new())]);
        while let Some((Cell { values, rest }, mut asked)) = pending.pop() {
            if values == Id::FALSE || rest == Id::FALSE {
                continue;
            }
            let literals = self.terms.literals(rest)?;
            self.terms.spend(asked.len() * literals.len() / 8)?;
            let questions =
                || literals.iter().filter_map(|(fact, holds)| Some((asks(fact)?, *holds)));
            let Some((schema, _)) = questions().find(|(schema, _)| !asked.contains(schema)) else {
                cells.push(Cell { values, rest });
                continue;
            };
            asked.push(schema);
            let mut outcome = |inside: bool| {
                let rest = rewrite(self, rest, |this, fact, _| {
                    Ok((asks(&fact) == Some(schema))
                        .then(|| answer(&mut this.terms, &fact, inside)))
                })?;
                // An answer that never helps needn't be proved, which spares most negations.
                let helps = questions().any(|question| question == (schema, inside));
                let proof = if inside { schema } else { self.terms.not(schema) };
                let values = if helps { self.terms.all([values, proof]) } else { values };
                Ok::<_, crate::Error>(Cell { values, rest })
            };
            let (yes, no) = (outcome(true)?, outcome(false)?);
            let open = yes.rest != Id::FALSE && no.rest != Id::FALSE;
            if yes.rest == no.rest || open && self.implies(values, schema)? {
                pending.push((Cell { values, ..yes }, asked));
            } else if open && self.are_disjoint(values, schema)? {
                pending.push((Cell { values, ..no }, asked));
            } else {
                // A discriminator's value answers all the other questions at once.
                let proved = open && yes.values != values;
                let yes =
                    if proved { self.settle(yes, schema, &asked, &asks, &answer)? } else { yes };
                pending.extend([(no, asked.clone()), (yes, asked)]);
            }
        }
        Ok(cells)
    }

    /// `cell` with the answers that follow from its values being in `known`.
    fn settle(
        &mut self,
        cell: Cell,
        known: Id,
        asked: &[Id],
        asks: &impl Fn(&Term<'a>) -> Option<Id>,
        answer: &impl Fn(&mut Terms<'a>, &Term<'a>, bool) -> Id,
    ) -> Result<Cell> {
        let rest = rewrite(self, cell.rest, |this, fact, _| {
            let Some(schema) = asks(&fact).filter(|schema| !asked.contains(schema)) else {
                return Ok(None);
            };
            Ok(this.are_disjoint(known, schema)?.then(|| answer(&mut this.terms, &fact, false)))
        })?;
        Ok(Cell { rest, ..cell })
    }
}
