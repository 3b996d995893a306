//! Matmul of a panel of quantized weights with a tile of tokens.
//!
//! Each SIMD lane holds one row of weights. A run (32 consecutive weights) is unpacked into
//! registers once and multiplied by every token of the tile. A token's sums are the same whether it
//! is alone or in a batch.

use std::sync::atomic::{Ordering, compiler_fence};

use crate::activations::{Activations, RUN};
use crate::block::Block;
use crate::panel::{PANEL, PREFETCH_BYTES};
use crate::simd::{Simd, prefetch, unroll};

/// A block format whose weights are `scale * (code - ZERO) + offset`.
pub(crate) trait Quantized: Block {
    /// Codes are below `1 << BITS`.
    const BITS: usize;
    /// The zero point: 0 or a power of two. It must be 128 for 8-bit codes.
    const ZERO: u32;
    /// Whether each half of a run has its own scale and offset.
    const SPLIT: bool = false;
    /// Whether [`Run::offsets`] are used.
    const OFFSET: bool = false;

    /// Unpacks the `run`th 32 weights of a block.
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S>;
}

/// 32 consecutive weights of one row per lane.
#[derive(Clone, Copy)]
pub(crate) struct Run<S: Simd> {
    /// Four codes to a lane.
    pub codes: [S::I; RUN / 4],
    /// The scales of the first and the second 16 weights.
    pub scales: [S::F; 2],
    pub offsets: [S::F; 2],
}

impl<S: Simd> Run<S> {
    /// A run with one scale and no offset, whose `i`th four codes are `codes(i)`.
    #[inline(always)]
    pub fn new(simd: S, scale: S::F, codes: impl Fn(usize) -> S::I) -> Self {
        let codes =
            [codes(0), codes(1), codes(2), codes(3), codes(4), codes(5), codes(6), codes(7)];
        Self { codes, scales: [scale; 2], offsets: [simd.splat(0.0); 2] }
    }
}

/// One block from each of a vector of rows, addressed by the block's byte offsets in the file.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<'a, S> {
    pub simd: S,
    interleaved: &'a [u8],
    first_row: usize,
}

impl<S: Simd> Lanes<'_, S> {
    #[inline(always)]
    pub fn word(self, offset: usize) -> S::I {
        self.simd.load_int(&self.interleaved[offset * PANEL + 4 * self.first_row..])
    }

    #[inline(always)]
    pub fn half(self, offset: usize) -> S::F {
        self.simd.load_f16(&self.interleaved[offset * PANEL + 2 * self.first_row..])
    }

    #[inline(always)]
    pub fn byte(self, offset: usize) -> S::I {
        self.simd.load_u8(&self.interleaved[offset * PANEL + self.first_row..])
    }

    /// Codes `4 * i..4 * i + 4` of the 32 in the 16 bytes at `offset`. The low nibbles are codes 0
    /// to 15, and the high nibbles the rest.
    #[inline(always)]
    pub fn split_nibbles(self, offset: usize, i: usize) -> S::I {
        self.nibbles(offset + i % 4 * 4, i / 4)
    }

    /// The low (0) or high (1) nibble of each byte of a word.
    #[inline(always)]
    pub fn nibbles(self, offset: usize, which: usize) -> S::I {
        self.simd.field(self.word(offset), 4 * which, 0x0f0f_0f0f)
    }
}

/// Adds `panel * x` to `sums`, where token `t`'s run `r` is `x[r * sums.len() + t]`.
#[inline(always)]
pub(crate) fn multiply<S: Simd, Q: Quantized>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
) {
    match sums {
        [sums] => single_token::<S, Q>(simd, panel, x, sums),
        _ => multi_token::<S, Q>(simd, panel, x, sums),
    }
}

/// The kernel for one token. Unpacking is most of its work, so it takes all runs of a block for one
/// vector of rows before the next, which lets the runs share their loads.
#[inline(always)]
fn single_token<S: Simd, Q: Quantized>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [f32; PANEL],
) {
    let runs = Q::WEIGHTS / RUN;
    for (interleaved, x) in panel.chunks_exact(Q::BYTES * PANEL).zip(x.chunks_exact(runs)) {
        for strip in 0..PANEL / S::LANES {
            let first_row = strip * S::LANES;
            let (block, mut sum) =
                (Lanes { simd, interleaved, first_row }, simd.load(&sums[first_row..]));
            unroll!(|run| if run < runs {
                let share = Q::BYTES * S::LANES / runs;
                fetch_ahead(interleaved, (strip * runs + run) * share, share);
                sum = accumulate::<S, Q>(simd, &Q::unpack(block, run), &x[run], sum);
                // Otherwise the compiler gathers a block's prefetches into one burst, during which
                // the core waits for memory and computes nothing.
                simd.store(sum, &mut sums[first_row..]);
                compiler_fence(Ordering::SeqCst);
            });
        }
    }
}

/// The kernel for several tokens. With 32 registers it keeps two vectors of rows unpacked, 8
/// registers of codes each, so that one load of a token's activations serves both.
#[inline(always)]
fn multi_token<S: Simd, Q: Quantized>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
) {
    let (runs, vectors) = (Q::WEIGHTS / RUN, if S::HAS_32_REGISTERS { 2 } else { 1 });
    for (interleaved, x) in
        panel.chunks_exact(Q::BYTES * PANEL).zip(x.chunks_exact(runs * sums.len()))
    {
        unroll!(|run| if run < runs {
            let x = &x[run * sums.len()..][..sums.len()];
            fetch_ahead(interleaved, run * Q::BYTES * PANEL / runs, Q::BYTES * PANEL / runs);
            for strip in 0..PANEL / (vectors * S::LANES) {
                let (first_row, next_row) =
                    (strip * vectors * S::LANES, (strip * vectors + vectors - 1) * S::LANES);
                let first = Q::unpack(Lanes { simd, interleaved, first_row }, run);
                let next = Q::unpack(Lanes { simd, interleaved, first_row: next_row }, run);
                for (x, sums) in x.iter().zip(sums.iter_mut()) {
                    let sum = accumulate::<S, Q>(simd, &first, x, simd.load(&sums[first_row..]));
                    simd.store(sum, &mut sums[first_row..]);
                    if S::HAS_32_REGISTERS {
                        let sum = accumulate::<S, Q>(simd, &next, x, simd.load(&sums[next_row..]));
                        simd.store(sum, &mut sums[next_row..]);
                    }
                }
            }
        });
    }
}

/// Prefetches `len` bytes, which lie well ahead of `offset` in a block.
#[inline(always)]
fn fetch_ahead(block: &[u8], offset: usize, len: usize) {
    for line in 0..len.div_ceil(64) {
        prefetch(block.as_ptr().wrapping_add(PREFETCH_BYTES.max(block.len()) + offset + 64 * line));
    }
}

#[inline(always)]
fn accumulate<S: Simd, Q: Quantized>(
    simd: S,
    run: &Run<S>,
    x: &Activations,
    mut sum: S::F,
) -> S::F {
    let scale = simd.splat(x.scale);
    let bias = zero_point::<S, Q>(simd, x.bias);
    if Q::SPLIT {
        let first_bias = zero_point::<S, Q>(simd, x.first_half_bias);
        let first = simd.dot(Q::BITS, &run.codes[..4], &x.codes[..4], first_bias);
        let second_bias = simd.sub_int(bias, first_bias);
        let second = simd.dot(Q::BITS, &run.codes[4..], &x.codes[4..], second_bias);
        let first = simd.mul(simd.to_float(first), run.scales[0]);
        sum = simd.mul_add(simd.mul_add(simd.to_float(second), run.scales[1], first), scale, sum);
    } else {
        let dot = simd.dot(Q::BITS, &run.codes, &x.codes, bias);
        sum = simd.mul_add(simd.mul(simd.to_float(dot), scale), run.scales[0], sum);
    }
    if Q::OFFSET && Q::SPLIT {
        sum = simd.mul_add(simd.splat(x.half_totals[0]), run.offsets[0], sum);
        sum = simd.mul_add(simd.splat(x.half_totals[1]), run.offsets[1], sum);
    } else if Q::OFFSET {
        sum = simd.mul_add(simd.splat(x.total), run.offsets[0], sum);
    }
    sum
}

/// Turns `-128 * sum(x)` into `-ZERO * sum(x)`.
#[inline(always)]
fn zero_point<S: Simd, Q: Quantized>(simd: S, bias: i32) -> S::I {
    match Q::ZERO.checked_ilog2() {
        Some(log) => simd.sar(simd.splat_int(bias), 7 - log as usize),
        None => simd.splat_int(0),
    }
}
