//! Weight formats, byte for byte as GGUF stores them. A new one is a file and a line in the table.

mod fit;
mod float;
mod q4_0;
mod q4_k;
mod q5_0;
mod q6_k;
mod q8_0;

use std::fmt;

use half::f16;

pub(crate) use self::float::F16;
use crate::activations::Activations;
use crate::dense::{Dense, Product};
use crate::matrix::{PANEL, PREFETCH_BYTES};
use crate::quantized::Quantized;
use crate::simd::{Isa, dispatch};

/// A fixed number of weights in a fixed number of bytes.
pub(crate) trait Block {
    const WEIGHTS: usize;
    const BYTES: usize;
    /// Offsets of the 2-byte numbers. Everything else is read in 4-byte words.
    const HALVES: &[usize];

    fn decode(block: &[u8], weights: &mut [f32]);
    /// `block` starts out zeroed.
    fn encode(weights: &[f32], block: &mut [u8]);
}

macro_rules! formats {
    ($($name:ident = $id:literal: $block:ty, $multiply:ident;)*) => {
        /// How the weights of a tensor are stored. The discriminant is the type's number in GGUF.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(missing_docs, non_camel_case_types)]
        pub enum Format { $($name = $id,)* }

        impl Format {
            /// Every format that has kernels.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn entry(self) -> &'static Entry {
                match self {
                    $(Self::$name => const { &Entry::of::<$block>(stringify!($name), $multiply::<$block>) },)*
                }
            }
        }
    };
}

formats! {
    F32 = 0: float::F32, dense;
    F16 = 1: float::F16, dense;
    BF16 = 30: float::Bf16, dense;
    Q8_0 = 8: q8_0::Q8_0, quantized;
    Q5_0 = 6: q5_0::Q5_0, quantized;
    Q4_0 = 2: q4_0::Q4_0, quantized;
    Q6_K = 14: q6_k::Q6K, quantized;
    Q4_K = 12: q4_k::Q4K, quantized;
}

/// A batch of inputs to a product, in the form that each kind of format wants.
pub(crate) struct Input<'a> {
    /// `[tokens][columns]`
    pub floats: &'a [f32],
    /// `[columns / RUN][tokens]`
    pub quantized: &'a [Activations],
    pub tokens: usize,
    pub columns: usize,
}

type Multiply = fn(Isa, &[u8], &Input<'_>, usize, &mut [[f32; PANEL]]);

struct Entry {
    name: &'static str,
    weights: usize,
    bytes: usize,
    dequantize: fn(&[u8], &mut [f32]),
    quantize: fn(&[f32], &mut [u8]),
    interleave: fn(&[u8], &mut [u8]),
    gather: fn(&[u8], usize, &mut [u8]),
    multiply: Multiply,
}

impl Entry {
    const fn of<B: Block>(name: &'static str, multiply: Multiply) -> Self {
        Self {
            name,
            weights: B::WEIGHTS,
            bytes: B::BYTES,
            dequantize: |bytes, weights| {
                for (block, weights) in
                    bytes.chunks_exact(B::BYTES).zip(weights.chunks_exact_mut(B::WEIGHTS))
                {
                    B::decode(block, weights);
                }
            },
            quantize: |weights, bytes| {
                bytes.fill(0);
                for (weights, block) in
                    weights.chunks_exact(B::WEIGHTS).zip(bytes.chunks_exact_mut(B::BYTES))
                {
                    B::encode(weights, block);
                }
            },
            interleave: interleave::<B>,
            gather: gather::<B>,
            multiply,
        }
    }
}

impl Format {
    /// The format with this type number in GGUF.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&format| format as u32 == id)
    }

    /// Its name in GGUF, such as `"Q4_K"`.
    pub fn name(self) -> &'static str {
        self.entry().name
    }

    /// Weights in a block.
    pub fn block_weights(self) -> usize {
        self.entry().weights
    }

    /// Bytes in a block.
    pub fn block_bytes(self) -> usize {
        self.entry().bytes
    }

    /// Whether it stores integers with shared scales.
    pub fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }

    /// Decodes whole blocks.
    pub fn dequantize(self, bytes: &[u8], weights: &mut [f32]) {
        assert_eq!(bytes.len() * self.block_weights(), weights.len() * self.block_bytes());
        (self.entry().dequantize)(bytes, weights);
    }

    /// Encodes whole blocks.
    pub fn quantize(self, weights: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len() * self.block_weights(), weights.len() * self.block_bytes());
        (self.entry().quantize)(weights, bytes);
    }

    /// Writes up to a panel of consecutive `rows` into `panel`.
    pub(crate) fn interleave(self, rows: &[u8], panel: &mut [u8]) {
        (self.entry().interleave)(rows, panel);
    }

    /// Reads one row back out of some blocks of a panel.
    pub(crate) fn gather(self, panel: &[u8], row: usize, out: &mut [u8]) {
        (self.entry().gather)(panel, row, out);
    }

    /// Adds to `sums` the product of a panel with as many tokens, starting at `token`.
    pub(crate) fn multiply(
        self,
        isa: Isa,
        panel: &[u8],
        input: &Input<'_>,
        token: usize,
        sums: &mut [[f32; PANEL]],
    ) {
        (self.entry().multiply)(isa, panel, input, token, sums);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

fn quantized<Q: Quantized>(
    isa: Isa,
    panel: &[u8],
    input: &Input<'_>,
    token: usize,
    sums: &mut [[f32; PANEL]],
) {
    let x = &input.quantized[token..];
    dispatch!(isa, |simd| crate::quantized::multiply::<_, Q>(simd, panel, x, input.tokens, sums));
}

fn dense<D: Dense>(
    isa: Isa,
    panel: &[u8],
    input: &Input<'_>,
    token: usize,
    sums: &mut [[f32; PANEL]],
) {
    dispatch!(isa, |simd| {
        let product = Product {
            weights: panel,
            lanes: PANEL,
            x: &input.floats[token * input.columns..],
            x_stride: input.columns,
            tokens: sums.len(),
            sums: sums.as_flattened_mut(),
            sums_stride: PANEL,
            upcoming: panel.as_ptr().wrapping_add(PREFETCH_BYTES),
        };
        product.run::<_, D>(simd);
    });
}

/// Calls `visit(offset, size)` for each unit that a block is interleaved by.
#[inline(always)]
fn for_units<B: Block>(mut visit: impl FnMut(usize, usize)) {
    let mut offset = 0;
    for &half in B::HALVES {
        (offset..half).step_by(4).for_each(|word| visit(word, 4));
        visit(half, 2);
        offset = half + 2;
    }
    (offset..B::BYTES).step_by(4).for_each(|word| visit(word, 4));
}

fn interleave<B: Block>(rows: &[u8], panel: &mut [u8]) {
    for (row, blocks) in rows.chunks_exact(panel.len() / PANEL).enumerate().take(PANEL) {
        for (block, out) in
            blocks.chunks_exact(B::BYTES).zip(panel.chunks_exact_mut(B::BYTES * PANEL))
        {
            for_units::<B>(|at, size| {
                out[at * PANEL + row * size..][..size].copy_from_slice(&block[at..][..size])
            });
        }
    }
}

fn gather<B: Block>(panel: &[u8], row: usize, out: &mut [u8]) {
    for (blocks, out) in panel.chunks_exact(B::BYTES * PANEL).zip(out.chunks_exact_mut(B::BYTES)) {
        for_units::<B>(|at, size| {
            out[at..][..size].copy_from_slice(&blocks[at * PANEL + row * size..][..size])
        });
    }
}

fn read_half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Stores `value` in half precision, and returns what was stored.
fn write_half(value: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(value);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}
