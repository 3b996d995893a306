//! A record is one query's state in the online softmax: its weighted sum of values, padding that
//! keeps records aligned, and last the greatest score and the sum of the weights.

use crate::Heads;
use crate::math::{exp, greater};
use crate::panel::PANEL;

const PADDING: usize = 16;

/// The values in a record: a head's, padded to whole panels.
pub(super) fn width(heads: Heads) -> usize {
    heads.value_dim().next_multiple_of(PANEL)
}

pub(super) fn len(heads: Heads) -> usize {
    width(heads) + PADDING
}

/// A record's values, and its greatest score and sum of weights.
#[inline(always)]
pub(super) fn parts(record: &mut [f32]) -> (&mut [f32], &mut [f32; 2]) {
    let (values, rest) = record.split_at_mut(record.len() - PADDING);
    (values, rest.last_chunk_mut().expect("the padding holds both"))
}

/// How two partial results are added up: both are rescaled to the greater of their maxima.
#[derive(Clone, Copy, Default)]
pub(super) struct Rescaling {
    pub earlier: f32,
    pub later: f32,
}

impl Rescaling {
    #[inline(always)]
    pub fn new(earlier_maximum: f32, later_maximum: f32) -> Self {
        let greatest = greater(earlier_maximum, later_maximum);
        Self { earlier: exp(earlier_maximum - greatest), later: exp(later_maximum - greatest) }
    }

    /// Merges a later span's maximum, its sum, and the `value` of each of its `sums` into the record
    /// `total`.
    #[inline(always)]
    pub fn merge(
        self,
        total: &mut [f32],
        sums: &[f32],
        value: impl Fn(f32) -> f32,
        [maximum, sum]: [f32; 2],
    ) {
        let (totals, [total_maximum, total_sum]) = parts(total);
        *total_maximum = greater(*total_maximum, maximum);
        *total_sum = sum.mul_add(self.later, *total_sum * self.earlier);
        update(totals, sums, |total, sum| value(sum).mul_add(self.later, total * self.earlier));
    }
}

/// Merges the record of a later span into `total`.
#[inline(always)]
pub(super) fn merge(total: &mut [f32], later: &mut [f32]) {
    let (values, &mut statistics) = parts(later);
    let rescaling = Rescaling::new(parts(total).1[0], statistics[0]);
    rescaling.merge(total, values, |value| value, statistics);
}

/// Writes the result of a record that has taken in every span. An attention `sink` is the score of
/// one more position, whose value is zero.
#[inline(always)]
pub(super) fn normalize(record: &[f32], sink: Option<f32>, out: &mut [f32]) {
    let &[maximum, sum] = record.last_chunk().expect("a record ends with both");
    let factor = match sink {
        None => 1.0 / sum,
        Some(sink) => {
            let Rescaling { earlier, later } = Rescaling::new(maximum, sink);
            earlier / (sum * earlier + later)
        }
    };
    update(out, record, |_, x| x * factor);
}

/// Sets each of `out` to `new(old, x)`. It goes a panel at a time, because the compiler would unroll
/// a loop of unknown length so far that a head never fills it.
#[inline(always)]
pub(super) fn update(out: &mut [f32], x: &[f32], new: impl Fn(f32, f32) -> f32) {
    let (x, x_rest) = x[..out.len()].as_chunks::<PANEL>();
    let (out, out_rest) = out.as_chunks_mut::<PANEL>();
    for (out, &x) in out.iter_mut().zip(x) {
        for i in 0..PANEL {
            out[i] = new(out[i], x[i]);
        }
        // Keeps the compiler from vectorizing across panels, with gathers.
        std::hint::black_box(());
    }
    out_rest.iter_mut().zip(x_rest).for_each(|(out, &x)| *out = new(*out, x));
}
