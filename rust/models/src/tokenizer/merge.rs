//! Byte-pair encoding of a long word in overlapping windows, with the result that it has as a whole.
//!
//! To a SentencePiece vocabulary a whole text is one word, and to any other a run of one letter is.
//! No place in such a word is known beforehand to be safe for a cut. But tokens are the encoding of
//! their text exactly if each two neighbours are the encoding of theirs: the first merge across a
//! boundary would also happen between those two alone. So a window starts at a token of the window
//! before it, the anchor. If its own first token is the same, every two neighbours have been seen
//! together in one window, and the windows join. If not, it is tried again from an earlier anchor.

use rushlight_plan::{Error, Result, Token};
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper};

use super::model::WordModel;
use super::text::{Part, untokenizable};

/// Turns words into tokens.
pub(super) struct Merger<'a> {
    pub model: &'a WordModel,
    /// How many bytes each window adds.
    pub step: usize,
    /// The bytes in the vocabulary's longest spelling.
    pub longest_token: usize,
}

/// The end of what has been read of a word, whose tokens may still change.
#[derive(Default)]
struct Tail {
    text: String,
    tokens: Vec<Placed>,
    /// Whether tokens before these have been handed over.
    is_cut: bool,
}

#[derive(Clone, Copy)]
struct Placed {
    id: Token,
    /// The offset in the tail's text. A byte's token may start inside a character.
    start: usize,
}

impl Merger<'_> {
    pub fn encode(&self, word: Part<'_>, emit: &mut impl FnMut(Token) -> Result<()>) -> Result<()> {
        let is_long = word.text.len() > self.step.max(self.longest_token);
        match self.model {
            WordModel::Unigram(model) => model.encode(word.text, emit),
            WordModel::Library(ModelWrapper::BPE(model)) if is_long && can_window(model) => {
                self.encode_in_windows(model, word, emit)
            }
            WordModel::Library(ModelWrapper::WordPiece(model)) if is_long => {
                // A word beyond the model's limit is one unknown token, however long it is.
                let mut ends = word.text.char_indices().skip(1);
                let end = ends.nth(model.max_input_chars_per_word).map(|(end, _)| end);
                self.encode_whole(word.slice(0, end.unwrap_or(word.text.len())), emit)
            }
            WordModel::Library(_) => self.encode_whole(word, emit),
        }
    }

    fn encode_whole(
        &self,
        word: Part<'_>,
        emit: &mut impl FnMut(Token) -> Result<()>,
    ) -> Result<()> {
        let tokens = self.model.tokenize(word.uncut("model")?).map_err(untokenizable)?;
        tokens.iter().try_for_each(|token| emit(token.id))
    }

    fn encode_in_windows(
        &self,
        model: &BPE,
        word: Part<'_>,
        emit: &mut impl FnMut(Token) -> Result<()>,
    ) -> Result<()> {
        // With `ignore_merges` a text that is a token skips the merges, so no window may be one.
        let shortest = if model.ignore_merges { self.longest_token + 1 } else { 1 };
        let (step, overlap) = (self.step.max(shortest), (self.step / 64).max(shortest));
        // How far back an anchor can be. Real vocabularies need a few tokens.
        let history = 8 * self.step.max(self.longest_token);

        let (mut characters, mut tail) = (symbols(model, word.text), Tail::default());
        loop {
            let known = tail.text.len();
            while tail.text.len() < known + step
                && let Some(character) = characters.next()
            {
                tail.text.push(character);
            }
            if tail.text.len() < shortest && model.ignore_merges {
                // Nearly all of the word's characters have been dropped.
                return self.encode_whole(word, emit);
            }
            if tail.text.len() == known {
                return tail.tokens.iter().try_for_each(|token| emit(token.id));
            }
            tail.extend(model, known, overlap)?;
            if tail.text.len() > 2 * history {
                tail.release(history, emit)?;
            }
        }
    }
}

impl Tail {
    /// The index of the last token that starts a character, at `offset` or before. Else the first.
    fn anchor(&self, offset: usize) -> usize {
        let fits = |it: &Placed| it.start <= offset && self.text.is_char_boundary(it.start);
        self.tokens.iter().rposition(fits).unwrap_or(0)
    }

    /// Brings the tokens up to date with the text, of which they cover `known` bytes.
    fn extend(&mut self, model: &BPE, known: usize, mut overlap: usize) -> Result<()> {
        loop {
            let index = self.anchor(known.saturating_sub(overlap));
            let anchor = self.tokens.get(index).copied();
            let start = anchor.map_or(0, |it| it.start);
            let window = model.tokenize(&self.text[start..]).map_err(untokenizable)?;
            let starts_word = index == 0 && !self.is_cut;
            if starts_word || window.first().map(|it| it.id) == anchor.map(|it| it.id) {
                self.tokens.truncate(index);
                let placed =
                    window.iter().map(|it| Placed { id: it.id, start: start + it.offsets.0 });
                self.tokens.extend(placed);
                return Ok(());
            }
            if index == 0 {
                return Err(Error::Invalid(format!(
                    "can't tokenize the text: in one of its words, this vocabulary's merges depend \
                     on what comes more than {known} bytes later"
                )));
            }
            overlap = 2 * (known - start);
        }
    }

    /// Hands over the tokens before the last `history` bytes.
    fn release(
        &mut self,
        history: usize,
        emit: &mut impl FnMut(Token) -> Result<()>,
    ) -> Result<()> {
        let count = self.anchor(self.text.len() - history);
        let bytes = self.tokens[count].start;
        self.tokens.drain(..count).try_for_each(|token| emit(token.id))?;
        self.tokens.iter_mut().for_each(|token| token.start -= bytes);
        self.text.drain(..bytes);
        self.is_cut |= count > 0;
        Ok(())
    }
}

/// Whether a character's first tokens don't depend on where in a word it is, beyond what
/// [`symbols`] makes up for.
fn can_window(model: &BPE) -> bool {
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    let delays_unknowns = || {
        let bytes = (0..=u8::MAX).filter(|&byte| has_byte(model, byte)).count();
        model.unk_token.is_some() && !model.fuse_unk && (1..256).contains(&bytes)
    };
    affixes.into_iter().flatten().all(String::is_empty) && !delays_unknowns()
}

fn has_byte(model: &BPE, byte: u8) -> bool {
    model.byte_fallback && model.token_to_id(&format!("<0x{byte:02X}>")).is_some()
}

/// The characters of a word, such that they have the word's tokens and each token's offset is true.
///
/// The library drops a character that it has no token for, unless it has an `unk_token`. With
/// `fuse_unk`, one of those stands for all such characters up to the next that is a token itself,
/// and comes after the bytes' tokens between them.
fn symbols(model: &BPE, word: &str) -> impl Iterator<Item = char> {
    let known_bytes: [bool; 256] = std::array::from_fn(|byte| has_byte(model, byte as u8));
    let keeps_all = !known_bytes.contains(&false) || model.unk_token.is_some() && !model.fuse_unk;
    let (mut characters, mut unknown) = (word.chars().peekable(), None);
    std::iter::from_fn(move || {
        if keeps_all {
            return characters.next();
        }
        while let Some(&character) = characters.peek() {
            let mut buffer = [0; 4];
            let spelled = &*character.encode_utf8(&mut buffer);
            if model.token_to_id(spelled).is_some() {
                return unknown.take().or_else(|| characters.next());
            }
            characters.next();
            if spelled.bytes().all(|byte| known_bytes[usize::from(byte)]) {
                return Some(character);
            }
            unknown = model.unk_token.is_some().then_some(character);
        }
        unknown.take()
    })
}
