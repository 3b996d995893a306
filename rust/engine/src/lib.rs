//! Loads a language model and serves requests on it.
//!
//! Files become a [`Checkpoint`], an architecture turns that into a [`Plan`], and an [`Executor`]
//! runs the plan on batches that the scheduler forms. [`Model`] puts these together.

mod arch;
mod checkpoint;
mod config;
mod convert;
mod cpu;
mod error;
mod executor;
mod file;
mod kv;
mod loading;
mod lora;
mod mask;
mod model;
pub mod plan;
mod profile;
mod quantize;
mod sampler;
mod serve;
mod snapshot;
mod text;
mod tokenizer;
mod weight;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checkpoint::Checkpoint;
pub use config::RopeOverrides;
pub use cpu::{CpuExecutor, Residence};
pub use error::{Error, Result, catch_panic};
pub use executor::{BatchLimits, Device, Executor, Loaded, Segment};
pub use file::Tensor;
pub use kv::{Frames, KvPool, Page};
pub use loading::{Info, LoadOptions};
pub use model::Model;
pub use plan::Plan;
pub use profile::{Cost, Profile};
pub use quantize::Recipe;
use rushlight_kernels::Shared;
pub use sampler::{Logprob, Mirostat, Recommended, Sampling};
pub use serve::{
    Finish, Generation, Handle, Order, Output, Pooling, Product, Prompt, Resumption, Stats, Summary,
};
pub use snapshot::Snapshot;
pub use tokenizer::{ChatFormat, Tokenizer};

/// A token's index in the vocabulary.
pub type Token = u32;

/// Told `(stage, bytes done, bytes in all)` during a load or a conversion, which an error from it ends.
pub type Progress<'a> = dyn FnMut(&str, usize, usize) -> Result<()> + 'a;

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
