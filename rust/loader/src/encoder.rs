//! Turns an encoder's plan and the options of a load into a model that runs.

use rushlight_cpu::CpuEncoder;
use rushlight_engine::{EncoderModel, EncoderOptions};
use rushlight_kernels::{Cpu, KvType};
use rushlight_models::{Checkpoint, ModelPlan};
use rushlight_plan::{Error, Progress, Result};

use crate::LoadOptions;
use crate::info::{Info, describe};
use crate::memory::{Budget, default_context};
use crate::prepare::prepare;

pub(crate) fn start(
    checkpoint: &Checkpoint,
    mut planned: ModelPlan,
    mut cpu: Cpu,
    options: &LoadOptions,
    progress: &mut Progress<'_>,
) -> Result<(EncoderModel, Info)> {
    check_options(options)?;
    let context_length = options.context_length.unwrap_or(default_context(checkpoint, &planned)?);
    let warning = prepare(&mut planned, checkpoint, options, &mut cpu, progress)?;
    let ModelPlan { mut plan, warnings, .. } = planned;
    let budget = Budget::without_cache(&plan, context_length, options)?;
    let mut info = describe(checkpoint, &plan, &cpu, options, budget)?;
    plan.set_context(context_length);

    // The text that fills a batch may be as long as the rest of it, and a longer one runs alone.
    let sizes = [context_length.max(2 * options.batch_tokens), context_length];
    let (pool, residence) = (cpu.pool.clone(), options.residence(info.mmap));
    let executor = CpuEncoder::new(plan, cpu, sizes, &residence, progress)?;
    info.warnings.extend(warnings.into_iter().chain(warning));
    info.warnings.extend_from_slice(executor.warnings());
    let engine_options = EncoderOptions {
        batch_tokens: options.batch_tokens,
        context_length,
        capacity: options
            .max_queue
            .map_or(usize::MAX, |it| it.saturating_add(options.max_concurrency)),
        vocab_size: info.vocab_size,
        hidden_size: info.hidden_size,
    };
    let bind = move || pool.bind_caller();
    Ok((EncoderModel::start(Box::new(executor), engine_options, bind)?, info))
}

fn check_options(options: &LoadOptions) -> Result<()> {
    if let Some(device) = &options.device {
        return Err(Error::Device(format!(
            "{} can't run encoders; leave device out, or use device=\"cpu\"",
            device.name()
        )));
    }
    let for_decoders = [
        ("lora", !options.lora.is_empty()),
        ("draft_model", options.draft_model.is_some()),
        ("kv_type", options.kv_type != KvType::F16),
    ];
    match for_decoders.iter().find(|(_, is_given)| *is_given) {
        Some((option, _)) => Err(Error::Invalid(format!("an encoder can't take {option}"))),
        None => Ok(()),
    }
}
