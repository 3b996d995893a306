//! A seeded state-machine test: random requests, reads, snapshots and cancellations, on every kind
//! of cache group, with several priorities, barely enough memory and speculative decoding on.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use rushlight_kernels::PAGE_TOKENS;
use rushlight_plan::Token;

use super::fake_model::{FakeModel, VOCABULARY};
use super::harness::{Harness, Setup, has_ended, salted, shifting};
use super::turns::{PATIENCE, TURN_TOKENS};
use crate::cache::CacheOptions;
use crate::{FinalOutput, RequestHandle, Scheduling, Snapshot};

const CONTEXT: usize = 250;
const SEEDS: u64 = 24;
const REQUESTS: usize = 14;

/// A request under way, with what it generates when it runs alone.
struct Submitted {
    prompt: Vec<Token>,
    /// Set for an unguided generation, which a snapshot can be taken of.
    options: Option<CacheOptions>,
    handle: RequestHandle,
    expected: Vec<Token>,
}

struct Machine {
    harness: Harness,
    budget: usize,
    rng: Rng,
    requests: Vec<Submitted>,
    /// Every prompt and reply so far, from which new prompts branch.
    texts: Vec<Vec<Token>>,
    snapshots: Vec<Snapshot>,
}

impl Machine {
    fn new(seed: u64, windowed: &[bool], recurrent: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let window = [2, 32, 33, rng.usize(2..140)][rng.usize(..6).min(3)];
        let windows: Vec<_> = windowed.iter().map(|&it| it.then_some(window)).collect();
        let model = FakeModel { repetitive: true, ..FakeModel::new(&windows, recurrent) };
        let least = model.layout.bytes(&model.layout.peak_pages(CONTEXT, PAGE_TOKENS));
        // Half of the runs have the least memory that a load accepts.
        let budget = least + rng.usize(..2) * rng.usize(..2 * least);
        let (batch_tokens, slots) = (rng.usize(1..100), rng.usize(1..6));
        // Every other run has a draft model, whose own groups may differ, and whose memory is short.
        let draft_model = (seed % 2 == 1).then(|| {
            let other = FakeModel { repetitive: true, ..FakeModel::new(&[Some(9)], rng.bool()) };
            (if rng.bool() { model.clone() } else { other }, rng.usize(..2 * least))
        });
        let draft_budget = draft_model.as_ref().map_or(0, |&(_, bytes)| bytes);
        let setup = Setup {
            model,
            budget,
            context: CONTEXT,
            batch_tokens,
            slots,
            drafts: true,
            draft_model,
            overlaps_masks: false,
        };
        let budget = budget + draft_budget;
        let (harness, texts) = (Harness::with(setup), vec![Vec::new()]);
        Self { harness, budget, rng, requests: Vec::new(), texts, snapshots: Vec::new() }
    }

    /// An earlier text or a start of one, and mostly some more tokens.
    fn prompt(&mut self) -> Vec<Token> {
        let rng = &mut self.rng;
        let mut prompt = self.texts[rng.usize(..self.texts.len())].clone();
        prompt.truncate(if rng.bool() { CONTEXT } else { rng.usize(..=prompt.len()) });
        let more = [0, 3, 90][rng.usize(..3)].max(usize::from(prompt.is_empty()));
        prompt.extend((0..more).map(|_| rng.u32(..3)));
        prompt.truncate(CONTEXT - 40);
        self.texts.push(prompt.clone());
        prompt
    }

    fn submit(&mut self) {
        let (prompt, negative) = (self.prompt(), self.prompt());
        let Self { harness, rng, .. } = self;
        harness.scheduling.group = [None, Some(0), Some(1)][prompt.len() % 3];
        harness.scheduling.priority = [0, 0, 1, -1, 7][negative.len() % 5];
        let shifts = harness.model.layout.recurrent_group().is_none() && rng.u8(..3) == 0;
        let mut options =
            if shifts { shifting(CONTEXT, rng.usize(..CONTEXT)) } else { CacheOptions::default() };
        options.snapshot = rng.choice(&self.snapshots).cloned().filter(|_| rng.bool());
        let room = if shifts { 300 } else { CONTEXT - prompt.len().max(negative.len()) };
        let (count, shift) = (rng.usize(..=room), options.shift);
        let (handle, expected, options) = match rng.u8(..8) {
            0 => (harness.logits(&prompt, CacheOptions::default()), Vec::new(), None),
            1 => (harness.logits(&prompt, salted("windows")), Vec::new(), None),
            // With memory for one sequence, every guided token computes both again.
            2 => {
                let handle = harness.guide([&prompt, &negative], count.min(45), options);
                (handle, harness.model.solo(&negative, count.min(45), shift), None)
            }
            _ => {
                let handle = harness.start(&prompt, count, options.clone());
                (handle, harness.model.solo(&prompt, count, shift), Some(options))
            }
        };
        self.texts.push([&prompt[..], &expected].concat());
        self.requests.push(Submitted { prompt, options, handle, expected });
    }

    /// Takes a snapshot of a stream where its reader stands, and resumes it beside the stream.
    fn resume(&mut self, index: usize) {
        let Submitted { prompt, options: Some(options), handle, expected } = &self.requests[index]
        else {
            return;
        };
        let received = handle.received().unwrap().tokens;
        let (prompt, expected) =
            ([&prompt[..], &received].concat(), expected[received.len()..].to_vec());
        let of_stream =
            CacheOptions { stream: Some(Arc::clone(&handle.output)), ..options.clone() };
        let snapshot = Some(self.harness.snapshot(&prompt, of_stream));
        let options = CacheOptions { snapshot, continues_snapshot: true, ..options.clone() };
        let handle = self.harness.start(&prompt, expected.len(), options.clone());
        self.requests.push(Submitted { prompt, options: Some(options), handle, expected });
    }

    fn act(&mut self) {
        self.submit();
        for _ in 0..self.rng.usize(..60) {
            self.harness.step();
            self.harness.now += Duration::from_millis(300);
            let stats = self.harness.scheduler.stats();
            assert!(stats.kv_bytes + stats.cache_bytes <= self.budget);
            let reader = &self.requests[self.rng.usize(..self.requests.len())];
            (0..self.rng.usize(..8)).for_each(|_| _ = reader.handle.poll_chunk(Waker::noop()));
        }
        let index = self.rng.usize(..self.requests.len());
        match self.rng.u8(..10) {
            0 | 1 => _ = self.requests.swap_remove(index),
            2 | 3 => self.resume(index),
            4 => {
                let prompt = self.prompt();
                self.snapshots.push(self.harness.snapshot(&prompt, CacheOptions::default()));
            }
            _ => {}
        }
    }

    /// Keeps every slot wanted by the most urgent requests, until one that is behind all others has
    /// ended. Returns whether that took it two turns.
    fn flood(&mut self, seed: u64) -> bool {
        let (prompt, count) = (self.prompt(), TURN_TOKENS + 5);
        let Self { harness, rng, .. } = self;
        harness.scheduling = Scheduling { priority: i64::MAX, ..Scheduling::default() };
        let last = harness.generate(&prompt, count);
        harness.scheduling.priority = i64::MIN;
        let (mut urgent, mut steps) = (Vec::new(), 0);
        while !has_ended(&last) {
            urgent.resize_with(6, || {
                let prompt = vec![rng.u32(3..9); rng.usize(1..40)];
                (harness.generate(&prompt, 20), harness.solo(&prompt, 20))
            });
            harness.step();
            for (handle, expected) in urgent.extract_if(.., |(handle, _)| has_ended(handle)) {
                assert_eq!(handle.received().unwrap().tokens, expected, "seed {seed}");
            }
            steps += 1;
            // Each of its two turns may have to compute all its tokens, one in every other step.
            assert!(steps <= 2 * (PATIENCE + 2 * CONTEXT + 1), "seed {seed} starves");
        }
        assert_eq!(last.received().unwrap().tokens, harness.solo(&prompt, count), "seed {seed}");
        steps > 2 * PATIENCE
    }

    fn check_answers(&mut self, seed: u64) {
        self.rng.shuffle(&mut self.requests);
        for Submitted { prompt, handle, expected, .. } in self.requests.drain(..) {
            assert_eq!(self.harness.finish(&handle), Ok(expected), "seed {seed}");
            if let Ok(FinalOutput::Numbers(rows)) = handle.take_final_output() {
                let best =
                    |row: &[f32]| row.iter().position(|&logit| logit == 1.0).unwrap() as Token;
                let lengths = prompt.len() / 2 + 1..=prompt.len();
                let expected = lengths.map(|len| self.harness.solo(&prompt[..len], 1)[0]);
                assert!(rows.chunks(VOCABULARY).map(best).eq(expected), "seed {seed}");
            }
        }
    }
}

fn any_load_gives_solo_answers_and_leaks_nothing(windowed: &[bool], recurrent: bool) {
    let [mut recomputed, mut shared, mut accepted, mut rejected, mut took_turns] = [0; 5];
    for seed in 0..SEEDS {
        let mut machine = Machine::new(seed, windowed, recurrent);
        (0..REQUESTS).for_each(|_| machine.act());
        machine.check_answers(seed);
        let stats = machine.harness.scheduler.stats();
        took_turns += u64::from(machine.flood(seed));
        let harness = &mut machine.harness;
        harness.settle();
        assert_eq!(harness.scheduler.stats().kv_bytes, 0, "seed {seed}");
        // A request that needs all the memory gets it.
        assert_eq!(harness.cached(&[9; CONTEXT], CacheOptions::default()), 0);
        recomputed += u64::from(stats.prefill_tokens > stats.prompt_tokens);
        shared += u64::from(stats.cached_tokens > 100);
        accepted += u64::from(stats.accepted_tokens > 20);
        rejected += u64::from(stats.drafted_tokens > stats.accepted_tokens + 20);
    }
    let covered = [recomputed, shared, accepted, rejected, took_turns];
    assert!(covered.iter().all(|&runs| runs > SEEDS / 4), "too tame a test: {covered:?}");
}

#[test]
fn full_attention() {
    any_load_gives_solo_answers_and_leaks_nothing(&[false], false);
}

#[test]
fn sliding_windows() {
    any_load_gives_solo_answers_and_leaks_nothing(&[true], false);
}

#[test]
fn sliding_windows_beside_full_attention() {
    any_load_gives_solo_answers_and_leaks_nothing(&[true, false], false);
}

#[test]
fn a_recurrent_state_beside_full_attention() {
    any_load_gives_solo_answers_and_leaks_nothing(&[false], true);
}

#[test]
fn every_kind_of_group_together() {
    any_load_gives_solo_answers_and_leaks_nothing(&[false, true], true);
}
