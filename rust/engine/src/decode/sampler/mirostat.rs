//! Mirostat, which steers the surprise of a text toward a target (Basu et al., 2021).
//!
//! It draws among the likeliest tokens, up to a threshold of surprise, mu, that each choice moves.

use super::rank::{Candidate, likeliest};

/// The tokens from whose ranks version 1 estimates how steeply probability falls.
const ESTIMATE: usize = 100;

/// Its settings. Surprises are in bits.
#[derive(Clone, Copy, Debug)]
pub struct Mirostat {
    /// 1 or 2, or 0 for none.
    pub version: usize,
    /// The surprise to aim at.
    pub tau: f32,
    /// How fast mu moves.
    pub eta: f32,
}

impl Default for Mirostat {
    fn default() -> Self {
        Self { version: 0, tau: 5.0, eta: 0.1 }
    }
}

impl Mirostat {
    pub(super) fn first_mu(self) -> f64 {
        2.0 * f64::from(self.tau)
    }

    /// Returns mu after a choice that had this `chance` among the candidates.
    pub(super) fn next_mu(self, mu: f64, chance: f64) -> f64 {
        mu - f64::from(self.eta) * (-chance.log2() - f64::from(self.tau))
    }
}

/// Version 1: how many tokens would give a surprise of `mu`, if probabilities followed Zipf's law.
/// The logits are yet to be multiplied by `scale`.
pub(super) fn count(mu: f64, logits: &[f32], scale: f32, scratch: &mut Vec<Candidate>) -> usize {
    likeliest(logits, ESTIMATE, scratch);
    let (mut cross, mut square) = (0.0, 0.0);
    for (rank, pair) in (1..).map(f64::from).zip(scratch.windows(2)) {
        let step = (1.0 / rank).ln_1p();
        cross += step * f64::from(pair[0].1 - pair[1].1) * f64::from(scale);
        square += step * step;
    }
    let (exponent, size) = (cross / square, logits.len() as f64);
    let excess = exponent - 1.0;
    let count = (excess * mu.exp2() / (1.0 - size.powf(-excess))).powf(1.0 / exponent);
    // With a lone candidate this is NaN, which becomes 0.
    (count as usize).clamp(1, logits.len())
}
