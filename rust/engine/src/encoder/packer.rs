//! Forms an encoder's batches. Requests give a text each in turn, so that a query never waits for
//! another caller's thousands of passages.

use std::sync::Arc;
use std::time::Instant;

use rushlight_plan::{
    EncoderExecutor, EncoderInput, Error, Pooling, Result, Token, catch_panic, try_zeros,
};

use crate::output_queue::{FinalOutput, OutputQueue};
use crate::{Finish, Stats, Summary};

/// The sizes that an encoder's engine works with.
#[derive(Clone, Copy, Debug)]
pub struct EncoderOptions {
    /// A batch takes no further text once it has so many tokens.
    pub batch_tokens: usize,
    /// The most tokens of one text.
    pub context_length: usize,
    /// The most requests that may run or wait.
    pub capacity: usize,
    /// The rows of the table of embeddings.
    pub vocab_size: usize,
    /// The width of a hidden state.
    pub hidden_size: usize,
}

/// Some texts to pool. The result has a vector for each, with one part for each mode.
pub struct EncoderRequest {
    /// Each one's tokens, and where those of its second type start.
    pub texts: Vec<(Vec<Token>, usize)>,
    /// At least one.
    pub modes: Vec<Pooling>,
    /// The tokens at the start of each text that aren't pooled, such as those of a prompt.
    pub skipped: usize,
    /// Whether it goes on from a request that has just ended. It then takes that one's place even
    /// in a full queue, so that a long call can't be refused halfway.
    pub continues: bool,
}

/// A request in the engine. Dropping it tells its caller how it ended.
pub(super) struct Job {
    request: EncoderRequest,
    /// The texts that have been in a batch.
    taken: usize,
    /// `[text][mode][hidden]`
    vectors: Vec<f32>,
    output: Arc<OutputQueue>,
    arrived: Instant,
    started: Option<Instant>,
    end: Option<Result<()>>,
}

impl Job {
    pub fn new(request: EncoderRequest, hidden: usize, output: Arc<OutputQueue>) -> Result<Self> {
        let vectors = try_zeros(request.texts.len() * request.modes.len() * hidden)?;
        let (arrived, tokens) = (Instant::now(), request.texts.iter().map(|it| it.0.len()).sum());
        output.note(|milestones| (milestones.arrived, milestones.prompt) = (Some(arrived), tokens));
        Ok(Self { request, taken: 0, vectors, output, arrived, started: None, end: None })
    }

    fn input(&self, text: usize) -> EncoderInput<'_> {
        let EncoderRequest { texts, modes, skipped, .. } = &self.request;
        let (tokens, second_start) = (&texts[text].0[..], texts[text].1);
        let outputs = if modes[..] == [Pooling::Cls] { skipped + 1 } else { tokens.len() };
        EncoderInput { tokens, second_start, outputs }
    }

    fn pool(&mut self, text: usize, states: &[f32], hidden: usize) {
        let EncoderRequest { texts, modes, skipped, .. } = &self.request;
        let parts = self.vectors[text * modes.len() * hidden..].chunks_exact_mut(hidden);
        modes.iter().zip(parts).for_each(|(mode, part)| mode.apply(states, *skipped, part));
        if text + 1 == texts.len() {
            self.end = Some(Ok(()));
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let started = self.started.unwrap_or(self.arrived);
        let summary = Summary {
            finish: Finish::End,
            cached: 0,
            dropped: 0,
            queued: started - self.arrived,
            prefill: started.elapsed(),
            decode: Default::default(),
        };
        let end = self.end.take().unwrap_or(Err(Error::Closed)).map(|()| summary);
        self.output.finish(end, FinalOutput::Numbers(std::mem::take(&mut self.vectors)));
    }
}

pub(super) struct Packer {
    executor: Box<dyn EncoderExecutor>,
    options: EncoderOptions,
    /// In the order of their next turn.
    jobs: Vec<Job>,
    totals: Stats,
}

impl Packer {
    pub fn new(executor: Box<dyn EncoderExecutor>, options: EncoderOptions) -> Self {
        Self { executor, options, jobs: Vec::new(), totals: Stats::default() }
    }

    pub fn add(&mut self, jobs: impl Iterator<Item = Job>) {
        self.jobs.extend(jobs);
    }

    pub fn requests(&self) -> usize {
        self.jobs.len()
    }

    pub fn totals(&self) -> Stats {
        self.totals
    }

    /// Takes out the requests that have finished, timed out or been cancelled.
    pub fn retire(&mut self) -> Vec<Job> {
        let has_ended = |job: &mut Job| {
            job.end = job.end.take().or_else(|| job.output.abandoned().map(Err));
            job.end.is_some()
        };
        self.jobs.extract_if(.., has_ended).collect()
    }

    /// Runs one batch. It is given up if the model `is_closed`, or if nobody wants it any more.
    pub fn step(&mut self, is_closed: &dyn Fn() -> bool) {
        let (start, picks, hidden) = (Instant::now(), self.pick(), self.options.hidden_size);
        let Self { executor, jobs, totals, .. } = self;
        for &(job, _) in &picks {
            let started = *jobs[job].started.get_or_insert(start);
            jobs[job].output.note(|milestones| milestones.started = Some(started));
        }
        let result = catch_panic(|| {
            let batch: Vec<_> = picks.iter().map(|&(job, text)| jobs[job].input(text)).collect();
            let is_abandoned = |&(job, _): &(usize, usize)| jobs[job].output.abandoned().is_some();
            let should_stop = || is_closed() || picks.iter().all(is_abandoned);
            let mut states = executor.encode(&batch, &should_stop)?;
            let tokens: usize = batch.iter().map(|input| input.tokens.len()).sum();
            for &(job, text) in &picks {
                let own;
                (own, states) = states.split_at(jobs[job].input(text).outputs * hidden);
                jobs[job].pool(text, own, hidden);
            }
            Ok(tokens as u64)
        });
        match result {
            Ok(tokens) => {
                totals.steps += 1;
                totals.prompts += picks.len() as u64;
                totals.prompt_tokens += tokens;
                totals.prefill_tokens += tokens;
                totals.prefill_seconds += start.elapsed().as_secs_f64();
            }
            // Its requests are about to end, each for its own reason.
            Err(Error::Cancelled) => {}
            Err(error) => {
                picks.iter().for_each(|&(job, _)| jobs[job].end = Some(Err(error.clone())))
            }
        }
        jobs.rotate_left(picks.last().map_or(0, |&(job, _)| job + 1));
    }

    /// Chooses the texts of a batch, each as its request's index and its own within that.
    fn pick(&mut self) -> Vec<(usize, usize)> {
        let (mut picks, mut tokens, budget) = (Vec::new(), 0, self.options.batch_tokens);
        loop {
            let before = picks.len();
            for (index, job) in self.jobs.iter_mut().enumerate() {
                let Some((text, _)) = job.request.texts.get(job.taken) else { continue };
                // A text that fills a batch by itself isn't put with others, which it would delay.
                if tokens >= budget || tokens > 0 && text.len() > budget {
                    return picks;
                }
                picks.push((index, job.taken));
                (tokens, job.taken) = (tokens + text.len(), job.taken + 1);
            }
            if picks.len() == before {
                return picks;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Poll, Waker};

    use super::*;
    use crate::RequestHandle;

    /// Gives each token's id as its hidden state, and fails on a token of 0.
    struct Echo(Vec<f32>);

    impl EncoderExecutor for Echo {
        fn encode(&mut self, batch: &[EncoderInput<'_>], _: &dyn Fn() -> bool) -> Result<&[f32]> {
            let tokens = batch.iter().flat_map(|input| &input.tokens[..input.outputs]);
            self.0 = tokens.map(|&token| token as f32).collect();
            assert!(!self.0.contains(&0.0), "a token of 0");
            Ok(&self.0)
        }
    }

    fn packer() -> Packer {
        let options = EncoderOptions {
            batch_tokens: 8,
            context_length: 64,
            capacity: 9,
            vocab_size: 99,
            hidden_size: 1,
        };
        Packer::new(Box::new(Echo(Vec::new())), options)
    }

    fn add(packer: &mut Packer, texts: Vec<Vec<u32>>) -> RequestHandle {
        let texts = texts.into_iter().map(|tokens| (tokens, usize::MAX)).collect();
        let request =
            EncoderRequest { texts, modes: vec![Pooling::Mean], skipped: 0, continues: false };
        let output = OutputQueue::new(None, std::thread::current(), false);
        packer.add([Job::new(request, 1, Arc::clone(&output)).unwrap()].into_iter());
        RequestHandle::new(output)
    }

    fn run(packer: &mut Packer, steps: usize, request: &RequestHandle) -> Result<Option<Vec<f32>>> {
        for _ in 0..steps {
            packer.step(&|| false);
            packer.retire();
        }
        Ok(match (request.poll_end(Waker::noop())?, request.take_final_output()?) {
            (Poll::Ready(_), FinalOutput::Numbers(vectors)) => Some(vectors),
            _ => None,
        })
    }

    #[test]
    fn a_query_waits_for_at_most_one_batch_of_each_other_request() {
        for passage in [3, 40] {
            let mut packer = packer();
            let passages = add(&mut packer, (1..=50).map(|id| vec![id; passage]).collect());
            assert_eq!(run(&mut packer, 1, &passages), Ok(None));
            let query = add(&mut packer, vec![vec![7, 9]]);
            assert_eq!(run(&mut packer, 2, &query), Ok(Some(vec![8.0])));
            let means = (1..=50).map(|id| id as f32).collect();
            assert_eq!(run(&mut packer, 50, &passages), Ok(Some(means)));
        }
    }

    #[test]
    fn a_failure_ends_only_the_requests_of_its_batch() {
        let mut packer = packer();
        let (bad, good) = (add(&mut packer, vec![vec![0; 8]]), add(&mut packer, vec![vec![5]]));
        assert!(matches!(run(&mut packer, 1, &bad), Err(Error::Failed(_))));
        assert_eq!(run(&mut packer, 1, &good), Ok(Some(vec![5.0])));
    }

    #[test]
    fn a_dropped_request_gets_no_more_batches() {
        let mut packer = packer();
        let request = add(&mut packer, vec![vec![1; 8]; 5]);
        assert_eq!(run(&mut packer, 2, &request), Ok(None));
        drop(request);
        packer.retire();
        assert_eq!((packer.requests(), packer.totals().prompts), (0, 2));
    }
}
