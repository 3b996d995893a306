//! Text to tokens: a short text by the `tokenizers` library, and a long one piece by piece.
//!
//! The library finishes each step for the whole text before the next, and keeps every word with its
//! offsets, in up to 400 bytes for each byte. Here a word goes through all steps before the next
//! word is found. That takes a few plain copies of the text at most, and can stop at any token.

use rushlight_plan::{Error, Result, Token};
use tokenizers::{AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer};

use super::added::{AddedTokens, Found};
use super::merge::Merger;
use super::model::Library;
use super::normalize::Normalizers;
use super::text::{Part, occurrences, replaced, untokenizable};
use super::words::PreTokenizers;

/// A prompt of up to this many bytes is tokenized to its end, so that the error has its length.
pub(super) const COUNTED_BYTES: usize = 1 << 20;
/// The tokens between two chances to stop: some milliseconds.
pub(super) const CHECK_INTERVAL: usize = 1 << 14;

/// How to tokenize a text.
#[derive(Clone, Copy)]
pub struct EncodeOptions<'a> {
    /// Whether spellings of control tokens become those tokens.
    pub special: bool,
    /// Whether the result starts with the model's BOS, once.
    pub add_bos: bool,
    /// The string that `protect` put into parts of the text, which is taken out again.
    pub guard: Option<&'a str>,
    /// The context that the text is a prompt for. Once a text of over 1 MiB has more than twice
    /// that many tokens, it is refused, and the rest is not tokenized.
    pub context: Option<usize>,
    /// The size of the pieces that the library gets. The result doesn't depend on it.
    pub piece_bytes: usize,
    /// Is asked now and then during a long text. If it says so, the result is [`Error::Cancelled`].
    pub should_stop: &'a dyn Fn() -> bool,
}

impl Default for EncodeOptions<'_> {
    fn default() -> Self {
        // The library's work on 8 KiB takes a few megabytes at worst.
        Self {
            special: false,
            add_bos: false,
            guard: None,
            context: None,
            piece_bytes: 8 << 10,
            should_stop: &|| false,
        }
    }
}

/// What tokenizing needs beside the library's tokenizer.
pub(super) struct Encoder {
    /// The library's added tokens, set to pass over control tokens.
    text_only: AddedVocabulary,
    before_normalizing: AddedTokens,
    normalizers: Normalizers,
    after_normalizing: AddedTokens,
    longest_token: usize,
}

impl Encoder {
    pub fn new(library: &Library, spellings: &[String]) -> Result<Self> {
        let added = library.get_added_vocabulary();
        let mut text_only = added.clone();
        text_only.set_encode_special_tokens(true);
        Ok(Self {
            text_only,
            before_normalizing: AddedTokens::new(added, false)?,
            normalizers: Normalizers::new(library.get_normalizer())?,
            after_normalizing: AddedTokens::new(added, true)?,
            longest_token: spellings.iter().map(String::len).max().unwrap_or(0),
        })
    }

    pub fn encode(
        &self,
        library: &Library,
        bos: Option<Token>,
        text: &str,
        mut options: EncodeOptions<'_>,
    ) -> Result<Vec<Token>> {
        options.guard = options.guard.filter(|guard| text.contains(guard));
        let context = options.context.filter(|_| text.len() > COUNTED_BYTES);
        // The BOS that has been added, until the text's first token has been compared with it.
        let mut added_bos = bos.filter(|_| options.add_bos);
        let mut ids = Vec::from_iter(added_bos);
        let mut emit = |token: Token| {
            if added_bos.take() != Some(token) {
                ids.try_reserve(1)?;
                ids.push(token);
            }
            if ids.len().is_multiple_of(CHECK_INTERVAL) && (options.should_stop)() {
                return Err(Error::Cancelled);
            }
            match context.filter(|context| ids.len() > context.saturating_mul(2)) {
                Some(context) => Err(Error::ContextLengthAtLeast { prompt: ids.len(), context }),
                None => Ok(()),
            }
        };
        if text.len() <= options.piece_bytes {
            self.encode_whole(library, text, options, &mut emit)?;
        } else {
            self.encode_in_pieces(library, text, options, &mut emit)?;
        }
        Ok(ids)
    }

    fn encode_whole(
        &self,
        library: &Library,
        text: &str,
        options: EncodeOptions<'_>,
        emit: &mut impl FnMut(Token) -> Result<()>,
    ) -> Result<()> {
        let added = if options.special { library.get_added_vocabulary() } else { &self.text_only };
        let mut splits = added.extract_and_normalize(library.get_normalizer(), text);
        if let Some(guard) = options.guard {
            splits.normalize(|split| split.replace(guard, "")).map_err(untokenizable)?;
        }
        if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits).map_err(untokenizable)?;
        }
        splits
            .tokenize(|split| library.get_model().tokenize(split.get()))
            .map_err(untokenizable)?;

        let splits = splits.get_splits(OffsetReferential::Normalized, OffsetType::None);
        let mut tokens = splits.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten());
        tokens.try_for_each(|token| emit(token.id))
    }

    pub fn encode_in_pieces(
        &self,
        library: &Library,
        text: &str,
        EncodeOptions { special, guard, piece_bytes, .. }: EncodeOptions<'_>,
        emit: &mut impl FnMut(Token) -> Result<()>,
    ) -> Result<()> {
        let pre_tokenizers = PreTokenizers::new(library.get_pre_tokenizer())?;
        let merger = Merger {
            model: library.get_model(),
            step: piece_bytes,
            longest_token: self.longest_token,
        };
        let mut after_normalizing = |found: Found<'_>| match found {
            Found::Token(token) => emit(token),
            Found::Text(part) => {
                let unguarded = (guard.filter(|guard| part.text.contains(guard)))
                    .map(|guard| replaced(part.text, occurrences(part.text, guard), ""))
                    .transpose()?;
                let part = Part { text: unguarded.as_deref().unwrap_or(part.text), ..part };
                pre_tokenizers.split(part, &mut |word| merger.encode(word, emit))
            }
        };
        self.before_normalizing.split(Part { text, is_first: true }, special, |found| match found {
            Found::Token(_) => after_normalizing(found),
            Found::Text(part) => {
                let normalized = self.normalizers.apply(part)?;
                self.after_normalizing.split(normalized.part(), special, &mut after_normalizing)
            }
        })
    }
}
