//! The engine thread, and the queue through which requests reach it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use rushlight_plan::{Error, Result, lock};

use super::Scheduler;
use super::sequence::Sequence;
use crate::Stats;
use crate::output_queue::{OutputQueue, RequestHandle};
use crate::process::Process;
use crate::request::Request;

#[derive(Default)]
struct RequestQueue {
    arrivals: Vec<Sequence>,
    /// The output of every request that has not been retired, by its address.
    admitted: HashMap<usize, Arc<OutputQueue>>,
    stats: Stats,
    closed: bool,
}

impl RequestQueue {
    fn arrived(&self) -> usize {
        self.arrivals.iter().filter(|sequence| !sequence.is_shadow()).count()
    }
}

fn address(output: &Arc<OutputQueue>) -> usize {
    Arc::as_ptr(output).addr()
}

pub(crate) struct Engine {
    queue: Arc<Mutex<RequestQueue>>,
    thread: Thread,
    joiner: Mutex<Option<JoinHandle<()>>>,
    process: Process,
    /// The most requests running and waiting together.
    capacity: usize,
}

impl Engine {
    pub fn start(scheduler: Scheduler, capacity: usize) -> Result<Self> {
        let queue = Arc::<Mutex<RequestQueue>>::default();
        let shared = CloseOnExit(Arc::clone(&queue));
        let joiner = (thread::Builder::new().name("rushlight".into()))
            .spawn(move || serve(scheduler, &shared))
            .map_err(|error| Error::Failed(format!("can't start the engine thread: {error}")))?;
        let (thread, process) = (joiner.thread().clone(), Process::current());
        Ok(Self { queue, thread, joiner: Mutex::new(Some(joiner)), process, capacity })
    }

    /// Fails in the child of a fork.
    pub fn check(&self) -> Result<()> {
        self.process.check()
    }

    pub fn submit(&self, order: Request, timeout: Option<Duration>) -> Result<RequestHandle> {
        self.process.check()?;
        let output =
            OutputQueue::new(timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
        let mut queue = lock(&self.queue);
        if queue.closed {
            return Err(Error::Closed);
        }
        // An abandoned request gives up its place at once, though its step may still be running.
        if queue.admitted.len() >= self.capacity {
            queue.admitted.retain(|_, output| output.abandoned().is_none());
        }
        // The snapshot of a stream comes in on that stream's place.
        if order.options.stream.is_none() {
            if queue.admitted.len() >= self.capacity {
                return Err(Error::Overloaded { limit: self.capacity });
            }
            queue.admitted.insert(address(&output), Arc::clone(&output));
        }
        queue.arrivals.extend(Sequence::of(order, &output));
        drop(queue);
        self.thread.unpark();
        Ok(RequestHandle::new(output, self.thread.clone()))
    }

    pub fn stats(&self) -> Result<Stats> {
        self.process.check()?;
        let queue = lock(&self.queue);
        Ok(Stats { waiting: queue.stats.waiting + queue.arrived(), ..queue.stats })
    }

    /// Fails every request after the current step, and waits until the model's memory is freed.
    pub fn close(&self) {
        if self.close_queue() {
            // A panic of the thread has been printed, and has failed its requests.
            let _ = lock(&self.joiner).take().map(JoinHandle::join);
        }
    }

    fn close_queue(&self) -> bool {
        let ours = self.process.check().is_ok();
        if ours {
            lock(&self.queue).closed = true;
            self.thread.unpark();
        }
        ours
    }
}

/// Doesn't wait for the thread: a garbage collector may drop a model anywhere.
impl Drop for Engine {
    fn drop(&mut self) {
        if !self.close_queue() {
            // The child of a fork has no such thread to detach.
            std::mem::forget(self.joiner.get_mut().map(Option::take));
        }
    }
}

/// However the thread ends, requests are turned away and not left waiting.
struct CloseOnExit(Arc<Mutex<RequestQueue>>);

impl Drop for CloseOnExit {
    fn drop(&mut self) {
        let mut queue = lock(&self.0);
        let stats =
            Stats { running: 0, waiting: 0, paused: 0, kv_pages: 0, cache_pages: 0, ..queue.stats };
        *queue = RequestQueue { closed: true, stats, ..RequestQueue::default() };
    }
}

fn serve(mut scheduler: Scheduler, CloseOnExit(queue): &CloseOnExit) {
    loop {
        let retired = scheduler.retire();
        // Callers wait for the queue with the GIL, so this is counted outside it.
        let stats = scheduler.stats();
        let mut queue = lock(queue);
        if queue.closed {
            return;
        }
        queue.stats = Stats { waiting: stats.waiting + queue.arrived(), ..stats };
        queue.arrivals.drain(..).for_each(|sequence| scheduler.add(sequence));
        for sequence in &retired {
            queue.admitted.remove(&address(&sequence.output));
        }
        drop(queue);
        // Callers hear of the end only now, when their place is free and the figures are current.
        // Shadows go first, so that they have let go of a snapshot by then too.
        retired.into_iter().rev().for_each(drop);

        let now = Instant::now();
        if !scheduler.step(now) {
            match scheduler.deadline(now) {
                Some(deadline) => {
                    thread::park_timeout(deadline.saturating_duration_since(Instant::now()))
                }
                None => thread::park(),
            }
        }
    }
}
