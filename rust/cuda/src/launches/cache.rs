//! The launches that read or write the cache: attention, recurrent layers, and context shifts.

use std::ops::Range;

use rushlight_kernels::{DeltaShape, Pairing, ShortConvolution};
use rushlight_plan::{CacheKind, CacheLayer, Op, Page, Recurrence, Rope};

use super::list::LaunchList;
use super::rows::{Access, View};
use crate::abi::Ptr;
use crate::batch::{Layout, Phase, tile_heads};
use crate::driver::Launch;
use crate::frames::{frame_of, kv_layout};
use crate::model::Model;
use crate::params::{
    ATTENTION_THREADS, AttentionParams, COLUMN_THREADS, ConvolutionParams, DeltaParams,
    MERGE_SPANS, MergeSpansStep, NONE, PAGE_TOKENS, SHIFT_THREADS, STORE_KV, ShiftParams,
    StoreKvStep, WARP,
};
use crate::programs::Program;

const HAS_KV: &str = "attention has a group with keys and values";
const HAS_SEQUENCES: &str = "a plan with a state describes its sequences";

impl LaunchList<'_> {
    /// Writes the keys and values at the end of each row of `kv` to their pages.
    pub fn store_kv(&mut self, layout: &Layout, kv: View, cache: CacheLayer) {
        let frames = &self.model.frames[cache.group];
        let heads = frames.group.heads().expect(HAS_KV);
        let width = heads.kv_width();
        let step = StoreKvStep {
            kv: kv.heads(kv.row_stride - width, heads.dim, width / heads.dim).columns(),
            layer: frames.layer(cache.index),
            page_bytes: frames.page_bytes(),
            places: layout.locate(layout.places[cache.group].expect(HAS_KV)),
            layout: kv_layout(heads),
        };
        self.step(STORE_KV, &step, Access::Row(width));
    }

    pub fn attend(
        &mut self,
        (layout, phase): (&Layout, &Phase),
        queries: View,
        (cache, scale, sinks): (CacheLayer, f32, Ptr<f32>),
        out: View,
    ) {
        let (frames, partials) = (&self.model.frames[cache.group], self.model.scratch.partials);
        let (heads, tiles) = frames.group.heads().zip(phase.attention[cache.group]).expect(HAS_KV);
        let params = AttentionParams {
            queries: queries.buffer,
            out: out.buffer,
            partials,
            layer: frames.layer(cache.index),
            page_bytes: frames.page_bytes(),
            sinks,
            tiles: layout.locate(tiles.start),
            words: layout.locate(layout.words),
            query_stride: queries.row_stride as u32,
            heads: heads.queries as u32,
            heads_per_kv_head: (heads.queries / heads.kv) as u32,
            tile_heads: tile_heads(heads) as u32,
            window: frames.group.window().unwrap_or(NONE).min(NONE) as u32,
            scale,
        };
        let grid = [tiles.count, heads.queries / tile_heads(heads), 1];
        self.launch((Program::attention(heads), c"attention"), &params, grid, ATTENTION_THREADS);
        if let Some(rows) = tiles.split_rows {
            let out = out.heads(0, heads.value_dim(), heads.queries);
            let step =
                MergeSpansStep { out: out.columns(), partials, rows: layout.locate(rows), sinks };
            self.elementwise(MERGE_SPANS, &step, &[], out);
        }
    }

    /// The projections of the last batch's draft tokens in one recurrent layer.
    fn draft_inputs(&self, input_width: usize, layer: usize) -> Ptr<f32> {
        self.model.scratch.draft_inputs.add(layer * self.model.limits.outputs * input_width)
    }

    /// `vectors` are the layer's weights.
    pub fn recurrent(
        &mut self,
        layout: &Layout,
        input: View,
        (recurrence, cache, vectors): (&Recurrence, CacheLayer, [Ptr<f32>; 3]),
        out: View,
    ) {
        match recurrence {
            Recurrence::DeltaRule(shape, _) => {
                self.delta_rule(layout, input, (*shape, cache, vectors), out);
            }
            Recurrence::Convolution(layer) => {
                self.convolve(layout, input, (layer, cache, vectors), out);
            }
        }
    }

    fn convolve(
        &mut self,
        layout: &Layout,
        input: View,
        (layer, cache, [weights, bias, _]): (&ShortConvolution, CacheLayer, [Ptr<f32>; 3]),
        out: View,
    ) {
        let frames = &self.model.frames[cache.group];
        let sequences = layout.sequences.expect(HAS_SEQUENCES);
        let params = ConvolutionParams {
            input: input.buffer,
            out: out.buffer,
            draft_inputs: self.draft_inputs(layer.input_width(), cache.index),
            weights,
            bias,
            layer: frames.layer(cache.index),
            page_bytes: frames.page_bytes(),
            sequences: layout.locate(sequences.start),
            sequence_of_row: layout.locate(sequences.of_row),
            words: layout.locate(layout.words),
            input_stride: input.row_stride as u32,
            channels: layer.channels() as u32,
            taps: layer.taps() as u32,
        };
        let blocks = layer.channels().div_ceil(COLUMN_THREADS);
        for (name, count) in [(c"convolve", self.rows), (c"convolution_remember", sequences.count)]
        {
            self.launch((Program::Convolution, name), &params, [count, blocks, 1], COLUMN_THREADS);
        }
    }

    fn delta_rule(
        &mut self,
        layout: &Layout,
        input: View,
        (shape, cache, vectors): (DeltaShape, CacheLayer, [Ptr<f32>; 3]),
        out: View,
    ) {
        let (frames, [convolution, decay_rate, decay_bias]) =
            (&self.model.frames[cache.group], vectors);
        let sequences = layout.sequences.expect(HAS_SEQUENCES);
        let params = DeltaParams {
            input: input.buffer,
            prepared: self.model.scratch.delta_prepared,
            out: out.buffer,
            draft_inputs: self.draft_inputs(shape.input_width(), cache.index),
            convolution,
            decay_rate,
            decay_bias,
            layer: frames.layer(cache.index),
            page_bytes: frames.page_bytes(),
            sequences: layout.locate(sequences.start),
            sequence_of_row: layout.locate(sequences.of_row),
            words: layout.locate(layout.words),
            input_stride: input.row_stride as u32,
            key_heads: shape.key_heads as u32,
            value_heads: shape.value_heads as u32,
            value_dim: shape.value_dim as u32,
            taps: shape.taps as u32,
            alternating: shape.alternating,
        };
        let program = Program::DeltaRule { key_dim: shape.key_dim };
        let (heads, tiles) =
            (2 * shape.key_heads + shape.value_heads, shape.value_heads * shape.tiles_per_head());
        self.launch((program, c"delta_prepare"), &params, [self.rows, heads, 1], WARP);
        self.launch((program, c"delta_recurrence"), &params, [sequences.count, tiles, 1], WARP);
        let grid = [sequences.count, shape.input_width().div_ceil(COLUMN_THREADS), 1];
        self.launch((program, c"delta_remember"), &params, grid, COLUMN_THREADS);
    }
}

/// Runs some of the last batch's draft tokens through every recurrent layer of one sequence.
pub(crate) fn accept_drafts(model: &Model, layout: &Layout, drafts: Range<usize>) -> Vec<Launch> {
    let mut list = LaunchList::new(model, drafts.len());
    for (index, op) in model.ops.iter().enumerate() {
        if let &Op::Recurrent { ref recurrence, cache, out, .. } = op {
            let width = recurrence.input_width();
            let first = list.draft_inputs(width, cache.index).add(drafts.start * width);
            // Their outputs have been used already, and nothing reads them again.
            let (input, out) = (View::whole(first, width), list.output(out));
            list.recurrent(layout, input, (recurrence, cache, model.weights.vectors(index)), out);
        }
    }
    list.finish()
}

/// Moves one group's `positions` back by `distance`. `cos_sin` is the rotation that does so.
pub(crate) fn shift(
    model: &Model,
    (group, pages): (usize, &[Option<Page>]),
    (positions, distance): (Range<usize>, usize),
    cos_sin: Ptr<f32>,
) -> Vec<Launch> {
    let (frames, mut list) = (&model.frames[group], LaunchList::new(model, 0));
    let CacheKind::Attention { heads, rope, .. } = frames.group.kind else { panic!("{HAS_KV}") };
    let Rope { frequencies, pairing, .. } = &model.ropes[rope];
    let page =
        |position: usize| frames.page(frame_of(pages[position / PAGE_TOKENS].as_ref()) as usize);
    // Each launch's positions lie within one page before the move, and within one after it.
    let mut from = positions.start;
    while from < positions.end {
        let (from_slot, to_slot) = (from % PAGE_TOKENS, (from - distance) % PAGE_TOKENS);
        let count = (PAGE_TOKENS - from_slot.max(to_slot)).min(positions.end - from);
        let params = ShiftParams {
            from: page(from),
            to: page(from - distance),
            layer_bytes: frames.group.layer_bytes() as u64,
            cos_sin,
            layout: kv_layout(heads),
            from_slot: from_slot as u32,
            to_slot: to_slot as u32,
            positions: count as u32,
            first_rotated: heads.latent.unwrap_or(0) as u32,
            pairs: frequencies.len() as u32,
            adjacent: *pairing == Pairing::Adjacent,
        };
        let grid = [heads.kv, frames.group.layers.len(), 1];
        list.launch((Program::Common, c"shift"), &params, grid, SHIFT_THREADS);
        from += count;
    }
    list.finish()
}
