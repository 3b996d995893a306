//! Where a weight lies among the tensors of a GGUF file and of a transformers checkpoint.
#![allow(missing_docs)]

/// Whose names a checkpoint uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Gguf,
    Transformers,
}

/// Where a weight lies among the tensors of one dialect: for converting, and for adapters.
#[derive(Clone, Default)]
pub struct Place {
    /// Without `.weight`.
    pub tensor: String,
    pub shape: Vec<usize>,
    /// Its first row, if the tensor is taken as one matrix.
    pub first: usize,
    pub order: Order,
}

/// How that tensor has a weight's values.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Same,
    /// The weight's rows are in groups of so many equal runs. The tensor takes a row from each run
    /// in turn.
    Dealt {
        group: usize,
        runs: usize,
    },
    Transposed,
}

impl Order {
    /// The weight's row that is this one of the tensor.
    pub fn source(self, row: usize) -> usize {
        let Self::Dealt { group, runs } = self else { return row };
        row - row % group + row % runs * (group / runs) + row % group / runs
    }

    /// The same, seen from the tensor.
    pub fn inverse(self) -> Self {
        let Self::Dealt { group, runs } = self else { return self };
        Self::Dealt { group, runs: group / runs }
    }
}
