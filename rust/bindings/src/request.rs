//! A request before and after it is submitted.
//!
//! Each `poll_*` method returns `None` until its result is ready, and arranges for the waker to
//! be woken then.

use std::sync::{Mutex, PoisonError};
use std::task::Poll;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use rushlight_engine::{self as engine, FinalOutput, Finish};
use rushlight_plan::{Error, Token};

use crate::error::brief;
use crate::snapshot::Snapshot;
use crate::wake::Waker;

/// A request that has been validated and not yet submitted.
#[pyclass(frozen, module = "rushlight._core")]
pub struct Request(Mutex<Option<engine::Request>>);

impl From<engine::Request> for Request {
    fn from(request: engine::Request) -> Self {
        Self(Mutex::new(Some(request)))
    }
}

impl Request {
    pub fn take(&self) -> engine::Request {
        let request = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        request.expect("a request is submitted once")
    }
}

/// The caller's end of a submitted request. Dropping it cancels the request.
#[pyclass(frozen, module = "rushlight._core")]
pub struct RequestHandle(pub engine::RequestHandle);

#[pymethods]
impl RequestHandle {
    /// Returns a list of one chunk, or an empty list at the end of the stream.
    fn poll_chunk(&self, waker: &Waker) -> PyResult<Option<Vec<Output>>> {
        let chunk = ready(brief(|| self.0.poll_chunk(&waker.0))?);
        Ok(chunk.map(|chunk| chunk.into_iter().map(Output::from).collect()))
    }

    fn poll_end(&self, waker: &Waker) -> PyResult<Option<End>> {
        Ok(ready(brief(|| self.0.poll_end(&waker.0))?).map(|(output, summary)| End {
            output: output.into(),
            reason: reason(summary.finish),
            cached_tokens: summary.cached,
            shifted_tokens: summary.dropped,
            queued_seconds: summary.queued.as_secs_f64(),
            prefill_seconds: summary.prefill.as_secs_f64(),
            decode_seconds: summary.decode.as_secs_f64(),
        }))
    }

    fn poll_numbers<'py>(
        &self,
        py: Python<'py>,
        waker: &Waker,
    ) -> PyResult<Option<Bound<'py, PyArray1<f32>>>> {
        self.poll_final_output(waker, |output| match output {
            FinalOutput::Numbers(numbers) => numbers.into_pyarray(py),
            _ => unreachable!("only a request for logits or an embedding is polled for numbers"),
        })
    }

    fn poll_snapshot(&self, waker: &Waker) -> PyResult<Option<Snapshot>> {
        self.poll_final_output(waker, |output| match output {
            FinalOutput::Snapshot(snapshot) => Snapshot(snapshot),
            _ => unreachable!("only a request for a snapshot is polled for one, and once"),
        })
    }

    fn poll_retired(&self, waker: &Waker) -> Option<bool> {
        self.0.poll_retired(&waker.0).then_some(true)
    }

    fn received(&self) -> PyResult<Received> {
        let engine::Received { tokens, flushed, mirostat_mu, steered } =
            brief(|| self.0.received())?;
        Ok(Received { tokens, flushed, mirostat_mu, steered })
    }

    fn progress(&self) -> PyResult<Progress> {
        let progress = brief(|| self.0.progress())?;
        Ok(Progress {
            reason: progress.end.map(|end| match end {
                Ok(finish) => reason(finish),
                Err(Error::Timeout) => "timed out",
                Err(Error::Cancelled) => "cancelled",
                Err(_) => "failed",
            }),
            prompt_tokens: progress.prompt,
            generated_tokens: progress.generated,
            cached_tokens: progress.cached,
            shifted_tokens: progress.dropped,
            queued_seconds: progress.queued.as_secs_f64(),
            prefill_seconds: progress.prefill.as_secs_f64(),
            decode_seconds: progress.decode.as_secs_f64(),
        })
    }

    fn output_so_far(&self) -> PyResult<Output> {
        brief(|| self.0.output_so_far()).map(Output::from)
    }

    fn time_left(&self) -> Option<f64> {
        self.0.time_left().map(|left| left.as_secs_f64())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

impl RequestHandle {
    fn poll_final_output<T>(
        &self,
        waker: &Waker,
        convert: impl FnOnce(FinalOutput) -> T,
    ) -> PyResult<Option<T>> {
        brief(|| {
            ready(self.0.poll_end(&waker.0)?)
                .map(|_| self.0.take_final_output().map(convert))
                .transpose()
        })
    }
}

fn reason(finish: Finish) -> &'static str {
    match finish {
        Finish::End => "end",
        Finish::StopString => "stop string",
        Finish::Length => "length",
        Finish::CompleteAtLength => "complete at length",
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

// These structs become the dicts of the same names in `_core.pyi`, which describes their fields.

#[derive(IntoPyObject)]
struct Output {
    text: String,
    reasoning: String,
    tokens: Vec<Token>,
    logprobs: Vec<u8>,
}

#[derive(IntoPyObject)]
struct End {
    output: Output,
    reason: &'static str,
    cached_tokens: usize,
    shifted_tokens: usize,
    queued_seconds: f64,
    prefill_seconds: f64,
    decode_seconds: f64,
}

#[derive(IntoPyObject)]
struct Progress {
    reason: Option<&'static str>,
    prompt_tokens: usize,
    generated_tokens: usize,
    cached_tokens: usize,
    shifted_tokens: usize,
    queued_seconds: f64,
    prefill_seconds: f64,
    decode_seconds: f64,
}

#[derive(IntoPyObject)]
struct Received {
    tokens: Vec<Token>,
    flushed: bool,
    mirostat_mu: Option<f64>,
    steered: bool,
}

impl From<engine::Output> for Output {
    fn from(engine::Output { text, reasoning, tokens, logprobs, .. }: engine::Output) -> Self {
        let entries: usize = logprobs.iter().map(|row| 1 + row.top.len()).sum();
        let mut packed = Vec::with_capacity(8 * entries);
        for (&token, row) in tokens.iter().zip(logprobs) {
            for (token, logprob) in std::iter::once((token, row.chosen)).chain(row.top) {
                packed.extend(token.to_ne_bytes());
                packed.extend(logprob.to_ne_bytes());
            }
        }
        Self { text, reasoning, tokens, logprobs: packed }
    }
}
