//! The operands of a matmul, and what becomes of its results.

use crate::Matrix;
use crate::math::{gelu, sigmoid, silu};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
    /// `1 / (1 + e^-x)`
    Sigmoid,
}

/// What a matmul does with its sums before they leave the L1 cache.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue {
    /// Writes the results of a group's matrices side by side in each output row.
    Store(Write),
    /// Writes `activation(first) * second`, from the results of a group's two matrices.
    Gate(Activation),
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

impl GroupedMatmul<'_> {
    /// The matrices that a group is multiplied by.
    pub fn parts_of(&self, group: &Group) -> &[Matrix] {
        &self.matrices[group.matrix..][..self.parts]
    }
}

impl Epilogue {
    /// Those of a group's matrices whose rows are the columns of the output.
    pub fn outputs(self, parts: &[Matrix]) -> &[Matrix] {
        if matches!(self, Self::Gate(_)) { &parts[..1] } else { parts }
    }
}

/// Multiplies each of `ups` by the activation of its gate.
pub(crate) fn gate(isa: Isa, activation: Activation, gates: &[f32], ups: &mut [f32]) {
    dispatch!(isa, |_| match activation {
        Activation::Silu =>
            for (up, &gate) in ups.iter_mut().zip(gates) {
                *up *= silu(gate)
            },
        Activation::Gelu =>
            for (up, &gate) in ups.iter_mut().zip(gates) {
                *up *= gelu(gate)
            },
        Activation::Sigmoid =>
            for (up, &gate) in ups.iter_mut().zip(gates) {
                *up *= sigmoid(gate)
            },
    });
}
