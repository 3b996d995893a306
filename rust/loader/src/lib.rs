//! Loads a model: reads its files, sizes its KV cache, builds an executor and starts the engine.
//!
//! This is the only crate below the bindings that knows model files, executors and the engine.

mod delayed;
mod draft;
mod encoder;
mod info;
mod load;
mod memory;
mod options;
mod prepare;
mod runner;

pub use info::Info;
pub use load::LoadedModel;
pub use memory::{context_bytes, default_context};
pub use options::LoadOptions;
pub use runner::Runner;
pub use rushlight_cpu::PackedCache;
