//! Q8_0: an F16 scale, then 32 signed bytes.

use super::bytes::{read_half, write_half};
use super::fit;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q8_0;

impl Block for Q8_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 34;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = read_half(block);
        for (weight, &code) in weights.iter_mut().zip(&block[2..]) {
            *weight = scale * f32::from(code as i8);
        }
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        let inverse_scale = fit::inverse(write_half(fit::extreme(weights).abs() / 127.0, block));
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            *code = fit::nearest(weight * inverse_scale, -127.0, 127.0) as i8 as u8;
        }
    });
}

impl Quantized for Q8_0 {
    const BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        let simd = block.simd;
        let signs = simd.splat_int(0x8080_8080_u32 as i32);
        Run::new(
            simd,
            block.half(0),
            #[inline(always)]
            |i| simd.xor(block.word(2 + 4 * i), signs),
        )
    }
}
