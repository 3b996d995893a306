//! Measures how fast memory can be read, which is the limit of decoding.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::matrix::PREFETCH_BYTES;
use crate::simd::{dispatch, prefetch};
use crate::{Buffer, Cpu};

/// Larger than any cache.
const BYTES: usize = 512 << 20;
const LINES_PER_TASK: usize = 4096;
/// Enough to outlast a busy moment on a shared machine.
const PASSES: usize = 40;

type Line = [u64; 8];

impl Cpu {
    /// Bytes per second, in the best of many passes that do nothing but read.
    pub fn read_bandwidth(&mut self) -> io::Result<f64> {
        let mut lines = Buffer::<Line>::huge(BYTES / size_of::<Line>())?;
        // Untouched memory is all one page of zeroes.
        self.pool.for_chunks(&mut lines, LINES_PER_TASK, |_, lines| lines.fill([1; 8]));
        let (isa, mut best) = (self.isa, 0.0_f64);
        for _ in 0..PASSES {
            let start = Instant::now();
            self.pool.for_chunks(&mut lines, LINES_PER_TASK, |_, lines| {
                black_box(dispatch!(isa, |_| {
                    let mut folded = 0;
                    for line in &*lines {
                        prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                        folded ^= line[0];
                    }
                    folded
                }));
            });
            best = best.max(BYTES as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
