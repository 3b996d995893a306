//! The marks that a reasoning model puts around its thinking, in one vocabulary.

use std::sync::OnceLock;

use super::Tokenizer;
use crate::{Token, mask};

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

/// Where some bytes leave the search for [`CLOSE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// They end with this many of its bytes.
    Matched(usize),
    /// It ends after this many of them.
    Found(usize),
}

/// Goes on with a search whose text so far ends with `matched` bytes of the mark.
pub(crate) fn search(mut matched: usize, bytes: &[u8]) -> Search {
    for (index, &byte) in bytes.iter().enumerate() {
        // Only its first byte can start it anew.
        matched =
            if byte == CLOSE.as_bytes()[matched] { matched + 1 } else { (byte == b'<').into() };
        if matched == CLOSE.len() {
            return Search::Found(index + 1);
        }
    }
    Search::Matched(matched)
}

pub(crate) fn without_newlines(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|&&byte| byte == b'\n').count()..]
}

/// Masks that are worked out when they are first needed.
#[derive(Default)]
pub(super) struct Masks {
    thinking: [OnceLock<Vec<u32>>; CLOSE.len()],
    newlines: OnceLock<Vec<u32>>,
}

impl Tokenizer {
    /// The tokens that are the two marks, where the vocabulary has them.
    pub(crate) fn marks(&self) -> [Option<Token>; 2] {
        [OPEN, CLOSE].map(|mark| self.library.token_to_id(mark))
    }

    /// What a token adds to the thinking. The closing mark may be a control token.
    pub(crate) fn thought(&self, token: Token) -> &[u8] {
        if self.piece(token) == CLOSE.as_bytes() { self.piece(token) } else { self.text(token) }
    }

    /// The tokens that go on thinking, or end it without starting the answer.
    pub(crate) fn thinking_mask(&self, matched: usize) -> &[u32] {
        self.masks.thinking[matched].get_or_init(|| {
            self.mask(|bytes| match search(matched, bytes) {
                Search::Matched(_) => true,
                Search::Found(end) => without_newlines(&bytes[end..]).is_empty(),
            })
        })
    }

    /// The tokens that are nothing but line ends.
    pub(crate) fn newline_mask(&self) -> &[u32] {
        self.masks.newlines.get_or_init(|| self.mask(|bytes| without_newlines(bytes).is_empty()))
    }

    fn mask(&self, allows: impl Fn(&[u8]) -> bool) -> Vec<u32> {
        let mut mask = vec![0; self.size().div_ceil(32)];
        for token in (0..self.size() as Token).filter(|token| !self.ends.contains(token)) {
            let bytes = self.thought(token);
            if !bytes.is_empty() && allows(bytes) {
                mask::allow(&mut mask, token);
            }
        }
        mask
    }
}
