//! Reads `tokenizer.json`, and the settings in the files beside it.

use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::{ModelWrapper, PostProcessor};

use super::{ChatFormat, Parts, Spelling};
use crate::error::{Context, refuse};
use crate::file::{read_json, read_text};
use crate::{Result, Token};

pub(super) fn read(path: &Path) -> Result<Parts> {
    let Some(text) = read_text(path)? else {
        refuse!(
            "{} is missing; transformers writes it with AutoTokenizer's save_pretrained",
            path.display()
        );
    };
    let Parts { mut library, spellings, spelling, .. } =
        parse(&text).map_err(|error| error.in_file(path))?;
    let ModelWrapper::BPE(model) = library.get_model() else {
        refuse!("{}: only BPE models are supported, byte-level or SentencePiece", path.display());
    };
    // The library's cache lives in each calling thread, and outlives the tokenizer.
    let mut model = model.clone();
    model.resize_cache(0);
    model.dropout = None;
    library.with_model(model);

    let beside = |name| read_json(&path.with_file_name(name)).map(Option::unwrap_or_default);
    let mut settings = beside("special_tokens_map.json")?;
    settings.extend(beside("tokenizer_config.json")?);
    let spelled = |(name, value): (&String, &Value)| {
        let text =
            value.get("content").unwrap_or(value).as_str().filter(|_| name.ends_with("_token"))?;
        Some((name.clone(), text.to_owned()))
    };
    let chat = ChatFormat {
        template: read_text(&path.with_file_name("chat_template.jinja"))?
            .or(template(settings.get("chat_template"))),
        variables: settings.iter().filter_map(spelled).collect(),
    };

    let named = |name: &str| library.token_to_id(chat.variables.get(name)?);
    let bos = match settings.get("add_bos_token").and_then(Value::as_bool) {
        Some(false) => None,
        Some(true) => prepended(&library).or(named("bos_token")),
        None => prepended(&library),
    };
    let mut ends = Vec::from_iter(named("eos_token"));
    for file in ["config.json", "generation_config.json"] {
        let ids = beside(file)?.remove("eos_token_id").unwrap_or_default();
        let ids = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
        ends.extend(ids.iter().filter_map(|id| Token::try_from(id.as_u64()?).ok()));
    }
    Ok(Parts { library, spellings, spelling, bos, ends, chat })
}

/// What the text of the file alone says.
pub(super) fn parse(text: &str) -> Result<Parts> {
    // The library panics on JSON that breaks off in certain places.
    serde_json::from_str::<IgnoredAny>(text).context("not valid JSON")?;
    let library: tokenizers::Tokenizer = text.parse().context("not a tokenizer")?;
    let (spellings, spelling) = (spellings(&library)?, spelling(&library)?);
    Ok(Parts {
        library,
        spellings,
        spelling,
        bos: None,
        ends: Vec::new(),
        chat: ChatFormat::default(),
    })
}

fn spellings(library: &tokenizers::Tokenizer) -> Result<Vec<String>> {
    let vocabulary = library.get_vocab(true);
    let count = vocabulary.values().max().map_or(0, |&last| last as usize + 1);
    if count > 2 * vocabulary.len() {
        refuse!("the ids of the {} tokens run up to {count}", vocabulary.len());
    }
    let mut spellings = vec![String::new(); count];
    for (text, id) in vocabulary {
        spellings[id as usize] = text;
    }
    Ok(spellings)
}

/// The template, or the default one of a list of named ones.
fn template(setting: Option<&Value>) -> Option<String> {
    let source = match setting? {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == "default")?.get("template")?
        }
        source => source,
    };
    source.as_str().map(str::to_owned)
}

/// The token that the post-processor puts before a text.
fn prepended(library: &tokenizers::Tokenizer) -> Option<Token> {
    let text = tokenizers::Encoding::from_tokens(
        vec![tokenizers::Token::new(Token::MAX, String::new(), (0, 0))],
        0,
    );
    let processed = library.get_post_processor()?.process(text, None, true).ok()?;
    processed.get_ids().first().copied().filter(|&first| first != Token::MAX)
}

/// Tells from the decoder how tokens are spelled.
fn spelling(library: &tokenizers::Tokenizer) -> Result<Spelling> {
    let decoder = serde_json::to_value(library.get_decoder()).context("the decoder")?;
    let steps =
        decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
    let (mut byte_level, mut spaces, mut prefix_space) = (false, false, false);
    for step in steps {
        match step["type"].as_str() {
            Some("ByteLevel") => byte_level = true,
            Some("Replace") if step["pattern"]["String"] == "▁" => spaces = true,
            Some("Metaspace") if step["replacement"] == "▁" => {
                (spaces, prefix_space) = (true, step["prepend_scheme"] != "never")
            }
            Some("Strip") if step["content"] == " " => prefix_space = step["start"] != 0,
            Some("ByteFallback" | "Fuse") => {}
            _ => refuse!(
                "the decoder {step} is not supported; byte-level and SentencePiece ones are"
            ),
        }
    }
    match (byte_level, spaces) {
        (true, false) => Ok(Spelling::ByteLevel),
        (false, true) => Ok(Spelling::SentencePiece { prefix_space }),
        _ => refuse!("the decoder {decoder} is neither byte-level nor SentencePiece"),
    }
}
