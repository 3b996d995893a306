//! `rushlight._core`: the engine as Python sees it. `python/rushlight/_core.pyi` has the types.

mod checkpoint;
mod device;
mod error;
mod grammar;
mod grammar_testing;
mod kernels;
mod matcher;
mod memory;
mod model;
mod progress;
mod request;
mod sentences;
mod snapshot;
mod token_lists;
mod tokenizer;
mod wake;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::checkpoint::{check_config, convert, inspect};
    #[pymodule_export]
    use crate::device::{Device, compile_cuda_kernels};
    #[pymodule_export]
    use crate::grammar::{Grammar, builtin_grammars, with_checkpoints};
    #[pymodule_export]
    use crate::grammar_testing::{Coverage, Edits, Sentence};
    #[pymodule_export]
    use crate::kernels::{
        available_kernels, cpu_features, dequantize, multiply, peak_rate, physical_cores, quantize,
        read_bandwidth,
    };
    #[pymodule_export]
    use crate::matcher::{Matcher, Prefix, Vocabulary};
    #[pymodule_export]
    use crate::memory::{release_memory, untrack};
    #[pymodule_export]
    use crate::model::Model;
    #[pymodule_export]
    use crate::request::{Request, RequestHandle};
    #[pymodule_export]
    use crate::sentences::SentenceSettings;
    #[pymodule_export]
    use crate::snapshot::Snapshot;
    #[pymodule_export]
    use crate::tokenizer::Tokenizer;
    #[pymodule_export]
    use crate::wake::{LoopWakeups, ThreadWakeups, Waker};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
