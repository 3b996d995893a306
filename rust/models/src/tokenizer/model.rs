//! The step from a word to its tokens: one of the `tokenizers` library's models, or our Unigram.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rushlight_plan::Token;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, from_value};
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::UnigramTrainer;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use super::unigram::Unigram;

/// The library's tokenizer, around a [`WordModel`].
pub(super) type Library = TokenizerImpl<
    WordModel,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

#[allow(clippy::large_enum_variant)] // A tokenizer has one.
pub(super) enum WordModel {
    Library(ModelWrapper),
    Unigram(Unigram),
}

/// A tokenizer that has one of the library's models, and no other step yet.
pub(super) fn library_of(model: impl Into<ModelWrapper>) -> Library {
    Library::new(WordModel::Library(model.into()))
}

impl Model for WordModel {
    type Trainer = UnigramTrainer;

    /// Of Unigram's tokens, only the ids are filled in.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<tokenizers::Token>> {
        match self {
            Self::Library(model) => model.tokenize(word),
            Self::Unigram(model) => {
                let mut tokens = Vec::new();
                model.encode(word, &mut |id| {
                    tokens.push(tokenizers::Token::new(id, String::new(), (0, 0)));
                    Ok(())
                })?;
                Ok(tokens)
            }
        }
    }

    fn token_to_id(&self, spelling: &str) -> Option<Token> {
        match self {
            Self::Library(model) => model.token_to_id(spelling),
            Self::Unigram(model) => model.id(spelling),
        }
    }

    fn id_to_token(&self, id: Token) -> Option<String> {
        match self {
            Self::Library(model) => model.id_to_token(id),
            Self::Unigram(model) => model.spelling(id).map(str::to_owned),
        }
    }

    fn get_vocab(&self) -> HashMap<String, Token> {
        match self {
            Self::Library(model) => model.get_vocab(),
            Self::Unigram(model) => (0..model.len() as Token)
                .filter_map(|id| Some((self.id_to_token(id)?, id)))
                .collect(),
        }
    }

    fn get_vocab_size(&self) -> usize {
        match self {
            Self::Library(model) => model.get_vocab_size(),
            Self::Unigram(model) => model.len(),
        }
    }

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("a tokenizer is written only to GGUF".into())
    }

    fn get_trainer(&self) -> UnigramTrainer {
        UnigramTrainer::default()
    }
}

/// The `vocab` of a model in `tokenizer.json`. Old files don't name the model's type.
enum Entries {
    /// Unigram's list of spellings and scores.
    Scored(Vec<(String, f64)>),
    /// Any other model's map from spellings to ids.
    Numbered(Value),
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's `untagged` would first copy the vocabulary into a tree of its own.
        struct ListOrMap;
        impl<'de> Visitor<'de> for ListOrMap {
            type Value = Entries;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a vocabulary")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Entries, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Entries::Scored)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Entries, A::Error> {
                Value::deserialize(MapAccessDeserializer::new(map)).map(Entries::Numbered)
            }
        }
        deserializer.deserialize_any(ListOrMap)
    }
}

#[derive(Deserialize)]
struct Fields {
    vocab: Entries,
    merges: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Fields {
    fn build(self) -> tokenizers::Result<WordModel> {
        let Self { vocab, merges, mut others } = self;
        let may_be = |kind: &str| others.get("type").is_none_or(|it| it == kind);
        let (may_be_unigram, may_be_bpe) = (may_be("Unigram"), may_be("BPE"));
        let vocab = match vocab {
            Entries::Numbered(vocab) => vocab,
            Entries::Scored(_) if !may_be_unigram => {
                return Err("only a Unigram model's vocab is a list".into());
            }
            Entries::Scored(pieces) => {
                let unknown = from_value(others.remove("unk_id").unwrap_or_default())?;
                let byte_fallback = others.get("byte_fallback").is_some_and(|it| it == true);
                return Ok(WordModel::Unigram(Unigram::new(&pieces, unknown, byte_fallback)?));
            }
        };
        others.insert("vocab".into(), vocab);
        let Some(merges) = merges.filter(|_| may_be_bpe) else {
            return Ok(WordModel::Library(from_value(others.into())?));
        };
        others.insert("merges".into(), merges);
        // The library reads this field only from text.
        others.remove("type");
        let mut model: BPE = from_value(others.into())?;
        // The library's cache lives in each calling thread, and outlives the tokenizer.
        model.resize_cache(0);
        model.dropout = None;
        Ok(WordModel::Library(model.into()))
    }
}

impl<'de> Deserialize<'de> for WordModel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.build().map_err(de::Error::custom)
    }
}
