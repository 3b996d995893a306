//! IQ4_NL and IQ4_XS: nibbles as in Q4_0, which index a table of unevenly spaced levels.
//!
//! IQ4_NL has an F16 scale before each 32 weights. IQ4_XS has one before each 256, and a 6-bit
//! sub-scale with zero at 32 for each 32: two bytes of their high bits, and four of their low
//! nibbles.

use super::bytes::{nibble, read_half};
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Iq4Nl;
pub(crate) struct Iq4Xs;

/// The level that each nibble stands for, plus 128 to make it unsigned.
const LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];

fn level(nibbles: &[u8], i: usize) -> f32 {
    f32::from(LEVELS[usize::from(nibble(nibbles, i))]) - 128.0
}

#[inline(always)]
fn run_at<S: Simd>(block: Lanes<'_, S>, at: usize, scale: S::F) -> Run<S> {
    Run::new(
        block.simd,
        scale,
        #[inline(always)]
        |i| block.simd.lookup(&LEVELS, block.split_nibbles(at, i)),
    )
}

impl Block for Iq4Nl {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 18;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = read_half(block) * level(&block[2..], i);
        }
    }
}

impl Quantized for Iq4Nl {
    const BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, _run: usize) -> Run<S> {
        run_at(block, 2, block.half(0))
    }
}

impl Block for Iq4Xs {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 136;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2), (2, 1), (3, 1)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        for (i, weight) in weights.iter_mut().enumerate() {
            let run = i / 32;
            let high = block[2 + run / 4] >> (run % 4 * 2) & 3;
            let sub_scale = high << 4 | block[4 + run / 2] >> (run % 2 * 4) & 15;
            *weight = read_half(block)
                * (f32::from(sub_scale) - 32.0)
                * level(&block[8 + 16 * run..], i % 32);
        }
    }
}

impl Quantized for Iq4Xs {
    const BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        let high = simd.shl(simd.field(block.byte(2 + run / 4), run % 4 * 2, 3), 4);
        let sub_scale = simd.xor(simd.field(block.word(4), 4 * run, 15), high);
        let sub_scale = simd.to_float(simd.sub_int(sub_scale, simd.splat_int(32)));
        run_at(block, 8 + 16 * run, simd.mul(block.half(0), sub_scale))
    }
}
