//! The CPU arithmetic of a language model: block formats, matmul, attention, the delta rule, and
//! the threads that run them.
//!
//! Every floating-point sum has one fixed order. Vector width, batch size and thread count only
//! decide how many sums run side by side, so none of them changes a bit of any result. No kernel of
//! a forward pass allocates.

mod activations;
mod attention;
mod bf16;
mod bidirectional;
mod block;
mod buffer;
mod convolution;
mod delta;
mod dense;
mod experts;
mod format;
mod interleave;
mod kv;
mod kv_store;
mod layer_norm;
mod limits;
mod linear;
mod math;
mod matrix;
mod numa;
mod packer;
mod panel;
mod pool;
mod prefetch;
mod quantized;
mod rows;
mod simd;
mod slab;

pub use activations::RUN;
pub use attention::{Attention, History, Layer, SPAN};
pub use bidirectional::{Bidirectional, PackedText};
pub use buffer::Buffer;
pub use convolution::ShortConvolution;
pub use delta::{DeltaRule, DeltaShape, DeltaWeights, StateUpdate};
pub use experts::{Experts, Routing};
pub use format::Format;
pub use half::f16;
pub use kv::{Heads, KvType, PAGE_TOKENS, PageLayout};
pub use layer_norm::LayerNorm;
pub use limits::Arithmetic;
pub use linear::{Activation, Linear, Operand, Rounded, Rounding, ScratchSize, Write};
pub use matrix::{Matrix, Shape, Shared};
pub use numa::Nodes;
pub use packer::Packer;
pub use panel::SEGMENT;
pub use pool::{Pool, Upcoming, Usage};
pub use rows::{Pairing, Rotated, Runs};
pub use simd::Isa;
pub use slab::{Slab, SlabBlock};

/// An instruction set and the threads that run it.
#[derive(Clone)]
pub struct Cpu {
    /// The kernels in use.
    pub isa: Isa,
    /// The threads that share each operation.
    pub pool: Pool,
}
