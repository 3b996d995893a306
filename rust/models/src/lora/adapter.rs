//! Reads an adapter, as PEFT saves it or as llama.cpp converts it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use regex::Regex;
use rushlight_plan::{Context, Dialect, Result, refuse};
use serde_json::{Map, Value};

use super::dense::Dense;
use crate::Tensor;
use crate::arch::names::is_table;
use crate::arch::text_model;
use crate::file::gguf::Gguf;
use crate::file::{Container, open_model_file, read_json, safetensors};

/// PEFT's settings for variants that compute something else.
const VARIANTS: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "modules_to_save",
];
/// Ways to begin training that also change the model's own weights.
const INVASIVE: [&str; 6] = ["pissa", "olora", "corda", "loftq", "lora_ga", "astra"];

pub(super) struct Adapter {
    pub path: PathBuf,
    pub dialect: Dialect,
    /// By the name of the tensor that each changes, without `.weight`.
    pub changes: BTreeMap<String, Change>,
}

/// A tensor gains the product of these two.
pub(super) struct Change {
    /// `[rows][rank]`, with every scale in it.
    pub up: Dense,
    /// `[rank][columns]`
    pub down: Dense,
}

/// A and B, for each tensor.
type Halves = BTreeMap<String, [Option<Dense>; 2]>;

impl Adapter {
    /// `architecture` is the model's name in GGUF.
    pub fn read(path: &Path, scale: f32, architecture: &str) -> Result<Self> {
        let (dialect, changes) = match Container::of(path)? {
            Container::Folder(folder) => {
                let Some(config) = read_json(&folder.join("adapter_config.json"))? else {
                    refuse!("{} has no adapter_config.json, so it is no adapter", folder.display());
                };
                let is_named = path.extension().is_some_and(|ending| ending == "safetensors");
                let file = if is_named { path } else { &folder.join("adapter_model.safetensors") };
                let tensors = safetensors::read(&open_model_file(file)?)?;
                (Dialect::Transformers, from_peft(&config, &tensors, scale))
            }
            _ => (Dialect::Gguf, from_gguf(&Gguf::open(path)?, architecture, scale)),
        };
        let changes = changes.map_err(|error| error.in_file(path))?;
        Ok(Self { path: path.to_owned(), dialect, changes })
    }
}

fn from_gguf(file: &Gguf, architecture: &str, scale: f32) -> Result<BTreeMap<String, Change>> {
    let get = |key: &str| file.metadata.values.get(key).unwrap_or(&Value::Null);
    if get("general.type") != "adapter" || get("adapter.type") != "lora" {
        refuse!("this is not a LoRA adapter");
    } else if get("general.architecture") != architecture {
        let theirs = get("general.architecture");
        refuse!(
            "this adapter is for another model: for a {theirs}, and this is a {architecture:?}"
        );
    } else if !get("adapter.alora.invocation_tokens").is_null() {
        refuse!("adapters that are activated by tokens (aLoRA) are not supported");
    }
    let mut halves = Halves::new();
    for tensor in &file.tensors {
        let (name, half) = cut(tensor, &tensor.name, &[".weight.lora_a", ".weight.lora_b"])?;
        let matrix = Dense::read(tensor)?;
        let is_turned = is_table(&name) && half == 0;
        halves.entry(name).or_default()[half] =
            Some(if is_turned { matrix.transposed()? } else { matrix });
    }
    let alpha = get("adapter.lora.alpha").as_f64().filter(|&alpha| alpha != 0.0);
    join(halves, |_, rank| Ok(scale * alpha.map_or(1.0, |alpha| alpha as f32 / rank)))
}

fn from_peft(
    config: &Map<String, Value>,
    tensors: &[Tensor],
    scale: f32,
) -> Result<BTreeMap<String, Change>> {
    let get = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let is_set = |value: &Value| {
        !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty))
    };
    let start = get("init_lora_weights").as_str().unwrap_or_default();
    if get("peft_type") != "LORA" {
        refuse!("the peft_type is {}, but only \"LORA\" is supported", get("peft_type"));
    } else if let Some(key) = VARIANTS.into_iter().find(|key| is_set(get(key))) {
        refuse!("the setting {key} is not supported; merge the adapter into its model with PEFT");
    } else if INVASIVE.iter().any(|way| start.starts_with(way)) {
        refuse!(
            "init_lora_weights of {start:?} changes the model too; have PEFT save it as plain LoRA"
        );
    }

    let (mut halves, mut modules) = (Halves::new(), BTreeMap::new());
    for tensor in tensors {
        let name = tensor.name.trim_start_matches("base_model.model.").replace(".default", "");
        // Beside an adapter of the embeddings, PEFT saves the embeddings themselves.
        if name.ends_with(".base_layer.weight") || text_model::tensor_name(&name).is_none() {
            continue;
        }
        let endings =
            [".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B"];
        let (module, half) = cut(tensor, &name, &endings)?;
        let name = text_model::tensor_name(&module).expect("the others were left out");
        let is_bare =
            ["layers.", "embed_tokens", "per_layer_"].iter().any(|start| name.starts_with(start));
        let name = if is_bare { format!("model.{name}") } else { name };
        // GPT-2's table goes by the usual name.
        let name = name.replace("transformer.wte", "model.embed_tokens");
        halves.entry(name.clone()).or_default()[half % 2] = Some(Dense::read(tensor)?);
        modules.insert(name, module);
    }

    let mut patterns = Vec::new();
    for (pattern, alpha) in get("alpha_pattern").as_object().into_iter().flatten() {
        let ending = Regex::new(&format!(r"^(.*\.)?({pattern})$")).context("alpha_pattern")?;
        patterns.push((ending, alpha));
    }
    join(halves, |name, rank| {
        let own = patterns.iter().find(|(pattern, _)| pattern.is_match(&modules[name]));
        let Some(alpha) = own.map_or(get("lora_alpha"), |(_, alpha)| alpha).as_f64() else {
            refuse!("the lora_alpha for {name} is missing, or is not a number");
        };
        Ok(scale * alpha as f32 / if get("use_rslora") == true { rank.sqrt() } else { rank })
    })
}

/// The name without its ending, and which of the `endings` that is.
fn cut(tensor: &Tensor, name: &str, endings: &[&str]) -> Result<(String, usize)> {
    let stem =
        |(index, ending): (usize, &&str)| Some((name.strip_suffix(ending)?.to_owned(), index));
    let Some(found) = endings.iter().enumerate().find_map(stem) else {
        refuse!(
            "tensor {} is no part of a plain LoRA, and ignoring it would change the results",
            tensor.name
        );
    };
    Ok(found)
}

/// `scale` is given a tensor's name and the rank of its change.
fn join(
    halves: Halves,
    scale: impl Fn(&str, f32) -> Result<f32>,
) -> Result<BTreeMap<String, Change>> {
    if halves.is_empty() {
        refuse!("the adapter has no tensors for a text model");
    }
    let change = |(name, halves): (String, _)| {
        let [Some(down), Some(mut up)]: [Option<Dense>; 2] = halves else {
            refuse!("the adapter has only one of the two matrices for {name}");
        };
        if up.columns != down.rows {
            refuse!("the matrices for {name} have the ranks {} and {}", down.rows, up.columns);
        }
        let scale = scale(&name, down.rows as f32)?;
        up.values.iter_mut().for_each(|value| *value *= scale);
        // A table has a row for each input, where other matrices have a column.
        let change = match is_table(&name) {
            true => Change { up: down.transposed()?, down: up.transposed()? },
            false => Change { up, down },
        };
        Ok((name, change))
    };
    halves.into_iter().map(change).collect()
}
