//! Q5_1: an F16 scale, an F16 offset, then codes as in Q5_0.
//!
//! Q5_K_M files use it for rows that aren't a multiple of 256 long.

use super::bytes::{read_half, write_half};
use super::{fit, q5_0};
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q5_1;

impl Block for Q5_1 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 24;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2), (2, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let (scale, offset) = (read_half(block), read_half(&block[2..]));
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * f32::from(q5_0::code(&block[4..], i)) + offset;
        }
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        let (scale, min) = fit::asymmetric_scale_min::<32>(&weights.as_chunks().0[0], 31.0);
        let (scale, offset) = (write_half(scale, block), write_half(-min, &mut block[2..]));
        for (i, &weight) in weights.iter().enumerate() {
            let code = fit::nearest((weight - offset) * fit::inverse(scale), 0.0, 31.0);
            q5_0::put_code(&mut block[4..], i, code as u8);
        }
    });
}

impl Quantized for Q5_1 {
    const BITS: usize = 5;
    const ZERO: u32 = 0;
    const OFFSET: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        let run = Run::new(
            block.simd,
            block.half(0),
            #[inline(always)]
            |i| q5_0::codes(block, 4, i),
        );
        Run { offsets: [block.half(2); 2], ..run }
    }
}
