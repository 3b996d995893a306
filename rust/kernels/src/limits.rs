//! Measures the machine's limits: reading memory bounds decoding, and arithmetic bounds prefill.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::panel::PREFETCH_BYTES;
use crate::simd::{dispatch, prefetch};
use crate::{Buffer, Cpu, Format, Linear, Packer, ScratchSize, Shape, Write};

/// The size of the bandwidth test's buffer: larger than any cache.
const BYTES: usize = 512 << 20;
const LINES_PER_TASK: usize = 4096;
/// Timed passes: enough to outlast a busy moment on a shared machine.
const PASSES: usize = 40;

type Line = [u64; 8];

impl Cpu {
    /// Multiply-adds per second, in the best of many matmuls that stay in the caches.
    pub fn multiply_rate(&mut self, format: Format) -> io::Result<f64> {
        const TOKENS: usize = 64;
        let shape = Shape { format, rows: 256 * self.pool.threads(), columns: 1024 };
        let matrix = Packer::new([shape])?.finish();
        let mut linear =
            Linear::new(ScratchSize::default().and(TOKENS, &matrix), self.pool.threads())?;
        let (x, mut out) =
            (vec![1.0; TOKENS * shape.columns], Buffer::zeroed(TOKENS * shape.rows)?);
        let rate = |_| {
            let start = Instant::now();
            linear.apply(self, &x, &matrix, &mut out, Write::Replace);
            (x.len() * shape.rows) as f64 / start.elapsed().as_secs_f64()
        };
        Ok((0..10 * PASSES).map(rate).fold(0.0, f64::max))
    }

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
