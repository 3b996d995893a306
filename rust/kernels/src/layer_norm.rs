//! Layer normalization, which unlike RMS norm first centres each row.

use crate::Cpu;
use crate::math::sum;
use crate::rows::inverse_rms;
use crate::simd::dispatch;

/// Scales a row to a mean of 0 and a variance of 1, then by `weight`, and adds `bias`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct LayerNorm {
    pub weight: Vec<f32>,
    /// Zeros, if the model has none.
    pub bias: Vec<f32>,
    pub epsilon: f32,
}

impl LayerNorm {
    /// Normalizes one row in place.
    #[inline(always)]
    pub fn apply(&self, row: &mut [f32]) {
        assert!(row.len() == self.weight.len() && row.len() == self.bias.len());
        let mean = sum(row) / row.len() as f32;
        row.iter_mut().for_each(|x| *x -= mean);
        let scale = inverse_rms(row, self.epsilon);
        for ((x, weight), bias) in row.iter_mut().zip(&self.weight).zip(&self.bias) {
            *x = (*x * scale).mul_add(*weight, *bias);
        }
    }
}

impl Cpu {
    /// Normalizes each row of `x` into `out`, or without `x`, each row of `out` in place.
    pub fn layer_norm(&mut self, x: Option<&[f32]>, norm: &LayerNorm, out: &mut [f32]) {
        let (isa, width) = (self.isa, norm.weight.len());
        assert!(x.is_none_or(|x| x.len() == out.len()) && out.len().is_multiple_of(width));
        self.for_rows(out, width, |row, out| {
            if let Some(x) = x {
                out.copy_from_slice(&x[row * width..][..width]);
            }
            dispatch!(isa, |_| norm.apply(out));
        });
    }
}
