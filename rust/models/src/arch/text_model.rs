//! Picks the text model out of a checkpoint, leaving out what no text depends on: vision and audio
//! towers, and layers for multi-token prediction.

use rushlight_plan::Result;

use super::builder::Builder;
use super::decoder::{LAYERS, TIED};
use crate::config::{Config, Key};

/// The modules of a checkpoint that are no part of its text model.
const OTHER_MODULES: &[&str] = &[
    "vision_tower",
    "vision_embedder",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "mtp",
];

const PREDICTION_LAYERS: Key = Key("nextn_predict_layers", "");

/// What a tensor of a multimodal model is called in its text model, if it is in that.
pub(crate) fn tensor_name(name: &str) -> Option<String> {
    let is_text = !name.split('.').any(|module| OTHER_MODULES.contains(&module));
    let name = name.replace("model.language_model.", "model.");
    is_text.then(|| name.trim_start_matches("language_model.").to_owned())
}

/// Keeps the text model's tensors under their plain names, and returns its settings.
pub(super) fn unwrap(config: Config, b: &mut Builder<'_>) -> Config {
    b.rename(tensor_name);
    // Either level of `config.json` may be the one that ties the embeddings.
    let is_tied = config.get(TIED).is_some_and(|tied| *tied == true);
    let mut config = config.within("text_config");
    if is_tied {
        config.set(TIED, Some(true.into()));
    }
    config
}

/// Drops the last layers if they predict the token after next. GGUF counts them among the layers,
/// and `config.json` doesn't.
pub(super) fn drop_prediction_layers(config: &mut Config, b: &mut Builder<'_>) -> Result<()> {
    let stated = config.require(LAYERS, Config::size)?;
    let included = config.count(PREDICTION_LAYERS)?.unwrap_or(0);
    if included > 0 {
        b.state(PREDICTION_LAYERS, 0_usize);
    }
    let beyond = config
        .count(Key("", "num_nextn_predict_layers"))?
        .or(config.count(Key("", "num_mtp_layers"))?);
    let predicting = stated.saturating_sub(included)..stated + beyond.unwrap_or(0);
    config.set(LAYERS, Some(predicting.start.into()));
    b.rename(|name| {
        let inside = name.strip_prefix("blk.").or(name.strip_prefix("model.layers."));
        let layer = inside.and_then(|rest| rest.split('.').next()?.parse().ok());
        (!layer.is_some_and(|layer| predicting.contains(&layer))).then(|| name.to_owned())
    });
    Ok(())
}
