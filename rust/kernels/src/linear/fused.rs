//! Operations that round their results for the matmul that follows them, while those are in the L1
//! cache. The F32 values in between are never stored, and the matmul gets the same bits.

use super::inputs::Rounding;
use super::{Activation, Epilogue, Group, GroupedMatmul, Linear, Write};
use crate::activations::RUN;
use crate::buffer::Aligned;
use crate::rows::inverse_rms;
use crate::simd::dispatch;
use crate::{Cpu, Matrix};

/// The rows that a task normalizes: one for each lane of the widest vector that rounds them.
const NORMED_ROWS: usize = 16;

/// Stands for rows that lie rounded in a [`Linear`], until its next operation.
#[must_use]
#[derive(Debug)]
pub struct Rounded {
    rows: usize,
    columns: usize,
    rounding: Rounding,
}

/// The input of a matmul.
pub enum Operand<'a> {
    /// Rows that have yet to be rounded.
    Floats(&'a [f32]),
    /// What the last operation of the same [`Linear`] has returned.
    Rounded(Rounded),
}

impl Linear {
    /// As [`Cpu::rms_norm`], but leaves the rows rounded for the next matmul.
    pub fn norm_rounded(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        weight: &[f32],
        epsilon: f32,
        rounding: Rounding,
    ) -> Rounded {
        let (isa, columns) = (cpu.isa, weight.len());
        assert!(x.len().is_multiple_of(columns));
        let rows = x.len() / columns;
        self.inputs.split_into_tiles([Group::whole(rows)], [columns, 0]);
        let (tiles, out) = self.inputs.writer(isa, rounding, columns);
        let pieces = tiles.first().map_or(0, |tile| tile.group.rows.div_ceil(NORMED_ROWS));
        cpu.pool.run(tiles.len() * pieces, |task, _| {
            let (tile, first) = (&tiles[task / pieces], task % pieces * NORMED_ROWS);
            let count = tile.group.rows.saturating_sub(first).min(NORMED_ROWS);
            if count == 0 {
                return;
            }
            let x = &x[tile.group.starts[0] + first * columns..][..count * columns];
            let (mut scales, mut normed) = ([0.0; NORMED_ROWS], Aligned([[0.0; RUN]; NORMED_ROWS]));
            dispatch!(isa, |_| {
                for (scale, row) in scales.iter_mut().zip(x.chunks_exact(columns)) {
                    *scale = inverse_rms(row, epsilon);
                }
                for (run, weight) in weight.as_chunks::<RUN>().0.iter().enumerate() {
                    for (row, normed) in normed.0[..count].iter_mut().enumerate() {
                        let x = &x[row * columns + run * RUN..][..RUN];
                        *normed = std::array::from_fn(|i| x[i] * scales[row] * weight[i]);
                    }
                    // SAFETY: only this task has these rows.
                    unsafe { out.write(tile, run, first, &normed.0[..count]) };
                }
            });
        });
        Rounded { rows, columns, rounding }
    }

    /// As [`Self::gated`], but leaves the rows rounded for the next matmul.
    pub fn gated_rounded(
        &mut self,
        cpu: &mut Cpu,
        x: Operand<'_>,
        matrices: &[Matrix],
        activation: Activation,
        rounding: Rounding,
    ) -> Rounded {
        let (matmul, rows) = self.prepare(cpu, x, matrices, Epilogue::of(matrices, activation));
        let columns = matmul.strides[1];
        // A panel's outputs are one run of the next matmul's input, whose tiles have the same rows.
        let (_, out) = self.next_inputs.writer(cpu.isa, rounding, columns);
        // SAFETY: there is one group, so no two tiles have a row in common.
        unsafe { self.tasks.run(cpu, &matmul, &self.inputs, &mut [], Some(&out)) };
        std::mem::swap(&mut self.inputs, &mut self.next_inputs);
        Rounded { rows, columns, rounding }
    }

    /// As [`Self::apply`], for rows that the last operation has left rounded.
    pub fn apply_rounded(
        &mut self,
        cpu: &mut Cpu,
        x: Rounded,
        parts: &[Matrix],
        out: &mut [f32],
        write: Write,
    ) {
        let (matmul, rows) = self.prepare(cpu, Operand::Rounded(x), parts, Epilogue::Store(write));
        assert_eq!(out.len(), rows * matmul.strides[1]);
        // SAFETY: there is one group, whose rows are as far apart as they are wide.
        unsafe { self.tasks.run(cpu, &matmul, &self.inputs, out, None) };
    }

    /// Makes `x` the current input. Returns the matmul, and its number of rows.
    fn prepare<'a>(
        &mut self,
        cpu: &mut Cpu,
        x: Operand<'a>,
        matrices: &'a [Matrix],
        epilogue: Epilogue,
    ) -> (GroupedMatmul<'a>, usize) {
        let mut matmul = GroupedMatmul::single(&[], matrices, epilogue);
        match x {
            Operand::Floats(x) => {
                assert!(x.len().is_multiple_of(matmul.strides[0]));
                let rows = x.len() / matmul.strides[0];
                matmul.x = x;
                self.inputs.prepare(cpu, &matmul, [Group::whole(rows)]);
                (matmul, rows)
            }
            Operand::Rounded(Rounded { rows, columns, rounding }) => {
                assert!(columns == matmul.strides[0] && Rounding::of(matrices) == Some(rounding));
                self.inputs.split_into_tiles([Group::whole(rows)], matmul.strides);
                (matmul, rows)
            }
        }
    }
}
