//! The gated short convolution on a device.

use candle_core::{Device, Tensor};
use rushlight_kernels::ShortConvolution;

use crate::error::Result;
use crate::rows::join;

/// One layer, with its weights on the device.
pub(crate) struct ConvolutionLayer {
    /// `[tap][channel]`
    weights: Tensor,
    bias: Tensor,
}

impl ConvolutionLayer {
    pub fn new(layer: &ShortConvolution, device: &Device) -> Result<Self> {
        Ok(Self {
            weights: Tensor::from_slice(&layer.weights, (layer.taps(), layer.channels()), device)?,
            bias: Tensor::new(&layer.bias[..], device)?,
        })
    }

    /// Takes some tokens into a flat state, and returns their outputs.
    pub fn run(&self, state: &mut Tensor, rows: &Tensor) -> Result<Tensor> {
        let ((taps, channels), tokens) = (self.weights.dims2()?, rows.dim(0)?);
        let part = |index: usize| rows.narrow(1, index * channels, channels);
        let inputs = join(&[state.reshape((taps - 1, channels))?, (part(0)? * part(2)?)?], 0)?;
        *state = inputs.narrow(0, tokens, taps - 1)?.flatten_all()?;
        let term = |tap| inputs.narrow(0, tap, tokens)?.broadcast_mul(&self.weights.get(tap)?);
        let sum = (0..taps).try_fold(self.bias.clone(), |sum, tap| sum.broadcast_add(&term(tap)?));
        Ok((sum? * part(1)?)?)
    }
}
