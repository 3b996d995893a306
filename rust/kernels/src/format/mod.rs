//! Weight formats, byte for byte as GGUF stores them. A new one is a file and a line in the table.

mod bytes;
mod fit;
mod float;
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

pub(crate) use self::float::{F16, F32};
use crate::activations::Activations;
use crate::block::{Block, Encode};
use crate::dense::{Dense, DenseMatmul};
use crate::interleave::{gather, interleave};
use crate::panel::{PANEL, PREFETCH_BYTES};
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
    BF16 = 30: float::Bf16, dense;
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
}

/// A tile of a matmul's input: F32 for the dense formats, and 8-bit for the quantized ones.
pub(crate) struct Input<'a> {
    /// `[rows][stride]`
    pub floats: &'a [f32],
    pub stride: usize,
    /// `[columns / RUN][rows]`
    pub quantized: &'a [Activations],
}

type Multiply = fn(Isa, &[u8], &Input<'_>, &mut [[f32; PANEL]]);

struct Entry {
    name: &'static str,
    weights: usize,
    bytes: usize,
    dequantize: fn(&[u8], &mut [f32]),
    encode: Option<Encode>,
    interleave: fn(Isa, &[u8], &mut [u8]),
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
            interleave: |isa, rows, panel| {
                dispatch!(isa, |simd| interleave::<_, B>(simd, rows, panel))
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

    /// Decodes whole blocks.
    pub fn dequantize(self, bytes: &[u8], weights: &mut [f32]) {
        assert_eq!(bytes.len() * self.block_weights(), weights.len() * self.block_bytes());
        (self.entry().dequantize)(bytes, weights);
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

    /// Writes up to a panel of consecutive `rows` into `panel`.
    pub(crate) fn interleave(self, isa: Isa, rows: &[u8], panel: &mut [u8]) {
        (self.entry().interleave)(isa, rows, panel);
    }

    /// Reads one row back out of some blocks of a panel.
    pub(crate) fn gather(self, panel: &[u8], row: usize, out: &mut [u8]) {
        (self.entry().gather)(panel, row, out);
    }

    /// Multiplies a panel by `sums.len()` rows of `input`, and adds the results to `sums`.
    pub(crate) fn multiply(
        self,
        isa: Isa,
        panel: &[u8],
        input: &Input<'_>,
        sums: &mut [[f32; PANEL]],
    ) {
        (self.entry().multiply)(isa, panel, input, sums);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

fn quantized<Q: Quantized>(isa: Isa, panel: &[u8], input: &Input<'_>, sums: &mut [[f32; PANEL]]) {
    dispatch!(isa, |simd| crate::quantized::multiply::<_, Q>(simd, panel, input.quantized, sums));
}

fn dense<D: Dense>(isa: Isa, panel: &[u8], input: &Input<'_>, sums: &mut [[f32; PANEL]]) {
    let matmul = DenseMatmul {
        weights: panel,
        lanes: PANEL,
        weights_stride: PANEL,
        x: input.floats,
        x_stride: input.stride,
        tokens: sums.len(),
        sums: sums.as_flattened_mut(),
        sums_stride: PANEL,
        prefetch_from: panel.as_ptr().wrapping_add(PREFETCH_BYTES),
    };
    matmul.run::<D>(isa);
}
