//! Sets of tokens, as grammars give them: token `t` is bit `t % 32` of word `t / 32`.

use rushlight_plan::Token;

/// A token beyond its end is not in it.
pub(crate) fn has(mask: &[u32], token: Token) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

pub(crate) fn allow(mask: &mut [u32], token: Token) {
    mask[token as usize / 32] |= 1 << (token % 32);
}

pub(crate) fn ban(mask: &mut [u32], token: Token) {
    mask[token as usize / 32] &= !(1 << (token % 32));
}
