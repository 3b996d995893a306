//! Divides a matmul into tasks. One task multiplies a panel of weights by a tile of input rows, or
//! if those would be too few for the threads, one segment of the panel's columns (split-K).

use std::io;
use std::ops::Range;

use super::inputs::{InputWriter, Inputs, TILE, Tile};
use super::operands::{Epilogue, GroupedMatmul, Write, gate};
use crate::panel::{PANEL, SEGMENT};
use crate::pool::{Disjoint, TASKS_PER_THREAD};
use crate::prefetch::Prefetch;
use crate::simd::{Isa, Simd, dispatch};
use crate::{Buffer, Cpu, Matrix};

/// The most rows of a tile whose matmul is split. It bounds the memory for partial sums.
const SPLIT_ROWS: usize = 16;

type Sums = [f32; PANEL];

/// The scratch of a matmul's tasks.
pub(super) struct Tasks {
    /// Three tiles for each thread: a panel's sums, a second matrix's, and a segment's.
    sums: Buffer<Sums>,
    /// A panel for each thread, for matrices that are read from their file.
    panels: Buffer<u8>,
    /// `[task][matrix][segment][row]`, when a matmul is split.
    partials: Buffer<Sums>,
}

/// The panel and the tile of one task.
struct Task<'a> {
    tile: &'a Tile,
    /// The matrix, and for a gate also the one that it multiplies.
    matrices: &'a [Matrix],
    panel: usize,
    /// The columns of the output that it writes.
    written: Range<usize>,
}

impl Tasks {
    /// Reserves scratch for matrices of up to so many `columns`, whose panels may need `panel_bytes`.
    pub fn new(columns: usize, panel_bytes: usize, threads: usize) -> io::Result<Self> {
        let partials = TASKS_PER_THREAD * threads * 2 * columns.div_ceil(SEGMENT) * SPLIT_ROWS;
        Ok(Self {
            sums: Buffer::zeroed(threads * 3 * TILE)?,
            panels: Buffer::zeroed(threads * panel_bytes)?,
            partials: Buffer::zeroed(partials)?,
        })
    }

    /// Multiplies the tiles of `inputs` into `out`, or if that is given, into `rounded` instead.
    ///
    /// # Safety
    /// No two rows of the tiles may have outputs that overlap.
    pub unsafe fn run(
        &mut self,
        cpu: &mut Cpu,
        matmul: &GroupedMatmul<'_>,
        inputs: &Inputs,
        out: &mut [f32],
        rounded: Option<&InputWriter<'_>>,
    ) {
        let (isa, threads, tiles) = (cpu.isa, cpu.pool.threads(), &inputs.tiles);
        let outputs = matmul.epilogue.outputs(&matmul.matrices[..matmul.parts]);
        let all_panels = outputs.iter().map(|part| part.shape().panels()).sum();
        let panels = matmul.only_panels.map_or(all_panels, <[_]>::len);
        let task = |index: usize| Task::locate(matmul, &tiles[index / panels], index % panels);
        let (tasks, segments) =
            (tiles.len() * panels, outputs[0].shape().columns.div_ceil(SEGMENT));
        let multiply = |task: &Task<'_>, matrix: &Matrix, panel: &[u8], segment, sums: &mut _| {
            let input = inputs.get(matmul, task.tile, matrix.segment(task.panel, segment));
            matrix.shape().format.multiply(isa, panel, &input, sums);
        };

        let is_small = |tile: &Tile| {
            let is_packed = matmul.parts_of(&tile.group).iter().all(|it| it.scratch_bytes() == 0);
            tile.group.rows <= SPLIT_ROWS && is_packed
        };
        let split = (segments > 1 && threads > 1 && tasks < TASKS_PER_THREAD * threads)
            && tiles.iter().all(is_small);
        let rows = if split { tiles.iter().map(|it| it.group.rows).max().unwrap_or(0) } else { 0 };
        let matrices = if matches!(matmul.epilogue, Epilogue::Gate(_)) { 2 } else { 1 };
        if split {
            let partials = &mut self.partials[..tasks * matrices * segments * rows];
            cpu.pool.for_chunks(partials, rows.max(1), |index, sums| {
                let task = task(index / segments / matrices);
                let matrix = &task.matrices[index / segments % matrices];
                let panel = matrix.panel(isa, task.panel, &mut []);
                multiply(&task, matrix, panel, index % segments, &mut sums[..task.tile.group.rows]);
            });
        }

        let (panel_bytes, partials) = (self.panels.len() / threads, &self.partials);
        let (sums, scratch) = (Disjoint::new(&mut self.sums), Disjoint::new(&mut self.panels));
        let out = Disjoint::new(out);
        cpu.pool.run(tasks, |index, thread| {
            let task = task(index);
            // SAFETY: a thread runs one task at a time, and these parts are the thread's own.
            let (sums, scratch) = unsafe {
                let sums = sums.slice(thread * 3 * TILE..(thread + 1) * 3 * TILE);
                (sums, scratch.slice(thread * panel_bytes..(thread + 1) * panel_bytes))
            };
            let count = task.tile.group.rows;
            let output = |row: usize| {
                let start = task.tile.group.starts[1] + row * matmul.strides[1];
                // SAFETY: only this task has these rows' outputs from this panel, one at a time.
                unsafe { out.slice(start + task.written.start..start + task.written.end) }
            };
            if rounded.is_none() {
                // The rows lie too far apart for the hardware to see them coming.
                (0..count).for_each(|row| Prefetch::of(bytemuck::cast_slice(output(row))).step(2));
            }
            let (addend, totals) = sums.split_at_mut(count);
            for (which, (matrix, total)) in
                task.matrices.iter().zip(totals.chunks_exact_mut(count)).enumerate()
            {
                let panel = matrix.panel(isa, task.panel, scratch);
                for segment in 0..segments {
                    let sums = if segment == 0 { &mut *total } else { &mut *addend };
                    if split {
                        let at = ((index * matrices + which) * segments + segment) * rows;
                        sums.copy_from_slice(&partials[at..][..count]);
                    } else {
                        multiply(&task, matrix, panel, segment, sums);
                    }
                    if segment > 0 {
                        add(isa, addend.iter(), total);
                    }
                }
                if let Some(bias) = matrix.bias(task.panel) {
                    add(isa, std::iter::repeat(bias), total);
                }
            }
            let (first, second) = totals[..2 * count].split_at_mut(count);
            let (results, write) = match matmul.epilogue {
                Epilogue::Store(write) => (first, write),
                Epilogue::Gate(activation) => {
                    gate(isa, activation, first.as_flattened(), second.as_flattened_mut());
                    (second, Write::Replace)
                }
                Epilogue::Activate(activation) => {
                    activation.apply(isa, first.as_flattened_mut());
                    (first, Write::Replace)
                }
            };
            if let Some(rounded) = rounded {
                // SAFETY: only this task has this panel of this tile.
                return unsafe { rounded.write(task.tile, task.panel, 0, results) };
            }
            dispatch!(isa, |simd| for (row, results) in results.iter().enumerate() {
                store(simd, results, output(row), write);
            });
        });
    }
}

impl<'a> Task<'a> {
    /// Finds the `index`th of a tile's wanted panels, which are counted across its matrices.
    fn locate(matmul: &'a GroupedMatmul<'_>, tile: &'a Tile, index: usize) -> Self {
        let parts = matmul.parts_of(&tile.group);
        let mut panel = matmul.only_panels.map_or(index, |wanted| wanted[index] as usize);
        let mut start = 0;
        for part in matmul.epilogue.outputs(parts) {
            let shape = part.shape();
            if panel < shape.panels() {
                let written = start + panel * PANEL..start + shape.rows.min((panel + 1) * PANEL);
                assert!(written.end <= matmul.strides[1]);
                let matrices = match matmul.epilogue {
                    Epilogue::Store(_) | Epilogue::Activate(_) => std::slice::from_ref(part),
                    Epilogue::Gate(_) => parts,
                };
                return Self { tile, matrices, panel, written };
            }
            panel -= shape.panels();
            start += shape.rows;
        }
        panic!("a wanted panel is beyond the last")
    }
}

fn add<'a>(isa: Isa, addends: impl Iterator<Item = &'a Sums>, totals: &mut [Sums]) {
    dispatch!(isa, |simd| for (total, addend) in totals.iter_mut().zip(addends) {
        store(simd, addend, total, Write::Add);
    });
}

/// Writes as many results as `out` has room for. Only a matrix's last panel has fewer than all.
#[inline(always)]
fn store<S: Simd>(simd: S, results: &Sums, out: &mut [f32], write: Write) {
    let Some(out) = out.first_chunk_mut::<PANEL>() else {
        for (out, result) in out.iter_mut().zip(results) {
            *out = if write == Write::Add { *out + result } else { *result };
        }
        return;
    };
    for (out, results) in out.chunks_exact_mut(S::LANES).zip(results.chunks_exact(S::LANES)) {
        let results = simd.load(results);
        simd.store(
            if write == Write::Add { simd.add(simd.load(out), results) } else { results },
            out,
        );
    }
}
