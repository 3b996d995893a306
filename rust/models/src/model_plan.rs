//! A plan together with what its checkpoint says beyond the forward pass.

use std::collections::BTreeMap;

use rushlight_plan::Plan;

use crate::file::gguf::Metadata;

/// What an architecture makes of a checkpoint.
#[derive(Default)]
pub struct ModelPlan {
    /// The forward pass and its weights.
    pub plan: Plan,
    /// Whether the weights are in a form that is too slow to convert at every load.
    pub needs_converting: bool,
    pub(crate) gguf: AsGguf,
}

/// What a GGUF file of the model would have, besides its matrices and its tokenizer.
#[derive(Default)]
pub(crate) struct AsGguf {
    pub architecture: &'static str,
    /// Without the architecture's prefix.
    pub settings: Metadata,
    pub vectors: BTreeMap<String, Vec<f32>>,
    /// The shapes of those of the `vectors` that may have several dimensions.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// Whether it orders the rows of queries and keys for the other pairing of RoPE.
    pub has_other_pairing: bool,
}
