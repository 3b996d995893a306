//! The list of probes.

use rushlight_kernels::{Activation, DeltaShape, Format, Heads, Pairing};
use rushlight_plan::{Plan, Slot};

use self::Action::{Batch, Shift, Top};
use crate::plans::Builder;

/// One thing that a probe has an executor do.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    /// A batch with so many tokens of each of two sequences, all of which want logits.
    Batch([usize; 2]),
    /// The same, where only the last token of each wants only so many of its greatest logits. The
    /// second sequence has a mask.
    Top([usize; 2], usize),
    /// Drops so many positions from near the start of the first sequence.
    Shift(usize),
}

/// A device may have another kernel for each size of batch. The second `[1, 1]` can replay the first.
const EVERY_SIZE: &[Action] =
    &[Batch([58, 9]), Batch([12, 7]), Batch([1, 1]), Batch([1, 1]), Batch([3, 0]), Batch([0, 1])];
/// The first sequence passes position 256, where attention starts to merge partial results.
const LONG: &[Action] =
    &[Batch([120, 9]), Batch([150, 0]), Batch([30, 1]), Batch([1, 1]), Shift(21), Batch([3, 1])];
/// Enough experts' rows for the kernel of prompts.
const CROWDED: &[Action] = &[Batch([110, 9]), Batch([12, 7]), Batch([1, 1]), Batch([0, 1])];

// Bounds for a device that doesn't promise the CPU's bits. Quantized matmuls round their input to
// 8 bits, each executor in its own way.
const SINGLE: f32 = 1e-4;
const HALF: f32 = 1e-2;
const QUANTIZED: f32 = 5e-2;

/// A small plan, and the batches to run through it.
pub struct Probe {
    /// The operation that it shows.
    pub name: String,
    /// The greatest error that is rounding, as a share of the result's root mean square.
    pub bound: f32,
    pub(crate) actions: &'static [Action],
    build: Box<dyn Fn(&mut Builder) -> Slot>,
}

impl Probe {
    fn new(name: &str, bound: f32, build: impl Fn(&mut Builder) -> Slot + 'static) -> Self {
        Self { name: name.into(), bound, actions: EVERY_SIZE, build: Box::new(build) }
    }

    /// Its plan, with the same weights each time.
    pub fn plan(&self) -> Plan {
        Builder::plan(&self.build)
    }

    /// One for each kind of operation. Those of grouped-query attention have these heads.
    pub fn all(heads: Heads) -> Vec<Self> {
        let latent = Heads { queries: 3, kv: 1, dim: 48, latent: Some(32), ..Heads::default() };
        let mut all: Vec<_> = Format::ALL.iter().map(|&format| Self::matmul(format)).collect();
        all.extend(Self::row_operations());
        all.extend([
            Self::per_head(),
            Self::attention("attention", heads, None),
            Self::attention("attention, windowed", heads, Some(37)),
            Self::attention_with_sinks("attention, with sinks", heads, None),
            Self::attention("latent attention", latent, None),
            Self::delta_rule("delta rule", 16),
            Self::convolution(),
            Self::experts("experts", Format::Q6_K, false),
            Self::experts("experts in groups", Format::Q4_K, true),
            Self::experts("experts in Q8_0", Format::Q8_0, false),
        ]);
        all
    }

    /// An embedding and a matmul, with weights in this format.
    pub fn matmul(format: Format) -> Self {
        let (kind, bound) = if format.is_quantized() { ("", QUANTIZED) } else { ("float ", HALF) };
        Self::new(&format!("product of {kind}{format}"), bound, move |b| b.matmul(format))
    }

    /// Norms, positions, gates and copies.
    pub fn row_operations() -> [Self; 9] {
        [
            Self::new("norm", SINGLE, Builder::norms),
            Self::new("layer norm", SINGLE, Builder::layer_norm),
            Self::new("learned positions", SINGLE, Builder::positions),
            Self::new("rope, adjacent", SINGLE, |b| b.rope(Pairing::Adjacent)),
            Self::new("rope, halves", SINGLE, |b| b.rope(Pairing::Halves)),
            Self::new("gate, SiLU", SINGLE, |b| b.gated(Activation::Silu)),
            Self::new("gate, GELU", SINGLE, |b| b.gated(Activation::Gelu)),
            Self::new("gate, clamped", SINGLE, |b| {
                b.gated(Activation::ClampedSwish { alpha: 1.702, limit: 1.5 })
            }),
            Self::new("gate, apart", SINGLE, Builder::gate),
        ]
    }

    /// A matmul with a matrix for each head.
    pub fn per_head() -> Self {
        Self::new("product by head", QUANTIZED, Builder::per_head)
    }

    /// Keeping the rows that want logits, and selecting the greatest of those.
    pub fn top_logits() -> Self {
        let actions = &[Top([5, 3], 1), Top([1, 1], 40), Top([2, 1], 190)];
        Self { actions, ..Self::new("top logits", SINGLE, Builder::wide_outputs) }
    }

    /// Storing keys and values, attending to them, and shifting them.
    pub fn attention(name: &str, heads: Heads, window: Option<usize>) -> Self {
        Self { actions: LONG, ..Self::new(name, HALF, move |b| b.attention(heads, window, false)) }
    }

    /// The same with an attention sink in each head.
    pub fn attention_with_sinks(name: &str, heads: Heads, window: Option<usize>) -> Self {
        Self { actions: LONG, ..Self::new(name, HALF, move |b| b.attention(heads, window, true)) }
    }

    /// A recurrent layer that is a gated convolution.
    pub fn convolution() -> Self {
        Self::new("short convolution", SINGLE, Builder::convolution)
    }

    /// A recurrent layer whose keys have `key_dim` values.
    pub fn delta_rule(name: &str, key_dim: usize) -> Self {
        let (key_heads, value_heads, value_dim, taps, alternating) = (2, 4, 40, 4, true);
        let shape = DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, alternating };
        Self::new(name, SINGLE, move |b| b.delta_rule(shape))
    }

    /// A mixture of experts, with softmax routing, or with sigmoid routing `in_groups`.
    pub fn experts(name: &str, format: Format, in_groups: bool) -> Self {
        Self {
            actions: CROWDED,
            ..Self::new(name, QUANTIZED, move |b| b.experts(format, in_groups))
        }
    }
}
