//! Mistral: a Llama whose layers may see only a sliding window.

use rushlight_plan::Result;

use super::builder::Builder;
use super::decoder::{KV_HEADS, WINDOW, is_listed_as_sliding};
use super::llama;
use crate::ModelPlan;
use crate::config::Config;

pub(super) fn plan(mut config: Config, b: Builder<'_>) -> Result<ModelPlan> {
    config.assume(KV_HEADS, 8);
    config.assume(WINDOW, 4096);
    let window = config.size_or_zero(WINDOW)?;
    llama::with_windows(&config, b, |layer| {
        let slides = is_listed_as_sliding(&config, layer)?.unwrap_or(true);
        Ok(window.filter(|_| slides))
    })
}
