//! Rotary position embedding: its frequencies, and the tables of cosines and sines that they give.

use rushlight_kernels::Pairing;

/// Rotary position embedding.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Rope {
    /// Radians per position, for each pair of values that rotates.
    pub frequencies: Vec<f32>,
    /// Those to take instead if the context is longer than this.
    pub long: Option<(usize, Vec<f32>)>,
    pub pairing: Pairing,
    /// Multiplies what it rotates.
    pub magnitude: f32,
    /// A further factor, which only a RoPE that rotates no keys may have.
    pub query_scale: Option<QueryScale>,
}

/// Llama 4's factor for queries: `1 + beta * ln(1 + floor(position / original_context))`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct QueryScale {
    pub beta: f32,
    /// The factor is exactly 1 for this many positions.
    pub original_context: usize,
}

impl QueryScale {
    fn at(self, position: usize) -> f32 {
        let contexts = (1 + position / self.original_context) as f64;
        (1.0 + f64::from(self.beta) * contexts.ln()) as f32
    }
}

impl Rope {
    /// One that only rotates, in the same way in any context.
    pub fn new(frequencies: Vec<f32>, pairing: Pairing) -> Self {
        Self { frequencies, long: None, pairing, magnitude: 1.0, query_scale: None }
    }

    /// Fills a row for each position: the cosines of its angles, and then their sines.
    pub fn fill_cos_sin(&self, positions: impl Iterator<Item = usize>, cos_sin: &mut [f32]) {
        let pairs = self.frequencies.len();
        for (position, row) in positions.zip(cos_sin.chunks_exact_mut(2 * pairs)) {
            let magnitude = self.magnitude * self.query_scale.map_or(1.0, |it| it.at(position));
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                // The angle is rounded to single precision, as it was in training.
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                (row[pair], row[pairs + pair]) = (cos as f32 * magnitude, sin as f32 * magnitude);
            }
        }
    }

    /// Such a row that takes a key back by `distance` positions.
    pub fn cos_sin_back(&self, distance: usize) -> Vec<f32> {
        let angles = self.frequencies.iter().map(|&turn| -(distance as f64) * f64::from(turn));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|x| x as f32).collect()
    }
}
