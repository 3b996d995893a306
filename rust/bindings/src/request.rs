//! A submitted request. Each `poll_*` returns `None` until there is something, and arms the waker.

use std::task::Poll;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use rushlight_engine::{Finish, Handle, Output, Token};

use crate::error::brief;
use crate::wake::Waker;

type PyOutput = (String, String, Vec<Token>, Vec<(f32, Vec<(Token, f32)>)>);
type PyEnd = (PyOutput, &'static str, (f64, f64, f64));

#[pyclass(frozen, module = "rushlight._core")]
pub struct Request(pub Handle);

#[pymethods]
impl Request {
    /// A list of one chunk, or an empty list at the end.
    fn poll_chunk(&self, waker: &Waker) -> PyResult<Option<Vec<PyOutput>>> {
        let chunk = ready(brief(|| self.0.poll_chunk(&waker.0))?);
        Ok(chunk.map(|chunk| chunk.into_iter().map(output).collect()))
    }

    fn poll_end(&self, waker: &Waker) -> PyResult<Option<PyEnd>> {
        Ok(ready(brief(|| self.0.poll_end(&waker.0))?).map(|(all, summary)| {
            let reason = match summary.finish {
                Finish::End => "end",
                Finish::StopString => "stop string",
                Finish::Length => "length",
            };
            let seconds =
                [summary.queued, summary.prefill, summary.decode].map(|time| time.as_secs_f64());
            (output(all), reason, seconds.into())
        }))
    }

    fn poll_logits<'py>(
        &self,
        py: Python<'py>,
        waker: &Waker,
    ) -> PyResult<Option<Bound<'py, PyArray1<f32>>>> {
        let logits =
            brief(|| ready(self.0.poll_end(&waker.0)?).map(|_| self.0.take_logits()).transpose())?;
        Ok(logits.map(|logits| logits.into_pyarray(py)))
    }

    fn time_left(&self) -> Option<f64> {
        self.0.time_left().map(|left| left.as_secs_f64())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

fn output(Output { text, reasoning, tokens, logprobs }: Output) -> PyOutput {
    (
        text,
        reasoning,
        tokens,
        logprobs.into_iter().map(|logprob| (logprob.chosen, logprob.top)).collect(),
    )
}
