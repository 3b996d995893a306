//! The operations that a device may replace with a fast path.

use candle_core::Tensor;
use rushlight_kernels::Pairing;

use crate::error::Result;
use crate::paged::PagedAttention;
use crate::paging::Gathered;

/// Takes the queries, the cache's layer and the page table that [`PagedAttention`] describes.
pub(crate) type AttendPaged = fn(PagedAttention, [&Tensor; 3]) -> Result<Tensor>;

/// The form that each of them takes.
#[derive(Clone, Copy)]
pub(crate) struct Operations {
    /// Of the last dimension, with a weight and an epsilon.
    pub norm: fn(&Tensor, &Tensor, f32) -> Result<Tensor>,
    /// Of `[token][head][2 * pairs]`, by cosines and sines of `[token][1][pairs]`.
    pub rotate: fn(&Tensor, &[Tensor; 2], Pairing) -> Result<Tensor>,
    /// Of rows with weights that aren't quantized.
    pub multiply: fn(&Tensor, &Tensor) -> Result<Tensor>,
    /// Attention to a copy of the pages.
    pub attend: fn(&View<'_>) -> Result<Tensor>,
    /// Attention to the pages where they lie. Without it, every sequence's pages are gathered.
    pub attend_paged: Option<AttendPaged>,
}

/// What attention to gathered pages works on. Its result has the shape of the queries.
pub(crate) struct View<'a> {
    /// `[piece][token][head][dim]`
    pub queries: Tensor,
    /// Both `[kv head][piece][position][dim]`
    pub keys: Tensor,
    pub values: Tensor,
    pub group: &'a Gathered,
    pub scale: f32,
    /// Each head's attention sink.
    pub sinks: Option<&'a Tensor>,
}
