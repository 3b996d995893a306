//! Packs a model's matrices into one allocation, so that small ones get huge pages too.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::buffer::HUGE_PAGE;
use crate::panel::PANEL;
use crate::{Buffer, Cpu, Matrix, Nodes, Shape, Shared};

/// The memory of some matrices, while they are being written.
pub struct Packer {
    arena: Buffer<u8>,
    slots: Vec<(Shape, Range<usize>)>,
    /// The bytes at the start of the arena that have been faulted in.
    touched: usize,
}

impl Packer {
    /// [`Packer::write`] takes rows in multiples of this.
    pub const ROWS: usize = PANEL;

    /// Reserves memory for matrices of these shapes.
    pub fn new(shapes: impl IntoIterator<Item = Shape>) -> io::Result<Self> {
        let (slots, bytes) = lay_out(shapes);
        Ok(Self { arena: Buffer::huge(bytes)?, slots, touched: 0 })
    }

    /// The same, with each panel on the NUMA node of the thread that multiplies it in a decoding
    /// step. Each of `matmuls` is some consecutive matrices whose panels are the tasks of one job.
    pub fn on_nodes(
        shapes: impl IntoIterator<Item = Shape>,
        matmuls: impl Iterator<Item = Range<usize>>,
        nodes: &Nodes,
    ) -> io::Result<Self> {
        let (slots, bytes) = lay_out(shapes);
        let mut arena = Buffer::zeroed(bytes)?;
        let regions = matmuls.map(|it| slots[it.start].1.start..slots[it.end - 1].1.end);
        nodes.place(&mut arena, regions)?;
        Ok(Self { arena, slots, touched: bytes })
    }

    /// Keeps the matrices in memory, and out of swap.
    pub fn lock(&self) -> io::Result<()> {
        if self.arena.is_empty() { Ok(()) } else { self.arena.lock() }
    }

    /// Copies in whole `rows`, as a file stores them, starting at `first_row` of a matrix.
    pub fn write(&mut self, cpu: &mut Cpu, matrix: usize, first_row: usize, rows: &[u8]) {
        let (shape, range) = self.slots[matrix].clone();
        assert!(first_row.is_multiple_of(PANEL));
        let start = range.start + first_row / PANEL * shape.panel_bytes();
        let panels = (rows.len() / shape.row_bytes()).div_ceil(PANEL);
        self.touch(cpu, start + panels * shape.panel_bytes());
        cpu.pack(shape, rows, &mut self.arena[start..range.end]);
    }

    /// Faults in the arena up to `end`, each huge page from a single thread. Threads that fault on
    /// the same huge page would each have the system zero it, which is most of a load's time.
    fn touch(&mut self, cpu: &mut Cpu, end: usize) {
        if end > self.touched {
            let more = (end - self.touched).next_multiple_of(2 * cpu.pool.threads() * HUGE_PAGE);
            let end = self.arena.len().min(self.touched + more);
            let fresh = &mut self.arena[self.touched..end];
            cpu.pool.for_chunks(fresh, HUGE_PAGE, |_, page| page[0] = 0);
            self.touched = end;
        }
    }

    /// The matrices, in the order of their shapes.
    pub fn finish(self) -> Vec<Matrix> {
        let arena: Shared = Arc::new(self.arena);
        let matrix = |(shape, range): (Shape, Range<usize>)| {
            Matrix::packed(shape, Arc::clone(&arena), range.start)
        };
        self.slots.into_iter().map(matrix).collect()
    }
}

/// Each shape with its bytes in an arena, and the size of that.
fn lay_out(shapes: impl IntoIterator<Item = Shape>) -> (Vec<(Shape, Range<usize>)>, usize) {
    let mut end = 0;
    let place = |shape: Shape| {
        assert!(shape.columns > 0 && shape.columns.is_multiple_of(shape.format.block_weights()));
        end += shape.packed_bytes();
        (shape, end - shape.packed_bytes()..end)
    };
    (shapes.into_iter().map(place).collect(), end)
}
