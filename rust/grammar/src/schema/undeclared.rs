//! The members of an object that come after the declared ones.
//!
//! No grammar can stop an undeclared name from coming twice, and a JSON parser then keeps the last.
//! So only the last undeclared member is relied on to exist: to reach a count, or to violate a
//! negated rule.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::compiler::Compiler;
use super::language::overlap;
use super::logic::rewrite;
use super::object::Tail;
use super::shape::Shape;
use super::term::{Id, Kind, Members, Term};
use crate::ast::{Count, Expr};
use crate::{Error, Result};

/// The most combinations of `patternProperties` that one name may match.
const MAX_REGIONS: usize = 256;

/// The members whose name is in a string formula and whose value is in a schema.
#[derive(Clone, Copy)]
struct Region {
    names: Id,
    values: Id,
}

pub(super) struct Undeclared<'a> {
    declared: Vec<&'a str>,
    /// What the shape's own rules allow.
    regions: Vec<Region>,
}

impl Undeclared<'_> {
    pub fn is_closed(&self) -> bool {
        self.regions.is_empty()
    }
}

impl<'a> Compiler<'a, '_> {
    /// What else a shape allows. Refuses a count that only names which may repeat could reach.
    pub fn undeclared(&mut self, shape: &mut Shape<'a>) -> Result<Undeclared<'a>> {
        let regions =
            self.divide(vec![Region { names: Id::TRUE, values: Id::TRUE }], &shape.rules)?;
        let required = shape.slots.values().filter(|slot| slot.required).count();
        let allowed = shape.slots.values().filter(|slot| slot.values != Id::FALSE).count();
        shape.rest = rewrite(self, shape.rest, |this, fact, holds| match fact {
            Term::MinProperties(min, site)
                if holds && !regions.is_empty() && min as usize > allowed.max(required + 1) =>
            {
                let cause =
                    "the count needs several undeclared properties, whose names might repeat";
                this.refusals.refuse(site, cause, "declare them").map(|()| Some(Id::TRUE))
            }
            _ => Ok(None),
        })?;
        Ok(Undeclared { declared: shape.slots.keys().copied().collect(), regions })
    }

    /// The formula of the undeclared names in a schema. Those that it lists are all declared.
    fn free_names(&mut self, names: Id) -> Result<Id> {
        let formula = self.terms.formula(names, Kind::String)?;
        rewrite(self, formula, |_, fact, _| {
            Ok(matches!(fact, Term::Strings(_)).then_some(Id::FALSE))
        })
    }

    /// Divides regions by which of `rules` apply, and drops those that no member can be in.
    fn divide(&mut self, mut regions: Vec<Region>, rules: &[Members]) -> Result<Vec<Region>> {
        let mut by_values = IndexMap::<Id, Id, RandomState>::default();
        for rule in rules {
            let names = self.free_names(rule.names)?;
            let all = by_values.entry(rule.values).or_insert(Id::FALSE);
            *all = self.terms.any([*all, names]);
        }
        // What is forbidden goes first, as it leaves the least to divide.
        by_values.sort_by_key(|&values, _| values != Id::FALSE);
        for (values, inside) in by_values {
            let outside = self.terms.negate(inside);
            let halves =
                [Region { names: inside, values }, Region { names: outside, values: Id::TRUE }];
            regions = self.intersect(&regions, &halves)?;
        }
        Ok(regions)
    }

    fn intersect(&mut self, left: &[Region], right: &[Region]) -> Result<Vec<Region>> {
        let mut regions = Vec::new();
        for (a, b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            let (names, values) =
                (self.terms.all([a.names, b.names]), self.terms.all([a.values, b.values]));
            if values != Id::FALSE && (names == Id::TRUE || !self.has_no_text(names)?) {
                regions.push(Region { names, values });
            }
        }
        if regions.len() > MAX_REGIONS {
            return Err(Error::new(format!(
                "the patterns of names overlap in more ways than the limit of {MAX_REGIONS}; \
                 anchor them with `^` and `$`"
            )));
        }
        Ok(regions)
    }

    /// The undeclared members that satisfy `rest`, which no longer speaks of any name.
    pub fn undeclared_tail(&mut self, undeclared: &Undeclared<'a>, rest: Id) -> Result<Tail> {
        let unasked = |_: &mut Self, fact, _| Ok(Some(Id::from(matches!(fact, Term::Members(_)))));
        let may_end = rewrite(self, rest, unasked)? == Id::TRUE;
        let mut options = Vec::new();
        if !undeclared.is_closed() {
            for case in self.terms.cases(rest)? {
                options.push(self.undeclared_list(undeclared, case)?);
            }
        }
        let parts = [self.b.alt(options), self.b.literal("}")];
        Ok(Tail { members: self.b.seq(parts), may_end })
    }

    fn undeclared_list(&mut self, undeclared: &Undeclared<'a>, case: Id) -> Result<Expr> {
        let (mut count, mut kept, mut broken) = (Count::SOME, Vec::new(), Vec::new());
        for literal in self.terms.literals(case)? {
            match literal {
                (Term::Members(rule), true) => kept.push(rule),
                (Term::Members(rule), false) => broken.push(rule),
                (Term::MinProperties(1, _), true) => {}
                (Term::MinProperties(min @ 2.., _), false) => {
                    count = overlap(count, Count { min: 0, max: Some(min - 1) });
                }
                _ => return Ok(Expr::NEVER),
            }
        }
        let regions = self.divide(undeclared.regions.clone(), &kept)?;
        let spelling = self.spelling;
        let member = self.member(&regions, &undeclared.declared)?;
        let Some(violating_members) = self.violating_members(&regions, &broken)? else {
            return Ok(spelling.list(self.b, member, count));
        };
        let earlier = self.b.seq([member, spelling.gap, spelling.comma]);
        let earlier = self.b.repeat(earlier, Count { min: 0, max: count.max.map(|max| max - 1) });
        let last = self.member(&violating_members, &undeclared.declared)?;
        Ok(self.b.seq([earlier, last, spelling.gap]))
    }

    /// The members that violate all of `rules`, or nothing if none is called for. One member must
    /// be enough, as it is if whatever violates one of the rules violates the others too.
    fn violating_members(
        &mut self,
        regions: &[Region],
        rules: &[Members],
    ) -> Result<Option<Vec<Region>>> {
        let mut outsides = Vec::new();
        for rule in rules {
            outsides.push(Region {
                names: self.free_names(rule.names)?,
                values: self.terms.not(rule.values),
            });
        }
        'rules: for &outside in &outsides {
            let violating_members = self.intersect(regions, &[outside])?;
            for (breaker, other) in
                violating_members.iter().flat_map(|a| outsides.iter().map(move |b| (a, b)))
            {
                let other_names = self.terms.negate(other.names);
                let escaping = self.terms.all([breaker.names, other_names]);
                if !(self.has_no_text(escaping)? && self.implies(breaker.values, other.values)?) {
                    continue 'rules;
                }
            }
            let narrow = |all: Vec<Region>, &other: &Region| self.intersect(&all, &[other]);
            return outsides.iter().try_fold(violating_members, narrow).map(Some);
        }
        if !rules.is_empty() {
            let cause = "a `not` or `oneOf` here needs several undeclared properties, whose names might repeat";
            self.refusals.refuse(self.site, cause, "declare them, or use `anyOf`")?;
        }
        Ok(None)
    }

    fn member(&mut self, regions: &[Region], declared: &[&'a str]) -> Result<Expr> {
        let mut options = Vec::new();
        for region in regions {
            let (name, value) =
                (self.strings_except(region.names, Some(declared))?, self.value(region.values)?);
            options.push(self.b.seq([name, self.spelling.gap, self.spelling.colon, value]));
        }
        Ok(self.b.alt(options))
    }
}
