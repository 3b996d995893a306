//! F32, F16 and BF16.

use half::bf16;

use super::bytes::{read_half, write_half};
use crate::block::{Block, Encode};
use crate::dense::Dense;
use crate::simd::Simd;

#[derive(Clone, Copy, Default)]
pub(crate) struct F32;
#[derive(Clone, Copy, Default)]
pub(crate) struct F16;
pub(crate) struct Bf16;

impl Block for F32 {
    const WEIGHTS: usize = 1;
    const BYTES: usize = 4;
    const NARROW_FIELDS: &[(usize, usize)] = &[];

    fn decode(block: &[u8], weights: &mut [f32]) {
        weights[0] = f32::from_le_bytes(block.as_chunks().0[0]);
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        block.copy_from_slice(&weights[0].to_le_bytes());
    });
}

impl Dense for F32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[u8]) -> S::F {
        simd.float_from_bits(simd.load_int(from))
    }
}

impl Block for F16 {
    const WEIGHTS: usize = 1;
    const BYTES: usize = 2;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];

    fn decode(block: &[u8], weights: &mut [f32]) {
        weights[0] = read_half(block);
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        write_half(weights[0], block);
    });
}

impl Dense for F16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[u8]) -> S::F {
        simd.load_f16(from)
    }
}

impl Block for Bf16 {
    const WEIGHTS: usize = 1;
    const BYTES: usize = 2;
    // Two neighbouring weights make a word.
    const NARROW_FIELDS: &[(usize, usize)] = &[];

    fn decode(block: &[u8], weights: &mut [f32]) {
        weights[0] = f32::from_le_bytes([0, 0, block[0], block[1]]);
    }

    const ENCODE: Option<Encode> = Some(|weights, block| {
        block.copy_from_slice(&bf16::from_f32(weights[0]).to_le_bytes());
    });
}
