//! Gathers the model's outputs for a prompt's own tokens: their logits, or one embedding.

pub(crate) enum Collector {
    /// Every row, in a vector that has the capacity for them all.
    Logits(Vec<f32>),
    /// The sum of `count` hidden states, added in token order so that batching changes no bit.
    Mean { sums: Vec<f64>, count: usize },
}

impl Collector {
    pub fn add(&mut self, new: &[f32]) {
        match self {
            Self::Logits(rows) => rows.extend_from_slice(new),
            Self::Mean { sums, .. } => {
                for row in new.chunks(sums.len()) {
                    sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
                }
            }
        }
    }

    /// Starts over, since a preempted sequence computes all its outputs again.
    pub fn clear(&mut self) {
        match self {
            Self::Logits(rows) => rows.clear(),
            Self::Mean { sums, .. } => sums.fill(0.0),
        }
    }

    /// The logits, or the mean of the hidden states.
    pub fn finish(&mut self) -> Vec<f32> {
        match self {
            Self::Logits(rows) => std::mem::take(rows),
            Self::Mean { sums, count } => {
                sums.iter().map(|sum| (sum / *count as f64) as f32).collect()
            }
        }
    }
}
