//! What the engine needs of a tokenizer.

use crate::Result;

/// A token's index in the vocabulary.
pub type Token = u32;

/// Converts between tokens and text while a reply is decoded.
pub trait TokenCodec: Send + Sync {
    /// The number of tokens.
    fn size(&self) -> usize;

    /// The tokens that end a generation.
    fn ends(&self) -> &[Token];

    /// A token's bytes, or a control token's spelling. Ids past the last token have none.
    fn piece(&self, token: Token) -> &[u8];

    /// Whether a token stands for structure, such as the start of a turn, and not for text.
    fn is_control(&self, token: Token) -> bool;

    /// The token that has this spelling, if there is one.
    fn token_id(&self, spelling: &str) -> Option<Token>;

    /// Tokenizes plain text, without control tokens or BOS.
    fn encode_text(&self, text: &str) -> Result<Vec<Token>>;

    /// The bytes that a generated token adds to the text: none for a control token.
    fn text(&self, token: Token) -> &[u8] {
        if self.is_control(token) { &[] } else { self.piece(token) }
    }
}
