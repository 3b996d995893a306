//! How GGUF has the encoders' vocabularies, WordPiece (`bert`) and Unigram (`t5`), in both directions.
//!
//! llama.cpp spells WordPiece as SentencePiece would: `▁` starts a word, and no `##` continues one.

use rushlight_plan::{Context, Result, Token, refuse};
use serde_json::Value;
use tokenizers::normalizers::{BertNormalizer, NFC, Prepend, Sequence};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::charsmap;
use super::classes::{word_piece, words_with_metaspace};
use super::model::{Library, WordModel};
use super::normalize::flattened;
use super::unigram::Unigram;
use crate::file::gguf::Metadata;

pub(super) const NORMALIZES_TO_NFC: &str = "tokenizer.ggml.normalizer.nfc";
const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";
const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
const PREFIX_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const MERGES_SPACES: &str = "tokenizer.ggml.remove_extra_whitespaces";
/// llama.cpp has no such key, and always makes each Chinese character a word.
const SPLITS_CHINESE: &str = "tokenizer.ggml.normalizer.handle_chinese_chars";

fn flag(metadata: &Metadata, key: &str) -> Option<bool> {
    metadata.values.get(key).and_then(Value::as_bool)
}

/// WordPiece's spelling of a token of GGUF's that is not a control token.
pub(super) fn from_phantom_space(text: &str) -> String {
    match text.strip_prefix('▁') {
        Some(word) if !word.is_empty() => word.to_owned(),
        // Older converters left tokens such as `[unused0]` as they were.
        _ if text.len() > 2 && text.starts_with('[') && text.ends_with(']') => text.to_owned(),
        _ => format!("##{text}"),
    }
}

pub(super) fn to_phantom_space(text: &str) -> String {
    text.strip_prefix("##").map_or_else(|| format!("▁{text}"), str::to_owned)
}

/// `tokens` are in WordPiece's spelling.
pub(super) fn read_word_piece(
    metadata: &Metadata,
    tokens: &[String],
    unknown: Option<Token>,
) -> Result<Library> {
    let unknown = unknown.map_or("[UNK]", |id| &tokens[id as usize]);
    let mut library = word_piece(tokens.iter().cloned().zip(0..).collect(), unknown)?;
    let normalizer = BertNormalizer::new(
        true,
        flag(metadata, SPLITS_CHINESE).unwrap_or(true),
        flag(metadata, STRIP_ACCENTS),
        flag(metadata, LOWERCASE).unwrap_or(true),
    );
    library.with_normalizer(Some(normalizer)).context("the normalizer")?;
    Ok(library)
}

pub(super) fn describe_word_piece(library: &Library, metadata: &mut Metadata) {
    let steps = flattened(library.get_normalizer()).into_iter();
    let (mut lowercase, mut strip_accents, mut splits_chinese) = (false, false, false);
    for step in steps {
        match step {
            NormalizerWrapper::BertNormalizer(step) => {
                lowercase |= step.lowercase;
                strip_accents |= step.strip_accents.unwrap_or(step.lowercase);
                splits_chinese |= step.handle_chinese_chars;
            }
            NormalizerWrapper::Lowercase(_) => lowercase = true,
            NormalizerWrapper::StripAccents(_) => strip_accents = true,
            _ => {}
        }
    }
    metadata.set("tokenizer.ggml.model", "bert");
    metadata.set("tokenizer.ggml.pre", "default");
    metadata.set(LOWERCASE, lowercase);
    metadata.set(STRIP_ACCENTS, strip_accents);
    if !splits_chinese {
        metadata.set(SPLITS_CHINESE, false);
    }
}

/// Also returns whether a text's first token starts with a space that the text lacks.
pub(super) fn read_unigram(metadata: &Metadata, model: Unigram) -> Result<(Library, bool)> {
    let mut steps: Vec<NormalizerWrapper> = Vec::new();
    if flag(metadata, NORMALIZES_TO_NFC) == Some(true) {
        steps.push(NFC.into());
    }
    // The bytes are signed in some files.
    let bytes = metadata.array(CHARSMAP, |byte| Some(byte.as_i64()? as u8))?;
    if let Some(bytes) = bytes.filter(|bytes| !bytes.is_empty()) {
        steps.push(charsmap::from_bytes(&bytes)?.into());
    }
    let mut library = Library::new(WordModel::Unigram(model));
    let merges_spaces = flag(metadata, MERGES_SPACES) == Some(true);
    let prefix_space = merges_spaces || flag(metadata, PREFIX_SPACE) == Some(true);
    if merges_spaces {
        library.with_pre_tokenizer(Some(words_with_metaspace(true)));
    } else {
        steps.extend(prefix_space.then(|| Prepend::new("▁".into()).into()));
        library.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::Never, true)));
    }
    library.with_normalizer(Some(Sequence::new(steps))).context("the normalizer")?;
    Ok((library, prefix_space))
}

pub(super) fn describe_unigram(
    library: &Library,
    model: &Unigram,
    (rows, prefix_space): (usize, bool),
    metadata: &mut Metadata,
) -> Result<()> {
    if model.byte_fallback {
        refuse!("GGUF has no way to say that a Unigram tokenizer falls back to bytes");
    }
    metadata.set("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.pre", "default");
    let scores = (0..rows as Token).map(|id| model.score(id).unwrap_or(0.0) as f32);
    metadata.set("tokenizer.ggml.scores", Vec::from_iter(scores));
    metadata.set(PREFIX_SPACE, prefix_space);
    let merges_spaces = matches!(library.get_pre_tokenizer(), Some(PreTokenizerWrapper::Sequence(all))
        if matches!(all.as_ref().first(), Some(PreTokenizerWrapper::WhitespaceSplit(_))));
    metadata.set(MERGES_SPACES, merges_spaces);
    for step in flattened(library.get_normalizer()) {
        match step {
            NormalizerWrapper::Precompiled(map) => metadata.set(CHARSMAP, charsmap::to_bytes(map)?),
            NormalizerWrapper::NFC(_) => metadata.set(NORMALIZES_TO_NFC, true),
            _ => {}
        }
    }
    Ok(())
}
