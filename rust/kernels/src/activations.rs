//! Activations quantized to 8 bits: the input of every matmul with quantized weights.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};

use crate::math::ROUNDING_BIAS;
use crate::simd::Simd;

/// The length of a run: consecutive columns that share an activation scale. It is the smallest
/// block of any quantized format, and divides all the others.
pub(crate) const RUN: usize = 32;

/// One token's activations for one run of columns: `x[i]` is about `scale * codes[i]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Activations {
    pub codes: [[i8; 4]; RUN / 4],
    pub scale: f32,
    /// `scale * sum(codes)`, for formats that add an offset to their weights.
    pub total: f32,
    /// `total` for the first and for the second 16 codes.
    pub half_totals: [f32; 2],
    /// `-128 * sum(codes)`: shifted right, it cancels the zero point of unsigned weights.
    pub bias: i32,
    /// `bias` for the first 16 codes.
    pub first_half_bias: i32,
}

impl Activations {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, x: &[f32; RUN]) -> Self {
        // Comparing bits orders magnitudes correctly, and lets a NaN win and reach the output.
        let mut largest = 0;
        for x in x {
            largest = largest.max(x.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };

        // Explicit vectors and `black_box` keep the compiler from turning this into many shuffles.
        let mut rounded = [0.0; RUN];
        for at in (0..RUN).step_by(S::LANES) {
            let sum =
                simd.mul_add(simd.load(&x[at..]), simd.splat(inverse), simd.splat(ROUNDING_BIAS));
            simd.store(sum, &mut rounded[at..]);
        }
        let (rounded, mut codes) = (black_box(&rounded), [0; RUN]);
        for (code, x) in codes.iter_mut().zip(rounded) {
            *code = x.to_bits() as i8;
        }
        let codes = *black_box(&codes);
        let (mut first, mut second) = (0, 0);
        for i in 0..RUN / 2 {
            first += i32::from(codes[i]);
            second += i32::from(codes[i + RUN / 2]);
        }
        Self {
            codes: bytemuck::cast(codes),
            scale,
            total: scale * (first + second) as f32,
            half_totals: [scale * first as f32, scale * second as f32],
            bias: -128 * (first + second),
            first_half_bias: -128 * first,
        }
    }
}
