//! Q3_K: 256 3-bit codes with zero at 4, a 6-bit step with zero at 32 for each 16, and an F16 scale.
//!
//! A block is 32 bytes with a run's third bits in each bit, the low bits as in Q2_K, 8 bytes of the
//! steps' low nibbles, 4 of their high bits, and then the F16.

use super::{Block, q2_k, read_half};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q3K;

const LOW_BITS: usize = 32;
const STEPS: usize = 96;
const STEP_TOPS: usize = 104;
const SCALE: usize = 108;

impl Block for Q3K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 110;
    const SMALL: &[(usize, usize)] = &[(SCALE, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        for (i, weight) in weights.iter_mut().enumerate() {
            let group = i / 16;
            let low = block[STEPS + group % 8] >> (group / 8 * 4) & 15;
            let step = (block[STEP_TOPS + group % 4] >> (group / 4 * 2) & 3) << 4 | low;
            let code = (block[i % 32] >> (i / 32) & 1) << 2 | q2_k::code(&block[LOW_BITS..], i);
            *weight =
                read_half(&block[SCALE..]) * (f32::from(step) - 32.0) * (f32::from(code) - 4.0);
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
    let low = simd.field(block.word(STEPS + group % 8 / 4 * 4), byte + group / 8 * 4, 15);
    let high = simd.shl(simd.field(block.word(STEP_TOPS), byte + group / 4 * 2, 3), 4);
    let step = simd.sub_int(simd.xor(low, high), simd.splat_int(32));
    simd.mul(block.half(SCALE), simd.to_float(step))
}
