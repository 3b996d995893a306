//! The operations that a device may replace with a fast path.

use candle_core::Tensor;
use rushlight_kernels::Pairing;

use crate::batch::Group;
use crate::error::Result;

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

/// What attention works on. Its result has the shape of the queries.
pub(crate) struct View<'a> {
    /// `[piece][token][head][dim]`
    pub queries: Tensor,
    /// Both `[kv head][piece][position][dim]`
    pub keys: Tensor,
    pub values: Tensor,
    pub group: &'a Group,
    pub scale: f32,
}
