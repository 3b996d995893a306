//! `sentence_bert_config.json`: how sentence-transformers calls the tokenizer and the transformer.

use rushlight_plan::{Result, refuse};
use serde_json::Value;

use crate::config::{Config, Key};

/// Options of the tokenizer that [`max_length`] reads, or that change no token.
const KNOWN_OPTIONS: [&str; 5] =
    ["max_length", "model_max_length", "padding", "padding_side", "pad_to_multiple_of"];

/// Refuses settings that would change the tokens or the model. A causal reranker, whose prompt is
/// checked when it is used, may have a chat template.
pub(super) fn check_transformer(config: &Config, is_causal_reranker: bool) -> Result<()> {
    for key in ["query_length", "document_length", "query_expansion"] {
        config.absent(Key("", key))?;
    }
    if !is_causal_reranker {
        config.absent(Key("", "modality_config.message"))?;
    }
    for (group, known) in [
        ("config_args", &[][..]),
        ("config_kwargs", &[]),
        ("tokenizer_args", &KNOWN_OPTIONS),
        ("processor_kwargs", &KNOWN_OPTIONS),
        ("processing_kwargs.common", &KNOWN_OPTIONS),
        ("processing_kwargs.text", &KNOWN_OPTIONS),
    ] {
        let mut options = config.object(Key("", group))?.into_iter().flat_map(|it| it.keys());
        if let Some(option) = options.find(|option| !known.contains(&option.as_str())) {
            refuse!("the setting {group}.{option} of sentence_bert_config.json is not supported");
        }
    }
    Ok(())
}

/// The most tokens of a text, from the first of the places that sentence-transformers looks in.
pub(super) fn max_length(config: &Config) -> Result<Option<u64>> {
    let places = [
        "/processing_kwargs/text/max_length",
        "/processing_kwargs/common/max_length",
        "/processor_kwargs/model_max_length",
        "/tokenizer_args/model_max_length",
        "/max_seq_length",
    ];
    let values = Value::Object(config.values.clone());
    match places.iter().find_map(|it| values.pointer(it).filter(|value| !value.is_null())) {
        // A tokenizer with no limit has 1e30.
        Some(length) if length.as_f64().is_some_and(|it| it > 1e8) => Ok(None),
        Some(length) if length.as_u64().is_none() => {
            refuse!("max_seq_length is {length}, but must be a positive integer")
        }
        length => Ok(length.and_then(Value::as_u64)),
    }
}
