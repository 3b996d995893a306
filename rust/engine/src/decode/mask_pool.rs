//! The budgets of one model's token masks, and the few threads that compute the slow ones.
//!
//! A slow mask goes through a multilevel feedback queue. Each level gives it a longer slice of work
//! and has threads of its own, so a mask never waits for a slice much longer than it needs itself. A
//! slice starts the mask again, but finds much of the earlier work in the matcher's caches. Only one
//! thread gives the longest slices, so only one matcher at a time can grow to its own limit.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rushlight_grammar::Matcher;
use rushlight_plan::{Error, Result, catch_panic, lock};

use super::mask_pacing::Pacer;
use super::mask_queue::{JobId, LEVELS, MaskQueue};
use super::mask_state::MaskState;
use super::matcher_memory::MatcherMemory;
use crate::output_queue::OutputQueue;

/// The steps of a slice at each level: some milliseconds, some tens of them, and all that is allowed.
const SLICE_STEPS: [u64; LEVELS] = [500_000, 5_000_000, Matcher::MAX_STEPS];
/// The first level has a thread for every four of the model's, up to this many. The others have one.
const MAX_FIRST_LEVEL_THREADS: usize = 4;

/// The work that a step does on one sequence's mask before it hands over: under a millisecond.
const INLINE_STEPS: u64 = 50_000;
/// The same if the forward pass doesn't wait for the mask: about what handing over costs.
const OVERLAPPED_INLINE_STEPS: u64 = 4_000;
/// The work that a step does on all its masks together.
pub(crate) const INLINE_STEPS_PER_BATCH: u64 = 400_000;
/// What a mask still gets once that is used up, so that slow masks don't push out the quickest.
pub(crate) const MIN_INLINE_STEPS: u64 = 1_000;

/// The settings of a [`MaskPool`].
#[derive(Clone, Copy)]
pub(crate) struct MaskPoolOptions {
    /// The threads of a forward pass.
    pub threads: usize,
    /// The most masks that may be queued or running, besides those of paced requests.
    pub capacity: usize,
    /// Whether masks are computed during the forward pass, which leaves the CPU idle.
    pub overlaps: bool,
}

pub(crate) struct MaskPool {
    options: MaskPoolOptions,
    memory: MatcherMemory,
    /// The steps that the current batch has spent on masks inline.
    inline_steps: AtomicU64,
    /// Whether the engine is running forward passes.
    engine_is_busy: AtomicBool,
    /// The threads that are in a slice.
    working: AtomicUsize,
    closed: AtomicBool,
    state: Mutex<State>,
    has_job: [Condvar; LEVELS],
}

struct State {
    queue: MaskQueue<Job>,
    /// Empty until the first slow mask.
    threads: Vec<JoinHandle<()>>,
}

struct Job {
    state: Box<MaskState>,
    interest: Arc<Interest>,
    result: Sender<Result<Box<MaskState>>>,
}

/// What tells whether a job is still wanted.
struct Interest {
    /// Tells of a cancellation or a timeout even while the engine is in a long step.
    output: Arc<OutputQueue>,
    ticket_dropped: AtomicBool,
}

/// The claim on a slow mask. Dropping it stops the work.
pub(super) struct Ticket {
    pool: Arc<MaskPool>,
    id: JobId,
    interest: Arc<Interest>,
    result: Receiver<Result<Box<MaskState>>>,
}

impl MaskPool {
    pub fn new(options: MaskPoolOptions) -> Arc<Self> {
        Arc::new(Self {
            options,
            memory: MatcherMemory::default(),
            inline_steps: AtomicU64::new(0),
            engine_is_busy: AtomicBool::new(false),
            working: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            state: Mutex::new(State { queue: MaskQueue::new(), threads: Vec::new() }),
            has_job: Default::default(),
        })
    }

    /// Renews the budget of inline work.
    pub fn begin_step(&self) {
        self.inline_steps.store(0, Relaxed);
    }

    /// Says whether forward passes are running, beside which the pool's threads hold back.
    pub fn set_engine_busy(&self, busy: bool) {
        self.engine_is_busy.store(busy, Relaxed);
    }

    /// Stops all work, and waits for the threads to end.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        let threads = std::mem::take(&mut lock(&self.state).threads);
        self.has_job.iter().for_each(Condvar::notify_all);
        // A thread catches the panics of its jobs.
        threads.into_iter().for_each(|thread| _ = thread.join());
    }

    pub(super) fn state_for(&self, matcher: Matcher) -> Box<MaskState> {
        Box::new(MaskState::new(matcher, self.memory.charge()))
    }

    /// Works on a mask on the calling thread, within the budgets of the mask and of the batch.
    pub(super) fn run_inline(&self, state: &mut MaskState) -> Result<()> {
        let most = if self.options.overlaps { OVERLAPPED_INLINE_STEPS } else { INLINE_STEPS };
        let left = INLINE_STEPS_PER_BATCH.saturating_sub(self.inline_steps.load(Relaxed));
        let before = state.matcher().steps();
        let outcome = catch_panic(|| state.run_inline(left.clamp(MIN_INLINE_STEPS, most)));
        self.inline_steps.fetch_add(state.matcher().steps() - before, Relaxed);
        outcome
    }

    /// Queues a mask. The engine of `output` is unparked when it is ready. If the pool is full, a
    /// mask of the grammar that has had most of its work fails, which may be this one.
    pub(super) fn submit(
        self: &Arc<Self>,
        state: Box<MaskState>,
        output: &Arc<OutputQueue>,
    ) -> Result<Ticket> {
        let (output, ticket_dropped) = (Arc::clone(output), AtomicBool::new(false));
        let interest = Arc::new(Interest { output, ticket_dropped });
        let ((sender, result), grammar) = (mpsc::channel(), state.matcher().grammar_id());
        let mut shared = lock(&self.state);
        self.start_threads(&mut shared.threads)?;
        let job = Job { state, interest: Arc::clone(&interest), result: sender };
        let (id, limit) = (shared.queue.add(grammar, job), self.options.capacity);
        let shed = shared.queue.shed(limit, |job| job.interest.output.paced);
        drop(shared);
        self.has_job[0].notify_one();
        if let Some(job) = shed {
            job.end(Err(Error::Overloaded { limit }));
        }
        Ok(Ticket { pool: Arc::clone(self), id, interest, result })
    }

    /// Starts the threads that aren't running yet.
    fn start_threads(self: &Arc<Self>, threads: &mut Vec<JoinHandle<()>>) -> Result<()> {
        let first_level = (self.options.threads / 4).clamp(1, MAX_FIRST_LEVEL_THREADS);
        for level in std::iter::repeat_n(0, first_level).chain(1..LEVELS).skip(threads.len()) {
            let (pool, builder) = (Arc::clone(self), thread::Builder::new());
            let started = builder.name("rushlight-mask".into()).spawn(move || pool.serve(level));
            let failed = |error| Error::Failed(format!("can't start a thread for masks: {error}"));
            threads.push(started.map_err(failed)?);
        }
        Ok(())
    }

    fn serve(self: Arc<Self>, level: usize) {
        let pacer = Arc::new(Mutex::new(Pacer::new(Instant::now())));
        while let Some((id, mut job)) = self.next_job(level) {
            let checkpoint = {
                let (pool, pacer) = (Arc::clone(&self), Arc::clone(&pacer));
                let interest = Arc::clone(&job.interest);
                Arc::new(move || {
                    pool.pace(&mut lock(&pacer));
                    interest.check().is_ok() && !pool.closed.load(Relaxed)
                })
            };
            let before = job.state.matcher().steps();
            lock(&pacer).resume(Instant::now());
            self.working.fetch_add(1, Relaxed);
            let outcome = (job.interest.check())
                .and_then(|()| catch_panic(|| job.state.run_slice(SLICE_STEPS[level], checkpoint)));
            let steps = job.state.matcher().steps() - before;

            let mut shared = lock(&self.state);
            // This is checked under the lock, or a ticket's drop could miss a job that is requeued.
            let outcome = job.interest.check().and(outcome);
            if outcome.is_ok() && !job.state.is_ready() {
                shared.queue.requeue(id, steps, level + 1, job);
                drop(shared);
                self.has_job[level + 1].notify_one();
            } else {
                shared.queue.finish(id, steps);
                drop(shared);
                job.end(outcome);
            }
            self.pace(&mut lock(&pacer));
            self.working.fetch_sub(1, Relaxed);
        }
    }

    /// Waits for a job of a level. Returns `None` once the pool is closed.
    fn next_job(&self, level: usize) -> Option<(JobId, Job)> {
        let mut shared = lock(&self.state);
        while !self.closed.load(Relaxed) {
            if let Some(next) = shared.queue.start(level) {
                return Some(next);
            }
            shared = self.has_job[level].wait(shared).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    /// Sleeps if the calling thread has had more than its share of the CPU.
    fn pace(&self, pacer: &mut Pacer) {
        let competes = self.engine_is_busy.load(Relaxed) && !self.options.overlaps;
        let competing = if competes { self.working.load(Relaxed) } else { 0 };
        let rest = pacer.rest(Instant::now(), competing, self.options.threads);
        if competes && !rest.is_zero() {
            thread::sleep(rest);
            pacer.resume(Instant::now());
        }
    }
}

#[cfg(test)]
impl MaskPool {
    /// The steps that the latest batch has spent on masks inline.
    pub fn inline_steps(&self) -> u64 {
        self.inline_steps.load(Relaxed)
    }

    /// The masks that are queued or running, and the bytes of all matchers.
    pub fn load(&self) -> (usize, usize) {
        (lock(&self.state).queue.len(), self.memory.bytes())
    }
}

impl Job {
    fn end(self, outcome: Result<()>) {
        // Nobody listens if the request has ended meanwhile.
        _ = self.result.send(outcome.map(|()| self.state));
        self.interest.output.engine.unpark();
    }
}

impl Interest {
    fn check(&self) -> Result<()> {
        let dropped = self.ticket_dropped.load(Relaxed).then_some(Error::Cancelled);
        self.output.abandoned().or(dropped).map_or(Ok(()), Err)
    }
}

impl Ticket {
    /// The matcher with its mask, once that is ready.
    pub fn poll(&self) -> Option<Result<Box<MaskState>>> {
        self.result.try_recv().ok()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.interest.ticket_dropped.store(true, Relaxed);
        let queued = lock(&self.pool.state).queue.remove(self.id);
        // The matcher is freed outside the lock.
        drop(queued);
    }
}
