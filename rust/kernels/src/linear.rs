//! Matrix products over a batch of tokens, divided among threads by panel and tile of tokens.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use crate::activations::{Activations, RUN};
use crate::format::Input;
use crate::math::silu;
use crate::matrix::PANEL;
use crate::pool::Disjoint;
use crate::simd::{Isa, dispatch};
use crate::{Buffer, Cpu, Matrix};

/// Most tokens that pass over a panel together. Their sums take 8 KiB of the L1 cache, and their
/// quantized activations stay in L2 from one panel to the next.
const TILE: usize = 64;
/// Runs of activations worth handing to another thread.
const RUNS_PER_TASK: usize = 512;

/// What a product does with the values already in its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Overwrites them.
    Replace,
    /// Adds to them: a residual connection.
    Add,
}

/// Scratch for matrix products.
pub struct Linear {
    /// `[columns / RUN][tokens]`
    quantized: Buffer<Activations>,
}

impl Linear {
    /// Makes room for inputs of up to this size.
    pub fn new(tokens: usize, columns: usize) -> io::Result<Self> {
        Ok(Self { quantized: Buffer::zeroed(tokens * (columns / RUN))? })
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
        let input = self.prepare(cpu, x, parts);
        let width: usize = parts.iter().map(|part| part.shape().rows).sum();
        let panels = parts.iter().map(|part| part.shape().panels()).sum();
        assert_eq!(out.len(), input.tokens * width);

        let (isa, out) = (cpu.isa, Disjoint::new(out));
        for_tiles(cpu, input.tokens, panels, |tokens, panel| {
            let (matrix, panel, columns) = locate(parts, panel);
            with_product(isa, matrix, panel, &input, tokens.clone(), |sums| {
                dispatch!(isa, |_| for (token, sums) in tokens.zip(sums) {
                    let row = token * width;
                    // SAFETY: only this task has these tokens' outputs from this panel.
                    let out = unsafe { out.slice(row + columns.start..row + columns.end) };
                    match (write, out.first_chunk_mut()) {
                        (Write::Replace, Some(out)) => *out = *sums,
                        (Write::Replace, None) => out.copy_from_slice(&sums[..columns.len()]),
                        (Write::Add, _) => {
                            (0..out.len().min(PANEL)).for_each(|i| out[i] += sums[i])
                        }
                    }
                });
            });
        });
    }

    /// Computes `silu(gate * x) * (up * x)` for each row of `x`.
    pub fn gated(&mut self, cpu: &mut Cpu, x: &[f32], pair: &[Matrix; 2], out: &mut [f32]) {
        let input = self.prepare(cpu, x, pair);
        let [gate, up] = pair;
        let width = gate.shape().rows;
        assert!(up.shape().rows == width && out.len() == input.tokens * width);

        let (isa, out) = (cpu.isa, Disjoint::new(out));
        for_tiles(cpu, input.tokens, gate.shape().panels(), |tokens, panel| {
            let (_, _, columns) = locate(pair, panel);
            with_product(isa, gate, panel, &input, tokens.clone(), |gates| {
                with_product(isa, up, panel, &input, tokens.clone(), |ups| {
                    dispatch!(isa, |_| {
                        for (up, &gate) in
                            ups.as_flattened_mut().iter_mut().zip(gates.as_flattened())
                        {
                            *up *= silu(gate);
                        }
                    });
                    for (token, values) in tokens.zip(ups) {
                        let row = token * width;
                        // SAFETY: only this task has these tokens' outputs from this panel.
                        let out = unsafe { out.slice(row + columns.start..row + columns.end) };
                        out.copy_from_slice(&values[..columns.len()]);
                    }
                });
            });
        });
    }

    /// Quantizes `x`, if any of the matrices wants that.
    fn prepare<'a>(&'a mut self, cpu: &mut Cpu, x: &'a [f32], matrices: &[Matrix]) -> Input<'a> {
        let columns = matrices[0].shape().columns;
        assert!(
            x.len().is_multiple_of(columns)
                && matrices.iter().all(|m| m.shape().columns == columns)
        );
        let tokens = x.len() / columns;
        if tokens > 0 && matrices.iter().any(|matrix| matrix.shape().format.is_quantized()) {
            let (isa, runs) = (cpu.isa, RUNS_PER_TASK.div_ceil(tokens).max(4));
            let x = x.as_chunks::<RUN>().0;
            cpu.pool.for_chunks(&mut self.quantized[..x.len()], runs * tokens, |task, out| {
                dispatch!(isa, |_| for token in 0..tokens {
                    let x = &x[token * columns / RUN + task * runs..];
                    for (out, x) in out[token..].iter_mut().step_by(tokens).zip(x) {
                        *out = Activations::new(x);
                    }
                });
            });
        }
        Input { floats: x, quantized: &self.quantized, tokens, columns }
    }
}

/// Calls `work(tokens, panel)` for every panel, one tile of tokens after another.
fn for_tiles(
    cpu: &mut Cpu,
    tokens: usize,
    panels: usize,
    work: impl Fn(Range<usize>, usize) + Sync,
) {
    let tiles = tokens.div_ceil(TILE);
    cpu.pool.run(tiles * panels, |task, _| {
        let tile = task / panels;
        work(tile * tokens / tiles..(tile + 1) * tokens / tiles, task % panels);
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

/// Hands `finish` the product of one panel with `tokens`.
fn with_product(
    isa: Isa,
    matrix: &Matrix,
    panel: usize,
    input: &Input<'_>,
    tokens: Range<usize>,
    finish: impl FnOnce(&mut [[f32; PANEL]]),
) {
    #[repr(align(64))]
    struct Sums<const TOKENS: usize>([[f32; PANEL]; TOKENS]);

    // A decode step shouldn't pay for filling a whole tile.
    let (mut few, mut many);
    let sums = if tokens.len() <= 4 {
        few = Sums([matrix.bias(panel); 4]);
        &mut few.0[..tokens.len()]
    } else {
        many = Sums([matrix.bias(panel); TILE]);
        &mut many.0[..tokens.len()]
    };
    matrix.shape().format.multiply(isa, matrix.panel(panel), input, tokens.start, sums);
    finish(sums);
}
