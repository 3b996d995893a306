//! Divides the memory between the weights and the KV cache, and sizes the context to fit.

use rushlight_kernels::{PAGE_TOKENS, Shape};
use rushlight_models::{Checkpoint, ModelPlan};
use rushlight_plan::{CacheGroup, CacheLayout, Device, Error, Plan, Result, refuse};

use crate::LoadOptions;

/// The longest context that a model gets without being asked.
const DEFAULT_CONTEXT: usize = 32_768;
/// Contexts that a device's cache has room for by default.
const DEVICE_CONTEXTS: usize = 4;

/// How a load uses memory.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// Whether the weights stay in their files.
    pub mmap: bool,
    pub kv_memory: usize,
    /// One sequence of this length always fits in `kv_memory`.
    pub context_length: usize,
}

impl Budget {
    pub fn new(plan: &Plan, draft: Option<&Plan>, options: &LoadOptions) -> Result<Self> {
        let cache = &plan.cache;
        let wanted = options.context_length.unwrap_or(plan.sizes.context.min(DEFAULT_CONTEXT));
        let (mmap, kv_memory) = match &options.device {
            None => {
                let one_context = cache.bytes(&cache.peak_pages(wanted, options.batch_tokens));
                let weights = draft.into_iter().chain([plan]).flat_map(Plan::resident_weights);
                host_memory(weights.map(|weight| weight.shape.bytes()).sum(), one_context, options)?
            }
            Some(device) => {
                let ample = cache.bytes(&ample_pages(cache, wanted, options));
                (false, device_memory(&**device, plan, ample, options)?)
            }
        };
        // A draft model's cache comes out of a `kv_memory` that is given, and on top of the default.
        let draft = draft.filter(|_| options.kv_memory.is_some());
        let needed = |context: usize| {
            let own = draft.map_or(0, |it| context_bytes(&it.cache, context.min(it.sizes.context)));
            context_bytes(cache, context).saturating_add(own)
        };
        let context_length = options.context_length.unwrap_or_else(|| {
            let lengths = (1..=wanted.div_ceil(PAGE_TOKENS)).map(|pages| pages * PAGE_TOKENS);
            lengths
                .take_while(|&length| needed(length) <= kv_memory)
                .last()
                .unwrap_or(1)
                .min(wanted)
        });
        if needed(context_length) > kv_memory {
            return Err(Error::Invalid(format!(
                "kv_memory is {kv_memory} bytes, but a context_length of {context_length} needs {}; change one of them",
                needed(context_length)
            )));
        }
        Ok(Self { mmap, kv_memory, context_length })
    }

    /// The budget of an encoder.
    pub fn without_cache(
        plan: &Plan,
        context_length: usize,
        options: &LoadOptions,
    ) -> Result<Self> {
        let weights = plan.resident_weights().map(|weight| weight.shape.bytes()).sum();
        Ok(Self { mmap: host_memory(weights, 0, options)?.0, kv_memory: 0, context_length })
    }

    /// The frames of each cache group on a device, which allocates them at load. Each group gets
    /// what one context needs, and the rest goes in proportion to what the group could use.
    pub fn frames(self, cache: &CacheLayout, options: &LoadOptions) -> Vec<usize> {
        let least = cache.peak_pages(self.context_length, PAGE_TOKENS);
        let ample = ample_pages(cache, self.context_length, options);
        let wished: Vec<_> = ample
            .iter()
            .zip(&least)
            .map(|(ample, &least)| ample.saturating_sub(least).max(1))
            .collect();
        let (spare, all_wished) = (self.kv_memory - cache.bytes(&least), cache.bytes(&wished));
        let share = |wished: usize| (wished as u128 * spare as u128 / all_wished as u128) as usize;
        least.iter().zip(wished).map(|(least, wished)| least + share(wished)).collect()
    }
}

/// The context that a model gets without being asked, if there is memory for it. An encoder's is the
/// maximum length in its sentence-transformers files, so it fails if those can't be followed.
pub fn default_context(checkpoint: &Checkpoint, planned: &ModelPlan) -> Result<usize> {
    let trained = planned.plan.sizes.context;
    let stated = match planned.plan.encoder {
        Some(_) => checkpoint.sentence_settings(planned)?.max_length,
        None => None,
    };
    // With RoPE, sentence-transformers reads as much as the files say, even beyond the training.
    let usable = stated.filter(|&length| planned.check_context(length).is_ok());
    Ok(usable.unwrap_or(trained).min(DEFAULT_CONTEXT))
}

/// The least memory in which one sequence fills a context.
pub fn context_bytes(cache: &CacheLayout, context: usize) -> usize {
    cache.bytes(&cache.peak_pages(context, PAGE_TOKENS))
}

/// The pages of each group that a device gets by default, if it has the memory.
fn ample_pages(cache: &CacheLayout, context: usize, options: &LoadOptions) -> Vec<usize> {
    let full = DEFAULT_CONTEXT.max(DEVICE_CONTEXTS * context).div_ceil(PAGE_TOKENS);
    // A window or a state for every running request, and as many again in the prefix cache.
    let sequences = 2 * options.max_concurrency;
    let pages = |group: &CacheGroup| match group.is_full() {
        true => full,
        false => full.min(sequences * group.peak_pages(context, options.batch_tokens)),
    };
    cache.groups.iter().map(pages).collect()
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
    let weights: usize = plan.resident_weights().map(|weight| stored(weight.shape)).sum();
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
