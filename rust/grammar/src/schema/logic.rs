//! From schemas to formulas, and from formulas to cases.

use hashbrown::{HashMap, HashSet};

use super::term::{Id, Kind, Term, Terms};
use crate::{Error, Result};

/// The deepest that references and combinations may nest while they speak of one value.
const MAX_DEPTH: usize = 128;
/// The most cases in the formula of a number, a string or an array.
const MAX_CASES: usize = 4096;

impl<'a> Terms<'a> {
    /// What `schema` asks of values of one kind.
    pub fn formula(&mut self, schema: Id, kind: Kind) -> Result<Id> {
        self.project(schema, kind, 0)
    }

    fn project(&mut self, schema: Id, kind: Kind, depth: usize) -> Result<Id> {
        match self[schema] {
            Term::Kinds(kinds) => return Ok(Id::from(kinds & kind.bit() != 0)),
            Term::For(about, formula) => return Ok(if about == kind { formula } else { Id::TRUE }),
            _ if depth > MAX_DEPTH => return Err(too_deep()),
            _ => {}
        }
        if let Some(&formula) = self.formulas.get(&(schema, kind)) {
            return Ok(formula);
        }
        let formula = match self[schema].clone() {
            Term::All(parts) => {
                self.fold(true, &parts, |t, part| t.project(part, kind, depth + 1))?
            }
            Term::Any(parts) => {
                self.fold(false, &parts, |t, part| t.project(part, kind, depth + 1))?
            }
            Term::Ref(index) => self.project(self.targets[index], kind, depth + 1)?,
            Term::Not(inner) => self.project(inner, kind, depth + 1).map(|f| self.negate(f))?,
            Term::One(options) => {
                let options = options.iter().map(|&option| self.project(option, kind, depth + 1));
                let options = options.filter(|option| option != &Ok(Id::FALSE));
                options.collect::<Result<Vec<_>>>().and_then(|all| self.exactly_one(&all))?
            }
            _ => unreachable!("a schema holds its facts in `For`"),
        };
        if self.height(formula) > MAX_DEPTH {
            return Err(too_deep());
        }
        self.formulas.insert((schema, kind), formula);
        Ok(formula)
    }

    /// Joins what `change` makes of each part, and stops once the outcome is known.
    fn fold(
        &mut self,
        every: bool,
        parts: &[Id],
        mut change: impl FnMut(&mut Self, Id) -> Result<Id>,
    ) -> Result<Id> {
        let mut changed = Vec::new();
        for &part in parts {
            self.spend(1)?;
            match change(self, part)? {
                decisive if decisive == Id::from(!every) => return Ok(decisive),
                neutral if neutral == Id::from(every) => {}
                part => changed.push(part),
            }
        }
        Ok(self.join(every, changed))
    }

    fn exactly_one(&mut self, options: &[Id]) -> Result<Id> {
        if self.are_distinct_constants(options) {
            return Ok(self.any(options.iter().copied()));
        }
        let mut others: Vec<_> = options.iter().map(|&option| self.negate(option)).collect();
        let mut alone = Vec::new();
        for (index, &option) in options.iter().enumerate() {
            self.spend(options.len())?;
            let negation = std::mem::replace(&mut others[index], Id::TRUE);
            alone.push(self.all([option].iter().chain(&others).copied()));
            others[index] = negation;
        }
        Ok(self.any(alone))
    }

    /// A long `oneOf` is most often an `enum` with titles, which needs no comparing in pairs.
    fn are_distinct_constants(&self, options: &[Id]) -> bool {
        let (mut strings, mut numbers) = (HashSet::new(), HashSet::new());
        options.iter().all(|&option| {
            self.parts(option).iter().find_map(|&part| match &self[part] {
                Term::Strings(set) => Some(set.iter().all(|text| strings.insert(text))),
                Term::Numbers(set) => Some(set.iter().all(|number| numbers.insert(number))),
                _ => None,
            }) == Some(true)
        })
    }

    pub fn negate(&mut self, formula: Id) -> Id {
        if let Some(&negation) = self.negations.get(&formula) {
            return negation;
        }
        let (every, parts) = match &self[formula] {
            Term::All(parts) => (false, parts.clone()),
            Term::Any(parts) => (true, parts.clone()),
            _ => return self.not(formula),
        };
        let parts: Vec<_> = parts.iter().map(|&part| self.negate(part)).collect();
        let negation = self.join(every, parts);
        self.negations.insert(formula, negation);
        negation
    }

    /// The formula as a union of cases.
    pub fn cases(&mut self, formula: Id) -> Result<Vec<Id>> {
        let (mut cases, mut pending) = (Vec::new(), vec![formula]);
        // A plain list of options may be as long as it likes.
        let limit = MAX_CASES + if let Term::Any(all) = &self[formula] { all.len() } else { 0 };
        while let Some(formula) = pending.pop() {
            match self.parts(formula).iter().position(|&part| matches!(self[part], Term::Any(_))) {
                Some(index) => pending.extend(self.split(formula, index)?.into_iter().rev()),
                None => cases.push(formula),
            }
            if cases.len() > limit {
                return Err(Error::new(format!(
                    "the alternatives multiply beyond the limit of {MAX_CASES} cases; use fewer"
                )));
            }
        }
        Ok(cases)
    }

    /// `formula` once for each option of its part at `index`, which is an `Any`.
    pub fn split(&mut self, formula: Id, index: usize) -> Result<Vec<Id>> {
        let mut parts = self.parts(formula).to_vec();
        let Term::Any(options) = self[parts[index]].clone() else { return Ok(vec![formula]) };
        let choose = |&option: &Id| {
            parts[index] = option;
            self.spend(parts.len()).map(|()| self.all(parts.iter().copied()))
        };
        options.iter().map(choose).collect()
    }

    /// The literals of a formula in order, each as its fact and whether that is to hold.
    pub fn literals(&mut self, formula: Id) -> Result<Vec<(Term<'a>, bool)>> {
        let (mut literals, mut pending, mut seen) = (Vec::new(), vec![formula], HashSet::new());
        while let Some(id) = pending.pop() {
            self.spend(1)?;
            match &self[id] {
                Term::All(parts) | Term::Any(parts) => {
                    if id == formula || seen.insert(id) {
                        pending.extend(parts.iter().rev());
                    }
                }
                _ => literals.push(self.literal(id)),
            }
        }
        Ok(literals)
    }
}

/// Replaces the facts in a formula for which `change` gives a formula. It is told whether the
/// fact is to hold. `owner` is whatever has the terms, so that `change` may use the rest of it.
pub(super) fn rewrite<'a, O: AsMut<Terms<'a>>>(
    owner: &mut O,
    formula: Id,
    mut change: impl FnMut(&mut O, Term<'a>, bool) -> Result<Option<Id>>,
) -> Result<Id> {
    rewrite_shared(owner, formula, &mut change, &mut HashMap::new())
}

fn rewrite_shared<'a, O: AsMut<Terms<'a>>>(
    owner: &mut O,
    formula: Id,
    change: &mut impl FnMut(&mut O, Term<'a>, bool) -> Result<Option<Id>>,
    done: &mut HashMap<Id, Id>,
) -> Result<Id> {
    let terms = owner.as_mut();
    terms.spend(1)?;
    let (every, parts) = match terms.literal(formula) {
        (Term::All(parts), _) => (true, parts),
        (Term::Any(parts), _) => (false, parts),
        (fact, holds) => {
            let new = change(owner, fact, holds)?;
            return Ok(
                new.map_or(formula, |new| if holds { new } else { owner.as_mut().negate(new) })
            );
        }
    };
    if let Some(&new) = done.get(&formula) {
        return Ok(new);
    }
    let mut changed = Vec::with_capacity(parts.len());
    for &part in parts.iter() {
        match rewrite_shared(owner, part, change, done)? {
            decisive if decisive == Id::from(!every) => {
                changed = vec![decisive];
                break;
            }
            part => changed.push(part),
        }
    }
    if parts.is_empty() {
        return Ok(formula);
    }
    let new = if changed == *parts { formula } else { owner.as_mut().join(every, changed) };
    done.insert(formula, new);
    Ok(new)
}

fn too_deep() -> Error {
    Error::new(format!(
        "references and combinations nest beyond the limit of {MAX_DEPTH} levels; a schema may \
         refer to itself only inside a property or an item"
    ))
}
