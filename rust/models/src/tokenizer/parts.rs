//! What GGUF metadata and `tokenizer.json` both say about a tokenizer.

use std::collections::BTreeMap;

use rushlight_plan::{Result, Token};

use super::frame::Frame;
use super::model::Library;
use super::pieces::Spelling;

/// Control tokens that end a turn or a text in some family, whatever its files call the end token.
pub(super) const END_TOKENS: &[&str] = &[
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
];

/// Gemma 4's special tokens for channels and tool calls. `tokenizer.json` has them as control tokens
/// and GGUF as user-defined ones, which text could forge, so they are control tokens in both here.
pub(super) const GEMMA4_SYNTAX: &[&str] = &[
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// What a chat template needs from the model's files.
#[derive(Clone, Debug, Default)]
pub struct ChatFormat {
    /// The Jinja source.
    pub template: Option<String>,
    /// The one to take instead if there are tools.
    pub tool_template: Option<String>,
    /// Variables such as `bos_token`, with their spellings.
    pub variables: BTreeMap<String, String>,
}

/// What the two kinds of file both come down to.
pub(super) struct Parts {
    pub library: Library,
    /// Every token, by id.
    pub spellings: Vec<String>,
    pub spelling: Spelling,
    /// The special tokens around a text. The first is BOS, and the last closes a text to be embedded.
    pub frame: Frame,
    pub ends: Vec<Token>,
    /// The tokens for filling in the middle that the file declares, in the order of `INFILL_ROLES`.
    pub infill: [Option<Token>; 6],
    pub chat: ChatFormat,
}

/// Fails unless there is memory for tables of so many `strings`, with `bytes` in all.
///
/// The `tokenizers` library aborts the process if an allocation fails, so this asks first. A string
/// is in several tables at once, and its entries take more than its text.
pub(super) fn check_memory(strings: usize, bytes: usize) -> Result<()> {
    let needed = strings.saturating_mul(256).saturating_add(bytes.saturating_mul(6));
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(needed)?;
    // The compiler may otherwise leave out an allocation that is never used.
    std::hint::black_box(&mut probe);
    Ok(())
}
