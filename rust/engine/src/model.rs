//! A loaded model, which checks the requests made of it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::{CacheGroup, CacheLayout, Error, Result, Token, lock};

use crate::cache::{CacheOptions, ContextShift};
use crate::decode::{Collector, MaskPool, TokenDecoder, TokenTable};
use crate::output_queue::RequestHandle;
use crate::prompt::check_tokens;
use crate::request::{Request, Task};
use crate::scheduler::{Engine, Scheduler};
use crate::sequence::{Sequence, Wants};
use crate::snapshot::{Identity, PendingSnapshot};
use crate::{Backend, Generation, Prompt, SchedulerOptions, Stats};

/// The sizes and settings that the engine works with.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct EngineOptions {
    pub scheduler: SchedulerOptions,
    /// Requests that may wait beyond those that run, or any number.
    pub max_queue: Option<usize>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// False for a model with no output matrix, which can only embed.
    pub has_logits: bool,
    pub kv_memory: usize,
}

/// A model with its engine thread. Any number of threads may use it at once.
///
/// Making a [`Request`] may take a while, and submitting it doesn't.
pub struct Model {
    options: EngineOptions,
    tokens: Arc<TokenTable>,
    masks: Arc<MaskPool>,
    layout: CacheLayout,
    /// The bytes that two full contexts take, if the pool can't hold them.
    lacks_two_contexts: Option<usize>,
    /// Holds the model's files open for its fingerprint, so closing the model drops it.
    identity: Mutex<Option<Arc<Identity>>>,
    engine: Engine,
}

impl Model {
    /// Starts the engine thread.
    pub fn start(
        backend: Backend,
        tokens: Arc<TokenTable>,
        identity: Identity,
        options: EngineOptions,
    ) -> Result<Self> {
        let (pool, layout) = (&backend.pool, backend.pool.layout().clone());
        let one = layout.peak_pages(options.scheduler.context_length, PAGE_TOKENS);
        let two: Vec<_> = one.iter().map(|pages| 2 * pages).collect();
        let lacks_two_contexts = (!pool.fits(&two)).then(|| layout.bytes(&two));
        let running = options.scheduler.max_concurrency;
        let capacity = options.max_queue.map_or(usize::MAX, |queue| queue.saturating_add(running));
        let scheduler = Scheduler::new(backend, Arc::clone(&tokens), options.scheduler, capacity);
        let masks = Arc::clone(scheduler.masks());
        let engine = Engine::start(scheduler, capacity)?;
        Ok(Self {
            options,
            tokens,
            masks,
            layout,
            lacks_two_contexts,
            identity: Mutex::new(Some(Arc::new(identity))),
            engine,
        })
    }

    /// Makes a request to generate. If it resumes a stream, also returns that stream's text so far.
    pub fn generation(
        &self,
        mut prompt: Prompt,
        mut generation: Generation,
    ) -> Result<(Request, String)> {
        // The decoder takes a lock that is shared with other requests.
        self.engine.check()?;
        generation.sampling.validate()?;
        let mut biased = generation.sampling.logit_bias.iter();
        biased.try_for_each(|&(token, _)| self.check_tokens(&[token], "logit_bias"))?;
        if generation.stop.iter().any(String::is_empty) {
            return Err(Error::Invalid("a stop string must not be empty".into()));
        } else if generation.stop.iter().any(|stop| stop.len() >= u32::MAX as usize) {
            return Err(Error::Invalid("a stop string must be shorter than 4 GiB".into()));
        }
        let resumes = prompt.resumes;
        let last_message = || self.last_message(&prompt.tokens, &generation.reasoning_tags);
        prompt.next_turn_prefix = prompt.next_turn_prefix.or_else(last_message);
        let main = self.sequence(prompt, Wants::NextToken)?;
        let (len, shifts) = (main.tokens.len(), main.options.shift.is_some());
        match (resumes, shifts) {
            (None, _) => self.check_length(len, 1)?,
            (Some(_), false) => self.check_length(len, 0)?,
            // The last token has no position yet.
            (Some(_), true) => {
                let dropped = main.options.snapshot.as_ref().map_or(0, |it| it.table().dropped());
                self.check_length((len - 1).saturating_sub(dropped), 0)?;
            }
        }
        let generated =
            resumes.and_then(|it| main.tokens.get(it.prompt_tokens..)).unwrap_or_default();
        let negative = (generation.negative.take())
            .map(|negative| self.negative_sequence(negative, generated, &main.options))
            .transpose()?;
        let longest = len.max(negative.as_ref().map_or(0, |it| it.tokens.len()));
        let room =
            if shifts { usize::MAX } else { self.options.scheduler.context_length - longest };
        let (decoder, text) =
            TokenDecoder::new(generation, &main.tokens, resumes, room, &self.tokens, &self.masks)?;
        let mut request = Request::new(Task::Generate(Box::new(decoder)), main);
        request.sequences.extend(negative);
        Ok((request, text))
    }

    /// The second sequence of a guided generation that has `generated` these tokens so far.
    fn negative_sequence(
        &self,
        negative: Vec<Token>,
        generated: &[Token],
        options: &CacheOptions,
    ) -> Result<Sequence> {
        self.check_tokens(&negative, "negative_prompt")?;
        self.check_length(negative.len(), 1)?;
        let tokens = [&negative, generated].concat();
        if options.shift.is_none() {
            self.check_length(tokens.len(), 0)?;
        } else if let Some(both) = self.lacks_two_contexts {
            let kv_memory = self.options.kv_memory;
            // The two would preempt each other at every token, and a shifted sequence resumes by
            // computing its whole history.
            return Err(Error::Invalid(format!(
                "guidance with overflow=\"shift\" needs a kv_memory of two contexts, {both} bytes, but it is {kv_memory}"
            )));
        }
        let options = CacheOptions { continues_snapshot: false, ..options.clone() };
        Ok(Sequence::new(tokens, Wants::NextToken, options))
    }

    /// Makes a request for the logits after each of a prompt's tokens from the `first` on. Only
    /// with a salt does it use the prefix cache.
    pub fn logits(&self, prompt: Prompt, first: usize) -> Result<Request> {
        let sequence = self.sequence(prompt, Wants::Logits { first })?;
        self.check_length(sequence.tokens.len(), 0)?;
        assert!(first < sequence.tokens.len(), "some token's logits are wanted");
        let (count, mut rows) = (sequence.tokens.len() - first, Vec::new());
        rows.try_reserve_exact(count * self.options.vocab_size)
            .map_err(|_| Error::Failed(format!("no memory for the logits of {count} tokens")))?;
        Ok(Request::new(Task::Collect(Collector::Logits(rows)), sequence))
    }

    /// Makes a request for the mean of the last hidden states of `tokens`, from the `first` on.
    pub fn embedding(&self, tokens: Vec<Token>, first: usize) -> Result<Request> {
        let len = tokens.len();
        if (1..=first).contains(&len) {
            return Err(Error::Invalid("the text has no token after its prompt".into()));
        }
        let prompt = Prompt { tokens, ..Prompt::default() };
        let sequence = self.sequence(prompt, Wants::HiddenStates { first })?;
        self.check_length(len, 0)?;
        let mean =
            Collector::Mean { sums: vec![0.0; self.options.hidden_size], count: len - first };
        Ok(Request::new(Task::Collect(mean), sequence))
    }

    /// Makes a request for a snapshot of a prompt.
    pub fn prefill(&self, prompt: Prompt) -> Result<Request> {
        let one_back = !self.layout.groups.iter().all(CacheGroup::is_full);
        let sequence = self.sequence(prompt, Wants::CacheOnly { one_back })?;
        self.check_length(sequence.tokens.len(), 0)?;
        let pending = PendingSnapshot::new(sequence.tokens.clone(), None, self.identity()?);
        Ok(Request::new(Task::Snapshot(Box::new(pending)), sequence))
    }

    /// Makes a request for a snapshot of `stream`. `prompt` is the stream's, with the tokens that
    /// its caller has [received](RequestHandle::received). `resume_state` is stored as it is.
    pub fn stream_snapshot(
        &self,
        prompt: Prompt,
        stream: &RequestHandle,
        resume_state: String,
    ) -> Result<Request> {
        let mut sequence = self.sequence(prompt, Wants::CacheOnly { one_back: false })?;
        let pending =
            PendingSnapshot::new(sequence.tokens.clone(), Some(resume_state), self.identity()?);
        // Whoever resumes needs the logits of the last token, and so runs it.
        sequence.tokens.pop();
        sequence.prompt_len -= 1;
        sequence.options.stream = Some(Arc::clone(&stream.output));
        Ok(Request::new(Task::Snapshot(Box::new(pending)), sequence))
    }

    /// Queues a request that this model has made. The `timeout` counts from now.
    pub fn submit(&self, request: Request, timeout: Option<Duration>) -> Result<RequestHandle> {
        self.engine.submit(request, timeout)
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

    /// Checks a prompt, and makes a sequence of it.
    fn sequence(&self, prompt: Prompt, wants: Wants) -> Result<Sequence> {
        let (Prompt { tokens, salt, snapshot, keep_tokens, next_turn_prefix, resumes }, context) =
            (prompt, self.options.scheduler.context_length);
        if !self.options.has_logits && !matches!(wants, Wants::HiddenStates { .. }) {
            return Err(Error::Invalid(
                "this checkpoint has no output matrix (lm_head), and its embeddings aren't tied, so \
                 it has no logits and can only embed"
                    .into(),
            ));
        }
        if let Some(snapshot) = &snapshot {
            snapshot.bind_to(&self.identity()?)?;
        }
        self.check_tokens(&tokens, "the prompt")?;
        if let Some(keep) = keep_tokens.filter(|&keep| keep >= context) {
            return Err(Error::Invalid(format!(
                "keep_tokens is {keep}, which leaves nothing to shift in a context of {context}"
            )));
        }
        if keep_tokens.is_some() && self.layout.recurrent_group().is_some() {
            return Err(Error::Invalid(
                "overflow=\"shift\" can't take tokens out of this model's recurrent state; leave \
                 it out, or load the model with a larger context_length"
                    .into(),
            ));
        }
        if keep_tokens.is_some() && self.layout.has_learned_positions {
            return Err(Error::Invalid(
                "overflow=\"shift\" can't move tokens in a model with learned positions; leave it \
                 out, or start again from the end of the text"
                    .into(),
            ));
        }
        let options = CacheOptions {
            salt: salt.map(Arc::from),
            snapshot,
            shift: keep_tokens.map(|keep| ContextShift { context, keep }),
            continues_snapshot: resumes.is_some(),
            stream: None,
        };
        let mut sequence = Sequence::new(tokens, wants, options);
        if wants == Wants::NextToken
            && let Some(position) = next_turn_prefix
        {
            sequence.branch_points.insert(position.min(sequence.reusable().len()));
        }
        Ok(sequence)
    }

    /// Where the last message starts, if these tokens are a chat that the caller has rendered: at
    /// a control token near the end, other than the `tags` around reasoning.
    fn last_message(&self, tokens: &[Token], tags: &[Token]) -> Option<usize> {
        let starts_message =
            |&at: &usize| self.tokens.is_control(tokens[at]) && !tags.contains(&tokens[at]);
        (tokens.len().saturating_sub(PAGE_TOKENS).max(1)..tokens.len()).rfind(starts_message)
    }

    fn check_length(&self, prompt: usize, room: usize) -> Result<()> {
        let context = self.options.scheduler.context_length;
        if prompt + room > context { Err(Error::ContextLength { prompt, context }) } else { Ok(()) }
    }

    fn check_tokens(&self, tokens: &[Token], place: &str) -> Result<()> {
        check_tokens(tokens, self.options.vocab_size, place)
    }
}
