//! A request's output queue, which the engine fills and its caller reads through a handle.
//!
//! The engine never waits for a caller. It sees that a queue is full, and pauses that request.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rushlight_plan::{Error, Result, Token, lock};

use crate::cache::{Scope, Table};
use crate::process::Process;
use crate::progress::Milestones;
use crate::{Output, Progress, Snapshot, Summary};

/// Unread chunks at which a stream pauses, unless it has been preempted.
pub(crate) const CAPACITY: usize = 64;

/// What a request gives besides text.
#[derive(Default)]
#[allow(missing_docs)]
pub enum FinalOutput {
    #[default]
    None,
    /// Logits, or an embedding.
    Numbers(Vec<f32>),
    Snapshot(Snapshot),
}

pub(crate) struct OutputQueue {
    pub deadline: Option<Instant>,
    /// The thread to wake when the request can go on.
    pub engine: Thread,
    /// Whether the request is [paced](crate::Scheduling::paced), so that no full queue may end it.
    pub paced: bool,
    cancelled: AtomicBool,
    state: Mutex<State>,
}

/// A point in the output: the lengths up to there, and the decoder's state there.
#[derive(Clone, Copy, Default)]
struct Cursor {
    text: usize,
    reasoning: usize,
    tokens: usize,
    flushed: bool,
    mirostat_mu: Option<f64>,
    steered: bool,
}

impl Cursor {
    fn of(Output { text, reasoning, tokens, flushed, mirostat_mu, steered, .. }: &Output) -> Self {
        Self {
            text: text.len(),
            reasoning: reasoning.len(),
            tokens: tokens.len(),
            flushed: *flushed,
            mirostat_mu: *mirostat_mu,
            steered: *steered,
        }
    }
}

#[derive(Default)]
struct State {
    /// Everything so far, read or not.
    output: Output,
    /// The end of each unread chunk, and of the last that was read.
    unread: VecDeque<Cursor>,
    read: Cursor,
    /// Set at the capacity, and cleared at half of it, so that a slow reader costs few wakes.
    full: bool,
    /// The chunks that it holds beyond [`CAPACITY`].
    extra_capacity: usize,
    /// Whether the engine has let go of the request.
    retired: bool,
    final_output: FinalOutput,
    /// The pages of a shifted stream that has ended, for its snapshot.
    shifted_cache: Option<(Scope, Table)>,
    /// Whether the engine waits for every chunk to be read.
    awaited: bool,
    end: Option<Result<Summary>>,
    milestones: Milestones,
    /// Whether the caller waits for the end alone, so that chunks neither wake it nor pause work.
    draining: bool,
    wakers: Vec<Waker>,
}

impl State {
    fn capacity(&self) -> usize {
        CAPACITY.saturating_add(self.extra_capacity)
    }

    fn end(&mut self, end: Result<Summary>) {
        (self.end, self.milestones.ended) = (Some(end), Some(Instant::now()));
    }

    fn listen(&mut self, waker: &Waker) {
        if !self.retired && !self.wakers.iter().any(|known| known.will_wake(waker)) {
            self.wakers.push(waker.clone());
        }
    }
}

impl OutputQueue {
    pub fn new(deadline: Option<Instant>, engine: Thread, paced: bool) -> Arc<Self> {
        Arc::new(Self {
            deadline,
            engine,
            paced,
            cancelled: AtomicBool::new(false),
            state: Mutex::default(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Why the caller no longer wants the work, if so.
    pub fn abandoned(&self) -> Option<Error> {
        if self.cancelled.load(Acquire) {
            return Some(Error::Cancelled);
        }
        self.deadline.filter(|&deadline| Instant::now() >= deadline).map(|_| Error::Timeout)
    }

    pub fn is_full(&self) -> bool {
        let state = self.lock();
        !state.draining && state.full
    }

    /// The chunks that still fit before the stream pauses.
    pub fn room(&self) -> usize {
        let state = self.lock();
        if state.draining {
            usize::MAX
        } else {
            state.capacity().saturating_sub(state.unread.len())
        }
    }

    /// Lets the stream get so many more chunks ahead of its reader before it pauses.
    pub fn grow(&self, chunks: usize) {
        let mut state = self.lock();
        state.extra_capacity = state.extra_capacity.saturating_add(chunks);
    }

    /// The chunks that the caller has yet to read. Each has one token at most.
    pub fn unread(&self) -> usize {
        let state = self.lock();
        if state.draining { 0 } else { state.unread.len() }
    }

    /// Whether the caller has had every chunk, or wants none. If not, the engine is told when.
    pub fn is_read(&self) -> bool {
        let mut state = self.lock();
        state.awaited = !state.draining && !state.unread.is_empty();
        !state.awaited
    }

    pub fn keep_shifted_cache(&self, scope: Scope, table: Table) {
        self.lock().shifted_cache = Some((scope, table));
    }

    pub fn shifted_cache(&self) -> Option<(Scope, Table)> {
        self.lock().shifted_cache.clone()
    }

    /// Updates what the caller can read of the request's progress, unless it has ended.
    pub fn note(&self, update: impl FnOnce(&mut Milestones)) {
        let mut state = self.lock();
        if state.end.is_none() {
            update(&mut state.milestones);
        }
    }

    pub fn send(&self, chunk: Output) {
        let mut state = self.lock();
        if state.end.is_some() {
            return;
        }
        state.milestones.first_token.get_or_insert_with(Instant::now);
        state.output.text += &chunk.text;
        state.output.reasoning += &chunk.reasoning;
        state.output.tokens.extend(chunk.tokens);
        state.output.logprobs.extend(chunk.logprobs);
        state.output.flushed = chunk.flushed;
        state.output.mirostat_mu = chunk.mirostat_mu.or(state.output.mirostat_mu);
        state.output.steered |= chunk.steered;
        let cursor = Cursor::of(&state.output);
        state.unread.push_back(cursor);
        state.full |= state.unread.len() >= state.capacity();
        if !state.draining {
            wake(state);
        }
    }

    /// Ends the request for its caller, unless a timeout or a cancellation already has.
    pub fn finish(&self, end: Result<Summary>, final_output: FinalOutput) {
        let mut state = self.lock();
        state.retired = true;
        if state.end.is_none() {
            state.end(end);
            state.final_output = final_output;
        }
        wake(state);
    }
}

fn wake(mut state: MutexGuard<'_, State>) {
    let wakers = std::mem::take(&mut state.wakers);
    drop(state);
    wakers.into_iter().for_each(Waker::wake);
}

/// What a caller has read of a stream, from which a snapshot of it resumes.
pub struct Received {
    /// The tokens of the chunks that were read.
    pub tokens: Vec<Token>,
    /// Whether none of their text is still held back.
    pub flushed: bool,
    /// Mirostat's threshold after them.
    pub mirostat_mu: Option<f64>,
    /// Whether the token limit has steered any of them.
    pub steered: bool,
}

/// The caller's end of a request. Dropping it stops the work.
pub struct RequestHandle {
    pub(crate) output: Arc<OutputQueue>,
    process: Process,
}

impl RequestHandle {
    pub(crate) fn new(output: Arc<OutputQueue>) -> Self {
        Self { output, process: Process::current() }
    }

    /// The next chunk, or `None` after the last. If there is none yet, `waker` is told when.
    pub fn poll_chunk(&self, waker: &Waker) -> Result<Poll<Option<Output>>> {
        let mut state = self.lock()?;
        let Some(to) = state.unread.pop_front() else {
            return Ok(Self::poll(&mut state, waker)?.map(|_| None));
        };
        let has_room =
            state.unread.len() <= state.capacity() / 2 && std::mem::take(&mut state.full);
        if has_room || state.awaited && state.unread.is_empty() {
            self.output.engine.unpark();
        }
        let (from, output) = (std::mem::replace(&mut state.read, to), &state.output);
        Ok(Poll::Ready(Some(Output {
            text: output.text[from.text..to.text].to_owned(),
            reasoning: output.reasoning[from.reasoning..to.reasoning].to_owned(),
            tokens: output.tokens[from.tokens..to.tokens].to_vec(),
            logprobs: output.logprobs.get(from.tokens..to.tokens).unwrap_or_default().to_vec(),
            flushed: to.flushed,
            mirostat_mu: to.mirostat_mu,
            steered: to.steered,
        })))
    }

    /// Lets the request run to its end unread, and returns all of its output.
    pub fn poll_end(&self, waker: &Waker) -> Result<Poll<(Output, Summary)>> {
        let mut state = self.lock()?;
        if !std::mem::replace(&mut state.draining, true) {
            self.output.engine.unpark();
        }
        Ok(Self::poll(&mut state, waker)?.map(|summary| {
            state.unread.clear();
            state.read = Cursor::of(&state.output);
            (state.output.clone(), summary)
        }))
    }

    /// How far the caller has read the stream.
    pub fn received(&self) -> Result<Received> {
        let state = self.lock()?;
        let Cursor { tokens, flushed, mirostat_mu, steered, .. } = state.read;
        Ok(Received {
            tokens: state.output.tokens[..tokens].to_vec(),
            flushed,
            mirostat_mu,
            steered,
        })
    }

    /// The request's counts and times so far. Unlike `poll_end`, it lets no paused stream go on.
    pub fn progress(&self) -> Result<Progress> {
        let state = self.lock()?;
        Ok(state.milestones.progress(state.output.tokens.len(), state.end.as_ref()))
    }

    /// All the output so far, read or not, even after a timeout or a cancellation.
    pub fn output_so_far(&self) -> Result<Output> {
        Ok(self.lock()?.output.clone())
    }

    /// Takes the logits, embedding or snapshot of a request that has ended.
    pub fn take_final_output(&self) -> Result<FinalOutput> {
        Ok(std::mem::take(&mut self.lock()?.final_output))
    }

    /// The time until the request times out. No waker is told of that in the middle of a step,
    /// so a caller should poll again by then.
    pub fn time_left(&self) -> Option<Duration> {
        self.output.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Stops the work after the current step, and ends the request for anyone who waits on it.
    pub fn cancel(&self) {
        self.output.cancelled.store(true, Release);
        if let Ok(state) = self.lock() {
            wake(state);
            self.output.engine.unpark();
        }
    }

    /// Whether the engine has let go of the request, and so of its snapshot.
    pub fn poll_retired(&self, waker: &Waker) -> bool {
        let Ok(mut state) = self.lock() else { return true };
        state.listen(waker);
        state.retired
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.process.check()?;
        let mut state = self.output.lock();
        if state.end.is_none()
            && let Some(cause) = self.output.abandoned()
        {
            state.end(Err(cause));
        }
        Ok(state)
    }

    fn poll(state: &mut State, waker: &Waker) -> Result<Poll<Summary>> {
        if let Some(end) = &state.end {
            return end.clone().map(Poll::Ready);
        }
        state.listen(waker);
        Ok(Poll::Pending)
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.cancel();
    }
}
