//! Q5_K: as Q4_K, with 32 more bytes before the nibbles, whose bit `r` holds run `r`'s fifth bits.

use super::q4_k;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q5K;

const FIFTH_BITS: usize = 16;
const CODES: usize = 48;

impl Block for Q5K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 176;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2), (2, 2)];
    const ENCODE: Option<Encode> = Some(|weights, block| {
        for (i, code) in q4_k::encode_scales(weights, 31.0, block).into_iter().enumerate() {
            block[CODES + i / 64 * 32 + i % 32] |= (code & 15) << (i / 32 % 2 * 4);
            block[FIFTH_BITS + i % 32] |= code >> 4 << (i / 32);
        }
    });

    fn decode(block: &[u8], weights: &mut [f32]) {
        q4_k::decode_with_scales(block, weights, |run, i| {
            let low = block[CODES + run / 2 * 32 + i] >> (run % 2 * 4) & 15;
            (block[FIFTH_BITS + i] >> run & 1) << 4 | low
        });
    }
}

impl Quantized for Q5K {
    const BITS: usize = 5;
    const ZERO: u32 = 0;
    const OFFSET: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        let simd = block.simd;
        q4_k::unpack_with_scales(
            block,
            run,
            #[inline(always)]
            |i| {
                let high =
                    simd.shl(simd.field(block.word(FIFTH_BITS + 4 * i), run, 0x0101_0101), 4);
                simd.xor(block.nibbles(CODES + run / 2 * 32 + 4 * i, run % 2), high)
            },
        )
    }
}
