//! Speculative decoding with a small model, which proposes draft tokens for the main one.
//!
//! The draft model has an executor and a KV cache of its own, with a prefix cache. It runs only for
//! decoding requests, and only while its tokens are accepted often enough to pay for its time.

use rushlight_plan::{BatchLimits, Error, Executor, KvPool, Result, Segment, Token};

use super::draft_state::DraftState;
use super::queue::Queue;
use super::request_state::{Drafting, RequestState};
use crate::cache::{CacheManager, CacheOptions};
use crate::decode::{Sampler, TokenTable};
use crate::sequence::{Sequence, Wants};

/// The most draft tokens of a request in one step.
const MAX_TOKENS: usize = 8;
/// How far a draft model is behind after an ordinary step, at most: by the tokens just generated.
const USUAL_LAG: usize = MAX_TOKENS + 1;
/// Stands for the logits of tokens that the draft model lacks.
const UNLIKELY: f32 = -1e30;

/// A draft model that is loaded.
pub struct DraftParts {
    /// It takes batches within the main model's limits.
    pub executor: Box<dyn Executor>,
    /// Its share of `kv_memory`.
    pub pool: KvPool,
    /// Its own context. Longer sequences get no draft tokens from it.
    pub context_length: usize,
    /// Its rows of logits, and the main model's. Either may be padded beyond the tokenizer's.
    pub vocab_sizes: [usize; 2],
    /// The time of one of its steps, as a share of one of the main model's.
    pub step_cost: f32,
}

pub(super) struct DraftModel {
    executor: Box<dyn Executor>,
    cache: CacheManager,
    limits: BatchLimits,
    context_length: usize,
    vocab_size: usize,
    step_cost: f32,
    /// One row of logits, in the main model's size.
    logits: Vec<f32>,
}

/// What one step's drafting may take.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// The draft tokens that the main model's batch has room for.
    pub tokens: usize,
    /// The requests in that batch, all of which wait for the draft model.
    pub streams: usize,
    /// What one more token adds to a step with one stream, as a share of its time.
    pub token_cost: f32,
    /// The least chance of acceptance at which a draft token pays for its place in this batch.
    pub threshold: f32,
}

/// A request that is being drafted for.
struct Candidate<'a> {
    request: Drafting<'a>,
    /// The chance that all its draft tokens so far are accepted.
    chance: f32,
}

impl DraftModel {
    pub fn new(parts: DraftParts, limits: BatchLimits) -> Self {
        let DraftParts { executor, pool, context_length, vocab_sizes, step_cost } = parts;
        let cache = CacheManager::new(pool, context_length, limits.tokens);
        let (vocab_size, logits) = (vocab_sizes[0], vec![UNLIKELY; vocab_sizes[1]]);
        Self { executor, cache, limits, context_length, vocab_size, step_cost, logits }
    }

    /// The bytes of its KV memory that requests hold, and all that are in use.
    pub fn bytes(&self, queue: &Queue) -> [usize; 2] {
        let sequences = queue.requests.iter().filter_map(|it| it.drafting.sequence.as_ref());
        [self.cache.bytes_held_by(sequences), self.cache.used_bytes()]
    }

    /// Moves a request's pages to the draft model's prefix cache.
    pub fn release(&mut self, state: &mut DraftState) {
        state.sequence.take().inspect(|sequence| self.cache.publish(sequence));
    }

    /// Forgets every page, after a failure that may have left them half written.
    pub fn clear(&mut self, queue: &mut Queue) {
        queue.requests.iter_mut().for_each(|request| request.drafting.sequence = None);
        self.cache.clear();
    }

    /// Adds draft tokens to those of some decoding `requests` that have none yet. Each round runs one
    /// batch through the draft model, for as long as that is expected to gain more than it costs.
    pub fn propose<'a>(
        &mut self,
        requests: impl Iterator<Item = &'a mut RequestState>,
        mut budget: Budget,
        (sampler, tokens): (&mut Sampler, &TokenTable),
    ) -> Result<()> {
        let (mut candidates, mut room) = (Vec::new(), self.limits.tokens);
        let rounds = MAX_TOKENS.min(room);
        for mut request in requests.filter_map(RequestState::for_drafting) {
            if self.catch_up(&mut request, budget)?
                && let Some(lag) = request.state.sequence.as_ref().map(Sequence::pending)
                && lag.max(rounds) <= room
            {
                room -= lag.max(rounds);
                candidates.push(Candidate { request, chance: 1.0 });
            }
        }
        for round in 0..rounds {
            let gain =
                |it: &Candidate<'_>| it.chance * it.request.state.acceptance - budget.threshold;
            candidates.retain(|it| {
                it.request.sequence.drafts() == round && round < it.request.most && gain(it) > 0.0
            });
            candidates.truncate(budget.tokens);
            if candidates.iter().map(gain).sum::<f32>() <= self.step_cost * budget.streams as f32 {
                break;
            }
            budget.tokens -=
                self.run_round(&mut candidates, round, budget.threshold, (sampler, tokens))?;
        }
        Ok(())
    }

    /// Brings a request's sequence in the draft model nearer to its tokens, if that pays. Returns
    /// whether it is near enough to draft from, and has its pages.
    fn catch_up(&mut self, request: &mut Drafting<'_>, budget: Budget) -> Result<bool> {
        let Drafting { sequence: main, state, most, .. } = request;
        if main.table.shifted.is_some() || main.tokens.len() + MAX_TOKENS > self.context_length {
            self.release(state);
            return Ok(false);
        }
        let gain = state.acceptance - budget.threshold - self.step_cost;
        if gain <= 0.0 || *most == 0 || main.drafts() > 0 {
            return Ok(false);
        }
        let lag = self.follow(main, &mut state.sequence).pending();
        let step_cost = self.step_cost;
        let cost_of = |tokens: usize| step_cost * (1.0 + budget.token_cost * tokens as f32);
        let is_near = lag <= USUAL_LAG.min(self.limits.tokens);
        if !is_near && !state.affords(cost_of(lag), gain) {
            return Ok(false);
        }
        let own = state.sequence.as_mut().expect("it has just been made");
        if !self.cache.evict_for(own) {
            // Its pages are of more use to the requests that do fit.
            self.release(state);
            return Ok(false);
        }
        self.cache.allocate_for(own)?;
        if !is_near {
            // One chunk in a step, so that no stream stalls.
            let chunk = (lag - 1).min(self.cache.max_chunk());
            self.cache.allocate_checkpoints(own, chunk)?;
            self.executor.forward(&mut [own.segment(chunk)])?;
            self.advance(own, chunk);
            state.spend(cost_of(chunk));
        }
        Ok(is_near)
    }

    /// Makes or extends the draft model's copy of a sequence.
    fn follow<'a>(&mut self, main: &Sequence, own: &'a mut Option<Sequence>) -> &'a mut Sequence {
        // A padding token that only the main model has stands for no text.
        let size = self.vocab_size as Token;
        let from = |start: usize| {
            main.tokens[start..].iter().map(move |&it| if it < size { it } else { 0 })
        };
        let own = own.get_or_insert_with(|| {
            let options =
                CacheOptions { salt: main.options.salt.clone(), ..CacheOptions::default() };
            let mut own = Sequence::new(from(0).collect(), Wants::NextToken, options);
            (own.prompt_len, own.branch_points) = (main.prompt_len, main.branch_points.clone());
            let hit = self.cache.look_up(&own, std::iter::empty());
            own.start_from(hit.scope, hit.table, hit.divergence);
            own
        });
        own.tokens.extend(from(own.tokens.len()));
        own.hashes.extend(&own.tokens);
        own
    }

    fn advance(&mut self, sequence: &mut Sequence, tokens: usize) {
        sequence.table.computed += tokens;
        self.cache.release_unneeded(sequence, sequence.table.positions());
    }

    /// Runs the draft model for one more token of each candidate, and returns how many it proposes.
    ///
    /// The first round takes in the request's new tokens. Later ones run all its draft tokens so
    /// far, marked as such, so that nothing has to be taken back out of a recurrent state.
    fn run_round(
        &mut self,
        candidates: &mut [Candidate<'_>],
        round: usize,
        threshold: f32,
        (sampler, tokens): (&mut Sampler, &TokenTable),
    ) -> Result<usize> {
        let mut batch: Vec<_> =
            candidates.iter_mut().map(|it| segment(&mut it.request, round)).collect();
        let rows = self.executor.forward(&mut batch)?;
        let (mut proposed, shared) = (0, self.vocab_size.min(self.logits.len()));
        for (Candidate { request, chance }, row) in
            candidates.iter_mut().zip(rows.chunks(self.vocab_size))
        {
            self.logits[..shared].copy_from_slice(&row[..shared]);
            self.logits[shared..].fill(UNLIKELY);
            let Drafting { decoder, sequence: main, state, .. } = request;
            let len = main.tokens.len();
            main.tokens.extend(&main.draft[1..]);
            let sampled =
                decoder.sample_draft(&mut self.logits, (&main.tokens, round), sampler, tokens);
            main.tokens.truncate(len);
            match sampled {
                Ok((token, probability)) if (token as usize) < shared => {
                    *chance *= chance_of(probability, state.acceptance);
                    if *chance > threshold {
                        main.draft.push(token);
                        (state.proposed, proposed) = (state.proposed + 1, proposed + 1);
                    }
                }
                Err(Error::Failed(cause)) => {
                    return Err(Error::Failed(format!("draft_model: {cause}")));
                }
                // The request's own options leave no token, which its own sampling will report.
                _ => {}
            }
            if round == 0 && main.drafts() == 0 {
                state.observe_doubt();
            }
        }
        for Candidate { request, .. } in candidates.iter_mut().filter(|_| round == 0) {
            let sequence = request.state.sequence.as_mut().expect("a candidate has one");
            self.advance(sequence, sequence.pending());
        }
        Ok(proposed)
    }
}

fn segment<'a>(request: &'a mut Drafting<'_>, round: usize) -> Segment<'a> {
    let own = request.state.sequence.as_mut().expect("a candidate has one");
    if round == 0 {
        return own.segment(own.pending());
    }
    let (drafts, position) = (&request.sequence.draft[1..], own.table.positions());
    Segment { drafts: drafts.len(), ..Segment::new(drafts, position, &mut own.table.pages, 1) }
}

/// The chance that a draft token is accepted, given its `probability` under the draft model. As a
/// rule of thumb, a token of which that is sure is rejected 0.3 times as often as the average, and
/// the most doubtful one twice as often.
fn chance_of(probability: f32, acceptance: f32) -> f32 {
    let relative_risk = 0.3 * probability + 2.0 * (1.0 - probability);
    (1.0 - (1.0 - acceptance) * relative_risk).max(0.0)
}
