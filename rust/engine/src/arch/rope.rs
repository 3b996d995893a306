//! The frequencies of rotary embedding, with linear or Llama 3 scaling.

use std::f32::consts::TAU;

use super::builder::{Builder, Name};
use crate::Result;
use crate::config::{Config, Key};
use crate::error::refuse;

/// GGUF stores Llama 3's scaling as a divisor for each frequency.
const DIVISORS: Name = Name::new("rope_freqs", "");

pub(super) fn frequencies(config: &Config, b: &mut Builder<'_>, dim: usize) -> Result<Vec<f32>> {
    // transformers 5 moved everything from `rope_scaling` and the top level to `rope_parameters`.
    let object = if config.get(Key("", "rope_scaling")).is_some() {
        "rope_scaling"
    } else {
        "rope_parameters"
    };
    let inside = |field: &str| format!("{object}.{field}");
    let required =
        |gguf: &str, field: &str| config.require(Key(gguf, &inside(field)), Config::positive);

    config.only(Key("rope.dimension_count", ""), dim)?;
    config.only(Key("rope.scaling.attn_factor", "partial_rotary_factor"), 1)?;
    config.only(Key("", &inside("partial_rotary_factor")), 1)?;
    let base = config.positive(Key("rope.freq_base", "rope_parameters.rope_theta"))?;
    let base = config.positive(Key("", &inside("rope_theta")))?.or(base);
    let base = base.or(config.positive(Key("", "rope_theta"))?).unwrap_or(10_000.0);
    let plain =
        (0..dim / 2).map(|pair| 1.0 / f64::from(base).powf(2.0 * pair as f64 / dim as f64) as f32);

    let kind = config.text(Key("rope.scaling.type", &inside("rope_type")))?;
    let mut frequencies: Vec<f32> = match kind.or(config.text(Key("", &inside("type")))?) {
        Some("default" | "none") => plain.collect(),
        // In GGUF, a factor with no type means linear scaling, and a factor of 0 means none.
        None => {
            let keys =
                [Key("rope.scaling.factor", &inside("factor")), Key("rope.scale_linear", "")];
            let key =
                keys.into_iter().find(|&key| config.get(key).is_some_and(|factor| *factor != 0.0));
            let factor = key.map_or(Ok(1.0), |key| config.require(key, Config::positive))?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("linear") => {
            let factor = required("rope.scaling.factor", "factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let (factor, context) =
                (required("", "factor")?, required("", "original_max_position_embeddings")?);
            let (low, high) = (required("", "low_freq_factor")?, required("", "high_freq_factor")?);
            // A pair that turns fewer than `low` times in the original context is slowed by the
            // whole factor, one that turns more than `high` times not at all.
            let scale = |frequency: f32| {
                let turns = context * frequency / TAU;
                let kept = if turns >= high {
                    1.0
                } else {
                    ((turns - low) / (high - low)).clamp(0.0, 1.0)
                };
                frequency * kept + frequency / factor * (1.0 - kept)
            };
            plain.map(scale).collect()
        }
        Some(other) => {
            refuse!("RoPE scaling of type {other:?} is not supported; these are: linear, llama3")
        }
    };
    if b.peek(DIVISORS).is_some() {
        for (frequency, divisor) in frequencies.iter_mut().zip(b.vector(DIVISORS, dim / 2)?) {
            *frequency /= divisor;
        }
    }
    Ok(frequencies)
}
