//! Matmul over a batch of rows. One task multiplies a panel of weights by a tile of input rows.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use crate::activations::{Activations, RUN};
use crate::format::Input;
use crate::math::{gelu, sigmoid, silu};
use crate::panel::PANEL;
use crate::pool::Disjoint;
use crate::simd::{Isa, dispatch};
use crate::{Buffer, Cpu, Matrix, Shape};

/// The most input rows in a tile. Their sums (64 by 32 F32) take 8 KiB of the L1 cache, and their
/// quantized activations stay in L2 from one panel to the next.
const TILE: usize = 64;
/// Runs of activations that one task quantizes: enough work to be worth handing to another thread.
const RUNS_PER_TASK: usize = 512;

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
}

/// Up to [`TILE`] rows of a group.
struct Tile {
    group: Group,
    /// The rows in all earlier tiles, which locates this tile's quantized activations.
    rows_before: usize,
}

/// The scratch memory that a [`Linear`] needs: the maximum over the matmuls that it will run.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchSize {
    rows: usize,
    values: usize,
    panel_bytes: usize,
}

impl ScratchSize {
    /// Grows the size to cover multiplying `rows` input rows by any of `matrices`.
    pub fn and(self, rows: usize, matrices: &[Matrix]) -> Self {
        matrices.iter().fold(self, |size, matrix| Self {
            rows: size.rows.max(rows),
            values: size.values.max(rows * matrix.shape().columns),
            panel_bytes: size.panel_bytes.max(matrix.scratch_bytes().next_multiple_of(128)),
        })
    }
}

/// Runs matmuls, in scratch memory that is reserved once.
pub struct Linear {
    tiles: Vec<Tile>,
    /// `[tile][columns / RUN][row]`
    quantized: Buffer<Activations>,
    /// A panel for each thread, for matrices that are read from their file.
    panels: Buffer<u8>,
    panel_bytes: usize,
}

impl Linear {
    /// Reserves scratch of the given size, for a pool of `threads` threads.
    pub fn new(
        ScratchSize { rows, values, panel_bytes }: ScratchSize,
        threads: usize,
    ) -> io::Result<Self> {
        Ok(Self {
            tiles: Vec::with_capacity(rows),
            quantized: Buffer::zeroed(values / RUN)?,
            panels: Buffer::zeroed(threads * panel_bytes)?,
            panel_bytes,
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
        self.run_single_group(cpu, x, parts, Epilogue::Store(write), out);
    }

    /// Computes `activation(gate * x) * (up * x)` for each row of `x`.
    pub fn gated(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        pair: &[Matrix; 2],
        activation: Activation,
        out: &mut [f32],
    ) {
        self.run_single_group(cpu, x, pair, Epilogue::Gate(activation), out);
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
        out: &mut [f32],
    ) {
        let columns = matrices[0].shape().columns;
        let width = outputs(matrices, epilogue).iter().map(|part| part.shape().rows).sum();
        assert!(x.len().is_multiple_of(columns) && out.len() == x.len() / columns * width);
        let matmul = GroupedMatmul {
            x,
            strides: [columns, width],
            matrices,
            parts: matrices.len(),
            epilogue,
        };
        let group = Group { matrix: 0, rows: x.len() / columns, starts: [0; 2] };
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
        let &GroupedMatmul { x, strides, matrices, parts, epilogue } = matmul;
        self.split_into_tiles(groups, strides);
        let columns = matrices[0].shape().columns;
        self.quantize(cpu, matmul, columns);

        let panels: usize =
            outputs(&matrices[..parts], epilogue).iter().map(|part| part.shape().panels()).sum();
        let Self { tiles, quantized, panel_bytes, .. } = self;
        let (isa, out, scratch) = (cpu.isa, Disjoint::new(out), Disjoint::new(&mut self.panels));
        cpu.pool.run(tiles.len() * panels, |task, thread| {
            let Tile { group, rows_before } = &tiles[task / panels];
            let parts = &matrices[group.matrix..][..parts];
            let (matrix, panel, written) = locate(parts, task % panels);
            assert!(matrix.shape().columns == columns && written.end <= strides[1]);
            let quantized = quantized.get(rows_before * (columns / RUN)..).unwrap_or_default();
            let input = Input { floats: &x[group.starts[0]..], stride: strides[0], quantized };
            // SAFETY: a thread runs one task at a time, and this part is the thread's own.
            let scratch =
                unsafe { scratch.slice(thread * *panel_bytes..(thread + 1) * *panel_bytes) };
            let store = |sums: &[[f32; PANEL]], write| {
                dispatch!(isa, |_| for (row, sums) in sums.iter().enumerate() {
                    let start = group.starts[1] + row * strides[1];
                    // SAFETY: only this task has these rows' outputs from this panel.
                    let out = unsafe { out.slice(start + written.start..start + written.end) };
                    match (write, out.first_chunk_mut()) {
                        (Write::Replace, Some(out)) => *out = *sums,
                        (Write::Replace, None) => out.copy_from_slice(&sums[..written.len()]),
                        (Write::Add, _) => {
                            (0..out.len().min(PANEL)).for_each(|i| out[i] += sums[i])
                        }
                    }
                });
            };
            with_panel_matmul(
                isa,
                (matrix, panel),
                &input,
                group.rows,
                scratch,
                |sums, scratch| match epilogue {
                    Epilogue::Store(write) => store(sums, write),
                    Epilogue::Gate(activation) => with_panel_matmul(
                        isa,
                        (&parts[1], panel),
                        &input,
                        group.rows,
                        scratch,
                        |ups, _| {
                            gate(isa, activation, sums.as_flattened(), ups.as_flattened_mut());
                            store(ups, Write::Replace);
                        },
                    ),
                },
            );
        });
    }

    /// Cuts each group into tiles of about equal size.
    fn split_into_tiles(&mut self, groups: impl IntoIterator<Item = Group>, strides: [usize; 2]) {
        self.tiles.clear();
        let mut rows_before = 0;
        for Group { matrix, rows, starts } in groups {
            let count = rows.div_ceil(TILE);
            for (first, end) in
                (0..count).map(|tile| (tile * rows / count, (tile + 1) * rows / count))
            {
                let starts = [0, 1].map(|side| starts[side] + first * strides[side]);
                self.tiles
                    .push(Tile { group: Group { matrix, rows: end - first, starts }, rows_before });
                rows_before += end - first;
            }
        }
    }

    /// Quantizes the input to 8 bits, if any matrix in use has a quantized format.
    fn quantize(&mut self, cpu: &mut Cpu, matmul: &GroupedMatmul<'_>, columns: usize) {
        let parts = |tile: &Tile| &matmul.matrices[tile.group.matrix..][..matmul.parts];
        if !self.tiles.iter().flat_map(parts).any(|part| part.shape().format.is_quantized()) {
            return;
        }
        let (isa, runs, tiles) = (cpu.isa, columns / RUN, &self.tiles);
        let step = RUNS_PER_TASK.div_ceil(tiles[0].group.rows);
        let (pieces, quantized) = (runs.div_ceil(step), Disjoint::new(&mut self.quantized));
        cpu.pool.run(tiles.len() * pieces, |task, _| {
            let Tile { group: Group { rows, starts, .. }, rows_before } = tiles[task / pieces];
            let own = task % pieces * step..runs.min((task % pieces + 1) * step);
            // SAFETY: only this task has these runs of this tile.
            let out = unsafe {
                quantized.slice(
                    rows_before * runs + own.start * rows..rows_before * runs + own.end * rows,
                )
            };
            dispatch!(isa, |simd| for row in 0..rows {
                let x = &matmul.x[starts[0] + row * matmul.strides[0]..][..columns];
                let x = &x.as_chunks::<RUN>().0[own.clone()];
                for (out, x) in out[row..].iter_mut().step_by(rows).zip(x) {
                    *out = Activations::new(simd, x);
                }
            });
        });
    }
}

/// The parts whose rows are the columns of the output.
fn outputs(parts: &[Matrix], epilogue: Epilogue) -> &[Matrix] {
    if matches!(epilogue, Epilogue::Gate(_)) { &parts[..1] } else { parts }
}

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

/// Finds a panel by its index across all `parts`. Returns its matrix, its index in that matrix, and
/// the output columns that it writes.
fn locate(parts: &[Matrix], mut panel: usize) -> (&Matrix, usize, Range<usize>) {
    let mut start = 0;
    for part in parts {
        let shape = part.shape();
        if panel < shape.panels() {
            return (
                part,
                panel,
                start + panel * PANEL..start + shape.rows.min((panel + 1) * PANEL),
            );
        }
        panel -= shape.panels();
        start += shape.rows;
    }
    unreachable!("there is one task per panel")
}

/// Multiplies one panel by a tile of `rows` input rows, then calls `epilogue` with the sums and
/// with `scratch`, which it may use for a second matmul.
fn with_panel_matmul(
    isa: Isa,
    (matrix, panel): (&Matrix, usize),
    input: &Input<'_>,
    rows: usize,
    scratch: &mut [u8],
    epilogue: impl FnOnce(&mut [[f32; PANEL]], &mut [u8]),
) {
    #[repr(align(64))]
    struct Sums<const ROWS: usize>([[f32; PANEL]; ROWS]);

    // A decode step has few rows, and shouldn't pay for initializing a whole tile of sums.
    let (mut few, mut many);
    let sums = if rows <= 8 {
        few = Sums([matrix.bias(panel); 8]);
        &mut few.0[..rows]
    } else {
        many = Sums([matrix.bias(panel); TILE]);
        &mut many.0[..rows]
    };
    matrix.shape().format.multiply(isa, matrix.panel(isa, panel, scratch), input, sums);
    epilogue(sums, scratch);
}
