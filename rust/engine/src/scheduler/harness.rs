//! A scheduler over a fake model, for tests to step by hand.

use std::path::Path;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use rushlight_grammar::{Grammar, Matcher, Vocabulary};
use rushlight_kernels::{Cpu, Isa, PAGE_TOKENS, Pool};
use rushlight_plan::{BatchLimits, CacheGroup, KvPool, Plan, Result, Token};

use super::Scheduler;
use super::fake_model::{FakeExecutor, FakeModel, Letters, Log, VOCABULARY};
use super::request_state::RequestState;
use crate::cache::{CacheOptions, ContextShift};
use crate::decode::{Collector, TokenDecoder, TokenTable};
use crate::output_queue::{FinalOutput, OutputQueue, RequestHandle};
use crate::request::{Request, Scheduling, Task};
use crate::sequence::{Sequence, Wants};
use crate::snapshot::PendingSnapshot;
use crate::{Backend, DraftParts, Generation, Identity, SchedulerOptions, Snapshot};

/// The requests that may wait for slow masks.
pub const MASK_CAPACITY: usize = 300;

pub struct Setup {
    pub model: FakeModel,
    /// `kv_memory`, in bytes.
    pub budget: usize,
    pub context: usize,
    pub batch_tokens: usize,
    pub slots: usize,
    /// Whether every draft token that can be proposed is run.
    pub drafts: bool,
    /// A draft model, with the bytes of its KV memory.
    pub draft_model: Option<(FakeModel, usize)>,
    pub overlaps_masks: bool,
}

pub struct Harness {
    pub scheduler: Scheduler,
    pub model: FakeModel,
    pub now: Instant,
    /// For the requests that are submitted from now on.
    pub scheduling: Scheduling,
    tokens: Arc<TokenTable>,
    identity: Arc<Identity>,
    log: Log,
}

impl Harness {
    /// One whose model has only full attention, with memory for so many pages.
    pub fn new(pages: usize, batch_tokens: usize, slots: usize) -> Self {
        let model = FakeModel::new(&[None], false);
        let (budget, context) = (model.layout.bytes(&[pages]), pages * PAGE_TOKENS);
        Self::with(Setup {
            model,
            budget,
            context,
            batch_tokens,
            slots,
            drafts: false,
            draft_model: None,
            overlaps_masks: false,
        })
    }

    pub fn with(setup: Setup) -> Self {
        let Setup {
            model,
            budget,
            context,
            batch_tokens,
            slots,
            drafts,
            draft_model,
            overlaps_masks,
        } = setup;
        let (tokens, log) = (Arc::new(TokenTable::new(Arc::new(Letters))), Log::default());
        let outputs = (2 * slots + 8 * usize::from(drafts)).min(batch_tokens);
        let limits = BatchLimits { tokens: batch_tokens, outputs };
        let executor = Box::new(FakeExecutor::new(model.clone(), limits, Arc::clone(&log)));
        let options = SchedulerOptions {
            limits,
            context_length: context,
            max_concurrency: slots,
            draft_cost: drafts.then_some(0.0),
            overlaps_masks,
        };
        let pool = KvPool::new(model.layout.clone(), budget);
        let draft_model = draft_model.map(|(model, budget)| DraftParts {
            pool: KvPool::new(model.layout.clone(), budget),
            executor: Box::new(FakeExecutor::new(model, limits, Log::default())),
            context_length: context,
            vocab_sizes: [VOCABULARY; 2],
            step_cost: 0.1,
        });
        let cpu = Cpu { isa: Isa::best(), pool: Pool::new(1).unwrap() };
        let plan = Plan { cache: model.layout.clone(), ..Plan::default() };
        Self {
            scheduler: Scheduler::new(
                Backend { executor, pool, cpu, draft_model },
                Arc::clone(&tokens),
                options,
                MASK_CAPACITY,
            ),
            identity: Arc::new(Identity::new("fake", &plan, "", Path::new(""))),
            now: Instant::now(),
            scheduling: Scheduling::default(),
            model,
            tokens,
            log,
        }
    }

    fn submit(&mut self, request: Request) -> RequestHandle {
        let output = OutputQueue::new(None, std::thread::current(), self.scheduling.paced);
        self.scheduler
            .add(RequestState::new(request.scheduled(self.scheduling), Arc::clone(&output)));
        RequestHandle::new(output)
    }

    fn generation(&self, generation: Generation, prompt: &[Token], count: usize) -> Task {
        let masks = self.scheduler.masks();
        let (decoder, _) =
            TokenDecoder::new(generation, prompt, None, count, &self.tokens, masks).unwrap();
        Task::Generate(Box::new(decoder))
    }

    pub fn generate(&mut self, prompt: &[Token], count: usize) -> RequestHandle {
        self.start(prompt, count, CacheOptions::default())
    }

    pub fn start(
        &mut self,
        prompt: &[Token],
        count: usize,
        options: CacheOptions,
    ) -> RequestHandle {
        self.start_with(Generation::default(), prompt, count, options)
    }

    pub fn start_with(
        &mut self,
        generation: Generation,
        prompt: &[Token],
        count: usize,
        options: CacheOptions,
    ) -> RequestHandle {
        let task = self.generation(generation, prompt, count);
        self.submit(Request::new(task, Sequence::new(prompt.to_vec(), Wants::NextToken, options)))
    }

    /// Samples under a GBNF grammar.
    pub fn constrain(&mut self, prompt: &[Token], count: usize, gbnf: &str) -> RequestHandle {
        self.constrain_by(
            prompt,
            count,
            &Grammar::gbnf(gbnf).unwrap(),
            &self.tokens.vocabulary().unwrap(),
        )
    }

    /// Samples under a grammar whose masks are those of `vocabulary`, which starts with the letters.
    pub fn constrain_by(
        &mut self,
        prompt: &[Token],
        count: usize,
        grammar: &Grammar,
        vocabulary: &Vocabulary,
    ) -> RequestHandle {
        let grammar = Some(Matcher::new(grammar, vocabulary).unwrap());
        let generation = Generation { grammar, ..Generation::default() };
        self.start_with(generation, prompt, count, CacheOptions::default())
    }

    /// Generates with a guidance scale of 0, which follows the `negative` prompt alone.
    pub fn guide(
        &mut self,
        [prompt, negative]: [&[Token]; 2],
        count: usize,
        options: CacheOptions,
    ) -> RequestHandle {
        let mut generation = Generation::default();
        generation.sampling.guidance_scale = 0.0;
        let sequence =
            |tokens: &[Token]| Sequence::new(tokens.to_vec(), Wants::NextToken, options.clone());
        let sequences = vec![sequence(prompt), sequence(negative)];
        let task = self.generation(generation, prompt, count);
        self.submit(Request { task, sequences, scheduling: self.scheduling })
    }

    /// Asks for the logits of the second half of `prompt`.
    pub fn logits(&mut self, prompt: &[Token], options: CacheOptions) -> RequestHandle {
        let wants = Wants::Logits { first: prompt.len() / 2 };
        let task = Task::Collect(Collector::Logits(Vec::new()));
        self.submit(Request::new(task, Sequence::new(prompt.to_vec(), wants, options)))
    }

    /// Takes a snapshot of `tokens`, as a prompt or as the stream in `options`, and reads it back
    /// from its bytes. Other requests go on meanwhile.
    pub fn snapshot(&mut self, tokens: &[Token], options: CacheOptions) -> Snapshot {
        let of_stream = options.stream.is_some();
        let one_back = !of_stream && !self.model.layout.groups.iter().all(CacheGroup::is_full);
        let computed = tokens[..tokens.len() - usize::from(of_stream)].to_vec();
        let sequence = Sequence::new(computed, Wants::CacheOnly { one_back }, options);
        let pending = PendingSnapshot::new(tokens.to_vec(), None, Arc::clone(&self.identity));
        let handle = self.submit(Request::new(Task::Snapshot(Box::new(pending)), sequence));
        self.finish(&handle).unwrap();
        let Ok(FinalOutput::Snapshot(taken)) = handle.take_final_output() else { panic!("none") };
        let mut bytes = vec![0; taken.size()];
        taken.write_into(&mut bytes).unwrap();
        let stored = Snapshot::from_memory(Arc::new(bytes), true).unwrap();
        stored.bind_to(&self.identity).unwrap();
        stored
    }

    /// What a request generates alone, in a context that doesn't shift.
    pub fn solo(&self, prompt: &[Token], count: usize) -> Vec<Token> {
        self.model.solo(prompt, count, None)
    }

    /// The tokens of `prompt` that a request doesn't have to compute.
    pub fn cached(&mut self, prompt: &[Token], options: CacheOptions) -> usize {
        let (handle, before) =
            (self.start(prompt, 1, options), self.scheduler.stats().cached_tokens);
        assert_eq!(self.finish(&handle), Ok(self.solo(prompt, 1)));
        (self.scheduler.stats().cached_tokens - before) as usize
    }

    pub fn step(&mut self) -> bool {
        self.scheduler.retire(self.now);
        self.scheduler.step(self.now)
    }

    /// Steps until nothing can run.
    pub fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the scheduler never came to rest");
    }

    /// Runs a request to its end, through any grace periods, and returns its tokens.
    pub fn finish(&mut self, handle: &RequestHandle) -> Result<Vec<Token>> {
        _ = handle.poll_end(Waker::noop())?;
        self.settle();
        while handle.poll_end(Waker::noop())?.is_pending()
            && let Some(deadline) = self.scheduler.deadline(self.now)
        {
            self.now = deadline;
            self.settle();
        }
        let Poll::Ready((output, _)) = handle.poll_end(Waker::noop())? else {
            panic!("the request is stuck")
        };
        Ok(output.tokens)
    }

    pub fn batches(&self) -> Vec<Vec<usize>> {
        self.log.lock().unwrap().clone()
    }
}

/// Whether a request has ended. Asking lets it run to its end unread.
pub fn has_ended(handle: &RequestHandle) -> bool {
    !matches!(handle.poll_end(Waker::noop()), Ok(Poll::Pending))
}

pub fn salted(salt: &str) -> CacheOptions {
    CacheOptions { salt: Some(salt.into()), ..CacheOptions::default() }
}

pub fn shifting(context: usize, keep: usize) -> CacheOptions {
    CacheOptions { shift: Some(ContextShift { context, keep }), ..CacheOptions::default() }
}
