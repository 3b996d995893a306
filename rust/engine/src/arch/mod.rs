//! Architectures. Each is one function from settings and tensors to a plan, and a line in the table.

mod builder;
mod llama;
mod rope;

use self::builder::Builder;
use crate::config::{Config, Key};
use crate::error::refuse;
use crate::{Plan, Result, Tensor};

type Architecture = fn(&Config, Builder<'_>) -> Result<Plan>;

const ARCHITECTURES: &[(&str, Architecture)] = &[("llama", llama::plan)];

pub(crate) fn plan(config: &Config, tensors: &[Tensor]) -> Result<Plan> {
    let Some((_, plan)) = ARCHITECTURES.iter().find(|(name, _)| *name == config.architecture)
    else {
        let names: Vec<_> = ARCHITECTURES.iter().map(|(name, _)| *name).collect();
        refuse!(
            "the architecture {:?} is not supported; these are: {}",
            config.architecture,
            names.join(", ")
        );
    };
    if config.get(Key("", "quantization_config")).is_some() {
        refuse!(
            "weights with a quantization_config are not supported; load the original with quantize=, or a GGUF file"
        );
    }
    plan(config, Builder::new(config.dialect, tensors)?)
}
