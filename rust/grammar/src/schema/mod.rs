//! JSON Schema, drafts 4 to 2020-12: exact, or refused.
//!
//! [`read`] turns keywords into [`term`]s, a Boolean algebra over a dozen kinds of fact.
//! [`logic`] narrows a term to one kind of JSON value, and a module for each kind writes the
//! grammar of what is left.

mod array;
mod compiler;
mod decimal;
mod document;
mod format;
mod json;
mod logic;
mod number;
mod numeral;
mod object;
mod overlap;
mod pattern;
mod read;
mod refusal;
mod shape;
mod spelling;
mod string;
mod term;
mod undeclared;
mod unevaluated;
mod uri;

use crate::ast::{Builder, Expr};
use crate::{Grammar, Result};

/// How a schema's instances are written, and what becomes of keywords that can't be enforced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaOptions {
    /// In every object that declares them, these properties come first, in this order.
    pub property_order: Vec<String>,
    /// The most whitespace characters between two JSON tokens.
    pub max_whitespace: u32,
    /// Lets through, and lists, the keywords that would be refused.
    pub allow_unenforced: bool,
}

impl Default for SchemaOptions {
    fn default() -> Self {
        Self { property_order: Vec::new(), max_whitespace: 24, allow_unenforced: false }
    }
}

impl Grammar {
    /// The JSON texts that are valid under the JSON Schema in `json`.
    pub fn json_schema(json: &str, options: &SchemaOptions) -> Result<Self> {
        let mut builder = Builder::new();
        let (root, unenforced) = build(&mut builder, json, options)?;
        Self::compile(builder, root, unenforced)
    }
}

/// The instances of the schema in `json`, and the pointers of the keywords that were let through.
pub(crate) fn build(
    b: &mut Builder,
    json: &str,
    options: &SchemaOptions,
) -> Result<(Expr, Vec<String>)> {
    let root = json::Json::parse(json)?;
    let schema = read::read(&root, options.allow_unenforced)?;
    compiler::compile(b, schema, options)
}
