//! Everything that belongs to one request.

use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::PAGE_TOKENS;

use super::mailbox::Mailbox;
use super::{Finish, Summary, Task};
use crate::sampler::Sampler;
use crate::{Error, Page, Result, Segment, Token, Tokenizer};

pub(crate) struct Sequence {
    pub(super) mailbox: Arc<Mailbox>,
    pub pages: Vec<Page>,
    /// Set when the sequence has nothing more to do.
    pub end: Option<Result<Finish>>,
    /// The prompt, then what has been generated.
    tokens: Vec<Token>,
    prompt: usize,
    /// Tokens whose keys and values are in `pages`.
    computed: usize,
    task: Task,
    arrived: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Sequence {
    pub(super) fn new(tokens: Vec<Token>, task: Task, mailbox: Arc<Mailbox>) -> Self {
        Self {
            mailbox,
            pages: Vec::new(),
            end: None,
            prompt: tokens.len(),
            tokens,
            computed: 0,
            task,
            arrived: Instant::now(),
            started: None,
            first_token: None,
        }
    }

    /// Catches up with what doesn't need the model: the first mask, or one made on another thread.
    pub fn settle(&mut self) {
        if let (None, Task::Generate(writer)) = (&self.end, &mut self.task) {
            self.end = writer.settle(&self.mailbox).transpose();
        }
    }

    /// Whether it waits for its reader or its grammar.
    pub fn is_paused(&self) -> bool {
        self.mailbox.is_full()
            || matches!(&self.task, Task::Generate(writer) if writer.is_blocked())
    }

    /// Tokens that have yet to go through the model.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether all that is pending is the token generated last.
    pub fn is_decoding(&self) -> bool {
        self.pending() == 1 && self.tokens.len() > self.prompt
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt
    }

    /// The further pages that its pending tokens need.
    pub fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS) - self.pages.len()
    }

    /// Gives up the cache. Computing it again gives the same bits, so the answer doesn't change.
    pub fn evict(&mut self) {
        self.pages.clear();
        self.computed = 0;
        if let Task::Logits(rows) = &mut self.task {
            rows.clear();
        }
    }

    /// The most of its next `tokens` that it can run if `outputs` rows of logits are to be had.
    pub fn fit(&self, tokens: usize, outputs: usize) -> usize {
        match self.task {
            Task::Generate(_) if outputs == 0 => tokens.min(self.pending() - 1),
            Task::Generate(_) => tokens.min(self.pending()),
            Task::Logits(_) => tokens.min(self.pending()).min(outputs),
        }
    }

    /// The rows of logits that it wants from its next `tokens`.
    pub fn outputs(&self, tokens: usize) -> usize {
        match self.task {
            Task::Generate(_) => usize::from(tokens == self.pending()),
            Task::Logits(_) => tokens,
        }
    }

    pub fn segment(&mut self, tokens: usize) -> Segment<'_> {
        self.started.get_or_insert_with(Instant::now);
        Segment {
            outputs: self.outputs(tokens),
            tokens: &self.tokens[self.computed..][..tokens],
            position: self.computed,
            pages: &mut self.pages,
        }
    }

    /// Takes in the result of running its next `tokens`.
    pub fn advance(
        &mut self,
        tokens: usize,
        logits: &mut [f32],
        sampler: &mut Sampler,
        tokenizer: &Tokenizer,
    ) {
        self.computed += tokens;
        let caught_up = self.pending() == 0;
        match &mut self.task {
            Task::Logits(rows) => {
                rows.extend_from_slice(logits);
                self.end = caught_up.then_some(Ok(Finish::Length));
            }
            Task::Generate(writer) if caught_up => {
                let tokens = (&mut self.tokens, self.prompt);
                self.end =
                    writer.write(logits, tokens, sampler, tokenizer, &self.mailbox).transpose();
                self.first_token.get_or_insert_with(Instant::now);
            }
            Task::Generate(_) => {}
        }
    }
}

/// A sequence reports its end when it is dropped, so that no path leaves a caller waiting.
impl Drop for Sequence {
    fn drop(&mut self) {
        let now = Instant::now();
        let (started, first_token) = (self.started.unwrap_or(now), self.first_token.unwrap_or(now));
        let summarize = |finish| Summary {
            finish,
            queued: started - self.arrived,
            prefill: first_token - started,
            decode: now - first_token,
        };
        let logits =
            if let Task::Logits(rows) = &mut self.task { std::mem::take(rows) } else { Vec::new() };
        self.mailbox.finish(self.end.take().unwrap_or(Err(Error::Closed)).map(summarize), logits);
    }
}
