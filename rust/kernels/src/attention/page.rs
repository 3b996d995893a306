//! Products with one head of a page, which is first brought into the form that they need.

use crate::dense::Product;
use crate::format::{F16, F32};
use crate::kv::BLOCK;
use crate::simd::{Isa, Simd, dispatch};
use crate::{Format, Heads, KvType, PAGE_TOKENS};

const CELL: usize = 2;
/// A scale, and a cell for each two codes.
const BLOCK_CELLS: usize = 1 + BLOCK / 2;

pub(super) struct Reader<'a> {
    pub isa: Isa,
    pub heads: Heads,
    pub scratch: &'a mut [f32],
}

impl Reader<'_> {
    /// Its scratch: a page's rows, and its keys.
    pub fn len(heads: Heads) -> usize {
        2 * PAGE_TOKENS * heads.row_len()
    }

    /// Runs a product whose weights are a page's keys. A latent cache has them in its `rows`.
    pub fn score(&mut self, product: Product<'_>, rows: &[u8]) {
        let Self { isa, heads, .. } = *self;
        let (wide_rows, keys) = self.scratch.split_at_mut(PAGE_TOKENS * heads.row_len());
        let len = PAGE_TOKENS * heads.dim;
        match (heads.storage, heads.latent) {
            (KvType::F16, None) => return product.run::<F16>(isa),
            (KvType::F16, Some(_)) => {
                let keys = &mut bytemuck::cast_slice_mut(keys)[..rows.len()];
                Format::F16.interleave(isa, rows, keys);
                return Product { weights: &keys[..len * CELL], ..product }.run::<F16>(isa);
            }
            (KvType::Q8_0, None) => dispatch!(isa, |simd| widen_keys(simd, product.weights, keys)),
            (KvType::Q8_0, Some(_)) => {
                dispatch!(isa, |simd| widen_rows(simd, rows, wide_rows));
                Format::F32.interleave(
                    isa,
                    bytemuck::cast_slice(wide_rows),
                    bytemuck::cast_slice_mut(keys),
                );
            }
        }
        Product { weights: bytemuck::cast_slice(&keys[..len]), ..product }.run::<F32>(isa);
    }

    /// Runs a product whose weights are some of a page's rows.
    pub fn weigh(&mut self, product: Product<'_>) {
        if self.heads.storage == KvType::F16 {
            return product.run::<F16>(self.isa);
        }
        let rows = &mut self.scratch[..product.weights.len() / (BLOCK_CELLS * CELL) * BLOCK];
        dispatch!(self.isa, |simd| widen_rows(simd, product.weights, rows));
        Product { weights: bytemuck::cast_slice(rows), ..product }.run::<F32>(self.isa);
    }
}

/// The signed byte that starts at this bit of each lane, times `scale`.
#[inline(always)]
fn decode<S: Simd>(simd: S, lanes: S::I, bit: usize, scale: S::F) -> S::F {
    simd.mul(simd.to_float(simd.sar(simd.shl(lanes, 24 - bit), 24)), scale)
}

#[inline(always)]
fn widen_keys<S: Simd>(simd: S, cells: &[u8], out: &mut [f32]) {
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
fn widen_rows<S: Simd>(simd: S, cells: &[u8], out: &mut [f32]) {
    for (block, out) in cells.chunks_exact(BLOCK_CELLS * CELL).zip(out.chunks_exact_mut(BLOCK)) {
        // A vector's conversion, of which only the first lane is the scale.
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
