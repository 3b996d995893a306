//! Activations in 8 bits, as every quantized weight format multiplies them.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};

use crate::math::ROUNDER;
use crate::simd::Simd;

/// Columns that share an activation scale.
pub(crate) const RUN: usize = 32;

/// One token's activations for one run of columns: `x[i]` is about `scale * codes[i]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Activations {
    pub codes: [[i8; 4]; RUN / 4],
    pub scale: f32,
    /// `scale * sum(codes)`, for formats that add an offset to their weights.
    pub total: f32,
    /// The same for the first and the second 16 codes.
    pub half_totals: [f32; 2],
    /// `-128 * sum(codes)`: shifted right, it cancels the zero point of unsigned weights.
    pub bias: i32,
    /// The same for the first 16 codes.
    pub first_half_bias: i32,
}

impl Activations {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, x: &[f32; RUN]) -> Self {
        // Magnitudes order as their bits do, and this way a NaN wins and reaches the output.
        let mut largest = 0;
        for x in x {
            largest = largest.max(x.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };

        // Left to itself, the compiler makes a tangle of shuffles of this.
        let mut rounded = [0.0; RUN];
        for at in (0..RUN).step_by(S::LANES) {
            let sum = simd.mul_add(simd.load(&x[at..]), simd.splat(inverse), simd.splat(ROUNDER));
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
