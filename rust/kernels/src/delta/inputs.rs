//! Turns a layer's projections into the recurrence's inputs: convolution, SiLU, the L2 norm of
//! queries and keys, and each head's decay and beta.

use std::io;
use std::ops::Range;

use super::shape::{DeltaShape, DeltaWeights, TILE_COLUMNS};
use crate::math::{exp, sigmoid, silu, softplus, sum_of_squares};
use crate::pool::Disjoint;
use crate::simd::dispatch;
use crate::{Buffer, Cpu};

/// A token's queries, its keys and its values are a task each, so that one token uses several threads.
const TASKS_PER_TOKEN: usize = 3;

/// A row for each token: queries, keys, values with each head padded to whole tiles, decays, betas.
pub(super) struct Inputs {
    shape: DeltaShape,
    stride: usize,
    rows: Buffer<f32>,
}

/// What one tile of a state reads of each token.
pub(super) struct TileInputs<'a> {
    rows: &'a [f32],
    stride: usize,
    key_dim: usize,
    /// Offsets in a row.
    query: usize,
    key: usize,
    value: usize,
    decay: usize,
    beta: usize,
}

impl Inputs {
    pub fn new(shape: DeltaShape, tokens: usize) -> io::Result<Self> {
        // An odd number of cache lines, or one head's keys would all fall in a few cache sets.
        let stride = (Self::values(shape).end + 2 * shape.value_heads).next_multiple_of(16) | 16;
        Ok(Self { shape, stride, rows: Buffer::zeroed(tokens * stride)? })
    }

    fn values(shape: DeltaShape) -> Range<usize> {
        let start = 2 * shape.key_heads * shape.key_dim;
        start..start + shape.value_heads * shape.tiles_per_head() * TILE_COLUMNS
    }

    /// Fills a row for each of `tokens`. `history` has the convolution's inputs before the first.
    pub fn prepare(
        &mut self,
        cpu: &mut Cpu,
        weights: &DeltaWeights,
        projections: &[f32],
        tokens: usize,
        history: &[f32],
    ) {
        let Self { shape, stride, .. } = *self;
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = shape;
        let (isa, channels, width) = (cpu.isa, shape.channels(), projections.len() / tokens);
        let (keys_width, values) = (key_heads * key_dim, Self::values(shape));
        let rows = Disjoint::new(&mut self.rows);
        cpu.pool.run(tokens * TASKS_PER_TOKEN, |task, _| {
            let (token, part) = (task / TASKS_PER_TOKEN, task % TASKS_PER_TOKEN);
            let input = |tap: usize| match (token + tap).checked_sub(taps - 1) {
                Some(row) => &projections[row * width..][..channels],
                None => &history[(token + tap) * channels..][..channels],
            };
            let end = if part < 2 { (part + 1) * keys_width } else { stride };
            // SAFETY: only this task has this part of this token's row.
            let out =
                unsafe { rows.slice(token * stride + part * keys_width..token * stride + end) };
            dispatch!(isa, |_| if part < 2 {
                convolve(&input, &weights.convolution, channels, part * keys_width, out);
                let scale = if part == 0 { 1.0 / (key_dim as f32).sqrt() } else { 1.0 };
                for head in out.chunks_exact_mut(key_dim) {
                    let factor = scale / (sum_of_squares(head) + DeltaShape::EPSILON).sqrt();
                    for x in head {
                        *x *= factor;
                    }
                }
            } else {
                let (heads, gates) = out.split_at_mut(values.len());
                for (head, out) in heads.chunks_exact_mut(values.len() / value_heads).enumerate() {
                    let first = values.start + head * value_dim;
                    convolve(&input, &weights.convolution, channels, first, &mut out[..value_dim]);
                }
                let raw = &projections[token * width + channels..][..2 * value_heads];
                for head in 0..value_heads {
                    let step = softplus(raw[value_heads + head] + weights.decay_bias[head]);
                    gates[head] = exp(weights.decay_rate[head] * step);
                    gates[value_heads + head] = sigmoid(raw[head]);
                }
            });
        });
    }

    /// The inputs of the tile that begins at `column` of a value head.
    pub fn of_tile(&self, head: usize, column: usize) -> TileInputs<'_> {
        let Self { shape, stride, .. } = *self;
        let (query, values) = (shape.key_head(head) * shape.key_dim, Self::values(shape));
        TileInputs {
            rows: &self.rows,
            stride,
            key_dim: shape.key_dim,
            query,
            key: query + shape.key_heads * shape.key_dim,
            value: values.start + head * shape.tiles_per_head() * TILE_COLUMNS + column,
            decay: values.end + head,
            beta: values.end + shape.value_heads + head,
        }
    }
}

impl TileInputs<'_> {
    #[inline(always)]
    pub fn query(&self, token: usize) -> &[f32] {
        &self.rows[token * self.stride + self.query..][..self.key_dim]
    }

    #[inline(always)]
    pub fn key(&self, token: usize) -> &[f32] {
        &self.rows[token * self.stride + self.key..][..self.key_dim]
    }

    #[inline(always)]
    pub fn value(&self, token: usize) -> &[f32] {
        &self.rows[token * self.stride + self.value..][..TILE_COLUMNS]
    }

    #[inline(always)]
    pub fn decay(&self, token: usize) -> f32 {
        self.rows[token * self.stride + self.decay]
    }

    #[inline(always)]
    pub fn beta(&self, token: usize) -> f32 {
        self.rows[token * self.stride + self.beta]
    }
}

/// The depthwise convolution and SiLU of the channels from `first` on. `input(tap)` has all
/// `channels` of the token that a tap applies to.
#[inline(always)]
fn convolve<'a>(
    input: &impl Fn(usize) -> &'a [f32],
    weights: &[f32],
    channels: usize,
    first: usize,
    out: &mut [f32],
) {
    out.fill(0.0);
    for (tap, weights) in weights.chunks_exact(channels).enumerate() {
        for ((out, x), weight) in out.iter_mut().zip(&input(tap)[first..]).zip(&weights[first..]) {
            *out = x.mul_add(*weight, *out);
        }
    }
    for x in out {
        *x = silu(*x);
    }
}

/// Moves the convolution's `history` on by the channels of so many `tokens`.
pub(super) fn remember(shape: DeltaShape, projections: &[f32], tokens: usize, history: &mut [f32]) {
    let (channels, new) = (shape.channels(), tokens.min(shape.taps - 1));
    history.copy_within(new * channels.., 0);
    let latest = projections.chunks_exact(projections.len() / tokens).rev().take(new);
    for (slot, row) in history.rchunks_exact_mut(channels).zip(latest) {
        slot.copy_from_slice(&row[..channels]);
    }
}
