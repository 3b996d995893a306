//! Loads a draft model beside the main one.

use std::path::Path;

use rushlight_cpu::CpuExecutor;
use rushlight_engine::DraftParts;
use rushlight_kernels::Cpu;
use rushlight_models::{Checkpoint, Tokenizer};
use rushlight_plan::{BatchLimits, KvPool, Plan, Progress, Result, Token, TokenCodec, refuse};

use crate::LoadOptions;
use crate::info::Info;
use crate::memory::context_bytes;
use crate::prepare::prepare;

/// What a step takes beyond reading its weights is larger in a small model, by about this factor.
const OVERHEAD: f32 = 1.15;

/// A draft model whose weights are ready to be loaded.
pub(crate) struct DraftPlan {
    pub plan: Plan,
    checkpoint: Checkpoint,
    label: String,
    /// From its quantization.
    warning: Option<String>,
}

impl DraftPlan {
    /// Also returns its tokenizer, for [`check_tokenizers`].
    pub fn new(
        (path, label): (&Path, &str),
        options: &LoadOptions,
        cpu: &mut Cpu,
        progress: &mut Progress<'_>,
    ) -> Result<(Self, Tokenizer)> {
        let checkpoint = Checkpoint::open(path)?;
        let (mut planned, tokenizer) = (checkpoint.plan()?, checkpoint.tokenizer()?);
        if planned.is_embeddings_only {
            refuse!("the draft_model {label} has no output matrix (lm_head), so it can only embed");
        }
        let warning = prepare(&mut planned, &checkpoint, options, cpu, progress)?;
        Ok((Self { plan: planned.plan, checkpoint, label: label.to_owned(), warning }, tokenizer))
    }

    /// Its bytes of KV memory: in proportion to what a context takes in each model. They come out
    /// of a `kv_memory` that the caller gave, and on top of the default.
    pub fn kv_memory(&self, main: &Info, options: &LoadOptions) -> usize {
        let own = context_bytes(&self.plan.cache, main.context_length.min(self.plan.sizes.context));
        let other = context_bytes(&main.cache, main.context_length);
        let share = |whole: usize| (main.kv_memory as u128 * own as u128 / whole as u128) as usize;
        match options.kv_memory {
            None => share(other).min(main.kv_memory.max(own)),
            Some(_) => share(own + other),
        }
    }

    /// Loads its weights, and adds any warnings to the `main` model's.
    pub fn load(
        self,
        main: &mut Info,
        (kv_memory, limits): (usize, BatchLimits),
        (cpu, options): (Cpu, &LoadOptions),
        progress: &mut Progress<'_>,
    ) -> Result<DraftParts> {
        let Self { mut plan, checkpoint, label, warning } = self;
        main.warnings.extend(warning);
        let context_length = main.context_length.min(plan.sizes.context);
        plan.set_context(context_length);
        let step_cost = OVERHEAD * plan.active_bytes() as f32 / main.active_bytes as f32;
        if step_cost > 0.6 {
            main.warnings.push(format!(
                "a step of the draft_model costs {step_cost:.2} of the model's own, so it will hardly be used"
            ));
        }
        let (pool, vocab_sizes) =
            (KvPool::new(plan.cache.clone(), kv_memory), [plan.sizes.vocabulary, main.vocab_size]);
        let mut residence = options.residence(main.mmap);
        residence.packed_cache.iter_mut().for_each(|cache| cache.label.clone_from(&label));
        let executor = CpuExecutor::new(plan, cpu, limits, &residence, progress)?;
        checkpoint.check_unchanged()?;
        main.warnings.extend_from_slice(executor.warnings());
        Ok(DraftParts {
            executor: Box::new(executor),
            pool,
            context_length,
            vocab_sizes,
            step_cost,
        })
    }
}

/// Refuses a draft model whose ids stand for other text. Control tokens and padding may differ, as
/// they do between a base model and its chat model.
pub(crate) fn check_tokenizers(main: &Tokenizer, draft: &Tokenizer) -> Result<()> {
    let size = main.size().min(draft.size());
    let differs = |&token: &Token| main.text(token) != draft.text(token);
    let mut different = (0..size as Token).filter(differs);
    // Added and padding tokens come last, and only a few of those may be text in one file alone.
    match different.next().filter(|_| different.count() >= size / 100) {
        Some(token) => {
            let [ours, theirs] = [main, draft].map(|it| String::from_utf8_lossy(it.piece(token)));
            refuse!(
                "the draft_model has another vocabulary: token {token} is {theirs:?} there, and {ours:?} in the model"
            )
        }
        None => Ok(()),
    }
}
