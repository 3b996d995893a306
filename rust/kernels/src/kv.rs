//! The layout of keys and values in a page of the cache. It is the same on every machine.
//!
//! One layer of a page is `[kv head][keys, values]` in F16. Keys are transposed, `[dim][token]`,
//! so that a lane is a position; values are `[token][dim]`, with `dim` padded to a multiple of 16.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Cpu, Pairing};

/// Positions in a page.
pub const PAGE_TOKENS: usize = 32;

const F16_BYTES: usize = size_of::<f16>();
/// One dimension of a head's keys, at all positions of a page.
const ROW_BYTES: usize = PAGE_TOKENS * F16_BYTES;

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

    /// The layout of a page with this many layers.
    pub fn layout(self, layers: usize) -> PageLayout {
        PageLayout { layers, heads: self.kv, key_size: self.dim, value_size: self.padded_dim() }
    }

    /// One head's keys and values in one layer of a page.
    pub(crate) fn head(self, page: &[u8], layer: usize, head: usize) -> (&[u8], &[u8]) {
        let bytes = self.head_len() * F16_BYTES;
        page[(layer * self.kv + head) * bytes..][..bytes].split_at(self.dim * ROW_BYTES)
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

/// The shape of a page: `[layer][head][keys, values]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PageLayout {
    pub layers: usize,
    pub heads: usize,
    pub key_size: usize,
    /// With its padding.
    pub value_size: usize,
}

impl PageLayout {
    /// The bytes of one position.
    pub fn token_bytes(self) -> usize {
        self.layers * self.heads * (self.key_size + self.value_size) * F16_BYTES
    }

    /// The bytes of a whole page.
    pub fn bytes(self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }

    /// Copies the positions `slots` of one page to those from `at` on in another. Either page may
    /// be trimmed: laid out for as many positions as its length holds.
    pub fn copy(self, from: &[u8], slots: Range<usize>, to: &mut [u8], at: usize) {
        let (heads, value) = (self.layers * self.heads, self.value_size * F16_BYTES);
        let [from_row, to_row] = [from.len(), to.len()].map(|n| n / self.token_bytes() * F16_BYTES);
        let (from_head, to_head) = (from.len() / heads, to.len() / heads);
        let copy = |from: &[u8], to: &mut [u8], width: usize| {
            to[at * width..][..slots.len() * width]
                .copy_from_slice(&from[slots.start * width..slots.end * width]);
        };
        for (from, to) in from.chunks_exact(from_head).zip(to.chunks_exact_mut(to_head)) {
            let (from_keys, from_values) = from.split_at(self.key_size * from_row);
            let (to_keys, to_values) = to.split_at_mut(self.key_size * to_row);
            for (from, to) in from_keys.chunks_exact(from_row).zip(to_keys.chunks_exact_mut(to_row))
            {
                copy(from, to, F16_BYTES);
            }
            copy(from_values, to_values, value);
        }
    }
}

impl Cpu {
    /// Rotates every key in a page by the same angles. `turns` holds their cosines, then sines.
    pub fn rotate_keys(&mut self, page: &mut [f16], heads: Heads, turns: &[f32], pairing: Pairing) {
        let (cos, sin) = turns.split_at(heads.dim / 2);
        self.pool.for_chunks(page, heads.head_len(), |_, head| {
            let rows = head.as_chunks_mut::<PAGE_TOKENS>().0;
            for (pair, (cos, sin)) in cos.iter().zip(sin).enumerate() {
                let places = match pairing {
                    Pairing::Adjacent => [2 * pair, 2 * pair + 1],
                    Pairing::Halves => [pair, pair + heads.dim / 2],
                };
                let [mut a, mut b] = [[0.0; PAGE_TOKENS]; 2];
                rows[places[0]].convert_to_f32_slice(&mut a);
                rows[places[1]].convert_to_f32_slice(&mut b);
                for (a, b) in a.iter_mut().zip(&mut b) {
                    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                }
                narrow(&a, &mut rows[places[0]]);
                narrow(&b, &mut rows[places[1]]);
            }
        });
    }
}

/// Rounds to F16, saturating: a masked position is multiplied by zero, and must give zero.
fn narrow(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
    for x in to {
        *x = f16::from_bits(x.to_bits() - u16::from(x.is_infinite()));
    }
}
