//! Recurrent layers: runs each sequence through its state, and handles checkpoints and draft tokens.

use std::io;
use std::ops::Range;

use rushlight_kernels::{Buffer, Cpu, DeltaRule, DeltaShape, DeltaWeights, StateUpdate};
use rushlight_plan::{BatchLimits, Page, PageList, Segment};

/// The recurrent cache group, with the scratch of its kernel.
pub(crate) struct RecurrentGroup {
    shape: DeltaShape,
    group: usize,
    kernel: DeltaRule,
    /// The most draft tokens in a batch.
    max_drafts: usize,
    /// `[layer][draft token][input]`: the last batch's, until it is known which are accepted.
    draft_inputs: Buffer<f32>,
    /// Takes the outputs of accepted draft tokens, which have been used already.
    unused_outputs: Buffer<f32>,
}

impl RecurrentGroup {
    pub fn new(
        shape: DeltaShape,
        group: usize,
        layers: usize,
        limits: BatchLimits,
        threads: usize,
    ) -> io::Result<Self> {
        // Every draft token wants logits.
        let max_drafts = limits.outputs;
        Ok(Self {
            shape,
            group,
            kernel: DeltaRule::new(shape, limits.tokens, threads)?,
            max_drafts,
            draft_inputs: Buffer::zeroed(layers * max_drafts * shape.input_width())?,
            unused_outputs: Buffer::zeroed(max_drafts * shape.output_width())?,
        })
    }

    /// Runs a batch through one layer. Each of the `rows` begins with a token's projections.
    pub fn run(
        &mut self,
        cpu: &mut Cpu,
        (layer, weights): (usize, &DeltaWeights),
        (mut rows, mut out): (&[f32], &mut [f32]),
        batch: &mut [Segment<'_>],
    ) {
        let Self { shape, group, kernel, max_drafts, draft_inputs, .. } = self;
        let (inputs, outputs) = (shape.input_width(), shape.output_width());
        let width = rows.len() / (out.len() / outputs);
        let mut saved = draft_inputs.chunks_exact_mut(inputs).skip(layer * *max_drafts);
        for segment in batch {
            let Range { start: mut position, end } = segment.positions();
            let state = layer_state(*shape, segment.pages[*group][0].as_mut().expect(HELD), layer);
            // Runs the tokens up to a position, and returns their rows.
            let mut run_to = |stop: usize, state: &mut [f32], update| {
                let count = stop - std::mem::replace(&mut position, stop);
                let rows = rows.split_off(..count * width).expect("a row for each token");
                let out = out.split_off_mut(..count * outputs).expect("a row for each token");
                kernel.apply(cpu, weights, rows, state, update, out);
                rows
            };
            for checkpoint in segment.checkpoints.iter_mut() {
                run_to(checkpoint.position, state, StateUpdate::Keep);
                layer_state(*shape, &mut checkpoint.state, layer).copy_from_slice(state);
            }
            run_to(end - segment.drafts, state, StateUpdate::Keep);
            let drafts = run_to(end, state, StateUpdate::Discard);
            for (row, saved) in drafts.chunks_exact(width).zip(&mut saved) {
                saved.copy_from_slice(&row[..inputs]);
            }
        }
    }

    /// Runs some of the last batch's draft tokens through one layer of a sequence's state.
    pub fn accept_drafts(
        &mut self,
        cpu: &mut Cpu,
        (layer, weights): (usize, &DeltaWeights),
        pages: &mut [PageList],
        drafts: Range<usize>,
    ) {
        let (shape, first) = (self.shape, layer * self.max_drafts + drafts.start);
        let rows =
            &self.draft_inputs[first * shape.input_width()..][..drafts.len() * shape.input_width()];
        let out = &mut self.unused_outputs[..drafts.len() * shape.output_width()];
        let state = layer_state(shape, pages[self.group][0].as_mut().expect(HELD), layer);
        self.kernel.apply(cpu, weights, rows, state, StateUpdate::Keep, out);
    }
}

const HELD: &str = "a running sequence has a state";

fn layer_state(shape: DeltaShape, page: &mut Page, layer: usize) -> &mut [f32] {
    let values: &mut [f32] = bytemuck::cast_slice_mut(page.bytes_mut());
    &mut values[layer * shape.state_len()..][..shape.state_len()]
}
