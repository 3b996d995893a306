//! The delta rule's inner loop, on one tile of a state.
//!
//! A lane is a value column, and every sum runs over the keys in order, so the vector width changes
//! no bit. One pass over the tile does three things for a token: it updates the tile, sums the
//! token's output, and sums what the next token's key recalls. That is four arithmetic instructions
//! for each load and store.

use super::inputs::TileInputs;
use super::shape::TILE_COLUMNS;
use crate::prefetch::PREFETCH_BYTES;
use crate::simd::{Simd, prefetch};

/// Runs `tokens` through a `tile` of `[key][TILE_COLUMNS]`. `outputs` gives each token's place for
/// its results, which is shorter than a tile's row if that is padded.
#[inline(always)]
pub(super) fn run<'a, S: Simd>(
    simd: S,
    tile: &mut [f32],
    inputs: &TileInputs<'_>,
    tokens: usize,
    outputs: impl Fn(usize) -> &'a mut [f32],
) {
    // Each vector has two running sums. Two vectors hide the latency of x86's two FMA units within
    // AVX2's 16 registers, and the narrow vectors of Arm, which has up to four units, need four.
    if S::LANES == 4 {
        strips::<S, 4>(simd, tile.as_chunks_mut().0, inputs, tokens, outputs);
    } else {
        strips::<S, 2>(simd, tile.as_chunks_mut().0, inputs, tokens, outputs);
    }
}

// Indexed loops over the constant sizes unroll into registers.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn strips<'a, S: Simd, const VECTORS: usize>(
    simd: S,
    tile: &mut [[f32; TILE_COLUMNS]],
    inputs: &TileInputs<'_>,
    tokens: usize,
    outputs: impl Fn(usize) -> &'a mut [f32],
) {
    let (zero, width) = (simd.splat(0.0), VECTORS * S::LANES);
    for strip in 0..TILE_COLUMNS / width {
        let first = strip * width;
        let mut recalled = [zero; VECTORS];
        for (row, &key) in tile.iter().zip(inputs.key(0)) {
            // A decode step reads each state once, from memory.
            for line in 0..TILE_COLUMNS / 16 {
                prefetch(row.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + 64 * line));
            }
            for v in 0..VECTORS {
                let state = simd.load(&row[first + v * S::LANES..]);
                recalled[v] = simd.mul_add(simd.splat(key), state, recalled[v]);
            }
        }
        for token in 0..tokens {
            let (decay, beta) = (inputs.decay(token), simd.splat(inputs.beta(token)));
            let mut delta = [zero; VECTORS];
            for v in 0..VECTORS {
                let value = simd.load(&inputs.value(token)[first + v * S::LANES..]);
                delta[v] = simd.mul(simd.mul_add(simd.splat(-decay), recalled[v], value), beta);
            }
            let (decay, next) = (simd.splat(decay), (token + 1).min(tokens - 1));
            let mut sums = [zero; VECTORS];
            recalled = [zero; VECTORS];
            let keys = inputs.key(token).iter().zip(inputs.key(next)).zip(inputs.query(token));
            for (row, ((&key, &next_key), &query)) in tile.iter_mut().zip(keys) {
                let (key, next_key, query) =
                    (simd.splat(key), simd.splat(next_key), simd.splat(query));
                for v in 0..VECTORS {
                    let place = &mut row[first + v * S::LANES..];
                    let state = simd.mul_add(key, delta[v], simd.mul(simd.load(place), decay));
                    simd.store(state, place);
                    sums[v] = simd.mul_add(query, state, sums[v]);
                    recalled[v] = simd.mul_add(next_key, state, recalled[v]);
                }
            }
            let out = outputs(token);
            for v in 0..VECTORS {
                let start = out.len().min(first + v * S::LANES);
                if out.len() - start >= S::LANES {
                    simd.store(sums[v], &mut out[start..]);
                } else {
                    let (mut lanes, len) = ([0.0; 16], out.len() - start);
                    simd.store(sums[v], &mut lanes);
                    out[start..].copy_from_slice(&lanes[..len]);
                }
            }
        }
    }
}
