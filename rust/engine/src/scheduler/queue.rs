//! The scheduler's requests, in order of priority.

use std::ops::{Index, IndexMut};

use super::request_state::RequestState;
use crate::sequence::Sequence;

/// Names a sequence during one step. Ids sort by priority: older requests come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId {
    pub request: usize,
    /// 0 for the prompt's sequence, and 1 for the negative sequence.
    pub index: usize,
}

/// Every unfinished request, running or not, in order of arrival.
#[derive(Default)]
pub(super) struct Queue {
    pub requests: Vec<RequestState>,
}

impl Queue {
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
