//! From logits to text: sampling, grammar constraints, stop strings, and draft tokens for
//! speculative decoding.

mod collector;
mod constraint;
mod decoder;
mod draft;
mod mask;
mod prompt_lookup;
mod sampler;
mod text;
mod thinking;
mod token_table;
mod transcript;

pub(crate) use self::collector::Collector;
pub(crate) use self::decoder::{Logits, TokenDecoder};
pub(crate) use self::sampler::Sampler;
pub use self::sampler::{Logprob, Mirostat, Sampling};
pub use self::token_table::TokenTable;
