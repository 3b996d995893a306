//! Q4_K: 8 runs of 32 nibbles, each `scale * step * code - drop * dip`.
//!
//! A block is the F16 `scale` and `drop`, 12 bytes with every run's 6-bit `step` and `dip`, then
//! 32 bytes for each two runs: the even run in the low nibbles.

use super::{Block, Encode, fit, read_half, write_half};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q4K;

// The first four runs have the low 6 bits of a byte in STEPS and in DIPS. The other four have
// the top 2 bits of those bytes, and a nibble each of a byte in LOW_BITS.
const STEPS: usize = 4;
const DIPS: usize = 8;
const LOW_BITS: usize = 12;
const CODES: usize = 16;

impl Block for Q4K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 144;
    const SMALL: &[(usize, usize)] = &[(0, 2), (2, 2)];

    const ENCODE: Option<Encode> = Some(|weights, block| {
        for (i, code) in encode_grids(weights, 15.0, block).into_iter().enumerate() {
            block[CODES + i / 64 * 32 + i % 32] |= code << (i / 32 % 2 * 4);
        }
    });

    fn decode(block: &[u8], weights: &mut [f32]) {
        decode_grids(block, weights, |run, i| {
            block[CODES + run / 2 * 32 + i] >> (run % 2 * 4) & 15
        });
    }
}

impl Quantized for Q4K {
    const BITS: usize = 4;
    const ZERO: u32 = 0;
    const OFFSET: bool = true;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        unpack_grid(
            block,
            run,
            #[inline(always)]
            |i| block.nibbles(CODES + run / 2 * 32 + 4 * i, run % 2),
        )
    }
}

/// Decodes a block that starts as this format's do, given the `i`th code of each run.
pub(super) fn decode_grids(block: &[u8], weights: &mut [f32], code: impl Fn(usize, usize) -> u8) {
    for (run, weights) in weights.chunks_exact_mut(32).enumerate() {
        let six_bits = |at: usize, nibble: usize| match run.checked_sub(4) {
            None => block[at + run] & 63,
            Some(i) => block[at + i] >> 6 << 4 | block[LOW_BITS + i] >> (4 * nibble) & 15,
        };
        let scale = read_half(block) * f32::from(six_bits(STEPS, 0));
        let drop = read_half(&block[2..]) * f32::from(six_bits(DIPS, 1));
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * f32::from(code(run, i)) - drop;
        }
    }
}

/// Writes the start of such a block, and returns codes from 0 to `top`.
pub(super) fn encode_grids(weights: &[f32], top: f32, block: &mut [u8]) -> [u8; 256] {
    let mut codes = [0; 256];
    let runs = weights.as_chunks::<32>().0;
    let ideal: [_; 8] = std::array::from_fn(|run| fit::shifted(&runs[run], top));
    let scale = write_half(fit::extreme(&ideal.map(|fit| fit.0)) / 63.0, block);
    let drop = write_half(fit::extreme(&ideal.map(|fit| fit.1)) / 63.0, &mut block[2..]);

    for (run, (x, ideal)) in runs.iter().zip(ideal).enumerate() {
        // Rounding the step and the dip apart isn't always best, so try the four corners.
        let around = |x: f32| [x as u8, (x as u8).saturating_add(1)].map(|code| code.min(63));
        let (steps, dips) =
            (around(ideal.0 * fit::inverse(scale)), around(ideal.1 * fit::inverse(drop)));
        let grid = |(step, dip): (u8, u8)| (scale * f32::from(step), drop * f32::from(dip));
        let importance = fit::importance(x);
        let (_, (step, dip)) = (steps.into_iter().flat_map(|step| dips.map(|dip| (step, dip))))
            .map(|corner| (fit::shifted_error(x, &importance, top, grid(corner)), corner))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .expect("there are four corners");

        if let Some(i) = run.checked_sub(4) {
            block[STEPS + i] |= step >> 4 << 6;
            block[DIPS + i] |= dip >> 4 << 6;
            block[LOW_BITS + i] = dip << 4 | step & 15;
        } else {
            (block[STEPS + run], block[DIPS + run]) = (step, dip);
        }
        let (scale, drop) = grid((step, dip));
        for (code, x) in codes[32 * run..].iter_mut().zip(x) {
            *code = fit::nearest((x + drop) * fit::inverse(scale), 0.0, top) as u8;
        }
    }
    codes
}

/// A run of such a block, whose `i`th four codes are `codes(i)`.
#[inline(always)]
pub(super) fn unpack_grid<S: Simd>(
    block: Lanes<'_, S>,
    run: usize,
    codes: impl Fn(usize) -> S::I,
) -> Run<S> {
    let simd = block.simd;
    let scale = simd.mul(block.half(0), six_bits(block, run, STEPS, 0));
    let drop = simd.mul(block.half(2), six_bits(block, run, DIPS, 1));
    Run { offsets: [simd.mul(drop, simd.splat(-1.0)); 2], ..Run::new(simd, scale, codes) }
}

#[inline(always)]
fn six_bits<S: Simd>(block: Lanes<'_, S>, run: usize, at: usize, nibble: usize) -> S::F {
    let (simd, byte) = (block.simd, 8 * (run % 4));
    simd.to_float(if run < 4 {
        simd.field(block.word(at), byte, 63)
    } else {
        let low = simd.field(block.word(LOW_BITS), byte + 4 * nibble, 15);
        simd.xor(simd.field(block.word(at), byte + 2, 48), low)
    })
}
