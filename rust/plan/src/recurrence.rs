//! The kinds of layer that keep a state of fixed size.

use rushlight_kernels::{DeltaShape, DeltaWeights, ShortConvolution};

/// What a recurrent layer computes from each token's projections and its state. All such layers of
/// a model are of one kind and one shape.
#[derive(Clone, Debug)]
pub enum Recurrence {
    /// The gated delta rule, as in Qwen3.5.
    DeltaRule(DeltaShape, DeltaWeights),
    /// A gated short convolution, as in LFM2.
    Convolution(ShortConvolution),
}

impl Recurrence {
    /// A token's projections.
    pub fn input_width(&self) -> usize {
        match self {
            Self::DeltaRule(shape, _) => shape.input_width(),
            Self::Convolution(layer) => layer.input_width(),
        }
    }

    /// A token's outputs.
    pub fn output_width(&self) -> usize {
        match self {
            Self::DeltaRule(shape, _) => shape.output_width(),
            Self::Convolution(layer) => layer.channels(),
        }
    }

    /// The values in a state.
    pub fn state_len(&self) -> usize {
        match self {
            Self::DeltaRule(shape, _) => shape.state_len(),
            Self::Convolution(layer) => layer.state_len(),
        }
    }

    /// The multiply-adds that a token takes.
    pub fn multiply_adds(&self) -> usize {
        match self {
            Self::DeltaRule(shape, _) => 4 * shape.matrices_len(),
            Self::Convolution(layer) => layer.weights.len(),
        }
    }
}
