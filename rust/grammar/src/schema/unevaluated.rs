//! `unevaluatedProperties` and `unevaluatedItems`, which depend on the subschemas that held.
//!
//! Each way for them to hold covers some names or items, and the keyword applies to the rest.
//! Covering more is never stricter, so a way needn't say which subschemas failed.

use super::document::{Draft, Scope};
use super::json::Json;
use super::read::{Keyword, Reader};
use super::refusal::Site;
use super::term::{END, Id, Kind, Members, Term};
use crate::Result;

/// The most ways that are told apart.
const MAX_WAYS: usize = 256;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy)]
struct Way {
    /// The schema of the values that take this way.
    when: Id,
    /// The schema of the names that it covers, or of the items that `contains` does.
    covered: Id,
    /// How many leading items it covers.
    prefix: u32,
}

const NOTHING: Way = Way { when: Id::TRUE, covered: Id::FALSE, prefix: 0 };
const EVERYTHING: Way = Way { when: Id::TRUE, covered: Id::TRUE, prefix: 0 };

/// No list means that there are too many.
type Ways = Option<Vec<Way>>;

impl<'a> Reader<'a> {
    pub fn unevaluated(
        &mut self,
        Keyword { name, value, schema, scope }: Keyword<'a>,
    ) -> Result<Id> {
        let kind = if name == "unevaluatedItems" { Kind::Array } else { Kind::Object };
        let values = self.schema(value, scope)?;
        if values == Id::TRUE {
            return Ok(values);
        }
        let Some(ways) = self.ways(schema, scope, kind, 0)? else {
            let cause = format!(
                "`{name}` depends on subschemas beyond the limit of {MAX_WAYS} combinations or \
                 {MAX_DEPTH} levels"
            );
            return self.refusals.refuse(Site(value), cause, "use fewer").map(|()| Id::TRUE);
        };
        let terms = &mut self.terms;
        let mut options = Vec::new();
        for way in ways {
            let rest = if kind == Kind::Array {
                let item = terms.any([way.covered, values]);
                terms.each_item(way.prefix, END, item)
            } else {
                let names = terms.not(way.covered);
                terms.add(Term::Members(Members { names, values }))
            };
            let rest = terms.add(Term::For(kind, rest));
            options.push(terms.all([way.when, rest]));
        }
        Ok(terms.any(options))
    }

    /// The ways for `schema` to hold, given that it does.
    fn ways(
        &mut self,
        schema: &'a Json<'a>,
        scope: Scope,
        kind: Kind,
        depth: usize,
    ) -> Result<Ways> {
        let mut ways = (depth <= MAX_DEPTH).then(|| vec![NOTHING]);
        for keyword in self.keywords(schema, scope)? {
            if ways.is_none() {
                break;
            }
            let more = match self.coverage(keyword, kind, depth == 0)? {
                Some(way) => Some(vec![way]),
                None => self.applied_ways(keyword, kind, depth + 1)?,
            };
            ways = self.both(ways, more);
        }
        Ok(ways)
    }

    /// What a keyword covers by itself.
    fn coverage(
        &mut self,
        keyword: Keyword<'a>,
        kind: Kind,
        outermost: bool,
    ) -> Result<Option<Way>> {
        let Keyword { name, value, schema, scope } = keyword;
        Ok(Some(match (kind, name, value) {
            (Kind::Object, "properties" | "patternProperties", _) => {
                Way { covered: self.described_names(schema)?, ..NOTHING }
            }
            (Kind::Array, "prefixItems" | "items", Json::Array(items)) => {
                Way { prefix: items.len() as u32, ..NOTHING }
            }
            (Kind::Array, "contains", _) if self.document.draft(scope) >= Draft::Of2020 => {
                Way { covered: self.reference(value, scope), ..NOTHING }
            }
            (Kind::Array, "additionalItems", _) if schema.get("items").is_some() => EVERYTHING,
            (Kind::Object, "additionalProperties", _) | (Kind::Array, "items", _) => EVERYTHING,
            (Kind::Object, "unevaluatedProperties", _) | (Kind::Array, "unevaluatedItems", _)
                if !outermost =>
            {
                EVERYTHING
            }
            _ => return Ok(None),
        }))
    }

    /// The ways of the subschemas that a keyword applies to the same value.
    fn applied_ways(&mut self, keyword: Keyword<'a>, kind: Kind, depth: usize) -> Result<Ways> {
        let Keyword { name, value, schema, scope } = keyword;
        let mut ways = Some(vec![NOTHING]);
        match name {
            "$ref" | "$dynamicRef" | "$recursiveRef" => {
                let (target, scope) = self.document.resolve(name, value, scope)?;
                return self.ways(target, scope, kind, depth);
            }
            "allOf" | "anyOf" | "oneOf" => {
                for part in self.list(value)? {
                    let mut inner = self.ways(part, scope, kind, depth)?;
                    if name != "allOf" {
                        let when = self.reference(part, scope);
                        inner = self.given(when, inner);
                    }
                    ways = match name {
                        "allOf" => self.both(ways, inner),
                        "anyOf" => self.both(ways, either(Some(vec![NOTHING]), inner)),
                        _ => either(ways, inner),
                    };
                }
            }
            "if" => {
                let mut branch = |name| match schema.get(name) {
                    Some(branch) => self.ways(branch, scope, kind, depth),
                    None => Ok(Some(vec![NOTHING])),
                };
                let (test, then, otherwise) = (branch("if")?, branch("then")?, branch("else")?);
                let passed = self.reference(value, scope);
                let (failed, then) = (self.terms.not(passed), self.both(test, then));
                ways =
                    either(ways, either(self.given(passed, then), self.given(failed, otherwise)));
            }
            "dependentSchemas" | "dependencies" if kind == Kind::Object => {
                for (name, part) in value.members() {
                    let present = self.terms.add(Term::Required(name));
                    let present = self.terms.add(Term::For(kind, present));
                    let inner = self.ways(part, scope, kind, depth)?;
                    let inner = either(Some(vec![NOTHING]), self.given(present, inner));
                    ways = self.both(ways, inner);
                }
            }
            _ => {}
        }
        Ok(ways)
    }

    /// Those of `ways` that cover anything, for the values in `when`.
    fn given(&mut self, when: Id, ways: Ways) -> Ways {
        let covering = ways?.into_iter().filter(|way| way.covered != Id::FALSE || way.prefix > 0);
        Some(covering.map(|way| Way { when: self.terms.all([when, way.when]), ..way }).collect())
    }

    fn both(&mut self, left: Ways, right: Ways) -> Ways {
        let (left, right) = (left?, right?);
        if left.len() * right.len() > MAX_WAYS {
            return None;
        }
        let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
        let merge = |(a, b): (&Way, &Way)| Way {
            when: self.terms.all([a.when, b.when]),
            covered: self.terms.any([a.covered, b.covered]),
            prefix: a.prefix.max(b.prefix),
        };
        Some(pairs.map(merge).collect())
    }
}

fn either(left: Ways, right: Ways) -> Ways {
    Some([left?, right?].concat()).filter(|ways| ways.len() <= MAX_WAYS)
}
