// The functions of rust/kernels/src/math.rs and attention/record.rs, operation for operation.
//
// Kernels are compiled without contraction, so a multiply-add is fused only where it says `fmaf`.
// Division and square root are IEEE's, and subnormal numbers are kept.
#pragma once

#include "common.cuh"

// Adding this to a small float rounds it to an integer, which lands in the low mantissa bits.
constexpr float ROUNDING_BIAS = 12582912.0f;
constexpr float SMALLEST_NORMAL = 0x1p-126f;
constexpr float LOG2_E = 1.44269504088896340736f;
// A floating-point reduction over a row keeps so many partial results, one in each lane of half a warp.
constexpr u32 PARTIALS = 16;

// The integer nearest to `x * factor`, in the low 16 bits.
DEVICE u32 round_scaled(float x, float factor) { return bits_of(fmaf(x, factor, ROUNDING_BIAS)); }

DEVICE float exponential(float x) {
    constexpr double LN_2 = 0.693147180559945309417;
    constexpr float LN_2_HIGH = float(LN_2), LN_2_LOW = float(LN_2 - double(LN_2_HIGH));
    const float capped = x > 88.0f ? 88.0f : x;
    const float shifted = fmaf(capped, LOG2_E, ROUNDING_BIAS);
    const float n = shifted - ROUNDING_BIAS;
    const float r = fmaf(n, -LN_2_LOW, fmaf(n, -LN_2_HIGH, capped));
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    float series = 1.0f / 5040;
    UNROLL for (const float term : terms) series = fmaf(series, r, term);
    const float two_to_n = from_bits((bits_of(shifted) << 23) + bits_of(1.0f));
    return x < -64.0f ? 0.0f : series * two_to_n;
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }
DEVICE float silu(float x) { return x / (1.0f + exponential(-x)); }
DEVICE float gelu(float x) { return x / (1.0f + exponential(-1.5957692f * x * fmaf(x * x, 0.044715f, 1.0f))); }
DEVICE float hyperbolic_tangent(float x) { return 1.0f - 2.0f / (1.0f + exponential(2.0f * x)); }

DEVICE float exact_gelu(float x) {
    const float terms[] = {4.889064e-5f, 3.8003575e-5f, 3.2776263e-3f, 2.1141006e-2f, 4.9867347e-2f, 1.0f};
    const float t = fabsf(x) > 8.0f ? 8.0f : fabsf(x);
    float power = 5.382975e-6f;
    UNROLL for (const float term : terms) power = fmaf(power, t, term);
    UNROLL for (u32 squaring = 0; squaring < 4; ++squaring) power *= power;
    return fmaf(t / power, -0.5f, greater(x, 0.0f));
}

DEVICE float softplus(float x) {
    const float y = exponential(-fabsf(x)), s = y / (2.0f + y);
    float series = 0.0f;
    UNROLL for (int odd = 15; odd > 0; odd -= 2) series = fmaf(series, s * s, 2.0f / float(odd));
    return fmaf(series, s, greater(x, 0.0f));
}

// Adds up the partial sums of half a warp in the CPU's order: the farthest lanes first.
DEVICE float fold_partials(float partial) {
    UNROLL for (int distance = PARTIALS / 2; distance > 0; distance /= 2) {
        partial += __shfl_xor_sync(WHOLE_WARP, partial, distance);
    }
    return partial;
}

// Adds the squares of this lane's share of `values` to its partial sum.
DEVICE float add_squares(float partial, const float* values, u32 len) {
    // The loads of a batch are in flight together, and only the multiply-adds wait for each other.
    constexpr u32 BATCH = 8;
    u32 at = lane() % PARTIALS;
    for (; at + (BATCH - 1) * PARTIALS < len; at += BATCH * PARTIALS) {
        float x[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; ++i) x[i] = values[at + i * PARTIALS];
        UNROLL for (u32 i = 0; i < BATCH; ++i) partial = fmaf(x[i], x[i], partial);
    }
    for (; at < len; at += PARTIALS) partial = fmaf(values[at], values[at], partial);
    return partial;
}

// How two partial results of the online softmax are added up: both are rescaled to the greater of
// their maxima.
struct Rescaling {
    float earlier, later;

    static DEVICE Rescaling between(float earlier_maximum, float later_maximum) {
        const float greatest = greater(earlier_maximum, later_maximum);
        return {exponential(earlier_maximum - greatest), exponential(later_maximum - greatest)};
    }

    DEVICE float merge(float total, float value) const { return fmaf(value, later, total * earlier); }
};

// What multiplies a head's weighted sum of values once it has taken in every span. `sinks` may be null.
DEVICE float softmax_factor(float maximum, float sum, const float* sinks, u32 head) {
    if (!sinks) return 1.0f / sum;
    const Rescaling rescaling = Rescaling::between(maximum, sinks[head]);
    return rescaling.earlier / (sum * rescaling.earlier + rescaling.later);
}
