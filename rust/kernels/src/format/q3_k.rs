//! Q3_K: 256 3-bit codes with zero at 4, a 6-bit sub-scale with zero at 32 for each 16 codes, and
//! an F16 scale.
//!
//! A block is 32 bytes whose bit `r` holds the high bits of run `r`'s codes, the low bits as in
//! Q2_K, 8 bytes of the sub-scales' low nibbles, 4 of their high bits, and then the F16.

use super::bytes::read_half;
use super::q2_k;
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q3K;

const LOW_BITS: usize = 32;
const SUB_SCALES: usize = 96;
const SUB_SCALE_HIGH_BITS: usize = 104;
const SCALE: usize = 108;

impl Block for Q3K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 110;
    const NARROW_FIELDS: &[(usize, usize)] = &[(SCALE, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        for (i, weight) in weights.iter_mut().enumerate() {
            let group = i / 16;
            let low = block[SUB_SCALES + group % 8] >> (group / 8 * 4) & 15;
            let sub_scale =
                (block[SUB_SCALE_HIGH_BITS + group % 4] >> (group / 4 * 2) & 3) << 4 | low;
            let code = (block[i % 32] >> (i / 32) & 1) << 2 | q2_k::code(&block[LOW_BITS..], i);
            *weight = read_half(&block[SCALE..])
                * (f32::from(sub_scale) - 32.0)
                * (f32::from(code) - 4.0);
        }
    }
}

impl Quantized for Q3K {
    const BITS: usize = 3;
    const ZERO: u32 = 4;
    const SPLIT: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let (simd, scales) = (block.simd, [scale(block, 2 * run), scale(block, 2 * run + 1)]);
        let codes = Run::new(
            simd,
            scales[0],
            #[inline(always)]
            |i| {
                let high = simd.shl(simd.field(block.word(4 * i), run, 0x0101_0101), 2);
                simd.xor(q2_k::codes(block, LOW_BITS, run, i), high)
            },
        );
        Run { scales, ..codes }
    }
}

#[inline(always)]
fn scale<S: Simd>(block: Lanes<'_, S>, group: usize) -> S::F {
    let (simd, byte) = (block.simd, group % 4 * 8);
    let low = simd.field(block.word(SUB_SCALES + group % 8 / 4 * 4), byte + group / 8 * 4, 15);
    let high = simd.shl(simd.field(block.word(SUB_SCALE_HIGH_BITS), byte + group / 4 * 2, 3), 4);
    let sub_scale = simd.sub_int(simd.xor(low, high), simd.splat_int(32));
    simd.mul(block.half(SCALE), simd.to_float(sub_scale))
}
