//! A small matrix in single precision.

use rushlight_kernels::{Format, Shape};
use rushlight_plan::{Result, Weight, refuse};

use crate::Tensor;

#[derive(Clone)]
pub(super) struct Dense {
    pub rows: usize,
    pub columns: usize,
    pub values: Vec<f32>,
}

impl Dense {
    pub fn read(tensor: &Tensor) -> Result<Self> {
        let &[rows @ (1..), columns @ (1..)] = &tensor.shape[..] else {
            refuse!("tensor {} has shape {:?}, but must be a matrix", tensor.name, tensor.shape);
        };
        let (format, mut matrix) = (tensor.known_format()?, Self::zeros(rows, columns));
        format.dequantize(&tensor.data, &mut matrix.values);
        tensor.data.release(0..tensor.data.len());
        Ok(matrix)
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, values: vec![0.0; rows * columns] }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.columns..][..self.columns]
    }

    pub fn select(&self, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let count = rows.len();
        let values = rows.flat_map(|row| self.row(row)).copied().collect();
        Self { rows: count, columns: self.columns, values }
    }

    pub fn transposed(&self) -> Self {
        let column = |column: usize| self.values[column..].iter().step_by(self.columns);
        let values = (0..self.columns).flat_map(column).copied().collect();
        Self { rows: self.columns, columns: self.rows, values }
    }

    /// Adds the product of two others.
    pub fn add_product(&mut self, left: &Self, right: &Self) {
        for row in 0..self.rows {
            for (inner, factor) in left.row(row).iter().enumerate() {
                self.row_mut(row)
                    .iter_mut()
                    .zip(right.row(inner))
                    .for_each(|(sum, x)| *sum += factor * x);
            }
        }
    }

    /// As F16, which halves what a step has to read, and is far finer than the weights beside it.
    pub fn into_weight(self, name: String) -> Result<Weight> {
        if !self.values.iter().all(|value| value.abs() < 65_504.0) {
            refuse!(
                "{name} holds NaN or huge numbers; the file is damaged, or the scale too large"
            );
        }
        let shape = Shape { format: Format::F16, rows: self.rows, columns: self.columns };
        let mut bytes = vec![0; shape.bytes()];
        Format::F16.quantize(&self.values, &mut bytes);
        let mut weight = Weight::in_memory(shape, bytes);
        weight.name = name;
        Ok(weight)
    }
}
