//! Q5_0: an F16 scale, a word with each code's fifth bit, then nibbles as in Q4_0. Zero is 16.
//!
//! Q4_K_M files use it for rows that aren't a multiple of 256 long.

use super::{Block, fit, read_half, write_half};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q5_0;

impl Block for Q5_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 22;
    const HALVES: &[usize] = &[0];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = read_half(block);
        for (i, weight) in weights.iter_mut().enumerate() {
            let low = block[6 + i % 16] >> (4 * (i / 16)) & 15;
            let high = block[2 + i / 8] >> (i % 8) & 1;
            *weight = scale * (f32::from(high << 4 | low) - 16.0);
        }
    }

    fn encode(weights: &[f32], block: &mut [u8]) {
        let scale = write_half(fit::centred::<32>(&weights.as_chunks().0[0], 16.0), block);
        for (i, &weight) in weights.iter().enumerate() {
            let code = fit::centred_code(weight, scale, 16.0);
            block[6 + i % 16] |= (code & 15) << (4 * (i / 16));
            block[2 + i / 8] |= (code >> 4) << (i % 8);
        }
    }
}

impl Quantized for Q5_0 {
    const BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        let simd = block.simd;
        Run::new(
            simd,
            block.half(0),
            #[inline(always)]
            |i| {
                // Four copies of the four bits, 7 apart, put bit `j` at bit 4 of byte `j`.
                let bits = simd.shl(simd.field(block.word(2), 4 * i, 15), 4);
                let bits = simd.xor(bits, simd.shl(bits, 7));
                let high = simd.field(simd.xor(bits, simd.shl(bits, 14)), 0, 0x1010_1010);
                simd.xor(block.nibbles(6 + 4 * (i % 4), i / 4), high)
            },
        )
    }
}
