//! What can be done with a model's files without loading it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use rushlight_loader::{context_bytes, default_context};
use rushlight_models::{Checkpoint, Tensor};

use crate::error::detached;
use crate::progress::reporting;

/// A checkpoint as `rushlight inspect` shows it, which becomes a dict.
#[derive(IntoPyObject)]
pub struct Inspection {
    architecture: String,
    /// As JSON.
    settings: String,
    tensors: Vec<TensorInfo>,
    /// Why the checkpoint can't be run, if it can't.
    problem: Option<String>,
    /// What it needs, unless its settings or tensors are the problem.
    memory: Option<Memory>,
}

/// Bytes for the weights, and for the KV cache of one request that fills a context.
#[derive(IntoPyObject)]
struct Memory {
    weights: usize,
    context_length: usize,
    kv: usize,
}

#[derive(IntoPyObject)]
struct TensorInfo {
    name: String,
    format: String,
    shape: Vec<usize>,
    bytes: usize,
}

/// Describes a checkpoint without reading its weights.
#[pyfunction]
#[pyo3(signature = (path, context_length = None))]
pub fn inspect(
    py: Python<'_>,
    path: PathBuf,
    context_length: Option<usize>,
) -> PyResult<Inspection> {
    detached(py, || {
        let checkpoint = Checkpoint::open(&path)?;
        let row = |tensor: &Tensor| {
            let format =
                tensor.format.clone().map_or_else(|name| name, |format| format.to_string());
            TensorInfo {
                name: tensor.name.clone(),
                format,
                shape: tensor.shape.clone(),
                bytes: tensor.bytes(),
            }
        };
        let planned = checkpoint
            .plan()
            .and_then(|planned| Ok((default_context(&checkpoint, &planned)?, planned.plan)));
        let memory = planned.as_ref().ok().map(|(usual_context, plan)| {
            let context_length = context_length.unwrap_or(*usual_context);
            let weights = plan.resident_weights().map(|weight| weight.shape.bytes()).sum();
            Memory { weights, context_length, kv: context_bytes(&plan.cache, context_length) }
        });
        let problem = planned.and_then(|_| checkpoint.tokenizer()).err().map(|it| it.to_string());
        checkpoint.check_unchanged()?;
        let tensors = checkpoint.tensors.iter().map(row).collect();
        let architecture = checkpoint.architecture().to_owned();
        Ok(Inspection { architecture, settings: checkpoint.settings(), tensors, problem, memory })
    })
}

/// Raises if a folder's `config.json` shows that its model can't be run.
#[pyfunction]
pub fn check_config(py: Python<'_>, folder: PathBuf) -> PyResult<()> {
    detached(py, || Checkpoint::check_config(&folder))
}

/// Writes a GGUF file, and returns its bytes in each format.
#[pyfunction]
pub fn convert(
    py: Python<'_>,
    source: PathBuf,
    target: PathBuf,
    quantize: &str,
    tokenizer: Option<PathBuf>,
    threads: usize,
    progress: Py<PyAny>,
) -> PyResult<BTreeMap<&'static str, usize>> {
    reporting(py, &progress, |report| {
        let (recipe, mut checkpoint) = (quantize.parse()?, Checkpoint::open(&source)?);
        checkpoint.tokenizer = tokenizer;
        let formats = checkpoint.convert(&target, recipe, threads, report)?;
        Ok(formats.into_iter().map(|(format, bytes)| (format.name(), bytes)).collect())
    })
}
