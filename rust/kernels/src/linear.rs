//! Matrix products over a batch of rows, divided among threads by panel and tile of rows.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use crate::activations::{Activations, RUN};
use crate::format::Input;
use crate::math::{gelu, silu};
use crate::matrix::PANEL;
use crate::pool::Disjoint;
use crate::simd::{Isa, dispatch};
use crate::{Buffer, Cpu, Matrix, Shape};

/// Most rows that pass over a panel together. Their sums take 8 KiB of the L1 cache, and their
/// quantized activations stay in L2 from one panel to the next.
const TILE: usize = 64;
/// Runs of activations worth handing to another thread.
const RUNS_PER_TASK: usize = 512;

/// What an operation does with the values already in its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Overwrites them.
    Replace,
    /// Adds to them: a residual connection.
    Add,
}

/// The function of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
}

/// What becomes of a group's products.
#[derive(Clone, Copy)]
pub(crate) enum Finish {
    /// They are laid side by side.
    Store(Write),
    /// Of two, the first gates the second.
    Gate(Activation),
}

/// Rows that meet the same matrices: all of a batch, one head's, or one expert's.
pub(crate) struct Group {
    /// The index of its first matrix.
    pub matrix: usize,
    pub rows: usize,
    /// Where its first row starts in the input and in the output.
    pub starts: [usize; 2],
}

/// The products of some groups, which all have matrices of the same sizes.
pub(crate) struct Products<'a> {
    pub x: &'a [f32],
    /// From one row of a group to the next, in the input and in the output.
    pub strides: [usize; 2],
    pub matrices: &'a [Matrix],
    /// Consecutive matrices for each group.
    pub parts: usize,
    pub finish: Finish,
}

/// Up to [`TILE`] rows of a group.
struct Tile {
    group: Group,
    /// The rows in the tiles before it.
    before: usize,
}

/// The most that one product asks of a [`Linear`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    rows: usize,
    values: usize,
    panel_bytes: usize,
}

impl Room {
    /// Enough for this many rows and these matrices too.
    pub fn and(self, rows: usize, matrices: &[Matrix]) -> Self {
        matrices.iter().fold(self, |room, matrix| Self {
            rows: room.rows.max(rows),
            values: room.values.max(rows * matrix.shape().columns),
            panel_bytes: room.panel_bytes.max(matrix.scratch_bytes().next_multiple_of(128)),
        })
    }
}

/// Scratch for matrix products.
pub struct Linear {
    tiles: Vec<Tile>,
    /// `[tile][columns / RUN][row]`
    quantized: Buffer<Activations>,
    /// A panel for each thread, for matrices that are read from their file.
    panels: Buffer<u8>,
    panel_bytes: usize,
}

impl Linear {
    /// Reserves that room, for as many threads.
    pub fn new(Room { rows, values, panel_bytes }: Room, threads: usize) -> io::Result<Self> {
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
        self.whole(cpu, x, parts, Finish::Store(write), out);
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
        self.whole(cpu, x, pair, Finish::Gate(activation), out);
    }

    /// Multiplies each head of each of `rows` by its own matrix. Heads divide a row evenly, and a
    /// matrix takes the start of its head to the start of one in `out`. The rest is carried over.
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
        let products =
            Products { x, strides, matrices, parts: 1, finish: Finish::Store(Write::Replace) };
        let Shape { rows: written, columns: read, .. } = matrices[0].shape();
        assert!(written <= heads[1] && matrices.iter().all(|it| it.shape().rows == written));
        for (x, out) in x.chunks_exact(heads[0]).zip(out.chunks_exact_mut(heads[1])) {
            out[written..].copy_from_slice(&x[read..]);
        }
        // SAFETY: as asserted, each head's outputs lie within its own part of a row.
        unsafe { self.run(cpu, &products, (0..matrices.len()).map(group), out) };
    }

    fn whole(
        &mut self,
        cpu: &mut Cpu,
        x: &[f32],
        matrices: &[Matrix],
        finish: Finish,
        out: &mut [f32],
    ) {
        let columns = matrices[0].shape().columns;
        let width = outputs(matrices, finish).iter().map(|part| part.shape().rows).sum();
        assert!(x.len().is_multiple_of(columns) && out.len() == x.len() / columns * width);
        let products =
            Products { x, strides: [columns, width], matrices, parts: matrices.len(), finish };
        let group = Group { matrix: 0, rows: x.len() / columns, starts: [0; 2] };
        // SAFETY: there is one group, whose rows are as far apart as they are wide.
        unsafe { self.run(cpu, &products, [group], out) };
    }

    /// # Safety
    /// No two rows of the groups may have outputs that overlap.
    pub(crate) unsafe fn run(
        &mut self,
        cpu: &mut Cpu,
        products: &Products<'_>,
        groups: impl IntoIterator<Item = Group>,
        out: &mut [f32],
    ) {
        let &Products { x, strides, matrices, parts, finish } = products;
        self.cut(groups, strides);
        let columns = matrices[0].shape().columns;
        self.quantize(cpu, products, columns);

        let panels: usize =
            outputs(&matrices[..parts], finish).iter().map(|part| part.shape().panels()).sum();
        let Self { tiles, quantized, panel_bytes, .. } = self;
        let (isa, out, scratch) = (cpu.isa, Disjoint::new(out), Disjoint::new(&mut self.panels));
        cpu.pool.run(tiles.len() * panels, |task, thread| {
            let Tile { group, before } = &tiles[task / panels];
            let parts = &matrices[group.matrix..][..parts];
            let (matrix, panel, written) = locate(parts, task % panels);
            assert!(matrix.shape().columns == columns && written.end <= strides[1]);
            let quantized = quantized.get(before * (columns / RUN)..).unwrap_or_default();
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
            with_product(isa, (matrix, panel), &input, group.rows, scratch, |sums, scratch| {
                match finish {
                    Finish::Store(write) => store(sums, write),
                    Finish::Gate(activation) => with_product(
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
                }
            });
        });
    }

    /// Cuts each group into tiles of about equal size.
    fn cut(&mut self, groups: impl IntoIterator<Item = Group>, strides: [usize; 2]) {
        self.tiles.clear();
        let mut before = 0;
        for Group { matrix, rows, starts } in groups {
            let count = rows.div_ceil(TILE);
            for (first, end) in
                (0..count).map(|tile| (tile * rows / count, (tile + 1) * rows / count))
            {
                let starts = [0, 1].map(|side| starts[side] + first * strides[side]);
                self.tiles
                    .push(Tile { group: Group { matrix, rows: end - first, starts }, before });
                before += end - first;
            }
        }
    }

    /// Quantizes the input, if any of the matrices wants that.
    fn quantize(&mut self, cpu: &mut Cpu, products: &Products<'_>, columns: usize) {
        let parts = |tile: &Tile| &products.matrices[tile.group.matrix..][..products.parts];
        if !self.tiles.iter().flat_map(parts).any(|part| part.shape().format.is_quantized()) {
            return;
        }
        let (isa, runs, tiles) = (cpu.isa, columns / RUN, &self.tiles);
        let step = RUNS_PER_TASK.div_ceil(tiles[0].group.rows);
        let (pieces, quantized) = (runs.div_ceil(step), Disjoint::new(&mut self.quantized));
        cpu.pool.run(tiles.len() * pieces, |task, _| {
            let Tile { group: Group { rows, starts, .. }, before } = tiles[task / pieces];
            let own = task % pieces * step..runs.min((task % pieces + 1) * step);
            // SAFETY: only this task has these runs of this tile.
            let out = unsafe {
                quantized.slice(before * runs + own.start * rows..before * runs + own.end * rows)
            };
            dispatch!(isa, |simd| for row in 0..rows {
                let x = &products.x[starts[0] + row * products.strides[0]..][..columns];
                let x = &x.as_chunks::<RUN>().0[own.clone()];
                for (out, x) in out[row..].iter_mut().step_by(rows).zip(x) {
                    *out = Activations::new(simd, x);
                }
            });
        });
    }
}

/// The parts whose rows are the columns of the output.
fn outputs(parts: &[Matrix], finish: Finish) -> &[Matrix] {
    if matches!(finish, Finish::Gate(_)) { &parts[..1] } else { parts }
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
    });
}

/// The matrix that holds the `panel`th panel of all `parts`, its index there, and its outputs.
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

/// Hands `finish` the product of one panel with a tile of `rows`, and the scratch again.
fn with_product(
    isa: Isa,
    (matrix, panel): (&Matrix, usize),
    input: &Input<'_>,
    rows: usize,
    scratch: &mut [u8],
    finish: impl FnOnce(&mut [[f32; PANEL]], &mut [u8]),
) {
    #[repr(align(64))]
    struct Sums<const ROWS: usize>([[f32; PANEL]; ROWS]);

    // A decode step shouldn't pay for filling a whole tile.
    let (mut few, mut many);
    let sums = if rows <= 8 {
        few = Sums([matrix.bias(panel); 8]);
        &mut few.0[..rows]
    } else {
        many = Sums([matrix.bias(panel); TILE]);
        &mut many.0[..rows]
    };
    matrix.shape().format.multiply(isa, matrix.panel(isa, panel, scratch), input, sums);
    finish(sums, scratch);
}
