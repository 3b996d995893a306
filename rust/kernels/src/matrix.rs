//! Weight matrices, rearranged so that a vector load reads the same field of many rows.
//!
//! Rows are grouped in panels of 32, which are [interleaved](crate::interleave). This is a pure
//! transposition: it takes the memory that the file does, and is the same on every machine. It is
//! done once at load, or for a matrix that stays in its file, each time a panel is used.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::panel::PANEL;
use crate::{Buffer, Cpu, Format, Isa};

/// The format and size of a matrix that maps `columns` inputs to `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// How the weights are stored.
    pub format: Format,
    /// Outputs.
    pub rows: usize,
    /// Inputs: a multiple of the format's block.
    pub columns: usize,
}

impl Shape {
    /// The size of one row in a file.
    pub fn row_bytes(self) -> usize {
        self.columns / self.format.block_weights() * self.format.block_bytes()
    }

    /// The size of all rows in a file.
    pub fn bytes(self) -> usize {
        self.rows * self.row_bytes()
    }

    pub(crate) fn panels(self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    fn panel_bytes(self) -> usize {
        self.row_bytes() * PANEL
    }
}

/// Immutable weights, ready to multiply. Clones share their memory.
#[derive(Clone)]
pub struct Matrix {
    shape: Shape,
    storage: Storage,
    bias: Option<Arc<[f32]>>,
}

/// Bytes that the matrix doesn't own, such as a mapped file.
pub type Shared = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
enum Storage {
    /// Interleaved panels, which start at this offset of a [`Packer`]'s arena.
    Panels(Arc<Buffer<u8>>, usize),
    /// Rows in the file's own layout, interleaved each time a panel is used.
    Rows(Shared),
}

impl Matrix {
    /// Makes a matrix that reads `rows` in place, in the file's own layout.
    pub fn borrowed(shape: Shape, rows: Shared) -> Self {
        assert_eq!((*rows).as_ref().len(), shape.bytes());
        Self { shape, storage: Storage::Rows(rows), bias: None }
    }

    /// The matrix's format and size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Returns the same weights, with `bias` added to every output row.
    pub fn with_bias(self, bias: &[f32]) -> Self {
        assert_eq!(bias.len(), self.shape.rows);
        let mut padded = bias.to_vec();
        padded.resize(self.shape.panels() * PANEL, 0.0);
        Self { bias: Some(padded.into()), ..self }
    }

    /// Dequantizes one row: an embedding.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let Shape { format, rows, columns } = self.shape;
        assert!(row < rows && out.len() == columns);
        let panel = match &self.storage {
            Storage::Panels(arena, start) => {
                &arena[start + row / PANEL * self.shape.panel_bytes()..][..self.shape.panel_bytes()]
            }
            Storage::Rows(bytes) => {
                let size = self.shape.row_bytes();
                return format.dequantize(&(**bytes).as_ref()[row * size..][..size], out);
            }
        };
        // Whole blocks go through a buffer on the stack, as many at a time as fit.
        let mut buffer = [0; 1024];
        let blocks = buffer.len() / format.block_bytes();
        let pieces = panel.chunks(blocks * format.block_bytes() * PANEL);
        for (piece, out) in pieces.zip(out.chunks_mut(blocks * format.block_weights())) {
            let bytes = &mut buffer[..piece.len() / PANEL];
            format.gather(piece, row % PANEL, bytes);
            format.dequantize(bytes, out);
        }
    }

    /// The scratch that [`Self::panel`] needs.
    pub(crate) fn scratch_bytes(&self) -> usize {
        if matches!(self.storage, Storage::Rows(_)) { self.shape.panel_bytes() } else { 0 }
    }

    pub(crate) fn panel<'a>(&'a self, isa: Isa, index: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let bytes = self.shape.panel_bytes();
        match &self.storage {
            Storage::Panels(arena, start) => &arena[start + index * bytes..][..bytes],
            Storage::Rows(rows) => {
                let rows = &(**rows).as_ref()[index * bytes..];
                self.shape.format.interleave(
                    isa,
                    &rows[..bytes.min(rows.len())],
                    &mut scratch[..bytes],
                );
                &scratch[..bytes]
            }
        }
    }

    pub(crate) fn bias(&self, panel: usize) -> [f32; PANEL] {
        self.bias.as_ref().map_or([0.0; PANEL], |bias| bias.as_chunks().0[panel])
    }
}

/// Packs a model's matrices into one allocation, so that small ones get huge pages too.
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
        let mut end = 0;
        let place = |shape: Shape| {
            assert!(
                shape.columns > 0 && shape.columns.is_multiple_of(shape.format.block_weights())
            );
            let start = end;
            end = (end + shape.panels() * shape.panel_bytes()).next_multiple_of(64);
            (shape, start..end)
        };
        let slots = shapes.into_iter().map(place).collect();
        Ok(Self { arena: Buffer::huge(end)?, slots, touched: 0 })
    }

    /// Keeps the matrices in memory, and out of swap.
    pub fn lock(&self) -> io::Result<()> {
        if self.arena.is_empty() { Ok(()) } else { self.arena.lock() }
    }

    /// Copies in whole `rows`, as a file stores them, starting at `first_row` of a matrix.
    pub fn write(&mut self, cpu: &mut Cpu, matrix: usize, first_row: usize, rows: &[u8]) {
        let (shape, range) = self.slots[matrix].clone();
        assert!(first_row.is_multiple_of(PANEL) && rows.len().is_multiple_of(shape.row_bytes()));
        let size = shape.panel_bytes();
        let start = range.start + first_row * shape.row_bytes();
        self.touch(cpu, start + rows.len().next_multiple_of(size));
        let panels = &mut self.arena[start..range.end];
        let isa = cpu.isa;
        cpu.pool.for_chunks(
            &mut panels[..rows.len().next_multiple_of(size)],
            size,
            |index, panel| {
                shape.format.interleave(
                    isa,
                    &rows[index * size..rows.len().min((index + 1) * size)],
                    panel,
                );
            },
        );
    }

    /// Faults in the arena up to `end`, each huge page from a single thread. Threads that fault on
    /// the same huge page would each have the system zero it, which is most of a load's time.
    fn touch(&mut self, cpu: &mut Cpu, end: usize) {
        const HUGE_PAGE: usize = 2 << 20;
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
        let arena = Arc::new(self.arena);
        let matrix = |(shape, range): (Shape, Range<usize>)| Matrix {
            shape,
            storage: Storage::Panels(Arc::clone(&arena), range.start),
            bias: None,
        };
        self.slots.into_iter().map(matrix).collect()
    }
}
