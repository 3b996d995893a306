//! Q4_K: 8 runs of 32 nibbles. A weight is `scale * sub_scale * code - min * sub_min`.
//!
//! A block is the F16 `scale` and `min` (llama.cpp's `d` and `dmin`), 12 bytes with every run's
//! 6-bit `sub_scale` and `sub_min` (its scales and mins), then 32 bytes for each two runs, with the
//! even run in the low nibbles.

use super::bytes::{read_half, write_half};
use super::fit;
use crate::block::{Block, Encode};
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::Simd;

pub(crate) struct Q4K;

// The first four runs have the low 6 bits of a byte in SUB_SCALES and in SUB_MINS. The other four
// have the top 2 bits of those bytes, and a nibble each of a byte in LOW_BITS.
const SUB_SCALES: usize = 4;
const SUB_MINS: usize = 8;
const LOW_BITS: usize = 12;
const CODES: usize = 16;

impl Block for Q4K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 144;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2), (2, 2)];

    const ENCODE: Option<Encode> = Some(|weights, block| {
        for (i, code) in encode_scales(weights, 15.0, block).into_iter().enumerate() {
            block[CODES + i / 64 * 32 + i % 32] |= code << (i / 32 % 2 * 4);
        }
    });

    fn decode(block: &[u8], weights: &mut [f32]) {
        decode_with_scales(block, weights, |run, i| {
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
        unpack_with_scales(
            block,
            run,
            #[inline(always)]
            |i| block.nibbles(CODES + run / 2 * 32 + 4 * i, run % 2),
        )
    }
}

/// Decodes a Q4_K or Q5_K block, whose scales and mins are laid out alike. `code(run, i)` is the
/// `i`th code of a run.
pub(super) fn decode_with_scales(
    block: &[u8],
    weights: &mut [f32],
    code: impl Fn(usize, usize) -> u8,
) {
    for (run, weights) in weights.chunks_exact_mut(32).enumerate() {
        let six_bits = |at: usize, nibble: usize| match run.checked_sub(4) {
            None => block[at + run] & 63,
            Some(i) => block[at + i] >> 6 << 4 | block[LOW_BITS + i] >> (4 * nibble) & 15,
        };
        let scale = read_half(block) * f32::from(six_bits(SUB_SCALES, 0));
        let min = read_half(&block[2..]) * f32::from(six_bits(SUB_MINS, 1));
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = scale * f32::from(code(run, i)) - min;
        }
    }
}

/// Writes the scales and mins of a Q4_K or Q5_K block, and returns its codes, from 0 to `max_code`.
pub(super) fn encode_scales(weights: &[f32], max_code: f32, block: &mut [u8]) -> [u8; 256] {
    let mut codes = [0; 256];
    let runs = weights.as_chunks::<32>().0;
    let ideal: [_; 8] = std::array::from_fn(|run| fit::asymmetric_scale_min(&runs[run], max_code));
    let scale = write_half(fit::extreme(&ideal.map(|fit| fit.0)) / 63.0, block);
    let min = write_half(fit::extreme(&ideal.map(|fit| fit.1)) / 63.0, &mut block[2..]);

    for (run, (x, ideal)) in runs.iter().zip(ideal).enumerate() {
        // Rounding the sub-scale and the sub-min separately isn't always best, so try all four
        // combinations of rounding them down and up.
        let around = |x: f32| [x as u8, (x as u8).saturating_add(1)].map(|code| code.min(63));
        let (sub_scales, sub_mins) =
            (around(ideal.0 * fit::inverse(scale)), around(ideal.1 * fit::inverse(min)));
        let grid = |(sub_scale, sub_min): (u8, u8)| {
            (scale * f32::from(sub_scale), min * f32::from(sub_min))
        };
        let importance = fit::importance(x);
        let (_, (sub_scale, sub_min)) = (sub_scales
            .into_iter()
            .flat_map(|sub_scale| sub_mins.map(|sub_min| (sub_scale, sub_min))))
        .map(|corner| (fit::asymmetric_error(x, &importance, max_code, grid(corner)), corner))
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .expect("there are four corners");

        if let Some(i) = run.checked_sub(4) {
            block[SUB_SCALES + i] |= sub_scale >> 4 << 6;
            block[SUB_MINS + i] |= sub_min >> 4 << 6;
            block[LOW_BITS + i] = sub_min << 4 | sub_scale & 15;
        } else {
            (block[SUB_SCALES + run], block[SUB_MINS + run]) = (sub_scale, sub_min);
        }
        let (scale, min) = grid((sub_scale, sub_min));
        for (code, x) in codes[32 * run..].iter_mut().zip(x) {
            *code = fit::nearest((x + min) * fit::inverse(scale), 0.0, max_code) as u8;
        }
    }
    codes
}

/// Unpacks a run of a Q4_K or Q5_K block. `codes(i)` is the run's `i`th four codes.
#[inline(always)]
pub(super) fn unpack_with_scales<S: Simd>(
    block: Lanes<'_, S>,
    run: usize,
    codes: impl Fn(usize) -> S::I,
) -> Run<S> {
    let simd = block.simd;
    let scale = simd.mul(block.half(0), six_bits(block, run, SUB_SCALES, 0));
    let min = simd.mul(block.half(2), six_bits(block, run, SUB_MINS, 1));
    Run { offsets: [simd.mul(min, simd.splat(-1.0)); 2], ..Run::new(simd, scale, codes) }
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
