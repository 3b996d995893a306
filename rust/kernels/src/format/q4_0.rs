//! Q4_0: an F16 scale, then 16 bytes. Their low nibbles are the first 16 codes, and zero is 8.

use super::bytes::{nibble, read_half, write_half};
use super::fit;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q4_0;

impl Block for Q4_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 18;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = read_half(block);
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * (f32::from(nibble(&block[2..], i)) - 8.0);
        }
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        let scale = write_half(fit::symmetric_scale::<32>(&weights.as_chunks().0[0], 8.0), block);
        for (i, &weight) in weights.iter().enumerate() {
            block[2 + i % 16] |= fit::symmetric_code(weight, scale, 8.0) << (4 * (i / 16));
        }
    });
}

impl Quantized for Q4_0 {
    const BITS: usize = 4;
    const ZERO: u32 = 8;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        Run::new(
            block.simd,
            block.half(0),
            #[inline(always)]
            |i| block.split_nibbles(2, i),
        )
    }
}
