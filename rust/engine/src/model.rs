//! A loaded model, which checks the requests made of it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rushlight_kernels::{Isa, PAGE_TOKENS};
use rushlight_plan::{BatchLimits, Error, Executor, KvPool, Pooling, Result, Token, lock};

use crate::decode::{TokenDecoder, TokenTable};
use crate::output_queue::RequestHandle;
use crate::request::{CacheOptions, ContextShift, Request, Task};
use crate::scheduler::{Collector, Engine, Scheduler};
use crate::snapshot::{Identity, Pending};
use crate::{Generation, Prompt, Stats};

/// The sizes and settings that the engine works with.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct EngineOptions {
    pub isa: Isa,
    pub limits: BatchLimits,
    pub context_length: usize,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub kv_bytes_per_token: usize,
    pub kv_memory: usize,
    pub max_concurrency: usize,
    pub max_queue: Option<usize>,
    pub draft_cost: Option<f32>,
}

/// A model with its engine thread. Any number of threads may use it at once.
///
/// Making an [`Request`] may take a while, and submitting it doesn't.
pub struct Model {
    info: EngineOptions,
    tokenizer: Arc<TokenTable>,
    /// It holds the model's files open, so closing lets go of it.
    identity: Mutex<Option<Arc<Identity>>>,
    engine: Engine,
}

impl Model {
    /// Starts the engine thread.
    pub fn start(
        executor: Box<dyn Executor>,
        pool: KvPool,
        tokenizer: Arc<TokenTable>,
        identity: Identity,
        options: EngineOptions,
    ) -> Result<Self> {
        let EngineOptions { isa, limits, max_concurrency, max_queue, draft_cost, .. } = options;
        let scheduler = Scheduler::new(
            executor,
            pool,
            Arc::clone(&tokenizer),
            isa,
            limits,
            max_concurrency,
            draft_cost,
        );
        let capacity = max_queue.map_or(usize::MAX, |queue| queue.saturating_add(max_concurrency));
        let engine = Engine::start(scheduler, capacity)?;
        Ok(Self {
            info: options,
            tokenizer,
            identity: Mutex::new(Some(Arc::new(identity))),
            engine,
        })
    }

    /// Orders a generation. If it resumes, also returns the text that it has come to so far.
    pub fn generation(
        &self,
        prompt: Prompt,
        mut generation: Generation,
    ) -> Result<(Request, String)> {
        generation.sampling.validate()?;
        let mut biased = generation.sampling.logit_bias.iter();
        biased.try_for_each(|&(token, _)| self.check_token(token, "logit_bias"))?;
        if generation.stop.iter().any(String::is_empty) {
            return Err(Error::Invalid("a stop string must not be empty".into()));
        }
        let (tokens, options) = self.open(prompt)?;
        let shifted = options.snapshot.as_ref().and_then(|snapshot| snapshot.table().shifted);
        match (options.resumes.is_some(), options.window) {
            (false, _) => self.check_length(tokens.len(), 1)?,
            (true, None) => self.check_length(tokens.len(), 0)?,
            // Its last token has no position yet.
            (true, Some(_)) => self.check_length(
                (tokens.len() - 1).saturating_sub(shifted.map_or(0, |it| it.dropped)),
                0,
            )?,
        }
        let written = options.resumes.and_then(|it| tokens.get(it.prompt..)).unwrap_or_default();
        let shadow = generation
            .negative
            .take()
            .map(|negative| self.shadow(negative, written, &options))
            .transpose()?;
        let longest = tokens.len().max(shadow.as_ref().map_or(0, Vec::len));
        let room =
            options.window.map_or_else(|| self.info.context_length - longest, |_| usize::MAX);
        let (decoder, text) =
            TokenDecoder::new(generation, &tokens, options.resumes, room, &self.tokenizer)?;
        Ok((Request { tokens, options, task: Task::Generate(Box::new(decoder)), shadow }, text))
    }

    /// The tokens of a guided generation's second sequence, if it has `written` these so far.
    fn shadow(
        &self,
        negative: Vec<Token>,
        written: &[Token],
        options: &CacheOptions,
    ) -> Result<Vec<Token>> {
        self.check_tokens(&negative, "negative_prompt")?;
        self.check_length(negative.len(), 1)?;
        let tokens = [&negative, written].concat();
        let EngineOptions { context_length, kv_bytes_per_token, kv_memory, .. } = self.info;
        let both = 2 * context_length.next_multiple_of(PAGE_TOKENS) * kv_bytes_per_token;
        if options.window.is_none() {
            self.check_length(tokens.len(), 0)?;
        } else if kv_memory < both {
            // The two would take turns, and a shifted cache takes its whole history to compute.
            return Err(Error::Invalid(format!(
                "guidance with overflow=\"shift\" needs a kv_memory of two contexts, {both} bytes, but it is {kv_memory}"
            )));
        }
        Ok(tokens)
    }

    /// Orders the logits after each of a prompt's tokens from the `first` on. Only with a salt does
    /// it use the prefix cache.
    pub fn logits(&self, prompt: Prompt, first: usize) -> Result<Request> {
        let (tokens, options) = self.open(prompt)?;
        self.check_length(tokens.len(), 0)?;
        assert!(first < tokens.len(), "some token's logits are wanted");
        let (count, mut rows) = (tokens.len() - first, Vec::new());
        rows.try_reserve_exact(count * self.info.vocab_size)
            .map_err(|_| Error::Failed(format!("no memory for the logits of {count} tokens")))?;
        Ok(Request::new(tokens, options, Task::Read(Collector::logits(first, rows))))
    }

    /// Orders the last hidden states of `tokens`, pooled into one.
    pub fn embedding(&self, tokens: Vec<Token>, pooling: Pooling) -> Result<Request> {
        let (tokens, options) = self.open(Prompt { tokens, ..Prompt::default() })?;
        self.check_length(tokens.len(), 0)?;
        let collector = Collector::embedding(pooling, tokens.len(), self.info.hidden_size);
        Ok(Request::new(tokens, options, Task::Read(collector)))
    }

    /// Orders a snapshot of a prompt.
    pub fn prefill(&self, prompt: Prompt) -> Result<Request> {
        let (tokens, options) = self.open(prompt)?;
        self.check_length(tokens.len(), 0)?;
        let pending = Pending { tokens: tokens.clone(), generation: None, model: self.identity()? };
        Ok(Request::new(tokens, options, Task::Snapshot(Box::new(pending))))
    }

    /// Orders a snapshot of `stream`. `prompt` is the stream's, with the tokens that its caller has
    /// [received](RequestHandle::received), and `generation` is kept for whoever resumes it.
    pub fn bookmark(
        &self,
        prompt: Prompt,
        stream: &RequestHandle,
        generation: String,
    ) -> Result<Request> {
        let (mut tokens, options) = self.open(prompt)?;
        let pending = Pending {
            tokens: tokens.clone(),
            generation: Some(generation),
            model: self.identity()?,
        };
        // Whoever resumes needs the logits of the last token, and so runs it.
        tokens.pop();
        let options = CacheOptions { stream: Some(Arc::clone(&stream.output)), ..options };
        Ok(Request::new(tokens, options, Task::Snapshot(Box::new(pending))))
    }

    /// Queues an order of this model. The `timeout` counts from now.
    pub fn submit(&self, order: Request, timeout: Option<Duration>) -> Result<RequestHandle> {
        self.engine.submit(order, timeout)
    }

    /// The engine's load and totals.
    pub fn stats(&self) -> Result<Stats> {
        self.engine.stats()
    }

    /// Fails all requests, and waits until the weights are freed.
    pub fn close(&self) {
        self.engine.close();
        if self.engine.check().is_ok() {
            *lock(&self.identity) = None;
        }
    }

    fn identity(&self) -> Result<Arc<Identity>> {
        self.engine.check()?;
        lock(&self.identity).clone().ok_or(Error::Closed)
    }

    fn open(&self, prompt: Prompt) -> Result<(Vec<Token>, CacheOptions)> {
        let (Prompt { tokens, salt, snapshot, keep_tokens, resumes }, context) =
            (prompt, self.info.context_length);
        if let Some(snapshot) = &snapshot {
            snapshot.admit(&self.identity()?)?;
        }
        self.check_tokens(&tokens, "the prompt")?;
        if let Some(keep) = keep_tokens.filter(|&keep| keep >= context) {
            return Err(Error::Invalid(format!(
                "keep_tokens is {keep}, which leaves nothing to shift in a context of {context}"
            )));
        }
        let window = keep_tokens.map(|keep| ContextShift { context, keep });
        Ok((
            tokens,
            CacheOptions { salt: salt.map(Arc::from), snapshot, window, resumes, stream: None },
        ))
    }

    fn check_length(&self, prompt: usize, room: usize) -> Result<()> {
        let context = self.info.context_length;
        if prompt + room > context { Err(Error::ContextLength { prompt, context }) } else { Ok(()) }
    }

    fn check_tokens(&self, tokens: &[Token], place: &str) -> Result<()> {
        if tokens.is_empty() {
            let cause = "is empty, but the model needs a token to start from";
            return Err(Error::Invalid(format!("{place} {cause}")));
        }
        tokens.iter().try_for_each(|&token| self.check_token(token, place))
    }

    fn check_token(&self, token: Token, place: &str) -> Result<()> {
        let size = self.info.vocab_size;
        if token as usize >= size {
            return Err(Error::Invalid(format!(
                "token id {token} in {place} is out of range for a vocabulary of {size}"
            )));
        }
        Ok(())
    }
}
