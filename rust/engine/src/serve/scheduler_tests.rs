//! The scheduler, stepped by hand over a stand-in for a model.

use std::sync::Mutex;
use std::task::{Poll, Waker};

use rushlight_kernels::{PAGE_TOKENS, f16};

use super::*;
use crate::serve::mailbox::{CAPACITY, Mailbox};
use crate::serve::{Generation, Handle, Task, Writer};
use crate::{Error, Result, Segment, Token};

const VOCABULARY: usize = 26;
const POISON: Token = 99;

/// The size of each segment of each batch.
type Log = Arc<Mutex<Vec<Vec<usize>>>>;

/// Keeps tokens in the pages, and predicts a hash of all that it finds there.
struct Hasher(Vec<f32>, Log, BatchLimits);

fn next_token(history: impl Iterator<Item = Token>) -> Token {
    history.fold(1, |hash, token| (hash * 31 + token) % 65_521) % VOCABULARY as Token
}

impl Executor for Hasher {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> &mut [f32] {
        let Self(logits, log, limits) = self;
        let sizes: Vec<_> = batch.iter().map(|segment| segment.tokens.len()).collect();
        assert!(sizes.iter().sum::<usize>() <= limits.tokens);
        log.lock().unwrap().push(sizes);
        logits.clear();
        for Segment { tokens, position, pages, outputs } in batch {
            assert!(!tokens.contains(&POISON), "poisoned");
            let end = *position + tokens.len();
            for (at, &token) in (*position..).zip(tokens.iter()) {
                pages[at / PAGE_TOKENS].values_mut()[at % PAGE_TOKENS] =
                    f16::from_bits(token as u16);
            }
            for seen in end + 1 - *outputs..=end {
                let next = next_token(
                    pages
                        .iter()
                        .flat_map(|page| page.values())
                        .take(seen)
                        .map(|x| x.to_bits().into()),
                );
                logits.extend((0..VOCABULARY as Token).map(|token| f32::from(token == next)));
            }
        }
        assert!(logits.len() <= limits.outputs * VOCABULARY);
        logits
    }
}

struct Rig {
    scheduler: Scheduler,
    log: Log,
}

impl Rig {
    fn new(pages: usize, tokens: usize, max_concurrency: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let vocab: serde_json::Map<_, _> =
            ('a'..='z').zip(0..).map(|(letter, id)| (letter.into(), id.into())).collect();
        let file = serde_json::json!({
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        });
        std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
        let tokenizer = Arc::new(Tokenizer::open(folder.path()).unwrap());

        let (log, limits) =
            (Log::default(), BatchLimits { tokens, outputs: max_concurrency.min(tokens) });
        let executor = Box::new(Hasher(Vec::new(), Arc::clone(&log), limits));
        let pool = KvPool::new(PAGE_TOKENS, pages);
        Self {
            scheduler: Scheduler::new(
                executor,
                pool,
                tokenizer,
                Isa::best(),
                limits,
                max_concurrency,
            ),
            log,
        }
    }

    fn submit(&mut self, prompt: &[Token], task: Task) -> Handle {
        let mailbox = Mailbox::new(None);
        self.scheduler.add(Sequence::new(prompt.to_vec(), task, Arc::clone(&mailbox)));
        Handle::new(mailbox, std::thread::current())
    }

    fn generate(&mut self, prompt: &[Token], tokens: usize) -> Handle {
        self.start(prompt, Generation { max_tokens: Some(tokens), ..Generation::default() })
    }

    fn start(&mut self, prompt: &[Token], generation: Generation) -> Handle {
        let writer = Writer::new(generation, prompt, 10_000, &self.scheduler.tokenizer);
        self.submit(prompt, Task::Generate(Box::new(writer)))
    }

    fn step(&mut self) -> bool {
        self.scheduler.retire();
        self.scheduler.step()
    }

    fn settle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "the scheduler never came to rest");
    }

    fn finish(&mut self, handle: &Handle) -> Result<Vec<Token>> {
        _ = handle.poll_end(Waker::noop())?;
        self.settle();
        let Poll::Ready((output, _)) = handle.poll_end(Waker::noop())? else {
            panic!("the request is stuck")
        };
        Ok(output.tokens)
    }

    fn batches(&self) -> Vec<Vec<usize>> {
        self.log.lock().unwrap().clone()
    }
}

fn solo(prompt: &[Token], count: usize) -> Vec<Token> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next_token(tokens.iter().copied())));
    tokens.split_off(prompt.len())
}

#[test]
fn a_long_prompt_is_chunked_beside_running_streams_and_short_prompts_pass_it() {
    let mut rig = Rig::new(100, 21, 4);
    let _stream = rig.generate(&[1], 50);
    rig.step();
    let _prompts = [rig.generate(&[2; 60], 1), rig.generate(&[3; 40], 1), rig.generate(&[4; 3], 1)];
    (0..3).for_each(|_| _ = rig.step());
    assert_eq!(rig.batches(), [vec![1], vec![1, 10, 7, 3], vec![1, 10, 10], vec![1, 10, 10]]);
}

#[test]
fn requests_beyond_the_concurrency_wait_their_turn() {
    let mut rig = Rig::new(100, 64, 2);
    let _handles = [1, 2, 3].map(|len| rig.generate(&vec![0; len], len));
    rig.settle();
    assert_eq!(rig.batches(), [vec![1, 2], vec![1, 3], vec![1], vec![1]]);
}

#[test]
fn an_unread_stream_pauses_alone_and_gives_up_its_place() {
    let mut rig = Rig::new(100, 64, 1);
    let (unread, other) = (rig.generate(&[1], 500), rig.generate(&[2], 200));
    assert_eq!(rig.finish(&other), Ok(solo(&[2], 200)));
    let stats = rig.scheduler.stats();
    assert_eq!((stats.paused, stats.generated_tokens), (1, 200 + CAPACITY as u64));
    assert_eq!(rig.finish(&unread), Ok(solo(&[1], 500)));
}

#[test]
fn dropping_a_handle_stops_a_prefill_within_its_chunk() {
    let mut rig = Rig::new(200, 64, 4);
    let handle = rig.generate(&[1; 4000], 10);
    rig.step();
    drop(handle);
    rig.settle();
    assert_eq!((rig.batches(), rig.scheduler.pool.used()), (vec![vec![64]], 0));
}

#[test]
fn a_panic_fails_its_batch_and_the_next_request_works() {
    let mut rig = Rig::new(10, 64, 1);
    let (poisoned, next) = (rig.generate(&[POISON], 5), rig.generate(&[1], 5));
    assert!(
        matches!(rig.finish(&poisoned), Err(Error::Failed(message)) if message.contains("poisoned"))
    );
    assert_eq!(rig.finish(&next), Ok(solo(&[1], 5)));
}

#[test]
fn any_load_under_a_tiny_budget_gives_solo_answers_and_leaks_nothing() {
    let mut recomputed = 0;
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(rng.usize(6..12), rng.usize(1..50), rng.usize(1..6));
        let (mut requests, mut prompt_tokens) = (Vec::new(), 0);
        for _ in 0..12 {
            let prompt: Vec<_> = (0..rng.usize(1..90)).map(|_| rng.u32(..26)).collect();
            let count = rng.bool().then(|| rng.usize(..100));
            let handle = match count {
                Some(count) => rig.generate(&prompt, count),
                None => rig.submit(&prompt, Task::Logits(Vec::new())),
            };
            prompt_tokens += prompt.len() as u64;
            requests.push((prompt, count, handle));
            (0..rng.usize(..30)).for_each(|_| _ = rig.step());
            if rng.u8(..5) == 0 {
                requests.swap_remove(rng.usize(..requests.len()));
            }
        }
        rng.shuffle(&mut requests);
        for (prompt, count, handle) in requests {
            assert_eq!(rig.finish(&handle), Ok(solo(&prompt, count.unwrap_or(0))), "seed {seed}");
            let rows = handle.take_logits().unwrap();
            let predicted = rows
                .chunks(VOCABULARY)
                .map(|row| row.iter().position(|&logit| logit == 1.0).unwrap() as Token);
            let expected = (1..=prompt.len())
                .filter(|_| count.is_none())
                .map(|len| solo(&prompt[..len], 1)[0]);
            assert!(predicted.eq(expected), "seed {seed}");
        }
        rig.settle();
        assert_eq!(rig.scheduler.pool.used(), 0);
        recomputed += usize::from(rig.scheduler.stats().prefill_tokens > prompt_tokens);
    }
    assert!(recomputed > 5, "the budget must force evictions");
}
