//! Reads weights a few rows at a time, so that a load never holds much of a model's file.

use std::ops::Range;
use std::sync::OnceLock;

use rushlight_kernels::{Buffer, Format, Pool, Shape};

use crate::allocate::try_zeros;
use crate::error::{Context, Result};
use crate::refuse;
use crate::weight::{Source, Weight};

/// A thread's share of a strip, which stays in its L2 cache between the read and the next step.
const BYTES_PER_THREAD: usize = 512 << 10;
/// The most in a strip, unless a few rows take more.
const MAX_STRIP_BYTES: usize = 8 << 20;
/// Less than this isn't worth a system call of its own.
const MIN_READ_BYTES: usize = 64 << 10;
/// Rows that are a file's columns take a system call for each of their own columns, however few.
const MIN_REPACKED_ROWS: usize = 128;
/// Weights that one thread converts at a time.
const CONVERTED_WEIGHTS: usize = 1 << 16;

/// Reads strips of rows into one buffer. It uses positioned reads, so a file that is cut or
/// rewritten meanwhile gives an error, where a mapping would give a signal or a mixed model.
#[derive(Default)]
pub struct StripReader {
    buffer: Option<Buffer<u8>>,
}

impl Weight {
    /// Cuts the rows into strips for a pool to read in `format`, in multiples of `step` rows.
    pub fn strips(
        &self,
        step: usize,
        format: Format,
        pool: &Pool,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, row_bytes) = (self.shape.rows, self.shape.row_bytes());
        let bytes = match self.source {
            Source::Stored(_) if format == self.shape.format => {
                MAX_STRIP_BYTES.min(pool.threads() * BYTES_PER_THREAD.max(step * row_bytes))
            }
            // Converting is bound by arithmetic, and longer strips keep the threads busier.
            _ => MAX_STRIP_BYTES,
        };
        let count = bytes.div_ceil(row_bytes).next_multiple_of(step);
        (0..rows).step_by(count).map(move |first| first..rows.min(first + count))
    }
}

impl StripReader {
    /// Some rows of a weight in `format`, as its files had them when they were opened.
    pub fn read(
        &mut self,
        weight: &Weight,
        rows: Range<usize>,
        format: Format,
        pool: &mut Pool,
    ) -> Result<&[u8]> {
        let row_bytes = Shape { format, ..weight.shape }.row_bytes();
        let (out, start) = (self.room(rows.len() * row_bytes)?, rows.start * row_bytes);
        let read = match &weight.source {
            Source::Stored(extent) if format == weight.shape.format => {
                let size = out.len().div_ceil(pool.threads()).max(MIN_READ_BYTES);
                try_for_chunks(pool, out, size, |index, out| {
                    extent.read_at(start + index * size, out).context(extent.path().display())
                })
            }
            Source::Memory(bytes) if format == weight.shape.format => {
                out.copy_from_slice(&bytes[start..][..out.len()]);
                Ok(())
            }
            Source::Repacked(_, repack) => {
                let own_row = weight.shape.row_bytes();
                let step = rows.len().div_ceil(pool.threads()).max(MIN_REPACKED_ROWS);
                let fill = |out: &mut [u8], pool: &mut Pool| {
                    try_for_chunks(pool, out, step * own_row, |index, out| {
                        repack(rows.start + index * step, out)
                    })
                };
                if format == weight.shape.format {
                    fill(out, pool)
                } else {
                    // Converting takes a few rows at a time, which would be slow to gather.
                    let mut bytes = try_zeros(rows.len() * own_row)?;
                    fill(&mut bytes, pool).and_then(|()| {
                        let shape = Shape { rows: rows.len(), ..weight.shape };
                        let source = Source::Memory(bytes.into());
                        convert(
                            &Weight::new(weight.name.clone(), shape, source),
                            0,
                            format,
                            out,
                            pool,
                        )
                    })
                }
            }
            _ => convert(weight, rows.start, format, out, pool),
        };
        // A change to the file explains any other failure, so it is reported first.
        weight.check_unchanged().and(read)?;
        Ok(out)
    }

    fn room(&mut self, len: usize) -> Result<&mut [u8]> {
        // The pages of a buffer cost nothing until they are used.
        let buffer = match self.buffer.take().filter(|buffer| buffer.len() >= len) {
            Some(buffer) => buffer,
            None => Buffer::zeroed(len.max(MAX_STRIP_BYTES))
                .context(format_args!("no memory for {len} bytes of weights"))?,
        };
        Ok(&mut self.buffer.insert(buffer)[..len])
    }
}

/// Fills `out` with the rows from `first` on, encoded anew in `format`.
fn convert(
    weight: &Weight,
    first: usize,
    format: Format,
    out: &mut [u8],
    pool: &mut Pool,
) -> Result<()> {
    let shape = Shape { format, ..weight.shape };
    let (row_bytes, step) = (shape.row_bytes(), CONVERTED_WEIGHTS.div_ceil(shape.columns));
    try_for_chunks(pool, out, step * row_bytes, |index, out| {
        let mut values = try_zeros(out.len() / row_bytes * shape.columns)?;
        weight.decode(first + index * step, &mut values)?;
        if !values.iter().all(|value| value.is_finite()) {
            refuse!("tensor {} holds NaN or infinity; the file is damaged", weight.name);
        }
        format.quantize(&values, out);
        Ok(())
    })
}

/// [`Pool::for_chunks`] for work that may fail. It returns the first error.
fn try_for_chunks(
    pool: &mut Pool,
    data: &mut [u8],
    size: usize,
    work: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    pool.for_chunks(data, size, |index, chunk| {
        if let Err(error) = work(index, chunk) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
