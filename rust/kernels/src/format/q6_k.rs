//! Q6_K: 256 6-bit codes with zero at 32, a signed 8-bit sub-scale for each 16, and an F16 scale.
//!
//! A block is 128 bytes of low nibbles, 64 bytes of high bit pairs, the sub-scales, then the F16.

use super::bytes::{read_half, write_half};
use super::fit;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q6K;

const HIGH_BITS: usize = 128;
const SUB_SCALES: usize = 192;
const SCALE: usize = 208;

/// Where a run of 32 codes keeps its low nibbles and its high bits: an offset and a shift each.
#[inline(always)]
fn code_offsets(run: usize) -> [(usize, usize); 2] {
    let (half, quarter) = (run / 4, run % 4);
    [(64 * half + 32 * (quarter % 2), 4 * (quarter / 2)), (HIGH_BITS + 32 * half, 2 * quarter)]
}

impl Block for Q6K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 210;
    const NARROW_FIELDS: &[(usize, usize)] = &[(SCALE, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        let scale = read_half(&block[SCALE..]);
        for (i, weight) in weights.iter_mut().enumerate() {
            let [low, high] = code_offsets(i / 32).map(|(at, shift)| block[at + i % 32] >> shift);
            let code = (high & 3) << 4 | low & 15;
            *weight =
                scale * f32::from(block[SUB_SCALES + i / 16] as i8) * (f32::from(code) - 32.0);
        }
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        let groups = weights.as_chunks::<16>().0;
        let ideal: [f32; 16] =
            std::array::from_fn(|group| fit::symmetric_scale(&groups[group], 32.0));
        let scale = write_half(fit::extreme(&ideal) / -128.0, &mut block[SCALE..]);
        let sub_scales =
            ideal.map(|ideal| fit::nearest(ideal * fit::inverse(scale), -128.0, 127.0));
        block[SUB_SCALES..SCALE]
            .copy_from_slice(&sub_scales.map(|sub_scale| sub_scale as i8 as u8));
        for (i, &weight) in weights.iter().enumerate() {
            let code = fit::symmetric_code(weight, scale * sub_scales[i / 16], 32.0);
            for ((at, shift), bits) in code_offsets(i / 32).into_iter().zip([code & 15, code >> 4])
            {
                block[at + i % 32] |= bits << shift;
            }
        }
    });
}

impl Quantized for Q6K {
    const BITS: usize = 6;
    const ZERO: u32 = 32;
    const SPLIT: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        let [(low, low_shift), (high, high_shift)] = code_offsets(run);
        let scales = [scale(block, 2 * run), scale(block, 2 * run + 1)];
        let codes = Run::new(
            simd,
            scales[0],
            #[inline(always)]
            |i| {
                let high = simd.field(block.word(high + 4 * i), high_shift, 0x0303_0303);
                simd.xor(block.nibbles(low + 4 * i, low_shift / 4), simd.shl(high, 4))
            },
        );
        Run { scales, ..codes }
    }
}

#[inline(always)]
fn scale<S: Simd>(block: Lanes<'_, S>, group: usize) -> S::F {
    let simd = block.simd;
    let sub_scale =
        simd.sar(simd.shl(block.word(SUB_SCALES + group / 4 * 4), 24 - 8 * (group % 4)), 24);
    simd.mul(block.half(SCALE), simd.to_float(sub_scale))
}
