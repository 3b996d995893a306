//! The sampling options that a model's files may recommend.

/// The sampling options that a model's authors may recommend.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Recommended {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
}

impl Default for Recommended {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }
    }
}
