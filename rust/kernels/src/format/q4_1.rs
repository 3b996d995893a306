//! Q4_1: an F16 scale, an F16 offset, then nibbles as in Q4_0.

use super::bytes::{nibble, read_half};
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q4_1;

impl Block for Q4_1 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 20;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2), (2, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let (scale, offset) = (read_half(block), read_half(&block[2..]));
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * f32::from(nibble(&block[4..], i)) + offset;
        }
    }
}

impl Quantized for Q4_1 {
    const BITS: usize = 4;
    const ZERO: u32 = 0;
    const OFFSET: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        let run = Run::new(
            block.simd,
            block.half(0),
            #[inline(always)]
            |i| block.split_nibbles(4, i),
        );
        Run { offsets: [block.half(2); 2], ..run }
    }
}
