//! Text to tokens and back, on the `tokenizers` library, with control tokens kept apart from text.

use rushlight_plan::{Context, Error, Result, Token, TokenCodec, catch_panic, refuse};

use super::encoder::{EncodeOptions, Encoder};
use super::frame::{EncodedInput, Frame};
use super::guard::GuardedTokens;
use super::input::{InputEncoder, InputOptions};
use super::model::{Library, WordModel};
use super::parts::{ChatFormat, END_TOKENS, Parts};
use super::pieces::{Pieces, Spelling};
use super::roles::{InfillTokens, end_tokens, infill_tokens};
use super::text::append;

/// A model's tokenizer.
pub struct Tokenizer {
    pub(super) library: Library,
    encoder: Encoder,
    controls: GuardedTokens,
    pieces: Pieces,
    pub(super) spelling: Spelling,
    pub(super) frame: Frame,
    ends: Vec<Token>,
    /// Those of `ends` that the files declare or `END_TOKENS` lists.
    pub(super) main_ends: Vec<Token>,
    pub(super) infill: InfillTokens,
    chat: ChatFormat,
}

impl Tokenizer {
    /// The library panics on some malformed vocabularies.
    pub(super) fn read(parts: impl FnOnce() -> Result<Parts>) -> Result<Self> {
        catch_panic(|| Self::new(parts()?)).map_err(|error| match error {
            Error::Failed(cause) => Error::Load(format!("the tokenizer is malformed ({cause})")),
            other => other,
        })
    }

    fn new(parts: Parts) -> Result<Self> {
        let Parts { mut library, spellings, spelling, frame, ends: declared, infill, chat } = parts;
        let id = |spelling: &str| library.token_to_id(spelling);
        let infill = infill_tokens(infill, id);
        let ends = end_tokens(&declared, &infill, id);
        // Some files leave the tokens that delimit turns unmarked, which would let text forge them.
        let added = library.get_added_tokens_decoder();
        let is_control = |id: &Token, text: &str| {
            let fenced = |open, close| text.starts_with(open) && text.ends_with(close);
            fenced("<|", "|>")
                || fenced("<｜", "｜>")
                || END_TOKENS.contains(&text)
                || ends.contains(id)
                || infill.contains(&Some(*id))
        };
        let unmarked =
            added.iter().filter(|(id, token)| !token.special && is_control(id, &token.content));
        let unmarked: Vec<_> = unmarked.map(|(_, token)| token.clone().special(true)).collect();
        library.add_tokens(unmarked).context("can't mark the control tokens")?;
        if let WordModel::Unigram(model) = library.get_model() {
            let added = library.get_added_vocabulary().get_added_tokens_decoder();
            let controls = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id);
            library.with_model(WordModel::Unigram(model.without(controls.chain(model.unknown))));
        }
        if let Some(token) = frame.pair.special_tokens().chain(frame.single.special_tokens()).max()
            && token as usize >= spellings.len()
        {
            let count = spellings.len();
            refuse!("the post-processor adds the token {token}, but there are {count} tokens");
        }

        let added = library.get_added_vocabulary();
        let controls = added.get_added_tokens_decoder().values().filter(|token| token.special);
        let controls = GuardedTokens::new(controls.map(|token| token.content.clone()).collect())?;
        let known_ends = END_TOKENS.iter().filter(|end| added.is_special_token(end));
        let mut main_ends = declared;
        main_ends.extend(known_ends.filter_map(|end| library.token_to_id(end)));
        main_ends.retain(|end| ends.contains(end));
        main_ends.sort_unstable();
        main_ends.dedup();

        let pieces = Pieces::new(&spellings, spelling, added);
        let encoder = Encoder::new(&library, &spellings)?;
        Ok(Self {
            library,
            encoder,
            controls,
            pieces,
            spelling,
            frame,
            ends,
            main_ends,
            infill,
            chat,
        })
    }

    /// The token that starts every text, if the model wants one.
    pub fn bos(&self) -> Option<Token> {
        self.frame.ends()[0]
    }

    /// The token that closes a text to be embedded, if the model wants one.
    pub fn closing(&self) -> Option<Token> {
        self.frame.ends()[1]
    }

    /// The tokens that mark the prefix, the suffix and the middle of a text to be filled in.
    pub fn infill(&self) -> [Option<Token>; 3] {
        [self.infill[0], self.infill[1], self.infill[2]]
    }

    /// The chat template and its variables.
    pub fn chat(&self) -> &ChatFormat {
        &self.chat
    }

    /// Tokenizes `text`. Only with `special` do spellings of control tokens become those tokens.
    ///
    /// With `add_bos`, the result starts with the model's BOS, once. `guard` is the string that
    /// [`Tokenizer::protect`] put into parts of the text, and is taken out again.
    pub fn encode(
        &self,
        text: &str,
        special: bool,
        add_bos: bool,
        guard: Option<&str>,
    ) -> Result<Vec<Token>> {
        self.encode_with(text, EncodeOptions { special, add_bos, guard, ..Default::default() })
    }

    /// Like [`Tokenizer::encode`], with all the options.
    pub fn encode_with(&self, text: &str, options: EncodeOptions<'_>) -> Result<Vec<Token>> {
        self.encoder.encode(&self.library, self.bos(), text, options)
    }

    /// Tokenizes an encoder's input, which is one text or a pair, and adds the model's special tokens.
    ///
    /// Spellings of control tokens stay text. An input that is too long and may not be truncated is an
    /// [`Error::ContextLength`], or an [`Error::ContextLengthAtLeast`] if a text has over 1 MiB.
    pub fn encode_input(
        &self,
        text: &str,
        pair: Option<&str>,
        options: InputOptions<'_>,
    ) -> Result<EncodedInput> {
        let Self { library, encoder, frame, .. } = self;
        InputEncoder { library, encoder, frame, options }.encode(text, pair)
    }

    /// Puts `guard` inside every control token that `text` spells, or that what follows it could
    /// complete, so that the text stays text wherever a template puts it.
    pub fn protect(&self, text: &str, guard: &str) -> Result<String> {
        self.controls.protect(text, guard)
    }

    /// The control tokens, and those of `spellings` that are other added tokens.
    ///
    /// A token of one character is left out, since a guard can't go inside it.
    pub fn guarded(&self, spellings: &[String]) -> Result<GuardedTokens> {
        let added = self.library.get_added_vocabulary().get_vocab();
        let more = spellings.iter().filter(|it| it.chars().count() > 1 && added.contains_key(*it));
        GuardedTokens::new(self.controls.spellings().iter().chain(more).cloned().collect())
    }

    /// The text of `tokens`, without the space that SentencePiece and WordPiece put before a text.
    pub fn decode(&self, tokens: &[Token], special: bool) -> Result<String> {
        let is_word_piece = self.spelling == Spelling::WordPiece;
        let pieces = tokens.iter().flat_map(|&token| match self.is_control(token) {
            true if !special => [&[][..], &[]],
            true if is_word_piece => [b" ", self.piece(token)],
            _ => [&[], self.piece(token)],
        });
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(pieces.clone().map(<[u8]>::len).sum())?;
        pieces.for_each(|piece| bytes.extend_from_slice(piece));
        let prefixed =
            is_word_piece || self.spelling == Spelling::SentencePiece { prefix_space: true };
        let bytes = bytes.strip_prefix(b" ").filter(|_| prefixed).unwrap_or(&bytes);

        let mut text = String::new();
        text.try_reserve_exact(bytes.len())?;
        for chunk in bytes.utf8_chunks() {
            append(&mut text, chunk.valid())?;
            if !chunk.invalid().is_empty() {
                append(&mut text, "\u{fffd}")?;
            }
        }
        Ok(text)
    }
}

impl TokenCodec for Tokenizer {
    fn size(&self) -> usize {
        self.pieces.len()
    }

    fn ends(&self) -> &[Token] {
        &self.ends
    }

    fn piece(&self, token: Token) -> &[u8] {
        self.pieces.bytes(token)
    }

    fn is_control(&self, token: Token) -> bool {
        self.pieces.is_control(token)
    }

    fn token_id(&self, spelling: &str) -> Option<Token> {
        self.library.token_to_id(spelling)
    }

    fn encode_text(&self, text: &str) -> Result<Vec<Token>> {
        self.encode(text, false, false, None)
    }
}
