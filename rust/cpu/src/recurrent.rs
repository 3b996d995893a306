//! Recurrent layers: runs each sequence through its state, and handles checkpoints and draft tokens.

use std::io;
use std::ops::Range;

use rushlight_kernels::{Buffer, Cpu, DeltaRule, StateUpdate};
use rushlight_plan::{BatchLimits, Page, PageList, Recurrence, Segment};

/// The recurrent cache group, with the scratch of its kernel.
pub(crate) struct RecurrentGroup {
    group: usize,
    kernel: Kernel,
    /// The most draft tokens in a batch.
    max_drafts: usize,
    /// `[layer][draft token][input]`: the last batch's, until it is known which are accepted.
    draft_inputs: Buffer<f32>,
    /// Takes the outputs of accepted draft tokens, which have been used already.
    unused_outputs: Buffer<f32>,
}

/// The scratch of the layers' kernel. A convolution needs none.
struct Kernel(Option<DeltaRule>);

impl Kernel {
    fn new(recurrence: &Recurrence, tokens: usize, threads: usize) -> io::Result<Self> {
        Ok(Self(match recurrence {
            Recurrence::DeltaRule(shape, _) => Some(DeltaRule::new(*shape, tokens, threads)?),
            Recurrence::Convolution(_) => None,
        }))
    }

    fn apply(
        &mut self,
        cpu: &mut Cpu,
        recurrence: &Recurrence,
        rows: &[f32],
        state: &mut [f32],
        update: StateUpdate,
        out: &mut [f32],
    ) {
        match recurrence {
            Recurrence::DeltaRule(_, weights) => {
                let scratch = self.0.as_mut().expect("a model's recurrent layers are of one kind");
                scratch.apply(cpu, weights, rows, state, update, out);
            }
            Recurrence::Convolution(layer) => layer.apply(cpu, rows, state, update, out),
        }
    }
}

impl RecurrentGroup {
    /// `recurrence` is that of any of the `layers`.
    pub fn new(
        recurrence: &Recurrence,
        group: usize,
        layers: usize,
        limits: BatchLimits,
        threads: usize,
    ) -> io::Result<Self> {
        // Every draft token wants logits.
        let max_drafts = limits.outputs;
        Ok(Self {
            group,
            kernel: Kernel::new(recurrence, limits.tokens, threads)?,
            max_drafts,
            draft_inputs: Buffer::zeroed(layers * max_drafts * recurrence.input_width())?,
            unused_outputs: Buffer::zeroed(max_drafts * recurrence.output_width())?,
        })
    }

    /// Runs a batch through one layer. Each of the `rows` begins with a token's projections.
    pub fn run(
        &mut self,
        cpu: &mut Cpu,
        (layer, recurrence): (usize, &Recurrence),
        (mut rows, mut out): (&[f32], &mut [f32]),
        batch: &mut [Segment<'_>],
    ) {
        let Self { group, kernel, max_drafts, draft_inputs, .. } = self;
        let (inputs, outputs) = (recurrence.input_width(), recurrence.output_width());
        let width = rows.len() / (out.len() / outputs);
        let mut saved = draft_inputs.chunks_exact_mut(inputs).skip(layer * *max_drafts);
        for segment in batch {
            let Range { start: mut position, end } = segment.positions();
            let state =
                layer_state(recurrence, segment.pages[*group][0].as_mut().expect(HELD), layer);
            // Runs the tokens up to a position, and returns their rows.
            let mut run_to = |stop: usize, state: &mut [f32], update| {
                let count = stop - std::mem::replace(&mut position, stop);
                let rows = rows.split_off(..count * width).expect("a row for each token");
                let out = out.split_off_mut(..count * outputs).expect("a row for each token");
                kernel.apply(cpu, recurrence, rows, state, update, out);
                rows
            };
            for checkpoint in segment.checkpoints.iter_mut() {
                run_to(checkpoint.position, state, StateUpdate::Keep);
                layer_state(recurrence, &mut checkpoint.state, layer).copy_from_slice(state);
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
        (layer, recurrence): (usize, &Recurrence),
        pages: &mut [PageList],
        drafts: Range<usize>,
    ) {
        let (width, first) = (recurrence.input_width(), layer * self.max_drafts + drafts.start);
        let rows = &self.draft_inputs[first * width..][..drafts.len() * width];
        let out = &mut self.unused_outputs[..drafts.len() * recurrence.output_width()];
        let state = layer_state(recurrence, pages[self.group][0].as_mut().expect(HELD), layer);
        self.kernel.apply(cpu, recurrence, rows, state, StateUpdate::Keep, out);
    }
}

const HELD: &str = "a running sequence has a state";

fn layer_state<'a>(recurrence: &Recurrence, page: &'a mut Page, layer: usize) -> &'a mut [f32] {
    let values: &mut [f32] = bytemuck::cast_slice_mut(page.bytes_mut());
    &mut values[layer * recurrence.state_len()..][..recurrence.state_len()]
}
