//! The CPU executor: runs a plan on the vector kernels, with the same bits on every machine.

mod executor;
mod kv;
mod matrices;
mod recurrent;
mod slots;
mod work;

pub use executor::CpuExecutor;
pub use matrices::Residence;
