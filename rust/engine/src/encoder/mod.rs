//! Serves an encoder: texts from all requests are packed into batches, and each is pooled.
//!
//! An encoder has no cache and no decoding, so this needs none of the scheduler.

mod packer;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rushlight_plan::{EncoderExecutor, Error, Result, lock};

pub use self::packer::{EncoderOptions, EncoderRequest};
use self::packer::{Job, Packer};
use crate::Stats;
use crate::engine_thread::EngineThread;
use crate::output_queue::{OutputQueue, RequestHandle};
use crate::prompt::check_tokens;

/// An encoder with its engine thread. Any number of threads may use it at once.
pub struct EncoderModel {
    options: EncoderOptions,
    intake: Arc<Mutex<Intake>>,
    thread: EngineThread,
}

/// What callers' threads and the engine thread share, under one lock.
#[derive(Default)]
struct Intake {
    arrivals: Vec<Job>,
    /// The requests that the engine thread has.
    held: usize,
    stats: Stats,
    closed: bool,
}

impl EncoderModel {
    /// Starts the engine thread, which first calls `bind`.
    pub fn start(
        executor: Box<dyn EncoderExecutor>,
        options: EncoderOptions,
        bind: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> Result<Self> {
        let intake = Arc::<Mutex<Intake>>::default();
        let (shared, packer) = (CloseOnExit(Arc::clone(&intake)), Packer::new(executor, options));
        let thread = EngineThread::start(packer, |_| bind(), move |packer| serve(packer, &shared))?;
        Ok(Self { options, intake, thread })
    }

    /// Checks a request, and queues it. The `timeout` counts from now.
    pub fn submit(
        &self,
        request: EncoderRequest,
        timeout: Option<Duration>,
    ) -> Result<RequestHandle> {
        self.thread.check()?;
        let EncoderOptions { context_length: context, capacity, vocab_size, .. } = self.options;
        assert!(!request.texts.is_empty() && !request.modes.is_empty());
        for (tokens, _) in &request.texts {
            check_tokens(tokens, vocab_size, "the text")?;
            if tokens.len() > context {
                return Err(Error::ContextLength { prompt: tokens.len(), context });
            } else if tokens.len() <= request.skipped {
                return Err(Error::Invalid("the text has no token after its prompt".into()));
            }
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let output = OutputQueue::new(deadline, self.thread.handle().clone(), false);
        let continues = request.continues;
        let job = Job::new(request, self.options.hidden_size, Arc::clone(&output))?;

        let mut intake = lock(&self.intake);
        if intake.closed {
            return Err(Error::Closed);
        } else if !continues && intake.held + intake.arrivals.len() >= capacity {
            return Err(Error::Overloaded { limit: capacity });
        }
        intake.arrivals.push(job);
        drop(intake);
        self.thread.handle().unpark();
        Ok(RequestHandle::new(output))
    }

    /// The engine's load and totals. Each text counts as a prompt.
    pub fn stats(&self) -> Result<Stats> {
        self.thread.check()?;
        let intake = lock(&self.intake);
        Ok(Stats { running: intake.held, waiting: intake.arrivals.len(), ..intake.stats })
    }

    /// Fails all requests, and waits until the weights are freed.
    pub fn close(&self) {
        self.close_intake();
        self.thread.join();
    }

    fn close_intake(&self) {
        if self.thread.check().is_ok() {
            lock(&self.intake).closed = true;
            self.thread.handle().unpark();
        }
    }
}

/// Doesn't wait for the thread: a garbage collector may drop a model anywhere.
impl Drop for EncoderModel {
    fn drop(&mut self) {
        self.close_intake();
    }
}

/// However the thread ends, requests are turned away and not left waiting.
struct CloseOnExit(Arc<Mutex<Intake>>);

impl Drop for CloseOnExit {
    fn drop(&mut self) {
        let mut intake = lock(&self.0);
        *intake = Intake { closed: true, stats: intake.stats, ..Intake::default() };
    }
}

fn serve(mut packer: Packer, CloseOnExit(shared): &CloseOnExit) {
    loop {
        let retired = packer.retire();
        let mut intake = lock(shared);
        if intake.closed {
            return;
        }
        packer.add(intake.arrivals.drain(..));
        (intake.held, intake.stats) = (packer.requests(), packer.totals());
        drop(intake);
        // Callers hear of the end only now, when there is room for their next request.
        drop(retired);

        if packer.requests() == 0 {
            thread::park();
        } else {
            packer.step(&|| lock(shared).closed);
        }
    }
}
