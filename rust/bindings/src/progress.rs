//! Long work that reports to a Python function, and that Ctrl-C or that function can stop.

use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rushlight_plan::{Error, Progress};

use crate::error::detached;

/// Each report takes the GIL, which a busy interpreter hands over only every few milliseconds.
const INTERVAL: Duration = Duration::from_millis(50);

/// Runs `work` with the GIL released.
pub fn reporting<T: Send>(
    py: Python<'_>,
    progress: &Py<PyAny>,
    work: impl FnOnce(&mut Progress<'_>) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let (mut interruption, mut due) = (None, Instant::now());
    let mut report = |stage: &str, done: usize, total: usize| {
        if done == total || Instant::now() >= due {
            let call = |py: Python<'_>| {
                py.check_signals().and_then(|()| progress.call1(py, (stage, done, total)))
            };
            interruption = Python::attach(|py| call(py).err());
            due = Instant::now() + INTERVAL;
        }
        interruption.as_ref().map_or(Ok(()), |_| Err(Error::Cancelled))
    };
    let outcome = detached(py, || work(&mut report));
    interruption.map_or(outcome, Err)
}
