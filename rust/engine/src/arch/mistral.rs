//! Mistral: a Llama whose every layer may see only a sliding window.

use super::builder::Builder;
use super::decoder::{KV_HEADS, WINDOW};
use super::llama;
use crate::config::{Config, Key};
use crate::{Plan, Result};

pub(super) fn plan(mut config: Config, b: Builder<'_>) -> Result<Plan> {
    config.assume(KV_HEADS, 8);
    config.assume(WINDOW, 4096);
    config.absent(Key("", "layer_types"))?;
    llama::with_window(&config, b, config.size_or_zero(WINDOW)?)
}
