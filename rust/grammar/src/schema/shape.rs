//! Divides the formula of an object into shapes: alternatives that each have one order of
//! properties.

use foldhash::fast::RandomState;
use hashbrown::HashSet;
use indexmap::IndexMap;

use super::compiler::Compiler;
use super::logic::rewrite;
use super::term::{Id, Kind, Members, Term};
use crate::Result;
use crate::regex::Reading;

/// Past this many shapes, choices that would multiply stay in one shape and share its order.
const MAX_SHAPES: usize = 256;

/// The constraints on the member of one name.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub values: Id,
    pub required: bool,
}

pub(super) struct Shape<'a> {
    /// The declared names, in order. The `rules` are part of each slot already.
    pub slots: IndexMap<&'a str, Slot, RandomState>,
    pub rules: Vec<Members>,
    /// The constraints that span members: counts, and choices that are still open.
    pub rest: Id,
}

impl<'a> Compiler<'a, '_> {
    pub fn shapes(&mut self, formula: Id) -> Result<Vec<Shape<'a>>> {
        let (mut shapes, mut pending) = (Vec::new(), vec![formula]);
        while let Some(formula) = pending.pop() {
            let shape = self.shape(formula)?;
            if shape.rest == Id::TRUE && pending.is_empty() && shapes.is_empty() {
                return Ok(vec![shape]);
            }
            if self.is_void_shape(&shape)? {
                continue;
            }
            let simpler = self.simplify(formula, &shape)?;
            if simpler != formula {
                pending.push(simpler);
            } else if (shapes.len() + pending.len() < MAX_SHAPES
                || self.choices_in(formula).len() == 1)
                && let Some(index) = self.choice_to_split(formula, &shape)?
            {
                pending.extend(self.terms.split(formula, index)?.into_iter().rev());
            } else {
                shapes.push(shape);
            }
        }
        Ok(shapes)
    }

    /// Sorts the parts of a formula into slots, rules and the rest.
    pub fn shape(&mut self, formula: Id) -> Result<Shape<'a>> {
        let parts = self.terms.parts(formula);
        self.terms.spend(4 * parts.len())?;
        let (mut declared, mut mentioned, mut rules, mut rest) = (vec![], vec![], vec![], vec![]);
        for &part in parts.iter() {
            match self.terms.literal(part) {
                (Term::Property(name, values), true) => declared.push((name, values, false)),
                (Term::Property(name, values), false) => {
                    mentioned.push((name, self.terms.not(values), true))
                }
                (Term::Required(name), holds) => mentioned.push((name, holds.into(), holds)),
                (Term::Members(rule), true) => rules.push(rule),
                _ => rest.push(part),
            }
        }
        let mut shape = Shape { slots: IndexMap::default(), rules, rest: self.terms.all(rest) };
        for (name, values, required) in declared.into_iter().chain(mentioned) {
            let slot = self.slot(&shape, name)?;
            let values = self.terms.all([slot.values, values]);
            shape.slots.insert(name, Slot { values, required: required || slot.required });
        }
        Ok(shape)
    }

    /// The slot of a name, or the one that it would get.
    pub fn slot(&mut self, shape: &Shape<'a>, name: &str) -> Result<Slot> {
        if let Some(&slot) = shape.slots.get(name) {
            return Ok(slot);
        }
        let mut schemas = Vec::new();
        for rule in &shape.rules {
            if self.applies(rule.names, name, true)? {
                schemas.push(rule.values);
            }
        }
        Ok(Slot { values: self.terms.all(schemas), required: false })
    }

    /// Whether a rule about `names` applies to `name`. Where validators disagree, it does if the
    /// rule must hold (`to_hold`), and doesn't if the rule must be violated.
    pub fn applies(&mut self, names: Id, name: &str, to_hold: bool) -> Result<bool> {
        let names = self.terms.formula(names, Kind::String)?;
        let sure = if to_hold { self.terms.negate(names) } else { names };
        // The search for a contradiction must give the name the benefit of the doubt instead.
        let reading = if self.unsatisfiable_depth > 0 { Reading::Wide } else { Reading::Narrow };
        Ok(self.has_string(sure, name, reading)? != to_hold)
    }

    pub fn is_void_shape(&mut self, shape: &Shape<'a>) -> Result<bool> {
        for slot in shape.slots.values().filter(|slot| slot.required) {
            if self.is_unsatisfiable(slot.values)? {
                return Ok(true);
            }
        }
        Ok(shape.rest == Id::FALSE)
    }

    /// `formula` without the open choices that its slots settle, as a discriminator does.
    fn simplify(&mut self, formula: Id, shape: &Shape<'a>) -> Result<Id> {
        let mut parts = self.terms.parts(formula).to_vec();
        for part in &mut parts {
            if matches!(self.terms[*part], Term::Any(_)) {
                *part = rewrite(self, *part, |this, fact, holds| {
                    Ok(this.settled(shape, &fact, holds)?.map(Id::from))
                })?;
            }
        }
        Ok(self.terms.all(parts))
    }

    fn settled(&mut self, shape: &Shape<'a>, fact: &Term<'a>, holds: bool) -> Result<Option<bool>> {
        let (Term::Required(name) | Term::Property(name, _)) = *fact else { return Ok(None) };
        let slot = self.slot(shape, name)?;
        Ok(match *fact {
            Term::Property(_, values)
                if slot.required && self.are_disjoint(slot.values, values)? =>
            {
                Some(false)
            }
            // One that is to hold stays, for the order that it declares.
            Term::Property(_, values) => {
                (!holds && self.implies(slot.values, values)?).then_some(true)
            }
            _ => (slot.required || slot.values == Id::FALSE).then_some(slot.required),
        })
    }

    /// The parts of `formula` that are an `Any`: the index of each, and its number of options.
    fn choices_in(&self, formula: Id) -> Vec<(usize, usize)> {
        let choice = |(index, &part): (usize, &Id)| match &self.terms[part] {
            Term::Any(options) => Some((index, options.len())),
            _ => None,
        };
        self.terms.parts(formula).iter().enumerate().filter_map(choice).collect()
    }

    /// The first choice whose options are better apart. That is so if they declare properties of
    /// their own, which come in their own order. It is also so if several describe the same ones,
    /// as one shape would have to track each subset of them.
    fn choice_to_split(&mut self, formula: Id, shape: &Shape<'a>) -> Result<Option<usize>> {
        let parts = self.terms.parts(formula);
        let name = |&part: &Id| {
            if let Term::Property(name, _) = self.terms[part] { Some(name) } else { None }
        };
        let declared: HashSet<_> = parts.iter().filter_map(name).collect();
        for (index, options) in self.choices_in(formula) {
            for literal in self.terms.literals(parts[index])? {
                if let (Term::Property(name, _), true) = literal
                    && (options > 2 || !declared.contains(name))
                    && self.slot(shape, name)?.values != Id::FALSE
                {
                    return Ok(Some(index));
                }
            }
        }
        Ok(None)
    }
}
