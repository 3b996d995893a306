//! The search for scales that the quantizers share.
//!
//! Each candidate scale gives a set of codes, and least squares then gives the best scale for those
//! codes. The errors of large weights count for more, because those weights affect a matmul more.

use crate::math::ROUNDING_BIAS;

/// The code in `low..=high` that is nearest to `x`.
#[inline]
pub(super) fn nearest(x: f32, low: f32, high: f32) -> f32 {
    (x.clamp(low, high) + ROUNDING_BIAS) - ROUNDING_BIAS
}

/// `1 / x`, or 0 for a block of zeroes.
pub(super) fn inverse(x: f32) -> f32 {
    if x.is_normal() { 1.0 / x } else { 0.0 }
}

/// The value of greatest magnitude, with its sign.
pub(super) fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |best, &x| if x.abs() > best.abs() { x } else { best })
}

/// The unsigned code of `x` on a grid of `2 * zero` steps of `scale`, with 0 at `zero`.
pub(super) fn symmetric_code(x: f32, scale: f32, zero: f32) -> u8 {
    (nearest(x * inverse(scale), -zero, zero - 1.0) + zero) as u8
}

/// Adds up `term(i)` for `i` below `N` in four lanes, which the compiler can vectorize.
#[inline(always)]
fn total<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let mut lanes = [0.0; 4];
    for i in 0..N / 4 {
        for (lane, sum) in lanes.iter_mut().enumerate() {
            *sum += term(4 * i + lane);
        }
    }
    lanes.iter().sum()
}

/// How much the error of each weight counts.
pub(super) fn importance<const N: usize>(x: &[f32; N]) -> [f32; N] {
    let typical = (total::<N>(|i| x[i] * x[i]) / N as f32).sqrt();
    x.map(|x| typical + x.abs())
}

/// A scale for `x = scale * code`, with codes in `-zero..zero`.
pub(super) fn symmetric_scale<const N: usize>(x: &[f32; N], zero: f32) -> f32 {
    let (weight, per_extreme) = (importance(x), inverse(extreme(x)));
    let (mut best_scale, mut best_gain) = (0.0, 0.0);
    for nudge in -8..=8 {
        // The extreme goes to the negative end, which has one more step.
        let inverse_scale = -(zero + nudge as f32 / 8.0) * per_extreme;
        let codes = x.map(|x| nearest(x * inverse_scale, -zero, zero - 1.0));
        let cross = total::<N>(|i| weight[i] * codes[i] * x[i]);
        let scale = cross * inverse(total::<N>(|i| weight[i] * codes[i] * codes[i]));
        if scale * cross > best_gain {
            (best_scale, best_gain) = (scale, scale * cross);
        }
    }
    best_scale
}

/// A scale and a min, neither negative, for `x = scale * code - min` with codes in `0..=max_code`.
pub(super) fn asymmetric_scale_min<const N: usize>(x: &[f32; N], max_code: f32) -> (f32, f32) {
    let weight = importance(x);
    let (low, high) =
        x.iter().fold((0.0_f32, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let (w, wx) = (total::<N>(|i| weight[i]), total::<N>(|i| weight[i] * x[i]));

    let mut best = ((high - low) / max_code, -low);
    let mut best_error = asymmetric_error(x, &weight, max_code, best);
    for nudge in -8..=8 {
        let inverse_scale = (max_code + nudge as f32 / 8.0) * inverse(high - low);
        let codes = x.map(|x| nearest((x - low) * inverse_scale, 0.0, max_code));
        let wc = total::<N>(|i| weight[i] * codes[i]);
        let wcc = total::<N>(|i| weight[i] * codes[i] * codes[i]);
        let wcx = total::<N>(|i| weight[i] * codes[i] * x[i]);
        let scale = (w * wcx - wc * wx) * inverse(w * wcc - wc * wc);
        let min = (scale * wc - wx) * inverse(w);
        let candidate = if min >= 0.0 { (scale, min) } else { (wcx * inverse(wcc), 0.0) };
        let error = asymmetric_error(x, &weight, max_code, candidate);
        if candidate.0 >= 0.0 && error < best_error {
            (best, best_error) = (candidate, error);
        }
    }
    best
}

/// The weighted squared error of rounding `x` to the grid `scale * code - min`.
pub(super) fn asymmetric_error<const N: usize>(
    x: &[f32; N],
    weight: &[f32; N],
    max_code: f32,
    (scale, min): (f32, f32),
) -> f32 {
    let inverse_scale = inverse(scale);
    total::<N>(|i| {
        let error = nearest((x[i] + min) * inverse_scale, 0.0, max_code) * scale - min - x[i];
        weight[i] * error * error
    })
}
