//! Elementwise functions and reductions in plain Rust, shaped so that the compiler vectorizes them.
//!
//! A reduction keeps 16 partial results whatever the vector width, and folds them in one order.

use crate::simd::{Isa, dispatch};

/// Partial results in a reduction: one for each lane of the widest vector.
const PARTIALS: usize = 16;

/// Adding this to a small float rounds it to an integer, which lands in the low mantissa bits.
pub(crate) const ROUNDING_BIAS: f32 = 12_582_912.0;

/// `e^x` within 2 ulp. It is 0 below -64, so that no subnormal slows a later multiplication, and
/// saturates at `e^88`.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    exp_each([x])[0]
}

/// [`exp`] of several numbers, a step of all at a time, so that no step waits for the one before it.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(crate) fn exp_each<const N: usize>(x: [f32; N]) -> [f32; N] {
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let (mut shifted, mut r, mut series) = (x, x, [1.0 / 5040.0_f32; N]);
    for i in 0..N {
        let capped = if x[i] > 88.0 { 88.0 } else { x[i] };
        shifted[i] = capped.mul_add(std::f32::consts::LOG2_E, ROUNDING_BIAS);
        let n = shifted[i] - ROUNDING_BIAS;
        r[i] = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, capped));
    }
    for term in TAYLOR {
        for i in 0..N {
            series[i] = series[i].mul_add(r[i], term);
        }
    }
    for i in 0..N {
        let two_to_n = f32::from_bits((shifted[i].to_bits() << 23).wrapping_add(1.0_f32.to_bits()));
        series[i] = if x[i] < -64.0 { 0.0 } else { series[i] * two_to_n };
    }
    series
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `ln(1 + e^x)`, which is `max(x, 0) + 2 * atanh(y / (2 + y))` with `y = e^-|x|`. The argument of
/// `atanh` is at most a third, so eight terms of its series reach single precision.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    let y = exp(-x.abs());
    let s = y / (2.0 + y);
    let mut series = 0.0_f32;
    for odd in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(s * s, 2.0 / odd);
    }
    series.mul_add(s, greater(x, 0.0))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// GELU is `x * (1 + tanh(y)) / 2`, which is `x * sigmoid(2 * y)`, with
/// `y = sqrt(2 / pi) * (x + 0.044715 * x^3)`. This is `-2 * y`.
#[inline(always)]
pub(crate) fn gelu_exponent(x: f32) -> f32 {
    -1.595_769_2 * x * (x * x).mul_add(0.044_715, 1.0)
}

/// `x * P(X < x)` for a standard normal `X`, within about 1e-6. The tail's probability is the
/// reciprocal of a polynomial's 16th power (Abramowitz and Stegun, 7.1.28), here in powers of `|x|`.
#[inline(always)]
pub(crate) fn exact_gelu(x: f32) -> f32 {
    const TERMS: [f32; 6] =
        [4.889_064e-5, 3.800_357_5e-5, 3.277_626_3e-3, 2.114_100_6e-2, 4.986_734_7e-2, 1.0];
    // The tail is below 1e-14 from there on, and the power would soon overflow.
    let t = if x.abs() > 8.0 { 8.0 } else { x.abs() };
    let mut power = 5.382_975e-6_f32;
    for term in TERMS {
        power = power.mul_add(t, term);
    }
    for _ in 0..4 {
        power *= power;
    }
    (t / power).mul_add(-0.5, greater(x, 0.0))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    1.0 - 2.0 / (1.0 + exp(2.0 * x))
}

#[inline(always)]
fn reduce(
    values: &[f32],
    start: f32,
    step: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut partials = [start; PARTIALS];
    let (chunks, tail) = values.as_chunks::<PARTIALS>();
    for chunk in chunks {
        for i in 0..PARTIALS {
            partials[i] = step(partials[i], chunk[i]);
        }
    }
    for (partial, &x) in partials.iter_mut().zip(tail) {
        *partial = step(*partial, x);
    }
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            partials[i] = join(partials[i], partials[i + width]);
        }
    }
    partials[0]
}

/// The greater of the two, or `a` if either is NaN: one instruction, unlike `f32::max`.
#[inline(always)]
pub(crate) fn greater(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, greater, greater)
}

#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |sum, x| sum + x, |a, b| a + b)
}

#[inline(always)]
pub(crate) fn sum_of_squares(values: &[f32]) -> f32 {
    reduce(values, 0.0, |sum, x| x.mul_add(x, sum), |a, b| a + b)
}

impl Isa {
    /// The greatest value, skipping NaN.
    pub fn max(self, values: &[f32]) -> f32 {
        dispatch!(self, |_| max(values))
    }

    /// The dot product of two vectors of one length.
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        assert_eq!(a.len(), b.len());
        let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<PARTIALS>(), b.as_chunks::<PARTIALS>());
        dispatch!(self, |_| {
            let mut partials = [0.0; PARTIALS];
            for (a, b) in a.iter().zip(b) {
                partials = std::array::from_fn(|i| a[i].mul_add(b[i], partials[i]));
            }
            a_tail.iter().zip(b_tail).fold(sum(&partials), |total, (a, b)| a.mul_add(*b, total))
        })
    }

    /// Whether every value is finite.
    pub fn all_finite(self, values: &[f32]) -> bool {
        dispatch!(self, |_| reduce(values, 0.0, |sum, x| x.mul_add(0.0, sum), |a, b| a + b) == 0.0)
    }

    /// Replaces each `x` with `e^((x - shift) * scale)`, and returns their sum.
    pub fn exponentiate(self, values: &mut [f32], shift: f32, scale: f32) -> f32 {
        dispatch!(self, |_| {
            for x in values.iter_mut() {
                *x = exp((*x - shift) * scale);
            }
            sum(values)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_total() {
        for step in -64_000..88_000 {
            let x = step as f32 / 1000.0;
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!(exp(0.0), 1.0);
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert_eq!(exp(f32::INFINITY), exp(88.0));
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn exact_gelu_integrates_the_normal_density() {
        let density = |x: f64| (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
        let mut probability = 0.0;
        for step in -12_000..12_000 {
            let x = f64::from(step) / 1000.0;
            let error = f64::from(exact_gelu(x as f32)) - x * probability;
            assert!(error.abs() < 2e-6, "gelu({x}) is off by {error}");
            probability += (density(x) + 4.0 * density(x + 0.0005) + density(x + 0.001)) / 6000.0;
        }
        assert!(exact_gelu(f32::NAN).is_nan());
    }

    #[test]
    fn softplus_is_accurate() {
        for step in -60_000..60_000 {
            let x = step as f32 / 1000.0;
            let error = f64::from(softplus(x)) / f64::from(x).exp().ln_1p() - 1.0;
            assert!(error.abs() < 4.0 * f64::from(f32::EPSILON), "softplus({x}) is off by {error}");
        }
    }
}
