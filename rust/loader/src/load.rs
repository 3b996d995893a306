//! Turns a checkpoint and the options of a load into a model that runs.

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use rushlight_cpu::CpuExecutor;
use rushlight_engine::{Backend, EngineOptions, Identity, Model, SchedulerOptions, TokenTable};
use rushlight_kernels::Cpu;
use rushlight_models::{Checkpoint, ModelPlan, SentenceSettings, Tokenizer};
use rushlight_plan::{
    BatchLimits, Context, Device, DeviceMemory, Error, Executor, KvPool, Op, Progress, Result,
};

use crate::delayed::Delayed;
use crate::draft::{DraftPlan, check_tokenizers};
use crate::info::{Info, describe};
use crate::memory::Budget;
use crate::prepare::prepare;
use crate::{LoadOptions, Runner, encoder};

/// Rows of logits that a batch has room for even with few streams, for the sake of `logits`.
const MIN_OUTPUTS: usize = 32;

/// A model whose engine is running.
pub struct LoadedModel {
    /// Takes the requests.
    pub runner: Runner,
    /// How it embeds and reranks.
    pub sentences: Arc<SentenceSettings>,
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
        let (mut cpu, mut checkpoint) = (options.cpu()?, Checkpoint::open(path)?);
        checkpoint.tokenizer = options.tokenizer.clone();
        checkpoint.override_rope(options.rope);
        let plan = checkpoint.plan()?;
        options.context_length.map_or(Ok(()), |length| plan.check_context(length))?;
        // A decoder generates whatever those files say. An encoder is refused for them below.
        let sentences = checkpoint.sentence_settings(&plan);
        let sentences =
            Arc::new(sentences.unwrap_or_else(|it| SentenceSettings::unusable(it.to_string())));
        if plan.plan.encoder.is_some() {
            let (tokenizer, (model, info)) = with_tokenizer(&checkpoint, || {
                encoder::start(&checkpoint, plan, cpu, options, progress)
            })?;
            let tokens = Arc::new(TokenTable::new(Arc::clone(&tokenizer) as _));
            let runner = Runner::Encoder(Box::new(model));
            return Ok(Self { runner, sentences, info, tokenizer, tokens });
        }
        let has_logits = !plan.is_embeddings_only;
        let tokens = options.batch_tokens;
        // A guided request has two sequences.
        let outputs = (2 * options.max_concurrency).max(MIN_OUTPUTS).min(tokens);
        let limits = BatchLimits { tokens, outputs };
        // One more token brings in more experts, where in a dense model it meets the same weights.
        let has_experts = plan.plan.ops.iter().any(|op| matches!(op, Op::Experts { .. }));
        let abilities = options.device.as_deref().map(Device::abilities);
        let is_cheap = abilities.map_or(cpu.isa.has_byte_dot(), |it| it.cheap_drafts);
        let draft_cost = if has_experts {
            0.6
        } else if is_cheap {
            0.12
        } else {
            0.3
        };
        let plan_draft = |(path, label): &(PathBuf, String)| {
            DraftPlan::new((path, label), options, &mut cpu, progress)
        };
        let (draft, draft_tokenizer) =
            options.draft_model.as_ref().map(plan_draft).transpose()?.unzip();

        let (tokenizer, running) = with_tokenizer(&checkpoint, || {
            Running::new(&checkpoint, (plan, draft), cpu, limits, options, progress)
        })?;
        draft_tokenizer.iter().try_for_each(|draft| check_tokenizers(&tokenizer, draft))?;
        let Running { info, identity, backend, kv_memory } = running;
        let engine_options = EngineOptions {
            scheduler: SchedulerOptions {
                limits,
                context_length: info.context_length,
                max_concurrency: options.max_concurrency,
                draft_cost: options.drafting.then_some(draft_cost),
                overlaps_masks: abilities.is_some_and(|it| it.overlaps_masks),
            },
            vocab_size: info.vocab_size,
            hidden_size: info.hidden_size,
            has_logits,
            kv_memory,
            max_queue: options.max_queue,
        };
        let tokens = Arc::new(TokenTable::new(Arc::clone(&tokenizer) as _));
        let model = Model::start(backend, Arc::clone(&tokens), identity, engine_options)?;
        Ok(Self { runner: Runner::Decoder(Box::new(model)), sentences, info, tokenizer, tokens })
    }
}

/// Reads the tokenizer during `load`, since it takes one thread about as long as a small model's
/// weights take all of them.
fn with_tokenizer<T>(
    checkpoint: &Checkpoint,
    load: impl FnOnce() -> Result<T>,
) -> Result<(Arc<Tokenizer>, T)> {
    let both = thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, || checkpoint.tokenizer());
        let (reader, loaded) = (reader.context("can't start a thread")?, load());
        let tokenizer = reader.join().unwrap_or_else(|panic| resume_unwind(panic));
        Ok::<_, Error>((Arc::new(tokenizer?), loaded?))
    })?;
    checkpoint.check_unchanged().map(|()| both)
}

/// All of a model but its tokenizer.
struct Running {
    info: Info,
    identity: Identity,
    backend: Backend,
    /// Without the draft model's.
    kv_memory: usize,
}

impl Running {
    fn new(
        checkpoint: &Checkpoint,
        (mut planned, draft): (ModelPlan, Option<DraftPlan>),
        mut cpu: Cpu,
        limits: BatchLimits,
        options: &LoadOptions,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let warning = prepare(&mut planned, checkpoint, options, &mut cpu, progress)?;
        planned.add_adapters(&options.lora)?;
        let mut plan = planned.plan;
        let budget = Budget::new(&plan, draft.as_ref().map(|draft| &draft.plan), options)?;
        let mut info = describe(checkpoint, &plan, &cpu, options, budget)?;
        plan.set_context(info.context_length);
        let device = options.device.as_deref();
        let made_on = format!("{} {}", device.map_or("cpu", Device::name), info.kernels);
        let identity = Identity::new(&info.architecture, &plan, &made_on, &options.cache);
        info.warnings.append(&mut planned.warnings);
        info.warnings.extend(warning.into_iter().chain(identity.discard_damaged_fingerprint()));
        let (mut kv_memory, mut draft_model) = (budget.kv_memory, None);
        if let Some(draft) = draft {
            let own = draft.kv_memory(&info, options);
            kv_memory -= options.kv_memory.map_or(0, |_| own);
            draft_model =
                Some(draft.load(&mut info, (own, limits), (cpu.clone(), options), progress)?);
            info.kv_memory = kv_memory + own;
        }
        let pool = KvPool::new(plan.cache.clone(), kv_memory);
        let backend = if let Some(device) = device {
            let frames = budget.frames(&plan.cache, options);
            let memory = DeviceMemory { frames: &frames, limits };
            let loaded = device.load(plan, memory, &mut cpu, progress)?;
            info.notes = loaded.notes;
            info.warnings.extend(loaded.warnings);
            Backend { executor: loaded.executor, pool: pool.on(loaded.frames), cpu, draft_model }
        } else {
            let residence = options.residence(info.mmap);
            let executor = CpuExecutor::new(plan, cpu.clone(), limits, &residence, progress)?;
            info.warnings.extend_from_slice(executor.warnings());
            let executor: Box<dyn Executor> = match options.step_delay {
                Some(delay) => Box::new(Delayed { inner: Box::new(executor), delay }),
                None => Box::new(executor),
            };
            Backend { executor, pool, cpu, draft_model }
        };
        Ok(Self { info, identity, backend, kv_memory })
    }
}
