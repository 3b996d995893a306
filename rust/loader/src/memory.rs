//! Divides the memory between the weights and the KV cache.

use rushlight_kernels::Shape;
use rushlight_plan::{Device, Error, Plan, Result, refuse};

use crate::LoadOptions;

/// Whether to run from the file, and the bytes for the KV cache.
pub(crate) fn host_memory(
    weights: usize,
    one_context: usize,
    options: &LoadOptions,
) -> Result<(bool, usize)> {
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
pub(crate) fn device_memory(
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
