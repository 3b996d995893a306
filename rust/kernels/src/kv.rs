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
/// Values that are encoded together.
pub(crate) const BLOCK: usize = 32;

/// How the cache stores its values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    /// A cell each.
    #[default]
    F16,
    /// A block of Q8_0, which is 17 cells, for each 32. A head's size must be a multiple of that.
    Q8_0,
}

impl KvType {
    pub(crate) fn cells(self, values: usize) -> usize {
        match self {
            Self::F16 => values,
            Self::Q8_0 => values / BLOCK * Format::Q8_0.block_bytes() / F16_BYTES,
        }
    }

    /// Writes `values` to every `step`th of `cells`.
    fn write(self, values: &[f32], cells: &mut [f16], step: usize) {
        let mut cells = cells.iter_mut().step_by(step);
        for block in values.chunks(BLOCK) {
            let encoded = &mut [f16::ZERO; BLOCK][..self.cells(block.len())];
            match self {
                Self::F16 => narrow(block, encoded),
                Self::Q8_0 => Format::Q8_0.quantize(block, bytemuck::cast_slice_mut(encoded)),
            }
            encoded.iter().zip(&mut cells).for_each(|(encoded, cell)| *cell = *encoded);
        }
    }

    fn read(self, cells: &[f16], step: usize, values: &mut [f32]) {
        let mut cells = cells.iter().step_by(step);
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
    /// In latent attention, the first so many of a key are also its value, and the rest rotate.
    pub latent: Option<usize>,
    /// How the cache stores them.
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
            let (start, step) = self.cells(part, slot);
            self.storage.write(values, &mut layer[start..], step);
        }
    }

    /// Where the `part`th [`Self::dim`] values of what [`Self::store`] takes start in a layer, and
    /// the step from one of their cells to the next.
    pub fn cells(self, part: usize, slot: usize) -> (usize, usize) {
        let PageLayout { key_size, value_size, .. } = self.layout(1);
        let (start, step) = match part < self.kv {
            true => self.key_cells(slot),
            false => (key_size * PAGE_TOKENS + slot * value_size, 1),
        };
        (part % self.kv * self.head_len() + start, step)
    }

    /// Where a key starts in its head, and the step from one of its cells to the next.
    fn key_cells(self, slot: usize) -> (usize, usize) {
        if self.latent.is_some() {
            (slot * self.layout(1).value_size, 1)
        } else {
            (slot, PAGE_TOKENS)
        }
    }

    /// One head's keys and rows in one layer of a page.
    pub(crate) fn head(self, page: &[u8], layer: usize, head: usize) -> (&[u8], &[u8]) {
        let bytes = self.head_len() * F16_BYTES;
        page[(layer * self.kv + head) * bytes..][..bytes]
            .split_at(self.layout(1).key_size * PAGE_TOKENS * F16_BYTES)
    }

    /// The values of a result, with their padding.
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
    /// Rotates the keys at some slots of a page. `turns(layer)` has the cosines of a layer's
    /// angles and then their sines.
    pub fn rotate_keys<'a>(
        &mut self,
        page: &mut [f16],
        heads: Heads,
        slots: Range<usize>,
        turns: impl Fn(usize) -> (&'a [f32], Pairing) + Sync,
    ) {
        self.pool.for_chunks(page, heads.head_len(), |index, head| {
            let ((turns, pairing), mut key) = (turns(index / heads.kv), vec![0.0; heads.dim]);
            for (start, step) in slots.clone().map(|slot| heads.key_cells(slot)) {
                heads.storage.read(&head[start..], step, &mut key);
                pairing.rotate(&mut key[heads.latent.unwrap_or(0)..], turns);
                heads.storage.write(&key, &mut head[start..], step);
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
