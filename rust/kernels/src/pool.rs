//! A spin-then-park thread pool for jobs that last microseconds.
//!
//! A job ends when its tasks are done, not when every worker has reported. A worker that the
//! system has descheduled therefore delays a job only if it holds one of the tasks.
#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr, slice};

/// Polls before a waiting thread starts offering its core to others.
const SPINS: u32 = 256;
/// Idle time before a worker sleeps: longer than the gap between two decode steps.
const IDLE_BEFORE_PARK: Duration = Duration::from_millis(1);

/// Worker threads that share jobs with the thread that calls them.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    shared_time: Duration,
}

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
}

/// Keeps a contended counter off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    unclaimed: Counter,
    unfinished: Counter,
    job: AtomicPtr<Job<'static>>,
    threads: usize,
    closed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// Starts `threads - 1` workers.
    pub fn new(threads: usize) -> io::Result<Self> {
        assert!(threads > 0, "a pool needs a thread");
        let shared = Arc::new(Shared { threads, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), shared_time: Duration::ZERO };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("rushlight-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// The number of threads that take tasks, the caller included.
    pub fn threads(&self) -> usize {
        self.shared.threads
    }

    /// The time so far in jobs that were divided among threads.
    pub fn shared_time(&self) -> Duration {
        self.shared_time
    }

    /// Calls `work(task, thread)` once for each task. A panic in any of them resumes here.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let (shared, start) = (&*self.shared, Instant::now());
        let job = Job { tasks, work: &work };
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        shared.unclaimed.0.store(tasks, Release);
        // Unparking a thread that is awake is one atomic swap.
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());

        shared.drain(0);
        while !spin_until(|| shared.unfinished.0.load(Acquire) == 0) {
            thread::yield_now();
        }
        self.shared_time += start.elapsed();
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }

    /// Calls `work(index, chunk)` for each `size` elements of `data`; the last may be shorter.
    pub fn for_chunks<T: Send>(
        &mut self,
        data: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = data.len();
        let data = Disjoint::new(data);
        self.run(len.div_ceil(size), |index, _| {
            // SAFETY: each index is visited once, and chunks don't overlap.
            work(index, unsafe { data.slice(index * size..len.min((index + 1) * size)) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch every panic of a task, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        while !self.closed.load(Acquire) {
            self.drain(thread);
            let idle = Instant::now();
            while !spin_until(|| self.unclaimed.0.load(Relaxed) > 0 || self.closed.load(Relaxed)) {
                if idle.elapsed() < IDLE_BEFORE_PARK { thread::yield_now() } else { thread::park() }
            }
        }
    }

    /// Runs tasks until none is unclaimed. Claims are consecutive, so that a thread streams
    /// through memory, and shrink towards the end, so that all threads finish together.
    fn drain(&self, thread: usize) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.0.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: `run` published this job before the tasks just claimed, and keeps it alive
            // until they are subtracted from `unfinished` below.
            let job = unsafe { &*self.job.load(Relaxed) };
            let first = job.tasks - left;
            let work = || (first..first + share(left)).for_each(|task| (job.work)(task, thread));
            if let Err(payload) = catch_unwind(AssertUnwindSafe(work)) {
                // Nothing here may unwind, and dropping an earlier payload could.
                let earlier =
                    self.panic.lock().unwrap_or_else(PoisonError::into_inner).replace(payload);
                std::mem::forget(earlier);
            }
            self.unfinished.0.fetch_sub(share(left), Release);
        }
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        hint::spin_loop();
    }
    false
}

/// A mutable slice that tasks divide among themselves in a pattern the compiler can't check.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only ever get parts that don't overlap, which is as good as sending them.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other slice that overlaps `range` may be alive at the same time.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that it is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::new(5).unwrap();
        for len in (0..400).chain([10_000]) {
            let mut visits = vec![0; len];
            pool.for_chunks(&mut visits, 3, |i, chunk| chunk.iter_mut().for_each(|v| *v += i + 1));
            assert!(visits.iter().enumerate().all(|(i, &v)| v == i / 3 + 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_serves_on() {
        let mut pool = Pool::new(3).unwrap();
        let failing = AssertUnwindSafe(|| pool.run(64, |task, _| assert!(task != 40, "task 40")));
        assert_eq!(catch_unwind(failing).unwrap_err().downcast_ref(), Some(&"task 40"));

        let done = AtomicUsize::new(0);
        pool.run(64, |_, _| _ = done.fetch_add(1, Relaxed));
        assert_eq!(done.into_inner(), 64);
    }
}
