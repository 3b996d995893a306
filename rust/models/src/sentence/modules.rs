//! sentence-transformers' `modules.json`: the steps that follow the transformer, each in a folder.

use std::path::{Component, Path, PathBuf};

use rushlight_kernels::{Activation, LayerNorm};
use rushlight_plan::{Context, Head, HeadLayer, Result, refuse};
use serde_json::{Map, Value};

use super::pooling;
use crate::config::{Config, Key};
use crate::file::{open_model_file, read_json, read_text, safetensors};

const MAX_MODULES: usize = 64;
/// For all the weights of a head, which are held in F32.
const MAX_HEAD_VALUES: usize = 1 << 28;

/// What the modules of a folder come to.
#[derive(Default)]
pub(super) struct Modules {
    pub pooling: Option<String>,
    /// The layers after the pooling, without a last `Normalize`.
    pub head: Head,
    /// `include_prompt`, `normalize`, `true_token_id` and `false_token_id`, as far as they are said.
    pub settings: Map<String, Value>,
    head_values: usize,
}

impl Modules {
    pub fn read(folder: &Path) -> Result<Self> {
        let (mut modules, path) = (Self::default(), folder.join("modules.json"));
        let Some(text) = read_text(&path)? else {
            modules.add_pooling(&read_json(&folder.join(pooling::FILE))?.unwrap_or_default());
            return Ok(modules);
        };
        let listed: Vec<Map<String, Value>> = serde_json::from_str(&text)
            .context(format_args!("{} is not a list of modules", path.display()))?;
        if listed.len() > MAX_MODULES {
            refuse!(
                "{} has {} modules, and the limit is {MAX_MODULES}",
                path.display(),
                listed.len()
            );
        }
        for module in &listed {
            let text = |key| module.get(key).and_then(Value::as_str).unwrap_or_default();
            let own = own_folder(folder, text("path")).map_err(|error| error.in_file(&path))?;
            modules.add(text("type"), &own).map_err(|error| error.in_file(&own))?;
        }
        let normalizes = modules.head.0.pop_if(|last| matches!(last, HeadLayer::Normalize));
        modules.settings.insert("normalize".into(), normalizes.is_some().into());
        Ok(modules)
    }

    fn add(&mut self, class: &str, folder: &Path) -> Result<()> {
        let config = || match read_json(&folder.join("config.json"))? {
            Some(values) => Ok(Config::of_json(values)),
            None => refuse!("the module {class} has no config.json"),
        };
        // The package has moved its classes from one Python module to another.
        match class.strip_prefix("sentence_transformers.").and_then(|it| it.rsplit('.').next()) {
            Some("Transformer" | "Dropout") => {}
            Some("Pooling") if self.head.0.is_empty() => self.add_pooling(&config()?.values),
            Some("Dense") => self.add_dense(&config()?, folder)?,
            Some("LayerNorm") => {
                let config = config()?;
                let width = config.size(Key("", "embedding_dimension"))?;
                let width =
                    [width
                        .map_or_else(|| config.require(Key("", "dimension"), Config::size), Ok)?];
                let weight = self.tensor(folder, "norm.weight", &width)?;
                let bias = self.tensor(folder, "norm.bias", &width)?;
                self.head.0.push(HeadLayer::Norm(LayerNorm { weight, bias, epsilon: 1e-5 }));
            }
            Some("Normalize") => self.head.0.push(HeadLayer::Normalize),
            Some("LogitScore") => {
                self.keep(&config()?.values, &["true_token_id", "false_token_id"])
            }
            _ => refuse!("the module {class:?} is not supported here, and can't be left out"),
        }
        Ok(())
    }

    fn add_pooling(&mut self, values: &Map<String, Value>) {
        self.pooling = pooling::of_settings(values);
        self.keep(values, &["include_prompt"]);
    }

    fn add_dense(&mut self, config: &Config, folder: &Path) -> Result<()> {
        config.only(Key("", "use_residual"), false)?;
        config.only(Key("", "module_input_name"), "sentence_embedding")?;
        let size = |name| config.require(Key("", name), Config::size);
        let (rows, columns) = (size("out_features")?, size("in_features")?);
        let weight = self.tensor(folder, "linear.weight", &[rows, columns])?;
        let bias = match config.flag(Key("", "bias"))? {
            Some(false) => vec![0.0; rows],
            _ => self.tensor(folder, "linear.bias", &[rows])?,
        };
        self.head.0.push(HeadLayer::Dense { weight, bias });
        let class = config.text(Key("", "activation_function"))?;
        self.head.0.extend(activation(class.unwrap_or("torch.nn.Tanh"))?);
        Ok(())
    }

    fn keep(&mut self, values: &Map<String, Value>, keys: &[&str]) {
        self.settings.extend(picked(values, keys));
    }

    fn tensor(&mut self, folder: &Path, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let path = folder.join("model.safetensors");
        if !path.exists() {
            refuse!(
                "the module has no model.safetensors; save it again with sentence-transformers"
            );
        }
        self.head_values += shape.iter().product::<usize>();
        if self.head_values > MAX_HEAD_VALUES {
            refuse!("the layers after the pooling have over {MAX_HEAD_VALUES} weights");
        }
        match safetensors::read(&open_model_file(&path)?)?.iter().find(|it| it.name == name) {
            Some(tensor) if tensor.shape == shape => tensor.values(),
            _ => refuse!("the module has no tensor {name} of shape {shape:?}"),
        }
    }
}

/// The layer for one of PyTorch's activation classes, or none for the identity.
pub(super) fn activation(class: &str) -> Result<Option<HeadLayer>> {
    Ok(Some(match class.strip_prefix("torch.").and_then(|it| it.rsplit('.').next()) {
        Some("Identity") => return Ok(None),
        Some("Tanh") => HeadLayer::Tanh,
        Some("ReLU") => HeadLayer::Relu,
        Some("GELU") => HeadLayer::Activation(Activation::ExactGelu),
        Some("SiLU") => HeadLayer::Activation(Activation::Silu),
        Some("Sigmoid") => HeadLayer::Activation(Activation::Sigmoid),
        _ => refuse!("the activation {class:?} is not supported"),
    }))
}

fn own_folder(model: &Path, path: &str) -> Result<PathBuf> {
    if !Path::new(path)
        .components()
        .all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
    {
        refuse!("the module at {path:?} lies outside the model's folder");
    }
    Ok(model.join(path))
}

/// Those of `keys` that have a value other than null.
pub(super) fn picked(values: &Map<String, Value>, keys: &[&str]) -> Map<String, Value> {
    let is_wanted = |(key, value): &(&String, &Value)| keys.contains(&&***key) && !value.is_null();
    values.iter().filter(is_wanted).map(|(key, value)| (key.clone(), value.clone())).collect()
}
