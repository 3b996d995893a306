//! Causal attention over a paged cache.
//!
//! A sequence's positions are cut into spans at fixed multiples of [`SPAN`]. Each span gives a
//! query a partial result that depends on nothing else, and the partials are merged in order. The
//! result is thus the same whether one thread walks the spans or many share them.
#![allow(unsafe_code)]

mod page;
mod workspace;

use std::io;
use std::ops::Range;

use self::workspace::{Workspace, merge, normalize, record_len};
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Buffer, Cpu, Heads};

/// Positions under one softmax maximum.
const SPAN: usize = 256;
/// Queries that read a span together. Their scores take 24 KiB of the L1 cache.
const QUERIES: usize = 24;
/// More do in a latent cache, whose pages have to be transposed for them.
const LATENT_QUERIES: usize = 48;
/// Spans of a batch that may be handed to threads one by one.
const SHARED_SPANS: usize = 512;

/// One sequence of a batch, with its new tokens already in its cache.
pub trait History: Sync {
    /// The positions of the tokens in this batch.
    fn positions(&self) -> Range<usize>;
    /// The memory of the `index`th page: every layer, one after another. It needn't be aligned.
    fn page(&self, index: usize) -> &[u8];
}

/// What differs from one layer to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// Its place in a page.
    pub index: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees only so many positions, its own included.
    pub window: Option<usize>,
}

impl Layer {
    /// The first position that a token sees.
    pub fn first_seen(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// Consecutive tokens of one sequence within one span, and the spans that they attend to.
#[derive(Clone)]
struct Unit {
    sequence: usize,
    row: usize,
    positions: Range<usize>,
    spans: Range<usize>,
    /// Where to leave the partial of a shared span. Otherwise the unit writes the output.
    slot: Option<usize>,
}

/// Scratch for attention.
pub struct Attention {
    heads: Heads,
    units: Vec<Unit>,
    /// For each row whose spans are shared: the row, and its slots.
    shared_rows: Vec<(usize, Range<usize>)>,
    /// `[slot][query head][record]`
    partials: Buffer<f32>,
    /// `[thread][Workspace::len]`
    workspaces: Buffer<f32>,
}

impl Attention {
    /// Makes room for batches of up to `tokens` tokens on `threads` threads.
    pub fn new(heads: Heads, tokens: usize, threads: usize) -> io::Result<Self> {
        Ok(Self {
            heads,
            units: Vec::with_capacity(tokens + SHARED_SPANS),
            shared_rows: Vec::with_capacity(tokens),
            partials: Buffer::zeroed(SHARED_SPANS * heads.queries * record_len(heads))?,
            workspaces: Buffer::zeroed(threads * Workspace::len(heads))?,
        })
    }

    /// Attends the queries at the start of each row of `rows` to their sequence's cache.
    pub fn apply<H: History>(
        &mut self,
        cpu: &mut Cpu,
        rows: &[f32],
        sequences: &[H],
        layer: Layer,
        out: &mut [f32],
    ) {
        let stride = rows.len() / self.divide(sequences, layer);
        let (isa, heads, units) = (cpu.isa, self.heads, &self.units);
        let (band, record, dim) = (band(heads), record_len(heads), heads.value_dim());
        let (bands, workspace_len) = (heads.queries / band, Workspace::len(heads));
        let workspaces = Disjoint::new(&mut self.workspaces);
        let partials = Disjoint::new(&mut self.partials);
        let out = Disjoint::new(out);

        cpu.pool.run(bands * units.len(), |task, thread| {
            let (first, unit) = (task / units.len() * band, &units[task % units.len()]);
            let (sequence, head) = (&sequences[unit.sequence], first / (heads.queries / heads.kv));
            let page = |index: usize| heads.head(sequence.page(index), layer.index, head);
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let memory =
                unsafe { workspaces.slice(thread * workspace_len..(thread + 1) * workspace_len) };
            let mut workspace = Workspace::new(isa, heads, layer, unit.positions.clone(), memory);
            let queries = rows[unit.row * stride + first * heads.dim..].chunks(stride);
            let totals = workspace.attend(queries, unit.spans.clone(), &page);

            if let Some(slot) = unit.slot {
                let at = (slot * heads.queries + first) * record;
                // SAFETY: only this task has this slot's records for these heads.
                return unsafe { partials.slice(at..at + band * record) }.copy_from_slice(totals);
            }
            for (query, total) in totals.chunks_exact(record).enumerate() {
                let at = ((unit.row + query / band) * heads.queries + first + query % band) * dim;
                // SAFETY: only this task has these rows' outputs for these heads.
                normalize(total, unsafe { out.slice(at..at + dim) });
            }
        });

        cpu.pool.run(self.shared_rows.len() * bands, |task, _| {
            let ((row, slots), first) = (&self.shared_rows[task / bands], task % bands * band);
            for query in first..first + band {
                let partial = |slot: usize| {
                    let at = (slot * heads.queries + query) * record;
                    // SAFETY: only this task has this row's slots for this head, and takes each once.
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

    /// Cuts the batch into units, and returns its number of rows. A lone token deep in its sequence
    /// is too little to keep the threads busy by heads alone, so its spans become units of their own.
    fn divide(&mut self, sequences: &[impl History], layer: Layer) -> usize {
        self.units.clear();
        self.shared_rows.clear();
        let (mut row, mut slots) = (0, 0);
        for (sequence, history) in sequences.iter().enumerate() {
            let Range { mut start, end } = history.positions();
            let alone = end - start == 1;
            while start < end {
                let spans = layer.first_seen(start) / SPAN..start / SPAN + 1;
                let positions =
                    start..end.min(spans.end * SPAN).min(start + tokens_per_unit(self.heads));
                let unit = Unit { sequence, row, positions, spans: spans.clone(), slot: None };
                (row, start) = (row + unit.positions.len(), unit.positions.end);
                if alone && spans.len() > 1 && slots + spans.len() <= SHARED_SPANS {
                    let part = |(span, slot)| Unit {
                        spans: span..span + 1,
                        slot: Some(slot),
                        ..unit.clone()
                    };
                    self.units.extend(spans.clone().zip(slots..).map(part));
                    self.shared_rows.push((unit.row, slots..slots + spans.len()));
                    slots += spans.len();
                } else {
                    self.units.push(unit);
                }
            }
        }
        row
    }
}

/// The query heads that read their key and value head together.
fn band(heads: Heads) -> usize {
    let group = heads.queries / heads.kv;
    (1..=group.min(QUERIES)).rfind(|&band| group.is_multiple_of(band)).unwrap_or(1)
}

fn tokens_per_unit(heads: Heads) -> usize {
    (if heads.latent.is_some() { LATENT_QUERIES } else { QUERIES }) / band(heads)
}
