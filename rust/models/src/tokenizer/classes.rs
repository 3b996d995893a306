//! What transformers' tokenizer classes for encoders do beyond their `tokenizer.json`, and how they
//! build a tokenizer in an old repository that has only `vocab.txt`, or `vocab.json` and `merges.txt`.

use std::path::Path;

use rushlight_plan::{Context, Result, Token, refuse};
use serde_json::{Map, Value};
use tokenizers::decoders::wordpiece::WordPiece as WordPieceDecoder;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::{AddedToken, Model, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::model::{Library, WordModel, library_of};
use super::normalize::flattened;
use crate::file::{read_json, read_text};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bert,
    Roberta,
    XlmRoberta,
    Gpt2,
}

/// A tokenizer class, with the settings that it is given.
pub(super) struct Class<'a> {
    /// `None` for a class that follows `tokenizer.json` as it is written.
    kind: Option<Kind>,
    /// `tokenizer_class`, or else the model's type.
    name: &'a str,
    settings: &'a Map<String, Value>,
}

impl<'a> Class<'a> {
    pub fn new(settings: &'a Map<String, Value>, config: &'a Map<String, Value>) -> Self {
        let names = [
            settings.get("tokenizer_class"),
            config.get("tokenizer_class"),
            config.get("model_type"),
        ];
        let name = names.into_iter().flatten().find_map(Value::as_str).unwrap_or_default();
        let kind = match name.strip_suffix("Fast").unwrap_or(name) {
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" => Some(Kind::Bert),
            "bert" | "distilbert" | "electra" | "nomic_bert" => Some(Kind::Bert),
            "RobertaTokenizer" | "roberta" => Some(Kind::Roberta),
            "XLMRobertaTokenizer" | "xlm-roberta" => Some(Kind::XlmRoberta),
            "GPT2Tokenizer" | "gpt2" => Some(Kind::Gpt2),
            _ => None,
        };
        Self { kind, name, settings }
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        match self.settings.get(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Bool(flag)) => Ok(Some(*flag)),
            Some(other) => refuse!("{name} is {other} in tokenizer_config.json, not true or false"),
        }
    }

    /// The spelling of the special token for a role such as `cls`.
    fn spelling(&self, role: &str) -> Option<&str> {
        let named = self.settings.get(&format!("{role}_token"));
        let named = named.and_then(|it| it.get("content").unwrap_or(it).as_str());
        named.or(match (self.kind?, role) {
            (Kind::Bert, "unk") => Some("[UNK]"),
            (Kind::Bert, "cls") => Some("[CLS]"),
            (Kind::Bert, "sep") => Some("[SEP]"),
            (Kind::Bert, "pad") => Some("[PAD]"),
            (Kind::Bert, "mask") => Some("[MASK]"),
            (Kind::Gpt2, "eos") => Some("<|endoftext|>"),
            (Kind::Bert | Kind::Gpt2, _) => None,
            (_, "unk") => Some("<unk>"),
            (_, "cls" | "bos") => Some("<s>"),
            (_, "sep" | "eos") => Some("</s>"),
            (_, "pad") => Some("<pad>"),
            (_, "mask") => Some("<mask>"),
            _ => None,
        })
    }

    /// Builds the tokenizer of the older files in `folder`, if they are there.
    pub fn read_old_files(&self, folder: &Path) -> Result<Option<Library>> {
        let text = |name: &str| read_text(&folder.join(name));
        let mut library = if let Some(lines) = text("vocab.txt")? {
            if self.kind != Some(Kind::Bert) {
                refuse!(
                    "{} has vocab.txt and no tokenizer.json, which is enough only for BertTokenizer, \
                     but its tokenizer_class or model_type is {:?}",
                    folder.display(),
                    self.name
                );
            }
            let vocabulary = lines.lines().map(|line| line.trim_end().to_owned()).zip(0..);
            word_piece(vocabulary.collect(), self.spelling("unk").unwrap_or_default())?
        } else if matches!(self.kind, Some(Kind::Roberta | Kind::Gpt2))
            && let (Some(vocabulary), Some(merges)) = (text("vocab.json")?, text("merges.txt")?)
        {
            let prefix_space = self.flag("add_prefix_space")?.unwrap_or(false);
            byte_level(&vocabulary, &merges, prefix_space).map_err(|it| it.in_file(folder))?
        } else {
            return Ok(None);
        };
        let listed = self.settings.get("added_tokens_decoder").is_some();
        let added = read_json(&folder.join("added_tokens.json"))?.filter(|_| !listed);
        let mut added = Vec::from_iter(added.unwrap_or_default());
        added.sort_by_key(|(_, id)| id.as_u64());
        let more = self.settings.get("additional_special_tokens").and_then(Value::as_array);
        let is_special = |text: &str| more.is_some_and(|all| all.iter().any(|it| it == text));
        let added = added.iter().map(|(text, _)| AddedToken::from(text, is_special(text)));
        library.add_tokens(added).context("can't add the tokens of added_tokens.json")?;
        self.mark_special_tokens(&mut library)?;
        Ok(Some(library))
    }

    fn mark_special_tokens(&self, library: &mut Library) -> Result<()> {
        let roles = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].into_iter();
        let is_unmarked = |text: &&str| {
            library.token_to_id(text).is_some()
                && !library.get_added_vocabulary().is_special_token(text)
        };
        let unmarked = roles.filter_map(|role| self.spelling(role)).filter(is_unmarked);
        let unmarked: Vec<_> = unmarked.map(|text| AddedToken::from(text, true)).collect();
        library.add_tokens(unmarked).context("can't mark the control tokens").map(drop)
    }

    /// Replaces the steps that the class builds from its settings, whatever `tokenizer.json` has.
    pub fn apply(&self, library: &mut Library) -> Result<()> {
        use {ModelWrapper as Of, WordModel as Is};
        match (self.kind, library.get_model()) {
            (Some(Kind::Bert), Is::Library(Of::WordPiece(_))) => {
                let normalizer = BertNormalizer::new(
                    true,
                    self.flag("tokenize_chinese_chars")?.unwrap_or(true),
                    self.flag("strip_accents")?,
                    self.flag("do_lower_case")?.unwrap_or(true),
                );
                library.with_normalizer(Some(normalizer)).context("the normalizer")?;
                library.with_pre_tokenizer(Some(BertPreTokenizer));
                let [sep, cls] = [self.token(library, "sep")?, self.token(library, "cls")?];
                library.with_post_processor(Some(BertProcessing::new(sep, cls)));
            }
            (Some(Kind::Roberta), Is::Library(Of::BPE(_)))
                if matches!(
                    library.get_pre_tokenizer(),
                    Some(PreTokenizerWrapper::ByteLevel(_))
                ) =>
            {
                let prefix_space = self.flag("add_prefix_space")?.unwrap_or(false);
                library.with_pre_tokenizer(Some(ByteLevel::new(prefix_space, true, true)));
                let [sep, cls] = [self.token(library, "sep")?, self.token(library, "cls")?];
                library.with_post_processor(Some(RobertaProcessing::new(sep, cls)));
            }
            (Some(Kind::XlmRoberta), Is::Unigram(_)) => {
                let is_charsmap = |it: &&_| matches!(it, NormalizerWrapper::Precompiled(_));
                let charsmap = flattened(library.get_normalizer()).into_iter().find(is_charsmap);
                library.with_normalizer(charsmap.cloned()).context("the normalizer")?;
                let prefix_space = self.flag("add_prefix_space")?.unwrap_or(true);
                library.with_pre_tokenizer(Some(words_with_metaspace(prefix_space)));
                let [eos, bos] = [self.token(library, "eos")?, self.token(library, "bos")?];
                library.with_post_processor(Some(RobertaProcessing::new(eos, bos)));
            }
            _ => return Ok(()),
        }
        self.mark_special_tokens(library)
    }

    fn token(&self, library: &Library, role: &str) -> Result<(String, Token)> {
        let spelling = self.spelling(role).unwrap_or_default();
        match library.token_to_id(spelling) {
            Some(id) => Ok((spelling.to_owned(), id)),
            None => refuse!("the tokenizer's {role}_token, {spelling:?}, is not in its vocabulary"),
        }
    }
}

/// BERT's model and its way of cutting words, without a normalizer.
pub(super) fn word_piece(vocabulary: Vocab, unknown: &str) -> Result<Library> {
    let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown.to_owned());
    let model = model.build().context("the vocabulary")?;
    if model.token_to_id(unknown).is_none() {
        refuse!("the tokenizer's unk_token, {unknown:?}, is not in its vocabulary");
    }
    let mut library = library_of(model);
    library.with_pre_tokenizer(Some(BertPreTokenizer));
    library.with_decoder(Some(WordPieceDecoder::default()));
    Ok(library)
}

/// Cuts a text at whitespace, and with `prefix_space` starts each word with `▁`.
pub(super) fn words_with_metaspace(prefix_space: bool) -> Sequence {
    let scheme = if prefix_space { PrependScheme::Always } else { PrependScheme::Never };
    Sequence::new(vec![WhitespaceSplit.into(), Metaspace::new('▁', scheme, true).into()])
}

fn byte_level(vocabulary: &str, merges: &str, prefix_space: bool) -> Result<Library> {
    let vocabulary: Vocab = serde_json::from_str(vocabulary).context("vocab.json")?;
    let pair = |line: &str| match line.split_once(' ') {
        Some((left, right)) if vocabulary.contains_key(&[left, right].concat()) => {
            Ok((left.to_owned(), right.to_owned()))
        }
        _ => refuse!("merges.txt holds {line:?}, which is not a pair that makes a token"),
    };
    let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges = lines.map(pair).collect::<Result<_>>()?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).cache_capacity(0);
    let mut library = library_of(model.build().context("merges.txt")?);
    library.with_pre_tokenizer(Some(ByteLevel::new(prefix_space, true, true)));
    library.with_decoder(Some(ByteLevel::default()));
    Ok(library)
}
