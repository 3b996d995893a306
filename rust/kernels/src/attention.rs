//! Causal attention over a paged cache.
//!
//! A sequence's positions are cut into spans at fixed multiples of [`SPAN`]. Each span gives a
//! query a partial result that depends on nothing else, and the partials are merged in order. The
//! result is thus the same whether one thread walks the spans or many share them.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use half::f16;

use crate::dense::Product;
use crate::format::F16;
use crate::math::{exp, greater, max, sum};
use crate::pool::Disjoint;
use crate::simd::{Simd, dispatch};
use crate::{Buffer, Cpu, Heads, PAGE_TOKENS};

/// Positions under one softmax maximum.
const SPAN: usize = 256;
/// Queries that read a span together. Their scores take 24 KiB of the L1 cache.
const QUERIES: usize = 24;
/// Spans of a batch that may be handed to threads one by one.
const SHARED_SPANS: usize = 512;

/// One sequence of a batch, with its new tokens already in its cache.
pub trait History: Sync {
    /// The positions of the tokens in this batch.
    fn positions(&self) -> Range<usize>;
    /// The memory of the `index`th page: every layer, one after another. It needn't be aligned.
    fn page(&self, index: usize) -> &[u8];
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

    /// Attends each row of `qkv` to its sequence's cache in `layer`, with scores times `scale`.
    pub fn apply<H: History>(
        &mut self,
        cpu: &mut Cpu,
        qkv: &[f32],
        sequences: &[H],
        layer: usize,
        scale: f32,
        out: &mut [f32],
    ) {
        self.divide(sequences);
        let (isa, heads, units) = (cpu.isa, self.heads, &self.units);
        let (group, record) = (heads.group(), record_len(heads));
        let workspace_len = Workspace::len(heads);
        let workspaces = Disjoint::new(&mut self.workspaces);
        let partials = Disjoint::new(&mut self.partials);
        let out = Disjoint::new(out);

        cpu.pool.run(heads.kv * units.len(), |task, thread| {
            let (head, unit) = (task / units.len(), &units[task % units.len()]);
            let sequence = &sequences[unit.sequence];
            let page = |index: usize| heads.head(sequence.page(index), layer, head);
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let memory =
                unsafe { workspaces.slice(thread * workspace_len..(thread + 1) * workspace_len) };
            let mut workspace = Workspace::new(heads, unit.positions.clone(), memory);
            let qkv = &qkv[unit.row * heads.qkv_width() + head * group * heads.dim..];
            workspace.attend(isa, qkv, scale, unit.spans.clone(), &page);

            if let Some(slot) = unit.slot {
                let at = (slot * heads.queries + head * group) * record;
                // SAFETY: only this task has this slot's records for this head.
                unsafe { partials.slice(at..at + group * record) }
                    .copy_from_slice(workspace.partial);
                return;
            }
            for (query, total) in workspace.total.chunks_exact(record).enumerate() {
                let at =
                    ((unit.row + query / group) * heads.queries + head * group + query % group)
                        * heads.dim;
                // SAFETY: only this task has these rows' outputs for this head.
                normalize(total, unsafe { out.slice(at..at + heads.dim) });
            }
        });

        cpu.pool.run(self.shared_rows.len() * heads.kv, |task, _| {
            let ((row, slots), head) = (&self.shared_rows[task / heads.kv], task % heads.kv);
            for query in head * group..(head + 1) * group {
                let partial = |slot: usize| {
                    let at = (slot * heads.queries + query) * record;
                    // SAFETY: only this task has this row's slots for this head, and takes each once.
                    unsafe { partials.slice(at..at + record) }
                };
                let total = partial(slots.start);
                dispatch!(isa, |_| for slot in slots.start + 1..slots.end {
                    merge(total, partial(slot));
                });
                let at = (row * heads.queries + query) * heads.dim;
                // SAFETY: only this task has this row's output for this head.
                normalize(total, unsafe { out.slice(at..at + heads.dim) });
            }
        });
    }

    /// Cuts the batch into units. A lone token deep in its sequence is too little to keep the
    /// threads busy by heads alone, so its spans become units of their own.
    fn divide(&mut self, sequences: &[impl History]) {
        self.units.clear();
        self.shared_rows.clear();
        let (mut row, mut slots) = (0, 0);
        for (sequence, history) in sequences.iter().enumerate() {
            let Range { mut start, end } = history.positions();
            let alone = end - start == 1;
            while start < end {
                let spans = start / SPAN + 1;
                let positions =
                    start..end.min(spans * SPAN).min(start + tokens_per_unit(self.heads));
                let unit = Unit { sequence, row, positions, spans: 0..spans, slot: None };
                (row, start) = (row + unit.positions.len(), unit.positions.end);
                if alone && spans > 1 && slots + spans <= SHARED_SPANS {
                    let part = |span| Unit {
                        spans: span..span + 1,
                        slot: Some(slots + span),
                        ..unit.clone()
                    };
                    self.units.extend((0..spans).map(part));
                    self.shared_rows.push((unit.row, slots..slots + spans));
                    slots += spans;
                } else {
                    self.units.push(unit);
                }
            }
        }
    }
}

fn tokens_per_unit(heads: Heads) -> usize {
    (QUERIES / heads.group()).max(1)
}

/// A record is one query's weighted sum of values, then padding that keeps records aligned, and
/// last the greatest score and the sum of the weights.
fn record_len(heads: Heads) -> usize {
    heads.padded_dim() + 16
}

#[inline(always)]
fn merge(total: &mut [f32], partial: &[f32]) {
    let values = total.len() - 16;
    let ([.., total_max, total_sum], &[.., max, sum]) = (&mut *total, partial) else {
        unreachable!("a record ends with its maximum and sum")
    };
    let greatest = greater(*total_max, max);
    let (old, new) = (exp(*total_max - greatest), exp(max - greatest));
    (*total_max, *total_sum) = (greatest, sum.mul_add(new, *total_sum * old));
    for (total, partial) in total[..values].iter_mut().zip(partial) {
        *total = partial.mul_add(new, *total * old);
    }
}

fn normalize(record: &[f32], out: &mut [f32]) {
    let inverse = 1.0 / record[record.len() - 1];
    out.iter_mut().zip(record).for_each(|(out, x)| *out = x * inverse);
}

/// One head's keys and values in the page of a given index.
type Pages<'a> = dyn Fn(usize) -> (&'a [u8], &'a [u8]) + 'a;

/// One thread's memory for one unit and one key and value head. A query is a token and a head.
struct Workspace<'a> {
    heads: Heads,
    positions: Range<usize>,
    /// `[query][SPAN]`
    scores: &'a mut [f32],
    /// `[query][record]`, of the last span
    partial: &'a mut [f32],
    /// `[query][record]`, of all spans so far
    total: &'a mut [f32],
    /// `[query][dim]`
    queries: &'a mut [f32],
}

impl<'a> Workspace<'a> {
    fn len(heads: Heads) -> usize {
        tokens_per_unit(heads) * heads.group() * (SPAN + 3 * record_len(heads))
    }

    fn new(heads: Heads, positions: Range<usize>, memory: &'a mut [f32]) -> Self {
        let count = positions.len() * heads.group();
        let (scores, memory) = memory.split_at_mut(count * SPAN);
        let (partial, memory) = memory.split_at_mut(count * record_len(heads));
        let (total, memory) = memory.split_at_mut(count * record_len(heads));
        Self { heads, positions, scores, partial, total, queries: &mut memory[..count * heads.dim] }
    }

    fn attend(
        &mut self,
        isa: crate::Isa,
        qkv: &[f32],
        scale: f32,
        spans: Range<usize>,
        page: &Pages<'_>,
    ) {
        let record = record_len(self.heads);
        dispatch!(isa, |simd| {
            let tokens = self.queries.chunks_exact_mut(self.heads.group() * self.heads.dim);
            for (queries, row) in tokens.zip(qkv.chunks(self.heads.qkv_width())) {
                for (query, x) in queries.iter_mut().zip(row) {
                    *query = x * scale;
                }
            }
            for span in spans.clone() {
                self.attend_span(simd, span, page);
                if span == spans.start {
                    self.total.copy_from_slice(self.partial);
                    continue;
                }
                for (total, partial) in
                    self.total.chunks_exact_mut(record).zip(self.partial.chunks_exact(record))
                {
                    merge(total, partial);
                }
            }
        });
    }

    #[inline(always)]
    fn attend_span<S: Simd>(&mut self, simd: S, span: usize, page: &Pages<'_>) {
        let (heads, record) = (self.heads, record_len(self.heads));
        let tokens = self.scores.len() / SPAN;
        let seen = SPAN.min(self.positions.end - span * SPAN);
        let (first_page, pages) = (span * SPAN / PAGE_TOKENS, seen.div_ceil(PAGE_TOKENS));
        let last_page = (self.positions.end - 1) / PAGE_TOKENS;

        // While keys are scored their values are fetched, and while those are summed, the next
        // span's keys.
        self.scores.fill(0.0);
        for index in 0..pages {
            let (keys, values) = page(first_page + index);
            let product = Product {
                weights: keys,
                lanes: PAGE_TOKENS,
                x: self.queries,
                x_stride: heads.dim,
                sums: &mut self.scores[index * PAGE_TOKENS..],
                sums_stride: SPAN,
                tokens,
                upcoming: values.as_ptr(),
            };
            product.run::<S, F16>(simd);
        }

        self.partial.fill(0.0);
        let queries = self.scores.chunks_exact_mut(SPAN).zip(self.partial.chunks_exact_mut(record));
        for (query, (scores, partial)) in queries.enumerate() {
            let visible = SPAN.min(self.positions.start + query / heads.group() + 1 - span * SPAN);
            // Masked positions get a weight of exactly zero, which changes no sum.
            let scores = &mut scores[..pages * PAGE_TOKENS];
            scores[visible..].fill(f32::NEG_INFINITY);
            let greatest = max(scores);
            for score in scores.iter_mut() {
                *score = exp(*score - greatest);
            }
            partial[record - 2..].copy_from_slice(&[greatest, sum(scores)]);
        }

        for index in 0..pages {
            let filled = PAGE_TOKENS.min(seen - index * PAGE_TOKENS);
            let product = Product {
                weights: &page(first_page + index).1
                    [..filled * heads.padded_dim() * size_of::<f16>()],
                lanes: heads.padded_dim(),
                x: &self.scores[index * PAGE_TOKENS..],
                x_stride: SPAN,
                sums: self.partial,
                sums_stride: record,
                tokens,
                upcoming: page(last_page.min(first_page + pages + index)).0.as_ptr(),
            };
            product.run::<S, F16>(simd);
        }
    }
}
