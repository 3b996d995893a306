//! The bytes that each token stands for.

use rushlight_plan::Token;
use tokenizers::AddedVocabulary;

/// How a vocabulary writes bytes as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spelling {
    /// Each byte is one printable character.
    ByteLevel,
    /// A space is `▁`, and a lone byte is like `<0x0A>`.
    SentencePiece { prefix_space: bool },
    /// A token follows a space unless it starts with `##`.
    WordPiece,
}

pub(super) struct Pieces {
    bytes: Vec<u8>,
    /// Where each token's bytes end, and whether it is a control token.
    entries: Vec<(usize, bool)>,
}

impl Pieces {
    pub fn new(spellings: &[String], spelling: Spelling, added: &AddedVocabulary) -> Self {
        let mut pieces = Self { bytes: Vec::new(), entries: Vec::with_capacity(spellings.len()) };
        for text in spellings {
            let control = added.is_special_token(text);
            let verbatim =
                control || spelling == Spelling::ByteLevel && added.get_vocab().contains_key(text);
            match spelling {
                _ if verbatim => pieces.bytes.extend(text.bytes()),
                Spelling::ByteLevel => {
                    match text.chars().map(byte_of).collect::<Option<Vec<_>>>() {
                        Some(bytes) => pieces.bytes.extend(bytes),
                        None => pieces.bytes.extend(text.bytes()),
                    }
                }
                Spelling::WordPiece => {
                    let rest = text.strip_prefix("##");
                    // As in the library's decoder, these marks follow a word directly.
                    if rest.is_none() && !text.starts_with(['.', ',', '?', '!']) {
                        pieces.bytes.push(b' ');
                    }
                    pieces.bytes.extend(rest.unwrap_or(text).bytes());
                }
                Spelling::SentencePiece { .. } => match lone_byte(text) {
                    Some(byte) => pieces.bytes.push(byte),
                    None => pieces.bytes.extend(text.replace('▁', " ").bytes()),
                },
            }
            pieces.entries.push((pieces.bytes.len(), control));
        }
        pieces
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self, token: Token) -> &[u8] {
        let Some(&(end, _)) = self.entries.get(token as usize) else { return &[] };
        &self.bytes[token.checked_sub(1).map_or(0, |before| self.entries[before as usize].0)..end]
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.entries.get(token as usize).is_some_and(|&(_, control)| control)
    }
}

/// Printable Latin-1 stands for itself, and the other 68 bytes, in order, for U+0100 and up.
pub(super) fn character_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7f..=0xa0 => code - 0x7f + 0x121,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).expect("it is below the surrogates")
}

/// The inverse of [`character_of`].
fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

pub(super) fn lone_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
