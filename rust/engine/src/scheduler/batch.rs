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
/// Each priority divides what the more urgent ones have left. Every decoding stream gets its token.
/// Of the rest, the oldest prompt is sure of half, so that it can't starve, and the shortest go
/// first, so that none waits long behind a long one.
///
/// A prompt is read as fast as if no less urgent request were there: those get nothing until its last
/// chunk, and beside that chunk they only decode.
pub(super) fn divide(
    queue: &Queue,
    admitted: &[Admitted],
    limits: BatchLimits,
    max_chunk: usize,
) -> Vec<Share> {
    let shares = admitted.iter().map(|it| Share { id: it.id, tokens: 0 }).collect();
    let mut batch = Batch { queue, shares, left: limits, max_chunk };
    let rank = |it: &Admitted| queue.requests[it.id.request].rank;
    let (mut start, mut has_streams, mut has_prompts) = (0, false, false);
    for equals in admitted.chunk_by(|a, b| rank(a) == rank(b)) {
        let (decoding, mut prefilling): (Vec<_>, Vec<_>) =
            (start..start + equals.len()).partition(|&at| queue[admitted[at].id].is_decoding());
        start += equals.len();
        decoding.iter().for_each(|&at| batch.offer(at, batch.left.tokens));
        has_streams |= !decoding.is_empty();
        let Some(&oldest) = prefilling.first().filter(|_| !has_prompts) else { continue };

        let chunk = if has_streams { MIN_PREFILL_CHUNK.max(limits.tokens / 4) } else { usize::MAX };
        let withheld = batch.left.tokens.saturating_sub(chunk);
        batch.offer(oldest, (batch.left.tokens - withheld).div_ceil(2));
        prefilling.sort_by_key(|&at| admitted[at].tokens_to_go);
        prefilling.iter().for_each(|&at| batch.offer(at, batch.left.tokens - withheld));
        if prefilling.iter().any(|&at| batch.shares[at].tokens < queue[admitted[at].id].pending()) {
            break;
        }
        has_prompts = true;
    }
    batch.shares.retain(|share| share.tokens > 0);
    batch.shares
}

/// A batch that is being filled.
struct Batch<'a> {
    queue: &'a Queue,
    /// One for each admitted sequence.
    shares: Vec<Share>,
    left: BatchLimits,
    max_chunk: usize,
}

impl Batch<'_> {
    /// Offers a share so many `more` tokens, of which its sequence takes those that it can run.
    fn offer(&mut self, at: usize, more: usize) {
        let Share { id, tokens: had } = self.shares[at];
        let sequence = &self.queue[id];
        let logit_rows = self.left.outputs + sequence.logit_rows(had);
        let tokens = sequence.fit(self.max_chunk.min(had + more), logit_rows);
        self.left.tokens -= tokens - had;
        self.left.outputs = logit_rows - sequence.logit_rows(tokens);
        self.shares[at].tokens = tokens;
    }
}
