//! Weight matrices, rearranged so that a vector load reads the same field of many rows.
//!
//! Rows are grouped in panels of 32, which are [interleaved](crate::interleave). This is a pure
//! transposition: it takes the memory that the file does, and is the same on every machine. It is
//! done once, into memory or into a file to map, or else each time a panel is used.

use std::ops::Range;
use std::sync::Arc;

use crate::panel::{PANEL, SEGMENT};
use crate::{Cpu, Format, Isa, Upcoming};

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

    pub(crate) fn panel_bytes(self) -> usize {
        self.format.panel_bytes(self.columns)
    }

    /// The size of all its panels, padded to a whole cache line.
    pub fn packed_bytes(self) -> usize {
        (self.panels() * self.panel_bytes()).next_multiple_of(64)
    }
}

impl Cpu {
    /// Transposes whole `rows` of a matrix of this shape, as a file stores them, into the panels at
    /// the start of `out`. Returns the bytes of those.
    pub fn pack(&mut self, shape: Shape, rows: &[u8], out: &mut [u8]) -> usize {
        let (isa, row_bytes, size) = (self.isa, shape.row_bytes(), shape.panel_bytes());
        assert!(rows.len().is_multiple_of(row_bytes));
        let len = rows.len().div_ceil(PANEL * row_bytes) * size;
        self.pool.for_chunks(&mut out[..len], size, |index, panel| {
            let rows = &rows[index * PANEL * row_bytes..];
            let rows = &rows[..rows.len().min(PANEL * row_bytes)];
            shape.format.interleave(isa, rows, row_bytes, panel);
        });
        len
    }
}

/// Immutable weights, ready to multiply. Clones share their memory.
#[derive(Clone)]
pub struct Matrix {
    shape: Shape,
    storage: Storage,
    bias: Option<Arc<[f32]>>,
    /// For each panel of a sparse matrix, the columns outside which all its weights are zero.
    nonzero: Option<Arc<[Range<usize>]>>,
}

/// Bytes that the matrix doesn't own, such as a mapped file.
pub type Shared = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
enum Storage {
    /// Interleaved panels, which start at this offset.
    Panels(Shared, usize),
    /// Rows in the file's own layout, interleaved each time a panel is used.
    Rows(Shared),
}

impl Matrix {
    /// Makes a matrix that reads `rows` in place, in the file's own layout.
    pub fn borrowed(shape: Shape, rows: Shared) -> Self {
        assert_eq!((*rows).as_ref().len(), shape.bytes());
        Self { shape, storage: Storage::Rows(rows), bias: None, nonzero: None }
    }

    /// Makes a matrix of the panels that [`Cpu::pack`] has left from `start` on in `memory`.
    pub fn packed(shape: Shape, memory: Shared, start: usize) -> Self {
        assert!(start + shape.packed_bytes() <= (*memory).as_ref().len());
        Self { shape, storage: Storage::Panels(memory, start), bias: None, nonzero: None }
    }

    /// Returns the same weights, whose matmuls skip the columns of zeros at both ends of each panel.
    /// That pays for a block-diagonal matrix. It has no effect unless the matrix is packed, in
    /// F16, and no wider than a segment.
    pub fn skipping_zeros(self) -> Self {
        let Shape { format, columns, .. } = self.shape;
        if format != Format::F16 || columns > SEGMENT || self.scratch_bytes() > 0 {
            return self;
        }
        let nonzero = |index| {
            let columns = self.panel(Isa::best(), index, &mut []).chunks(format.panel_bytes(1));
            let is_used = |column: &[u8]| column.iter().any(|&byte| byte != 0);
            let end = columns.clone().rposition(is_used).map_or(0, |last| last + 1);
            columns.take(end).position(is_used).unwrap_or(0)..end
        };
        Self { nonzero: Some((0..self.shape.panels()).map(nonzero).collect()), ..self }
    }

    /// The columns of a segment that a matmul with this panel has to go through.
    pub(crate) fn segment(&self, panel: usize, segment: usize) -> Range<usize> {
        match &self.nonzero {
            Some(nonzero) => nonzero[panel].clone(),
            None => segment * SEGMENT..self.shape.columns.min((segment + 1) * SEGMENT),
        }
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
            Storage::Panels(memory, start) => {
                let size = self.shape.panel_bytes();
                &(**memory).as_ref()[start + row / PANEL * size..][..size]
            }
            Storage::Rows(bytes) => {
                let size = self.shape.row_bytes();
                return format.dequantize_as_packed(&(**bytes).as_ref()[row * size..][..size], out);
            }
        };
        // Whole blocks go through a buffer on the stack, as many at a time as fit.
        let mut buffer = [0; 1024];
        let blocks = buffer.len() / format.block_bytes();
        let pieces = panel.chunks(blocks * format.block_bytes() * PANEL);
        for (piece, out) in pieces.zip(out.chunks_mut(blocks * format.block_weights())) {
            let bytes = &mut buffer[..out.len() / format.block_weights() * format.block_bytes()];
            format.gather(piece, row % PANEL, bytes);
            format.dequantize(bytes, out);
        }
    }

    fn address(&self) -> usize {
        match &self.storage {
            Storage::Panels(memory, start) => (**memory).as_ref()[*start..].as_ptr().addr(),
            Storage::Rows(rows) => (**rows).as_ref().as_ptr().addr(),
        }
    }

    /// The scratch that [`Self::panel`] needs.
    pub(crate) fn scratch_bytes(&self) -> usize {
        if matches!(self.storage, Storage::Rows(_)) { self.shape.panel_bytes() } else { 0 }
    }

    pub(crate) fn panel<'a>(&'a self, isa: Isa, index: usize, scratch: &'a mut [u8]) -> &'a [u8] {
        let bytes = self.shape.panel_bytes();
        match &self.storage {
            Storage::Panels(memory, start) => {
                &(**memory).as_ref()[start + index * bytes..][..bytes]
            }
            Storage::Rows(rows) => {
                let row_bytes = self.shape.row_bytes();
                let rows = &(**rows).as_ref()[index * PANEL * row_bytes..];
                let rows = &rows[..rows.len().min(PANEL * row_bytes)];
                self.shape.format.interleave(isa, rows, row_bytes, &mut scratch[..bytes]);
                &scratch[..bytes]
            }
        }
    }

    pub(crate) fn bias(&self, panel: usize) -> Option<&[f32; PANEL]> {
        self.bias.as_ref().map(|bias| &bias.as_chunks().0[panel])
    }
}

impl Upcoming {
    /// The weights of [`Linear::apply`](crate::Linear::apply), which are packed one after another.
    pub fn of_parts(parts: &[Matrix]) -> Self {
        let bytes = parts.iter().map(|part| part.shape.packed_bytes()).sum();
        Self { starts: [parts[0].address(), 0], bytes }
    }

    /// The weights of [`Linear::gated`](crate::Linear::gated).
    pub fn of_gated([gate, up]: &[Matrix; 2]) -> Self {
        Self { starts: [gate.address(), up.address()], bytes: gate.shape.packed_bytes() }
    }
}
