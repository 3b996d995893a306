//! Causal attention over a paged cache.
//!
//! A sequence's positions are cut into spans at fixed multiples of [`SPAN`]. Each span gives a
//! query a partial result that depends on nothing else, and the partials are merged in order. The
//! result is thus the same whether one thread walks the spans or many share them.
#![allow(unsafe_code)]

mod layer;
mod page;
mod tiling;
mod workspace;

use std::io;
use std::ops::Range;

pub use self::layer::Layer;
use self::tiling::{SPAN, heads_per_tile, tokens_per_tile};
use self::workspace::{Workspace, merge, normalize, record_len};
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Buffer, Cpu, Heads};

/// The most spans in a batch that become tasks of their own. Each takes a slot in `partials`.
const MAX_SPLIT_SPANS: usize = 512;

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
    /// For one span of a split row, the slot for its partial result. Otherwise the tile writes the
    /// output.
    slot: Option<usize>,
}

/// Scratch for attention.
pub struct Attention {
    heads: Heads,
    tiles: Vec<QueryTile>,
    /// For each row whose spans are split among tasks: the row, and its slots in `partials`.
    split_rows: Vec<(usize, Range<usize>)>,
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
            tiles: Vec::with_capacity(tokens + MAX_SPLIT_SPANS),
            split_rows: Vec::with_capacity(tokens),
            partials: Buffer::zeroed(MAX_SPLIT_SPANS * heads.queries * record_len(heads))?,
            workspaces: Buffer::zeroed(threads * Workspace::len(heads))?,
        })
    }

    /// Attends the queries at the start of each row of `rows` to their sequence's cache.
    /// `sequences` gives each of the batch's `count` sequences by its index.
    pub fn apply<H: History>(
        &mut self,
        cpu: &mut Cpu,
        rows: &[f32],
        sequences: &(impl Fn(usize) -> H + Sync),
        count: usize,
        layer: Layer,
        out: &mut [f32],
    ) {
        let stride = rows.len() / self.split_into_tiles((0..count).map(sequences), layer);
        let (isa, heads, tiles) = (cpu.isa, self.heads, &self.tiles);
        let (heads_per_tile, record, dim) =
            (heads_per_tile(heads), record_len(heads), heads.value_dim());
        let (head_tiles, workspace_len) = (heads.queries / heads_per_tile, Workspace::len(heads));
        let workspaces = Disjoint::new(&mut self.workspaces);
        let partials = Disjoint::new(&mut self.partials);
        let out = Disjoint::new(out);

        cpu.pool.run(head_tiles * tiles.len(), |task, thread| {
            let (first, tile) = (task / tiles.len() * heads_per_tile, &tiles[task % tiles.len()]);
            let (sequence, head) = (sequences(tile.sequence), first / (heads.queries / heads.kv));
            let page = |index: usize| heads.head(sequence.page(index), head);
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let memory =
                unsafe { workspaces.slice(thread * workspace_len..(thread + 1) * workspace_len) };
            let mut workspace = Workspace::new(isa, heads, layer, tile.positions.clone(), memory);
            let queries = rows[tile.row * stride + first * heads.dim..].chunks(stride);
            let totals = workspace.attend(queries, tile.spans.clone(), &page);

            if let Some(slot) = tile.slot {
                let at = (slot * heads.queries + first) * record;
                // SAFETY: only this task has this slot's records for these heads.
                return unsafe { partials.slice(at..at + heads_per_tile * record) }
                    .copy_from_slice(totals);
            }
            for (query, total) in totals.chunks_exact(record).enumerate() {
                let at = ((tile.row + query / heads_per_tile) * heads.queries
                    + first
                    + query % heads_per_tile)
                    * dim;
                // SAFETY: only this task has these rows' outputs for these heads.
                normalize(total, unsafe { out.slice(at..at + dim) });
            }
        });

        cpu.pool.run(self.split_rows.len() * head_tiles, |task, _| {
            let ((row, slots), first) =
                (&self.split_rows[task / head_tiles], task % head_tiles * heads_per_tile);
            for query in first..first + heads_per_tile {
                let partial = |slot: usize| {
                    let at = (slot * heads.queries + query) * record;
                    // SAFETY: only this task has this row's slots for this head, and takes each
                    // once.
                    unsafe { partials.slice(at..at + record) }
                };
                let total = partial(slots.start);
                dispatch!(isa, |_| for slot in slots.start + 1..slots.end {
                    merge(total, partial(slot));
                });
                let at = (row * heads.queries + query) * dim;
                // SAFETY: only this task has this row's output for this head.
                normalize(total, unsafe { out.slice(at..at + dim) });
            }
        });
    }

    /// Cuts the batch into tiles, and returns its number of rows. A single token with a long
    /// context has too few heads to keep the threads busy, so each of its spans becomes a tile
    /// (split-K, as in flash decoding).
    fn split_into_tiles(
        &mut self,
        sequences: impl Iterator<Item = impl History>,
        layer: Layer,
    ) -> usize {
        self.tiles.clear();
        self.split_rows.clear();
        let (mut row, mut slots) = (0, 0);
        for (sequence, history) in sequences.enumerate() {
            let Range { mut start, end } = history.positions();
            let alone = end - start == 1;
            while start < end {
                let spans = layer.first_seen(start) / SPAN..start / SPAN + 1;
                let positions =
                    start..end.min(spans.end * SPAN).min(start + tokens_per_tile(self.heads));
                let tile = QueryTile { sequence, row, positions, spans: spans.clone(), slot: None };
                (row, start) = (row + tile.positions.len(), tile.positions.end);
                if alone && spans.len() > 1 && slots + spans.len() <= MAX_SPLIT_SPANS {
                    let part = |(span, slot)| QueryTile {
                        spans: span..span + 1,
                        slot: Some(slot),
                        ..tile.clone()
                    };
                    self.tiles.extend(spans.clone().zip(slots..).map(part));
                    self.split_rows.push((tile.row, slots..slots + spans.len()));
                    slots += spans.len();
                } else {
                    self.tiles.push(tile);
                }
            }
        }
        row
    }
}
