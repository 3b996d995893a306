//! The size of a panel: the rows of a weight matrix that are stored and multiplied together.

/// Rows in a panel. Each row takes one SIMD lane, so a panel is a whole number of vectors on every
/// instruction set, and with AVX-512 it is the two vectors that a matmul keeps in registers.
pub(crate) const PANEL: usize = 32;
/// How far ahead of its reads a matmul prefetches weights.
pub(crate) const PREFETCH_BYTES: usize = 4096;
