//! Q2_K: 16 groups of 16 2-bit codes. A weight is `scale * sub_scale * code - min * sub_min`.
//!
//! A block is a byte for each group, with its `sub_scale` in the low nibble and its `sub_min` in
//! the high one, 32 bytes for each four runs of 32 codes, and then the F16 `scale` and `min`
//! (llama.cpp's `d` and `dmin`).

use super::bytes::read_half;
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q2K;

const CODES: usize = 16;
const SCALE: usize = 80;
const MIN: usize = 82;

impl Block for Q2K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 84;
    const NARROW_FIELDS: &[(usize, usize)] = &[(SCALE, 2), (MIN, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let (scale, min) = (read_half(&block[SCALE..]), read_half(&block[MIN..]));
        for (i, weight) in weights.iter_mut().enumerate() {
            let (sub_scale, sub_min) =
                (f32::from(block[i / 16] & 15), f32::from(block[i / 16] >> 4));
            *weight = scale * sub_scale * f32::from(code(&block[CODES..], i)) - min * sub_min;
        }
    }
}

/// The `i`th of 256 2-bit codes.
pub(super) fn code(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3
}

/// The `i`th four 2-bit codes of a run, in a block whose codes start at byte `at`.
#[inline(always)]
pub(super) fn codes<S: Simd>(block: Lanes<'_, S>, at: usize, run: usize, i: usize) -> S::I {
    block.simd.field(block.word(at + run / 4 * 32 + 4 * i), run % 4 * 2, 0x0303_0303)
}

impl Quantized for Q2K {
    const BITS: usize = 2;
    const ZERO: u32 = 0;
    const SPLIT: bool = true;
    const OFFSET: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        let (scale, min) = (block.half(SCALE), simd.mul(block.half(MIN), simd.splat(-1.0)));
        let nibbles = simd.shr(block.word(run / 2 * 4), run % 2 * 16);
        Run {
            scales: [times(simd, scale, nibbles, 0), times(simd, scale, nibbles, 8)],
            offsets: [times(simd, min, nibbles, 4), times(simd, min, nibbles, 12)],
            ..Run::new(
                simd,
                scale,
                #[inline(always)]
                |i| codes(block, CODES, run, i),
            )
        }
    }
}

#[inline(always)]
fn times<S: Simd>(simd: S, factor: S::F, nibbles: S::I, shift: usize) -> S::F {
    simd.mul(factor, simd.to_float(simd.field(nibbles, shift, 15)))
}
