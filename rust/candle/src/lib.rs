//! Runs a plan on a device of candle's: Metal, or its CPU, which proves the code without one.
//!
//! Every operation is written in candle's portable ones. A few have a [fast path](fast_paths),
//! which is used only once it has agreed with its portable twin on the device itself.

mod attention;
mod batch;
mod cache;
mod checks;
mod convolution;
mod delta;
mod device;
mod error;
mod executor;
mod experts;
mod fast_paths;
mod matrix;
mod operations;
mod paged;
mod paging;
mod recurrent;
mod rows;
mod upload;

pub use device::Gpu;
