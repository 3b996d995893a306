//! What a checkpoint says about embedding and reranking, beyond its forward pass.
//!
//! A folder says it in sentence-transformers' files. GGUF has a key for the pooling alone, so a file
//! that Rushlight writes keeps the other settings as JSON under a key of its own.

mod modules;
pub(crate) mod pooling;
mod transformer;

use std::collections::BTreeMap;
use std::path::Path;

use rushlight_plan::{Context, Head, Result, Token, refuse};
use serde_json::{Map, Value};

use self::modules::{Modules, picked};
use self::transformer::{check_transformer, max_length};
use crate::ModelPlan;
use crate::config::{Config, Key};
use crate::file::gguf::Metadata;
use crate::file::read_json;

const GGUF_KEY: &str = "rushlight.sentence_transformers";
/// GGUF's name for the pooling of a reranker.
const RANK: &str = "rank";

/// How a model is meant to embed texts, or to score pairs of them.
#[derive(Clone, Debug, Default)]
pub struct SentenceSettings {
    /// A mode's name, several joined by `+`, or `rank` for a reranker.
    pub pooling: Option<String>,
    /// Whether the tokens of a prompt are pooled too.
    pub include_prompt: bool,
    /// What turns a pooled vector into an embedding, short of normalizing it.
    pub embedding_head: Head,
    /// Whether that has a length of 1, if the files say.
    pub normalize: Option<bool>,
    /// How many of its values are kept, if not all.
    pub dimensions: Option<usize>,
    /// Whether texts are put in lower case before they are tokenized.
    pub lowercase: bool,
    /// The most tokens of a text.
    pub max_length: Option<usize>,
    /// Texts to put before those that are embedded, by name.
    pub prompts: BTreeMap<String, String>,
    /// The one of them that is used unless another is asked for.
    pub default_prompt: Option<String>,
    /// How a reranker with a classifier pools, before its `scoring_head`.
    pub scoring_pooling: Option<String>,
    /// For a reranker without one, the token that means "relevant", and any that means the opposite.
    pub answer_tokens: Vec<Token>,
    /// What turns the pooled vector, or else the difference of those tokens' logits, into a score.
    pub scoring_head: Head,
    /// Why a decoder's files can't be followed, in which case the other fields are defaults.
    pub problem: Option<String>,
    /// The settings under sentence-transformers' names.
    stated: Map<String, Value>,
    has_module_layers: bool,
}

impl SentenceSettings {
    /// Those of a model whose files can't be followed, for this reason.
    pub fn unusable(problem: String) -> Self {
        Self { include_prompt: true, problem: Some(problem), ..Self::default() }
    }

    pub(crate) fn of_folder(folder: &Path, config: &Config, planned: &ModelPlan) -> Result<Self> {
        let file = |name: &str| read_json(&folder.join(name)).map(Option::unwrap_or_default);
        let Modules { pooling, head, settings: mut stated, .. } = Modules::read(folder)?;

        // A cross-encoder's activation has been kept in three places, of which the last wins.
        for key in ["sbert_ce_default_activation_function", "sentence_transformers.activation_fn"] {
            stated.extend(config.get(Key("", key)).map(|it| ("activation_fn".into(), it.clone())));
        }
        let model = file("config_sentence_transformers.json")?;
        let keys =
            ["prompts", "default_prompt_name", "truncate_dim", "activation_fn", "model_type"];
        stated.extend(picked(&model, &keys));

        if planned.plan.encoder.is_some() {
            // A tokenizer with no limit has 1e30 here.
            let limit =
                file("tokenizer_config.json")?.get("model_max_length").and_then(Value::as_u64);
            let limit = limit.filter(|&it| (1..planned.plan.sizes.context as u64).contains(&it));
            stated.extend(limit.map(|limit| ("max_seq_length".into(), limit.into())));
        }
        let transformer = Config::of_json(file("sentence_bert_config.json")?);
        check_transformer(&transformer, stated.contains_key("true_token_id"))?;
        stated.extend(picked(&transformer.values, &["do_lower_case"]));
        stated.extend(max_length(&transformer)?.map(|it| ("max_seq_length".into(), it.into())));
        Self::new(stated, pooling, head, planned)
    }

    pub(crate) fn of_gguf(config: &Config, planned: &ModelPlan) -> Result<Self> {
        let text = config.values.get(GGUF_KEY).and_then(Value::as_str).unwrap_or("{}");
        let stated =
            serde_json::from_str(text).context(format_args!("{GGUF_KEY} is not an object"))?;
        Self::new(stated, pooling::of_gguf(config), Head::default(), planned)
    }

    fn new(
        stated: Map<String, Value>,
        pooling: Option<String>,
        head: Head,
        planned: &ModelPlan,
    ) -> Result<Self> {
        let config = Config::of_json(stated);
        let key = |name| Key("", name);
        let mut prompts = BTreeMap::new();
        for (name, prompt) in config.object(key("prompts"))?.into_iter().flatten() {
            let Some(text) = prompt.as_str().or(prompt.is_null().then_some("")) else {
                refuse!("the prompt {name:?} is {prompt}, but must be a string");
            };
            prompts.insert(name.clone(), text.to_owned());
        }
        let default_prompt = match config.text(key("default_prompt_name"))? {
            // sentence-transformers gives every model these two, empty unless its files have them.
            Some(name @ ("query" | "document")) => prompts.get(name).cloned(),
            Some(name) if !prompts.contains_key(name) => {
                refuse!("default_prompt_name is {name:?}, but there is no such prompt")
            }
            name => name.map(|name| prompts[name].clone()),
        };
        let answers = [config.count(key("true_token_id"))?, config.count(key("false_token_id"))?];
        let mut settings = Self {
            pooling,
            include_prompt: config.flag(key("include_prompt"))?.unwrap_or(true),
            normalize: config.flag(key("normalize"))?,
            dimensions: config.size(key("truncate_dim"))?,
            lowercase: config.flag(key("do_lower_case"))?.unwrap_or(false),
            max_length: config.size(key("max_seq_length"))?,
            prompts,
            default_prompt,
            answer_tokens: answers.into_iter().map_while(|id| Some(id? as Token)).collect(),
            has_module_layers: !head.0.is_empty(),
            ..Self::default()
        };

        let is_cross_encoder = config.text(key("model_type"))? == Some("CrossEncoder");
        if let Some(classifier) = &planned.classifier {
            settings.scoring_pooling = Some(classifier.pooling.name().into());
            settings.scoring_head = classifier.head.clone();
            settings.pooling = Some(RANK.into());
        } else if is_cross_encoder && settings.pooling.is_some() && settings.has_module_layers {
            settings.scoring_pooling = settings.pooling.replace(RANK.into());
            settings.scoring_head = head;
        } else {
            settings.embedding_head = head;
        }
        let activation = config.text(key("activation_fn"))?.unwrap_or("torch.nn.Sigmoid");
        settings.scoring_head.0.extend(modules::activation(activation)?);
        Ok(Self { stated: config.values, ..settings })
    }

    /// Says all of it in a GGUF file of this `architecture`, or fails if that can't be done.
    pub(crate) fn state(&self, architecture: &str, metadata: &mut Metadata) -> Result<()> {
        if self.has_module_layers {
            refuse!(
                "GGUF has no way to say this model's layers after the pooling; run it as it is, \
                 with quantize="
            );
        }
        if let Some(mode) = &self.pooling {
            metadata.set(&format!("{architecture}.pooling_type"), pooling::gguf_number(mode)?);
        }
        if !self.stated.is_empty() {
            metadata.set(GGUF_KEY, &*Value::Object(self.stated.clone()).to_string());
        }
        Ok(())
    }
}
