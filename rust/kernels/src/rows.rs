//! Operations on each token's row by itself: normalization and rotary positions.

use crate::math::sum_of_squares;
use crate::simd::dispatch;
use crate::{Cpu, Heads};

/// Values worth handing to another thread.
const VALUES_PER_TASK: usize = 8192;

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Values `2i` and `2i + 1`, as GGUF files order a Llama's heads.
    Adjacent,
    /// Values `i` and `i + pairs`, as transformers orders them.
    Halves,
}

impl Cpu {
    /// Scales each row of `x` to a root mean square of 1, then by `weight`.
    pub fn rms_norm(&mut self, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        let (isa, width) = (self.isa, weight.len());
        assert!(x.len() == out.len() && x.len().is_multiple_of(width));
        self.for_rows(out, width, |row, out| {
            let x = &x[row * width..][..width];
            dispatch!(isa, |_| {
                let scale = 1.0 / (sum_of_squares(x) / width as f32 + epsilon).sqrt();
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = x * scale * weight;
                }
            });
        });
    }

    /// Rotates the queries and keys in every row of `qkv`.
    ///
    /// `turns` holds a row for each row of `qkv`: the cosines of its angles, then their sines.
    pub fn rotate(&mut self, qkv: &mut [f32], heads: Heads, turns: &[f32], pairing: Pairing) {
        let (isa, width, dim, pairs) = (self.isa, heads.qkv_width(), heads.dim, heads.dim / 2);
        assert_eq!(turns.len(), qkv.len() / width * dim);
        self.for_rows(qkv, width, |row, x| {
            let (cos, sin) = (&turns[row * dim..][..pairs], &turns[row * dim + pairs..][..pairs]);
            let turn =
                |i: usize, a: f32, b: f32| (a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]);
            dispatch!(isa, |_| for head in
                x[..(heads.queries + heads.kv) * dim].chunks_exact_mut(dim)
            {
                match pairing {
                    Pairing::Adjacent => {
                        let head = &mut head.as_chunks_mut().0[..pairs];
                        for (i, [a, b]) in head.iter_mut().enumerate() {
                            (*a, *b) = turn(i, *a, *b);
                        }
                    }
                    Pairing::Halves => {
                        let (first, second) = head.split_at_mut(pairs);
                        for (i, (a, b)) in first.iter_mut().zip(second).enumerate() {
                            (*a, *b) = turn(i, *a, *b);
                        }
                    }
                }
            });
        });
    }

    fn for_rows(&mut self, x: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let rows = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_chunks(x, rows * width, |task, x| {
            for (row, x) in x.chunks_exact_mut(width).enumerate() {
                work(task * rows + row, x);
            }
        });
    }
}
