//! What a caller asks for.

use rushlight_grammar::Matcher;
use rushlight_plan::{Error, Result, Token};

use crate::{ReasoningMarks, Sampling, Snapshot};

/// Tokens to start from, and where their cache may come from.
#[derive(Clone, Default)]
pub struct Prompt {
    /// All of them, whatever the snapshot holds.
    pub tokens: Vec<Token>,
    /// Only requests with equal salts share their caches.
    pub salt: Option<String>,
    /// Spares the work for the tokens that both begin with.
    pub snapshot: Option<Snapshot>,
    /// When the context is full, keeps this many first tokens and shifts. `None` stops there.
    pub keep_tokens: Option<usize>,
    /// In a chat, how many of the tokens the next turn's prompt is expected to begin with. That is
    /// fewer than all if the template drops a reply's reasoning.
    pub next_turn_prefix: Option<usize>,
    /// Set if the tokens are those of the snapshot's generation, which is to go on.
    pub resumes: Option<Resumption>,
}

/// What to generate after a prompt.
#[derive(Clone, Debug, Default)]
pub struct Generation {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// A prompt to steer away from. What is generated follows both.
    pub negative: Option<Vec<Token>>,
    /// `None` runs until an end token or a full context.
    pub max_tokens: Option<usize>,
    /// The text ends before the first of these.
    pub stop: Vec<String>,
    /// Treats end tokens like any other.
    pub ignore_eos: bool,
    /// Reports each token's probability, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Keeps the answer within a grammar. It has the tokenizer's vocabulary.
    pub grammar: Option<Matcher>,
    /// Whether to finish the grammar's text within `max_tokens` and the context.
    pub close_at_limit: bool,
    /// What keeps the reasoning out of the text. It is ignored under a grammar that names one of
    /// its special tokens, unless control tokens are spelled.
    pub reasoning: ReasoningMarks,
    /// The tokens that open or close reasoning by themselves, and so start no message of a prompt.
    pub reasoning_tags: Vec<Token>,
    /// The tokens of reasoning after which its closing is forced.
    pub reasoning_budget: Option<usize>,
    /// Whether control tokens are spelled out in the text, as a parser of tool calls needs them.
    pub spell_controls: bool,
}

/// What a generation's tokens don't say about where it stood.
#[derive(Clone, Copy, Debug)]
pub struct Resumption {
    /// How many of the tokens were the prompt, and not generated.
    pub prompt_tokens: usize,
    /// The number of tokens when the stream last ended, and so released the text that it held back.
    pub flushed_at: usize,
    /// Mirostat's running threshold.
    pub mirostat_mu: Option<f64>,
    /// Whether the token limit has steered any token.
    pub steered: bool,
}

/// Fails unless there are some `tokens`, all within a vocabulary of this `size`.
pub(crate) fn check_tokens(tokens: &[Token], size: usize, place: &str) -> Result<()> {
    let cause = match tokens.iter().find(|&&token| token as usize >= size) {
        Some(id) => format!("token id {id} in {place} is out of range for a vocabulary of {size}"),
        None if tokens.is_empty() => {
            format!("{place} is empty, but the model needs a token to start from")
        }
        None => return Ok(()),
    };
    Err(Error::Invalid(cause))
}
