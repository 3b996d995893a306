//! Counts the work of an operation that has just run.

use rushlight_kernels::{History, Matrix};

use super::CpuExecutor;
use crate::Segment;
use crate::plan::Op;
use crate::profile::{Cost, Kind};

impl CpuExecutor {
    pub(super) fn work(&self, op: &Op, batch: &[Segment<'_>]) -> (Kind, Cost) {
        let rows = self.slots.rows;
        let products = |matrices: &[Matrix]| {
            let shapes = matrices.iter().map(Matrix::shape);
            shapes.fold((0, 0), |(bytes, weights), shape| {
                (bytes + shape.bytes(), weights + rows * shape.rows * shape.columns)
            })
        };
        let (kind, (bytes, multiply_adds)) = match op {
            Op::Linear { parts, out, .. } if *out == self.logits => {
                (Kind::Logits, products(&self.matrices[parts.clone()]))
            }
            Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => {
                (Kind::Products, products(&self.matrices[parts.clone()]))
            }
            Op::Gated { gate, .. } => (Kind::Products, products(&self.matrices[*gate..][..2])),
            Op::Experts { routing, weights, .. } => {
                let (bytes, multiply_adds) = products(&self.matrices[weights.start..][..3]);
                let chosen = self.experts.as_ref().map_or(0, |experts| experts.chosen());
                (Kind::Experts, (bytes * chosen, multiply_adds * routing.used))
            }
            Op::Attention { layer, .. } => {
                let (heads, seen) = (self.heads, |position: usize| {
                    (position + 1).min(layer.window.unwrap_or(usize::MAX))
                });
                let read: usize = batch
                    .iter()
                    .map(|segment| seen(segment.position) + segment.tokens.len() - 1)
                    .sum();
                let scores: usize = batch.iter().flat_map(History::positions).map(seen).sum();
                (
                    Kind::Attention,
                    (
                        read * heads.layout(1).token_bytes(),
                        scores * heads.queries * (heads.dim + heads.value_dim()),
                    ),
                )
            }
            _ => (Kind::Other, (0, 0)),
        };
        (kind, Cost { bytes: bytes as u64, multiply_adds: multiply_adds as u64, ..Cost::default() })
    }
}
