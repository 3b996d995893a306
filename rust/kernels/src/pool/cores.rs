//! Lets the pools of several models take turns on the cores of one process.
//!
//! A pool's threads spin between jobs, and each job waits for its slowest thread. With more busy
//! threads than cores, every job would wait for the system to schedule one of them again. So a
//! forward pass first reserves a core for each of its threads, and gives them up after a time slice
//! if another is waiting. Passes whose threads fit on the cores together run at the same time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long a pass may keep its cores while another waits. A change of turn wakes every thread of a
/// pool, which takes some tens of microseconds, and leaves the caches cold.
pub(super) const TIME_SLICE: Duration = Duration::from_millis(5);

/// The cores of a process: a counting semaphore that serves its waiters in order.
#[derive(Debug)]
pub struct Cores {
    count: usize,
    state: Mutex<State>,
    changed: Condvar,
    waiting: AtomicUsize,
}

#[derive(Debug, Default)]
struct State {
    taken: usize,
    /// The tickets that have been given out, and the one whose turn it is.
    issued: u64,
    served: u64,
}

impl Cores {
    /// So many cores, all free.
    pub fn new(count: usize) -> Self {
        let (state, changed, waiting) = Default::default();
        Self { count: count.max(1), state, changed, waiting }
    }

    /// Waits behind earlier callers until there is a core for each of `threads`, or all are free.
    pub(super) fn acquire(&self, threads: usize) {
        let (wanted, mut state) = (threads.min(self.count), self.lock());
        let ticket = state.issued;
        state.issued += 1;
        while state.served != ticket || state.taken + wanted > self.count {
            self.waiting.fetch_add(1, Relaxed);
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            self.waiting.fetch_sub(1, Relaxed);
        }
        (state.served, state.taken) = (ticket + 1, state.taken + wanted);
        self.wake_waiters(state);
    }

    pub(super) fn release(&self, threads: usize) {
        let mut state = self.lock();
        state.taken -= threads.min(self.count);
        self.wake_waiters(state);
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    fn wake_waiters(&self, state: MutexGuard<'_, State>) {
        let is_awaited = state.served != state.issued;
        drop(state);
        if is_awaited {
            self.changed.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;
    use crate::Pool;

    #[test]
    fn no_more_threads_run_than_there_are_cores() {
        let (cores, busy) = (Arc::new(Cores::new(3)), AtomicUsize::new(0));
        thread::scope(|scope| {
            for threads in [1, 2, 2, 3] {
                let (mut pool, busy) = (Pool::new(threads).unwrap(), &busy);
                let cores = Arc::clone(&cores);
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _turn = pool.take_turn(&cores);
                        pool.run(1, |_, _| {
                            assert!(busy.fetch_add(threads, Relaxed) + threads <= 3);
                            thread::yield_now();
                            busy.fetch_sub(threads, Relaxed);
                        });
                    }
                });
            }
        });
    }

    #[test]
    fn a_long_pass_lets_a_short_one_through() {
        let (cores, is_done) = (Arc::new(Cores::new(2)), AtomicBool::new(false));
        let (mut long, short) = (Pool::new(2).unwrap(), Pool::new(5).unwrap());
        let _turn = long.take_turn(&cores);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _turn = short.take_turn(&cores);
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                long.run(2, |_, _| thread::yield_now());
            }
        });
        assert_eq!(cores.lock().taken, 2);
    }
}
