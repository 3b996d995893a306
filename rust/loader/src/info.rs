//! The sizes and settings of a loaded model.

use std::collections::BTreeMap;

use rushlight_kernels::{Cpu, Format, Heads, PAGE_TOKENS};
use rushlight_models::{Checkpoint, Recommended};
use rushlight_plan::{Error, Plan, Pooling, Result};

use crate::LoadOptions;
use crate::memory::{device_memory, host_memory};

/// The longest context that a model gets without being asked.
const DEFAULT_CONTEXT: usize = 32_768;
/// Contexts that a device's cache has room for by default.
const DEVICE_CONTEXTS: usize = 4;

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
    pub kv_memory: usize,
    pub recommended: Recommended,
    /// The one that it was trained for, or else the mean.
    pub pooling: Pooling,
    /// From a device, for the log.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

pub(crate) fn describe(
    checkpoint: &Checkpoint,
    plan: &Plan,
    cpu: &Cpu,
    options: &LoadOptions,
) -> Result<Info> {
    let (sizes, page_bytes) = (plan.sizes, plan.layout().bytes());
    let wanted = options.context_length.unwrap_or(sizes.context.min(DEFAULT_CONTEXT));
    let bytes_for = |tokens: usize| tokens.div_ceil(PAGE_TOKENS).saturating_mul(page_bytes);
    let (mmap, kv_memory) = match &options.device {
        None => host_memory(plan.weight_bytes(), bytes_for(wanted), options)?,
        Some(device) => {
            let ample = bytes_for(DEFAULT_CONTEXT.max(DEVICE_CONTEXTS * wanted));
            (false, device_memory(&**device, plan, ample, options)?)
        }
    };
    let kv_tokens = kv_memory / page_bytes * PAGE_TOKENS;
    let context_length = options.context_length.unwrap_or(wanted.min(kv_tokens).max(1));
    if context_length > kv_tokens {
        let needed = context_length.div_ceil(PAGE_TOKENS) * page_bytes;
        return Err(Error::Invalid(format!(
            "kv_memory is {kv_memory} bytes, but a context_length of {context_length} needs {needed}; change one of them"
        )));
    }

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
        kernels: if options.device.is_some() { "candle" } else { cpu.isa.name() },
        mmap,
        kv_bytes_per_token: page_bytes / PAGE_TOKENS,
        kv_memory,
        recommended: checkpoint.recommended()?,
        pooling: checkpoint.pooling()?.unwrap_or(Pooling::Mean),
        notes: Vec::new(),
        warnings: Vec::new(),
    })
}
