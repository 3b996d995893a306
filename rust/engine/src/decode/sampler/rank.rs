//! Ranks tokens by their logits.

use std::cmp::Ordering;

use rushlight_plan::Token;

/// A token with its logit.
pub(super) type Candidate = (Token, f32);

/// Likeliest first, and the lower id first among equals.
pub(super) fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Puts the `count` greatest logits in `best`, in order of rank, in one pass over them.
pub(super) fn likeliest(logits: &[f32], count: usize, best: &mut Vec<Candidate>) {
    const STRIDE: usize = 32;
    best.clear();
    let mut bar = f32::NEG_INFINITY;
    for (index, logits) in logits.chunks(STRIDE).enumerate() {
        // With no early exit this test vectorizes, and nearly every stride fails it.
        if logits.iter().fold(false, |any, &logit| any | (logit > bar)) {
            let first = (index * STRIDE) as Token;
            best.extend((first..).zip(logits.iter().copied()).filter(|&(_, logit)| logit > bar));
            if best.len() > 2 * count {
                bar = best.select_nth_unstable_by(count, by_rank).1.1;
                best.truncate(count);
            }
        }
    }
    best.sort_unstable_by(by_rank);
    best.truncate(count);
}
