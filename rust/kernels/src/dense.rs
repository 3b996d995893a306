//! Matmul of floating-point weights with floating-point inputs. Attention uses it too, with keys or
//! values as the weights.
//!
//! Each SIMD lane holds one output, whose terms are added in order, so the tile shapes below affect
//! only speed.

use crate::block::Block;
use crate::simd::{Isa, Simd, dispatch, prefetch};

/// An unquantized format, whose block is a single floating-point weight.
pub(crate) trait Dense: Block {
    fn load<S: Simd>(simd: S, from: &[u8]) -> S::F;
}

/// `sums[t][lane] += x[t][k] * weights[k][lane]`, for each `k` in order.
pub(crate) struct DenseMatmul<'a> {
    /// `[depth][weights_stride]`
    pub weights: &'a [u8],
    /// Outputs per token. A multiple of 16, the lanes of the widest vector.
    pub lanes: usize,
    pub weights_stride: usize,
    /// `[tokens][x_stride]`
    pub x: &'a [f32],
    pub x_stride: usize,
    /// `[tokens][sums_stride]`
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    pub tokens: usize,
    /// The start of the memory to prefetch while this matmul runs, as many bytes as `weights` has.
    pub prefetch_from: *const u8,
}

impl DenseMatmul<'_> {
    pub fn run<D: Dense>(self, isa: Isa) {
        dispatch!(isa, |simd| self.tiles::<_, D>(simd));
    }

    #[inline(always)]
    fn tiles<S: Simd, D: Dense>(mut self, simd: S) {
        let mut token = 0;
        while token < self.tokens {
            // Two vectors for each of 8 tokens take 16 of 32 registers; for 6 tokens, 12 of 16.
            token += match self.tokens - token {
                8.. if S::HAS_32_REGISTERS => self.rows::<S, D, 8>(simd, token),
                6.. => self.rows::<S, D, 6>(simd, token),
                4.. => self.rows::<S, D, 4>(simd, token),
                3 => self.rows::<S, D, 3>(simd, token),
                2 => self.rows::<S, D, 2>(simd, token),
                _ => self.rows::<S, D, 1>(simd, token),
            };
        }
    }

    #[inline(always)]
    fn rows<S: Simd, D: Dense, const TOKENS: usize>(&mut self, simd: S, token: usize) -> usize {
        let mut lane = 0;
        // A tile of few tokens is made wider, so that it has enough independent sums to hide the
        // latency of a multiply-add.
        while TOKENS <= 3 && lane + 4 * S::LANES <= self.lanes {
            self.tile::<S, D, TOKENS, 4>(simd, token, lane);
            lane += 4 * S::LANES;
        }
        while lane + 2 * S::LANES <= self.lanes {
            self.tile::<S, D, TOKENS, 2>(simd, token, lane);
            lane += 2 * S::LANES;
        }
        if S::LANES == 16 && lane < self.lanes {
            self.tile::<S, D, TOKENS, 1>(simd, token, lane);
        }
        TOKENS
    }

    // Indexed loops over the constant sizes unroll into registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    fn tile<S: Simd, D: Dense, const TOKENS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        token: usize,
        lane: usize,
    ) {
        let row_bytes = self.weights_stride * D::BYTES;
        let depth = self.weights.len() / row_bytes;
        let sums_at = token * self.sums_stride + lane;
        let mut x = [&self.x[..0]; TOKENS];
        let mut sums = [[simd.splat(0.0); VECTORS]; TOKENS];
        for t in 0..TOKENS {
            x[t] = &self.x[(token + t) * self.x_stride..][..depth];
            for v in 0..VECTORS {
                sums[t][v] = simd.load(&self.sums[sums_at + t * self.sums_stride + v * S::LANES..]);
            }
        }
        let columns = lane * D::BYTES..(lane + VECTORS * S::LANES) * D::BYTES;
        assert!(columns.start <= columns.end && columns.end <= row_bytes);
        for (k, row) in (0..depth).zip(self.weights.chunks_exact(row_bytes)) {
            let (at, row) = (
                k * row_bytes + columns.start,
                &row[columns.start..][..VECTORS * S::LANES * D::BYTES],
            );
            for line in 0..row.len().div_ceil(64) {
                prefetch(self.prefetch_from.wrapping_add(at + 64 * line));
            }
            // Of inputs and weights, whichever take fewer registers are loaded first and held.
            if TOKENS < VECTORS {
                let mut xs = [simd.splat(0.0); TOKENS];
                for t in 0..TOKENS {
                    xs[t] = simd.splat(x[t][k]);
                }
                for v in 0..VECTORS {
                    let weights = D::load(simd, &row[v * S::LANES * D::BYTES..]);
                    for t in 0..TOKENS {
                        sums[t][v] = simd.mul_add(xs[t], weights, sums[t][v]);
                    }
                }
                continue;
            }
            let mut weights = [simd.splat(0.0); VECTORS];
            for v in 0..VECTORS {
                weights[v] = D::load(simd, &row[v * S::LANES * D::BYTES..]);
            }
            for t in 0..TOKENS {
                let x = simd.splat(x[t][k]);
                for v in 0..VECTORS {
                    sums[t][v] = simd.mul_add(x, weights[v], sums[t][v]);
                }
            }
        }
        for t in 0..TOKENS {
            for v in 0..VECTORS {
                let at = sums_at + t * self.sums_stride + v * S::LANES;
                simd.store(sums[t][v], &mut self.sums[at..]);
            }
        }
    }
}
