//! Matmuls with one head of a KV page, which is first dequantized or transposed if need be.

use crate::dense::DenseMatmul;
use crate::format::{F16, F32};
use crate::kv::BLOCK;
use crate::simd::{Isa, Simd, dispatch};
use crate::{Format, Heads, KvType, PAGE_TOKENS};

const CELL: usize = 2;
/// The cells in a Q8_0 block: one for the scale, and one for each two codes.
const BLOCK_CELLS: usize = 1 + BLOCK / 2;

pub(super) struct PageReader<'a> {
    pub isa: Isa,
    pub heads: Heads,
    pub scratch: &'a mut [f32],
}

impl PageReader<'_> {
    /// The length of `scratch`: a page's value rows and its keys, in F32.
    pub fn len(heads: Heads) -> usize {
        2 * PAGE_TOKENS * heads.row_len()
    }

    /// Multiplies queries by a page's keys. A latent cache has its keys in `rows`.
    pub fn score(&mut self, matmul: DenseMatmul<'_>, rows: &[u8]) {
        let Self { isa, heads, .. } = *self;
        let (f32_rows, keys) = self.scratch.split_at_mut(PAGE_TOKENS * heads.row_len());
        let len = PAGE_TOKENS * heads.dim;
        match (heads.storage, heads.latent) {
            (KvType::F16, None) => return matmul.run::<F16>(isa),
            (KvType::F16, Some(_)) => {
                let keys = &mut bytemuck::cast_slice_mut(keys)[..rows.len()];
                Format::F16.interleave(isa, rows, keys);
                return DenseMatmul { weights: &keys[..len * CELL], ..matmul }.run::<F16>(isa);
            }
            (KvType::Q8_0, None) => {
                dispatch!(isa, |simd| dequantize_keys(simd, matmul.weights, keys))
            }
            (KvType::Q8_0, Some(_)) => {
                dispatch!(isa, |simd| dequantize_rows(simd, rows, f32_rows));
                Format::F32.interleave(
                    isa,
                    bytemuck::cast_slice(f32_rows),
                    bytemuck::cast_slice_mut(keys),
                );
            }
        }
        DenseMatmul { weights: bytemuck::cast_slice(&keys[..len]), ..matmul }.run::<F32>(isa);
    }

    /// Multiplies softmax weights by some of a page's value rows.
    pub fn sum_values(&mut self, matmul: DenseMatmul<'_>) {
        if self.heads.storage == KvType::F16 {
            return matmul.run::<F16>(self.isa);
        }
        let rows = &mut self.scratch[..matmul.weights.len() / (BLOCK_CELLS * CELL) * BLOCK];
        dispatch!(self.isa, |simd| dequantize_rows(simd, matmul.weights, rows));
        DenseMatmul { weights: bytemuck::cast_slice(rows), ..matmul }.run::<F32>(self.isa);
    }
}

/// The signed byte that starts at this bit of each lane, times `scale`.
#[inline(always)]
fn decode<S: Simd>(simd: S, lanes: S::I, bit: usize, scale: S::F) -> S::F {
    simd.mul(simd.to_float(simd.sar(simd.shl(lanes, 24 - bit), 24)), scale)
}

#[inline(always)]
fn dequantize_keys<S: Simd>(simd: S, cells: &[u8], out: &mut [f32]) {
    const ROW: usize = PAGE_TOKENS * CELL;
    for (block, out) in
        cells.chunks_exact(BLOCK_CELLS * ROW).zip(out.chunks_exact_mut(BLOCK * PAGE_TOKENS))
    {
        for lane in (0..PAGE_TOKENS).step_by(S::LANES) {
            let scale = simd.load_f16(&block[lane * CELL..]);
            for pair in 0..BLOCK / 2 {
                let codes = simd.load_u16(&block[(1 + pair) * ROW + lane * CELL..]);
                for half in 0..2 {
                    let out = &mut out[(2 * pair + half) * PAGE_TOKENS + lane..];
                    simd.store(decode(simd, codes, 8 * half, scale), out);
                }
            }
        }
    }
}

#[inline(always)]
fn dequantize_rows<S: Simd>(simd: S, cells: &[u8], out: &mut [f32]) {
    for (block, out) in cells.chunks_exact(BLOCK_CELLS * CELL).zip(out.chunks_exact_mut(BLOCK)) {
        // Converts a whole vector from F16, of which only the first lane is the scale.
        simd.store(simd.load_f16(block), out);
        let scale = simd.splat(out[0]);
        for lane in (0..BLOCK).step_by(S::LANES) {
            simd.store(
                decode(simd, simd.load_u8(&block[CELL + lane..]), 0, scale),
                &mut out[lane..],
            );
        }
    }
}
