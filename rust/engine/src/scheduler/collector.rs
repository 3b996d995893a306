//! Collects what the model makes of a prompt's own tokens: their logits, or one embedding.

use rushlight_plan::Pooling;

pub(crate) struct Collector {
    /// The position of the first token that is read.
    pub first: usize,
    rows: Rows,
}

enum Rows {
    /// In a vector that has room for them all.
    Logits(Vec<f32>),
    /// Added up in the order of the tokens, so that batches make no difference.
    States(Vec<f64>),
}

impl Collector {
    pub fn logits(first: usize, room: Vec<f32>) -> Self {
        Self { first, rows: Rows::Logits(room) }
    }

    /// For so many `tokens`, whose states have this `width`.
    pub fn embedding(pooling: Pooling, tokens: usize, width: usize) -> Self {
        let first = if pooling == Pooling::Last { tokens - 1 } else { 0 };
        Self { first, rows: Rows::States(vec![0.0; width]) }
    }

    pub fn wants_states(&self) -> bool {
        matches!(self.rows, Rows::States(_))
    }

    pub fn add(&mut self, new: &[f32]) {
        match &mut self.rows {
            Rows::Logits(rows) => rows.extend_from_slice(new),
            Rows::States(sums) => {
                for row in new.chunks(sums.len()) {
                    sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
                }
            }
        }
    }

    pub fn clear(&mut self) {
        match &mut self.rows {
            Rows::Logits(rows) => rows.clear(),
            Rows::States(sums) => sums.fill(0.0),
        }
    }

    /// The logits, or the mean of the states, after so many `tokens`.
    pub fn finish(&mut self, tokens: usize) -> Vec<f32> {
        match &mut self.rows {
            Rows::Logits(rows) => std::mem::take(rows),
            Rows::States(sums) => {
                sums.iter().map(|sum| (sum / (tokens - self.first) as f64) as f32).collect()
            }
        }
    }
}
