//! A model as it lies on disk: settings and tensors, whichever container they came in.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::config::{Config, Dialect};
use crate::error::{Context, refuse};
use crate::file::gguf::Gguf;
use crate::file::{read_json, safetensors};
use crate::{Plan, Recommended, Result, Tensor, Tokenizer, arch};

/// An opened GGUF file or safetensors folder. Opening reads headers only.
pub struct Checkpoint {
    pub(crate) config: Config,
    /// Every tensor, in the order of the files.
    pub tensors: Vec<Tensor>,
    /// The files that hold the tensors.
    pub files: Vec<PathBuf>,
    path: PathBuf,
    source: Source,
}

enum Source {
    Gguf(crate::file::gguf::Metadata),
    Folder(PathBuf),
}

/// The folder that `path` is or lies in, if it means a Hugging Face model and not a GGUF file.
pub(crate) fn model_folder(path: &Path) -> Result<Option<&Path>> {
    if fs::metadata(path).context(path.display())?.is_dir() {
        return Ok(Some(path));
    }
    let in_folder =
        path.extension().is_some_and(|ending| ending == "safetensors" || ending == "json");
    Ok(path.parent().filter(|_| in_folder))
}

impl Checkpoint {
    /// Opens a GGUF file, any part of a split one, or a folder with `config.json` and safetensors.
    pub fn open(path: &Path) -> Result<Self> {
        let (dialect, values, tensors, files, source) = match model_folder(path)? {
            None => {
                let Gguf { metadata, tensors, files } = Gguf::open(path)?;
                (Dialect::Gguf, metadata.settings(), tensors, files, Source::Gguf(metadata))
            }
            Some(folder) => {
                let Some(values) = read_json(&folder.join("config.json"))? else {
                    refuse!(
                        "{} has no config.json; for a GGUF model, name the file itself",
                        folder.display()
                    );
                };
                let files = safetensors::files(folder)?;
                if folder != path && !files.iter().any(|file| file == path) {
                    refuse!(
                        "{} is not among the weights of its folder; name the folder",
                        path.display()
                    );
                }
                let tensors =
                    files.iter().map(|file| safetensors::read(file)).collect::<Result<Vec<_>>>()?;
                (
                    Dialect::Transformers,
                    values,
                    tensors.concat(),
                    files,
                    Source::Folder(folder.to_owned()),
                )
            }
        };
        let config = Config::new(dialect, values).map_err(|error| error.in_file(path))?;
        Ok(Self { config, tensors, files, path: path.to_owned(), source })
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
    pub fn plan(&self) -> Result<Plan> {
        arch::plan(&self.config, &self.tensors).map_err(|error| error.in_file(&self.path))
    }

    /// Builds the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.source {
            Source::Gguf(metadata) => {
                Tokenizer::from_gguf(metadata).map_err(|error| error.in_file(&self.path))
            }
            Source::Folder(folder) => Tokenizer::from_file(&folder.join("tokenizer.json")),
        }
    }

    /// The sampling that the model's authors recommend, filled up with the usual values.
    pub(crate) fn recommended(&self) -> Result<Recommended> {
        let generation;
        let (values, prefix, temperature) = match &self.source {
            Source::Gguf(metadata) => (&metadata.values, "general.sampling.", "temp"),
            Source::Folder(folder) => {
                generation = read_json(&folder.join("generation_config.json"))?.unwrap_or_default();
                (&generation, "", "temperature")
            }
        };
        let number = |name: &str| values.get(&format!("{prefix}{name}")).and_then(Value::as_f64);
        let greedy = values.get("do_sample") == Some(&Value::Bool(false));
        let usual = Recommended::default();
        Ok(Recommended {
            temperature: if greedy {
                0.0
            } else {
                number(temperature).unwrap_or(usual.temperature)
            },
            // Some write -1 for no limit, which saturates to our 0.
            top_k: number("top_k").map_or(usual.top_k, |k| k as usize),
            top_p: number("top_p").unwrap_or(usual.top_p),
            min_p: number("min_p").unwrap_or(usual.min_p),
        })
    }
}
