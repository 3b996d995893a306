//! MXFP4: a byte with the exponent of the scale, then nibbles as in Q4_0 that are E2M1 floats.

use super::bytes::nibble;
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Mxfp4;

/// Twice each nibble's value, with zero at 16.
const LEVELS: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

impl Block for Mxfp4 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 17;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 1)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = 2_f64.powi(i32::from(block[0]) - 128) as f32;
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * (f32::from(LEVELS[usize::from(nibble(&block[1..], i))]) - 16.0);
        }
    }
}

impl Quantized for Mxfp4 {
    const BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        let simd = block.simd;
        // The least exponent gives 0 here, in place of 2^-128.
        let scale = simd.mul(simd.float_from_bits(simd.shl(block.byte(0), 23)), simd.splat(0.5));
        Run::new(
            simd,
            scale,
            #[inline(always)]
            |i| simd.lookup(&LEVELS, block.split_nibbles(1, i)),
        )
    }
}
