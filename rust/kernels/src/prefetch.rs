//! Software prefetching, spread over a loop so that memory and arithmetic overlap.

use std::ops::Range;

use crate::simd::prefetch;

/// How far ahead of its reads a kernel prefetches when it streams through memory.
pub(crate) const PREFETCH_BYTES: usize = 4096;

/// Memory that a loop asks for, a little at each step. It need not exist.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    next: *const u8,
    step_bytes: usize,
}

impl Prefetch {
    /// Fetches `bytes` in one step.
    pub fn of(bytes: &[u8]) -> Self {
        Self { next: bytes.as_ptr(), step_bytes: bytes.len() }
    }

    /// The same amount, `distance` bytes further on.
    pub fn ahead(self, distance: usize) -> Self {
        Self { next: self.next.wrapping_add(distance), ..self }
    }

    /// Some of it, counted in eighths.
    pub fn eighths(self, range: Range<usize>) -> Self {
        let eighth = self.step_bytes / 8;
        Self { step_bytes: range.len() * eighth, ..self.ahead(range.start * eighth) }
    }

    /// Fetches it all at once.
    #[inline(always)]
    pub fn all(mut self) {
        self.step(self.step_bytes.div_ceil(64));
    }

    /// Divides it into so many steps.
    #[inline(always)]
    pub fn in_steps(self, steps: usize) -> Self {
        Self { step_bytes: self.step_bytes.div_ceil(steps.max(1)), ..self }
    }

    /// Takes one step, which must be no longer than so many cache lines.
    #[inline(always)]
    pub fn step(&mut self, lines: usize) {
        for line in 0..lines {
            prefetch(self.next.wrapping_add(64 * line));
        }
        self.next = self.next.wrapping_add(self.step_bytes);
    }
}
