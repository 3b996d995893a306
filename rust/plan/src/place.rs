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
    /// The same for the columns. It is never [`Order::Transposed`].
    pub column_order: Order,
}

/// How a tensor orders a weight's rows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Same,
    /// The weight's rows come in units of `unit` rows. Each `group` of units consists of `runs`
    /// equal runs, and the tensor takes a unit from each run in turn.
    Interleaved {
        group: usize,
        runs: usize,
        unit: usize,
    },
    Transposed,
}

impl Order {
    /// The weight's row that is this row of the tensor.
    pub fn source(self, row: usize) -> usize {
        let Self::Interleaved { group, runs, unit } = self else { return row };
        let (group_start, within) = (row / unit / group * group, row / unit % group);
        (group_start + within % runs * (group / runs) + within / runs) * unit + row % unit
    }

    /// The order that undoes this one.
    pub fn inverse(self) -> Self {
        let Self::Interleaved { group, runs, unit } = self else { return self };
        Self::Interleaved { group, runs: group / runs, unit }
    }
}
