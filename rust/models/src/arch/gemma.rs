//! What Gemma 3 and Gemma 4 have in common.

use rushlight_plan::Result;

use super::builder::Builder;
use super::names::Name;
use super::rope::BASE;
use crate::config::{Config, Key};

pub(super) const AFTER_ATTENTION: Name =
    Name::new("post_attention_norm", "post_attention_layernorm");
pub(super) const BEFORE_FFN: Name = Name::new("ffn_norm", "pre_feedforward_layernorm");
pub(super) const AFTER_FFN: Name = Name::new("post_ffw_norm", "post_feedforward_layernorm");
pub(super) const PATTERN: Key = Key("attention.sliding_window_pattern", "sliding_window_pattern");
/// The usual distance between layers with full attention.
pub(super) const PERIOD: usize = 6;
pub(super) const LOCAL_BASE: Key = Key("rope.freq_base_swa", "rope_local_base_freq");
pub(super) const LOGIT_CAP: Key = Key("final_logit_softcapping", "final_logit_softcapping");

/// The bound on the logits, if there is one.
pub(super) fn logit_cap(config: &Config, b: &mut Builder<'_>) -> Result<Option<f32>> {
    let capped = config.get(LOGIT_CAP).is_some_and(|cap| *cap != 0.0);
    let cap = if capped { config.positive(LOGIT_CAP)? } else { None };
    Ok(cap.inspect(|&cap| b.state(LOGIT_CAP, cap)))
}

/// The settings of RoPE in the layers with full attention, and in those with a window.
pub(super) fn rope_settings(config: &Config) -> [Config; 2] {
    let value = |key| config.get(key).cloned();
    let (mut global, mut local) = (config.clone(), config.emptied());
    global.set(Key("", "rope_parameters"), value(Key("", "rope_parameters.full_attention")));
    global.set(BASE, value(BASE).or(Some(1e6.into())));
    local.set(Key("", "rope_parameters"), value(Key("", "rope_parameters.sliding_attention")));
    local.set(BASE, value(LOCAL_BASE));
    [global, local]
}
