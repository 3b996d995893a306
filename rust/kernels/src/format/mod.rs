//! Weight formats, byte for byte as GGUF stores them. A new one is a file and a line in the table.

mod bytes;
mod fit;
mod float;
mod grid;
mod iq4;
mod mxfp4;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;

use std::fmt;
use std::ops::Range;

use crate::activations::{Activations, RUN};
use crate::bf16;
use crate::block::{Block, Encode};
use crate::dense::{Dense, DenseMatmul};
use crate::interleave::{dense_element, gather, interleave};
use crate::panel::PANEL;
use crate::prefetch::{PREFETCH_BYTES, Prefetch};
use crate::quantized::Quantized;
use crate::simd::{Isa, dispatch};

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
    BF16 = 30: float::Bf16, paired;
    Q8_0 = 8: q8_0::Q8_0, quantized;
    Q5_1 = 7: q5_1::Q5_1, quantized;
    Q5_0 = 6: q5_0::Q5_0, quantized;
    Q4_1 = 3: q4_1::Q4_1, quantized;
    Q4_0 = 2: q4_0::Q4_0, quantized;
    Q6_K = 14: q6_k::Q6K, quantized;
    Q5_K = 13: q5_k::Q5K, quantized;
    Q4_K = 12: q4_k::Q4K, quantized;
    Q3_K = 11: q3_k::Q3K, quantized;
    Q2_K = 10: q2_k::Q2K, quantized;
    IQ4_NL = 20: iq4::Iq4Nl, quantized;
    IQ4_XS = 23: iq4::Iq4Xs, quantized;
    MXFP4 = 39: mxfp4::Mxfp4, quantized;
    IQ3_S = 21: grid::Iq3S, quantized;
    IQ3_XXS = 18: grid::Iq3Xxs, quantized;
    IQ2_S = 22: grid::Iq2S, quantized;
    IQ2_XS = 17: grid::Iq2Xs, quantized;
    IQ2_XXS = 16: grid::Iq2Xxs, quantized;
}

/// Some columns of a tile of input rows, in each form that a format in use multiplies.
pub(crate) struct Input<'a> {
    pub columns: Range<usize>,
    /// `[rows][stride]`
    pub floats: &'a [f32],
    pub stride: usize,
    /// `[columns / RUN][rows]`
    pub quantized: &'a [Activations],
    /// `[rows][bf16_stride]`
    pub bf16: &'a [f32],
    pub bf16_stride: usize,
}

type Multiply = fn(Isa, &[u8], &Input<'_>, &mut [[f32; PANEL]]);

struct Entry {
    name: &'static str,
    weights: usize,
    bytes: usize,
    dequantize: fn(&[u8], &mut [f32]),
    encode: Option<Encode>,
    grid: Option<fn() -> Vec<u8>>,
    /// A panel's rows are padded to a multiple of this many bytes.
    row_alignment: usize,
    interleave: fn(Isa, &[u8], usize, &mut [u8]),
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
            encode: B::ENCODE,
            grid: B::GRID,
            row_alignment: if B::WEIGHTS == 1 { dense_element::<B>() } else { 1 },
            interleave: |isa, rows, row_bytes, panel| {
                if const { B::GRID.is_some() } {
                    grid::interleave(isa, B::BYTES, rows, row_bytes, panel)
                } else {
                    dispatch!(isa, |simd| interleave::<_, B>(
                        simd,
                        B::BYTES,
                        rows,
                        row_bytes,
                        panel
                    ))
                }
            },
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

    /// For a vector-quantized format, the magnitudes that each index stands for: 4 or 8 bytes each.
    pub fn grid(self) -> Option<Vec<u8>> {
        self.entry().grid.map(|list| list())
    }

    /// Decodes whole blocks.
    pub fn dequantize(self, bytes: &[u8], weights: &mut [f32]) {
        assert_eq!(bytes.len() * self.block_weights(), weights.len() * self.block_bytes());
        (self.entry().dequantize)(bytes, weights);
    }

    /// Decodes a row of a file to the values that it would have in a panel.
    pub fn dequantize_as_packed(self, bytes: &[u8], weights: &mut [f32]) {
        self.dequantize(bytes, weights);
        if self == Self::BF16 {
            weights.iter_mut().filter(|it| it.abs() < f32::MIN_POSITIVE).for_each(|it| *it = 0.0);
        }
    }

    /// Whether [`Self::quantize`] can write it.
    pub fn is_writable(self) -> bool {
        self.entry().encode.is_some()
    }

    /// Encodes whole blocks.
    pub fn quantize(self, weights: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len() * self.block_weights(), weights.len() * self.block_bytes());
        let encode = self.entry().encode.expect("the format is writable");
        bytes.fill(0);
        let blocks = bytes.chunks_exact_mut(self.block_bytes());
        weights
            .chunks_exact(self.block_weights())
            .zip(blocks)
            .for_each(|(x, block)| encode(x, block));
    }

    /// The bytes that the first so many columns take in a panel.
    pub(crate) fn panel_bytes(self, columns: usize) -> usize {
        let Entry { weights, bytes, row_alignment, .. } = *self.entry();
        // `weights` and `row_alignment` are powers of two, and divisions would show in a decoding step.
        let row_bytes = (columns >> weights.trailing_zeros()) * bytes;
        ((row_bytes + row_alignment - 1) & !(row_alignment - 1)) * PANEL
    }

    /// Writes up to a panel of consecutive `rows`, of `row_bytes` each, into `panel`.
    pub(crate) fn interleave(self, isa: Isa, rows: &[u8], row_bytes: usize, panel: &mut [u8]) {
        (self.entry().interleave)(isa, rows, row_bytes, panel);
        if self == Self::BF16 {
            bf16::flush_subnormals(isa, panel);
        }
    }

    /// Reads one row back out of some blocks of a panel.
    pub(crate) fn gather(self, panel: &[u8], row: usize, out: &mut [u8]) {
        (self.entry().gather)(panel, row, out);
    }

    /// Sets `sums` to the products of a panel with so many rows of `input`, over the input's columns.
    pub(crate) fn multiply(
        self,
        isa: Isa,
        panel: &[u8],
        input: &Input<'_>,
        sums: &mut [[f32; PANEL]],
    ) {
        let bytes = self.panel_bytes(input.columns.start)..self.panel_bytes(input.columns.end);
        (self.entry().multiply)(isa, &panel[bytes], input, sums);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

fn quantized<Q: Quantized>(isa: Isa, weights: &[u8], input: &Input<'_>, sums: &mut [[f32; PANEL]]) {
    let x = &input.quantized[input.columns.start / RUN * sums.len()..];
    dispatch!(isa, |simd| crate::quantized::multiply::<_, Q>(simd, weights, x, sums));
}

fn dense<D: Dense>(isa: Isa, weights: &[u8], input: &Input<'_>, sums: &mut [[f32; PANEL]]) {
    let matmul = streaming(weights, &input.floats[input.columns.start..], input.stride, sums);
    dispatch!(isa, |simd| matmul.run(simd, D::default()));
}

fn paired<B: Block>(isa: Isa, weights: &[u8], input: &Input<'_>, sums: &mut [[f32; PANEL]]) {
    let first_pair = input.columns.start * B::BYTES / dense_element::<B>();
    let x = &input.bf16[first_pair * bf16::values_per_pair(isa)..];
    bf16::multiply(isa, streaming(weights, x, input.bf16_stride, sums));
}

/// A matmul that prefetches the weights after its own. With few tokens it reads its own only once,
/// and stays a little ahead of itself. With more it has the time to fetch all of the next matmul's.
fn streaming<'a>(
    weights: &'a [u8],
    x: &'a [f32],
    x_stride: usize,
    sums: &'a mut [[f32; PANEL]],
) -> DenseMatmul<'a> {
    let distance = if sums.len() <= 2 { PREFETCH_BYTES } else { weights.len() };
    DenseMatmul {
        weights,
        x,
        x_stride,
        tokens: sums.len(),
        sums: sums.as_flattened_mut(),
        sums_stride: PANEL,
        accumulate: false,
        prefetch: Prefetch::of(weights).ahead(distance),
    }
}
