//! Q5_0: an F16 scale, a word with each code's fifth bit, then nibbles as in Q4_0. Zero is 16.
//!
//! Q4_K_M files use it for rows that aren't a multiple of 256 long.

use super::bytes::{nibble, read_half, write_half};
use super::fit;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q5_0;

impl Block for Q5_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 22;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = read_half(block);
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * (f32::from(code(&block[2..], i)) - 16.0);
        }
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        let scale = write_half(fit::symmetric_scale::<32>(&weights.as_chunks().0[0], 16.0), block);
        for (i, &weight) in weights.iter().enumerate() {
            put_code(&mut block[2..], i, fit::symmetric_code(weight, scale, 16.0));
        }
    });
}

impl Quantized for Q5_0 {
    const BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        Run::new(
            block.simd,
            block.half(0),
            #[inline(always)]
            |i| codes(block, 2, i),
        )
    }
}

/// The `i`th code of a word of fifth bits and the nibbles after it.
pub(super) fn code(bytes: &[u8], i: usize) -> u8 {
    (bytes[i / 8] >> (i % 8) & 1) << 4 | nibble(&bytes[4..], i)
}

pub(super) fn put_code(bytes: &mut [u8], i: usize, code: u8) {
    bytes[i / 8] |= (code >> 4) << (i % 8);
    bytes[4 + i % 16] |= (code & 15) << (4 * (i / 16));
}

/// The `i`th four 5-bit codes, in a block whose word of fifth bits is at byte `at`.
#[inline(always)]
pub(super) fn codes<S: Simd>(block: Lanes<'_, S>, at: usize, i: usize) -> S::I {
    /// Four bits, each moved to bit 4 of a byte. Every byte of a word looks up one of them.
    const SET: [u8; 16] = [0, 16, 16, 0, 16, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0];
    let simd = block.simd;
    let byte = simd.broadcast_byte(block.word(at), i / 2);
    let bits = simd.field(byte, i % 2 * 4, 0x0804_0201);
    simd.xor(block.split_nibbles(at + 4, i), simd.lookup(&SET, bits))
}
