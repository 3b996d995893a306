//! The scheduler's step: admit requests, run one batch, and sample. It has no threads and no
//! tensors, so tests drive it by hand.

use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::Cpu;
use rushlight_plan::{BatchLimits, Executor, KvPool, Result, catch_panic};

use super::admission::Admitter;
use super::backlog::SWEEP;
use super::batch::{self, Share};
use super::draft_model::{Budget, DraftModel, DraftParts};
use super::outputs::{Outcome, Samplers};
use super::preemption::grace_period_end;
use super::queue::Queue;
use super::request_state::RequestState;
use super::status::Status;
use super::turns::Turns;
use crate::Stats;
use crate::cache::CacheManager;
use crate::decode::{MaskPool, MaskPoolOptions, Sampler, TokenTable};

/// The requests that a step looks at among those that wait for their first admission, beyond one for
/// each slot. The others are in the backlog.
const LOOKAHEAD: usize = 256;

/// The settings of a [`Scheduler`].
#[derive(Clone, Copy, Debug)]
pub struct SchedulerOptions {
    /// The largest batch that the executor takes.
    pub limits: BatchLimits,
    /// The most tokens of one sequence.
    pub context_length: usize,
    /// The slots in a batch. A request takes one, however many sequences it has.
    pub max_concurrency: usize,
    /// What one more token adds to the time of a decoding step, as a share of that time. `None`
    /// turns speculative decoding off.
    pub draft_cost: Option<f32>,
    /// Whether a slow mask is computed during the forward pass that needs it, and not before. That
    /// pays if the pass leaves the CPU idle.
    pub overlaps_masks: bool,
}

/// What a scheduler computes with.
pub struct Backend {
    /// Runs the model.
    pub executor: Box<dyn Executor>,
    /// The model's KV memory.
    pub pool: KvPool,
    /// The kernels and threads that sample.
    pub cpu: Cpu,
    /// A smaller model that proposes draft tokens.
    pub draft_model: Option<DraftParts>,
}

pub(crate) struct Scheduler {
    executor: Box<dyn Executor>,
    cache: CacheManager,
    tokens: Arc<TokenTable>,
    samplers: Samplers,
    masks: Arc<MaskPool>,
    draft_model: Option<DraftModel>,
    options: SchedulerOptions,
    queue: Queue,
    /// The requests that it has been given so far.
    arrivals: u64,
    turns: Turns,
    totals: Stats,
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.masks.close();
    }
}

impl Scheduler {
    /// At most `mask_capacity` requests may wait for slow masks.
    pub fn new(
        Backend { executor, pool, cpu, draft_model }: Backend,
        tokens: Arc<TokenTable>,
        options: SchedulerOptions,
        mask_capacity: usize,
    ) -> Self {
        let (threads, overlaps) = (cpu.pool.threads(), options.overlaps_masks);
        let each = (0..threads).map(|_| Sampler::new(cpu.isa)).collect();
        Self {
            executor,
            cache: CacheManager::new(pool, options.context_length, options.limits.tokens),
            tokens,
            samplers: Samplers { pool: cpu.pool, each },
            masks: MaskPool::new(MaskPoolOptions { threads, capacity: mask_capacity, overlaps }),
            draft_model: draft_model.map(|parts| DraftModel::new(parts, options.limits)),
            options,
            queue: Queue::default(),
            arrivals: 0,
            turns: Turns::default(),
            totals: Stats::default(),
        }
    }

    /// Keeps the calling thread, which is going to step, on its NUMA node.
    pub fn bind_thread(&self) -> std::io::Result<()> {
        self.samplers.pool.bind_caller()
    }

    /// The pool that the decoders of its requests must be made with.
    pub fn masks(&self) -> &Arc<MaskPool> {
        &self.masks
    }

    pub fn add(&mut self, mut request: RequestState) {
        request.number = self.arrivals;
        self.arrivals += 1;
        if self.options.overlaps_masks {
            request.overlap_masks();
        }
        // A stream's snapshot usually needs no slot, and so doesn't wait in line for one.
        if request.is_stream_snapshot() {
            self.queue.refill(self.options.max_concurrency + LOOKAHEAD);
            self.queue.requests.push(request);
        } else {
            self.queue.backlog.push(request);
        }
    }

    /// Takes out the requests that have finished, timed out or been cancelled. Their pages go to
    /// the prefix cache.
    pub fn retire(&mut self, now: Instant) -> Vec<RequestState> {
        self.queue.sweep_backlog(SWEEP);
        for request in &mut self.queue.requests {
            request.output.abandoned().into_iter().for_each(|cause| request.finish(Err(cause)));
            request.update_status(now);
            if let Some(model) = &mut self.draft_model
                && !matches!(request.status, Status::Decoding | Status::WaitingForMask { .. })
            {
                model.release(&mut request.drafting);
            }
        }
        let finished = self.queue.requests.extract_if(.., |request| request.is_finished());
        let mut retired: Vec<_> = finished.collect();
        for request in &mut retired {
            // The prefix cache takes no shifted pages, but the stream's snapshot will need them. If
            // they can't be had from a device, the snapshot computes them again.
            let main = &request.sequences[0];
            if let (Some(scope), Some(_)) = (&main.scope, main.table.shifted)
                && let Ok(table) = catch_panic(|| main.table.exported(self.cache.layout()))
            {
                request.output.keep_shifted_cache(scope.clone(), table);
            }
            for index in 0..request.sequences.len() {
                self.cache.publish(&request.sequences[index]);
                request.release_pages(index);
            }
        }
        retired
    }

    /// Runs one batch. Returns false if nothing can happen until a caller acts, a mask is ready or
    /// the [deadline](Self::deadline) comes.
    pub fn step(&mut self, now: Instant) -> bool {
        // After a panic in the bookkeeping no page can be trusted.
        catch_panic(|| Ok(self.try_step(now))).unwrap_or_else(|error| {
            self.cache.clear();
            self.draft_model.iter_mut().for_each(|model| model.clear(&mut self.queue));
            for request in &mut self.queue.requests {
                request.finish(Err(error.clone()));
                (0..request.sequences.len()).for_each(|index| request.release_pages(index));
            }
            true
        })
    }

    pub fn stats(&self) -> Stats {
        let (mut running, mut paused, mut waiting_for_mask) = (0, 0, 0);
        for request in &self.queue.requests {
            match request.status {
                Status::Prefilling | Status::Decoding => running += 1,
                Status::WaitingForMask { .. } => waiting_for_mask += 1,
                Status::Paused { .. } => paused += 1,
                Status::Waiting | Status::Preempted | Status::Finished(_) => {}
            }
        }
        // A stream that is read again keeps its pages, but may have to wait for a slot.
        let running = running.min(self.options.max_concurrency);
        let waiting = self.queue.requests.len() + self.queue.backlog.len() - running - paused;
        let held = self.cache.bytes_held_by(self.queue.sequences().map(|(_, sequence)| sequence));
        let [draft_held, draft_used] =
            self.draft_model.as_ref().map_or([0; 2], |it| it.bytes(&self.queue));
        let (kv_bytes, profile) = (held + draft_held, self.executor.profile());
        let cache_bytes = self.cache.used_bytes() + draft_used - kv_bytes;
        let totals = Stats { kv_bytes, cache_bytes, profile, ..self.totals };
        Stats { running, waiting, waiting_for_mask, paused, ..totals }
    }

    /// When the next request times out, or the next grace period after `now` is over.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let requests = &self.queue.requests;
        let grace_ends = (self.queue.sequences())
            .filter_map(|(id, sequence)| grace_period_end(&requests[id.request], sequence))
            .filter(|&end| end > now);
        let all = requests.iter().chain(self.queue.backlog.iter());
        all.filter_map(|request| request.output.deadline).chain(grace_ends).min()
    }

    fn try_step(&mut self, now: Instant) -> bool {
        let lookahead = self.options.max_concurrency + LOOKAHEAD;
        self.queue.refill(lookahead);
        self.queue.sort_by_priority();
        self.masks.begin_step();
        for request in &mut self.queue.requests {
            let before = request.generated();
            request.poll_mask();
            request.sample_held(&mut self.samplers.each[0], &self.tokens);
            self.totals.generated_tokens += (request.generated() - before) as u64;
            request.update_status(now);
        }
        let Self { queue, cache, executor, samplers, tokens, totals, options, .. } = self;
        let (executor, sampler) = (&mut **executor, &mut samplers.each[0]);
        let admitted = Admitter { queue, cache, executor, sampler, tokens, totals, now }
            .admit(options.max_concurrency);
        let shares =
            batch::divide(&self.queue, &admitted, self.options.limits, self.cache.max_chunk());
        self.masks.set_engine_busy(!shares.is_empty());
        if shares.is_empty() {
            // The thread sleeps next, so nothing in the backlog may be left for a later step.
            return self.queue.refill(lookahead)
                || self.queue.requests.iter().any(RequestState::is_finished)
                || self.queue.sweep_backlog(usize::MAX);
        }
        let outcome = catch_panic(|| {
            self.propose_drafts(&shares)?;
            // Embeddings are in a pass of their own, which stops at the hidden states.
            let (embeddings, others): (Vec<_>, Vec<_>) =
                shares.iter().partition(|share| self.queue[share.id].wants_hidden_states());
            self.run(&others)?;
            self.run(&embeddings)
        });
        if let Err(error) = outcome {
            self.draft_model.iter_mut().for_each(|model| model.clear(&mut self.queue));
            for share in &shares {
                self.queue[share.id].discard_states(self.cache.layout());
                self.queue.requests[share.id.request].finish(Err(error.clone()));
            }
        }
        let requests = &mut self.queue.requests;
        let priorities = shares.iter().map(|it| requests[it.id.request].scheduling.priority);
        let served = priorities.fold(i64::MIN, i64::max);
        self.turns.record_step(requests, served);
        true
    }

    /// Speculative decoding: fills up a batch that only decodes with draft tokens. Such a batch is
    /// bound by memory bandwidth, so more tokens cost little, but each stream uses up some of that
    /// slack.
    fn propose_drafts(&mut self, shares: &[Share]) -> Result<()> {
        let Self { queue, draft_model, samplers, tokens, totals, options, .. } = self;
        let decodes = |_: &f32| shares.iter().all(|share| queue[share.id].is_decoding());
        let Some(token_cost) = options.draft_cost.filter(decodes) else { return Ok(()) };
        let (streams, limits) = (shares.len(), options.limits);
        let threshold = (token_cost * streams as f32).min(token_cost + (1.0 - token_cost) * 0.85);
        let mut spare = limits.outputs.min(limits.tokens) - streams;
        for share in shares {
            spare -= queue.requests[share.id.request].propose_drafts(spare, threshold, tokens);
        }
        if let Some(model) = draft_model {
            let (begun, budget) =
                (Instant::now(), Budget { tokens: spare, streams, token_cost, threshold });
            let in_batch = |index| shares.binary_search_by_key(&index, |it| it.id.request).is_ok();
            let requests = queue.requests.iter_mut().enumerate();
            let requests =
                requests.filter_map(|(index, request)| in_batch(index).then_some(request));
            model.propose(requests, budget, (&mut samplers.each[0], tokens))?;
            totals.decode_seconds += begun.elapsed().as_secs_f64();
        }
        Ok(())
    }

    /// Runs one forward pass, and hands each sequence its outputs.
    fn run(&mut self, shares: &[Share]) -> Result<()> {
        let Self { executor, cache, queue, samplers, tokens, totals, .. } = self;
        let Some(first) = shares.first() else { return Ok(()) };
        let pass =
            if queue[first.id].wants_hidden_states() { Executor::embed } else { Executor::forward };
        for share in shares {
            cache.allocate_checkpoints(&mut queue[share.id], share.tokens)?;
            queue.requests[share.id.request].select_logits(tokens);
        }
        let begun = Instant::now();
        let sequences = queue.select(shares.iter().map(|share| share.id));
        let mut batch: Vec<_> =
            sequences.zip(shares).map(|(sequence, share)| sequence.segment(share.tokens)).collect();
        let outputs: usize = batch.iter().map(|segment| segment.outputs).sum();
        let size: usize = batch.iter().map(|segment| segment.tokens.len()).sum();
        let rows = pass(&mut **executor, &mut batch)?;
        let width = rows.len() / outputs.max(1);
        let seconds_per_token = begun.elapsed().as_secs_f64() / size as f64;

        totals.steps += 1;
        let outcomes = samplers.deliver(queue, shares, (rows, width), tokens);
        for Outcome {
            share: Share { id, tokens: count },
            was_decoding,
            drafts,
            accepted,
            generated,
        } in outcomes
        {
            let (phase_tokens, phase_seconds) = match was_decoding {
                true => (&mut totals.decode_tokens, &mut totals.decode_seconds),
                false => (&mut totals.prefill_tokens, &mut totals.prefill_seconds),
            };
            *phase_tokens += (count + accepted.len()) as u64;
            *phase_seconds += (count + drafts) as f64 * seconds_per_token;
            totals.drafted_tokens += drafts as u64;
            totals.accepted_tokens += accepted.len() as u64;
            totals.generated_tokens += generated as u64;
            if !accepted.is_empty() {
                executor.accept_drafts(&mut queue[id].table.pages, accepted)?;
            }
            let position = queue.requests[id.request].earliest_position(id.index);
            cache.release_unneeded(&mut queue[id], position);
        }
        Ok(())
    }
}
