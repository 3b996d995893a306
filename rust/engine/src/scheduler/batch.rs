//! Divides a batch's token budget among the admitted sequences: chunked prefill beside decoding.

use rushlight_plan::BatchLimits;

use super::queue::{Queue, SequenceId};

/// Beside streams that are decoding, prompts get a quarter of the batch, but at least this many
/// tokens. Smaller chunks would read the weights too often for the work done.
const MIN_PREFILL_CHUNK: usize = 64;

/// A sequence that has a slot and its pages for this step.
pub(super) struct Admitted {
    pub id: SequenceId,
    /// The tokens until it can sample, or until a sequence that waits for its pages can go on.
    pub tokens_to_go: usize,
}

/// A sequence's share of a batch.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub id: SequenceId,
    /// At least one. Draft tokens come on top.
    pub tokens: usize,
}

/// The shares of one batch, in the order of the queue.
///
/// Every decoding stream gets its token. Of the rest, the oldest prompt is sure of half, so that it
/// can't starve, and the shortest go first, so that none waits long behind a long one.
pub(super) fn divide(
    queue: &Queue,
    admitted: &[Admitted],
    limits: BatchLimits,
    max_chunk: usize,
) -> Vec<Share> {
    let mut shares: Vec<_> = admitted.iter().map(|it| Share { id: it.id, tokens: 0 }).collect();
    let (decoding, mut prefilling): (Vec<_>, Vec<_>) =
        (0..admitted.len()).partition(|&at| queue[admitted[at].id].is_decoding());
    let mut left = limits;
    if !decoding.is_empty() {
        left.tokens = left.tokens.min(decoding.len() + MIN_PREFILL_CHUNK.max(left.tokens / 4));
    }
    // Offers a sequence the tokens that are left, divided by `divisor`, on top of those it has.
    let mut offer = |at: usize, divisor: usize| {
        let Share { id, tokens: had } = shares[at];
        let sequence = &queue[id];
        let logit_rows = left.outputs + sequence.logit_rows(had);
        let tokens = sequence.fit(max_chunk.min(had + left.tokens.div_ceil(divisor)), logit_rows);
        left.tokens -= tokens - had;
        left.outputs = logit_rows - sequence.logit_rows(tokens);
        shares[at].tokens = tokens;
    };
    decoding.iter().for_each(|&at| offer(at, 1));
    if let Some(&oldest) = prefilling.first() {
        offer(oldest, 2);
    }
    prefilling.sort_by_key(|&at| admitted[at].tokens_to_go);
    prefilling.iter().for_each(|&at| offer(at, 1));
    shares.retain(|share| share.tokens > 0);
    shares
}
