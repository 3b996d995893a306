//! The operations that have a fast path, and which devices have which.

use candle_core::{Device, Tensor};
use rushlight_kernels::Pairing;

use crate::attention::{self, View};
use crate::error::Result;
use crate::{matrix, rows};

/// The form that each of them takes.
#[derive(Clone, Copy)]
pub(crate) struct Operations {
    /// Of the last dimension, with a weight and an epsilon.
    pub norm: fn(&Tensor, &Tensor, f32) -> Result<Tensor>,
    /// Of `[token][head][2 * pairs]`, by cosines and sines of `[token][1][pairs]`.
    pub rotate: fn(&Tensor, &[Tensor; 2], Pairing) -> Result<Tensor>,
    /// Of rows with weights that aren't quantized.
    pub multiply: fn(&Tensor, &Tensor) -> Result<Tensor>,
    pub attend: fn(&View<'_>) -> Result<Tensor>,
    /// Whether a layer's experts are one product. This decides how their weights are stored.
    pub groups_experts: bool,
}

impl Operations {
    pub const PORTABLE: Self = Self {
        norm: rows::norm,
        rotate: rows::rotate,
        multiply: matrix::multiply_widened,
        attend: attention::attend,
        groups_experts: false,
    };
}

/// An override of one operation.
#[derive(Clone, Copy)]
pub(crate) struct FastPath {
    pub name: &'static str,
    pub install: fn(&mut Operations),
    /// The start of the names of the [probes](crate::probes) that use it.
    pub probes: &'static str,
}

impl FastPath {
    /// Those that candle has for a device.
    pub fn offered(device: &Device) -> impl Iterator<Item = Self> {
        let path = |name, probes, install: fn(&mut Operations)| Self { name, install, probes };
        [
            (true, path("the fused norm", "norm", |it| it.norm = rows::fused_norm)),
            (true, path("the fused rope", "rope", |it| it.rotate = rows::fused_rotate)),
            (
                !device.is_cpu(),
                path("the 16-bit product", "product of float", |it| {
                    it.multiply = matrix::multiply_narrow
                }),
            ),
            (device.is_metal(), path("sdpa", "attention", |it| it.attend = attention::fused)),
            (
                device.is_cuda(),
                path("the grouped product", "experts", |it| it.groups_experts = true),
            ),
        ]
        .into_iter()
        .filter_map(|(exists, path)| exists.then_some(path))
    }
}
