//! How the tasks of a job are handed out: work stealing, with no counter that all threads share.
//!
//! Each thread owns a fixed, consecutive share of a job's tasks. So it streams through memory, and
//! meets the same weights in every step, which NUMA placement relies on. It claims them from a
//! counter of its own, which another thread touches only when it has run out of work.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, ptr, thread};

use super::lookahead::{Lookahead, SharedUpcoming, Upcoming};

/// Polls before a waiting thread starts offering its core to others.
const SPINS: u32 = 256;
/// Idle time before a worker sleeps: longer than the gap between two decode steps.
const IDLE_BEFORE_PARK: Duration = Duration::from_millis(1);
/// The other threads that a worker tries to steal from. The caller tries all, so that every task
/// runs even if no worker does.
const VICTIMS: usize = 7;

type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);
type Panic = Box<dyn Any + Send>;

/// Keeps a value that one thread writes off the cache lines that others write.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A job's number and a count of tasks, which are read and written together in one word.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Tagged {
    job: u32,
    tasks: u32,
}

impl Tagged {
    fn load(word: &AtomicU64) -> Self {
        let bits = word.load(Acquire);
        Self { job: (bits >> 32) as u32, tasks: bits as u32 }
    }

    fn bits(self) -> u64 {
        u64::from(self.job) << 32 | u64::from(self.tasks)
    }
}

#[derive(Default)]
struct Posting {
    /// The latest job, with all its tasks.
    job: AtomicU64,
    work: AtomicPtr<Work<'static>>,
    /// What a later job will read.
    upcoming: SharedUpcoming,
    closed: AtomicBool,
}

#[derive(Default)]
struct Counters {
    /// The tasks that have been claimed of this thread's share. A count for an earlier job means
    /// none, so posting a job needn't write to every thread's cache line.
    claimed: Padded<AtomicU64>,
    /// The tasks that this thread has ever finished.
    finished: Padded<AtomicU64>,
}

/// The state of whoever posts jobs.
#[derive(Default)]
pub(super) struct History {
    /// The jobs and the tasks that have ever been posted.
    pub jobs: u32,
    tasks: u64,
    lookahead: Lookahead,
}

/// What the threads of a pool share.
pub(super) struct Board {
    posting: Padded<Posting>,
    threads: Box<[Counters]>,
    panic: Mutex<Option<Panic>>,
}

impl Board {
    pub fn new(threads: usize) -> Self {
        let threads = (0..threads).map(|_| Counters::default()).collect();
        Self { posting: Padded::default(), threads, panic: Mutex::default() }
    }

    /// Posts a job, calls `wake`, and takes part as thread 0 until every task is finished. Returns
    /// a task's panic, if there was one. `history` must be this board's one and only.
    pub fn run(
        &self,
        history: &mut History,
        tasks: usize,
        work: Work<'_>,
        upcoming: Upcoming,
        wake: impl FnOnce(),
    ) -> Option<Panic> {
        let posting = &self.posting.0;
        if history.jobs == u32::MAX {
            // Numbers are about to repeat, so no counter may keep an old one.
            history.jobs = 0;
            posting.job.store(0, Release);
            self.threads.iter().for_each(|thread| thread.claimed.0.store(0, Release));
        }
        let tasks = u32::try_from(tasks).expect("a job has fewer than 2^32 tasks");
        (history.jobs, history.tasks) = (history.jobs + 1, history.tasks + u64::from(tasks));
        let job = Tagged { job: history.jobs, tasks };
        posting.work.store(ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        posting.upcoming.store(upcoming);
        posting.job.store(job.bits(), Release);
        wake();

        self.take_part(job, 0, usize::MAX);
        let finished = || self.threads.iter().map(|it| it.finished.0.load(Acquire)).sum::<u64>();
        history.lookahead.aim(upcoming, 0, self.threads.len());
        while !spin_until(|| finished() == history.tasks, &mut history.lookahead) {
            thread::yield_now();
        }
        self.panic.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// A worker's loop.
    pub fn serve(&self, thread: usize) {
        let (posting, mut lookahead) = (&self.posting.0, Lookahead::default());
        while !posting.closed.load(Acquire) {
            let job = Tagged::load(&posting.job);
            if thread < job.tasks as usize {
                self.take_part(job, thread, VICTIMS);
            }
            lookahead.aim(posting.upcoming.load(), thread, self.threads.len());
            let has_news = || Tagged::load(&posting.job) != job || posting.closed.load(Relaxed);
            let idle = Instant::now();
            while !spin_until(has_news, &mut lookahead) {
                if idle.elapsed() < IDLE_BEFORE_PARK { thread::yield_now() } else { thread::park() }
            }
        }
    }

    /// Makes the workers leave, once they are awake.
    pub fn close(&self) {
        self.posting.0.closed.store(true, Release);
    }

    /// Runs a thread's own share of a job, and then what is left of up to `victims` others'.
    fn take_part(&self, job: Tagged, thread: usize, victims: usize) {
        let owners = self.threads.len().min(job.tasks as usize);
        for owner in (thread..owners).chain(0..thread).take(victims.saturating_add(1)) {
            while let Some(tasks) = self.claim(job, owner, owners) {
                // SAFETY: the claim succeeded, so this is still the latest job. `run` posted its
                // work before it, and keeps that alive until these tasks count as finished.
                let work = unsafe { *self.posting.0.work.load(Relaxed) };
                let all = || tasks.clone().for_each(|task| work(task, thread));
                if let Err(payload) = catch_unwind(AssertUnwindSafe(all)) {
                    // Nothing here may unwind, and dropping an earlier payload could.
                    let mut panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
                    std::mem::forget(panic.replace(payload));
                }
                let finished = &self.threads[thread].finished.0;
                finished.store(finished.load(Relaxed) + tasks.len() as u64, Release);
            }
        }
    }

    /// Claims half of what is left of a thread's share, so that claims are few, and shrink towards
    /// the end. It fails for a job that is over, whose every share is claimed or has a later number.
    fn claim(&self, job: Tagged, owner: usize, owners: usize) -> Option<Range<usize>> {
        let [start, end] = [owner, owner + 1].map(|owner| job.tasks as usize * owner / owners);
        let counter = &self.threads[owner].claimed.0;
        loop {
            let seen = Tagged::load(counter);
            let first = if seen.job == job.job {
                start + seen.tasks as usize
            } else if Tagged::load(&self.posting.0.job) == job {
                start
            } else {
                end
            };
            if first == end {
                return None;
            }
            let tasks = first..first + (end - first).div_ceil(2);
            let claimed = Tagged { tasks: (tasks.end - start) as u32, ..job };
            if counter.compare_exchange(seen.bits(), claimed.bits(), AcqRel, Relaxed).is_ok() {
                return Some(tasks);
            }
        }
    }
}

fn spin_until(ready: impl Fn() -> bool, lookahead: &mut Lookahead) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        if !lookahead.step() {
            hint::spin_loop();
        }
    }
    false
}
