//! The engine thread, and the door through which requests reach it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::mailbox::Mailbox;
use super::process::Process;
use super::sequence::Sequence;
use super::{Handle, Order, Scheduler, Stats};
use crate::{Error, Result, lock};

#[derive(Default)]
struct Door {
    arrivals: Vec<Sequence>,
    /// The mailbox of every request that has not been retired, by its address.
    admitted: HashMap<usize, Arc<Mailbox>>,
    stats: Stats,
    closed: bool,
}

impl Door {
    fn arrived(&self) -> usize {
        self.arrivals.iter().filter(|sequence| !sequence.is_shadow()).count()
    }
}

fn address(mailbox: &Arc<Mailbox>) -> usize {
    Arc::as_ptr(mailbox).addr()
}

pub(crate) struct Engine {
    door: Arc<Mutex<Door>>,
    thread: Thread,
    joiner: Mutex<Option<JoinHandle<()>>>,
    process: Process,
    /// The most requests running and waiting together.
    capacity: usize,
}

impl Engine {
    pub fn start(scheduler: Scheduler, capacity: usize) -> Result<Self> {
        let door = Arc::<Mutex<Door>>::default();
        let shared = CloseOnExit(Arc::clone(&door));
        let joiner = (thread::Builder::new().name("rushlight".into()))
            .spawn(move || serve(scheduler, &shared))
            .map_err(|error| Error::Failed(format!("can't start the engine thread: {error}")))?;
        let (thread, process) = (joiner.thread().clone(), Process::current());
        Ok(Self { door, thread, joiner: Mutex::new(Some(joiner)), process, capacity })
    }

    /// Fails in the child of a fork.
    pub fn check(&self) -> Result<()> {
        self.process.check()
    }

    pub fn submit(&self, order: Order, timeout: Option<Duration>) -> Result<Handle> {
        self.process.check()?;
        let mailbox = Mailbox::new(timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
        let mut door = lock(&self.door);
        if door.closed {
            return Err(Error::Closed);
        }
        // An abandoned request gives up its place at once, though its step may still be running.
        if door.admitted.len() >= self.capacity {
            door.admitted.retain(|_, mailbox| mailbox.abandoned().is_none());
        }
        // The snapshot of a stream comes in on that stream's place.
        if order.origin.stream.is_none() {
            if door.admitted.len() >= self.capacity {
                return Err(Error::Overloaded { limit: self.capacity });
            }
            door.admitted.insert(address(&mailbox), Arc::clone(&mailbox));
        }
        door.arrivals.extend(Sequence::of(order, &mailbox));
        drop(door);
        self.thread.unpark();
        Ok(Handle::new(mailbox, self.thread.clone()))
    }

    pub fn stats(&self) -> Result<Stats> {
        self.process.check()?;
        let door = lock(&self.door);
        Ok(Stats { waiting: door.stats.waiting + door.arrived(), ..door.stats })
    }

    /// Fails every request after the current step, and waits until the model's memory is freed.
    pub fn close(&self) {
        if self.shut_door() {
            // A panic of the thread has been printed, and has failed its requests.
            let _ = lock(&self.joiner).take().map(JoinHandle::join);
        }
    }

    fn shut_door(&self) -> bool {
        let ours = self.process.check().is_ok();
        if ours {
            lock(&self.door).closed = true;
            self.thread.unpark();
        }
        ours
    }
}

/// Doesn't wait for the thread: a garbage collector may drop a model anywhere.
impl Drop for Engine {
    fn drop(&mut self) {
        if !self.shut_door() {
            // The child of a fork has no such thread to detach.
            std::mem::forget(self.joiner.get_mut().map(Option::take));
        }
    }
}

/// However the thread ends, requests are turned away and not left waiting.
struct CloseOnExit(Arc<Mutex<Door>>);

impl Drop for CloseOnExit {
    fn drop(&mut self) {
        let mut door = lock(&self.0);
        let stats =
            Stats { running: 0, waiting: 0, paused: 0, kv_pages: 0, cache_pages: 0, ..door.stats };
        *door = Door { closed: true, stats, ..Door::default() };
    }
}

fn serve(mut scheduler: Scheduler, CloseOnExit(door): &CloseOnExit) {
    loop {
        let retired = scheduler.retire();
        // Callers wait for the door with the GIL, so this is counted outside it.
        let stats = scheduler.stats();
        let mut door = lock(door);
        if door.closed {
            return;
        }
        door.stats = Stats { waiting: stats.waiting + door.arrived(), ..stats };
        door.arrivals.drain(..).for_each(|sequence| scheduler.add(sequence));
        for sequence in &retired {
            door.admitted.remove(&address(&sequence.mailbox));
        }
        drop(door);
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
