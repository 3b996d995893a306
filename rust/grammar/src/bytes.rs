//! Sets of byte values.

use std::ops::{BitAnd, BitOr, Not, RangeInclusive};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ByteSet(pub [u64; 4]);

impl ByteSet {
    pub const NONE: Self = Self([0; 4]);

    pub fn of(byte: u8) -> Self {
        let mut set = Self::NONE;
        set.0[usize::from(byte / 64)] = 1 << (byte % 64);
        set
    }

    pub fn range(bytes: RangeInclusive<u8>) -> Self {
        let below = |end: u32| {
            Self([0, 64, 128, 192].map(|base| !u64::MAX.unbounded_shl(end.saturating_sub(base))))
        };
        below(u32::from(*bytes.end()) + 1) & !below(u32::from(*bytes.start()))
    }

    #[inline]
    pub fn has(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// The least and the greatest member.
    pub fn bounds(&self) -> Option<(u8, u8)> {
        let low = self.0.iter().position(|&word| word != 0)?;
        let high = self.0.iter().rposition(|&word| word != 0)?;
        Some((
            (low as u32 * 64 + self.0[low].trailing_zeros()) as u8,
            (high as u32 * 64 + self.0[high].ilog2()) as u8,
        ))
    }

    pub fn iter(self) -> impl Iterator<Item = u8> {
        (0..4).flat_map(move |index| ones(self.0[index]).map(move |bit| index as u8 * 64 + bit))
    }
}

/// The positions of a word's set bits.
fn ones(mut word: u64) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then_some(word.trailing_zeros() as u8);
        word &= word.wrapping_sub(1);
        bit
    })
}

impl BitOr for ByteSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl BitAnd for ByteSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}

impl Not for ByteSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}
