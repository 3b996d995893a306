//! The operands of a matmul, and what becomes of its results.

use crate::Matrix;
use crate::math::{exact_gelu, exp, exp_each, gelu_exponent};
use crate::simd::{Isa, dispatch};

/// What an operation does with the values already in its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Overwrites them.
    Replace,
    /// Adds to them: a residual connection.
    Add,
}

/// The activation function of a gated feed-forward layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
    /// `1 / (1 + e^-x)`
    Sigmoid,
    /// The SwiGLU of gpt-oss: `x * sigmoid(alpha * x)`, where `x` is at most `limit`. It also clamps
    /// what it gates to within `limit` of 0, and adds 1 to that.
    #[allow(missing_docs)]
    ClampedSwish { alpha: f32, limit: f32 },
    /// GELU by the error function.
    ExactGelu,
}

impl Activation {
    /// Applies it to each value in place.
    pub fn apply(self, isa: Isa, values: &mut [f32]) {
        const CHUNK: usize = 256;
        if self == Self::ExactGelu {
            return dispatch!(isa, |_| values.iter_mut().for_each(|x| *x = exact_gelu(*x)));
        }
        for values in values.chunks_mut(CHUNK) {
            let mut results = [1.0; CHUNK];
            gate(isa, self, values, &mut results[..values.len()]);
            values.copy_from_slice(&results[..values.len()]);
        }
    }
}

/// What a matmul does with its sums before they leave the L1 cache.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue {
    /// Writes the results of a group's matrices side by side in each output row.
    Store(Write),
    /// Writes `activation(first) * second`, from the results of a group's two matrices.
    Gate(Activation),
    /// Writes the activation of the results of a group's one matrix.
    Activate(Activation),
}

/// Input rows that are multiplied by the same matrices: a whole batch, one head's, or one expert's.
pub(crate) struct Group {
    /// The index of its first matrix.
    pub matrix: usize,
    pub rows: usize,
    /// Where its first row starts in the input and in the output.
    pub starts: [usize; 2],
}

/// The operands of a matmul over one or more [`Group`]s, whose matrices all have the same shapes.
pub(crate) struct GroupedMatmul<'a> {
    pub x: &'a [f32],
    /// The distance from one row of a group to the next, in the input and in the output.
    pub strides: [usize; 2],
    pub matrices: &'a [Matrix],
    /// The number of consecutive matrices that each group uses.
    pub parts: usize,
    pub epilogue: Epilogue,
    /// The panels whose outputs are wanted, counted across a group's matrices, if not all are.
    pub only_panels: Option<&'a [u32]>,
}

impl Group {
    /// All rows of a batch.
    pub fn whole(rows: usize) -> Self {
        Self { matrix: 0, rows, starts: [0; 2] }
    }
}

impl<'a> GroupedMatmul<'a> {
    /// A matmul of one group by all `matrices`, with no gaps between rows.
    pub fn single(x: &'a [f32], matrices: &'a [Matrix], epilogue: Epilogue) -> Self {
        let columns = matrices[0].shape().columns;
        assert!(matrices.iter().all(|part| part.shape().columns == columns));
        let width = epilogue.outputs(matrices).iter().map(|part| part.shape().rows).sum();
        let (strides, parts) = ([columns, width], matrices.len());
        Self { x, strides, matrices, parts, epilogue, only_panels: None }
    }

    /// The matrices that a group is multiplied by.
    pub fn parts_of(&self, group: &Group) -> &[Matrix] {
        &self.matrices[group.matrix..][..self.parts]
    }
}

impl Epilogue {
    /// For the first half of a feed-forward block, which has a gate or has none.
    pub fn of(matrices: &[Matrix], activation: Activation) -> Self {
        match matrices.len() {
            1 => Self::Activate(activation),
            2 => Self::Gate(activation),
            count => panic!("a feed-forward block doesn't start with {count} matrices"),
        }
    }

    /// Those of a group's matrices whose rows are the columns of the output.
    pub fn outputs(self, parts: &[Matrix]) -> &[Matrix] {
        if matches!(self, Self::Gate(_)) { &parts[..1] } else { parts }
    }
}

/// Multiplies each of `ups` by the activation of its gate.
pub(crate) fn gate(isa: Isa, activation: Activation, gates: &[f32], ups: &mut [f32]) {
    assert_eq!(gates.len(), ups.len());
    dispatch!(isa, |_| match activation {
        Activation::Silu => gate_by(gates, ups, |x| x, |x| -x),
        Activation::Gelu => gate_by(gates, ups, |x| x, gelu_exponent),
        Activation::Sigmoid => gate_by(gates, ups, |_| 1.0, |x| -x),
        Activation::ClampedSwish { alpha, limit } => {
            // Unlike `f32::min`, this keeps a NaN.
            let capped = |x: f32| if x > limit { limit } else { x };
            for up in ups.iter_mut() {
                *up = 1.0 - capped(-capped(*up));
            }
            gate_by(gates, ups, capped, |x| -alpha * capped(x));
        }
        Activation::ExactGelu =>
            ups.iter_mut().zip(gates).for_each(|(up, &x)| *up *= exact_gelu(x)),
    });
}

/// The same for the activation `numerator(x) / (1 + e^exponent(x))`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn gate_by(
    gates: &[f32],
    ups: &mut [f32],
    numerator: impl Fn(f32) -> f32,
    exponent: impl Fn(f32) -> f32,
) {
    /// An exponential is a long chain of dependent instructions, so several vectors go side by side.
    const VECTORS: usize = 4;
    const LANES: usize = 16;
    let (gates, last_gates) = gates.as_chunks::<{ VECTORS * LANES }>();
    let (ups, last_ups) = ups.as_chunks_mut::<{ VECTORS * LANES }>();
    for (ups, gates) in ups.iter_mut().zip(gates) {
        let mut activations = *gates;
        for lane in 0..LANES {
            let mut exponents = [0.0; VECTORS];
            for v in 0..VECTORS {
                exponents[v] = exponent(activations[v * LANES + lane]);
            }
            let powers = exp_each(exponents);
            for v in 0..VECTORS {
                let x = &mut activations[v * LANES + lane];
                *x = numerator(*x) / (1.0 + powers[v]);
            }
        }
        for i in 0..VECTORS * LANES {
            ups[i] *= activations[i];
        }
    }
    for (up, &gate) in last_ups.iter_mut().zip(last_gates) {
        *up *= numerator(gate) / (1.0 + exp(exponent(gate)));
    }
}
