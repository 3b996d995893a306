//! File access that model files and snapshots both need: read-only mappings, positioned reads, and
//! atomic replacement. This crate knows no file format.

mod atomic;
mod mapping;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

pub use atomic::Replacement;
pub use mapping::{Bytes, Extent};
