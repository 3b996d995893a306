//! The serving loop: one thread that batches every request of a model, step by step.

mod constraint;
mod draft;
mod mailbox;
mod process;
mod readout;
#[cfg(test)]
mod rig;
mod scheduler;
mod sequence;
mod store;
#[cfg(test)]
mod tests;
mod thread;
mod transcript;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use rushlight_grammar::Matcher;

use self::mailbox::Mailbox;
pub use self::mailbox::{Handle, Product};
pub use self::readout::Pooling;
pub(crate) use self::readout::Readout;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::thread::Engine;
pub(crate) use self::writer::Writer;
use crate::snapshot::Pending;
use crate::{Logprob, Profile, Sampling, Snapshot, Token};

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
    /// Whether the prompt is a chat. Then, and under a grammar, thinking is kept out of the text.
    pub chat: bool,
    /// Whether control tokens are spelled out in the text, as a parser of tool calls needs them.
    pub spell_controls: bool,
}

/// What a generation's tokens don't say about where it stood.
#[derive(Clone, Copy, Debug)]
pub struct Resumption {
    /// The tokens that weren't generated.
    pub prompt: usize,
    /// The number of tokens when it last ended, and so released all the text that it held back.
    pub flushed_at: usize,
    /// Mirostat's.
    pub level: Option<f64>,
}

/// A request that has been checked, and is ready for the queue.
pub struct Order {
    pub(crate) tokens: Vec<Token>,
    pub(crate) origin: Origin,
    pub(crate) task: Task,
    /// The tokens of its second sequence, if it is guided.
    pub(crate) shadow: Option<Vec<Token>>,
}

impl Order {
    pub(crate) fn new(tokens: Vec<Token>, origin: Origin, task: Task) -> Self {
        Self { tokens, origin, task, shadow: None }
    }
}

/// Where a sequence's cache may come from.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub salt: Option<Arc<str>>,
    pub snapshot: Option<Snapshot>,
    pub window: Option<Window>,
    pub resumes: Option<Resumption>,
    /// The stream that it is to be a snapshot of.
    pub stream: Option<Arc<Mailbox>>,
}

/// A context that shifts when it is full. The cache is then a function of this and the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub context: usize,
    /// Less than the context.
    pub keep: usize,
}

impl Window {
    /// The positions that one shift drops.
    pub fn distance(self) -> usize {
        (self.context - self.keep).div_ceil(2)
    }
}

/// What a request wants of its tokens.
pub(crate) enum Task {
    Generate(Box<Writer>),
    /// Logits for the guided generation just before it among the sequences, whose tokens it takes.
    Shadow,
    Read(Readout),
    Snapshot(Box<Pending>),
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
    /// Whether the generation ended here, so that no text is held back.
    pub flushed: bool,
    /// Mirostat's, if a token has moved it.
    pub level: Option<f64>,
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
    /// Tokens of the prompt that it didn't have to compute.
    pub cached: usize,
    /// Tokens that shifting has taken out of its context.
    pub dropped: usize,
    /// The wait for its first batch.
    pub queued: Duration,
    /// From there to its first token.
    pub prefill: Duration,
    /// From there to its last.
    pub decode: Duration,
}

/// The engine's load after its latest step, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    /// Requests that have a place in the batch.
    pub running: usize,
    /// Requests that wait for a place or for KV memory.
    pub waiting: usize,
    /// Streams that wait for their reader.
    pub paused: usize,
    /// KV pages that requests hold.
    pub kv_pages: usize,
    /// KV pages that only the prefix cache holds.
    pub cache_pages: usize,
    /// Prompts that have been started on.
    pub prompts: u64,
    /// Those of which a part had been computed before.
    pub cache_hits: u64,
    /// The tokens of all prompts.
    pub prompt_tokens: u64,
    /// Those that had been computed before.
    pub cached_tokens: u64,
    /// Tokens read in prefill, those recomputed after an eviction included.
    pub prefill_tokens: u64,
    /// Generated tokens that went through the model for the next one.
    pub decode_tokens: u64,
    /// The time of the forward passes, divided among the two kinds by their numbers of tokens.
    pub prefill_seconds: f64,
    /// The other part of that time.
    pub decode_seconds: f64,
    /// Guesses that went through the model.
    pub drafted_tokens: u64,
    /// Those that were right, which count among the decode tokens too.
    pub accepted_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Forward passes.
    pub steps: u64,
    /// Their time, by kind of operation.
    pub profile: Profile,
}
