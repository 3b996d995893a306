//! What the fuzz targets share.

#[cfg(feature = "engine")]
pub mod model;

pub mod grammar;

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;

/// Random choices that depend on the input alone, so that a finding repeats and an input is a
/// plain file of its format.
pub fn choices(input: &[u8]) -> Rng {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}
