//! The engine thread, and the intake through which requests reach it from other threads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rushlight_plan::{Error, Result, lock};

use super::Scheduler;
use super::request_state::RequestState;
use crate::Stats;
use crate::engine_thread::EngineThread;
use crate::output_queue::{OutputQueue, RequestHandle};
use crate::request::{Request, Scheduling};

/// What callers' threads and the engine thread share, under one lock.
#[derive(Default)]
struct Intake {
    /// Requests that the scheduler has yet to be given.
    arrivals: Vec<RequestState>,
    /// The priority and the output queue of every request that takes a place in `max_queue`, by the
    /// queue's address.
    in_flight: HashMap<usize, (i64, Arc<OutputQueue>)>,
    stats: Stats,
    closed: bool,
}

impl Intake {
    /// Whether a new request of this `priority` has to be refused.
    ///
    /// Less urgent requests don't count against it, and neither do those that wait for a mask, since
    /// the mask pool has a capacity of its own. Ever lower numbers would then get round the limit, so
    /// the priorities on one side of 0 have twice the `capacity` between them.
    fn is_full(&self, capacity: usize, priority: i64) -> bool {
        let places = |count: usize| count.saturating_sub(self.stats.waiting_for_mask.min(capacity));
        if places(self.in_flight.len()) < capacity {
            return false;
        }
        let others = || self.in_flight.values().map(|&(other, _)| other);
        let as_urgent = others().filter(|&other| other <= priority).count();
        let on_its_side = others().filter(|other| other.signum() == priority.signum()).count();
        places(as_urgent) >= capacity || places(on_its_side) / 2 >= capacity
    }
}

fn address(output: &Arc<OutputQueue>) -> usize {
    Arc::as_ptr(output).addr()
}

pub(crate) struct Engine {
    intake: Arc<Mutex<Intake>>,
    thread: EngineThread,
    /// The most requests of one priority, running and waiting together.
    capacity: usize,
}

impl Engine {
    pub fn start(scheduler: Scheduler, capacity: usize) -> Result<Self> {
        let intake = Arc::<Mutex<Intake>>::default();
        let shared = CloseOnExit(Arc::clone(&intake));
        let run = move |scheduler| serve(scheduler, &shared);
        let thread = EngineThread::start(scheduler, Scheduler::bind_thread, run)?;
        Ok(Self { intake, thread, capacity })
    }

    /// Fails in the child of a fork.
    pub fn check(&self) -> Result<()> {
        self.thread.check()
    }

    pub fn submit(&self, request: Request, timeout: Option<Duration>) -> Result<RequestHandle> {
        self.thread.check()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let Scheduling { priority, paced, .. } = request.scheduling;
        let output = OutputQueue::new(deadline, self.thread.handle().clone(), paced);
        let mut intake = lock(&self.intake);
        if intake.closed {
            return Err(Error::Closed);
        }
        // The snapshot of a stream doesn't count, since its stream does.
        if !paced && request.sequences[0].options.stream.is_none() {
            // An abandoned request stops counting at once, though its step may still be running.
            if intake.is_full(self.capacity, priority) {
                intake.in_flight.retain(|_, (_, output)| output.abandoned().is_none());
                if intake.is_full(self.capacity, priority) {
                    return Err(Error::Overloaded { limit: self.capacity });
                }
            }
            intake.in_flight.insert(address(&output), (priority, Arc::clone(&output)));
        }
        intake.arrivals.push(RequestState::new(request, Arc::clone(&output)));
        drop(intake);
        self.thread.handle().unpark();
        Ok(RequestHandle::new(output))
    }

    pub fn stats(&self) -> Result<Stats> {
        self.thread.check()?;
        let intake = lock(&self.intake);
        Ok(Stats { waiting: intake.stats.waiting + intake.arrivals.len(), ..intake.stats })
    }

    /// Fails every request after the current step, and waits until the model's memory is freed.
    pub fn close(&self) {
        self.close_intake();
        self.thread.join();
    }

    fn close_intake(&self) {
        if self.check().is_ok() {
            lock(&self.intake).closed = true;
            self.thread.handle().unpark();
        }
    }
}

/// Doesn't wait for the thread: a garbage collector may drop a model anywhere.
impl Drop for Engine {
    fn drop(&mut self) {
        self.close_intake();
    }
}

/// However the thread ends, requests are turned away and not left waiting.
struct CloseOnExit(Arc<Mutex<Intake>>);

impl Drop for CloseOnExit {
    fn drop(&mut self) {
        let mut intake = lock(&self.0);
        let stats = Stats {
            running: 0,
            waiting: 0,
            waiting_for_mask: 0,
            paused: 0,
            kv_bytes: 0,
            cache_bytes: 0,
            ..intake.stats
        };
        *intake = Intake { closed: true, stats, ..Intake::default() };
    }
}

fn serve(mut scheduler: Scheduler, CloseOnExit(intake): &CloseOnExit) {
    loop {
        let retired = scheduler.retire(Instant::now());
        // Callers wait for the lock with the GIL held, so the statistics are counted outside it.
        let stats = scheduler.stats();
        let mut intake = lock(intake);
        if intake.closed {
            return;
        }
        intake.stats = Stats { waiting: stats.waiting + intake.arrivals.len(), ..stats };
        intake.arrivals.drain(..).for_each(|request| scheduler.add(request));
        for request in &retired {
            intake.in_flight.remove(&address(&request.output));
        }
        drop(intake);
        // Callers hear of the end only now, when there is room for their next request and the
        // statistics are current.
        drop(retired);

        let now = Instant::now();
        // A step that runs nothing may still hand masks to the pool, which frees places in the queue.
        // That has to be published before the thread sleeps.
        if !scheduler.step(now) && scheduler.stats().waiting_for_mask == stats.waiting_for_mask {
            match scheduler.deadline(now) {
                Some(deadline) => {
                    thread::park_timeout(deadline.saturating_duration_since(Instant::now()))
                }
                None => thread::park(),
            }
        }
    }
}
