//! The serving loop: one thread that batches every request of a model, step by step.

mod constraint;
mod mailbox;
mod scheduler;
mod sequence;
mod thread;
mod transcript;
mod writer;

use std::time::Duration;

use rushlight_grammar::Matcher;

pub use self::mailbox::Handle;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::thread::Engine;
pub(crate) use self::writer::Writer;
use crate::{Logprob, Sampling, Token};

/// What to generate after a prompt.
#[derive(Clone, Debug, Default)]
pub struct Generation {
    /// How tokens are chosen.
    pub sampling: Sampling,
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
    /// Whether the prompt is a chat. Then, and under a grammar, thinking is kept out of the text.
    pub chat: bool,
}

/// What a request wants of its tokens.
pub(crate) enum Task {
    Generate(Box<Writer>),
    /// A row of logits for each, in a vector that has room for them.
    Logits(Vec<f32>),
}

/// Generated text, whole or in part. An end token is never in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// Whole characters. It may lag the tokens.
    pub text: String,
    /// What the model thought before it, likewise.
    pub reasoning: String,
    /// The tokens chosen.
    pub tokens: Vec<Token>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprob>,
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// An end token, or the end of the grammar.
    End,
    /// A stop string.
    StopString,
    /// `max_tokens`, or a full context.
    Length,
}

/// How a request went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// The wait for its first batch.
    pub queued: Duration,
    /// From there to its first token.
    pub prefill: Duration,
    /// From there to its last.
    pub decode: Duration,
}

/// The engine's load after its latest step, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Requests that have a place in the batch.
    pub running: usize,
    /// Requests that wait for a place or for KV memory.
    pub waiting: usize,
    /// Streams that wait for their reader.
    pub paused: usize,
    /// KV pages in use.
    pub kv_pages: usize,
    /// Tokens read in prefill, those recomputed after an eviction included.
    pub prefill_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Forward passes.
    pub steps: u64,
}
