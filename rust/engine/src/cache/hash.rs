//! Names a prefix of whole pages by a hash of its tokens.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::Token;

/// Two SipHashes with random keys, so that no caller can construct a collision.
static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);

/// The hash of all the tokens before a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PrefixHash([u64; 2]);

impl PrefixHash {
    fn then(self, page: &[Token]) -> Self {
        Self(HASHERS.each_ref().map(|hasher| hasher.hash_one((self.0, page))))
    }
}

/// The hashes of a growing list of tokens: the `n`th is of its first `n + 1` pages.
#[derive(Default)]
pub(crate) struct PrefixHashes(Vec<PrefixHash>);

impl PrefixHashes {
    /// Hashes the pages that have been completed since the last call.
    pub fn extend(&mut self, tokens: &[Token]) {
        for page in tokens.chunks_exact(PAGE_TOKENS).skip(self.0.len()) {
            self.0.push(self.before(self.0.len()).then(page));
        }
    }

    /// The hash of the tokens before the page of this index.
    pub fn before(&self, page: usize) -> PrefixHash {
        page.checked_sub(1).map_or(PrefixHash::default(), |last| self.0[last])
    }
}
