//! A spin-then-park thread pool for jobs that last microseconds.
//!
//! A job ends when its tasks are done, not when every worker has reported. A worker that the
//! system has descheduled therefore delays a job only if it holds one of the tasks.
#![allow(unsafe_code)]

mod disjoint;
mod job;
mod lookahead;

use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use self::disjoint::Disjoint;
use self::job::{Board, History};
pub use self::lookahead::Upcoming;
use crate::Nodes;

/// With fewer tasks than this for each thread, some threads would often wait for a last one.
pub(crate) const TASKS_PER_THREAD: usize = 4;

/// Worker threads that share jobs with the thread that calls them. Clones use the same workers,
/// one job at a time, so a task must not start a job.
#[derive(Clone)]
pub struct Pool {
    workers: Arc<Workers>,
    usage: Usage,
    upcoming: Upcoming,
}

/// What one handle to a [`Pool`] has been used for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The time in jobs that were divided among threads.
    pub shared_time: Duration,
    /// The number of tasks in the largest job.
    pub most_tasks: usize,
}

struct Workers {
    board: Arc<Board>,
    /// Locked by whoever runs a job.
    history: Mutex<History>,
    threads: Vec<JoinHandle<()>>,
    nodes: Option<Nodes>,
}

impl Pool {
    /// Starts `threads - 1` workers.
    pub fn new(threads: usize) -> io::Result<Self> {
        Self::start(threads, None)
    }

    /// The same, with each worker kept on its NUMA node.
    pub fn on_nodes(nodes: Nodes) -> io::Result<Self> {
        Self::start(nodes.threads(), Some(nodes))
    }

    fn start(threads: usize, nodes: Option<Nodes>) -> io::Result<Self> {
        assert!(threads > 0, "a pool needs a thread");
        let (board, history) = (Arc::new(Board::new(threads)), Mutex::default());
        let mut workers = Workers { board, history, threads: Vec::new(), nodes };
        let (report, reports) = mpsc::channel();
        for index in 1..threads {
            let (board, nodes) = (Arc::clone(&workers.board), workers.nodes.clone());
            let (builder, report) = (thread::Builder::new(), report.clone());
            workers.threads.push(builder.name(format!("rushlight-{index}")).spawn(move || {
                // Nobody listens any more if another worker has failed.
                _ = report.send(nodes.map_or(Ok(()), |nodes| nodes.bind(index)));
                board.serve(index);
            })?);
        }
        reports.iter().take(threads - 1).collect::<io::Result<()>>()?;
        Ok(Self {
            workers: Arc::new(workers),
            usage: Usage::default(),
            upcoming: Upcoming::default(),
        })
    }

    /// The number of threads that take tasks, the caller included.
    pub fn threads(&self) -> usize {
        self.workers.threads.len() + 1
    }

    /// The NUMA nodes that it keeps its threads on, if it does.
    pub fn nodes(&self) -> Option<&Nodes> {
        self.workers.nodes.as_ref()
    }

    /// Keeps the thread that is going to call this pool on its NUMA node, like the workers.
    pub fn bind_caller(&self) -> io::Result<()> {
        self.nodes().map_or(Ok(()), |nodes| nodes.bind(0))
    }

    /// What this handle has been used for since the last call.
    pub fn take_usage(&mut self) -> Usage {
        std::mem::take(&mut self.usage)
    }

    /// Says what threads should prefetch while they wait, once they have finished the next job.
    pub fn look_ahead_to(&mut self, upcoming: Upcoming) {
        self.upcoming = upcoming;
    }

    /// Calls `work(task, thread)` once for each task. A panic in any of them resumes here.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        self.usage.most_tasks = self.usage.most_tasks.max(tasks);
        let Workers { board, history, threads, .. } = &*self.workers;
        if tasks <= 1 || threads.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let start = Instant::now();
        // Unparking a thread that is awake is one atomic swap.
        let wake = || threads.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        let mut history = history.lock().unwrap_or_else(PoisonError::into_inner);
        let panic = board.run(&mut history, tasks, &work, self.upcoming, wake);
        drop(history);
        self.usage.shared_time += start.elapsed();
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

    /// Calls `work(item, scratch)` for each item, with the scratch of the thread that takes it.
    pub fn for_each<T: Send, S: Send>(
        &mut self,
        items: &mut [T],
        scratch: &mut [S],
        work: impl Fn(&mut T, &mut S) + Sync,
    ) {
        let len = items.len();
        let (items, scratch) = (Disjoint::new(items), Disjoint::new(scratch));
        self.run(len, |index, thread| {
            // SAFETY: each index is visited once, and a thread runs one task at a time.
            let (item, scratch) =
                unsafe { (items.slice(index..index + 1), scratch.slice(thread..thread + 1)) };
            work(&mut item[0], &mut scratch[0]);
        });
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.board.close();
        for worker in self.threads.drain(..) {
            worker.thread().unpark();
            // Workers catch every panic of a task, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [2, 5, 64] {
            let mut pool = Pool::new(threads).unwrap();
            for len in (0..400).chain([10_000, 7, 2]) {
                visit(&mut pool, len);
            }
        }
    }

    fn visit(pool: &mut Pool, len: usize) {
        let mut visits = vec![0; len];
        pool.for_chunks(&mut visits, 3, |i, chunk| chunk.iter_mut().for_each(|v| *v += i + 1));
        assert!(visits.iter().enumerate().all(|(i, &v)| v == i / 3 + 1));
    }

    #[test]
    fn clones_take_turns_and_job_numbers_wrap() {
        let pool = Pool::new(4).unwrap();
        visit(&mut pool.clone(), 100);
        pool.workers.history.lock().unwrap().jobs = u32::MAX - 1;
        // The job after these has the number of the first, which the last two threads still show.
        [6, 100].into_iter().for_each(|len| visit(&mut pool.clone(), len));
        thread::scope(|scope| {
            for mut pool in [pool.clone(), pool.clone()] {
                scope.spawn(move || (0..2000).for_each(|round| visit(&mut pool, round % 50)));
            }
        });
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
