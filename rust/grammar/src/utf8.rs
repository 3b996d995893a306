//! Incremental UTF-8 validation. A token reference accepts a token whatever its bytes, so the
//! automaton alone doesn't keep the text valid.

use crate::bytes::ByteSet;

/// The bytes that the current character still needs, and the range of the next of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Utf8 {
    missing: u8,
    next: (u8, u8),
}

impl Utf8 {
    /// Between two characters.
    pub const WHOLE: Self = Self { missing: 0, next: (0x80, 0xbf) };

    /// `None` if `bytes` rule out valid UTF-8.
    pub fn read(self, bytes: &[u8]) -> Option<Self> {
        bytes.iter().try_fold(self, |Self { missing, next: (low, high) }, &byte| {
            let (missing, low, high) = match (missing, byte) {
                (1.., _) if (low..=high).contains(&byte) => (missing - 1, 0x80, 0xbf),
                (0, 0x00..=0x7f) => (0, 0x80, 0xbf),
                (0, 0xc2..=0xdf) => (1, 0x80, 0xbf),
                (0, 0xe0) => (2, 0xa0, 0xbf),
                (0, 0xed) => (2, 0x80, 0x9f),
                (0, 0xe1..=0xef) => (2, 0x80, 0xbf),
                (0, 0xf0) => (3, 0x90, 0xbf),
                (0, 0xf1..=0xf3) => (3, 0x80, 0xbf),
                (0, 0xf4) => (3, 0x80, 0x8f),
                _ => return None,
            };
            Some(Self { missing, next: (low, high) })
        })
    }

    /// The bytes that may come next.
    pub fn next_bytes(self) -> ByteSet {
        match self.missing {
            0 => ByteSet::range(0..=0x7f) | ByteSet::range(0xc2..=0xf4),
            _ => ByteSet::range(self.next.0..=self.next.1),
        }
    }

    pub fn missing(self) -> usize {
        self.missing.into()
    }
}
