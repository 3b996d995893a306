//! Operations on each token's row by itself: normalization, rotary positions and scaling.

use std::ops::Range;

use crate::linear::gate;
use crate::math::{sigmoid, sum_of_squares, tanh};
use crate::simd::dispatch;
use crate::{Activation, Cpu, Write};

/// Values that one task takes: enough work to be worth handing to another thread.
const VALUES_PER_TASK: usize = 8192;
/// Pairs that rotate together: one for each lane of the widest vector.
const PAIRS_AT_ONCE: usize = 16;

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Values `2i` and `2i + 1`, as GGUF files order a Llama's heads.
    Adjacent,
    /// Values `i` and `i + pairs`, as transformers orders them.
    Halves,
}

/// The parts of a row that rotate: `count` of them, `stride` apart, from `start` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Rotated {
    pub start: usize,
    pub count: usize,
    pub stride: usize,
}

/// Some columns of a row: `count` runs of `len`, which begin `stride` apart from `start` on. A
/// stride of 0 repeats one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Runs {
    pub start: usize,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Runs {
    /// The columns of all runs together.
    pub fn width(self) -> usize {
        self.count * self.len
    }

    fn of(self, row: &[f32]) -> impl Iterator<Item = &[f32]> {
        (0..self.count).map(move |run| &row[self.start + run * self.stride..][..self.len])
    }
}

impl Pairing {
    /// Applies RoPE to the start of `x`. `cos_sin` holds the angles' cosines, and then their sines.
    #[inline(always)]
    pub(crate) fn rotate(self, x: &mut [f32], cos_sin: &[f32]) {
        let pairs = cos_sin.len() / 2;
        let (cos, sin, x) = (&cos_sin[..pairs], &cos_sin[pairs..][..pairs], &mut x[..2 * pairs]);
        // The compiler would unroll a loop of unknown length so far that a head never fills it.
        let whole = pairs / PAIRS_AT_ONCE * PAIRS_AT_ONCE;
        for first in (0..pairs / PAIRS_AT_ONCE).map(|index| index * PAIRS_AT_ONCE) {
            self.rotate_pairs::<PAIRS_AT_ONCE>(x, first, cos, sin);
        }
        for first in whole..pairs {
            self.rotate_pairs::<1>(x, first, cos, sin);
        }
    }

    /// Rotates `COUNT` pairs of `x`, from the `first` on.
    #[inline(always)]
    fn rotate_pairs<const COUNT: usize>(
        self,
        x: &mut [f32],
        first: usize,
        cos: &[f32],
        sin: &[f32],
    ) {
        let pairs = cos.len();
        let [cos, sin]: [[f32; COUNT]; 2] =
            [cos[first..].as_chunks().0[0], sin[first..].as_chunks().0[0]];
        let rotate = |i: usize, a: f32, b: f32| [a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]];
        match self {
            Self::Adjacent => {
                for (i, pair) in x.as_chunks_mut().0[first..][..COUNT].iter_mut().enumerate() {
                    let [a, b] = *pair;
                    *pair = rotate(i, a, b);
                }
            }
            Self::Halves => {
                let [mut a, mut b]: [[f32; COUNT]; 2] =
                    [x[first..].as_chunks().0[0], x[pairs + first..].as_chunks().0[0]];
                for i in 0..COUNT {
                    [a[i], b[i]] = rotate(i, a[i], b[i]);
                }
                x[first..][..COUNT].copy_from_slice(&a);
                x[pairs + first..][..COUNT].copy_from_slice(&b);
            }
        }
    }
}

#[inline(always)]
pub(crate) fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (sum_of_squares(x) / x.len() as f32 + epsilon).sqrt()
}

impl Cpu {
    /// Scales each row of `x` to a root mean square of 1, then by `weight`.
    pub fn rms_norm(
        &mut self,
        x: &[f32],
        weight: &[f32],
        epsilon: f32,
        out: &mut [f32],
        write: Write,
    ) {
        let (isa, width) = (self.isa, weight.len());
        assert!(x.len() == out.len() && x.len().is_multiple_of(width));
        self.for_rows(out, width, |row, out| {
            let x = &x[row * width..][..width];
            dispatch!(isa, |_| {
                let scale = inverse_rms(x, epsilon);
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = if write == Write::Add {
                        *out + x * scale * weight
                    } else {
                        x * scale * weight
                    };
                }
            });
        });
    }

    /// Applies RMS norm in place to each head of `weight.len()` values, within `columns` of each
    /// row of `width` values.
    pub fn norm_heads(
        &mut self,
        x: &mut [f32],
        width: usize,
        columns: Range<usize>,
        weight: &[f32],
        epsilon: f32,
    ) {
        let isa = self.isa;
        self.for_rows(x, width, |_, row| {
            dispatch!(isa, |_| for head in row[columns.clone()].chunks_exact_mut(weight.len()) {
                let scale = inverse_rms(head, epsilon);
                for (x, weight) in head.iter_mut().zip(weight) {
                    *x = *x * scale * weight;
                }
            });
        });
    }

    /// Applies RoPE to the same parts of every row of `x`. The table `cos_sin` has a row for each:
    /// the cosines of its angles, then their sines.
    pub fn rotate(
        &mut self,
        x: &mut [f32],
        width: usize,
        parts: Rotated,
        cos_sin: &[f32],
        pairing: Pairing,
    ) {
        let (isa, len) = (self.isa, cos_sin.len() * width / x.len());
        self.for_rows(x, width, |row, x| {
            dispatch!(isa, |_| for part in 0..parts.count {
                pairing.rotate(
                    &mut x[parts.start + part * parts.stride..],
                    &cos_sin[row * len..][..len],
                );
            });
        });
    }

    /// Multiplies each row of `x` by the activation of some columns of the same row of `gates`.
    pub fn gate(&mut self, gates: &[f32], columns: Runs, activation: Activation, x: &mut [f32]) {
        let (isa, stride) = (self.isa, gates.len() * columns.width() / x.len());
        self.for_rows(x, columns.width(), |row, x| {
            for (gates, x) in
                columns.of(&gates[row * stride..]).zip(x.chunks_exact_mut(columns.len))
            {
                gate(isa, activation, gates, x);
            }
        });
    }

    /// Multiplies each head of `dim` values in `x` by the sigmoid of its own one of `gates`.
    pub fn gate_heads(&mut self, gates: &[f32], dim: usize, x: &mut [f32]) {
        assert_eq!(gates.len() * dim, x.len());
        let isa = self.isa;
        self.for_rows(x, dim, |head, x| {
            dispatch!(isa, |_| {
                let factor = sigmoid(gates[head]);
                for x in x {
                    *x *= factor;
                }
            });
        });
    }

    /// Gathers some columns of each row of `x` into the same row of `out`.
    pub fn gather(&mut self, x: &[f32], columns: Runs, out: &mut [f32], write: Write) {
        let stride = x.len() * columns.width() / out.len();
        self.for_rows(out, columns.width(), |row, out| {
            for (x, out) in columns.of(&x[row * stride..]).zip(out.chunks_exact_mut(columns.len)) {
                match write {
                    Write::Replace => out.copy_from_slice(x),
                    Write::Add => out.iter_mut().zip(x).for_each(|(out, x)| *out += x),
                }
            }
        });
    }

    /// Replaces each value with its activation.
    pub fn activate(&mut self, x: &mut [f32], activation: Activation) {
        let isa = self.isa;
        self.pool.for_chunks(x, VALUES_PER_TASK, |_, x| activation.apply(isa, x));
    }

    /// Multiplies each value by `factor`.
    pub fn scale(&mut self, x: &mut [f32], factor: f32) {
        self.pool.for_chunks(x, VALUES_PER_TASK, |_, x| x.iter_mut().for_each(|x| *x *= factor));
    }

    /// Replaces each value with `cap * tanh(value / cap)`.
    pub fn soft_cap(&mut self, x: &mut [f32], cap: f32) {
        let isa = self.isa;
        self.pool.for_chunks(x, VALUES_PER_TASK, |_, x| {
            dispatch!(isa, |_| for x in x {
                *x = cap * tanh(*x / cap)
            });
        });
    }

    /// Calls `work(index, row)` for each row of `x`, in tasks of about [`VALUES_PER_TASK`] values.
    pub(crate) fn for_rows(
        &mut self,
        x: &mut [f32],
        width: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let rows = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_chunks(x, rows * width, |task, x| {
            for (row, x) in x.chunks_exact_mut(width).enumerate() {
                work(task * rows + row, x);
            }
        });
    }
}
