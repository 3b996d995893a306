//! The bytes of every token of a vocabulary, in one allocation.

use crate::Token;

/// The bytes of each token.
pub(super) struct Spellings {
    pub bytes: Vec<u8>,
    /// Where each token starts in `bytes`, and where the last ends.
    pub offsets: Vec<u32>,
}

impl Spellings {
    pub fn of(&self, token: Token) -> &[u8] {
        let token = token as usize;
        &self.bytes[self.offsets[token] as usize..self.offsets[token + 1] as usize]
    }
}
