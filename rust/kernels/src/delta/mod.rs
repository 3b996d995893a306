//! The gated delta rule (Gated DeltaNet), with the causal convolution before it.
//!
//! Each value head has a matrix `S` of keys by values. For each token:
//!
//! ```text
//! S *= decay;  S += key ⊗ beta * (value - keyᵀ S);  out = queryᵀ S
//! ```
//!
//! There is a chunked form of this for prompts, but it rounds otherwise. The recurrence is used for
//! any number of tokens, so that prefill and decode give the same bits. The columns of `S` are
//! independent, so a tile of them stays in the L1 cache while all tokens go by, and tiles are the
//! threads' tasks.
#![allow(unsafe_code)]

mod inputs;
mod recurrence;
mod shape;

use std::io;

use self::inputs::Inputs;
use self::shape::TILE_COLUMNS;
pub use self::shape::{DeltaShape, DeltaWeights};
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Buffer, Cpu};

/// Whether a run of tokens changes the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateUpdate {
    /// The state takes the tokens in.
    Keep,
    /// The outputs are computed on a copy, as for draft tokens.
    Discard,
}

/// Scratch for the delta rule.
pub struct DeltaRule {
    shape: DeltaShape,
    inputs: Inputs,
    /// A tile for each thread, for [`StateUpdate::Discard`].
    tile_copies: Buffer<f32>,
}

impl DeltaRule {
    /// Reserves scratch for runs of up to `tokens` tokens on `threads` threads.
    pub fn new(shape: DeltaShape, tokens: usize, threads: usize) -> io::Result<Self> {
        let tile_copies = Buffer::zeroed(threads * shape.tile_len())?;
        Ok(Self { shape, inputs: Inputs::new(shape, tokens)?, tile_copies })
    }

    /// Runs consecutive tokens of one sequence through one layer's `state`.
    ///
    /// `out` has a row of [`DeltaShape::output_width`] for each token. `rows` has as many, each of
    /// which begins with the [`DeltaShape::input_width`] projections of its token.
    pub fn apply(
        &mut self,
        cpu: &mut Cpu,
        weights: &DeltaWeights,
        rows: &[f32],
        state: &mut [f32],
        update: StateUpdate,
        out: &mut [f32],
    ) {
        let Self { shape, inputs, tile_copies } = self;
        let (shape, tokens) = (*shape, out.len() / shape.output_width());
        if tokens == 0 {
            return;
        }
        let (matrices, history) = state[..shape.state_len()].split_at_mut(shape.matrices_len());
        inputs.prepare(cpu, weights, rows, tokens, history);
        if update == StateUpdate::Keep {
            inputs::remember(shape, rows, tokens, history);
        }

        let (isa, inputs, tile_len) = (cpu.isa, &*inputs, shape.tile_len());
        let [matrices, tile_copies, out] = [matrices, tile_copies, out].map(Disjoint::new);
        cpu.pool.run(shape.value_heads * shape.tiles_per_head(), |task, thread| {
            let (head, first) =
                (task / shape.tiles_per_head(), task % shape.tiles_per_head() * TILE_COLUMNS);
            // SAFETY: each task has a tile of its own.
            let mut tile = unsafe { matrices.slice(task * tile_len..(task + 1) * tile_len) };
            if update == StateUpdate::Discard {
                // SAFETY: a thread runs one task at a time, and this part is the thread's own.
                let copy = unsafe { tile_copies.slice(thread * tile_len..(thread + 1) * tile_len) };
                copy.copy_from_slice(tile);
                tile = copy;
            }
            let end = shape.value_dim.min(first + TILE_COLUMNS);
            let outputs = |token: usize| {
                let start = token * shape.output_width() + head * shape.value_dim;
                // SAFETY: only this task has these columns of this head, and it takes one row at a time.
                unsafe { out.slice(start + first..start + end) }
            };
            let head_inputs = inputs.of_tile(head, first);
            dispatch!(isa, |simd| recurrence::run(simd, tile, &head_inputs, tokens, outputs));
        });
    }
}
