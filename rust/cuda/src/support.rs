//! Refuses the few shapes that the kernels can't run, before anything is compiled or allocated.

use std::ops::Range;

use rushlight_plan::{Error, Op, Plan, Recurrence, Result, WeightId};

use crate::params::{MAX_EXPERTS, MAX_HEAD_DIM, PAGE_TOKENS, PANEL};

/// A state's keys stay in the registers of one thread, and several tokens' in shared memory.
const MAX_KEY_DIM: usize = 512;
/// A grid's second dimension has at most 65,535 blocks, and a launch up to four matrices' panels.
const MAX_ROWS: usize = 65_535 / 4 * PANEL;

pub(crate) fn check(plan: &Plan, frames: &[usize]) -> Result<()> {
    let refuse =
        |cause: String| Err(Error::Device(format!("CUDA can't run {cause}; use device=\"cpu\"")));
    for heads in plan.cache.groups.iter().filter_map(|group| group.heads()) {
        if heads.dim > MAX_HEAD_DIM || !heads.dim.is_multiple_of(2) {
            let dim = heads.dim;
            return refuse(format!(
                "heads of {dim} values, only even ones of up to {MAX_HEAD_DIM}"
            ));
        }
    }
    if let Some(weight) = plan.weights.iter().find(|it| it.shape.rows > MAX_ROWS) {
        return refuse(format!("{}, which has over {} rows", weight.name, MAX_ROWS));
    } else if frames.iter().any(|&count| count > u32::MAX as usize / PAGE_TOKENS) {
        return refuse("with a KV cache of over 2^32 positions; lower kv_memory".into());
    }
    // A launch finds a head's or an expert's matrix at a fixed distance from the one before.
    let repeats = |ids: &Range<WeightId>, period: usize| {
        let weights =
            plan.weights[ids.clone()].iter().map(|it| (it.shape_as_run(), it.bias.is_some()));
        weights.clone().zip(weights.skip(period)).all(|(earlier, later)| earlier == later)
    };
    plan.ops.iter().try_for_each(|op| match op {
        Op::Experts { routing, .. } if routing.experts > MAX_EXPERTS => {
            refuse(format!("{} experts, only up to {MAX_EXPERTS}", routing.experts))
        }
        Op::Experts { weights, .. } if !repeats(weights, 3) => {
            refuse("a layer whose experts differ in their formats".into())
        }
        Op::PerHead { heads, .. } if !repeats(heads, 1) => {
            refuse("a layer whose heads differ in their formats".into())
        }
        Op::Recurrent { recurrence: Recurrence::DeltaRule(shape, _), .. }
            if shape.key_dim > MAX_KEY_DIM =>
        {
            refuse(format!("recurrent keys of {} values, only up to {MAX_KEY_DIM}", shape.key_dim))
        }
        _ => Ok(()),
    })
}
