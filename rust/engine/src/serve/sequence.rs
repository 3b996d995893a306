//! Everything that belongs to one request.

use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::PAGE_TOKENS;

use super::mailbox::Mailbox;
use super::{Finish, Generation, Output, Summary, Task};
use crate::sampler::Sampler;
use crate::text::TextStream;
use crate::{Error, Page, Result, Segment, Token, Tokenizer};

pub(crate) struct Sequence {
    pub(super) mailbox: Arc<Mailbox>,
    pub pages: Vec<Page>,
    /// Set when the sequence has nothing more to do.
    pub end: Option<Result<Finish>>,
    /// The prompt, then what has been generated.
    tokens: Vec<Token>,
    prompt: usize,
    /// The length of `tokens` at which generation stops.
    limit: usize,
    /// Tokens whose keys and values are in `pages`.
    computed: usize,
    task: Task,
    text: TextStream,
    arrived: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl Sequence {
    pub(super) fn new(
        tokens: Vec<Token>,
        mut task: Task,
        context: usize,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let prompt = tokens.len();
        let (room, stops) = match &mut task {
            Task::Generate(generation) => {
                (generation.max_tokens, std::mem::take(&mut generation.stop))
            }
            Task::Logits(_) => (None, Vec::new()),
        };
        Self {
            mailbox,
            pages: Vec::new(),
            end: (room == Some(0)).then_some(Ok(Finish::Length)),
            tokens,
            prompt,
            limit: context.min(prompt.saturating_add(room.unwrap_or(context))),
            computed: 0,
            task,
            text: TextStream::new(stops),
            arrived: Instant::now(),
            started: None,
            first_token: None,
        }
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
            Task::Generate(Generation { sampling, logprobs, ignore_eos, .. }) if caught_up => {
                match sampler.sample(logits, sampling, &self.tokens, self.prompt, *logprobs) {
                    Ok((token, _)) if !*ignore_eos && tokenizer.ends().contains(&token) => {
                        self.end_turn()
                    }
                    Ok((token, logprob)) => self.append(token, tokenizer.text(token), logprob),
                    Err(error) => self.end = Some(Err(error)),
                }
                self.first_token.get_or_insert_with(Instant::now);
            }
            Task::Generate(_) => {}
        }
    }

    fn append(&mut self, token: Token, bytes: &[u8], logprob: Option<crate::Logprob>) {
        self.tokens.push(token);
        let full = self.tokens.len() >= self.limit;
        let released = self.text.push(bytes, full);
        self.end =
            released.stopped.then_some(Finish::Stop).or(full.then_some(Finish::Length)).map(Ok);
        self.mailbox.send(Output {
            text: released.text,
            tokens: vec![token],
            logprobs: Vec::from_iter(logprob),
        });
    }

    fn end_turn(&mut self) {
        let text = self.text.push(&[], true).text;
        if !text.is_empty() {
            self.mailbox.send(Output { text, ..Output::default() });
        }
        self.end = Some(Ok(Finish::Stop));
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
