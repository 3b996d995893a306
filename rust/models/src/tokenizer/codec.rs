//! Text to tokens and back, on the `tokenizers` library, with control tokens kept apart from text.

use aho_corasick::AhoCorasick;
use rushlight_plan::{Context, Error, Result, Token, TokenCodec, catch_panic};
use tokenizers::{AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer};

use super::parts::{ChatFormat, END_TOKENS, Parts};
use super::pieces::{Pieces, Spelling};

/// A model's tokenizer.
pub struct Tokenizer {
    pub(super) library: tokenizers::Tokenizer,
    /// The library's added tokens, set to pass over control tokens.
    text_only: AddedVocabulary,
    controls: Vec<String>,
    control_finder: AhoCorasick,
    pieces: Pieces,
    pub(super) spelling: Spelling,
    bos: Option<Token>,
    closing: Option<Token>,
    ends: Vec<Token>,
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
        let Parts { mut library, spellings, spelling, bos, closing, mut ends, chat } = parts;
        // Some files leave the tokens that delimit turns unmarked, which would let text forge them.
        let added = library.get_added_tokens_decoder();
        let is_control = |id: &Token, text: &str| {
            let fenced = |open, close| text.starts_with(open) && text.ends_with(close);
            fenced("<|", "|>")
                || fenced("<｜", "｜>")
                || END_TOKENS.contains(&text)
                || ends.contains(id)
        };
        let unmarked =
            added.iter().filter(|(id, token)| !token.special && is_control(id, &token.content));
        let unmarked: Vec<_> = unmarked.map(|(_, token)| token.clone().special(true)).collect();
        library.add_tokens(unmarked).context("can't mark the control tokens")?;

        let mut text_only = library.get_added_vocabulary().clone();
        text_only.set_encode_special_tokens(true);
        let controls = text_only.get_added_tokens_decoder().values().filter(|token| token.special);
        let mut controls: Vec<_> = controls.map(|token| token.content.clone()).collect();
        controls.sort_unstable();
        let known_ends = END_TOKENS.iter().filter(|end| text_only.is_special_token(end));
        ends.extend(known_ends.filter_map(|end| library.token_to_id(end)));
        ends.sort_unstable();
        ends.dedup();

        let control_finder = AhoCorasick::new(&controls).context("too many control tokens")?;
        let pieces = Pieces::new(&spellings, spelling, &text_only);
        Ok(Self {
            library,
            text_only,
            controls,
            control_finder,
            pieces,
            spelling,
            bos,
            closing,
            ends,
            chat,
        })
    }

    /// The token that starts every text, if the model wants one.
    pub fn bos(&self) -> Option<Token> {
        self.bos
    }

    /// The token that closes a text to be embedded, if the model wants one.
    pub fn closing(&self) -> Option<Token> {
        self.closing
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
        let added = if special { self.library.get_added_vocabulary() } else { &self.text_only };
        let mut splits = added.extract_and_normalize(self.library.get_normalizer(), text);
        let mut tokenize = || {
            if let Some(guard) = guard.filter(|guard| text.contains(guard)) {
                splits.normalize(|split| split.replace(guard, ""))?;
            }
            if let Some(pre_tokenizer) = self.library.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut splits)?;
            }
            splits.tokenize(|split| self.library.get_model().tokenize(split.get()))
        };
        tokenize().map_err(|error| Error::Invalid(format!("can't tokenize the text: {error}")))?;

        let splits = splits.get_splits(OffsetReferential::Normalized, OffsetType::None);
        let mut ids: Vec<_> = splits
            .into_iter()
            .flat_map(|(_, _, tokens)| tokens.iter().flatten())
            .map(|token| token.id)
            .collect();
        if let Some(bos) = self.bos.filter(|bos| add_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// Puts `guard` inside every control token that `text` spells, or that what follows it could
    /// complete, so that the text stays text wherever a template puts it.
    pub fn protect(&self, text: &str, guard: &str) -> Result<String> {
        let mut starts = Vec::new();
        for found in self.control_finder.find_overlapping_iter(text) {
            let control = &text[found.range()];
            if control.chars().count() == 1 {
                return Err(Error::Invalid(format!(
                    "the text holds {control:?}, which this model has only as a control token"
                )));
            }
            starts.push(found.start());
        }
        // Templates often trim their content.
        let trimmed = text.trim_end();
        let longest = self.control_finder.max_pattern_len();
        for (start, _) in
            trimmed.char_indices().rev().take_while(|(start, _)| trimmed.len() - start < longest)
        {
            let ending = &trimmed[start..];
            let next = self.controls.partition_point(|control| control.as_str() < ending);
            if self.controls.get(next).is_some_and(|control| control.starts_with(ending)) {
                starts.push(start);
            }
        }
        starts.sort_unstable();
        starts.dedup();

        let (mut protected, mut copied) = (String::with_capacity(text.len()), 0);
        for start in starts {
            let cut = start + text[start..].chars().next().map_or(0, char::len_utf8);
            protected.extend([&text[copied..cut], guard]);
            copied = cut;
        }
        Ok(protected + &text[copied..])
    }

    /// The text of `tokens`, without the space that SentencePiece puts before a text.
    pub fn decode(&self, tokens: &[Token], special: bool) -> String {
        let pieces =
            tokens.iter().map(|&token| if special { self.piece(token) } else { self.text(token) });
        let bytes = pieces.collect::<Vec<_>>().concat();
        let prefixed = self.spelling == Spelling::SentencePiece { prefix_space: true };
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| prefixed).unwrap_or(&bytes))
            .into_owned()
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
