//! Lets a thread that waits between jobs prefetch the weights of the next matmul.
//!
//! A decoding step is bound by memory, which would otherwise be idle at the end of each job and
//! during the small operations that only one thread runs.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::simd::prefetch;

/// The most that a thread prefetches of one region: it has to stay in the L2 cache until it is used.
const MOST_BYTES: usize = 128 << 10;
/// What a thread prefetches between two polls for a job.
const STEP_BYTES: usize = 512;

/// The memory that a coming job reads: one or two regions of equal size, each of which the threads
/// divide in order. They are only ever prefetched, so they need not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Upcoming {
    /// Addresses, or 0 for none.
    pub(crate) starts: [usize; 2],
    pub(crate) bytes: usize,
}

/// An [`Upcoming`] that threads share. A torn read costs only a useless prefetch.
#[derive(Default)]
pub(super) struct SharedUpcoming([AtomicUsize; 3]);

impl SharedUpcoming {
    pub fn store(&self, Upcoming { starts: [first, second], bytes }: Upcoming) {
        self.0
            .iter()
            .zip([first, second, bytes])
            .for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn load(&self) -> Upcoming {
        let [first, second, bytes] = self.0.each_ref().map(|word| word.load(Relaxed));
        Upcoming { starts: [first, second], bytes }
    }
}

/// One thread's progress through its share of what is upcoming.
#[derive(Default)]
pub(super) struct Lookahead {
    upcoming: Upcoming,
    next: usize,
    end: usize,
}

impl Lookahead {
    /// Starts anew, unless it is already working on this.
    pub fn aim(&mut self, upcoming: Upcoming, thread: usize, threads: usize) {
        if upcoming != self.upcoming {
            let share = upcoming.bytes / threads;
            *self = Self {
                upcoming,
                next: thread * share,
                end: thread * share + share.min(MOST_BYTES),
            };
        }
    }

    /// Prefetches a little, and returns whether there was anything left.
    pub fn step(&mut self) -> bool {
        if self.next >= self.end {
            return false;
        }
        for start in self.upcoming.starts.into_iter().filter(|&start| start != 0) {
            for line in (self.next..self.next + STEP_BYTES).step_by(64) {
                prefetch(ptr::without_provenance(start.wrapping_add(line)));
            }
        }
        self.next += STEP_BYTES;
        true
    }
}
