//! Reads `tokenizer.json`, and the settings in the files beside it.

use std::collections::BTreeMap;
use std::path::Path;

use rushlight_plan::{Context, Result, Token, refuse};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, TruncationDirection};

use super::classes::Class;
use super::frame::Frame;
use super::model::{Library, WordModel};
use super::{ChatFormat, Parts, Spelling};
use crate::file::{read_json, read_text};

pub(super) fn read(path: &Path) -> Result<Parts> {
    let beside = |name| read_json(&path.with_file_name(name)).map(Option::unwrap_or_default);
    let mut settings = beside("special_tokens_map.json")?;
    settings.extend(beside("chat_template.json")?);
    settings.extend(beside("tokenizer_config.json")?.into_iter().filter(|(_, it)| !it.is_null()));
    let config = beside("config.json")?;
    let class = Class::new(&settings, &config);
    let mut library = match read_text(path)? {
        Some(text) => parse_library(&text).map_err(|error| error.in_file(path))?,
        None => match class.read_old_files(path.parent().unwrap_or(path))? {
            Some(library) => library,
            None => refuse!(
                "{} is missing; transformers writes it with AutoTokenizer's save_pretrained",
                path.display()
            ),
        },
    };
    if matches!(library.get_model(), WordModel::Library(ModelWrapper::WordLevel(_))) {
        refuse!("{}: only BPE, WordPiece and Unigram models are supported", path.display());
    }
    let omitted = omitted_tokens(&library, settings.get("added_tokens_decoder"));
    if !omitted.is_empty() {
        library.add_tokens(omitted).context("can't add the tokens of tokenizer_config.json")?;
    }
    class.apply(&mut library).map_err(|error| error.in_file(path))?;
    let spellings = spellings(&library).map_err(|error| error.in_file(path))?;
    let spelling = spelling(&library).map_err(|error| error.in_file(path))?;
    // transformers then puts a space before the text alone, and none after a control token.
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    if settings.get("legacy") == Some(&false.into())
        && class.starts_with("LlamaTokenizer")
        && !config.get("model_type").is_some_and(overrides_tokenizer_class)
        && spelling == (Spelling::SentencePiece { prefix_space: true })
        && library.get_pre_tokenizer().is_none()
    {
        library.with_normalizer(None::<NormalizerWrapper>).context("the normalizer")?;
        library.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::First, false)));
    }
    let spelled = |(name, value): (&String, &Value)| {
        let text =
            value.get("content").unwrap_or(value).as_str().filter(|_| name.ends_with("_token"))?;
        Some((name.clone(), text.to_owned()))
    };
    let template = |file: &str, name: &str| {
        let listed = || named_template(settings.get("chat_template")?, name).map(str::to_owned);
        read_text(&path.with_file_name(file)).map(|text| text.or_else(listed))
    };
    let chat = ChatFormat {
        template: template("chat_template.jinja", "default")?,
        tool_template: template("additional_chat_templates/tool_use.jinja", "tool_use")?,
        variables: settings.iter().filter_map(spelled).collect(),
    };

    let named = |name: &str| library.token_to_id(chat.variables.get(name)?);
    let mut frame = Frame::of(&library);
    let [before, after] = frame.ends();
    let added = |name: &str, found: Option<Token>| match settings.get(&format!("add_{name}")) {
        Some(Value::Bool(false)) => None,
        Some(Value::Bool(true)) => found.or(named(name)),
        _ => found,
    };
    let (bos, closing) = (added("bos_token", before), added("eos_token", after));
    if [bos, closing] != [before, after] {
        frame = Frame::around(bos, closing, bos);
    }
    let inputs = settings.get("model_input_names").and_then(Value::as_array);
    if inputs.is_some_and(|names| !names.contains(&"token_type_ids".into())) {
        frame = frame.with_types(false);
    }
    frame.truncates_left = match settings.get("truncation_side") {
        Some(side) if side == "left" || side == "right" => side == "left",
        Some(side) => {
            refuse!("truncation_side is {side} in tokenizer_config.json, not left or right")
        }
        None => {
            library.get_truncation().is_some_and(|it| it.direction == TruncationDirection::Left)
        }
    };
    let mut ends = Vec::from_iter(named("eos_token"));
    for file in ["config.json", "generation_config.json"] {
        let ids = beside(file)?.remove("eos_token_id").unwrap_or_default();
        let ids = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
        ends.extend(ids.iter().filter_map(|id| Token::try_from(id.as_u64()?).ok()));
    }
    Ok(Parts { library, spellings, spelling, frame, ends, infill: [None; 6], chat })
}

/// Whether transformers follows this kind of model's `tokenizer.json`, whatever class its settings name.
fn overrides_tokenizer_class(model_type: &Value) -> bool {
    ["phi3", "mistral", "ministral", "mistral3", "ministral3", "granite", "granitemoe"]
        .iter()
        .any(|name| model_type == name)
}

fn parse_library(text: &str) -> Result<Library> {
    // The library panics on JSON that breaks off in certain places.
    serde_json::from_str::<IgnoredAny>(text).context("not valid JSON")?;
    serde_json::from_str(text).context("not a tokenizer")
}

/// What the text of the file alone says.
pub(super) fn parse(text: &str) -> Result<Parts> {
    let library = parse_library(text)?;
    let (spellings, spelling) = (spellings(&library)?, spelling(&library)?);
    Ok(Parts {
        library,
        spellings,
        spelling,
        frame: Frame::around(None, None, None),
        ends: Vec::new(),
        infill: [None; 6],
        chat: ChatFormat::default(),
    })
}

fn spellings(library: &Library) -> Result<Vec<String>> {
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

/// The added tokens that the settings list and `tokenizer.json` lacks, in the order of their ids.
fn omitted_tokens(library: &Library, listed: Option<&Value>) -> Vec<AddedToken> {
    let added = library.get_added_vocabulary().get_vocab();
    let omitted = |(id, entry): (&String, &Value)| {
        let content = entry["content"].as_str().filter(|text| !added.contains_key(*text))?;
        let flag = |name: &str| entry[name] == true;
        let token = AddedToken::from(content, flag("special"))
            .single_word(flag("single_word"))
            .lstrip(flag("lstrip"))
            .rstrip(flag("rstrip"))
            .normalized(entry["normalized"].as_bool().unwrap_or(!flag("special")));
        Some((id.parse::<Token>().ok()?, token))
    };
    let entries = listed.and_then(Value::as_object).into_iter().flatten();
    entries.filter_map(omitted).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// The setting is the default template, or a list or a map of named ones.
fn named_template<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    match setting {
        Value::Array(all) => all.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        Value::Object(all) => all.get(name)?.as_str(),
        lone => lone.as_str().filter(|_| name == "default"),
    }
}

/// Tells from the model or the decoder how tokens are spelled.
fn spelling(library: &Library) -> Result<Spelling> {
    if let WordModel::Library(ModelWrapper::WordPiece(model)) = library.get_model() {
        return match model.continuing_subword_prefix.as_str() {
            "##" => Ok(Spelling::WordPiece),
            other => refuse!("WordPiece's continuing_subword_prefix is {other:?}, and not \"##\""),
        };
    }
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
