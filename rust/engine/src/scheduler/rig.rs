//! A scheduler over a stand-in for a model, for tests.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use rushlight_kernels::{Isa, PAGE_TOKENS, PageLayout};
use rushlight_plan::{BatchLimits, Executor, KvPool, Page, Result, Segment, Token, TokenCodec};

use super::Scheduler;
use super::sequence::Sequence;
use crate::Generation;
use crate::decode::{TokenDecoder, TokenTable};
use crate::output_queue::{OutputQueue, RequestHandle};
use crate::request::{CacheOptions, ContextShift, Request, Task};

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

pub struct Rig {
    pub scheduler: Scheduler,
    pub now: Instant,
    tokenizer: Arc<TokenTable>,
    log: Log,
}

impl Rig {
    pub fn new(pages: usize, tokens: usize, max_concurrency: usize) -> Self {
        let tokenizer = Arc::new(TokenTable::new(Arc::new(Letters)));
        let (log, limits) =
            (Log::default(), BatchLimits { tokens, outputs: (2 * max_concurrency).min(tokens) });
        let executor = Box::new(Hasher(Vec::new(), Arc::clone(&log), limits));
        let pool = KvPool::new(LAYOUT, pages);
        Self {
            scheduler: Scheduler::new(
                executor,
                pool,
                Arc::clone(&tokenizer),
                Isa::best(),
                limits,
                max_concurrency,
                None,
            ),
            now: Instant::now(),
            tokenizer,
            log,
        }
    }

    pub fn submit(&mut self, prompt: &[Token], options: CacheOptions, task: Task) -> RequestHandle {
        self.order(Request::new(prompt.to_vec(), options, task))
    }

    fn order(&mut self, order: Request) -> RequestHandle {
        let output = OutputQueue::new(None);
        Sequence::of(order, &output).for_each(|sequence| self.scheduler.add(sequence));
        RequestHandle::new(output, std::thread::current())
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
        let order = Request::new(prompt.to_vec(), options, Task::Generate(Box::new(decoder)));
        self.order(Request { shadow: Some(negative.to_vec()), ..order })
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
        self.submit(prompt, options, Task::Generate(Box::new(decoder)))
    }

    /// The tokens of `prompt` that a request doesn't have to compute.
    pub fn cached(&mut self, prompt: &[Token], options: CacheOptions) -> usize {
        let (handle, before) =
            (self.start(prompt, 1, options), self.scheduler.stats().cached_tokens);
        assert_eq!(self.finish(&handle), Ok(solo(prompt, 1)));
        (self.scheduler.stats().cached_tokens - before) as usize
    }

    pub fn step(&mut self) -> bool {
        self.scheduler.retire();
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
    CacheOptions { window: Some(ContextShift { context, keep }), ..CacheOptions::default() }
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
