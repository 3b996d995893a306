//! Causal attention over a paged cache.
//!
//! A sequence's positions are cut into spans at fixed multiples of [`SPAN`]. Each span gives a
//! query a partial result that depends on nothing else, and the partials are merged in order. The
//! result is thus the same whether one thread walks the spans or many share them.
//!
//! Both matmuls are in 16-bit integers, with 32-bit sums. Those are exact, and so the same on every
//! instruction set, and an instruction does twice as many of them as of F32's. The rounding loses
//! about as much as storing the cache in F16 does.
#![allow(unsafe_code)]

mod direct;
mod keys;
mod layer;
mod record;
mod rounding;
mod softmax;
mod tiling;
mod values;
mod workspace;

use std::io;
use std::ops::Range;

pub use self::layer::Layer;
pub use self::tiling::SPAN;
use self::tiling::{BLOCK, heads_per_tile, tokens_per_tile};
use self::workspace::{Pages, Queries, Workspace};
use crate::pool::{Disjoint, TASKS_PER_THREAD};
use crate::simd::dispatch;
use crate::{Buffer, Cpu, Heads, PAGE_TOKENS};

/// The most partial results in a batch, one for each token and span of the tiles that are split.
const MAX_PARTIALS: usize = 2048;
/// Values of partial results that one task merges: enough to be worth handing to another thread.
const MERGED_PER_TASK: usize = 4096;

/// One sequence of a batch, with its new tokens already in its cache.
pub trait History {
    /// The positions of its rows in this batch, of which there may be none.
    fn positions(&self) -> Range<usize>;
    /// The layer's part of the `index`th page. It needn't be aligned.
    fn page(&self, index: usize) -> &[u8];
}

/// Consecutive query tokens of one sequence, all within one span, and the spans that they attend
/// to.
#[derive(Clone)]
struct QueryTile {
    sequence: usize,
    row: usize,
    positions: Range<usize>,
    spans: Range<usize>,
    /// For one span of a split tile, the slot for its first token's partial result. Otherwise the
    /// tile writes the output.
    slot: Option<usize>,
}

/// A row whose spans are divided among tasks.
struct SplitRow {
    row: usize,
    /// The slots of its partial results: so many, so far apart.
    first_slot: usize,
    spans: usize,
    stride: usize,
}

/// Scratch for attention.
pub struct Attention {
    heads: Heads,
    tiles: Vec<QueryTile>,
    split_rows: Vec<SplitRow>,
    /// `[slot][query head][record]`
    partials: Buffer<f32>,
    /// `[thread][Workspace::len]`
    workspaces: Buffer<f32>,
}

impl Attention {
    /// Reserves scratch for batches of up to `tokens` tokens on `threads` threads.
    pub fn new(heads: Heads, tokens: usize, threads: usize) -> io::Result<Self> {
        Ok(Self {
            heads,
            tiles: Vec::with_capacity(tokens + MAX_PARTIALS),
            split_rows: Vec::with_capacity(tokens),
            partials: Buffer::zeroed(MAX_PARTIALS * heads.queries * record::len(heads))?,
            workspaces: Buffer::zeroed(threads * Workspace::len(heads))?,
        })
    }

    /// Attends the queries at the start of each row of `rows` to their sequence's cache.
    /// `sequences` gives each of the batch's `count` sequences by its index. `sinks` has each
    /// query head's attention sink, or is empty.
    pub fn apply<H: History>(
        &mut self,
        cpu: &mut Cpu,
        rows: &[f32],
        sequences: &(impl Fn(usize) -> H + Sync),
        count: usize,
        (layer, sinks): (Layer, &[f32]),
        out: &mut [f32],
    ) {
        let (isa, heads, threads) = (cpu.isa, self.heads, cpu.pool.threads());
        let (record, dim) = (record::len(heads), heads.value_dim());
        let tokens = out.len() / (heads.queries * dim);
        self.split_into_tiles((0..count).map(sequences), layer, tokens, threads);
        let (tiles, stride, workspace_len) =
            (&self.tiles, rows.len() / tokens, Workspace::len(heads));
        // Heads that share a tile read their keys and values once, so they part only for idle threads.
        let tile_heads = heads_per_tile(heads, tiles.len() * heads.queries / threads);
        let tasks = heads.queries / tile_heads * tiles.len();
        let locate = |task: usize| (task / tiles.len() * tile_heads, &tiles[task % tiles.len()]);
        let workspaces = Disjoint::new(&mut self.workspaces);
        let partials = Disjoint::new(&mut self.partials);
        let out = Disjoint::new(out);

        cpu.pool.run(tasks, |task, thread| {
            let (first, tile) = locate(task);
            let later_spans = tile.positions.start / SPAN + 1 - tile.spans.end;
            let (next_first, next) = locate((task + later_spans + 1) % tasks);
            let [sequence, next_sequence] = [tile, next].map(|tile| sequences(tile.sequence));
            let [own, next_own] = [first, next_first].map(|query| heads.bytes_for(query));
            let get = |index: usize| &sequence.page(index)[own.clone()];
            let beyond = |index: usize| {
                let Range { start, end } = next.positions;
                let index =
                    (layer.first_seen(start) / PAGE_TOKENS + index).min((end - 1) / PAGE_TOKENS);
                &next_sequence.page(index)[next_own.clone()]
            };
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let memory =
                unsafe { workspaces.slice(thread * workspace_len..(thread + 1) * workspace_len) };
            let queries = Queries { positions: tile.positions.clone(), heads: tile_heads };
            let mut workspace = Workspace::new(isa, heads, layer, queries, memory);
            let queries = rows[tile.row * stride + first * heads.dim..].chunks(stride);
            let totals = workspace.attend(
                queries,
                tile.spans.clone(),
                &Pages { get: &get, beyond: &beyond },
            );

            dispatch!(isa, |_| for (token, totals) in
                totals.chunks_exact(tile_heads * record).enumerate()
            {
                if let Some(slot) = tile.slot {
                    let at = ((slot + token) * heads.queries + first) * record;
                    // SAFETY: only this task has these slots' records for these heads.
                    unsafe { partials.slice(at..at + totals.len()) }.copy_from_slice(totals);
                    continue;
                }
                for (head, total) in totals.chunks_exact(record).enumerate() {
                    let at = ((tile.row + token) * heads.queries + first + head) * dim;
                    let sink = sinks.get(first + head).copied();
                    // SAFETY: only this task has these rows' outputs for these heads.
                    record::normalize(total, sink, unsafe { out.slice(at..at + dim) });
                }
            });
        });

        let (split_rows, merged) = (&self.split_rows, self.split_rows.len() * heads.queries);
        let per_task =
            (MERGED_PER_TASK / record).div_ceil(split_rows.first().map_or(1, |it| it.spans)).max(1);
        let merge = |query: usize| {
            let (split, head) = (&split_rows[query / heads.queries], query % heads.queries);
            let partial = |span: usize| {
                let at = ((split.first_slot + span * split.stride) * heads.queries + head) * record;
                // SAFETY: only this task has this row's slots for this head, and takes each once.
                unsafe { partials.slice(at..at + record) }
            };
            let (total, at) = (partial(0), (split.row * heads.queries + head) * dim);
            dispatch!(isa, |_| {
                for span in 1..split.spans {
                    record::merge(total, partial(span));
                }
                // SAFETY: only this task has this row's output for this head.
                record::normalize(total, sinks.get(head).copied(), unsafe {
                    out.slice(at..at + dim)
                });
            });
        };
        cpu.pool.run(merged.div_ceil(per_task), |task, _| {
            (task * per_task..merged).take(per_task).for_each(merge)
        });
    }

    /// Cuts a batch of so many `tokens` into tiles. If those are too few for the threads, as in a
    /// decoding step, each of their spans becomes a tile (split-K, as in flash decoding).
    fn split_into_tiles(
        &mut self,
        sequences: impl Iterator<Item = impl History>,
        layer: Layer,
        tokens: usize,
        threads: usize,
    ) {
        self.tiles.clear();
        self.split_rows.clear();
        let (heads, mut row, mut slots) = (self.heads, 0, 0);
        let per_tile = tokens_per_tile(heads, tokens, threads);
        let head_tiles = heads.queries / heads_per_tile(heads, BLOCK);
        for (sequence, history) in sequences.enumerate() {
            let Range { mut start, end } = history.positions();
            // This is decided for each sequence alone. Unsplit, one with a long context would keep a
            // thread busy long after the others had finished with the short ones.
            let is_few = (end - start).div_ceil(per_tile) * head_tiles < TASKS_PER_THREAD * threads;
            while start < end {
                let spans = layer.first_seen(start) / SPAN..start / SPAN + 1;
                let positions = start..end.min(spans.end * SPAN).min(start + per_tile);
                let count = positions.len();
                let tile = QueryTile { sequence, row, positions, spans: spans.clone(), slot: None };
                if is_few
                    && threads > 1
                    && spans.len() > 1
                    && slots + count * spans.len() <= MAX_PARTIALS
                {
                    let slot_of = |span: usize| slots + (span - spans.start) * count;
                    self.tiles.extend(spans.clone().map(|span| QueryTile {
                        spans: span..span + 1,
                        slot: Some(slot_of(span)),
                        ..tile.clone()
                    }));
                    self.split_rows.extend((0..count).map(|token| {
                        let first = layer.first_seen(start + token) / SPAN;
                        let (row, first_slot) = (row + token, slot_of(first) + token);
                        SplitRow { row, first_slot, spans: spans.end - first, stride: count }
                    }));
                    slots += count * spans.len();
                } else {
                    self.tiles.push(tile);
                }
                (row, start) = (row + count, start + count);
            }
        }
    }
}
