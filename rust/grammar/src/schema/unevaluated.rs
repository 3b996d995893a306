//! `unevaluatedProperties` and `unevaluatedItems`, which depend on the subschemas that held.
//!
//! An evaluation is one combination of subschemas that hold. It covers some names or items, and the
//! keyword applies to the rest. Covering more is never stricter, so an evaluation needn't record
//! which subschemas failed.

use super::document::{Draft, Scope};
use super::json::Json;
use super::read::{Keyword, Reader};
use super::refusal::Site;
use super::term::{END, Id, Kind, Members, Term};
use crate::Result;

/// The most evaluations that are told apart.
const MAX_EVALUATIONS: usize = 256;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy)]
struct Evaluation {
    /// The schema of the values to which this evaluation applies.
    when: Id,
    /// The schema of the names that it covers, or of the items that `contains` does.
    covered: Id,
    /// How many leading items it covers.
    prefix: u32,
}

const NOTHING: Evaluation = Evaluation { when: Id::TRUE, covered: Id::FALSE, prefix: 0 };
const EVERYTHING: Evaluation = Evaluation { when: Id::TRUE, covered: Id::TRUE, prefix: 0 };

/// `None` means that there are more than [`MAX_EVALUATIONS`].
type Evaluations = Option<Vec<Evaluation>>;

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
        let Some(evaluations) = self.evaluations(schema, scope, kind, 0)? else {
            let cause = format!(
                "`{name}` depends on subschemas beyond the limit of {MAX_EVALUATIONS} combinations or \
                 {MAX_DEPTH} levels"
            );
            return self.refusals.refuse(Site(value), cause, "use fewer").map(|()| Id::TRUE);
        };
        let terms = &mut self.terms;
        let mut options = Vec::new();
        for evaluation in evaluations {
            let rest = if kind == Kind::Array {
                let item = terms.any([evaluation.covered, values]);
                terms.each_item(evaluation.prefix, END, item)
            } else {
                let names = terms.not(evaluation.covered);
                terms.add(Term::Members(Members { names, values }))
            };
            let rest = terms.add(Term::For(kind, rest));
            options.push(terms.all([evaluation.when, rest]));
        }
        Ok(terms.any(options))
    }

    /// The possible evaluations of `schema`, given that it holds.
    fn evaluations(
        &mut self,
        schema: &'a Json<'a>,
        scope: Scope,
        kind: Kind,
        depth: usize,
    ) -> Result<Evaluations> {
        let mut evaluations = (depth <= MAX_DEPTH).then(|| vec![NOTHING]);
        for keyword in self.keywords(schema, scope)? {
            if evaluations.is_none() {
                break;
            }
            let more = match self.coverage(keyword, kind, depth == 0)? {
                Some(evaluation) => Some(vec![evaluation]),
                None => self.applied_evaluations(keyword, kind, depth + 1)?,
            };
            evaluations = self.both(evaluations, more);
        }
        Ok(evaluations)
    }

    /// What a keyword covers by itself.
    fn coverage(
        &mut self,
        keyword: Keyword<'a>,
        kind: Kind,
        outermost: bool,
    ) -> Result<Option<Evaluation>> {
        let Keyword { name, value, schema, scope } = keyword;
        Ok(Some(match (kind, name, value) {
            (Kind::Object, "properties" | "patternProperties", _) => {
                Evaluation { covered: self.described_names(schema)?, ..NOTHING }
            }
            (Kind::Array, "prefixItems" | "items", Json::Array(items)) => {
                Evaluation { prefix: items.len() as u32, ..NOTHING }
            }
            (Kind::Array, "contains", _) if self.document.draft(scope) >= Draft::Of2020 => {
                Evaluation { covered: self.reference(value, scope), ..NOTHING }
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

    /// The evaluations of the subschemas that a keyword applies to the same value.
    fn applied_evaluations(
        &mut self,
        keyword: Keyword<'a>,
        kind: Kind,
        depth: usize,
    ) -> Result<Evaluations> {
        let Keyword { name, value, schema, scope } = keyword;
        let mut evaluations = Some(vec![NOTHING]);
        match name {
            "$ref" | "$dynamicRef" | "$recursiveRef" => {
                let (target, scope) = self.document.resolve(name, value, scope)?;
                return self.evaluations(target, scope, kind, depth);
            }
            "allOf" | "anyOf" | "oneOf" => {
                for part in self.list(value)? {
                    let mut inner = self.evaluations(part, scope, kind, depth)?;
                    if name != "allOf" {
                        let when = self.reference(part, scope);
                        inner = self.given(when, inner);
                    }
                    evaluations = match name {
                        "allOf" => self.both(evaluations, inner),
                        "anyOf" => self.both(evaluations, either(Some(vec![NOTHING]), inner)),
                        _ => either(evaluations, inner),
                    };
                }
            }
            "if" => {
                let mut branch = |name| match schema.get(name) {
                    Some(branch) => self.evaluations(branch, scope, kind, depth),
                    None => Ok(Some(vec![NOTHING])),
                };
                let (test, then, otherwise) = (branch("if")?, branch("then")?, branch("else")?);
                let passed = self.reference(value, scope);
                let (failed, then) = (self.terms.not(passed), self.both(test, then));
                evaluations = either(
                    evaluations,
                    either(self.given(passed, then), self.given(failed, otherwise)),
                );
            }
            "dependentSchemas" | "dependencies" if kind == Kind::Object => {
                for (name, part) in value.members() {
                    let present = self.terms.add(Term::Required(name));
                    let present = self.terms.add(Term::For(kind, present));
                    let inner = self.evaluations(part, scope, kind, depth)?;
                    let inner = either(Some(vec![NOTHING]), self.given(present, inner));
                    evaluations = self.both(evaluations, inner);
                }
            }
            _ => {}
        }
        Ok(evaluations)
    }

    /// Those of `evaluations` that cover anything, restricted to the values in `when`.
    fn given(&mut self, when: Id, evaluations: Evaluations) -> Evaluations {
        let covering = evaluations?
            .into_iter()
            .filter(|evaluation| evaluation.covered != Id::FALSE || evaluation.prefix > 0);
        Some(
            covering
                .map(|evaluation| Evaluation {
                    when: self.terms.all([when, evaluation.when]),
                    ..evaluation
                })
                .collect(),
        )
    }

    fn both(&mut self, left: Evaluations, right: Evaluations) -> Evaluations {
        let (left, right) = (left?, right?);
        if left.len() * right.len() > MAX_EVALUATIONS {
            return None;
        }
        let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
        let merge = |(a, b): (&Evaluation, &Evaluation)| Evaluation {
            when: self.terms.all([a.when, b.when]),
            covered: self.terms.any([a.covered, b.covered]),
            prefix: a.prefix.max(b.prefix),
        };
        Some(pairs.map(merge).collect())
    }
}

fn either(left: Evaluations, right: Evaluations) -> Evaluations {
    Some([left?, right?].concat()).filter(|evaluations| evaluations.len() <= MAX_EVALUATIONS)
}
