//! Devices other than the CPU executor.

use std::sync::Arc;

use pyo3::prelude::*;
use rushlight_candle::{Check, Gpu};

use crate::error::detached;

#[pyclass(frozen, module = "rushlight._core")]
pub struct Device(pub Arc<Gpu>);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        detached(py, || Gpu::open(name)).map(|gpu| Self(Arc::new(gpu)))
    }

    /// The kinds of GPU that this build has.
    #[staticmethod]
    fn built_in() -> Vec<&'static str> {
        Gpu::BUILT_IN.to_vec()
    }

    fn check(&self, py: Python<'_>) -> PyResult<Vec<CheckResult>> {
        detached(py, || Ok(results(self.0.check())))
    }

    fn check_fast_paths(&self, py: Python<'_>) -> PyResult<Vec<CheckResult>> {
        detached(py, || Ok(results(self.0.check_fast_paths())))
    }

    /// Bytes per second that its memory moves.
    fn bandwidth(&self, py: Python<'_>) -> PyResult<f64> {
        detached(py, || self.0.bandwidth())
    }
}

/// The fields of a `Check`, which become a dict.
#[derive(IntoPyObject)]
struct CheckResult {
    name: String,
    error: f32,
    problem: Option<String>,
}

fn results(checks: Vec<Check>) -> Vec<CheckResult> {
    checks
        .into_iter()
        .map(|Check { name, error, problem }| CheckResult { name, error, problem })
        .collect()
}
