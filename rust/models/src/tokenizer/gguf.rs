//! Builds a tokenizer from GGUF metadata.

use rushlight_plan::{Context, Error, Result, Token, refuse};
use serde_json::Value;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};

use super::frame::Frame;
use super::gguf_encoders::{NORMALIZES_TO_NFC, from_phantom_space, read_unigram, read_word_piece};
use super::model::{Library, library_of};
use super::parts::check_memory;
use super::pieces::lone_byte;
use super::roles::INFILL_ROLES;
use super::unigram::{UNMATCHED, Unigram};
use super::{ChatFormat, END_TOKENS, GEMMA4_SYNTAX, Parts, Spelling, pre};
use crate::file::gguf::Metadata;

// Values of `tokenizer.ggml.token_type`.
pub(super) const NORMAL: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;
pub(super) const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// The most bytes in all the ways to cut SentencePiece's pieces in two, which its merges come from.
const MAX_CUT_BYTES: usize = 1 << 28;

pub(super) const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
/// llama.cpp has no such key, since it doesn't truncate.
pub(super) const TRUNCATION_SIDE: &str = "tokenizer.truncation_side";
pub(super) const TEMPLATES: [&str; 2] =
    ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"];
/// Tokens that templates know: in `tokenizer.ggml.*_token_id`, and as their variables.
pub(super) const NAMED: [(&str, &str); 4] = [
    ("bos", "bos_token"),
    ("eos", "eos_token"),
    ("unknown", "unk_token"),
    ("padding", "pad_token"),
];

/// The type of a SentencePiece token, if its spelling says.
pub(super) fn kind_of_piece(text: &str) -> Option<i32> {
    lone_byte(text).map(|_| BYTE)
}

pub(super) fn read(metadata: &Metadata) -> Result<Parts> {
    let value = |name: &str| metadata.values.get(&format!("tokenizer.ggml.{name}"));
    let [(tokens, token_bytes), (merges, merge_bytes)] =
        ["tokens", "merges"].map(|name| metadata.array_size(&format!("tokenizer.ggml.{name}")));
    check_memory(tokens + merges, token_bytes + merge_bytes)?;
    let mut tokens = strings(metadata, "tokenizer.ggml.tokens")?;
    let kinds = per_token(metadata, "tokenizer.ggml.token_type", tokens.len(), |kind| {
        Some(kind.as_i64()? as i32)
    })?;
    let mut kinds = kinds.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
    let model = value("model").and_then(Value::as_str).unwrap_or_default();
    // Some converters leave these unmarked.
    let is_control = |text: &str| {
        END_TOKENS.contains(&text) || model == "gemma4" && GEMMA4_SYNTAX.contains(&text)
    };
    let unmarked = tokens.iter().zip(&mut kinds).filter(|(text, _)| is_control(text));
    unmarked.for_each(|(_, kind)| *kind = CONTROL);
    if model == "bert" {
        let spelled =
            tokens.iter_mut().zip(&kinds).filter(|(_, kind)| ![UNKNOWN, CONTROL].contains(kind));
        spelled.for_each(|(text, _)| *text = from_phantom_space(text));
    }
    let id = |name: &str| match value(&format!("{name}_token_id")).map(|id| (id, id.as_u64())) {
        // Some converters write -1, signed or not, for no token.
        None | Some((_, None | Some(0xffff_ffff))) => Ok(None),
        Some((_, Some(id))) if id < tokens.len() as u64 => Ok(Some(id as Token)),
        Some(_) if name == "padding" => Ok(None),
        Some((id, _)) => {
            refuse!("tokenizer.ggml.{name}_token_id is {id}, but there are {} tokens", tokens.len())
        }
    };

    let flag = |name: &str| value(name).and_then(Value::as_bool);
    // GGUF's key is spelled so.
    let separator = || id("seperator");
    let pre = value("pre").and_then(Value::as_str);
    let mut wants_separator = false;

    let (mut library, spelling, wants_bos) = match model {
        "bert" => (read_word_piece(metadata, &tokens, id("unknown")?)?, Spelling::WordPiece, true),
        "t5" => {
            let model = unigram(metadata, &tokens, &kinds, id("unknown")?)?;
            let (library, prefix_space) = read_unigram(metadata, model)?;
            // Files of XLM-RoBERTa from before `add_sep_token` only name the token.
            wants_separator = true;
            (library, Spelling::SentencePiece { prefix_space }, false)
        }
        "gpt2" if !pre.is_some_and(|name| pre::OVER_CHARACTERS.contains(&name)) => {
            let family = pre::family(pre)?;
            wants_separator = family.adds_separator;
            (byte_level(metadata, &tokens, family)?, Spelling::ByteLevel, family.adds_bos)
        }
        "llama" => {
            let prefix_space = value("add_space_prefix").and_then(Value::as_bool).unwrap_or(true);
            (
                sentence_piece(metadata, &tokens, &kinds, prefix_space)?,
                Spelling::SentencePiece { prefix_space },
                true,
            )
        }
        "gemma4" | "gpt2" => {
            let vocabulary = vocabulary(&tokens);
            let merges = listed_merges(metadata, &vocabulary)?;
            let mut library =
                byte_fallback_bpe(metadata, (&tokens, &kinds), (vocabulary, merges), false)?;
            let prefix_space = pre == Some(pre::MMBERT);
            if prefix_space {
                library.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::Always, true)));
            }
            (library, Spelling::SentencePiece { prefix_space }, true)
        }
        other => refuse!(
            "tokenizer.ggml.model is {other:?}, but only \"gpt2\" (byte-level BPE), \"llama\" (SentencePiece), \"gemma4\", \"bert\" (WordPiece) and \"t5\" (Unigram) are supported"
        ),
    };
    let added = tokens
        .iter()
        .zip(kinds)
        .filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
    // Phi-3's tokens swallow the whitespace after them, which GGUF has no way to say.
    let is_phi3 = metadata.values.get("general.architecture").is_some_and(|name| name == "phi3");
    let strips = |text: &str| {
        is_phi3
            && spelling != Spelling::ByteLevel
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&text)
    };
    let added = added.map(|(text, kind)| {
        AddedToken::from(text, kind != USER_DEFINED).normalized(false).rstrip(strips(text))
    });
    library.add_tokens(added).context("the added tokens")?;

    let [template, tool_template] =
        TEMPLATES.map(|key| Some(metadata.values.get(key)?.as_str()?.to_owned()));
    let mut chat = ChatFormat { template, tool_template, ..ChatFormat::default() };
    for (name, variable) in NAMED {
        chat.variables
            .extend(id(name)?.map(|id| (variable.to_owned(), tokens[id as usize].clone())));
    }
    let mut frame = if model == "bert" {
        // llama.cpp adds these two whatever the flags say.
        let opening = id("bos")?.or(id("cls")?).or(library.token_to_id("[CLS]"));
        let closing = separator()?.or(library.token_to_id("[SEP]")).or(id("eos")?);
        if opening.is_none() || closing.is_none() {
            refuse!("tokenizer.ggml.bos_token_id or tokenizer.ggml.seperator_token_id is missing");
        }
        Frame::around(opening, closing, None).with_types(true)
    } else {
        let bos = id("bos")?.filter(|_| flag("add_bos_token").unwrap_or(wants_bos));
        let closing = id("eos")?.filter(|_| flag("add_eos_token").unwrap_or(model == "t5"));
        let separates = flag("add_sep_token").unwrap_or(wants_separator);
        Frame::around(bos, closing, if separates { separator()? } else { None })
    };
    frame.truncates_left = metadata.values.get(TRUNCATION_SIDE).is_some_and(|side| side == "left");
    let ends = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect();
    // A role whose id is out of range is left to be found by its spelling.
    let infill = INFILL_ROLES.map(|(names, _)| names.iter().find_map(|name| id(name).ok()?));
    Ok(Parts { library, spellings: tokens, spelling, frame, ends, infill, chat })
}

fn strings(metadata: &Metadata, key: &str) -> Result<Vec<String>> {
    let text = |value| if let Value::String(text) = value { Some(text) } else { None };
    metadata.array(key, text)?.ok_or_else(|| Error::Load(format!("{key} is missing")))
}

fn per_token<T>(
    metadata: &Metadata,
    key: &str,
    count: usize,
    convert: fn(Value) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    match metadata.array(key, convert)? {
        Some(values) if values.len() != count => {
            refuse!("{key} has {} elements for {count} tokens", values.len())
        }
        values => Ok(values),
    }
}

fn vocabulary(tokens: &[String]) -> Vocab {
    tokens.iter().cloned().zip(0..).collect()
}

fn listed_merges(metadata: &Metadata, vocabulary: &Vocab) -> Result<Merges> {
    let pair = |mut merge: String| {
        // The space to cut at is never the first character.
        let Some((at, _)) = merge.match_indices(' ').find(|&(at, _)| at > 0) else {
            refuse!("tokenizer.ggml.merges holds {merge:?}, which is not a pair");
        };
        let right = merge.split_off(at + 1);
        merge.pop();
        if !vocabulary.contains_key(&[merge.as_str(), &right].concat()) {
            refuse!("tokenizer.ggml.merges joins {merge:?} and {right:?}, but that is not a token");
        }
        Ok((merge, right))
    };
    strings(metadata, "tokenizer.ggml.merges")?.into_iter().map(pair).collect()
}

fn byte_level(metadata: &Metadata, tokens: &[String], family: &pre::Family) -> Result<Library> {
    let vocabulary = vocabulary(tokens);
    let merges = listed_merges(metadata, &vocabulary)?;
    let model =
        BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(family.whole_words_first);
    let mut library = library_of(model.cache_capacity(0).build().context("tokenizer.ggml.merges")?);
    let declared = metadata.values.get(NORMALIZES_TO_NFC).and_then(Value::as_bool);
    library
        .with_normalizer(declared.unwrap_or(family.composes).then_some(NFC))
        .context("the normalizer")?;
    library.with_pre_tokenizer(Some(family.pre_tokenizer()?));
    Ok(library)
}

fn unigram(
    metadata: &Metadata,
    tokens: &[String],
    kinds: &[i32],
    unknown: Option<Token>,
) -> Result<Unigram> {
    let scores = per_token(metadata, "tokenizer.ggml.scores", tokens.len(), |it| it.as_f64())?;
    let Some(scores) = scores else { refuse!("tokenizer.ggml.scores is missing") };
    let piece = |id: usize| {
        (
            tokens[id].clone(),
            if matches!(kinds[id], NORMAL | USER_DEFINED) { scores[id] } else { UNMATCHED },
        )
    };
    let unknown = unknown.or(kinds.iter().position(|&kind| kind == UNKNOWN).map(|id| id as Token));
    Unigram::new(&Vec::from_iter((0..tokens.len()).map(piece)), unknown, false)
}

/// SentencePiece joins the neighbours that make the piece with the highest score. As BPE, that is
/// a merge for each way to cut a piece into two others, ranked by the piece's score.
fn sentence_piece(
    metadata: &Metadata,
    tokens: &[String],
    kinds: &[i32],
    prefix_space: bool,
) -> Result<Library> {
    let scores =
        per_token(metadata, "tokenizer.ggml.scores", tokens.len(), |score| score.as_f64())?;
    let scores = scores.unwrap_or_else(|| vec![0.0; tokens.len()]);
    let vocabulary = vocabulary(tokens);
    let mut ranked: Vec<_> = (0..tokens.len()).filter(|&id| kinds[id] == NORMAL).collect();
    // Runs of spaces all have one score. The leftmost pair wins a tie, so a run grows from its
    // start, and ranking longer pieces first has that effect.
    ranked.sort_by(|&a, &b| {
        scores[b].total_cmp(&scores[a]).then(tokens[b].len().cmp(&tokens[a].len()))
    });
    let cut_bytes = |&id: &usize| tokens[id].chars().count().saturating_mul(tokens[id].len());
    if ranked.iter().map(cut_bytes).fold(0, usize::saturating_add) > MAX_CUT_BYTES {
        refuse!(
            "tokenizer.ggml.tokens has pieces so long that the ways to cut them in two are beyond \
             the limit of {MAX_CUT_BYTES} bytes"
        );
    }
    let mut pairs = Vec::new();
    for text in ranked.into_iter().map(|id| &tokens[id]) {
        for (at, _) in text.char_indices().rev().filter(|&(at, _)| at > 0) {
            let (left, right) = text.split_at(at);
            if vocabulary.contains_key(left) && vocabulary.contains_key(right) {
                pairs.try_reserve(1)?;
                pairs.push((left, right));
            }
        }
    }
    // Each merge is held only once, until the library has turned it into ids.
    let bytes: usize = pairs.iter().map(|(left, right)| left.len() + right.len()).sum();
    check_memory(tokens.len() + pairs.len(), bytes / 4)?;
    let merges = pairs.into_iter().map(|(left, right)| (left.into(), right.into())).collect();
    byte_fallback_bpe(metadata, (tokens, kinds), (vocabulary, merges), prefix_space)
}

/// BPE over characters, with `▁` for a space and a token for each byte of an unknown character.
fn byte_fallback_bpe(
    metadata: &Metadata,
    (tokens, kinds): (&[String], &[i32]),
    (vocabulary, merges): (Vocab, Merges),
    prefix_space: bool,
) -> Result<Library> {
    let mut model =
        BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = kinds.iter().position(|&kind| kind == UNKNOWN) {
        model = model.unk_token(tokens[unknown].clone());
    }
    let mut library = library_of(model.cache_capacity(0).build().context("tokenizer.ggml.tokens")?);
    if prefix_space && metadata.values.get(PREPEND_SCHEME).is_some_and(|scheme| scheme == "first") {
        library.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::First, false)));
        return Ok(library);
    }
    let prefix = prefix_space.then(|| Prepend::new("▁".into()).into());
    let spaces = Replace::new(" ", "▁").context("the normalizer")?.into();
    library
        .with_normalizer(Some(Sequence::new(prefix.into_iter().chain([spaces]).collect())))
        .context("the normalizer")?;
    Ok(library)
}
