//! Gives some tokens of short texts twice the bits in a quantized matmul.
//!
//! BERT's special tokens and punctuation have a few huge activations, beside which the others of
//! their runs round badly to 8 bits. In a long text that averages out. In one of a few words it can
//! take the cosine with the unquantized embedding down to 0.9975. So such a row is split into its
//! rounded value and the remainder, which goes through the matmul as one more row, and the two
//! results are added.

use std::io;
use std::ops::Range;

use rushlight_kernels::{Buffer, Cpu, Linear, Matrix, RUN, Rounding, Write};
use rushlight_plan::{Weight, WeightId};

/// Whether a token of a text of this length is refined: each of a tiny one, and the ends of a short
/// one. It depends on nothing else, so that a text has the same bits in any batch.
pub(super) fn is_refined(position: usize, len: usize) -> bool {
    const TINY: usize = 6;
    const SHORT: usize = 32;
    len <= TINY || len <= SHORT && (position == 0 || position + 1 == len)
}

pub(super) struct Refinement {
    /// The rows to refine in the current chunk.
    pub rows: Vec<usize>,
    /// For each weight. A remainder's result has it too, and must lose it.
    biases: Vec<Option<Vec<f32>>>,
    inputs: Buffer<f32>,
    results: Buffer<f32>,
}

impl Refinement {
    /// Reserves scratch for matmuls with up to so many `values` on either side.
    pub fn new(weights: &[Weight], values: usize) -> io::Result<Self> {
        Ok(Self {
            rows: Vec::new(),
            biases: weights.iter().map(|weight| weight.bias.clone()).collect(),
            inputs: Buffer::zeroed(values)?,
            results: Buffer::zeroed(values)?,
        })
    }

    pub fn is_needed(&self, parts: &[Matrix]) -> bool {
        !self.rows.is_empty() && Rounding::of(parts) == Some(Rounding::Int8)
    }

    /// Returns what [`Linear::apply`] would write. Rows that aren't refined have the same bits.
    pub fn multiply(
        &mut self,
        (cpu, linear): (&mut Cpu, &mut Linear),
        x: &[f32],
        (parts, ids): (&[Matrix], &Range<WeightId>),
    ) -> &mut [f32] {
        let columns = parts[0].shape().columns;
        let width: usize = parts.iter().map(|part| part.shape().rows).sum();
        let (count, more) = (x.len() / columns, self.rows.len());
        let inputs = &mut self.inputs[..(count + more) * columns];
        let (rounded, remainders) = inputs.split_at_mut(x.len());
        rounded.copy_from_slice(x);
        for (&row, remainder) in self.rows.iter().zip(remainders.chunks_exact_mut(columns)) {
            let runs = rounded[row * columns..].as_chunks_mut().0.iter_mut();
            runs.zip(remainder.as_chunks_mut().0).for_each(|(run, rest)| split(run, rest));
        }

        let results = &mut self.results[..(count + more) * width];
        linear.apply(cpu, inputs, parts, results, Write::Replace);
        let (results, corrections) = results.split_at_mut(count * width);
        for (&row, correction) in self.rows.iter().zip(corrections.chunks_exact_mut(width)) {
            let mut start = 0;
            for (part, bias) in parts.iter().zip(&self.biases[ids.clone()]) {
                let bias = bias.as_deref().unwrap_or_default();
                correction[start..].iter_mut().zip(bias).for_each(|(x, bias)| *x -= bias);
                start += part.shape().rows;
            }
            results[row * width..].iter_mut().zip(correction).for_each(|(x, more)| *x += *more);
        }
        results
    }
}

/// Rounds a run to the 8-bit values that the matmul keeps as they are, and gives what that loses.
fn split(run: &mut [f32; RUN], remainder: &mut [f32; RUN]) {
    /// Adding this rounds a small number to an integer.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let largest = run.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0);
    let scale = (f32::from_bits(largest) / 127.0).max(f32::MIN_POSITIVE);
    let inverse = 1.0 / scale;
    for (x, remainder) in run.iter_mut().zip(remainder) {
        let rounded = (*x * inverse + ROUNDER - ROUNDER) * scale;
        (*x, *remainder) = (rounded, *x - rounded);
    }
}
