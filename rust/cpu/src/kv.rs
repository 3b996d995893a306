//! One cache group's keys and values: storing them, attending to them, and shifting them.

use std::io;
use std::ops::Range;

use rushlight_kernels::{Attention, Cpu, Heads, History, Layer, PAGE_TOKENS, f16};
use rushlight_plan::{CacheLayer, Page, Result, Rope, Segment, page_buffer};

use crate::slots::RowPositions;

/// An attention group, with the scratch of its kernel.
pub(crate) struct KvGroup {
    pub heads: Heads,
    pub window: Option<usize>,
    /// Which RoPE its keys are rotated with.
    pub rope: usize,
    layers: usize,
    attention: Attention,
}

/// One layer of a sequence's pages, and the positions that attend to it.
struct LayerHistory<'a> {
    positions: Range<usize>,
    pages: &'a [Option<Page>],
    layer: usize,
    layer_bytes: usize,
}

impl History for LayerHistory<'_> {
    fn positions(&self) -> Range<usize> {
        self.positions.clone()
    }

    fn page(&self, index: usize) -> &[u8] {
        self.pages[index].as_ref().expect(HELD).layer(self.layer, self.layer_bytes)
    }
}

const HELD: &str = "a sequence holds every page that it reads or writes";

impl KvGroup {
    /// Reserves scratch for batches of `tokens` on `threads`.
    pub fn new(
        (heads, window, rope): (Heads, Option<usize>, usize),
        layers: usize,
        tokens: usize,
        threads: usize,
    ) -> io::Result<Self> {
        Ok(Self { heads, window, rope, layers, attention: Attention::new(heads, tokens, threads)? })
    }

    /// Writes the keys and values at the end of each row into one layer of their pages.
    pub fn store(
        &self,
        cpu: &mut Cpu,
        mut rows: &[f32],
        width: usize,
        batch: &mut [Segment<'_>],
        CacheLayer { group, index: layer }: CacheLayer,
    ) {
        let (isa, heads) = (cpu.isa, self.heads);
        for segment in batch {
            let Range { start, end } = segment.positions();
            let first_page = start / PAGE_TOKENS;
            let pages = &mut segment.pages[group][first_page..end.div_ceil(PAGE_TOKENS)];
            cpu.pool.for_chunks(pages, 1, |index, page| {
                let page = page[0].as_mut().expect(HELD);
                let cells: &mut [f16] = bytemuck::cast_slice_mut(page.bytes_mut());
                let cells = &mut cells[layer * heads.layer_len()..][..heads.layer_len()];
                let page_start = (first_page + index) * PAGE_TOKENS;
                let (first, last) = (start.max(page_start), end.min(page_start + PAGE_TOKENS));
                let kv = &rows[(first - start + 1) * width - heads.kv_width()..];
                heads.store_rows(isa, (kv, width), cells, first - page_start..last - page_start);
            });
            rows = &rows[(end - start) * width..];
        }
    }

    /// Attends the queries at the start of each row to one layer. `positions` gives those of a
    /// segment's rows.
    pub fn attend<'a>(
        &mut self,
        cpu: &mut Cpu,
        (queries, out): (&[f32], &mut [f32]),
        (batch, positions): (&[Segment<'a>], RowPositions<'a>),
        CacheLayer { group, index: layer }: CacheLayer,
        (scale, sinks): (f32, &[f32]),
    ) {
        let layer_bytes = self.heads.layout(1).bytes();
        let history = |index: usize| LayerHistory {
            positions: positions(&batch[index]),
            pages: &batch[index].pages[group],
            layer,
            layer_bytes,
        };
        let settings = Layer { scale, window: self.window };
        self.attention.apply(cpu, queries, &history, batch.len(), (settings, sinks), out);
    }

    /// Moves the keys and values at `positions` back by `distance`, and rotates the keys to match.
    pub fn shift(
        &self,
        cpu: &mut Cpu,
        rope: &Rope,
        pages: &mut [Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        let (layout, cos_sin) = (self.heads.layout(self.layers), rope.cos_sin_back(distance));
        let mut scratch = page_buffer(layout.bytes())?;

        // Each run lies within one page before the move, and within one after it.
        let mut from = positions.start;
        while from < positions.end {
            let (slot, to) = (from % PAGE_TOKENS, from - distance);
            let len = (PAGE_TOKENS - slot.max(to % PAGE_TOKENS)).min(positions.end - from);
            scratch.copy_from_slice(&pages[from / PAGE_TOKENS].as_ref().expect(HELD).bytes());
            let cells = bytemuck::cast_slice_mut(&mut scratch);
            cpu.rotate_keys(cells, self.heads, slot..slot + len, &cos_sin, rope.pairing);
            let target = pages[to / PAGE_TOKENS].as_mut().expect(HELD).bytes_mut();
            layout.copy(&scratch, slot..slot + len, target, to % PAGE_TOKENS);
            from += len;
        }
        Ok(())
    }
}
