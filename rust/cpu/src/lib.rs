//! The CPU executor: runs a plan on the vector kernels, with the same bits on every machine.

mod encoder;
mod executor;
mod fusion;
mod kv;
mod logits;
mod matrices;
mod packed_cache;
mod recurrent;
mod slots;
mod work;

pub use encoder::CpuEncoder;
pub use executor::CpuExecutor;
pub use matrices::Residence;
pub use packed_cache::PackedCache;
