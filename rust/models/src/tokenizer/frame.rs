//! The special tokens that go around one text or a pair, such as `[CLS] A [SEP] B [SEP]`.

use rushlight_plan::Token;
use tokenizers::{Encoding, PostProcessor};

use super::model::Library;

/// What stands for the first and the second text in a [`Layout`].
const TEXTS: [Token; 2] = [Token::MAX, Token::MAX - 1];

/// An encoder's input: one text or a pair, with the special tokens around it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedInput {
    /// The ids.
    pub tokens: Vec<Token>,
    /// The index of the first token of type 1, or the number of tokens if all have type 0.
    pub second_start: usize,
}

/// An input in which each text is one placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Layout(EncodedInput);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    pub single: Layout,
    pub pair: Layout,
    /// Whether a text that is too long loses its start, and not its end.
    pub truncates_left: bool,
}

impl Layout {
    /// Shows what the post-processor does by giving it placeholders.
    fn processed(library: &Library, is_pair: bool) -> Option<Self> {
        let [first, second] = [0, 1].map(|kind| {
            let placeholder = tokenizers::Token::new(TEXTS[kind], String::new(), (0, 0));
            Encoding::from_tokens(vec![placeholder], kind as u32)
        });
        let processor = library.get_post_processor()?;
        let processed = processor.process(first, is_pair.then_some(second), true).ok()?;
        let tokens = processed.get_ids().to_vec();
        let second_start = processed.get_type_ids().iter().position(|&kind| kind == 1);
        Some(Self(EncodedInput { second_start: second_start.unwrap_or(tokens.len()), tokens }))
    }

    /// The layout of these tokens, all of type 0.
    fn untyped(tokens: &[Option<Token>]) -> Self {
        let tokens: Vec<_> = tokens.iter().flatten().copied().collect();
        Self(EncodedInput { second_start: tokens.len(), tokens })
    }

    pub fn special_tokens(&self) -> impl Iterator<Item = Token> {
        self.0.tokens.iter().copied().filter(|token| !TEXTS.contains(token))
    }

    pub fn fill(&self, texts: [&[Token]; 2]) -> EncodedInput {
        let expanded = |slots: &[Token]| -> Vec<Token> {
            let parts = slots.iter().map(|slot| match TEXTS.iter().position(|it| it == slot) {
                Some(text) => texts[text],
                None => std::slice::from_ref(slot),
            });
            parts.flatten().copied().collect()
        };
        let (first, second) = self.0.tokens.split_at(self.0.second_start);
        let mut tokens = expanded(first);
        let second_start = tokens.len();
        tokens.extend(expanded(second));
        EncodedInput { tokens, second_start }
    }
}

impl Frame {
    /// `opening A closing`, and `opening A closing separator B closing`, all of type 0.
    pub fn around(
        opening: Option<Token>,
        closing: Option<Token>,
        separator: Option<Token>,
    ) -> Self {
        let [first, second] = TEXTS.map(Some);
        Self {
            single: Layout::untyped(&[opening, first, closing]),
            pair: Layout::untyped(&[opening, first, closing, separator, second, closing]),
            truncates_left: false,
        }
    }

    /// That of the post-processor, if there is one.
    pub fn of(library: &Library) -> Self {
        let bare = Self::around(None, None, None);
        Self {
            single: Layout::processed(library, false).unwrap_or(bare.single),
            pair: Layout::processed(library, true).unwrap_or(bare.pair),
            ..bare
        }
    }

    /// Gives type 1 to the second text and what follows it, as BERT does, or else to no token.
    pub fn with_types(mut self, has_types: bool) -> Self {
        let EncodedInput { tokens, second_start } = &mut self.pair.0;
        let second = tokens.iter().position(|&token| token == TEXTS[1]);
        *second_start = second.filter(|_| has_types).unwrap_or(tokens.len());
        self
    }

    /// The special tokens that a single text starts and ends with.
    pub fn ends(&self) -> [Option<Token>; 2] {
        let tokens = &self.single.0.tokens;
        [tokens.first(), tokens.last()].map(|token| token.copied().filter(|&it| it != TEXTS[0]))
    }
}
