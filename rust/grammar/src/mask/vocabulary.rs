//! A model's tokens as bytes, with the mask work that every grammar shares.

use std::sync::{Arc, Mutex};

use super::loop_cache::LoopMaskCache;
use super::spellings::Spellings;
use super::trie::{Entry, Trie};
use crate::{Error, Result, Token};

/// Bytes of all tokens together, which keeps the trie's indexes within 32 bits.
const MAX_BYTES: usize = 1 << 30;

/// The tokens that a [`Matcher`](crate::Matcher) chooses among. Clones share their caches.
#[derive(Clone)]
pub struct Vocabulary(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub spellings: Spellings,
    pub ends: Vec<Token>,
    /// Whether each token is text. The others have no bytes, or end or control something.
    is_text: Vec<bool>,
    /// The trie of the text tokens.
    pub trie: Trie,
    /// The tokens that start inside a character.
    pub continuations: Vec<Token>,
    pub loop_masks: Mutex<LoopMaskCache>,
}

impl Vocabulary {
    /// `ends` may come only where a text is complete. `special` tokens are never text, and only a
    /// token reference takes them.
    pub fn new<'a>(
        tokens: impl IntoIterator<Item = &'a [u8]>,
        ends: &[Token],
        special: &[Token],
    ) -> Result<Self> {
        let mut spellings = Spellings { bytes: Vec::new(), offsets: vec![0] };
        let mut is_text = Vec::new();
        for bytes in tokens {
            if bytes.len() > u16::MAX.into() || spellings.bytes.len() + is_text.len() > MAX_BYTES {
                return Err(Error::new(format!(
                    "token {} is beyond the limit of {} bytes for one, or {MAX_BYTES} for all",
                    is_text.len(),
                    u16::MAX
                )));
            }
            spellings.bytes.extend(bytes);
            spellings.offsets.push(spellings.bytes.len() as u32);
            is_text.push(!bytes.is_empty());
        }
        let size = is_text.len();
        for &token in ends.iter().chain(special) {
            *is_text.get_mut(token as usize).ok_or_else(|| out_of_range(token, size))? = false;
        }

        let text = || (0..size as Token).filter(|&token| is_text[token as usize]);
        let trie = Trie::new(&spellings, text().map(|token| Entry { token, skip: 0 }));
        let continuations = text().filter(|&token| spellings.of(token)[0] & 0xc0 == 0x80).collect();
        let (ends, loop_masks) = (ends.to_vec(), Mutex::default());
        Ok(Self(Arc::new(Shared { spellings, ends, is_text, trie, continuations, loop_masks })))
    }

    /// The number of tokens.
    pub fn size(&self) -> usize {
        self.0.is_text.len()
    }

    /// The length of a mask, in words of 32 bits.
    pub fn words(&self) -> usize {
        self.size().div_ceil(32)
    }

    /// The tokens that end a text.
    pub fn ends(&self) -> &[Token] {
        &self.0.ends
    }

    /// The tokens that aren't text: those that are special, end a text or have no bytes.
    pub fn special(&self) -> impl Iterator<Item = Token> {
        (0..self.size() as Token).filter(|&token| !self.0.is_text[token as usize])
    }

    /// A token's bytes, or a special token's spelling.
    pub fn spelling(&self, token: Token) -> Option<&[u8]> {
        ((token as usize) < self.size()).then(|| self.0.spellings.of(token))
    }

    /// What a token adds to the text.
    pub(crate) fn text(&self, token: Token) -> &[u8] {
        if self.0.is_text[token as usize] { self.0.spellings.of(token) } else { &[] }
    }
}

pub(super) fn out_of_range(token: Token, size: usize) -> Error {
    Error::new(format!("token id {token} is out of range for a vocabulary of {size}"))
}
