//! A tensor of a model file.

use rushlight_files::Bytes;
use rushlight_kernels::Format;
use rushlight_plan::{Result, refuse};

/// A tensor in a mapped file.
#[derive(Clone)]
pub struct Tensor {
    /// As the file spells it.
    pub name: String,
    /// Outermost first, so a matrix is `[rows, columns]`.
    pub shape: Vec<usize>,
    /// Its format, or the name of one that has no kernels here.
    pub format: Result<Format, String>,
    /// Empty if the format is unknown.
    pub(crate) data: Bytes,
    /// If `data` is signed bytes, the F32 scales of its equal groups.
    pub(crate) scales: Option<Bytes>,
}

impl Tensor {
    /// Its size in the file, or 0 if the format is unknown.
    pub fn bytes(&self) -> usize {
        self.data.len() + self.scales.as_ref().map_or(0, |scales| scales.len())
    }

    /// Its format, if that has kernels.
    pub(crate) fn known_format(&self) -> Result<Format> {
        self.format.clone().or_else(|unknown| {
            let names: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
            refuse!(
                "tensor {} is stored as {unknown}, which is not supported; these are: {}",
                self.name,
                names.join(", ")
            )
        })
    }
}
