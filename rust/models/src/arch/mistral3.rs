//! Ministral 3, and the `mistral3` wrapper that has it or a Mistral beside a vision tower.
//!
//! Ministral 3 multiplies its queries by `1 + beta * ln(1 + floor(position / original context))`.
//! Its queries therefore have a RoPE of their own, whose cosines and sines include that factor.

use rushlight_kernels::Rotated;
use rushlight_plan::{Dialect, Op, Plan, QueryScale, Result, Rope, refuse};
use serde_json::json;

use super::builder::Builder;
use super::decoder::{CONTEXT, EPSILON, HEAD_SIZE, KV_HEADS, TIED, WINDOW};
use super::{llama, mistral, rope, text_model};
use crate::ModelPlan;
use crate::config::{Config, Key};

pub(super) fn plan(mut config: Config, mut b: Builder<'_>) -> Result<ModelPlan> {
    let is_mistral = wraps_mistral(&config)?;
    if config.architecture == "mistral3" && config.dialect == Dialect::Transformers {
        config.assume(TIED, true);
        config = text_model::unwrap(config, &mut b);
    }
    if !is_mistral {
        assume_ministral3(&mut config);
    }
    let query_scale = rope::query_scale(&config, &mut b)?;
    let mut planned = if is_mistral {
        mistral::plan(config, b)?
    } else {
        let window = config.size_or_zero(WINDOW)?;
        llama::with_windows(&config, b, |_| Ok(window))?
    };
    match query_scale {
        // transformers ignores the setting in a Mistral, so nothing says whether it is meant.
        Some(scale) if is_mistral => planned.limit_context(
            scale.original_context,
            "llama_4_scaling_beta would count, which only a ministral3 text model has",
        ),
        Some(scale) => scale_queries(&mut planned.plan, scale),
        None => {}
    }
    Ok(planned)
}

/// Splits each rotation of a Llama's queries and keys in two, and scales the queries in theirs.
fn scale_queries(plan: &mut Plan, scale: QueryScale) {
    let (queries, scaled) = (plan.sizes.heads.queries, plan.ropes.len());
    plan.ropes.push(Rope { query_scale: Some(scale), ..plan.ropes[0].clone() });
    for op in std::mem::take(&mut plan.ops) {
        let Op::Rope { slot, parts, rope } = op else {
            plan.ops.push(op);
            continue;
        };
        let (start, count) = (parts.start + queries * parts.stride, parts.count - queries);
        plan.ops.extend([
            Op::Rope { slot, parts: Rotated { count: queries, ..parts }, rope: scaled },
            Op::Rope { slot, parts: Rotated { start, count, ..parts }, rope },
        ]);
    }
}

/// Whether the text model is a Mistral, and not a Ministral 3. Any other is refused.
pub(super) fn wraps_mistral(config: &Config) -> Result<bool> {
    if config.dialect == Dialect::Gguf || config.architecture != "mistral3" {
        return Ok(false);
    }
    match config.text(Key("", "text_config.model_type"))? {
        None | Some("mistral") => Ok(true),
        Some("ministral3") => Ok(false),
        Some(other) => refuse!(
            "the text model {other:?} (text_config.model_type) is not supported; these are: mistral, ministral3"
        ),
    }
}

fn assume_ministral3(config: &mut Config) {
    for (key, size) in [(KV_HEADS, 8), (HEAD_SIZE, 128), (CONTEXT, 262_144)] {
        config.assume(key, size);
    }
    config.assume(EPSILON, 1e-5);
    let [new, old] = [Key("", "rope_parameters"), Key("", "rope_scaling")];
    if config.dialect == Dialect::Transformers && config.get(new).or(config.get(old)).is_none() {
        let usual = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        });
        config.set(new, Some(usual));
    }
}
