//! A model as it lies on disk: settings and tensors, whichever container they came in.

use std::path::{Path, PathBuf};

use rushlight_files::Extent;
use rushlight_plan::{Context, Dialect, Error, Result, refuse};
use serde_json::{Map, Value};

use crate::config::{Config, RopeOverrides};
use crate::file::gguf::{Gguf, Metadata};
use crate::file::{Container, llama2c, read_json, safetensors};
use crate::sentence::pooling;
use crate::tokenizer::Stored;
use crate::{ModelPlan, Recommended, SentenceSettings, Tensor, Tokenizer, arch};

/// The sampling options in `generation_config.json`, and after `general.sampling.` in GGUF.
const SAMPLING: [[&str; 2]; 4] =
    [["temperature", "temp"], ["top_k", "top_k"], ["top_p", "top_p"], ["min_p", "min_p"]];

/// An opened GGUF file, safetensors folder or llama2.c checkpoint. Opening reads headers only.
pub struct Checkpoint {
    pub(crate) config: Config,
    /// Every tensor, in the order of the files.
    pub tensors: Vec<Tensor>,
    /// The files that hold the tensors.
    pub files: Vec<Extent>,
    /// Where to take the tokenizer from, if not from the model itself.
    pub tokenizer: Option<PathBuf>,
    path: PathBuf,
    source: Source,
}

enum Source {
    Gguf(Metadata),
    Llama2c(Metadata),
    Folder(PathBuf),
}

impl Checkpoint {
    /// Opens a GGUF file or any part of a split one, a llama2.c checkpoint, or a folder with
    /// `config.json` and safetensors.
    pub fn open(path: &Path) -> Result<Self> {
        let like_gguf = |Gguf { metadata, tensors, files }, source: fn(Metadata) -> Source| {
            (Dialect::Gguf, metadata.settings(), tensors, files, source(metadata))
        };
        let (dialect, values, tensors, files, source) = match Container::of(path)? {
            Container::Gguf => like_gguf(Gguf::open(path)?, Source::Gguf),
            Container::Llama2c(file) => like_gguf(llama2c::read(&file)?, Source::Llama2c),
            Container::Folder(folder) => {
                let (values, files) = (read_config(folder)?, safetensors::files(folder)?);
                if folder != path && !files.iter().any(|file| file.path() == path) {
                    refuse!(
                        "{} is not among the weights of its folder; name the folder",
                        path.display()
                    );
                }
                let tensors = files.iter().map(safetensors::read).collect::<Result<Vec<_>>>()?;
                let source = Source::Folder(folder.to_owned());
                (Dialect::Transformers, values, tensors.concat(), files, source)
            }
        };
        let mut config = Config::new(dialect, values).map_err(|error| error.in_file(path))?;
        config.is_for_embeddings =
            matches!(&source, Source::Folder(folder) if folder.join(pooling::FILE).exists());
        Ok(Self { config, tensors, files, tokenizer: None, path: path.to_owned(), source })
    }

    /// Fails if a folder's `config.json` shows that its model can't be run. It needs no weights.
    pub fn check_config(folder: &Path) -> Result<()> {
        arch::check(&Config::new(Dialect::Transformers, read_config(folder)?)?)
    }

    /// Fails if any file of its tensors was written since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check_unchanged().context(file.path().display()))
    }

    /// Replaces some of the model's own settings for RoPE.
    pub fn override_rope(&mut self, overrides: RopeOverrides) {
        self.config.rope = overrides;
    }

    /// The architecture's name, such as `"llama"`.
    pub fn architecture(&self) -> &str {
        &self.config.architecture
    }

    /// GGUF's metadata or `config.json`, as JSON text.
    pub fn settings(&self) -> String {
        Value::Object(self.config.values.clone()).to_string()
    }

    /// Checks the settings and tensors against the architecture, and lays out its forward pass.
    pub fn plan(&self) -> Result<ModelPlan> {
        if self.config.values.get("general.type").is_some_and(|kind| kind == "adapter") {
            return Err(is_an_adapter(&self.path));
        }
        let plan = arch::plan(&self.config, &self.tensors);
        // A change to the file explains any other failure, so it is reported first.
        self.check_unchanged().and(plan.map_err(|error| error.in_file(&self.path)))
    }

    /// Builds the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.vocabulary()?.read()
    }

    pub(crate) fn vocabulary(&self) -> Result<Stored> {
        match (&self.source, self.tokenizer.as_deref()) {
            (Source::Llama2c(metadata), other) => Stored::of_llama2c(&self.path, metadata, other),
            (_, Some(other)) => Stored::find(other),
            (Source::Gguf(metadata), None) => Ok(Stored::Gguf(metadata.clone(), self.path.clone())),
            (Source::Folder(folder), None) => Ok(Stored::Json(folder.join("tokenizer.json"))),
        }
    }

    /// What it says besides its architecture and tokenizer, at least, in the terms of GGUF.
    pub(crate) fn about(&self) -> Result<Metadata> {
        if let Source::Gguf(metadata) | Source::Llama2c(metadata) = &self.source {
            return Ok(metadata.clone());
        }
        let mut metadata = Metadata::default();
        for ([_, name], value) in SAMPLING.into_iter().zip(self.sampling()?) {
            let key = &format!("general.sampling.{name}");
            match value {
                Some(count) if name == "top_k" => metadata.set(key, count as i32),
                Some(number) => metadata.set(key, number as f32),
                None => {}
            }
        }
        Ok(metadata)
    }

    /// The sampling that the model's authors recommend, filled up with the usual values.
    pub fn recommended(&self) -> Result<Recommended> {
        let ([temperature, top_k, top_p, min_p], usual) =
            (self.sampling()?, Recommended::default());
        Ok(Recommended {
            temperature: temperature.unwrap_or(usual.temperature),
            // Some write -1 for no limit, which saturates to our 0.
            top_k: top_k.map_or(usual.top_k, |k| k as usize),
            top_p: top_p.unwrap_or(usual.top_p),
            min_p: min_p.unwrap_or(usual.min_p),
        })
    }

    fn sampling(&self) -> Result<[Option<f64>; 4]> {
        let Source::Folder(folder) = &self.source else {
            let values = &self.config.values;
            return Ok(
                SAMPLING.map(|[_, name]| values.get(&format!("general.sampling.{name}"))?.as_f64())
            );
        };
        let values = read_json(&folder.join("generation_config.json"))?.unwrap_or_default();
        let mut numbers = SAMPLING.map(|[name, _]| values.get(name)?.as_f64());
        if values.get("do_sample") == Some(&Value::Bool(false)) {
            numbers[0] = Some(0.0);
        }
        Ok(numbers)
    }

    /// How it is meant to embed or rerank. `planned` is its own plan.
    pub fn sentence_settings(&self, planned: &ModelPlan) -> Result<SentenceSettings> {
        match &self.source {
            Source::Folder(folder) => SentenceSettings::of_folder(folder, &self.config, planned),
            _ => SentenceSettings::of_gguf(&self.config, planned),
        }
    }
}

fn read_config(folder: &Path) -> Result<Map<String, Value>> {
    match read_json(&folder.join("config.json"))? {
        Some(values) => Ok(values),
        None if folder.join("adapter_config.json").exists() => Err(is_an_adapter(folder)),
        None => refuse!(
            "{} has no config.json; for a GGUF model, name the file itself",
            folder.display()
        ),
    }
}

fn is_an_adapter(path: &Path) -> Error {
    let fix = "load the model that it was made for, and give this as lora=";
    Error::Load(format!("{} is an adapter; {fix}", path.display()))
}
