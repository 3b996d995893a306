//! The scheduler's requests, in order of priority.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use super::backlog::Backlog;
use super::request_state::RequestState;
use super::status::Status;
use crate::sequence::Sequence;

/// Names a sequence during one step. Ids sort by priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId {
    pub request: usize,
    /// 0 for the prompt's sequence, and 1 for the negative sequence.
    pub index: usize,
}

/// Every unfinished request, running or not, in [order of priority](Self::sort_by_priority).
#[derive(Default)]
pub(super) struct Queue {
    /// Those that a step looks at.
    pub requests: Vec<RequestState>,
    /// The younger and less urgent ones, until [`Self::refill`] moves them up.
    pub backlog: Backlog,
}

impl Queue {
    /// Moves requests up from the backlog, until a step looks at the `most` most urgent of those that
    /// wait for their first admission, and at the `most` oldest, which may be due a turn. Returns
    /// whether any moved.
    pub fn refill(&mut self, most: usize) -> bool {
        let Self { requests, backlog } = self;
        let before = requests.len();
        let is_waiting = |it: &&RequestState| it.status == Status::Waiting;
        if let Some(next) = backlog.most_urgent() {
            let waiting = requests.iter().filter(is_waiting);
            let ahead = waiting.filter(|it| (it.scheduling.priority, it.number) < next).count();
            let urgent = std::iter::from_fn(|| backlog.pop_most_urgent());
            requests.extend(urgent.take(most.saturating_sub(ahead)));
        }
        let oldest = backlog.iter().next().map(|it| it.number);
        if let Some(next) = oldest {
            let older = requests.iter().filter(is_waiting).filter(|it| it.number < next).count();
            let old = std::iter::from_fn(|| backlog.pop_oldest());
            requests.extend(old.take(most.saturating_sub(older)));
        }
        requests.len() > before
    }

    /// Puts the request that has the [turn](super::turns) first, and the others by their `priority`.
    /// Within a priority, the oldest request of every group comes first, then the second of every
    /// group, and so on, each round in order of arrival. A request without a group is one by itself.
    ///
    /// So a group fills idle slots and memory, and gives them up to a later caller. None starves,
    /// since each request in turn becomes the oldest of its group.
    pub fn sort_by_priority(&mut self) {
        let most_urgent = self.requests.iter().map(|it| it.scheduling.priority).min().unwrap_or(0);
        let mut members = HashMap::new();
        for request in &mut self.requests {
            let has_turn = request.seniority.has_turn();
            request.rank = if has_turn { most_urgent } else { request.scheduling.priority };
            if let Some(group) = request.scheduling.group {
                request.round = *members.entry(group).and_modify(|round| *round += 1).or_insert(0);
            }
        }
        self.requests.sort_by_key(|it| (it.rank, !it.seniority.has_turn(), it.round, it.number));
    }

    /// Moves the abandoned ones among the backlog's next `count` up, to be retired. Returns whether
    /// there were any.
    pub fn sweep_backlog(&mut self, count: usize) -> bool {
        let mut found = false;
        for mut request in self.backlog.sweep(count) {
            request.output.abandoned().into_iter().for_each(|cause| request.finish(Err(cause)));
            self.requests.push(request);
            found = true;
        }
        found
    }

    /// Every sequence, in order of priority.
    pub fn sequences(&self) -> impl DoubleEndedIterator<Item = (SequenceId, &Sequence)> + Clone {
        self.requests.iter().enumerate().flat_map(|(request, state)| {
            let sequences = state.sequences.iter().enumerate();
            sequences.map(move |(index, sequence)| (SequenceId { request, index }, sequence))
        })
    }

    /// The sequences with these ids, which must be in order.
    pub fn select(
        &mut self,
        ids: impl Iterator<Item = SequenceId>,
    ) -> impl Iterator<Item = &mut Sequence> {
        let all = self.requests.iter_mut().enumerate().flat_map(|(request, state)| {
            let sequences = state.sequences.iter_mut().enumerate();
            sequences.map(move |(index, sequence)| (SequenceId { request, index }, sequence))
        });
        ids.scan(all, |all, id| Some(all.find(|(other, _)| *other == id)?.1))
    }
}

impl Index<SequenceId> for Queue {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.requests[id.request].sequences[id.index]
    }
}

impl IndexMut<SequenceId> for Queue {
    fn index_mut(&mut self, id: SequenceId) -> &mut Sequence {
        &mut self.requests[id.request].sequences[id.index]
    }
}
