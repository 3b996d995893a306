//! Matmul of a panel of quantized weights with a tile of tokens.
//!
//! Each SIMD lane holds one row of weights. A run (32 consecutive weights) is unpacked into
//! registers once and multiplied by every token of the tile. A token's sums are the same whether it
//! is alone or in a batch.

// Indexed loops over constant sizes unroll into registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::activations::{Activations, RUN};
use crate::block::Block;
use crate::panel::PANEL;
use crate::prefetch::PREFETCH_BYTES;
use crate::simd::{Simd, prefers_l1_prefetch, prefetch, prefetch_to_l1, unroll};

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
    /// Whether the kernels have a copy of [`Self::unpack`] for each run of a block. That pays where
    /// runs share their loads or differ in layout, and takes several times as long to compile.
    const UNROLLED: bool = true;

    /// Unpacks the `run`th 32 weights of a block.
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S>;

    /// Unpacks all runs of a block, and hands each to `visit` with its number.
    #[inline(always)]
    fn unpack_block<S: Simd>(block: Lanes<'_, S>, mut visit: impl FnMut(usize, Run<S>)) {
        for run in 0..Self::WEIGHTS / RUN {
            visit(run, Self::unpack(block, run));
        }
    }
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

/// Evaluates an expression for each run of a block, unrolled if the format asks for that.
macro_rules! for_each_run {
    ($format:ty, |$run:ident| $body:expr) => {
        if const { <$format>::UNROLLED } {
            unroll!(<$format>::WEIGHTS / RUN, |$run| $body);
        } else {
            for $run in 0..<$format>::WEIGHTS / RUN {
                $body
            }
        }
    };
}

/// Sets `sums` to `panel * x`, where token `t`'s run `r` is `x[r * sums.len() + t]`.
#[inline(always)]
pub(crate) fn multiply<S: Simd, Q: Quantized>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
) {
    sums.fill([0.0; PANEL]);
    if const { Q::GRID.is_some() && !S::HAS_32_REGISTERS } {
        block_by_block::<S, Q>(simd, panel, x, sums);
    } else if let [sums] = sums {
        single_token::<S, Q>(simd, panel, x, sums);
    } else if S::HAS_32_REGISTERS {
        multi_token::<S, Q, 2>(simd, panel, x, sums);
    } else {
        multi_token::<S, Q, 1>(simd, panel, x, sums);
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
    let (runs, to_l1) = (Q::WEIGHTS / RUN, prefers_l1_prefetch());
    for (interleaved, x) in panel.chunks_exact(Q::BYTES * PANEL).zip(x.chunks_exact(runs)) {
        for strip in 0..PANEL / S::LANES {
            let first_row = strip * S::LANES;
            let (block, mut sum) =
                (Lanes { simd, interleaved, first_row }, simd.load(&sums[first_row..]));
            for_each_run!(Q, |run| {
                let share = Q::BYTES * S::LANES / runs;
                fetch_ahead(interleaved, (strip * runs + run) * share, share, to_l1);
                let (weights, x) = ([Q::unpack(block, run)], std::array::from_ref(&x[run]));
                [[sum]] = accumulate::<S, Q, 1, 1>(simd, &weights, x, [[sum]]);
                // Otherwise the compiler gathers a block's prefetches into one burst, during which
                // the core waits for memory and computes nothing.
                simd.store(sum, &mut sums[first_row..]);
                compiler_fence(Ordering::SeqCst);
            });
        }
    }
}

/// The kernel for several tokens. It keeps `VECTORS` of rows unpacked, 8 registers of codes each,
/// so that one load of a token's activations serves them all.
#[inline(always)]
fn multi_token<S: Simd, Q: Quantized, const VECTORS: usize>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
) {
    let runs = Q::WEIGHTS / RUN;
    for (interleaved, x) in
        panel.chunks_exact(Q::BYTES * PANEL).zip(x.chunks_exact(runs * sums.len()))
    {
        for (run, x) in x.chunks_exact(sums.len()).enumerate() {
            fetch_ahead(interleaved, run * Q::BYTES * PANEL / runs, Q::BYTES * PANEL / runs, false);
            for strip in 0..PANEL / (VECTORS * S::LANES) {
                let first_row = strip * VECTORS * S::LANES;
                let weights = unpack::<S, Q, VECTORS>(Lanes { simd, interleaved, first_row }, run);
                all_tokens::<S, Q, VECTORS>(simd, &weights, x, sums, first_row);
            }
        }
    }
}

/// The kernel for any number of tokens, where a block's runs are unpacked faster together than one
/// by one. That holds for the vector-quantized formats on AVX2.
#[inline(always)]
fn block_by_block<S: Simd, Q: Quantized>(
    simd: S,
    panel: &[u8],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
) {
    let (runs, count) = (Q::WEIGHTS / RUN, sums.len());
    for (interleaved, x) in panel.chunks_exact(Q::BYTES * PANEL).zip(x.chunks_exact(runs * count)) {
        for strip in 0..PANEL / S::LANES {
            let (first_row, share) = (strip * S::LANES, Q::BYTES * S::LANES / runs);
            Q::unpack_block(
                Lanes { simd, interleaved, first_row },
                #[inline(always)]
                |run, weights| {
                    fetch_ahead(interleaved, (strip * runs + run) * share, share, false);
                    let x = &x[run * count..][..count];
                    all_tokens::<S, Q, 1>(simd, &[weights], x, sums, first_row);
                },
            );
        }
    }
}

/// Multiplies one run of some rows by every token.
#[inline(always)]
fn all_tokens<S: Simd, Q: Quantized, const VECTORS: usize>(
    simd: S,
    weights: &[Run<S>; VECTORS],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
    first_row: usize,
) {
    // Eight independent dot products hide the latency of the instruction, and just fit beside the
    // codes. A format with split runs has two for each token and vector.
    let mut done = 0;
    if const { S::HAS_BYTE_DOT && Q::SPLIT } {
        done = tokens::<S, Q, 2, VECTORS>(simd, weights, x, sums, first_row);
    } else if S::HAS_BYTE_DOT {
        done = tokens::<S, Q, 4, VECTORS>(simd, weights, x, sums, first_row);
    }
    tokens::<S, Q, 1, VECTORS>(simd, weights, &x[done..], &mut sums[done..], first_row);
}

/// Unpacks a run for one or two vectors of rows, by code that is compiled for that very run if the
/// format is unrolled.
#[inline(always)]
fn unpack<S: Simd, Q: Quantized, const VECTORS: usize>(
    first: Lanes<'_, S>,
    wanted: usize,
) -> [Run<S>; VECTORS] {
    if const { !Q::UNROLLED } {
        return unpack_vectors::<S, Q, VECTORS>(first, wanted);
    }
    unroll!(Q::WEIGHTS / RUN, |run| if run == wanted {
        return unpack_vectors::<S, Q, VECTORS>(first, run);
    });
    unreachable!("a block has no more runs")
}

#[inline(always)]
fn unpack_vectors<S: Simd, Q: Quantized, const VECTORS: usize>(
    first: Lanes<'_, S>,
    run: usize,
) -> [Run<S>; VECTORS] {
    let mut vectors = [Q::unpack(first, run); VECTORS];
    if const { VECTORS == 2 } {
        let second = Lanes { first_row: first.first_row + S::LANES, ..first };
        vectors[VECTORS - 1] = Q::unpack(second, run);
    }
    vectors
}

/// Multiplies one run of some rows by `TOKENS` tokens at a time, for as long as so many are left.
/// Returns the number of tokens that it has done.
#[inline(always)]
fn tokens<S: Simd, Q: Quantized, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    weights: &[Run<S>; VECTORS],
    x: &[Activations],
    sums: &mut [[f32; PANEL]],
    first_row: usize,
) -> usize {
    let groups = x.as_chunks::<TOKENS>().0;
    for (x, sums) in groups.iter().zip(sums.as_chunks_mut::<TOKENS>().0) {
        let mut tile = [[simd.splat(0.0); VECTORS]; TOKENS];
        for t in 0..TOKENS {
            for v in 0..VECTORS {
                tile[t][v] = simd.load(&sums[t][first_row + v * S::LANES..]);
            }
        }
        let tile = accumulate::<S, Q, TOKENS, VECTORS>(simd, weights, x, tile);
        for t in 0..TOKENS {
            for v in 0..VECTORS {
                simd.store(tile[t][v], &mut sums[t][first_row + v * S::LANES..]);
            }
        }
    }
    groups.len() * TOKENS
}

/// Prefetches `len` bytes, which lie well ahead of `offset` in a block. A block isn't read in order,
/// so the distance is counted from its end.
#[inline(always)]
fn fetch_ahead(block: &[u8], offset: usize, len: usize, to_l1: bool) {
    let next_block = block.as_ptr().wrapping_add(block.len() + offset);
    let lines = (0..len.div_ceil(64)).map(|line| next_block.wrapping_add(64 * line));
    let far = lines.clone().map(|line| line.wrapping_add(PREFETCH_BYTES));
    if to_l1 && block.len() < PREFETCH_BYTES {
        return far.for_each(prefetch_to_l1);
    }
    far.for_each(prefetch);
    // Large blocks come in two stages, or the L1 cache would have to hold several.
    if to_l1 {
        lines.for_each(prefetch_to_l1);
    }
}

/// Adds one run's products to `sums[token][vector]`.
#[inline(always)]
fn accumulate<S: Simd, Q: Quantized, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    weights: &[Run<S>; VECTORS],
    x: &[Activations; TOKENS],
    mut sums: [[S::F; VECTORS]; TOKENS],
) -> [[S::F; VECTORS]; TOKENS] {
    let mut biases = [[[simd.splat_int(0); VECTORS]; TOKENS]; 2];
    for t in 0..TOKENS {
        let whole = zero_point::<S, Q>(simd, x[t].bias);
        let first = zero_point::<S, Q>(simd, x[t].first_half_bias);
        biases[0][t] = [if Q::SPLIT { first } else { whole }; VECTORS];
        biases[1][t] = [simd.sub_int(whole, first); VECTORS];
    }
    let middle = if Q::SPLIT { 4 } else { 8 };
    let first = dots(simd, Q::BITS, weights, x, 0..middle, biases[0]);
    let second = if Q::SPLIT { dots(simd, Q::BITS, weights, x, 4..8, biases[1]) } else { first };

    for t in 0..TOKENS {
        let scale = simd.splat(x[t].scale);
        for v in 0..VECTORS {
            let (run, sum, first) = (&weights[v], &mut sums[t][v], simd.to_float(first[t][v]));
            if Q::SPLIT {
                let first = simd.mul(first, run.scales[0]);
                let both = simd.mul_add(simd.to_float(second[t][v]), run.scales[1], first);
                *sum = simd.mul_add(both, scale, *sum);
            } else {
                *sum = simd.mul_add(simd.mul(first, scale), run.scales[0], *sum);
            }
            if Q::OFFSET && Q::SPLIT {
                *sum = simd.mul_add(simd.splat(x[t].half_totals[0]), run.offsets[0], *sum);
                *sum = simd.mul_add(simd.splat(x[t].half_totals[1]), run.offsets[1], *sum);
            } else if Q::OFFSET {
                *sum = simd.mul_add(simd.splat(x[t].total), run.offsets[0], *sum);
            }
        }
    }
    sums
}

/// The integer dot products over some `words` of a run, for each token and vector of rows.
#[inline(always)]
fn dots<S: Simd, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    bits: usize,
    weights: &[Run<S>; VECTORS],
    x: &[Activations; TOKENS],
    words: Range<usize>,
    biases: [[S::I; VECTORS]; TOKENS],
) -> [[S::I; VECTORS]; TOKENS] {
    let (mut codes, mut inputs) = ([&weights[0].codes[..]; VECTORS], [&x[0].codes[..]; TOKENS]);
    for v in 0..VECTORS {
        codes[v] = &weights[v].codes[words.clone()];
    }
    for t in 0..TOKENS {
        inputs[t] = &x[t].codes[words.clone()];
    }
    simd.dot_tile(bits, codes, inputs, biases)
}

/// Turns `-128 * sum(x)` into `-ZERO * sum(x)`.
#[inline(always)]
fn zero_point<S: Simd, Q: Quantized>(simd: S, bias: i32) -> S::I {
    match Q::ZERO.checked_ilog2() {
        Some(log) => simd.sar(simd.splat_int(bias), 7 - log as usize),
        None => simd.splat_int(0),
    }
}
