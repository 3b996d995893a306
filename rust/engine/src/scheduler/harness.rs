//! A scheduler over a stand-in for a model, for tests.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use rushlight_kernels::{Isa, PAGE_TOKENS, PageLayout};
use rushlight_plan::{BatchLimits, Executor, KvPool, Page, Result, Segment, Token, TokenCodec};

use super::Scheduler;
use super::request_state::RequestState;
use crate::cache::{CacheOptions, ContextShift};
use crate::decode::{Collector, TokenDecoder, TokenTable};
use crate::output_queue::{OutputQueue, RequestHandle};
use crate::request::{Request, Task};
use crate::sequence::{Sequence, Wants};
use crate::{Generation, SchedulerOptions};

pub const VOCABULARY: usize = 26;
pub const POISON: Token = 99;
const LAYOUT: PageLayout = PageLayout { layers: 1, heads: 1, key_size: 1, value_size: 0 };

/// The size of each segment of each batch.
type Log = Arc<Mutex<Vec<Vec<usize>>>>;

/// Keeps tokens in the pages, and predicts a hash of all that it finds there.
struct Hasher(Vec<f32>, Log, BatchLimits);

fn next_token(history: impl Iterator<Item = Token>) -> Token {
    history.fold(1, |hash, token| (hash * 31 + token) % 65_521) % VOCABULARY as Token
}

impl Executor for Hasher {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        let Self(logits, log, limits) = self;
        let sizes: Vec<_> = batch.iter().map(|segment| segment.tokens.len()).collect();
        assert!(sizes.iter().sum::<usize>() <= limits.tokens);
        log.lock().unwrap().push(sizes);
        logits.clear();
        for Segment { tokens, position, pages, outputs } in batch {
            assert!(!tokens.contains(&POISON), "poisoned");
            let end = *position + tokens.len();
            for (at, &token) in (*position..).zip(tokens.iter()) {
                pages[at / PAGE_TOKENS].bytes_mut()[at % PAGE_TOKENS] = token as u8;
            }
            for seen in end + 1 - *outputs..=end {
                let next = next_token((0..seen).map(|at| read(pages, at).into()));
                logits.extend((0..VOCABULARY as Token).map(|token| f32::from(token == next)));
            }
        }
        assert!(logits.len() <= limits.outputs * VOCABULARY);
        Ok(logits)
    }

    fn embed(&mut self, _: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        unreachable!("no test here asks for an embedding")
    }

    fn shift(
        &mut self,
        pages: &mut [Page],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        for (from, to) in positions.map(|from| (from, from - distance)) {
            pages[to / PAGE_TOKENS].bytes_mut()[to % PAGE_TOKENS] = read(pages, from);
        }
        Ok(())
    }
}

fn read(pages: &[Page], position: usize) -> u8 {
    pages[position / PAGE_TOKENS].bytes()[position % PAGE_TOKENS]
}

/// A tokenizer with one token for each letter.
struct Letters;

impl TokenCodec for Letters {
    fn size(&self) -> usize {
        VOCABULARY
    }

    fn ends(&self) -> &[Token] {
        &[]
    }

    fn piece(&self, token: Token) -> &[u8] {
        b"abcdefghijklmnopqrstuvwxyz".get(token as usize..=token as usize).unwrap_or_default()
    }

    fn is_control(&self, _: Token) -> bool {
        false
    }

    fn token_id(&self, _: &str) -> Option<Token> {
        None
    }

    fn encode_text(&self, text: &str) -> Result<Vec<Token>> {
        Ok(text.bytes().map(|letter| Token::from(letter - b'a')).collect())
    }
}

pub struct Harness {
    pub scheduler: Scheduler,
    pub now: Instant,
    tokenizer: Arc<TokenTable>,
    log: Log,
}

impl Harness {
    pub fn new(pages: usize, tokens: usize, max_concurrency: usize) -> Self {
        let tokenizer = Arc::new(TokenTable::new(Arc::new(Letters)));
        let (log, limits) =
            (Log::default(), BatchLimits { tokens, outputs: (2 * max_concurrency).min(tokens) });
        let executor = Box::new(Hasher(Vec::new(), Arc::clone(&log), limits));
        let options =
            SchedulerOptions { isa: Isa::best(), limits, max_concurrency, draft_cost: None };
        let pool = KvPool::new(LAYOUT, pages);
        Self {
            scheduler: Scheduler::new(executor, pool, Arc::clone(&tokenizer), options),
            now: Instant::now(),
            tokenizer,
            log,
        }
    }

    fn submit(&mut self, request: Request) -> RequestHandle {
        let output = OutputQueue::new(None);
        self.scheduler.add(RequestState::new(request, Arc::clone(&output)));
        RequestHandle::new(output, std::thread::current())
    }

    /// Asks for the logits of the second half of `prompt`.
    pub fn logits(&mut self, prompt: &[Token], options: CacheOptions) -> RequestHandle {
        let wants = Wants::Logits { first: prompt.len() / 2 };
        let task = Task::Collect(Collector::Logits(Vec::new()));
        self.submit(Request::new(task, Sequence::new(prompt.to_vec(), wants, options)))
    }

    /// With a scale of 0, which follows the `negative` prompt alone.
    pub fn guide(
        &mut self,
        [prompt, negative]: [&[Token]; 2],
        tokens: usize,
        options: CacheOptions,
    ) -> RequestHandle {
        let mut generation = Generation::default();
        generation.sampling.guidance_scale = 0.0;
        let (decoder, _) =
            TokenDecoder::new(generation, prompt, None, tokens, &self.tokenizer).unwrap();
        let sequence =
            |tokens: &[Token]| Sequence::new(tokens.to_vec(), Wants::NextToken, options.clone());
        let sequences = vec![sequence(prompt), sequence(negative)];
        self.submit(Request { task: Task::Generate(Box::new(decoder)), sequences })
    }

    pub fn generate(&mut self, prompt: &[Token], tokens: usize) -> RequestHandle {
        self.start(prompt, tokens, CacheOptions::default())
    }

    pub fn start(
        &mut self,
        prompt: &[Token],
        tokens: usize,
        options: CacheOptions,
    ) -> RequestHandle {
        let (decoder, _) =
            TokenDecoder::new(Generation::default(), prompt, None, tokens, &self.tokenizer)
                .unwrap();
        let sequence = Sequence::new(prompt.to_vec(), Wants::NextToken, options);
        self.submit(Request::new(Task::Generate(Box::new(decoder)), sequence))
    }

    /// The tokens of `prompt` that a request doesn't have to compute.
    pub fn cached(&mut self, prompt: &[Token], options: CacheOptions) -> usize {
        let (handle, before) =
            (self.start(prompt, 1, options), self.scheduler.stats().cached_tokens);
        assert_eq!(self.finish(&handle), Ok(solo(prompt, 1)));
        (self.scheduler.stats().cached_tokens - before) as usize
    }

    pub fn step(&mut self) -> bool {
        self.scheduler.retire(self.now);
        self.scheduler.step(self.now)
    }

    pub fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the scheduler never came to rest");
    }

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

pub fn salted(salt: &str) -> CacheOptions {
    CacheOptions { salt: Some(salt.into()), ..CacheOptions::default() }
}

pub fn shifting(context: usize, keep: usize) -> CacheOptions {
    CacheOptions { shift: Some(ContextShift { context, keep }), ..CacheOptions::default() }
}

pub fn solo(prompt: &[Token], count: usize) -> Vec<Token> {
    solo_in(usize::MAX, 0, prompt, count)
}

/// What is generated in a context that shifts.
pub fn solo_in(context: usize, keep: usize, prompt: &[Token], count: usize) -> Vec<Token> {
    let mut seen = prompt.to_vec();
    let next = |_| {
        if seen.len() > context {
            seen.drain(keep..keep + (context - keep).div_ceil(2));
        }
        seen.push(next_token(seen.iter().copied()));
        seen[seen.len() - 1]
    };
    (0..count).map(next).collect()
}
