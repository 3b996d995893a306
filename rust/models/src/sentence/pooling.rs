//! How a model for embeddings was trained to pool: from sentence-transformers' files, or GGUF's.

use rushlight_plan::{Result, refuse};
use serde_json::{Map, Value};

use crate::config::{Config, Key};

/// Where sentence-transformers keeps the settings.
pub(crate) const FILE: &str = "1_Pooling/config.json";
/// The modes in the order of GGUF's `pooling_type`.
const IN_GGUF: [&str; 5] = ["none", "mean", "cls", "last", "rank"];

/// The order in which the modes of several flags are concatenated.
const FLAG_ORDER: [&str; 6] = [
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
];

/// The mode's name. The vectors of several modes are concatenated, so those are joined with `+`.
pub(super) fn of_settings(values: &Map<String, Value>) -> Option<String> {
    let text = |mode: &Value| mode.as_str().map_or_else(|| mode.to_string(), str::to_lowercase);
    let mut modes: Vec<_> = match values.get("pooling_mode").unwrap_or(&Value::Null) {
        // Older files have a flag for each mode.
        Value::Null => (values.iter().filter(|(_, is_on)| **is_on == true))
            .filter_map(|(key, _)| Some(key.strip_prefix("pooling_mode_")?.to_owned()))
            .collect(),
        Value::Array(modes) => modes.iter().map(text).collect(),
        mode => vec![text(mode)],
    };
    if values.get("pooling_mode").is_none_or(Value::is_null) {
        modes.sort_by_key(|mode| FLAG_ORDER.iter().position(|flag| flag == mode));
    }
    let names = modes.iter().map(|mode| match mode.as_str() {
        "mean_tokens" => "mean",
        "cls_token" => "cls",
        "max_tokens" => "max",
        "weightedmean_tokens" => "weightedmean",
        "lasttoken" => "last",
        other => other,
    });
    (!modes.is_empty()).then(|| Vec::from_iter(names).join("+"))
}

pub(super) fn of_gguf(config: &Config) -> Option<String> {
    // 0 is no pooling, and -1 an unspecified one.
    let number = config.get(Key("pooling_type", ""))?.as_u64();
    let number = number.filter(|number| ![0, 0xffff_ffff].contains(number))?;
    let name = usize::try_from(number).ok().and_then(|number| IN_GGUF.get(number));
    Some(name.map_or_else(|| format!("pooling_type {number}"), |&name| name.to_owned()))
}

/// A mode's `pooling_type`.
pub(super) fn gguf_number(mode: &str) -> Result<usize> {
    let Some(number) = IN_GGUF.iter().position(|&name| name == mode) else {
        refuse!("GGUF has no way to say this model's pooling, {mode:?}");
    };
    Ok(number)
}
