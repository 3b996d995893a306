//! Reads model files, and turns them into plans and tokenizers.
//!
//! A [`Checkpoint`] is an opened GGUF file, safetensors folder or llama2.c file. Its architecture,
//! one file under `arch/`, makes a [`ModelPlan`] of it. Quantizing, LoRA and conversion to GGUF all
//! work on that plan, and so know no architecture.

mod arch;
mod checkpoint;
mod config;
mod convert;
mod file;
mod lora;
mod model_plan;
mod quantize;
mod recommended;
mod sentence;
mod tokenizer;

pub use checkpoint::Checkpoint;
pub use config::RopeOverrides;
pub use file::Tensor;
pub use model_plan::ModelPlan;
pub use quantize::Recipe;
pub use recommended::Recommended;
pub use sentence::SentenceSettings;
pub use tokenizer::{
    ChatFormat, EncodeOptions, EncodedInput, GuardedTokens, InputOptions, Tokenizer,
};
