//! Decides what goes into each batch. Plain bookkeeping, with no threads and no tensors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rushlight_kernels::Isa;
use rushlight_plan::{BatchLimits, Executor, KvPool, Result, catch_panic};

use super::cache_manager::{self, CacheManager};
use super::sequence::Sequence;
use crate::Stats;
use crate::cache::{PrefixCache, Table};
use crate::decode::{Sampler, TokenTable};

/// How long a shifted stream may be paused before its pages go to others. They can only be had
/// again by going through its whole history.
const GRACE: Duration = Duration::from_secs(5);

/// Beside streams that are decoding, prompts get a quarter of the batch, but at least this. Smaller
/// chunks would cost speed.
const SMALL_CHUNK: usize = 64;

pub(crate) struct Scheduler {
    executor: Box<dyn Executor>,
    store: CacheManager,
    tokenizer: Arc<TokenTable>,
    sampler: Sampler,
    limits: BatchLimits,
    max_concurrency: usize,
    /// What one more token adds to the time of a pass, as a share of it. `None` drafts nothing.
    draft_cost: Option<f32>,
    /// In order of arrival, which is also the order of priority.
    sequences: Vec<Sequence>,
    totals: Stats,
}

/// A sequence with a place in the batch.
struct Runner {
    index: usize,
    /// The tokens until it, or a sequence that waits for its pages, can go on.
    due: usize,
}

impl Scheduler {
    pub fn new(
        executor: Box<dyn Executor>,
        pool: KvPool,
        tokenizer: Arc<TokenTable>,
        isa: Isa,
        limits: BatchLimits,
        max_concurrency: usize,
        draft_cost: Option<f32>,
    ) -> Self {
        let (sampler, sequences, totals) = (Sampler::new(isa), Vec::new(), Stats::default());
        let store = CacheManager::new(pool);
        Self {
            executor,
            store,
            tokenizer,
            sampler,
            limits,
            max_concurrency,
            draft_cost,
            sequences,
            totals,
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.sequences.push(sequence);
    }

    /// Takes out the sequences that have ended or been abandoned. Their pages go to the cache.
    pub fn retire(&mut self) -> Vec<Sequence> {
        for sequence in &mut self.sequences {
            sequence.end = sequence.end.take().or_else(|| sequence.output.abandoned().map(Err));
        }
        for [sequence, shadow] in pairs(&mut self.sequences) {
            sequence.end = sequence.end.take().or(shadow.end.take());
            shadow.end = sequence.end.clone();
        }
        let mut retired: Vec<_> = self.sequences.extract_if(.., |it| it.end.is_some()).collect();
        for sequence in &mut retired {
            self.store.publish(sequence);
            // The cache takes no shifted pages, but the stream's snapshot will need them.
            if let (Some(scope), Some(_)) = (&sequence.scope, sequence.table.shifted)
                && !sequence.is_shadow()
            {
                let layout = self.store.pool.layout();
                let lend = || sequence.table.pages.iter().map(|page| page.lent(layout)).collect();
                // If they can't be had from a device, the snapshot computes them again.
                if let Ok(pages) = catch_panic(lend) {
                    sequence.output.leave(scope.clone(), Table { pages, ..sequence.table });
                }
            }
            sequence.detach();
        }
        retired
    }

    /// Runs one batch. Returns false if nothing can happen until a caller acts, a mask is ready or
    /// the [deadline](Self::deadline) comes.
    pub fn step(&mut self, now: Instant) -> bool {
        // After a panic in the bookkeeping no page can be trusted.
        catch_panic(|| Ok(self.try_step(now))).unwrap_or_else(|error| {
            self.store.cache = PrefixCache::default();
            for sequence in &mut self.sequences {
                sequence.end.get_or_insert(Err(error.clone()));
                sequence.detach();
            }
            true
        })
    }

    pub fn stats(&self) -> Stats {
        let requests = || self.sequences.iter().filter(|sequence| !sequence.is_shadow());
        let paused = requests().filter(|sequence| sequence.waits_for_reader()).count();
        let holds_a_place =
            |sequence: &&Sequence| sequence.scope.is_some() && !sequence.waits_for_reader();
        let running = requests().filter(holds_a_place).count().min(self.max_concurrency);
        let waiting = requests().count().saturating_sub(running + paused);
        let kv_pages = cache_manager::places(self.sequences.iter().flat_map(|it| &it.table.pages));
        let cache_pages = self.store.pool.used() - kv_pages;
        Stats {
            running,
            waiting,
            paused,
            kv_pages,
            cache_pages,
            profile: self.executor.profile(),
            ..self.totals
        }
    }

    /// When the next request times out, or the next grace after `now` is over.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let graces = self.sequences.iter().filter_map(protected_until).filter(|&end| end > now);
        self.sequences.iter().filter_map(|sequence| sequence.output.deadline).chain(graces).min()
    }

    fn try_step(&mut self, now: Instant) -> bool {
        self.sequences.iter_mut().for_each(|sequence| sequence.settle(now));
        for [sequence, shadow] in pairs(&mut self.sequences) {
            (shadow.paused, shadow.blocked) = (sequence.paused, sequence.blocked);
            shadow.end = shadow.end.take().or(sequence.end.clone());
        }
        for index in 0..self.sequences.len() {
            if self.sequences[index].is_bookmark()
                && self.sequences[index].scope.is_none()
                && self.attach(index)
            {
                self.sequences[index].detach();
            }
        }
        let running = self.admit(now);
        let shares = self.share(running);
        if shares.iter().all(|&tokens| tokens == 0) {
            return self.sequences.iter().any(|sequence| sequence.end.is_some());
        }
        let outcome = catch_panic(|| {
            self.draft(&shares);
            self.run(&shares, false)?;
            self.run(&shares, true)
        });
        if let Err(error) = outcome {
            for (sequence, _) in members(&mut self.sequences, &shares) {
                sequence.end.get_or_insert(Err(error.clone()));
            }
        }
        true
    }

    /// Picks the oldest sequences that can run, and gives them pages for their pending tokens.
    ///
    /// A paused stream holds no place, or a caller who reads many streams in turn would wait on
    /// one that is queued behind the others.
    fn admit(&mut self, now: Instant) -> Vec<Runner> {
        let mut running: Vec<Runner> = Vec::new();
        // The request that took the last place, and how many are taken.
        let (mut last, mut places, mut starved) = (None, 0, false);
        for index in 0..self.sequences.len() {
            let sequence = &self.sequences[index];
            let under_way = sequence.scope.is_some();
            let request = Some(index - usize::from(sequence.is_shadow()));
            if places == self.max_concurrency && request != last {
                break;
            } else if sequence.end.is_some()
                || sequence.paused.is_some()
                || sequence.blocked
                || sequence.waits_for_partner()
                || !under_way && (starved || !self.attach(index))
            {
                continue;
            }
            let mut take_a_place =
                || places += usize::from(std::mem::replace(&mut last, request) != request);
            let leaders = running.iter().map(|runner| runner.index);
            if !under_way
                && let Some((leader, due)) = cache_manager::leader(&self.sequences, index, leaders)
            {
                let leader = running.iter_mut().filter(|runner| runner.index == leader);
                leader.for_each(|leader| leader.due = leader.due.min(due));
                self.sequences[index].detach();
                take_a_place();
                continue;
            }
            match self.provide(index, running.is_empty(), now) {
                Ok(true) => {
                    if !under_way {
                        self.start(index);
                    }
                    take_a_place();
                    running.push(Runner { index, due: self.sequences[index].pending() });
                    continue;
                }
                // Newcomers must not take the pages that this one waits for.
                Ok(false) => starved = true,
                Err(error) => self.sequences[index].end = Some(Err(error)),
            }
            if !under_way {
                self.sequences[index].detach();
            }
        }
        running
    }

    /// Gives a sequence what has been computed of it. Returns false if that was all it wanted.
    fn attach(&mut self, index: usize) -> bool {
        self.store.attach(&mut self.sequences, index);
        if self.sequences[index].pending() > 0 {
            return true;
        }
        self.start(index);
        self.sequences[index].advance(0, &mut [], &mut self.sampler, &self.tokenizer);
        self.sequences[index].detach();
        false
    }

    fn start(&mut self, index: usize) {
        if let Some((prompt, cached)) = self.sequences[index].start() {
            self.totals.prompts += 1;
            self.totals.cache_hits += u64::from(cached > 0);
            self.totals.prompt_tokens += prompt as u64;
            self.totals.cached_tokens += cached as u64;
        }
    }

    /// Gets a sequence ready to run, if the budget allows. Paused streams give way to anyone, and
    /// younger sequences to one that has started. The oldest therefore always makes progress.
    /// Half of a pair can't end by itself, so it gives way to any older sequence, and to its shadow
    /// if that is the `first` in the batch.
    fn provide(&mut self, index: usize, first: bool, now: Instant) -> Result<bool> {
        let partner = (first && self.sequences[index].is_shadow()).then(|| index - 1);
        let has_started = self.sequences[partner.unwrap_or(index)].has_started();
        let victims = |sequences: &[Sequence]| {
            let gives_way = |&other: &usize| match sequences[other].paused {
                Some(_) => protected_until(&sequences[other]).is_none_or(|end| end <= now),
                None if other > index => has_started || sequences[other].waits_for_partner(),
                None => Some(other) == partner,
            };
            let mut victims: Vec<_> = (0..sequences.len()).rev().filter(gives_way).collect();
            victims.retain(|&other| sequences[other].scope.is_some());
            victims.sort_by_key(|&other| {
                (sequences[other].table.shifted.is_some(), sequences[other].paused.is_none())
            });
            victims
        };
        if self.sequences[index].must_shift() {
            self.store.publish(&self.sequences[index]);
            if !self.store.claim(&mut self.sequences, index, victims)? {
                return Ok(false);
            }
            self.sequences[index].shift(&mut *self.executor)?;
        }
        self.store.claim(&mut self.sequences, index, victims)
    }

    /// Divides a batch: the number of tokens that each sequence gets.
    ///
    /// Every decoding stream gets its token. Of the rest, the oldest prompt is sure of half, so
    /// that it can't starve, and the shortest go first, so that none waits long behind a long one.
    fn share(&self, running: Vec<Runner>) -> Vec<usize> {
        let (decoding, mut reading): (Vec<_>, Vec<_>) =
            running.into_iter().partition(|runner| self.sequences[runner.index].is_decoding());
        let mut shares = vec![0; self.sequences.len()];
        let mut left = self.limits;
        if !decoding.is_empty() {
            left.tokens = left.tokens.min(decoding.len() + SMALL_CHUNK.max(left.tokens / 4));
        }
        let mut grant = |&Runner { index, .. }: &Runner, part: usize| {
            let (sequence, had) = (&self.sequences[index], shares[index]);
            let outputs = left.outputs + sequence.logits(had);
            shares[index] = sequence.fit(had + left.tokens.div_ceil(part), outputs);
            left.tokens -= shares[index] - had;
            left.outputs = outputs - sequence.logits(shares[index]);
        };
        decoding.iter().for_each(|runner| grant(runner, 1));
        if let Some(oldest) = reading.first() {
            grant(oldest, 2);
        }
        reading.sort_by_key(|runner| runner.due);
        reading.iter().for_each(|runner| grant(runner, 1));
        shares
    }

    /// Fills up a batch that only decodes with guesses. Memory bounds such a batch, so more tokens
    /// cost little, but each stream in it uses up some of that slack.
    fn draft(&mut self, shares: &[usize]) {
        let Some(cost) = self.draft_cost else { return };
        if members(&mut self.sequences, shares).all(|(sequence, _)| sequence.is_decoding()) {
            let streams: usize = shares.iter().sum();
            let cost = (cost * streams as f32).min(cost + (1.0 - cost) * 0.85);
            let mut spare = self.limits.outputs.min(self.limits.tokens) - streams;
            for (sequence, _) in members(&mut self.sequences, shares) {
                spare -= sequence.draft(spare, cost, &self.tokenizer);
            }
        }
    }

    /// Embeddings are in a pass of their own, which stops at the hidden `states`.
    fn run(&mut self, shares: &[usize], states: bool) -> Result<()> {
        let own = |(sequence, &tokens): (&Sequence, _)| {
            if sequence.wants_states() == states { tokens } else { 0 }
        };
        let shares: &Vec<_> = &self.sequences.iter().zip(shares).map(own).collect();
        if shares.iter().all(|&tokens| tokens == 0) {
            return Ok(());
        }
        let begun = Instant::now();
        let mut batch: Vec<_> = members(&mut self.sequences, shares)
            .map(|(sequence, tokens)| sequence.segment(tokens))
            .collect();
        let outputs: usize = batch.iter().map(|segment| segment.outputs).sum();
        let size: usize = batch.iter().map(|segment| segment.tokens.len()).sum();
        let pass = if states { Executor::embed } else { Executor::forward };
        let mut all = pass(&mut *self.executor, &mut batch)?;
        let width = all.len() / outputs.max(1);
        let time_per_token = begun.elapsed().as_secs_f64() / size as f64;

        let totals = &mut self.totals;
        totals.steps += 1;
        for (sequence, tokens) in members(&mut self.sequences, shares) {
            let (guesses, generated) = (sequence.guesses(), sequence.generated());
            let rows = all
                .split_off_mut(..(sequence.outputs(tokens) + guesses) * width)
                .expect("a row for each output");
            let (count, seconds) = match sequence.is_decoding() {
                true => (&mut totals.decode_tokens, &mut totals.decode_seconds),
                false => (&mut totals.prefill_tokens, &mut totals.prefill_seconds),
            };
            let kept = sequence.advance(tokens, rows, &mut self.sampler, &self.tokenizer);
            *count += (tokens + kept) as u64;
            *seconds += (tokens + guesses) as f64 * time_per_token;
            totals.drafted_tokens += guesses as u64;
            totals.accepted_tokens += kept as u64;
            totals.generated_tokens += (sequence.generated() - generated) as u64;
        }
        for [sequence, shadow] in pairs(&mut self.sequences) {
            let generated = sequence.generated();
            sequence.meet(shadow, &mut self.sampler, &self.tokenizer);
            totals.generated_tokens += (sequence.generated() - generated) as u64;
        }
        Ok(())
    }
}

/// The end of a paused stream's grace, if it has one.
fn protected_until(sequence: &Sequence) -> Option<Instant> {
    sequence.table.shifted.and(sequence.paused).map(|since| since + GRACE)
}

/// Each guided sequence with its shadow.
fn pairs(sequences: &mut [Sequence]) -> impl Iterator<Item = &mut [Sequence; 2]> {
    sequences.chunk_by_mut(|_, next| next.is_shadow()).filter_map(|pair| pair.try_into().ok())
}

/// The sequences that have a share of the batch, with their shares.
fn members<'a>(
    sequences: &'a mut [Sequence],
    shares: &'a [usize],
) -> impl Iterator<Item = (&'a mut Sequence, usize)> {
    sequences.iter_mut().zip(shares.iter().copied()).filter(|&(_, tokens)| tokens > 0)
}
