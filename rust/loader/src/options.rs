//! The options of a load, and their checks.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rushlight_cpu::{PackedCache, Residence};
use rushlight_kernels::{Cpu, Isa, KvType, Nodes, Pool};
use rushlight_models::{Recipe, RopeOverrides};
use rushlight_plan::{Context, Device, Error, Result};

/// Positions stay exact in single precision up to here.
const MAX_CONTEXT: usize = 1 << 24;
const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 1 << 16;

/// How to load a model. `None` chooses from the model and the machine.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// How to convert the weights.
    pub quantize: Option<Recipe>,
    /// Low-rank adapters, each with its scale.
    pub lora: Vec<(PathBuf, f32)>,
    /// Where to take the tokenizer from, if not from the model.
    pub tokenizer: Option<PathBuf>,
    /// What to change in the model's RoPE.
    pub rope: RopeOverrides,
    /// A folder for quantized weights and for fingerprints.
    pub cache: PathBuf,
    /// Where `mmap` keeps packed weights, if anywhere.
    pub packed_cache: Option<PackedCache>,
    /// Tokens per request.
    pub context_length: Option<usize>,
    /// What runs it, if not the CPU executor.
    pub device: Option<Arc<dyn Device>>,
    /// Threads that compute.
    pub threads: usize,
    /// The CPUs of each NUMA node to spread those over, or nothing to leave them to the system.
    pub numa_nodes: Vec<Vec<usize>>,
    /// The name of an instruction set.
    pub kernels: Option<String>,
    /// Whether to run from the file's own pages.
    pub mmap: Option<bool>,
    /// Whether to lock the weights in memory.
    pub mlock: bool,
    /// How the KV cache stores its values.
    pub kv_type: KvType,
    /// Bytes for the KV cache.
    pub kv_memory: Option<usize>,
    /// Bytes that the process may use, from which the default `kv_memory` follows.
    pub memory_limit: usize,
    /// Requests that run together.
    pub max_concurrency: usize,
    /// Requests that may wait beyond those, or any number.
    pub max_queue: Option<usize>,
    /// Tokens in one forward pass.
    pub batch_tokens: usize,
    /// Whether to check several likely tokens in one pass.
    pub drafting: bool,
    /// A smaller model that proposes such tokens, with what it is called.
    pub draft_model: Option<(PathBuf, String)>,
    /// How long to sleep before each forward pass on the CPU, for a fake model.
    pub step_delay: Option<Duration>,
}

impl LoadOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        let ranges = [
            ("context_length", self.context_length, MAX_CONTEXT),
            ("threads", Some(self.threads), MAX_THREADS),
            ("max_concurrency", Some(self.max_concurrency), MAX_BATCH),
            ("batch_tokens", Some(self.batch_tokens), MAX_BATCH),
        ];
        for (name, value, most) in ranges {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(Error::Invalid(format!(
                    "{name} is {value}, but must be from 1 to {most}"
                )));
            }
        }
        for (name, value) in
            [("rope_freq_base", self.rope.base), ("rope_freq_scale", self.rope.scale)]
        {
            if let Some(value) = value.filter(|value| !(value.is_normal() && *value > 0.0)) {
                return Err(Error::Invalid(format!(
                    "{name} is {value}, but must be finite and above 0"
                )));
            }
        }
        if self.draft_model.is_some() && !self.drafting {
            return Err(Error::Invalid("draft_model has no use with drafting=False".into()));
        } else if self.numa_nodes.iter().any(Vec::is_empty) {
            return Err(Error::Invalid("a NUMA node has no CPUs".into()));
        }
        let has_quantized_cache =
            self.device.as_ref().is_some_and(|it| it.abilities().quantized_cache);
        let for_the_cpu = [
            ("draft_model", self.draft_model.is_some()),
            ("numa", !self.numa_nodes.is_empty()),
            ("mlock=True", self.mlock),
            ("mmap=True", self.mmap == Some(true)),
            ("a kv_type of q8_0", self.kv_type != KvType::F16 && !has_quantized_cache),
        ];
        match (&self.device, for_the_cpu.iter().find(|(_, given)| *given)) {
            (Some(device), Some((option, _))) => Err(Error::Device(format!(
                "{} can't do {option}; leave that out, or use device=\"cpu\"",
                device.name()
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn cpu(&self) -> Result<Cpu> {
        let isa = match &self.kernels {
            None => Isa::best(),
            Some(name) => Isa::named(name).ok_or_else(|| {
                let names: Vec<_> = Isa::available().map(Isa::name).collect();
                Error::Invalid(format!(
                    "kernels is {name:?}, but this CPU has: {}",
                    names.join(", ")
                ))
            })?,
        };
        let threads = self.threads;
        let pool = match self.numa_nodes.is_empty() {
            true => Pool::new(threads),
            false => Pool::on_nodes(Nodes::new(self.numa_nodes.clone(), threads)),
        };
        Ok(Cpu { isa, pool: pool.context(format_args!("can't start {threads} threads"))? })
    }

    pub(crate) fn residence(&self, mmap: bool) -> Residence {
        Residence { mmap, packed_cache: self.packed_cache.clone(), mlock: self.mlock }
    }
}
