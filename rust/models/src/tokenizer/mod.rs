//! Tokenizers: read from GGUF, `tokenizer.json` or llama2.c's files, and written to GGUF.

mod added;
mod charsmap;
mod classes;
mod codec;
mod encoder;
mod export;
mod frame;
mod gguf;
mod gguf_encoders;
mod guard;
mod input;
mod json;
mod merge;
mod model;
mod normalize;
mod parts;
mod pieces;
mod pre;
mod roles;
mod stored;
mod text;
mod trie;
mod unigram;
mod words;

pub use self::codec::Tokenizer;
pub use self::encoder::EncodeOptions;
pub use self::frame::EncodedInput;
pub use self::guard::GuardedTokens;
pub use self::input::InputOptions;
pub use self::parts::ChatFormat;
use self::parts::{END_TOKENS, GEMMA4_SYNTAX, Parts};
use self::pieces::Spelling;
pub(crate) use self::stored::Stored;
