//! Speculative decoding: proposes draft tokens, so that one forward pass can verify several.
//!
//! Drafts are the text that the grammar forces, or else come from prompt lookup. A draft token is
//! accepted only if the sampler chooses it anyway, so it can't change an answer. Drafts are scored
//! whether or not they are run, and run only while their kind has been paying.

use std::collections::VecDeque;

use rushlight_grammar::Matcher;
use rushlight_plan::Token;

use super::prompt_lookup::{LONGEST_MATCH, PromptLookup};
use crate::decode::{TokenTable, mask};

const MAX_TOKENS: usize = 12;
/// How much of the answer shows its style.
const STYLE_TOKENS: usize = 96;
/// Tokens before a forced text that decide how it is cut into tokens.
const CONTEXT_TOKENS: usize = 2;
/// The weight of the latest draft token in a kind's record.
const LEARNING_RATE: f32 = 0.12;

/// Kind 0 is text that the grammar forces. Kind `n` continues a match of `n` tokens, or more.
const KINDS: usize = LONGEST_MATCH + 1;
const FREE_ODDS: [f32; KINDS] = [0.0, 0.1, 0.3, 0.5, 0.7];
/// Constrained text is mostly copied from its prompt.
const CONSTRAINED_ODDS: [f32; KINDS] = [0.9, 0.5, 0.6, 0.7, 0.8];

pub(super) struct Drafter {
    /// How often each kind of draft token has been accepted.
    odds: [f32; KINDS],
    drafts: VecDeque<(Token, usize)>,
    lookup: PromptLookup,
}

impl Drafter {
    pub fn new(constrained: bool) -> Self {
        Self {
            odds: if constrained { CONSTRAINED_ODDS } else { FREE_ODDS },
            drafts: VecDeque::new(),
            lookup: PromptLookup::default(),
        }
    }

    /// Scores the next draft token against the token that was chosen.
    pub fn observe(&mut self, token: Token) {
        let Some((draft, kind)) = self.drafts.pop_front() else { return };
        self.odds[kind] += LEARNING_RATE * (f32::from(draft == token) - self.odds[kind]);
        if draft != token {
            self.drafts.clear();
        }
    }

    /// The tokens after `tokens` that are likelier than `cost` to be kept. The first `prompt`
    /// weren't generated, and a grammar comes with the mask of its next token.
    pub fn propose(
        &mut self,
        (tokens, prompt): (&[Token], usize),
        grammar: Option<(&Matcher, &[u32])>,
        tokenizer: &TokenTable,
        cost: f32,
    ) -> impl Iterator<Item = Token> {
        let forced = grammar.map(|(matcher, _)| forced(matcher, &tokens[prompt..], tokenizer));
        self.drafts =
            forced.into_iter().flatten().take(MAX_TOKENS).map(|token| (token, 0)).collect();
        if self.drafts.is_empty() {
            let allows = |token| grammar.is_none_or(|(_, mask)| mask::has(mask, token));
            let (following, matched) = self.lookup.continuation(tokens, tokenizer, allows);
            let kinds = (matched..).map(|length| length.min(KINDS - 1));
            self.drafts.extend(following.iter().copied().zip(kinds).take(MAX_TOKENS));
        }
        let (odds, mut chance) = (self.odds, 1.0);
        self.drafts.iter().map_while(move |&(token, kind)| {
            chance *= odds[kind];
            (chance > cost).then_some(token)
        })
    }
}

/// The text that the grammar forces but for whitespace, spaced as the answer has been so far.
fn forced(matcher: &Matcher, answer: &[Token], tokenizer: &TokenTable) -> Vec<Token> {
    let spell = |count: usize| -> Vec<u8> {
        answer[answer.len().saturating_sub(count)..]
            .iter()
            .flat_map(|&token| tokenizer.piece(token))
            .copied()
            .collect()
    };
    let text = matcher.forced_text(&spell(STYLE_TOKENS), 8 * MAX_TOKENS);
    if text.is_empty() {
        return Vec::new();
    }
    let whole = [spell(CONTEXT_TOKENS), text.clone()].concat();
    let tokens = tokenizer.encode_text(&String::from_utf8_lossy(&whole)).unwrap_or_default();
    // Only if the cut falls between two of its tokens, is this how the model would go on.
    let mut rest = &text[..];
    let fitting = tokens.iter().rev().map_while(|&token| {
        rest = rest.strip_suffix(tokenizer.piece(token)).filter(|_| !rest.is_empty())?;
        Some(token)
    });
    let count = fitting.count();
    if rest.is_empty() { tokens[tokens.len() - count..].to_vec() } else { Vec::new() }
}
