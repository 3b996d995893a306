//! How keys and values are rounded to 16-bit integers, in panels for the dense matmul.
//!
//! Each key and each value gets a power of two as its scale, which brings its largest magnitude
//! just under 2^13. A scale depends on that one position alone, so a query gets the same bits
//! whether or not later positions have been written.

use crate::kv::BLOCK;
use crate::math::ROUNDING_BIAS;
use crate::panel::PANEL;
use crate::simd::Simd;
use crate::{KvType, PAGE_TOKENS};

/// No rounded key or value has a magnitude above `1 << MAGNITUDE_BITS`.
pub(super) const MAGNITUDE_BITS: usize = 13;
/// The bytes of one row of a panel: two 16-bit integers in each lane.
pub(super) const PAIR_ROW: usize = 4 * PANEL;

pub(super) const CELL: usize = 2;
/// The cells in a Q8_0 block: one for the scale, and one for each two codes.
pub(super) const BLOCK_CELLS: usize = 1 + BLOCK / 2;

/// A number for each position of a page.
pub(super) type Scales = [f32; PAGE_TOKENS];

/// Two F16 cells in each lane without their signs. As integers, those sort as magnitudes do, with
/// NaN last.
#[inline(always)]
pub(super) fn magnitudes<S: Simd>(simd: S, cells: S::I) -> S::I {
    simd.and(cells, simd.splat_int(0x7fff_7fff))
}

/// The scale for the largest F16 magnitude of a position: of its values, or of its blocks' scales.
#[inline(always)]
pub(super) fn scale_for<S: Simd>(simd: S, storage: KvType, largest: S::I) -> S::F {
    /// 2^112, the difference between the exponent biases of F32 and F16.
    const REBIAS: f32 = (1_u128 << 112) as f32;
    let exponent = simd.max_int(simd.and(largest, simd.splat_int(0x7c00)), simd.splat_int(0x400));
    let power = simd.mul(simd.float_from_bits(simd.shl(exponent, 13)), simd.splat(REBIAS));
    // This overflows just for a NaN's exponent, whose infinite scale then reaches the output.
    let raised = simd.mul(power, simd.splat(REBIAS));
    let largest_code = if storage == KvType::F16 { 1.0 } else { 128.0 };
    simd.mul(raised, simd.splat(largest_code / (1 << (MAGNITUDE_BITS - 1)) as f32 / REBIAS))
}

/// The inverse of a power of two, by negating its exponent.
#[inline(always)]
pub(super) fn inverse<S: Simd>(simd: S, power: S::F) -> S::F {
    simd.float_from_bits(simd.sub_int(simd.splat_int(0x7f00_0000), simd.to_bits(power)))
}

/// The integer nearest to `x * factor`, in the low 16 bits of each lane.
#[inline(always)]
pub(super) fn round<S: Simd>(simd: S, x: S::F, factor: S::F) -> S::I {
    simd.to_bits(simd.mul_add(x, factor, simd.splat(ROUNDING_BIAS)))
}

/// The signed byte that starts at this bit of each lane.
#[inline(always)]
pub(super) fn signed_byte<S: Simd>(simd: S, lanes: S::I, bit: usize) -> S::F {
    simd.to_float(simd.sar(simd.shl(lanes, 24 - bit), 24))
}
