//! An encoder's attention: each token attends to its whole text, or to a window on both sides.
//!
//! Nothing is cached, so keys and values stay in F32. A task is one head of one text, or of a block
//! of its queries. It reads nothing of other texts, and so has the same bits beside any of them.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::dense::{DenseMatmul, MultiplyAdd};
use crate::math::{exp, max, sum};
use crate::panel::PANEL;
use crate::pool::Disjoint;
use crate::prefetch::Prefetch;
use crate::simd::{Isa, Simd, dispatch};
use crate::{Buffer, Cpu};

/// The queries of a task. Each task packs its keys and values, which costs about as much as
/// attending with 8 more queries.
const BLOCK: usize = 256;
/// The queries whose scores are kept at once. For 256 keys those take 32 KiB, and stay in L1.
const TILE: usize = 32;

/// One text among the rows of a batch.
#[derive(Clone, Copy, Debug)]
pub struct PackedText {
    /// Its first row in the input.
    pub start: usize,
    /// Its tokens.
    pub len: usize,
    /// How many of its first tokens attend. The output has a row for each, with no gaps.
    pub queries: usize,
}

/// Runs bidirectional attention, in scratch memory that is reserved once.
pub struct Bidirectional {
    heads: usize,
    dim: usize,
    /// For each thread: packed keys, packed values, and a tile of scores.
    scratch: Buffer<f32>,
    /// The keys that a thread's scratch has room for.
    most_keys: usize,
    blocks: Vec<Block>,
}

/// Some queries of a text.
struct Block {
    text: PackedText,
    /// Counted from the text's start.
    queries: Range<usize>,
    /// The output row of the text's first query.
    output_start: usize,
}

/// One head of one text. Each slice starts at the first token's values.
struct Head<'a> {
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    stride: usize,
    dim: usize,
    len: usize,
    /// How far a token attends on each side.
    reach: usize,
}

impl Bidirectional {
    /// Reserves scratch for texts of up to `context` tokens. Only what they use becomes resident.
    pub fn new(heads: usize, dim: usize, context: usize, threads: usize) -> io::Result<Self> {
        let most_keys = context.next_multiple_of(PANEL);
        let per_thread = most_keys * (dim + dim.next_multiple_of(PANEL) + TILE);
        let scratch = Buffer::zeroed(threads * per_thread)?;
        Ok(Self { heads, dim, scratch, most_keys, blocks: Vec::new() })
    }

    /// Attends within each of `texts`. A row of `qkv` has all heads' queries, then their keys, and
    /// then their values. With `reach`, a token sees only so many others on each side.
    pub fn attend(
        &mut self,
        cpu: &mut Cpu,
        qkv: &[f32],
        texts: &[PackedText],
        reach: Option<usize>,
        out: &mut [f32],
    ) {
        let Self { heads, dim, .. } = *self;
        let (isa, width) = (cpu.isa, heads * dim);
        self.blocks.clear();
        let mut output_start = 0;
        for &text in texts {
            assert!(text.queries <= text.len && text.len <= self.most_keys);
            for first in (0..text.queries).step_by(BLOCK) {
                let queries = first..text.queries.min(first + BLOCK);
                self.blocks.push(Block { text, queries, output_start });
            }
            output_start += text.queries;
        }
        assert_eq!(out.len(), output_start * width);

        let (blocks, per_thread) = (&self.blocks, self.scratch.len() / cpu.pool.threads());
        let (scratch, out) = (Disjoint::new(&mut self.scratch), Disjoint::new(out));
        cpu.pool.run(blocks.len() * heads, |task, thread| {
            let (Block { text, queries, output_start }, column) =
                (&blocks[task / heads], task % heads * dim);
            let part = |index: usize| &qkv[(3 * text.start + index) * width + column..];
            let head = Head {
                queries: part(0),
                keys: part(1),
                values: part(2),
                stride: 3 * width,
                dim,
                len: text.len,
                reach: reach.unwrap_or(text.len),
            };
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let scratch = unsafe { scratch.slice(thread * per_thread..(thread + 1) * per_thread) };
            head.attend(isa, queries.clone(), scratch, |query| {
                let start = (output_start + query) * width + column;
                // SAFETY: only this task has this head of this query, and it takes one at a time.
                unsafe { out.slice(start..start + dim) }
            });
        });
    }
}

impl Head<'_> {
    /// The keys that any of `queries` sees, from the start of a panel on.
    fn keys_of(&self, queries: &Range<usize>) -> Range<usize> {
        queries.start.saturating_sub(self.reach) / PANEL * PANEL
            ..self.len.min(queries.end + self.reach)
    }

    fn attend<'a>(
        &self,
        isa: Isa,
        queries: Range<usize>,
        scratch: &mut [f32],
        output: impl Fn(usize) -> &'a mut [f32],
    ) {
        let (dim, packed) = (self.dim, self.keys_of(&queries));
        let padded = packed.len().next_multiple_of(PANEL);
        let (keys, rest) = scratch.split_at_mut(padded * dim);
        let (values, scores) = rest.split_at_mut(padded * dim.next_multiple_of(PANEL));
        self.pack_keys(isa, packed.clone(), keys);
        self.pack_values(isa, packed.clone(), values);

        for first in queries.clone().step_by(TILE) {
            let tile = first..queries.end.min(first + TILE);
            let seen = self.keys_of(&tile);
            let (skipped, row_len) =
                (seen.start - packed.start, seen.len().next_multiple_of(PANEL));
            let scores = &mut scores[..tile.len() * row_len];
            let panels = keys[skipped * dim..][..row_len * dim].chunks_exact(PANEL * dim);
            for (index, panel) in panels.enumerate() {
                let x = (&self.queries[first * self.stride..], self.stride);
                multiply(isa, panel, x, tile.len(), (&mut scores[index * PANEL..], row_len));
            }

            let totals = self.exponentiate(isa, &tile, seen.start, scores);
            let mut sums = [[0.0; PANEL]; TILE];
            for (index, panel) in values.chunks_exact(padded * PANEL).enumerate() {
                let panel = &panel[skipped * PANEL..][..seen.len() * PANEL];
                multiply(
                    isa,
                    panel,
                    (scores, row_len),
                    tile.len(),
                    (sums.as_flattened_mut(), PANEL),
                );
                dispatch!(
                    isa,
                    |_| for ((query, sums), total) in tile.clone().zip(&sums).zip(totals) {
                        let (inverse, out) = (1.0 / total, &mut output(query)[index * PANEL..]);
                        match out.first_chunk_mut::<PANEL>() {
                            Some(out) => *out = std::array::from_fn(|i| sums[i] * inverse),
                            None => {
                                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * inverse)
                            }
                        }
                    }
                );
            }
        }
    }

    /// Transposes keys into `[panel][dim][PANEL]`. The last key fills up the last panel.
    fn pack_keys(&self, isa: Isa, positions: Range<usize>, packed: &mut [f32]) {
        #[inline(always)]
        fn pack<S: Simd>(simd: S, head: &Head<'_>, positions: Range<usize>, packed: &mut [f32]) {
            let dim = head.dim;
            for (index, panel) in packed.chunks_exact_mut(PANEL * dim).enumerate() {
                for lane in (0..PANEL).step_by(S::LANES) {
                    let first = positions.start + index * PANEL + lane;
                    let key =
                        |at: usize| &head.keys[(first + at).min(positions.end - 1) * head.stride..];
                    for depth in (0..dim).step_by(4) {
                        let columns = simd.transpose_words(
                            #[inline(always)]
                            |at| cast_slice(&key(at)[depth..depth + 4]),
                        );
                        for (depth, column) in (depth..).zip(columns) {
                            simd.store_int(
                                column,
                                cast_slice_mut(&mut panel[depth * PANEL + lane..]),
                            );
                        }
                    }
                }
            }
        }
        dispatch!(isa, |simd| pack(simd, self, positions, packed));
    }

    /// Copies values into `[dim / PANEL][position][PANEL]`.
    fn pack_values(&self, isa: Isa, positions: Range<usize>, packed: &mut [f32]) {
        let panels = packed.chunks_exact_mut(positions.len().next_multiple_of(PANEL) * PANEL);
        dispatch!(isa, |_| for (first, panel) in (0..).step_by(PANEL).zip(panels) {
            for (position, out) in positions.clone().zip(panel.as_chunks_mut::<PANEL>().0) {
                let value = &self.values[position * self.stride..][first..self.dim];
                match value.first_chunk() {
                    Some(whole) => *out = *whole,
                    None => *out = std::array::from_fn(|i| value.get(i).copied().unwrap_or(0.0)),
                }
            }
        });
    }

    /// Turns each query's row of scores, which starts at `first_key`, into softmax's numerators.
    /// Returns their sums.
    fn exponentiate(
        &self,
        isa: Isa,
        queries: &Range<usize>,
        first_key: usize,
        scores: &mut [f32],
    ) -> [f32; TILE] {
        let (scale, row_len) = (1.0 / (self.dim as f32).sqrt(), scores.len() / queries.len());
        let mut numbers = [0.0; TILE];
        // Each step goes through all rows, so that one row's reduction overlaps the next row's.
        dispatch!(isa, |_| {
            for (query, row) in queries.clone().zip(scores.chunks_exact_mut(row_len)) {
                row[..query.saturating_sub(self.reach) - first_key].fill(f32::NEG_INFINITY);
                row[self.len.min(query + self.reach + 1) - first_key..].fill(f32::NEG_INFINITY);
            }
            for (greatest, row) in numbers.iter_mut().zip(scores.chunks_exact(row_len)) {
                *greatest = max(row);
            }
            for (greatest, row) in numbers.iter().zip(scores.chunks_exact_mut(row_len)) {
                for chunk in row.as_chunks_mut::<PANEL>().0 {
                    for score in chunk {
                        *score = exp((*score - greatest) * scale);
                    }
                }
            }
            for (total, row) in numbers.iter_mut().zip(scores.chunks_exact(row_len)) {
                *total = sum(row);
            }
        });
        numbers
    }
}

/// F32 elements of a panel that is in the cache already.
#[derive(Clone, Copy)]
struct Cached;

impl<S: Simd> MultiplyAdd<S> for Cached {
    const BYTES: usize = 4;
    const STREAMS: bool = false;

    #[inline(always)]
    fn load(self, simd: S, from: &[u8], _step: usize) -> S::F {
        simd.float_from_bits(simd.load_int(from))
    }
}

/// Multiplies so many rows of `x` by a panel. Both `x` and `sums` come with their strides.
fn multiply(
    isa: Isa,
    panel: &[f32],
    (x, x_stride): (&[f32], usize),
    tokens: usize,
    (sums, sums_stride): (&mut [f32], usize),
) {
    let (weights, prefetch) = (cast_slice(panel), Prefetch::of(&[]));
    let matmul = DenseMatmul {
        weights,
        x,
        x_stride,
        sums,
        sums_stride,
        tokens,
        accumulate: false,
        prefetch,
    };
    dispatch!(isa, |simd| matmul.run(simd, Cached));
}
