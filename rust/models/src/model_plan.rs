//! A plan together with what its checkpoint says beyond the forward pass.

use std::collections::BTreeMap;

use rushlight_plan::{Error, Head, Plan, Pooling, Result};

use crate::file::gguf::Metadata;

/// What an architecture makes of a checkpoint.
#[derive(Default)]
pub struct ModelPlan {
    /// The forward pass and its weights.
    pub plan: Plan,
    /// Whether the weights are in a form that is too slow to convert at every load.
    pub needs_converting: bool,
    /// Whether the checkpoint has no output matrix, so that its logits mean nothing.
    pub is_embeddings_only: bool,
    /// Why the context can't be longer than the plan's, if it can't.
    pub(crate) context_limit: Option<&'static str>,
    pub(crate) gguf: AsGguf,
    pub(crate) classifier: Option<Classifier>,
    /// What the user should know about the checkpoint.
    pub warnings: Vec<String>,
}

/// What turns the hidden states of a text, or of a pair, into a logit for each label.
pub(crate) struct Classifier {
    pub pooling: Pooling,
    pub head: Head,
}

impl ModelPlan {
    /// Fails if the plan would compute wrong results in a context of this length.
    pub fn check_context(&self, length: usize) -> Result<()> {
        let limit = self.plan.sizes.context;
        match self.context_limit.filter(|_| length > limit) {
            Some(cause) => Err(Error::Invalid(format!(
                "context_length is {length}, but this model's limit is {limit}: beyond that {cause}"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn limit_context(&mut self, limit: usize, cause: &'static str) {
        self.plan.sizes.context = limit;
        self.context_limit = Some(cause);
    }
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
