//! Matmul over a batch of rows.
#![allow(unsafe_code)]

mod fused;
mod inputs;
mod operands;
mod tasks;

use std::io;

pub use self::fused::{Operand, Rounded};
use self::inputs::Inputs;
pub use self::inputs::Rounding;
pub use self::operands::{Activation, Write};
pub(crate) use self::operands::{Epilogue, Group, GroupedMatmul, gate};
use self::tasks::Tasks;
use crate::{Cpu, Matrix, Shape};

/// The scratch memory that a [`Linear`] needs: the maximum over the matmuls that it will run.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchSize {
    rows: usize,
    columns: usize,
    values: usize,
    panel_bytes: usize,
}

impl ScratchSize {
    /// Grows the size to cover multiplying `rows` input rows by any of `matrices`.
    pub fn and(self, rows: usize, matrices: &[Matrix]) -> Self {
        matrices.iter().fold(self, |size, matrix| Self {
            rows: size.rows.max(rows),
            columns: size.columns.max(matrix.shape().columns),
            values: size.values.max(rows * matrix.shape().columns),
            panel_bytes: size.panel_bytes.max(matrix.scratch_bytes().next_multiple_of(128)),
        })
    }
}

/// Runs matmuls, in scratch memory that is reserved once.
pub struct Linear {
    inputs: Inputs,
    /// Where a matmul rounds its results for the next.
    next_inputs: Inputs,
    tasks: Tasks,
}

impl Linear {
    /// The consecutive outputs that [`Linear::apply_to_panels`] computes or skips together.
    pub const PANEL: usize = crate::panel::PANEL;

    /// Reserves scratch of the given size, for a pool of `threads` threads.
    pub fn new(size: ScratchSize, threads: usize) -> io::Result<Self> {
        Ok(Self {
            inputs: Inputs::new(size.rows, size.values)?,
            next_inputs: Inputs::new(size.rows, size.values)?,
            tasks: Tasks::new(size.columns, size.panel_bytes, threads)?,
        })
    }

    /// Multiplies each row of `x` by every one of `parts`, and lays the results side by side in
    /// that row of `out`.
    pub fn apply(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        parts: &[Matrix],
        out: &mut [f32],
        write: Write,
    ) {
        self.run_single_group(cpu, x, parts, Epilogue::Store(write), None, out);
    }

    /// The same for the outputs of only some `panels` of one matrix, given in ascending order. The
    /// rest of `out` is left as it is.
    pub fn apply_to_panels(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        (matrix, panels): (&Matrix, &[u32]),
        out: &mut [f32],
        write: Write,
    ) {
        assert!(panels.is_sorted_by(|a, b| a < b));
        let parts = std::slice::from_ref(matrix);
        self.run_single_group(cpu, x, parts, Epilogue::Store(write), Some(panels), out);
    }

    /// Computes `activation(gate * x) * (up * x)` for each row of `x`, if `matrices` are a gate and
    /// an up projection. With one matrix it is `activation(up * x)`.
    pub fn gated(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        matrices: &[Matrix],
        activation: Activation,
        out: &mut [f32],
    ) {
        self.run_single_group(cpu, x, matrices, Epilogue::of(matrices, activation), None, out);
    }

    /// Multiplies each head of each of `rows` by its own matrix. Heads divide the rows of `x` and
    /// of `out` evenly. A matrix maps the first values of its input head to the first of its output
    /// head, and the head's remaining values are copied unchanged.
    pub fn per_head(
        &mut self,
        cpu: &mut Cpu,
        rows: usize,
        x: &[f32],
        matrices: &[Matrix],
        out: &mut [f32],
    ) {
        let strides = [x.len(), out.len()].map(|len| len / rows);
        let heads = strides.map(|stride| stride / matrices.len());
        let group = |matrix| Group { matrix, rows, starts: heads.map(|head| matrix * head) };
        let matmul = GroupedMatmul {
            x,
            strides,
            matrices,
            parts: 1,
            epilogue: Epilogue::Store(Write::Replace),
            only_panels: None,
        };
        let Shape { rows: written, columns: read, .. } = matrices[0].shape();
        assert!(written <= heads[1] && matrices.iter().all(|it| it.shape().rows == written));
        for (x, out) in x.chunks_exact(heads[0]).zip(out.chunks_exact_mut(heads[1])) {
            out[written..].copy_from_slice(&x[read..]);
        }
        // SAFETY: as asserted, each head's outputs lie within its own part of a row.
        unsafe { self.run(cpu, &matmul, (0..matrices.len()).map(group), out) };
    }

    fn run_single_group(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        matrices: &[Matrix],
        epilogue: Epilogue,
        only_panels: Option<&[u32]>,
        out: &mut [f32],
    ) {
        let matmul = GroupedMatmul { only_panels, ..GroupedMatmul::single(x, matrices, epilogue) };
        let [columns, width] = matmul.strides;
        assert!(x.len().is_multiple_of(columns) && out.len() == x.len() / columns * width);
        let group = Group::whole(x.len() / columns);
        // SAFETY: there is one group, whose rows are as far apart as they are wide.
        unsafe { self.run(cpu, &matmul, [group], out) };
    }

    /// # Safety
    /// No two rows of the groups may have outputs that overlap.
    pub(crate) unsafe fn run(
        &mut self,
        cpu: &mut Cpu,
        matmul: &GroupedMatmul<'_>,
        groups: impl IntoIterator<Item = Group>,
        out: &mut [f32],
    ) {
        self.inputs.prepare(cpu, matmul, groups);
        // SAFETY: the tiles' rows are the groups' rows.
        unsafe { self.tasks.run(cpu, matmul, &self.inputs, out, None) };
    }
}
