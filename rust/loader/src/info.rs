//! The sizes and settings of a loaded model.

use std::collections::BTreeMap;

use rushlight_kernels::{Cpu, Format, Heads};
use rushlight_models::{Checkpoint, Recommended};
use rushlight_plan::{CacheLayout, Plan, Result};

use crate::LoadOptions;
use crate::memory::Budget;

/// Facts about a loaded model.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Info {
    pub architecture: String,
    pub parameters: usize,
    pub layers: usize,
    pub hidden_size: usize,
    pub heads: Heads,
    pub vocab_size: usize,
    /// The bytes of the matrices in each format.
    pub formats: BTreeMap<Format, usize>,
    /// The bytes of weights that one token is multiplied by.
    pub active_bytes: usize,
    pub context_length: usize,
    pub trained_context_length: usize,
    pub threads: usize,
    pub kernels: &'static str,
    pub mmap: bool,
    pub kv_bytes_per_token: usize,
    pub cache: CacheLayout,
    pub kv_memory: usize,
    pub recommended: Recommended,
    /// From a device, for the log.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

pub(crate) fn describe(
    checkpoint: &Checkpoint,
    plan: &Plan,
    cpu: &Cpu,
    options: &LoadOptions,
    budget: Budget,
) -> Result<Info> {
    let (sizes, Budget { mmap, kv_memory, context_length }) = (plan.sizes, budget);
    let mut formats = BTreeMap::new();
    for weight in &plan.weights {
        *formats.entry(weight.shape.format).or_default() += weight.shape.bytes();
    }
    Ok(Info {
        architecture: checkpoint.architecture().to_owned(),
        parameters: plan.parameters,
        layers: sizes.layers,
        hidden_size: sizes.hidden,
        heads: sizes.heads,
        vocab_size: sizes.vocabulary,
        formats,
        active_bytes: plan.active_bytes(),
        context_length,
        trained_context_length: sizes.context,
        threads: cpu.pool.threads(),
        kernels: options.device.as_ref().map_or(cpu.isa.name(), |it| it.abilities().kernels),
        mmap,
        kv_bytes_per_token: plan.cache.token_bytes(),
        cache: plan.cache.clone(),
        kv_memory,
        recommended: checkpoint.recommended()?,
        notes: Vec::new(),
        warnings: Vec::new(),
    })
}
