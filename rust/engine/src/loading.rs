//! Turns a checkpoint and the options of a load into a model that runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rushlight_kernels::{Cpu, Format, Heads, Isa, KvType, PAGE_TOKENS, Pool};

use crate::error::{Context, refuse};
use crate::plan::Op;
use crate::serve::{Engine, Scheduler};
use crate::snapshot::Identity;
use crate::{
    BatchLimits, Checkpoint, CpuExecutor, Error, KvPool, Model, Plan, Progress, Recipe,
    Recommended, Result,
};

/// The longest context that a model gets without being asked.
const DEFAULT_CONTEXT: usize = 32_768;
/// Positions stay exact in single precision up to here.
const MAX_CONTEXT: usize = 1 << 24;
const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 1 << 16;
/// Rows of logits that a batch has room for even with few streams, for the sake of `logits`.
const MIN_OUTPUTS: usize = 32;

/// How to load a model. `None` chooses from the model and the machine.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// How to convert the weights.
    pub quantize: Option<Recipe>,
    /// A folder for quantized weights and for fingerprints.
    pub cache: PathBuf,
    /// Tokens per request.
    pub context_length: Option<usize>,
    /// Threads that compute.
    pub threads: usize,
    /// The name of an instruction set.
    pub kernels: Option<String>,
    /// Whether to run from the file's own pages.
    pub mmap: Option<bool>,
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
}

impl Model {
    /// Loads a GGUF file or a safetensors folder.
    pub fn load(path: &Path, options: &LoadOptions, progress: &mut Progress<'_>) -> Result<Self> {
        options.validate()?;
        let mut cpu = options.cpu()?;
        let checkpoint = Checkpoint::open(path)?;
        let mut plan = checkpoint.plan()?;
        plan.set_kv_type(options.kv_type)?;
        // The tokenizer's scratch is gone before the weights arrive, which keeps the peak low.
        let tokenizer = Arc::new(checkpoint.tokenizer()?);
        if let Some(recipe) = options.quantize.or(plan.needs_converting.then_some(Recipe::F16)) {
            recipe.apply(&mut plan, &checkpoint.files, &options.cache, &mut cpu.pool, progress)?;
        }
        let info = describe(&checkpoint, &plan, &cpu, options)?;
        plan.set_context(info.context_length);
        let identity = Identity::new(&info.architecture, &plan, info.kernels, &options.cache);
        drop(checkpoint);

        let tokens = options.batch_tokens;
        let limits =
            BatchLimits { tokens, outputs: options.max_concurrency.max(MIN_OUTPUTS).min(tokens) };
        let pool = KvPool::new(plan.layout(), info.kv_memory / plan.layout().bytes());
        // One more token brings in more experts, where in a dense model it meets the same weights.
        let has_experts = plan.ops.iter().any(|op| matches!(op, Op::Experts { .. }));
        let draft_cost = if has_experts { 0.6 } else { 0.3 };
        let isa = cpu.isa;
        let executor = Box::new(CpuExecutor::new(plan, cpu, limits, info.mmap, progress)?);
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
        Ok(())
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

fn describe(
    checkpoint: &Checkpoint,
    plan: &Plan,
    cpu: &Cpu,
    options: &LoadOptions,
) -> Result<Info> {
    let (sizes, weights, limit) = (plan.sizes, plan.weight_bytes(), options.memory_limit);
    let mmap = options.mmap.unwrap_or(weights > limit / 2);
    if weights > limit && !mmap {
        refuse!(
            "the weights take {weights} bytes, but this process may use {limit}; try mmap=True, or a smaller quantization"
        );
    }
    let page_bytes = plan.layout().bytes();
    // The prefix cache comes to fill this, and several workers may share a machine.
    let (left, wanted) = (
        limit - if mmap { weights.min(limit / 2) } else { weights },
        options.context_length.unwrap_or(sizes.context.min(DEFAULT_CONTEXT)),
    );
    let one_context = wanted.div_ceil(PAGE_TOKENS).saturating_mul(page_bytes);
    let kv_memory = options.kv_memory.unwrap_or(one_context.clamp(left / 8, left / 2));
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
        kernels: cpu.isa.name(),
        mmap,
        kv_bytes_per_token: page_bytes / PAGE_TOKENS,
        kv_memory,
        recommended: checkpoint.recommended()?,
    })
}
