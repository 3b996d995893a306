//! Serves requests on a loaded model: continuous batching, the KV cache, decoding and snapshots.
//!
//! The engine sees a model only as an executor and a tokenizer. [`Model`] is its entry point.

mod cache;
mod decode;
mod encoder;
mod engine_thread;
mod model;
mod output;
mod output_queue;
mod process;
mod progress;
mod prompt;
mod request;
mod scheduler;
mod sequence;
mod snapshot;
mod stats;
mod work;

pub use decode::{Logprob, Mirostat, ReasoningMarks, Sampling, TokenTable};
pub use encoder::{EncoderModel, EncoderOptions, EncoderRequest};
pub use model::{EngineOptions, Model};
pub use output::{Finish, Output, Summary};
pub use output_queue::{FinalOutput, Received, RequestHandle};
pub use progress::Progress;
pub use prompt::{Generation, Prompt, Resumption};
pub use request::{Request, Scheduling};
pub use scheduler::{Backend, DraftParts, SchedulerOptions};
pub use snapshot::{Identity, Snapshot};
pub use stats::Stats;
