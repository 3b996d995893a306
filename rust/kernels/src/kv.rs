//! The layout of keys and values in a page of the cache. It is the same on every machine.
//!
//! One layer of a page is `[kv head][keys, values]`, in cells of 16 bits. Keys are transposed,
//! `[cell][token]`, so that a lane is a position. Values are `[token][cell]`, padded to a multiple
//! of 16 values. A latent cache has only such rows, which are its keys and its values both.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Cpu, Format, Pairing};

/// Positions in a page.
pub const PAGE_TOKENS: usize = 32;

const F16_BYTES: usize = size_of::<f16>();
/// Values that are encoded together: the size of a Q8_0 block.
pub(crate) const BLOCK: usize = 32;

/// How the cache stores its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    /// One F16 cell for each value.
    #[default]
    F16,
    /// A Q8_0 block of 17 cells for each 32 values. A head's size must be a multiple of 32.
    Q8_0,
}

impl KvType {
    pub(crate) fn cells(self, values: usize) -> usize {
        match self {
            Self::F16 => values,
            Self::Q8_0 => values / BLOCK * Format::Q8_0.block_bytes() / F16_BYTES,
        }
    }

    /// Encodes `values` into cells that are `stride` apart.
    fn write(self, values: &[f32], cells: &mut [f16], stride: usize) {
        let mut at = 0;
        for block in values.chunks(BLOCK) {
            let encoded = &mut [f16::ZERO; BLOCK][..self.cells(block.len())];
            match self {
                Self::F16 => to_f16_saturating(block, encoded),
                Self::Q8_0 => Format::Q8_0.quantize(block, bytemuck::cast_slice_mut(encoded)),
            }
            if stride == 1 {
                cells[at..][..encoded.len()].copy_from_slice(encoded);
            } else {
                encoded.iter().enumerate().for_each(|(i, &cell)| cells[at + i * stride] = cell);
            }
            at += encoded.len() * stride;
        }
    }

    fn read(self, cells: &[f16], stride: usize, values: &mut [f32]) {
        let mut cells = cells.iter().step_by(stride);
        for block in values.chunks_mut(BLOCK) {
            let encoded = &mut [f16::ZERO; BLOCK][..self.cells(block.len())];
            encoded.iter_mut().zip(&mut cells).for_each(|(encoded, cell)| *encoded = *cell);
            match self {
                Self::F16 => encoded.convert_to_f32_slice(block),
                Self::Q8_0 => Format::Q8_0.dequantize(bytemuck::cast_slice(encoded), block),
            }
        }
    }
}

/// The shape of grouped-query attention, and of its cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heads {
    /// Query heads: a multiple of `kv`.
    pub queries: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Values in a query or a key.
    pub dim: usize,
    /// For latent attention (MLA), the number of values at the start of a key that also serve as
    /// its value. RoPE applies to the rest.
    pub latent: Option<usize>,
    /// How the cache stores keys and values.
    pub storage: KvType,
}

impl Heads {
    /// Values in a head's result.
    pub fn value_dim(self) -> usize {
        self.latent.unwrap_or(self.dim)
    }

    /// The width of a token's keys and then its values, as [`Self::store`] takes them.
    pub fn kv_width(self) -> usize {
        self.kv * self.dim * if self.latent.is_some() { 1 } else { 2 }
    }

    /// The width of a token's queries, keys and values, side by side.
    pub fn qkv_width(self) -> usize {
        self.queries * self.dim + self.kv_width()
    }

    /// The number of cells in one layer of a page.
    pub fn layer_len(self) -> usize {
        self.kv * self.head_len()
    }

    /// The layout of a page with this many layers.
    pub fn layout(self, layers: usize) -> PageLayout {
        let key_size = if self.latent.is_some() { 0 } else { self.storage.cells(self.dim) };
        PageLayout {
            layers,
            heads: self.kv,
            key_size,
            value_size: self.storage.cells(self.row_len()),
        }
    }

    /// Stores one token's keys and values at `slot` of one layer of a page.
    pub fn store(self, kv: &[f32], layer: &mut [f16], slot: usize) {
        for (part, values) in kv.chunks_exact(self.dim).enumerate() {
            let (start, stride) = self.cells(part, slot);
            self.storage.write(values, &mut layer[start..], stride);
        }
    }

    /// Locates the `part`th head of a token's keys and values, in the order of [`Self::store`].
    /// Returns its first cell in a layer, and the stride from one of its cells to the next.
    pub fn cells(self, part: usize, slot: usize) -> (usize, usize) {
        let PageLayout { key_size, value_size, .. } = self.layout(1);
        let (start, stride) = match part < self.kv {
            true => self.key_cells(slot),
            false => (key_size * PAGE_TOKENS + slot * value_size, 1),
        };
        (part % self.kv * self.head_len() + start, stride)
    }

    /// The first cell of a key in its head, and the stride from one of its cells to the next.
    fn key_cells(self, slot: usize) -> (usize, usize) {
        if self.latent.is_some() {
            (slot * self.layout(1).value_size, 1)
        } else {
            (slot, PAGE_TOKENS)
        }
    }

    /// The bytes that a query head attends to in one layer of a page: transposed keys, and then
    /// value rows.
    pub(crate) fn bytes_for(self, query: usize) -> Range<usize> {
        let (head, bytes) = (query / (self.queries / self.kv), self.head_len() * F16_BYTES);
        head * bytes..(head + 1) * bytes
    }

    /// How many of those are keys.
    pub(crate) fn key_bytes(self) -> usize {
        self.layout(1).key_size * PAGE_TOKENS * F16_BYTES
    }

    /// [`Self::value_dim`], padded to whole vectors of the widest instruction set.
    pub(crate) fn lanes(self) -> usize {
        self.value_dim().next_multiple_of(16)
    }

    /// The values in a row of the cache.
    pub(crate) fn row_len(self) -> usize {
        self.lanes().max(self.dim)
    }

    fn head_len(self) -> usize {
        let PageLayout { key_size, value_size, .. } = self.layout(1);
        (key_size + value_size) * PAGE_TOKENS
    }
}

/// The shape of a page: `[layer][head][keys, values]`, with sizes in cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PageLayout {
    pub layers: usize,
    pub heads: usize,
    pub key_size: usize,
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
    /// Applies RoPE to the keys at some slots of a page. `cos_sin` has the cosines of the angles,
    /// followed by their sines.
    pub fn rotate_keys(
        &mut self,
        page: &mut [f16],
        heads: Heads,
        slots: Range<usize>,
        cos_sin: &[f32],
        pairing: Pairing,
    ) {
        self.pool.for_chunks(page, heads.head_len(), |_, head| {
            let mut key = vec![0.0; heads.dim];
            for (start, stride) in slots.clone().map(|slot| heads.key_cells(slot)) {
                heads.storage.read(&head[start..], stride, &mut key);
                pairing.rotate(&mut key[heads.latent.unwrap_or(0)..], cos_sin);
                heads.storage.write(&key, &mut head[start..], stride);
            }
        });
    }
}

/// Rounds to F16, saturating: a masked position is multiplied by zero, and must give zero.
fn to_f16_saturating(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
    for x in to {
        *x = f16::from_bits(x.to_bits() - u16::from(x.is_infinite()));
    }
}
