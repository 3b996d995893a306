//! Indexes into a table, for the instruction sets that load each entry by itself.

use std::marker::PhantomData;

use super::Simd;

/// A table for [`Simd::gather`]. Its length is a power of two.
pub(crate) trait WordTable {
    const WORDS: &[u32];
}

/// Two indexes for each of up to 8 lanes, all within the table `T`.
///
/// They are in memory, because scalar loads fetch them faster than extractions from a register. A
/// load that closely follows the vector's store has to wait for it, so make them well ahead.
#[repr(align(32))]
pub(crate) struct Indexes<T>([u16; 16], PhantomData<T>);

impl<T: WordTable> Indexes<T> {
    pub const ZERO: Self = Self([0; 16], PhantomData);

    /// Takes an index from each 16-bit half of a lane, and ignores the bits above it.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, indexes: S::I) {
        const { assert!(T::WORDS.len().is_power_of_two() && T::WORDS.len() < 1 << 15) };
        let mask = (T::WORDS.len() as i32 - 1) * 0x0001_0001;
        simd.store_int(simd.field(indexes, 0, mask), bytemuck::cast_slice_mut(&mut self.0));
    }

    /// Lane `i` has those at `2 * i` and `2 * i + 1`.
    #[inline(always)]
    pub(super) fn get(&self) -> &[u16; 16] {
        &self.0
    }
}
