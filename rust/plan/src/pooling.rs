//! Pooling, which a model file may state and the engine carries out.

use std::str::FromStr;

use crate::{Error, Result};

/// How the hidden states of a text become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// That of the first token.
    Cls,
    /// That of the last token.
    Last,
    /// The greatest of each value.
    Max,
    /// Their sum, over the square root of their number.
    MeanSqrtLen,
    /// Their mean, in which the nth token counts n times.
    WeightedMean,
}

const NAMES: [(&str, Pooling); 6] = [
    ("mean", Pooling::Mean),
    ("cls", Pooling::Cls),
    ("last", Pooling::Last),
    ("max", Pooling::Max),
    ("mean_sqrt_len_tokens", Pooling::MeanSqrtLen),
    ("weightedmean", Pooling::WeightedMean),
];

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        NAMES.iter().find(|(known, _)| *known == name).map(|&(_, mode)| mode).ok_or_else(|| {
            let names = NAMES.map(|(name, _)| name).join(", ");
            Error::Invalid(format!("the pooling {name:?} is not supported; these are: {names}"))
        })
    }
}

impl Pooling {
    /// What users call it.
    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, mode)| *mode == self).expect("every mode is listed").0
    }

    /// Pools the rows of `states` into `out`, leaving out the first `skipped`. Rows are added in
    /// order, in double precision.
    pub fn apply(self, states: &[f32], skipped: usize, out: &mut [f32]) {
        let width = out.len();
        let rows = states.chunks_exact(width).enumerate().skip(skipped);
        match self {
            Self::Cls => out.copy_from_slice(&states[skipped * width..][..width]),
            Self::Last => out.copy_from_slice(&states[states.len() - width..]),
            Self::Max => {
                out.fill(f32::NEG_INFINITY);
                for (_, row) in rows {
                    out.iter_mut().zip(row).for_each(|(out, &x)| *out = out.max(x));
                }
            }
            Self::Mean | Self::MeanSqrtLen | Self::WeightedMean => {
                let (mut sums, mut total) = (vec![0.0; width], 0.0_f64);
                for (position, row) in rows {
                    let weight = if self == Self::WeightedMean { position + 1 } else { 1 } as f64;
                    sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += weight * f64::from(x));
                    total += weight;
                }
                let divisor = if self == Self::MeanSqrtLen { total.sqrt() } else { total };
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = (sum / divisor) as f32);
            }
        }
    }
}
