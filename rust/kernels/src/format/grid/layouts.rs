//! Where each vector-quantized format keeps the indexes, signs and sub-scales of a run.

use super::grids;
use crate::simd::{Simd, WordTable};

pub(crate) trait Layout {
    const BLOCK_BYTES: usize;
    /// The weights that one index stands for: 8 or 4.
    const VECTOR: usize;
    /// The grid, as [`Table::words`](super::table::Table::words).
    const GRID_WORDS: &[u32];
    /// The grid, as [`Table::packed`](super::table::Table::packed).
    const GRID_PACKED: &[u16];
    /// The magnitude that each level stands for, ascending.
    const LEVELS: &[u8];
    /// What a magnitude of 1 is worth under a sub-scale of 0, as a share of the block's scale.
    const UNIT: f32;
    /// Whether each half of a run has its own sub-scale.
    const HAS_TWO_SUB_SCALES: bool = false;

    /// `word` loads the four bytes at an offset in the block.
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S>;
}

impl<L: Layout> WordTable for L {
    const WORDS: &[u32] = L::GRID_WORDS;
}

/// The fields of a run, for one row in each lane.
pub(crate) struct Fields<S: Simd> {
    /// An index in each 16 bits, above which may be anything. A run's 8 vectors are in order. If it
    /// has only 4, the first element has vectors 0 and 2, and the second 1 and 3.
    pub indexes: [S::I; 4],
    /// Bit `i` is set if weight `i` is negative.
    pub signs: S::I,
    /// In the lowest nibble, or the lowest two.
    pub sub_scales: S::I,
}

const IQ2_LEVELS: &[u8] = &[8, 25, 43];

/// Each run has four indexes of a byte, and then a word of [`seven_bit_signs`] and the sub-scale.
pub(crate) struct Iq2Xxs;

impl Layout for Iq2Xxs {
    const BLOCK_BYTES: usize = 66;
    const VECTOR: usize = 8;
    const GRID_WORDS: &[u32] = &grids::IQ2_XXS.words;
    const GRID_PACKED: &[u16] = &grids::IQ2_XXS.packed;
    const LEVELS: &[u8] = IQ2_LEVELS;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S> {
        let (even, rest) = (word(2 + 8 * run), word(6 + 8 * run));
        let odd = simd.shr(even, 8);
        let (signs, sub_scales) = (seven_bit_signs(simd, rest), simd.shr(rest, 28));
        Fields { indexes: [even, odd, even, odd], signs, sub_scales }
    }
}

/// Each vector has 16 bits: an index of 9, and 7 signs. The sub-scales' nibbles follow them all.
pub(crate) struct Iq2Xs;

impl Layout for Iq2Xs {
    const BLOCK_BYTES: usize = 74;
    const VECTOR: usize = 8;
    const GRID_WORDS: &[u32] = &grids::IQ2_XS.words;
    const GRID_PACKED: &[u16] = &grids::IQ2_XS.packed;
    const LEVELS: &[u8] = IQ2_LEVELS;
    const UNIT: f32 = 0.125;
    const HAS_TWO_SUB_SCALES: bool = true;

    #[inline(always)]
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S> {
        let (first, second) = (word(2 + 8 * run), word(6 + 8 * run));
        let even = simd.pair(first, second);
        let odd = simd.pair(simd.shr(first, 16), simd.shr(second, 16));
        let signs = simd.xor(simd.field(even, 9, 0x007f_007f), simd.field(odd, 1, 0x7f00_7f00));
        let (signs, sub_scales) = (with_parity(simd, signs), run_byte(simd, word, 66, run));
        Fields { indexes: [even, odd, even, odd], signs, sub_scales }
    }
}

/// The indexes' low bytes, all signs, the indexes' 2 high bits, and the sub-scales' nibbles.
pub(crate) struct Iq2S;

impl Layout for Iq2S {
    const BLOCK_BYTES: usize = 82;
    const VECTOR: usize = 8;
    const GRID_WORDS: &[u32] = &grids::IQ2_S.words;
    const GRID_PACKED: &[u16] = &grids::IQ2_S.packed;
    const LEVELS: &[u8] = IQ2_LEVELS;
    const UNIT: f32 = 0.125;
    const HAS_TWO_SUB_SCALES: bool = true;

    #[inline(always)]
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S> {
        let (low, high) = (word(2 + 4 * run), run_byte(simd, word, 66, run));
        let high = simd.xor(simd.shl(high, 8), simd.shl(high, 20));
        let even = simd.xor(simd.field(low, 0, 0x00ff_00ff), simd.field(high, 0, 0x0300_0300));
        let odd = simd.xor(simd.field(low, 8, 0x00ff_00ff), simd.field(high, 2, 0x0300_0300));
        let (signs, sub_scales) = (word(34 + 4 * run), run_byte(simd, word, 74, run));
        Fields { indexes: [even, odd, even, odd], signs, sub_scales }
    }
}

/// All indexes, of a byte each, and then each run's word of [`seven_bit_signs`] and its sub-scale.
pub(crate) struct Iq3Xxs;

impl Layout for Iq3Xxs {
    const BLOCK_BYTES: usize = 98;
    const VECTOR: usize = 4;
    const GRID_WORDS: &[u32] = &grids::IQ3_XXS.words;
    const GRID_PACKED: &[u16] = &grids::IQ3_XXS.packed;
    const LEVELS: &[u8] = &[4, 12, 20, 28, 36, 44, 52, 62];
    const UNIT: f32 = 0.25;

    #[inline(always)]
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S> {
        let rest = word(66 + 4 * run);
        let (signs, sub_scales) = (seven_bit_signs(simd, rest), simd.shr(rest, 28));
        Fields { indexes: eight_low_bytes(simd, word, run), signs, sub_scales }
    }
}

/// The indexes' low bytes, their high bits, all signs, and the sub-scales' nibbles.
pub(crate) struct Iq3S;

impl Layout for Iq3S {
    const BLOCK_BYTES: usize = 110;
    const VECTOR: usize = 4;
    const GRID_WORDS: &[u32] = &grids::IQ3_S.words;
    const GRID_PACKED: &[u16] = &grids::IQ3_S.packed;
    const LEVELS: &[u8] = &[1, 3, 5, 7, 9, 11, 13, 15];
    const UNIT: f32 = 1.0;

    #[inline(always)]
    fn fields<S: Simd>(simd: S, word: impl Fn(usize) -> S::I + Copy, run: usize) -> Fields<S> {
        let (mut indexes, high) = (eight_low_bytes(simd, word, run), run_byte(simd, word, 66, run));
        let high = simd.xor(simd.shl(high, 8), simd.shl(high, 23));
        for i in 0..4 {
            indexes[i] = simd.xor(indexes[i], simd.field(high, 2 * i, 0x0100_0100));
        }
        Fields { indexes, signs: word(74 + 4 * run), sub_scales: simd.shr(word(106), 4 * run) }
    }
}

/// A run's own byte, among the 8 at `offset`.
#[inline(always)]
fn run_byte<S: Simd>(simd: S, word: impl Fn(usize) -> S::I, offset: usize, run: usize) -> S::I {
    simd.field(word(offset + run / 4 * 4), run % 4 * 8, 0xff)
}

/// The low bytes of a run's indexes in an IQ3 format, each widened to 16 bits.
#[inline(always)]
fn eight_low_bytes<S: Simd>(simd: S, word: impl Fn(usize) -> S::I, run: usize) -> [S::I; 4] {
    let mut indexes = [simd.splat_int(0); 4];
    for i in 0..4 {
        let bytes = word(2 + 8 * run + i / 2 * 4);
        let (first, second) = (simd.shr(bytes, i % 2 * 16), simd.shr(bytes, i % 2 * 16 + 8));
        indexes[i] = simd.field(simd.pair(first, second), 0, 0x00ff_00ff);
    }
    indexes
}

/// All signs of a run, from a word that starts with the first 7 of each 8.
#[inline(always)]
fn seven_bit_signs<S: Simd>(simd: S, word: S::I) -> S::I {
    let mut bytes = simd.splat_int(0);
    for i in 0..4 {
        bytes = simd.xor(bytes, simd.field(simd.shl(word, i), 0, 0x7f << (8 * i)));
    }
    with_parity(simd, bytes)
}

/// Sets the top bit of each byte, so that an even number of its 8 weights are negative.
#[inline(always)]
fn with_parity<S: Simd>(simd: S, bytes: S::I) -> S::I {
    let mut parity = bytes;
    for step in 0..3 {
        parity = simd.xor(parity, simd.shl(parity, 1 << step));
    }
    simd.xor(bytes, simd.field(parity, 0, 0x8080_8080_u32 as i32))
}
