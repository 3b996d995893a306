//! The caller's options for compiling a JSON Schema.

/// How a schema's instances are written, and what becomes of keywords that can't be enforced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchemaOptions {
    /// In every object that declares them, these properties come first, in this order.
    pub property_order: Vec<String>,
    /// The most whitespace characters between two JSON tokens.
    pub max_whitespace: u32,
    /// Leaves unenforced, and lists, the keywords that would otherwise be refused.
    pub allow_unenforced: bool,
}

impl Default for SchemaOptions {
    fn default() -> Self {
        Self { property_order: Vec::new(), max_whitespace: 24, allow_unenforced: false }
    }
}
