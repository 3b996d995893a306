//! Pooling, which a model file may state and the engine carries out.

/// How the hidden states of a text become one. The discriminant is its number in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Their mean.
    Mean = 1,
    /// That of the last token.
    Last = 3,
}
