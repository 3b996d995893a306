//! Turns a checkpoint and the options of a load into a model that runs.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use rushlight_kernels::{Cpu, Format, Heads, Isa, KvType, PAGE_TOKENS, Pool, Shape};

use crate::error::{Context, refuse};
use crate::plan::Op;
use crate::serve::{Engine, Scheduler};
use crate::snapshot::Identity;
use crate::{
    BatchLimits, Checkpoint, CpuExecutor, Device, Error, Executor, KvPool, Model, Plan, Pooling,
    Progress, Recipe, Recommended, Residence, Result, RopeOverrides, lora,
};

/// The longest context that a model gets without being asked.
const DEFAULT_CONTEXT: usize = 32_768;
/// Positions stay exact in single precision up to here.
const MAX_CONTEXT: usize = 1 << 24;
/// Contexts that a device's cache has room for by default.
const DEVICE_CONTEXTS: usize = 4;
const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 1 << 16;
/// Rows of logits that a batch has room for even with few streams, for the sake of `logits`.
const MIN_OUTPUTS: usize = 32;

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
    /// Tokens per request.
    pub context_length: Option<usize>,
    /// What runs it, if not the CPU executor.
    pub device: Option<Arc<dyn Device>>,
    /// Threads that compute.
    pub threads: usize,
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
}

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

impl Model {
    /// Loads anything that [`Checkpoint::open`] opens.
    pub fn load(path: &Path, options: &LoadOptions, progress: &mut Progress<'_>) -> Result<Self> {
        options.validate()?;
        let cpu = options.cpu()?;
        let (isa, mut checkpoint) = (cpu.isa, Checkpoint::open(path)?);
        (checkpoint.tokenizer, checkpoint.config.rope) = (options.tokenizer.clone(), options.rope);
        let plan = checkpoint.plan()?;
        let tokens = options.batch_tokens;
        // A guided request has two sequences.
        let outputs = (2 * options.max_concurrency).max(MIN_OUTPUTS).min(tokens);
        let limits = BatchLimits { tokens, outputs };
        // One more token brings in more experts, where in a dense model it meets the same weights.
        let has_experts = plan.ops.iter().any(|op| matches!(op, Op::Experts { .. }));
        let draft_cost = if has_experts { 0.6 } else { 0.3 };

        // A tokenizer takes one thread about as long as a small model's weights take all of them.
        let (tokenizer, running) = thread::scope(|scope| {
            let reader = thread::Builder::new().spawn_scoped(scope, || checkpoint.tokenizer());
            let reader = reader.context("can't start a thread")?;
            let running = Running::new(&checkpoint, plan, cpu, limits, options, progress);
            let tokenizer = reader.join().unwrap_or_else(|panic| resume_unwind(panic));
            Ok::<_, Error>((Arc::new(tokenizer?), running?))
        })?;
        let Running { info, identity, executor, pool } = running;
        let scheduler = Scheduler::new(
            executor,
            pool,
            Arc::clone(&tokenizer),
            isa,
            limits,
            options.max_concurrency,
            options.drafting.then_some(draft_cost),
        );
        let capacity = options
            .max_queue
            .map_or(usize::MAX, |queue| queue.saturating_add(options.max_concurrency));
        Ok(Self::new(info, tokenizer, identity, Engine::start(scheduler, capacity)?))
    }
}

/// All of a model but its tokenizer.
struct Running {
    info: Info,
    identity: Identity,
    executor: Box<dyn Executor>,
    pool: KvPool,
}

impl Running {
    fn new(
        checkpoint: &Checkpoint,
        mut plan: Plan,
        mut cpu: Cpu,
        limits: BatchLimits,
        options: &LoadOptions,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        plan.set_kv_type(options.kv_type)?;
        if let Some(recipe) = options.quantize.or(plan.needs_converting.then_some(Recipe::F16)) {
            recipe.apply(&mut plan, &checkpoint.files, &options.cache, &mut cpu.pool, progress)?;
        }
        lora::apply(&mut plan, &options.lora)?;
        let mut info = describe(checkpoint, &plan, &cpu, options)?;
        plan.set_context(info.context_length);
        let device = options.device.as_deref();
        let made_on = format!("{} {}", device.map_or("cpu", Device::name), info.kernels);
        let identity = Identity::new(&info.architecture, &plan, &made_on, &options.cache);
        let pool = KvPool::new(plan.layout(), info.kv_memory / plan.layout().bytes());
        let Some(device) = device else {
            let residence = Residence { mmap: info.mmap, mlock: options.mlock };
            let executor = Box::new(CpuExecutor::new(plan, cpu, limits, residence, progress)?);
            return Ok(Self { info, identity, executor, pool });
        };
        let loaded = device.load(plan, pool.capacity(), &mut cpu.pool, progress)?;
        (info.notes, info.warnings) = (loaded.notes, loaded.warnings);
        Ok(Self { info, identity, executor: loaded.executor, pool: pool.on(loaded.frames) })
    }
}

impl LoadOptions {
    fn validate(&self) -> Result<()> {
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
        let for_the_cpu = [
            ("mlock=True", self.mlock),
            ("mmap=True", self.mmap == Some(true)),
            ("a kv_type of q8_0", self.kv_type != KvType::F16),
        ];
        match (&self.device, for_the_cpu.iter().find(|(_, given)| *given)) {
            (Some(device), Some((option, _))) => Err(Error::Device(format!(
                "{} can't do {option}; leave that out, or use device=\"cpu\"",
                device.name()
            ))),
            _ => Ok(()),
        }
    }

    fn cpu(&self) -> Result<Cpu> {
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
        Ok(Cpu {
            isa,
            pool: Pool::new(threads).context(format_args!("can't start {threads} threads"))?,
        })
    }
}

/// Whether to run from the file, and the bytes for the KV cache.
fn host_memory(weights: usize, one_context: usize, options: &LoadOptions) -> Result<(bool, usize)> {
    let limit = options.memory_limit;
    let mmap = options.mmap.unwrap_or(weights > limit / 2);
    if weights > limit && !mmap {
        refuse!(
            "the weights take {weights} bytes, but this process may use {limit}; try mmap=True, or a smaller quantization"
        );
    }
    // The prefix cache comes to fill this, and several workers may share a machine.
    let left = limit - if mmap { weights.min(limit / 2) } else { weights };
    Ok((mmap, options.kv_memory.unwrap_or(one_context.clamp(left / 8, left / 2))))
}

/// The bytes for the KV cache, all of which a device allocates at load.
fn device_memory(
    device: &dyn Device,
    plan: &Plan,
    ample: usize,
    options: &LoadOptions,
) -> Result<usize> {
    let stored = |shape: Shape| Shape { format: device.stores(shape.format), ..shape }.bytes();
    let weights: usize = plan.weights.iter().map(|weight| stored(weight.shape)).sum();
    let free = device.free_memory()?.unwrap_or(options.memory_limit);
    let kv_memory = options.kv_memory.unwrap_or(ample.min(free.saturating_sub(weights) / 2));
    if weights.saturating_add(kv_memory) >= free {
        return Err(Error::Device(format!(
            "{} has {free} bytes free, but the weights take {weights} and the KV cache {kv_memory}; \
             lower kv_memory, or use a smaller quantization",
            device.name()
        )));
    }
    Ok(kv_memory)
}

fn describe(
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
