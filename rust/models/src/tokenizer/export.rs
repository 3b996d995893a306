//! Says a tokenizer in GGUF's metadata, or refuses if that would tokenize otherwise.

use rushlight_plan::{Context, Error, Result, Token, TokenCodec, refuse};
use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::frame::{Frame, Layout};
use super::gguf::{
    CONTROL, NAMED, NORMAL, PREPEND_SCHEME, TEMPLATES, TRUNCATION_SIDE, UNKNOWN, UNUSED,
    USER_DEFINED, kind_of_piece,
};
use super::gguf_encoders::{
    NORMALIZES_TO_NFC, describe_unigram, describe_word_piece, to_phantom_space,
};
use super::model::WordModel;
use super::normalize::flattened;
use super::parts::check_memory;
use super::roles::{INFILL_ROLES, end_tokens, infill_tokens};
use super::{END_TOKENS, GEMMA4_SYNTAX, Spelling, Tokenizer, gguf, pre};
use crate::file::gguf::Metadata;

/// Below any rank of a merge.
const NEVER_MERGED: f32 = -1e9;
const UNKNOWN_ID: &str = "tokenizer.ggml.unknown_token_id";
const SEPARATOR_ID: &str = "tokenizer.ggml.seperator_token_id";

pub(super) fn to_gguf(tokenizer: Tokenizer, rows: usize, architecture: &str) -> Result<Metadata> {
    let mut metadata = describe(&tokenizer, rows, architecture)?;
    metadata.set("general.architecture", architecture);
    if architecture == "phi3" && tokenizer.spelling != Spelling::ByteLevel {
        // Only by this name does llama.cpp know that its tokens swallow the whitespace after them.
        metadata.set("general.name", "Phi-3");
    }
    // A decoder never gets a pair, so its post-processor's way with one doesn't matter.
    let is_encoder = is_encoder(&tokenizer, architecture);
    let sample = |tokenizer: Tokenizer| {
        let ids = tokenizer.encode(pre::PROBE, false, true, None)?;
        Ok::<_, Error>((ids, is_encoder.then_some(tokenizer.frame)))
    };
    let (ids, frame) = sample(tokenizer)?;
    let (read_ids, read_frame) = sample(Tokenizer::read(|| gguf::read(&metadata))?)?;
    if ids != read_ids {
        refuse!("GGUF has no way to say how this tokenizer prepares its text");
    } else if frame != read_frame {
        refuse!(
            "GGUF has no way to say which special tokens this tokenizer puts around a text or a pair"
        );
    }
    Ok(metadata)
}

fn is_encoder(tokenizer: &Tokenizer, architecture: &str) -> bool {
    let is_bpe = matches!(tokenizer.library.get_model(), WordModel::Library(ModelWrapper::BPE(_)));
    let [bos, closing] = tokenizer.frame.ends();
    let is_roberta = closing.is_some() && tokenizer.frame == Frame::around(bos, closing, closing);
    !is_bpe || is_roberta || architecture.contains("bert")
}

fn describe(tokenizer: &Tokenizer, rows: usize, architecture: &str) -> Result<Metadata> {
    let (library, mut metadata) = (&tokenizer.library, Metadata::default());
    // A vocabulary has up to about twice as many merges as tokens, and `rows` is the file's word.
    let bytes: usize = (0..tokenizer.size() as Token).map(|id| tokenizer.piece(id).len()).sum();
    check_memory(rows.saturating_add(2 * tokenizer.size()), 3 * bytes)?;

    let (mut tokens, kinds) = match library.get_model() {
        WordModel::Library(ModelWrapper::BPE(model)) => {
            describe_bpe(tokenizer, model, (rows, architecture), &mut metadata)?
        }
        WordModel::Library(ModelWrapper::WordPiece(model)) => {
            describe_word_piece(library, &mut metadata);
            let unknown = library.token_to_id(&model.unk_token);
            unknown.iter().for_each(|&id| metadata.set(UNKNOWN_ID, id as usize));
            entries(tokenizer, rows, |_, _, kind| kind)
        }
        WordModel::Unigram(model) => {
            let prefix_space = tokenizer.spelling == Spelling::SentencePiece { prefix_space: true };
            describe_unigram(library, model, (rows, prefix_space), &mut metadata)?;
            model.unknown.iter().for_each(|&id| metadata.set(UNKNOWN_ID, id as usize));
            entries(
                tokenizer,
                rows,
                |id, _, kind| if Some(id) == model.unknown { UNKNOWN } else { kind },
            )
        }
        WordModel::Library(_) => unreachable!("no other model is read"),
    };
    if tokenizer.spelling == Spelling::WordPiece {
        let words = tokens.iter_mut().zip(&kinds).filter(|(_, kind)| **kind != CONTROL);
        words.for_each(|(text, _)| *text = to_phantom_space(text));
    }
    metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
    metadata.set("tokenizer.ggml.token_type", kinds);
    describe_roles(tokenizer, &tokens, &mut metadata)?;
    if is_encoder(tokenizer, architecture) {
        let count = |layout: &Layout| layout.special_tokens().count();
        let Frame { single, pair, .. } = &tokenizer.frame;
        tokenizer.closing().iter().for_each(|&id| metadata.set(SEPARATOR_ID, id as usize));
        metadata.set("tokenizer.ggml.add_sep_token", count(pair) > count(single) + 1);
    }
    if tokenizer.frame.truncates_left {
        metadata.set(TRUNCATION_SIDE, "left");
    }
    Ok(metadata)
}

/// The spelling and the type of each row. `retype` gets a token's id, spelling and usual type.
fn entries(
    tokenizer: &Tokenizer,
    rows: usize,
    retype: impl Fn(Token, &str, i32) -> i32,
) -> (Vec<String>, Vec<i32>) {
    let added = tokenizer.library.get_added_tokens_decoder();
    let entry = |id: Token| {
        let Some(text) = tokenizer.library.id_to_token(id) else {
            return (format!("[PAD{id}]"), UNUSED);
        };
        let usual =
            added.get(&id).map_or(NORMAL, |it| if it.special { CONTROL } else { USER_DEFINED });
        let kind = retype(id, &text, usual);
        (text, kind)
    };
    (0..rows as Token).map(entry).unzip()
}

/// Sets the keys that only BPE has, and returns the [`entries`].
fn describe_bpe(
    tokenizer: &Tokenizer,
    model: &BPE,
    (rows, architecture): (usize, &str),
    metadata: &mut Metadata,
) -> Result<(Vec<String>, Vec<i32>)> {
    #[derive(Deserialize)]
    struct Merges {
        merges: Vec<(String, String)>,
    }
    let library = &tokenizer.library;
    // The library shows its merges in no other way.
    let json = serde_json::to_string(model).and_then(|json| serde_json::from_str(&json));
    let Merges { merges } = json.context("the merges")?;

    let listed = || Vec::from_iter(merges.iter().map(|(left, right)| format!("{left} {right}")));
    let is_mmbert = architecture.contains("bert")
        && matches!(library.get_pre_tokenizer(), Some(PreTokenizerWrapper::Metaspace(step))
            if step.split && step.get_prepend_scheme() == PrependScheme::Always);
    let is_gemma4 = architecture == "gemma4"
        && tokenizer.spelling == Spelling::SentencePiece { prefix_space: false };
    let mut scores = vec![NEVER_MERGED; rows];
    if let Spelling::SentencePiece { prefix_space } = tokenizer.spelling {
        for (rank, (left, right)) in merges.iter().enumerate().rev() {
            let id = library.token_to_id(&format!("{left}{right}"));
            id.and_then(|id| scores.get_mut(id as usize))
                .into_iter()
                .for_each(|score| *score = -(rank as f32));
        }
        metadata.set("tokenizer.ggml.model", if is_gemma4 { "gemma4" } else { "llama" });
        if is_mmbert {
            metadata.set("tokenizer.ggml.model", "gpt2");
            metadata.set("tokenizer.ggml.pre", pre::MMBERT);
        }
        if is_gemma4 || is_mmbert {
            metadata
                .set("tokenizer.ggml.merges", Vec::from_iter(listed().iter().map(String::as_str)));
        }
        metadata.set("tokenizer.ggml.add_space_prefix", prefix_space && !is_mmbert);
        metadata.set("tokenizer.ggml.scores", scores.clone());
        if let Some(PreTokenizerWrapper::Metaspace(step)) = library.get_pre_tokenizer()
            && step.get_prepend_scheme() == PrependScheme::First
        {
            metadata.set(PREPEND_SCHEME, "first");
        }
    } else {
        metadata.set("tokenizer.ggml.model", "gpt2");
        let name = pre::name_of(library, model.ignore_merges, is_encoder(tokenizer, architecture))?;
        metadata.set("tokenizer.ggml.pre", name);
        if flattened(library.get_normalizer())
            .iter()
            .any(|it| matches!(it, NormalizerWrapper::NFC(_)))
        {
            metadata.set(NORMALIZES_TO_NFC, true);
        }
        metadata.set("tokenizer.ggml.merges", Vec::from_iter(listed().iter().map(String::as_str)));
    }

    let marks_unknown = tokenizer.spelling != Spelling::ByteLevel && !is_gemma4;
    Ok(entries(tokenizer, rows, |id, text, usual| match usual {
        _ if marks_unknown && model.unk_token.as_deref() == Some(text) => UNKNOWN,
        // llama.cpp hides control tokens, and its parser of replies has to see these.
        _ if is_gemma4 && GEMMA4_SYNTAX.contains(&text) => USER_DEFINED,
        CONTROL => CONTROL,
        // Gemma lists its runs of spaces here, though only merges ever make them.
        USER_DEFINED if !(text.contains('▁') && scores[id as usize] != NEVER_MERGED) => {
            USER_DEFINED
        }
        _ => kind_of_piece(text).filter(|_| model.byte_fallback).unwrap_or(NORMAL),
    }))
}

/// The tokens that start and end a text, and the chat template.
fn describe_roles(tokenizer: &Tokenizer, tokens: &[String], metadata: &mut Metadata) -> Result<()> {
    let named =
        |variable: &str| tokenizer.library.token_to_id(tokenizer.chat().variables.get(variable)?);
    // GGUF closes a text with this one.
    let eos = tokenizer.closing().or(named("eos_token")).or(tokenizer.main_ends.first().copied());
    // These need naming, since readers know the others by their spellings.
    let unknown =
        |end: &Token| tokens.get(*end as usize).is_some_and(|text| !END_TOKENS.contains(&&**text));
    let others = tokenizer.main_ends.iter().copied().filter(|&end| Some(end) != eos);
    let mut others: Vec<_> = others.filter(unknown).collect();
    let id = |spelling: &str| tokenizer.library.token_to_id(spelling);
    let spelled = infill_tokens(Default::default(), id);
    if others.len() > 2 {
        let found_anyway = end_tokens(&[], &spelled, id);
        others.retain(|end| !found_anyway.contains(end));
    }
    let mut others = others.into_iter();
    let unspelled = (0..INFILL_ROLES.len()).filter(|&role| tokenizer.infill[role] != spelled[role]);
    let infill = unspelled.map(|role| (INFILL_ROLES[role].0[0], tokenizer.infill[role]));
    let ids = NAMED.map(|(name, variable)| (name, named(variable))).into_iter();
    let roles =
        [("bos", tokenizer.bos()), ("eos", eos), ("eot", others.next()), ("eom", others.next())];
    if others.next().is_some() {
        refuse!("GGUF has no way to say all {} of this model's end tokens", tokenizer.ends().len());
    }
    for (name, id) in ids.chain(roles).chain(infill) {
        if let Some(id) = id.map(|id| id as usize).filter(|&id| id < tokens.len()) {
            metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
    metadata.set("tokenizer.ggml.add_bos_token", tokenizer.bos().is_some());
    metadata.set("tokenizer.ggml.add_eos_token", tokenizer.closing().is_some());
    for (key, template) in
        TEMPLATES.into_iter().zip([&tokenizer.chat().template, &tokenizer.chat().tool_template])
    {
        template.iter().for_each(|template| metadata.set(key, template.as_str()));
    }
    Ok(())
}
