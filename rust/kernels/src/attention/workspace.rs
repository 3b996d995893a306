//! One thread's part of attention: a few queries, against some spans of one key and value head.

use std::ops::Range;

use super::layer::Layer;
use super::page::PageReader;
use super::tiling::{SPAN, heads_per_tile, tokens_per_tile};
use crate::dense::DenseMatmul;
use crate::math::{exp, greater, max, sum};
use crate::simd::{Isa, dispatch};
use crate::{Heads, PAGE_TOKENS};

/// The length of a record, which is one query's online softmax state: its weighted sum of values,
/// padding that keeps records aligned, and last the greatest score and the sum of the weights.
pub(super) fn record_len(heads: Heads) -> usize {
    heads.lanes() + 16
}

/// Merges the record `partial` into `total`, rescaling both to the greater of their maxima.
#[inline(always)]
pub(super) fn merge(total: &mut [f32], partial: &[f32]) {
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

pub(super) fn normalize(record: &[f32], out: &mut [f32]) {
    let inverse = 1.0 / record[record.len() - 1];
    out.iter_mut().zip(record).for_each(|(out, x)| *out = x * inverse);
}

/// One head's keys and rows in the page of a given index.
type Pages<'a> = dyn Fn(usize) -> (&'a [u8], &'a [u8]) + 'a;

/// One task's scratch. A query is one head of one token, and queries are ordered `[token][head]`.
pub(super) struct Workspace<'a> {
    isa: Isa,
    heads: Heads,
    layer: Layer,
    heads_per_tile: usize,
    positions: Range<usize>,
    reader: PageReader<'a>,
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
    pub fn len(heads: Heads) -> usize {
        let each = SPAN + 2 * record_len(heads) + heads.dim.next_multiple_of(16);
        PageReader::len(heads) + tokens_per_tile(heads) * heads_per_tile(heads) * each
    }

    pub fn new(
        isa: Isa,
        heads: Heads,
        layer: Layer,
        positions: Range<usize>,
        memory: &'a mut [f32],
    ) -> Self {
        let heads_per_tile = heads_per_tile(heads);
        let count = positions.len() * heads_per_tile;
        let (scratch, memory) = memory.split_at_mut(PageReader::len(heads));
        let (scores, memory) = memory.split_at_mut(count * SPAN);
        let (partial, memory) = memory.split_at_mut(count * record_len(heads));
        let (total, memory) = memory.split_at_mut(count * record_len(heads));
        let (reader, queries) =
            (PageReader { isa, heads, scratch }, &mut memory[..count * heads.dim]);
        Self {
            isa,
            heads,
            layer,
            heads_per_tile,
            positions,
            reader,
            scores,
            partial,
            total,
            queries,
        }
    }

    /// Attends over `spans`, and returns a record for each query. Each of `rows` starts with one
    /// token's queries.
    pub fn attend<'r>(
        &mut self,
        rows: impl Iterator<Item = &'r [f32]>,
        spans: Range<usize>,
        page: &Pages<'_>,
    ) -> &[f32] {
        for (queries, row) in
            self.queries.chunks_exact_mut(self.heads_per_tile * self.heads.dim).zip(rows)
        {
            queries.iter_mut().zip(row).for_each(|(query, x)| *query = x * self.layer.scale);
        }
        let record = record_len(self.heads);
        for span in spans.clone() {
            self.attend_span(span, page);
            let records =
                self.total.chunks_exact_mut(record).zip(self.partial.chunks_exact(record));
            dispatch!(self.isa, |_| for (query, (total, partial)) in records.enumerate() {
                // Spans before a query's window are overwritten, not merged, so that its result
                // doesn't depend on the other queries in the tile.
                let first =
                    self.layer.first_seen(self.positions.start + query / self.heads_per_tile)
                        / SPAN;
                if span <= first.max(spans.start) {
                    total.copy_from_slice(partial)
                } else {
                    merge(total, partial)
                }
            });
        }
        self.total
    }

    fn attend_span(&mut self, span: usize, page: &Pages<'_>) {
        let (heads, record, start) = (self.heads, record_len(self.heads), span * SPAN);
        let tokens = self.scores.len() / SPAN;
        let seen = SPAN.min(self.positions.end - start);
        let hidden = self.layer.first_seen(self.positions.start).saturating_sub(start);
        let pages = hidden / PAGE_TOKENS..seen.div_ceil(PAGE_TOKENS);
        let (first_page, last_page) = (start / PAGE_TOKENS, (self.positions.end - 1) / PAGE_TOKENS);

        // Scoring keys prefetches their values, and summing those prefetches the next span's keys.
        self.scores.fill(0.0);
        for index in pages.clone() {
            let (keys, rows) = page(first_page + index);
            let matmul = DenseMatmul {
                weights: keys,
                lanes: PAGE_TOKENS,
                weights_stride: PAGE_TOKENS,
                x: self.queries,
                x_stride: heads.dim,
                sums: &mut self.scores[index * PAGE_TOKENS..],
                sums_stride: SPAN,
                tokens,
                prefetch_from: rows.as_ptr(),
            };
            self.reader.score(matmul, rows);
        }

        self.partial.fill(0.0);
        let queries = self.scores.chunks_exact_mut(SPAN).zip(self.partial.chunks_exact_mut(record));
        dispatch!(self.isa, |_| for (query, (scores, partial)) in queries.enumerate() {
            let position = self.positions.start + query / self.heads_per_tile;
            // Masked positions get a weight of exactly zero, which changes no sum.
            let scores = &mut scores[..pages.end * PAGE_TOKENS];
            scores[..seen.min(self.layer.first_seen(position).saturating_sub(start))]
                .fill(f32::NEG_INFINITY);
            scores[SPAN.min(position + 1 - start)..].fill(f32::NEG_INFINITY);
            let greatest = max(scores);
            for score in scores.iter_mut() {
                *score = exp(*score - greatest);
            }
            partial[record - 2..].copy_from_slice(&[greatest, sum(scores)]);
        });

        for index in pages.clone() {
            let (rows, (keys, next)) =
                (page(first_page + index).1, page(last_page.min(first_page + pages.end + index)));
            let filled = PAGE_TOKENS.min(seen - index * PAGE_TOKENS);
            let matmul = DenseMatmul {
                weights: &rows[..rows.len() / PAGE_TOKENS * filled],
                lanes: heads.lanes(),
                weights_stride: heads.row_len(),
                x: &self.scores[index * PAGE_TOKENS..],
                x_stride: SPAN,
                sums: self.partial,
                sums_stride: record,
                tokens,
                prefetch_from: if keys.is_empty() { next } else { keys }.as_ptr(),
            };
            self.reader.sum_values(matmul);
        }
    }
}
