//! The small layers that follow pooling: a reranker's classifier, or sentence-transformers' modules.
//!
//! They see one vector for a whole text, so they are plain loops, with one order of sums.

use rushlight_kernels::{Activation, Isa, LayerNorm};

use crate::{Error, Result};

/// Layers that turn a pooled vector into an embedding or into scores.
#[derive(Clone, Debug, Default)]
pub struct Head(pub Vec<HeadLayer>);

/// One step of a [`Head`].
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum HeadLayer {
    /// `weight` has a row for each value of `bias`.
    Dense {
        weight: Vec<f32>,
        bias: Vec<f32>,
    },
    Activation(Activation),
    Tanh,
    Relu,
    Norm(LayerNorm),
    /// Scales the vector to a length of 1.
    Normalize,
}

impl Head {
    /// The width of its result, for a vector of this `width`.
    pub fn output_width(&self, width: usize) -> Result<usize> {
        self.0.iter().try_fold(width, |width, layer| {
            let (takes, gives) = match layer {
                HeadLayer::Dense { weight, bias } => (weight.len() / bias.len(), bias.len()),
                HeadLayer::Norm(norm) => (norm.weight.len(), width),
                _ => (width, width),
            };
            let cause = || format!("a layer after the pooling takes {takes} values, not {width}");
            (takes == width).then_some(gives).ok_or_else(|| Error::Invalid(cause()))
        })
    }

    /// Returns the results for `vectors`, which lie back to back and have `width` values each.
    pub fn apply(&self, vectors: &[f32], width: usize) -> Result<Vec<f32>> {
        let (isa, mut results) = (Isa::best(), Vec::new());
        results.try_reserve_exact(vectors.len() / width * self.output_width(width)?)?;
        for vector in vectors.chunks_exact(width) {
            results.extend(self.0.iter().fold(vector.to_vec(), |x, layer| layer.apply(isa, x)));
        }
        Ok(results)
    }
}

impl HeadLayer {
    fn apply(&self, isa: Isa, mut x: Vec<f32>) -> Vec<f32> {
        match self {
            Self::Dense { weight, bias } => {
                let rows = weight.chunks_exact(x.len()).zip(bias);
                return rows.map(|(row, bias)| isa.dot(row, &x) + bias).collect();
            }
            Self::Activation(activation) => activation.apply(isa, &mut x),
            Self::Tanh => x.iter_mut().for_each(|x| *x = f64::from(*x).tanh() as f32),
            Self::Relu => x.iter_mut().filter(|x| **x < 0.0).for_each(|x| *x = 0.0),
            Self::Norm(norm) => norm.apply(&mut x),
            Self::Normalize => {
                let length = isa.dot(&x, &x).sqrt().max(1e-12);
                x.iter_mut().for_each(|x| *x /= length);
            }
        }
        x
    }
}
