//! Writes matrices as a GGUF file with no metadata, front to back.

use std::io::{self, Write};

use rushlight_kernels::Shape;

use super::gguf::{DEFAULT_ALIGNMENT, MAGIC};

/// Writes the header. Each matrix's bytes follow in order, and after each its [`padding`].
pub(crate) fn write_header(out: &mut impl Write, matrices: &[(&str, Shape)]) -> io::Result<()> {
    let long = |n: usize| (n as u64).to_le_bytes();
    let mut header = [&MAGIC[..], &3_u32.to_le_bytes(), &long(matrices.len()), &long(0)].concat();
    let mut offset = 0;
    for &(name, shape) in matrices {
        header.extend(long(name.len()));
        header.extend(name.as_bytes());
        header.extend(2_u32.to_le_bytes());
        header.extend(long(shape.columns));
        header.extend(long(shape.rows));
        header.extend((shape.format as u32).to_le_bytes());
        header.extend(long(offset));
        offset += shape.bytes() + padding(shape.bytes()).len();
    }
    header.extend(padding(header.len()));
    out.write_all(&header)
}

/// The zeroes that follow `len` bytes.
pub(crate) fn padding(len: usize) -> &'static [u8] {
    &[0; DEFAULT_ALIGNMENT][..len.next_multiple_of(DEFAULT_ALIGNMENT) - len]
}
