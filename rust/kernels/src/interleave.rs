//! Transposes rows as a file stores them into a panel, and reads a row back.
//!
//! In a panel, each element of a row is followed by the same element of the other 31 rows. An
//! element is a 4-byte word, or one of a format's [narrow fields](Block::NARROW_FIELDS). A BF16
//! row with an odd number of weights gets a zero to fill its last word.

use std::array::from_fn;
use std::ops::Range;

use crate::block::Block;
use crate::panel::PANEL;
use crate::simd::{Simd, prefetch, unroll};

/// The bytes of each row that one [`Simd::transpose_words`] moves: four words.
const QUAD: usize = 16;

/// Calls `visit(bytes, element_size)` for each narrow field of a block, and for each stretch of
/// words between them.
#[inline(always)]
fn for_fields<B: Block>(block_bytes: usize, mut visit: impl FnMut(Range<usize>, usize)) {
    let mut offset = 0;
    unroll!(B::NARROW_FIELDS.len(), |index| {
        let (at, size) = B::NARROW_FIELDS[index];
        visit(offset..at, 4);
        visit(at..at + size, size);
        offset = at + size;
    });
    visit(offset..block_bytes, 4);
}

/// The size of an element in a format whose block is one weight.
pub(crate) const fn dense_element<B: Block>() -> usize {
    if B::NARROW_FIELDS.is_empty() { 4 } else { B::BYTES }
}

/// Fills `panel` from up to 32 `rows` of `row_bytes` each. The last of them stands in for any that
/// are missing. `block_bytes` is that of `B`, or of a format that has the same narrow fields.
#[inline(always)]
pub(crate) fn interleave<S: Simd, B: Block>(
    simd: S,
    block_bytes: usize,
    rows: &[u8],
    row_bytes: usize,
    panel: &mut [u8],
) {
    let element = dense_element::<B>();
    let last = rows.len() / row_bytes - 1;
    // Dense formats are taken several weights at a time.
    let step = if B::WEIGHTS == 1 { 2 * QUAD } else { block_bytes };
    let whole = row_bytes - row_bytes % step;
    for first in (0..PANEL).step_by(S::LANES) {
        let strip: [&[u8]; 16] =
            from_fn(|lane| &rows[last.min(first + lane % S::LANES) * row_bytes..][..row_bytes]);
        let prefetch_from = rows.as_ptr().wrapping_add((first + S::LANES) * row_bytes);
        for (index, out) in panel[..whole * PANEL].chunks_exact_mut(step * PANEL).enumerate() {
            let start = index * step;
            for line in 0..(step * S::LANES).div_ceil(64) {
                prefetch(prefetch_from.wrapping_add(start * S::LANES + 64 * line));
            }
            let blocks: [&[u8]; 16] = from_fn(|lane| &strip[lane % S::LANES][start..start + step]);
            if const { B::WEIGHTS == 1 } {
                transpose(simd, &blocks, 0..step, element, first, out);
            } else {
                for_fields::<B>(
                    block_bytes,
                    #[inline(always)]
                    |field, element| transpose(simd, &blocks, field, element, first, out),
                );
            }
        }
        if const { B::WEIGHTS == 1 } {
            let end = row_bytes - row_bytes % element;
            transpose(simd, &strip, whole..end, element, first, panel);
            for lane in 0..if end < row_bytes { S::LANES } else { 0 } {
                let word = [strip[lane][end], strip[lane][end + 1], 0, 0];
                panel[end * PANEL + 4 * (first + lane)..][..4].copy_from_slice(&word);
            }
        }
    }
}

/// Interleaves the bytes `field` of one vector of rows, the first of which is row `first` of the
/// panel. `element` is the size of an element in bytes.
#[inline(always)]
fn transpose<S: Simd>(
    simd: S,
    rows: &[&[u8]; 16],
    field: Range<usize>,
    element: usize,
    first: usize,
    out: &mut [u8],
) {
    if field.len() < QUAD {
        for index in 0..field.len() / element {
            let at = field.start + index * element;
            let out = &mut out[at * PANEL + first * element..][..S::LANES * element];
            for lane in 0..S::LANES {
                out[lane * element..][..element].copy_from_slice(&rows[lane][at..at + element]);
            }
        }
        return;
    }
    for index in 0..field.len().div_ceil(QUAD) {
        // The last quad may overlap the one before it.
        let start = (field.start + index * QUAD).min(field.end - QUAD);
        let words = simd.transpose_words(
            #[inline(always)]
            |lane| &rows[lane][start..start + QUAD],
        );
        for (index, word) in words.into_iter().enumerate() {
            let out = &mut out[(start + 4 * index) * PANEL + first * element..];
            if element == 4 {
                simd.store_int(word, out);
            } else {
                simd.store_u16(simd.field(word, 0, 0xffff), out);
                simd.store_u16(simd.shr(word, 16), &mut out[2 * PANEL..]);
            }
        }
    }
}

/// Reads one row back out of some blocks of a panel.
pub(crate) fn gather<B: Block>(panel: &[u8], row: usize, out: &mut [u8]) {
    if B::WEIGHTS == 1 {
        let element = dense_element::<B>();
        for (elements, out) in panel.chunks_exact(element * PANEL).zip(out.chunks_mut(element)) {
            out.copy_from_slice(&elements[row * element..][..out.len()]);
        }
        return;
    }
    for (blocks, out) in panel.chunks_exact(B::BYTES * PANEL).zip(out.chunks_exact_mut(B::BYTES)) {
        for_fields::<B>(B::BYTES, |field, element| {
            for at in field.step_by(element) {
                out[at..][..element]
                    .copy_from_slice(&blocks[at * PANEL + row * element..][..element]);
            }
        });
    }
}
