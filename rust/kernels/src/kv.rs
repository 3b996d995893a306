//! The layout of keys and values in a page of the cache. It is the same on every machine.
//!
//! One layer of a page is `[kv head][keys, values]` in F16. Keys are transposed, `[dim][token]`,
//! so that a lane is a position; values are `[token][dim]`, with `dim` padded to a multiple of 16.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// Positions in a page.
pub const PAGE_TOKENS: usize = 32;

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads: a multiple of `kv`.
    pub queries: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Values in a head.
    pub dim: usize,
}

impl Heads {
    /// The width of a token's queries, keys and values, side by side.
    pub fn qkv_width(self) -> usize {
        (self.queries + 2 * self.kv) * self.dim
    }

    /// The number of F16 values in one layer of a page.
    pub fn layer_len(self) -> usize {
        self.kv * self.head_len()
    }

    /// Stores the keys and values of one `qkv` row at `slot` of one layer of a page.
    pub fn store(self, qkv: &[f32], layer: &mut [f16], slot: usize) {
        const PIECE: usize = 64;
        let (keys, values) = qkv[self.queries * self.dim..].split_at(self.kv * self.dim);
        let heads = keys.chunks_exact(self.dim).zip(values.chunks_exact(self.dim));
        for ((key, value), head) in heads.zip(layer.chunks_exact_mut(self.head_len())) {
            let (keys, values) = head.split_at_mut(self.dim * PAGE_TOKENS);
            narrow(value, &mut values[slot * self.padded_dim()..][..self.dim]);
            for (key, keys) in
                key.chunks(PIECE).zip(keys.as_chunks_mut::<PAGE_TOKENS>().0.chunks_mut(PIECE))
            {
                let narrowed = &mut [f16::ZERO; PIECE][..key.len()];
                narrow(key, narrowed);
                keys.iter_mut().zip(narrowed).for_each(|(keys, key)| keys[slot] = *key);
            }
        }
    }

    /// One head's keys and values in one layer of a page, as bytes.
    pub(crate) fn head(self, layer: &[f16], head: usize) -> (&[u8], &[u8]) {
        let (keys, values) =
            layer[head * self.head_len()..][..self.head_len()].split_at(self.dim * PAGE_TOKENS);
        (bytemuck::cast_slice(keys), bytemuck::cast_slice(values))
    }

    /// Query heads that share a key and value head.
    pub(crate) fn group(self) -> usize {
        self.queries / self.kv
    }

    pub(crate) fn padded_dim(self) -> usize {
        self.dim.next_multiple_of(16)
    }

    fn head_len(self) -> usize {
        (self.dim + self.padded_dim()) * PAGE_TOKENS
    }
}

/// Rounds to F16, saturating: a masked position is multiplied by zero, and must give zero.
fn narrow(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
    for x in to {
        *x = f16::from_bits(x.to_bits() - u16::from(x.is_infinite()));
    }
}
