//! Measures the machine's limits: reading memory bounds decoding, and arithmetic bounds prefill.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::prefetch::PREFETCH_BYTES;
#[cfg(target_arch = "x86_64")]
use crate::simd::Detected;
use crate::simd::{Simd, dispatch, prefetch};
use crate::{Buffer, Cpu, Format, Isa};

/// The size of the bandwidth test's buffer: larger than any cache.
const BYTES: usize = 512 << 20;
const LINES_PER_TASK: usize = 4096;
/// Timed passes of the arithmetic test: enough to outlast a busy moment on a shared machine.
const PASSES: usize = 40;

/// Rounds of the arithmetic test in one task, which then takes some tens of microseconds.
const ROUNDS: usize = 4096;
/// Independent sums in the arithmetic test: enough to hide any latency, within 16 registers.
const SUMS: usize = 12;

type Line = [u64; 8];

/// A kind of multiply-add, each of which has its own instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// For quantized weights.
    Int8,
    /// For attention.
    Int16,
    /// For BF16 weights.
    Bf16,
    /// For F16 and F32 weights.
    F32,
}

impl Arithmetic {
    /// The kind that multiplies weights of this format.
    pub fn of(format: Format) -> Self {
        match format {
            Format::BF16 => Self::Bf16,
            _ if format.is_quantized() => Self::Int8,
            _ => Self::F32,
        }
    }

    /// Runs nothing but its instructions for a while, and returns their multiply-adds.
    fn exercise(self, isa: Isa) -> usize {
        #[cfg(target_arch = "x86_64")]
        if let (Self::Bf16, Detected::Avx512Bf16(proof)) = (self, isa.0) {
            return 2 * proof.enable(
                #[inline(always)]
                || {
                    chains(
                        proof.vectors,
                        #[inline(always)]
                        |sum, x| proof.dot(sum, x, sum),
                    )
                },
            );
        }
        dispatch!(isa, |simd| match self {
            Self::Int8 => byte_dots(simd),
            Self::Int16 =>
                2 * chains(
                    simd,
                    #[inline(always)]
                    |sum, x| {
                        let (sum, x) = (simd.to_bits(sum), simd.to_bits(x));
                        simd.float_from_bits(simd.dot_i16(sum, x, sum))
                    }
                ),
            Self::Bf16 | Self::F32 => chains(
                simd,
                #[inline(always)]
                |sum, x| simd.mul_add(sum, x, sum)
            ),
        })
    }
}

/// Applies `step` to independent vectors, and returns the number of lanes that it went through.
#[inline(always)]
fn chains<S: Simd>(simd: S, step: impl Fn(S::F, S::F) -> S::F) -> usize {
    let (mut sums, x) = ([simd.splat(0.0); SUMS], black_box(simd.splat(0.0)));
    for sum in &mut sums {
        *sum = black_box(*sum);
    }
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = step(*sum, x);
        }
    }
    for sum in sums {
        black_box(sum);
    }
    ROUNDS * SUMS * S::LANES
}

/// Dot products of 4-bit codes, which are the cheapest where there is no instruction for bytes.
#[inline(always)]
fn byte_dots<S: Simd>(simd: S) -> usize {
    // With the codes, that is 12 sums in 32 registers, or 6 in 16.
    if S::HAS_32_REGISTERS { byte_tile::<S, 2>(simd) } else { byte_tile::<S, 1>(simd) }
}

#[inline(always)]
fn byte_tile<S: Simd, const VECTORS: usize>(simd: S) -> usize {
    const TOKENS: usize = 6;
    let codes = black_box([[simd.splat_int(0); 8]; VECTORS]);
    let (inputs, mut sums) =
        (black_box([[[[0; 4]; 8]; TOKENS]; 16]), [[simd.splat_int(0); VECTORS]; TOKENS]);
    for round in 0..ROUNDS / 8 {
        let x = inputs[round % inputs.len()].each_ref().map(|x| &x[..]);
        sums = simd.dot_tile(4, codes.each_ref().map(|codes| &codes[..]), x, sums);
    }
    for &sum in sums.as_flattened() {
        black_box(sum);
    }
    ROUNDS * TOKENS * VECTORS * S::LANES * 4
}

impl Cpu {
    /// Multiply-adds per second, in the best of many passes that do nothing else.
    pub fn peak_rate(&mut self, arithmetic: Arithmetic) -> f64 {
        let (isa, tasks) = (self.isa, 64 * self.pool.threads());
        let work = tasks * arithmetic.exercise(isa);
        let rate = |_| {
            let start = Instant::now();
            self.pool.run(tasks, |_, _| _ = arithmetic.exercise(isa));
            work as f64 / start.elapsed().as_secs_f64()
        };
        (0..PASSES).map(rate).fold(0.0, f64::max)
    }

    /// Bytes per second, in the best of so many passes that do nothing but read.
    pub fn read_bandwidth(&mut self, passes: usize) -> io::Result<f64> {
        let mut lines = Buffer::<Line>::huge(BYTES / size_of::<Line>())?;
        // Untouched memory is all one page of zeroes.
        self.pool.for_chunks(&mut lines, LINES_PER_TASK, |_, lines| lines.fill([1; 8]));
        let (isa, mut best) = (self.isa, 0.0_f64);
        for pass in 0..passes {
            // Software prefetching helps on some CPUs and hinders on others, so passes take turns.
            let (start, prefetches) = (Instant::now(), pass % 2 == 0);
            self.pool.for_chunks(&mut lines, LINES_PER_TASK, |_, lines| {
                black_box(dispatch!(isa, |_| {
                    let mut folded = 0;
                    for line in &*lines {
                        if prefetches {
                            prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                        }
                        folded ^= black_box(line[0]);
                    }
                    folded
                }));
            });
            best = best.max(BYTES as f64 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
