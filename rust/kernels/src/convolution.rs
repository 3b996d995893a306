//! The gated short convolution of LFM2: a causal depthwise convolution between two gates.
//!
//! A token's projections are three vectors: the input gate, the output gate and the values.
//!
//! ```text
//! input[t] = input_gate[t] * values[t]
//! out[t] = output_gate[t] * (bias + Σ weights[tap] * input[t - (taps - 1) + tap])
//! ```
//!
//! The state is the last inputs, `[taps - 1][channel]` with the oldest first. Snapshots store it so.

use crate::Cpu;
use crate::delta::StateUpdate;
use crate::simd::dispatch;

/// One layer's convolution.
#[derive(Clone, Debug)]
pub struct ShortConvolution {
    /// `[tap][channel]`, with the oldest input's tap first. There are at least two taps.
    pub weights: Vec<f32>,
    /// One for each channel, zero in a model that has none.
    pub bias: Vec<f32>,
}

impl ShortConvolution {
    /// The values in a token's output.
    pub fn channels(&self) -> usize {
        self.bias.len()
    }

    /// The length of the convolution.
    pub fn taps(&self) -> usize {
        self.weights.len() / self.channels()
    }

    /// A token's projections: the input gate, the output gate and the values.
    pub fn input_width(&self) -> usize {
        3 * self.channels()
    }

    /// The values in a state.
    pub fn state_len(&self) -> usize {
        (self.taps() - 1) * self.channels()
    }

    /// Runs consecutive tokens of one sequence through the layer's `state`. `out` has a row for each
    /// token, and so has `rows`, each of which begins with the token's projections.
    pub fn apply(
        &self,
        cpu: &mut Cpu,
        rows: &[f32],
        state: &mut [f32],
        update: StateUpdate,
        out: &mut [f32],
    ) {
        let (isa, channels, kept) = (cpu.isa, self.channels(), self.taps() - 1);
        let tokens = out.len() / channels;
        if tokens == 0 {
            return;
        }
        let width = rows.len() / tokens;
        let part =
            |token: usize, index: usize| &rows[token * width + index * channels..][..channels];
        let history = &*state;
        cpu.for_rows(out, channels, |token, out| {
            dispatch!(isa, |_| {
                out.copy_from_slice(&self.bias);
                for (tap, weights) in self.weights.chunks_exact(channels).enumerate() {
                    let sums = out.iter_mut().zip(weights);
                    if let Some(row) = (token + tap).checked_sub(kept) {
                        for ((sum, weight), (gate, x)) in
                            sums.zip(part(row, 0).iter().zip(part(row, 2)))
                        {
                            *sum = (gate * x).mul_add(*weight, *sum);
                        }
                    } else {
                        for ((sum, weight), x) in sums.zip(&history[(token + tap) * channels..]) {
                            *sum = x.mul_add(*weight, *sum);
                        }
                    }
                }
                for (sum, gate) in out.iter_mut().zip(part(token, 1)) {
                    *sum *= gate;
                }
            });
        });

        if update == StateUpdate::Keep {
            state.copy_within(tokens.min(kept) * channels.., 0);
            for (inputs, token) in state.rchunks_exact_mut(channels).zip((0..tokens).rev()) {
                let products = part(token, 0).iter().zip(part(token, 2)).map(|(gate, x)| gate * x);
                inputs.iter_mut().zip(products).for_each(|(input, product)| *input = product);
            }
        }
    }
}
