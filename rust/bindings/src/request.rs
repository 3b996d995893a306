//! A submitted request. Each `poll_*` returns `None` until there is something, and arms the waker.

use std::task::Poll;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use rushlight_engine::{FinalOutput, Finish, Output, RequestHandle};
use rushlight_plan::Token;

use crate::error::brief;
use crate::snapshot::Snapshot;
use crate::wake::Waker;

type PyOutput = (String, String, Vec<Token>, Vec<(f32, Vec<(Token, f32)>)>);
type PyEnd = (PyOutput, &'static str, (usize, usize), (f64, f64, f64));

#[pyclass(frozen, module = "rushlight._core")]
pub struct Request(pub RequestHandle);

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
            (output(all), reason, (summary.cached, summary.dropped), seconds.into())
        }))
    }

    fn poll_numbers<'py>(
        &self,
        py: Python<'py>,
        waker: &Waker,
    ) -> PyResult<Option<Bound<'py, PyArray1<f32>>>> {
        self.poll_product(waker, |product| match product {
            FinalOutput::Numbers(numbers) => numbers.into_pyarray(py),
            _ => unreachable!("only a readout is polled for numbers, and once"),
        })
    }

    fn poll_snapshot(&self, waker: &Waker) -> PyResult<Option<Snapshot>> {
        self.poll_product(waker, |product| match product {
            FinalOutput::Snapshot(snapshot) => Snapshot(snapshot),
            _ => unreachable!("only a request for a snapshot is polled for one, and once"),
        })
    }

    fn poll_retired(&self, waker: &Waker) -> Option<bool> {
        self.0.poll_retired(&waker.0).then_some(true)
    }

    fn received(&self) -> PyResult<(Vec<Token>, bool, Option<f64>)> {
        brief(|| self.0.received())
    }

    fn time_left(&self) -> Option<f64> {
        self.0.time_left().map(|left| left.as_secs_f64())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

impl Request {
    fn poll_product<T>(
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

fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

fn output(Output { text, reasoning, tokens, logprobs, .. }: Output) -> PyOutput {
    (
        text,
        reasoning,
        tokens,
        logprobs.into_iter().map(|logprob| (logprob.chosen, logprob.top)).collect(),
    )
}
