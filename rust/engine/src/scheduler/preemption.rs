//! Preemption: finding KV memory for one sequence by taking it from others.
//!
//! A preempted sequence keeps its tokens, its sampler's state and its place in the queue. Its pages
//! go to the prefix cache, from which they are evicted only as far as memory is needed. It resumes
//! through ordinary admission: it takes back what the prefix cache still has, and prefills the
//! rest, generated tokens included. On the CPU and CUDA that gives the same bits, so its caller
//! sees only a delay.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rushlight_plan::Result;

use super::queue::{Queue, SequenceId};
use super::request_state::RequestState;
use super::status::Status;
use crate::cache::CacheManager;
use crate::sequence::Sequence;

/// How long a paused stream is safe from preemption if its context has shifted. The prefix cache
/// takes no shifted pages, so such a stream would have to compute its whole history again.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How long a request that waits for a mask is safe from younger ones. Most such waits are far
/// shorter than computing its cache again would be.
const MASK_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Gives a sequence the pages that it writes next, or returns false if it has to wait for memory.
///
/// Free memory is used first, then the prefix cache is evicted, and last other sequences are
/// preempted, but only if that would be enough. `batch_is_empty` says that no sequence has been
/// admitted before this one in this step.
pub(super) fn reserve_pages(
    queue: &mut Queue,
    cache: &mut CacheManager,
    id: SequenceId,
    batch_is_empty: bool,
    now: Instant,
) -> Result<bool> {
    if !cache.evict_for(&queue[id]) {
        let victims = victims(queue, id, batch_is_empty, now);
        let leaving: BTreeSet<_> = victims.iter().collect();
        let stays = |other: &SequenceId| *other != id && !leaving.contains(other);
        let staying = queue.sequences().filter(|(other, _)| stays(other));
        if !cache.would_fit(&queue[id], staying.map(|(_, sequence)| sequence)) {
            return Ok(false);
        }
        for victim in victims {
            cache.publish(&queue[victim]);
            queue.requests[victim.request].release_pages(victim.index);
            if cache.evict_for(&queue[id]) {
                break;
            }
        }
    }
    cache.allocate_for(&mut queue[id]).map(|()| true)
}

/// The sequences that `id` may preempt, in the order in which it does.
///
/// - Any request may preempt one that is paused or waits for a mask, once that one's grace period is
///   over.
/// - Any sequence may preempt those after it in the queue: less urgent ones, younger ones, and a
///   group's later rounds.
/// - A negative sequence may preempt its own request's other one, if no earlier sequence has been
///   admitted in this step.
///
/// `kv_memory` holds at least one full context, so only a grace period holds up the first request.
fn victims(queue: &Queue, id: SequenceId, batch_is_empty: bool, now: Instant) -> Vec<SequenceId> {
    let is_paused =
        |other: SequenceId| matches!(queue.requests[other.request].status, Status::Paused { .. });
    let may_preempt = |&(other, sequence): &(SequenceId, &Sequence)| {
        let grace_end = grace_period_end(&queue.requests[other.request], sequence);
        if other == id || !sequence.has_table() {
            false
        } else if is_paused(other) {
            grace_end.is_none_or(|end| end <= now)
        } else {
            let has_stalled = grace_end.is_some_and(|end| end <= now);
            has_stalled || other > id || other.request == id.request && batch_is_empty
        }
    };
    let last_first = queue.sequences().rev().filter(may_preempt);
    let mut victims: Vec<_> = last_first.map(|(other, _)| other).collect();
    // Shifted sequences go last, since they cost most to resume. Otherwise paused ones go first.
    victims.sort_by_key(|&other| (queue[other].table.shifted.is_some(), !is_paused(other)));
    victims
}

/// Until when a sequence keeps its pages, if it waits for a mask, or is paused and has shifted.
pub(super) fn grace_period_end(request: &RequestState, sequence: &Sequence) -> Option<Instant> {
    match (&request.status, sequence.table.shifted) {
        (Status::Paused { since } | Status::WaitingForMask { since }, Some(_)) => {
            Some(*since + GRACE_PERIOD)
        }
        (Status::WaitingForMask { since }, None) if sequence.has_table() => {
            Some(*since + MASK_GRACE_PERIOD)
        }
        _ => None,
    }
}
