//! The far end of a long queue, which a step doesn't have to look at.

use std::collections::{BTreeMap, BTreeSet};

use super::request_state::RequestState;

/// How many of its requests are checked for cancellations and timeouts in a step that runs a batch.
pub(super) const SWEEP: usize = 256;

/// Requests that have never been looked at.
#[derive(Default)]
pub(super) struct Backlog {
    /// By their numbers, which is in order of arrival.
    requests: BTreeMap<u64, RequestState>,
    /// The priority and the number of each.
    by_priority: BTreeSet<(i64, u64)>,
    /// Where the next sweep starts.
    cursor: u64,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// The requests, in order of arrival.
    pub fn iter(&self) -> impl Iterator<Item = &RequestState> {
        self.requests.values()
    }

    pub fn push(&mut self, request: RequestState) {
        self.by_priority.insert((request.scheduling.priority, request.number));
        self.requests.insert(request.number, request);
    }

    /// The priority and the number of the request that should run first.
    pub fn most_urgent(&self) -> Option<(i64, u64)> {
        self.by_priority.first().copied()
    }

    pub fn pop_most_urgent(&mut self) -> Option<RequestState> {
        self.remove(self.most_urgent()?.1)
    }

    pub fn pop_oldest(&mut self) -> Option<RequestState> {
        self.remove(*self.requests.first_key_value()?.0)
    }

    /// Checks the next `count` requests, going round, and takes out those that have been abandoned.
    pub fn sweep(&mut self, count: usize) -> Vec<RequestState> {
        let round = self.requests.range(self.cursor..).chain(self.requests.range(..self.cursor));
        let mut abandoned = Vec::new();
        for (&number, request) in round.take(count) {
            crate::work::count(1);
            abandoned.extend(request.output.abandoned().map(|_| number));
            self.cursor = number + 1;
        }
        abandoned.into_iter().filter_map(|number| self.remove(number)).collect()
    }

    fn remove(&mut self, number: u64) -> Option<RequestState> {
        let request = self.requests.remove(&number)?;
        self.by_priority.remove(&(request.scheduling.priority, number));
        Some(request)
    }
}
