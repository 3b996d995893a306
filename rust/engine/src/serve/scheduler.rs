//! Decides what goes into each batch. Plain bookkeeping, with no threads and no tensors.

use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::Isa;

use super::Stats;
use super::sequence::Sequence;
use crate::sampler::Sampler;
use crate::{BatchLimits, Executor, KvPool, Tokenizer, catch_panic};

pub(crate) struct Scheduler {
    executor: Box<dyn Executor>,
    pool: KvPool,
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    limits: BatchLimits,
    max_concurrency: usize,
    /// In order of arrival, which is also the order of priority.
    sequences: Vec<Sequence>,
    totals: Stats,
}

impl Scheduler {
    pub fn new(
        executor: Box<dyn Executor>,
        pool: KvPool,
        tokenizer: Arc<Tokenizer>,
        isa: Isa,
        limits: BatchLimits,
        max_concurrency: usize,
    ) -> Self {
        let (sampler, sequences, totals) = (Sampler::new(isa), Vec::new(), Stats::default());
        Self { executor, pool, tokenizer, sampler, limits, max_concurrency, sequences, totals }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.sequences.push(sequence);
    }

    /// Takes out the sequences that have ended or been abandoned, and frees their pages.
    pub fn retire(&mut self) -> Vec<Sequence> {
        let over = |sequence: &mut Sequence| {
            sequence.end = sequence.end.take().or_else(|| sequence.mailbox.abandoned().map(Err));
            sequence.end.is_some()
        };
        let mut retired: Vec<_> = self.sequences.extract_if(.., over).collect();
        retired.iter_mut().for_each(|sequence| sequence.pages.clear());
        retired
    }

    /// Runs one batch. Returns false if nothing can happen until a caller acts or a mask is ready.
    pub fn step(&mut self) -> bool {
        self.sequences.iter_mut().for_each(Sequence::settle);
        let running = self.admit();
        let shares = self.share(&running);
        if shares.iter().all(|&tokens| tokens == 0) {
            return self.sequences.iter().any(|sequence| sequence.end.is_some());
        }
        let outcome = catch_panic(|| {
            self.run(&shares);
            Ok(())
        });
        if let Err(error) = outcome {
            for (sequence, _) in members(&mut self.sequences, &shares) {
                sequence.end.get_or_insert(Err(error.clone()));
            }
        }
        true
    }

    pub fn stats(&self) -> Stats {
        let paused = self.sequences.iter().filter(|sequence| sequence.mailbox.is_full()).count();
        let holds_a_place =
            |sequence: &&Sequence| !sequence.pages.is_empty() && !sequence.mailbox.is_full();
        let running = self.sequences.iter().filter(holds_a_place).count().min(self.max_concurrency);
        let waiting = self.sequences.len().saturating_sub(running + paused);
        Stats { running, waiting, paused, kv_pages: self.pool.used(), ..self.totals }
    }

    /// When the next request times out.
    pub fn deadline(&self) -> Option<Instant> {
        self.sequences.iter().filter_map(|sequence| sequence.mailbox.deadline).min()
    }

    /// Picks the oldest sequences that can run, and gives them pages for their pending tokens.
    ///
    /// A paused stream holds no place, or a caller who reads many streams in turn would wait on
    /// one that is queued behind the others.
    fn admit(&mut self) -> Vec<usize> {
        let paused: Vec<_> = self.sequences.iter().map(Sequence::is_paused).collect();
        let mut running = Vec::new();
        let mut starved = false;
        for index in (0..paused.len()).filter(|&index| !paused[index]) {
            let sequence = &self.sequences[index];
            if running.len() == self.max_concurrency {
                break;
            } else if sequence.end.is_some() || starved && sequence.pages.is_empty() {
                continue;
            } else if !self.make_room(index, &paused) {
                // Newcomers must not take the pages that this one waits for.
                starved = true;
                continue;
            }
            let sequence = &mut self.sequences[index];
            match (0..sequence.missing_pages())
                .map(|_| self.pool.allocate())
                .collect::<Result<Vec<_>, _>>()
            {
                Ok(pages) => {
                    sequence.pages.extend(pages);
                    running.push(index);
                }
                Err(error) => sequence.end = Some(Err(error)),
            }
        }
        running
    }

    /// Frees the pages that a sequence lacks, if it can. Paused streams give way to anyone, and
    /// younger sequences to one that is under way. The oldest therefore always makes progress.
    fn make_room(&mut self, index: usize, paused: &[bool]) -> bool {
        let missing = self.sequences[index].missing_pages();
        if missing <= self.pool.free() {
            return true;
        }
        let under_way = !self.sequences[index].pages.is_empty();
        let younger = (index + 1..paused.len()).rev().filter(|&other| under_way && !paused[other]);
        let victims: Vec<_> =
            (0..paused.len()).rev().filter(|&other| paused[other]).chain(younger).collect();
        let held: usize = victims.iter().map(|&victim| self.sequences[victim].pages.len()).sum();
        if self.pool.free() + held < missing {
            return false;
        }
        for victim in victims {
            if self.pool.free() < missing {
                self.sequences[victim].evict();
            }
        }
        true
    }

    /// Divides a batch: the number of tokens that each sequence gets.
    ///
    /// Every decoding stream gets its token. Of the rest, the oldest prompt is sure of half, so
    /// that it can't starve, and the shortest go first, so that none waits long behind a long one.
    fn share(&self, running: &[usize]) -> Vec<usize> {
        let mut shares = vec![0; self.sequences.len()];
        let mut left = self.limits;
        let mut grant = |index: usize, part: usize| {
            let (sequence, had) = (&self.sequences[index], shares[index]);
            let outputs = left.outputs + sequence.outputs(had);
            shares[index] = sequence.fit(had + left.tokens.div_ceil(part), outputs);
            left.tokens -= shares[index] - had;
            left.outputs = outputs - sequence.outputs(shares[index]);
        };
        let (decoding, mut reading): (Vec<_>, Vec<_>) =
            running.iter().partition(|&&index| self.sequences[index].is_decoding());
        decoding.into_iter().for_each(|index| grant(index, 1));
        if let Some(&oldest) = reading.first() {
            grant(oldest, 2);
        }
        reading.sort_by_key(|&index| self.sequences[index].pending());
        reading.into_iter().for_each(|index| grant(index, 1));
        shares
    }

    fn run(&mut self, shares: &[usize]) {
        let mut batch: Vec<_> = members(&mut self.sequences, shares)
            .map(|(sequence, tokens)| sequence.segment(tokens))
            .collect();
        let outputs: usize = batch.iter().map(|segment| segment.outputs).sum();
        let mut logits = self.executor.forward(&mut batch);
        let vocabulary = logits.len() / outputs.max(1);

        self.totals.steps += 1;
        for (sequence, tokens) in members(&mut self.sequences, shares) {
            let rows = logits
                .split_off_mut(..sequence.outputs(tokens) * vocabulary)
                .expect("a row for each output");
            let (decoding, generated) = (sequence.is_decoding(), sequence.generated());
            sequence.advance(tokens, rows, &mut self.sampler, &self.tokenizer);
            self.totals.prefill_tokens += if decoding { 0 } else { tokens as u64 };
            self.totals.generated_tokens += (sequence.generated() - generated) as u64;
        }
    }
}

/// The sequences that have a share of the batch, with their shares.
fn members<'a>(
    sequences: &'a mut [Sequence],
    shares: &'a [usize],
) -> impl Iterator<Item = (&'a mut Sequence, usize)> {
    sequences.iter_mut().zip(shares.iter().copied()).filter(|&(_, tokens)| tokens > 0)
}

#[cfg(test)]
#[path = "scheduler_tests.rs"]
mod tests;
