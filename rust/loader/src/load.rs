//! Turns a checkpoint and the options of a load into a model that runs.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use rushlight_cpu::{CpuExecutor, Residence};
use rushlight_engine::{EngineOptions, Identity, Model, SchedulerOptions, TokenTable};
use rushlight_kernels::Cpu;
use rushlight_models::{Checkpoint, ModelPlan, Recipe, Tokenizer};
use rushlight_plan::{BatchLimits, Context, Device, Error, Executor, KvPool, Op, Progress, Result};

use crate::LoadOptions;
use crate::info::{Info, describe};
use crate::memory::Budget;

/// Rows of logits that a batch has room for even with few streams, for the sake of `logits`.
const MIN_OUTPUTS: usize = 32;

/// A model whose engine is running.
pub struct LoadedModel {
    /// Takes the requests.
    pub model: Model,
    /// Its sizes and settings.
    pub info: Info,
    /// Its tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// The same tokens with the engine's tables, which a request's grammar must come from.
    pub tokens: Arc<TokenTable>,
}

impl LoadedModel {
    /// Loads anything that [`Checkpoint::open`] opens.
    pub fn load(path: &Path, options: &LoadOptions, progress: &mut Progress<'_>) -> Result<Self> {
        options.validate()?;
        let cpu = options.cpu()?;
        let (isa, mut checkpoint) = (cpu.isa, Checkpoint::open(path)?);
        checkpoint.tokenizer = options.tokenizer.clone();
        checkpoint.override_rope(options.rope);
        let plan = checkpoint.plan()?;
        let tokens = options.batch_tokens;
        // A guided request has two sequences.
        let outputs = (2 * options.max_concurrency).max(MIN_OUTPUTS).min(tokens);
        let limits = BatchLimits { tokens, outputs };
        // One more token brings in more experts, where in a dense model it meets the same weights.
        let has_experts = plan.plan.ops.iter().any(|op| matches!(op, Op::Experts { .. }));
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
        let engine_options = EngineOptions {
            scheduler: SchedulerOptions {
                isa,
                limits,
                context_length: info.context_length,
                max_concurrency: options.max_concurrency,
                draft_cost: options.drafting.then_some(draft_cost),
            },
            vocab_size: info.vocab_size,
            hidden_size: info.hidden_size,
            kv_memory: info.kv_memory,
            max_queue: options.max_queue,
        };
        let tokens = Arc::new(TokenTable::new(Arc::clone(&tokenizer) as _));
        let model = Model::start(executor, pool, Arc::clone(&tokens), identity, engine_options)?;
        Ok(Self { model, info, tokenizer, tokens })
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
        mut planned: ModelPlan,
        mut cpu: Cpu,
        limits: BatchLimits,
        options: &LoadOptions,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        planned.plan.set_kv_type(options.kv_type)?;
        if let Some(recipe) = options.quantize.or(planned.needs_converting.then_some(Recipe::F16)) {
            recipe.apply(
                &mut planned,
                &checkpoint.files,
                &options.cache,
                &mut cpu.pool,
                progress,
            )?;
        }
        planned.add_adapters(&options.lora)?;
        let mut plan = planned.plan;
        let budget = Budget::new(&plan, options)?;
        let mut info = describe(checkpoint, &plan, &cpu, options, budget)?;
        plan.set_context(info.context_length);
        let device = options.device.as_deref();
        let made_on = format!("{} {}", device.map_or("cpu", Device::name), info.kernels);
        let identity = Identity::new(&info.architecture, &plan, &made_on, &options.cache);
        let pool = KvPool::new(plan.cache.clone(), budget.kv_memory);
        let Some(device) = device else {
            let residence = Residence { mmap: info.mmap, mlock: options.mlock };
            let executor = Box::new(CpuExecutor::new(plan, cpu, limits, residence, progress)?);
            return Ok(Self { info, identity, executor, pool });
        };
        let frames = budget.frames(&plan.cache, options);
        let loaded = device.load(plan, &frames, &mut cpu.pool, progress)?;
        (info.notes, info.warnings) = (loaded.notes, loaded.warnings);
        Ok(Self { info, identity, executor: loaded.executor, pool: pool.on(loaded.frames) })
    }
}
