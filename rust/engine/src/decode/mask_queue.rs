//! The order in which slow masks are worked on: the grammar that has been served least goes first.
//!
//! Service is counted by grammar and not by sequence, or many choices under one slow grammar would
//! each get a turn before another request's first. It is forgotten when a grammar has no mask left.

use std::collections::{BTreeMap, HashMap};

/// The number of levels. A job moves to the next one when a slice hasn't finished it.
pub(super) const LEVELS: usize = 3;

/// Names a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct JobId {
    grammar: usize,
    /// Counts up in order of arrival.
    number: u64,
}

struct Account<J> {
    /// The steps that the grammar's jobs have had.
    served: u64,
    /// Its jobs, queued or running.
    jobs: usize,
    /// The queued ones of each level, by their numbers.
    queued: [BTreeMap<u64, J>; LEVELS],
}

pub(super) struct MaskQueue<J> {
    accounts: HashMap<usize, Account<J>>,
    jobs: usize,
    arrivals: u64,
}

impl<J> MaskQueue<J> {
    pub fn new() -> Self {
        Self { accounts: HashMap::new(), jobs: 0, arrivals: 0 }
    }

    /// The jobs that are queued or running.
    pub fn len(&self) -> usize {
        self.jobs
    }

    /// Queues a new job at the first level.
    pub fn add(&mut self, grammar: usize, job: J) -> JobId {
        let fresh = || Account { served: 0, jobs: 0, queued: Default::default() };
        let account = self.accounts.entry(grammar).or_insert_with(fresh);
        (account.jobs, self.jobs, self.arrivals) =
            (account.jobs + 1, self.jobs + 1, self.arrivals + 1);
        account.queued[0].insert(self.arrivals, job);
        JobId { grammar, number: self.arrivals }
    }

    /// Takes the next job of a level, which then runs until it is requeued or finished.
    pub fn start(&mut self, level: usize) -> Option<(JobId, J)> {
        let oldest = |(&grammar, account): (&usize, &Account<J>)| {
            Some((account.served, *account.queued[level].first_key_value()?.0, grammar))
        };
        let (_, number, grammar) = self.accounts.iter().filter_map(oldest).min()?;
        let id = JobId { grammar, number };
        Some((id, self.account(id).queued[level].remove(&number)?))
    }

    /// Queues a running job again, after a slice of so many `steps`.
    pub fn requeue(&mut self, id: JobId, steps: u64, level: usize, job: J) {
        let account = self.account(id);
        account.served += steps;
        account.queued[level].insert(id.number, job);
    }

    /// Ends a running job, after a slice of so many `steps`.
    pub fn finish(&mut self, id: JobId, steps: u64) {
        let account = self.account(id);
        (account.served, account.jobs) = (account.served + steps, account.jobs - 1);
        if account.jobs == 0 {
            self.accounts.remove(&id.grammar);
        }
        self.jobs -= 1;
    }

    /// Takes a job out, unless it is running or has ended.
    pub fn remove(&mut self, id: JobId) -> Option<J> {
        let levels = &mut self.accounts.get_mut(&id.grammar)?.queued;
        let job = levels.iter_mut().find_map(|queued| queued.remove(&id.number))?;
        self.finish(id, 0);
        Some(job)
    }

    /// If there are more than `limit` jobs, takes out the newest queued one of the grammar that has
    /// been served most, or among equals of the one with the most jobs. A queued job that `is_exempt`
    /// is neither counted nor taken out.
    pub fn shed(&mut self, limit: usize, is_exempt: impl Fn(&J) -> bool) -> Option<J> {
        let queued = self.accounts.values().flat_map(|it| &it.queued).flat_map(BTreeMap::values);
        if self.len() <= limit || self.len() - queued.filter(|job| is_exempt(job)).count() <= limit
        {
            return None;
        }
        let newest = |(&grammar, account): (&usize, &Account<J>)| {
            let levels = account.queued.iter();
            let last = levels.filter_map(|level| level.iter().rfind(|(_, job)| !is_exempt(job)));
            Some(((account.served, account.jobs), *last.map(|(number, _)| number).max()?, grammar))
        };
        let (_, number, grammar) = self.accounts.iter().filter_map(newest).max()?;
        self.remove(JobId { grammar, number })
    }

    fn account(&mut self, id: JobId) -> &mut Account<J> {
        self.accounts.get_mut(&id.grammar).expect("a grammar with a job has an account")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A queue with five jobs of grammar 1, the first of which has had a slice, and one of grammar 2.
    fn crowded() -> MaskQueue<&'static str> {
        let mut queue = MaskQueue::new();
        ["a", "b", "c", "d", "e"].into_iter().for_each(|job| _ = queue.add(1, job));
        let (id, job) = queue.start(0).unwrap();
        queue.requeue(id, 100, 1, job);
        queue.add(2, "other");
        queue
    }

    #[test]
    fn another_grammar_passes_the_many_jobs_of_one_that_has_been_served() {
        let mut queue = crowded();
        let order: Vec<_> = std::iter::from_fn(|| Some(queue.start(0)?.1)).collect();
        assert_eq!(order, ["other", "b", "c", "d", "e"]);
        assert_eq!((queue.start(1).unwrap().1, queue.len()), ("a", 6));
    }

    #[test]
    fn the_grammar_that_has_been_served_most_is_shed_first() {
        let mut queue = crowded();
        let order: Vec<_> = std::iter::from_fn(|| queue.shed(0, |_| false)).collect();
        assert_eq!(order, ["e", "d", "c", "b", "a", "other"]);
        assert_eq!((queue.len(), queue.accounts.len()), (0, 0));
    }

    #[test]
    fn exempt_jobs_are_neither_counted_nor_shed() {
        let mut queue = crowded();
        let shed = || queue.shed(2, |job| ["d", "e"].contains(job));
        assert_eq!(std::iter::from_fn(shed).collect::<Vec<_>>(), ["c", "b"]);
    }
}
