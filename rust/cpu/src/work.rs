//! Counts the work of an operation that has just run.

use rushlight_kernels::{Heads, History, Matrix};
use rushlight_plan::{Cost, Op, OpKind, Segment, Slot};

/// What the cost of an operation depends on, besides the operation and its batch.
pub(crate) struct Workload<'a> {
    pub rows: usize,
    pub matrices: &'a [Matrix],
    pub logits: Slot,
    pub heads: Heads,
    /// The experts that the batch chose in the latest layer.
    pub chosen_experts: usize,
}

impl Workload<'_> {
    pub fn cost(&self, op: &Op, batch: &[Segment<'_>]) -> (OpKind, Cost) {
        let rows = self.rows;
        let matmuls = |matrices: &[Matrix]| {
            let shapes = matrices.iter().map(Matrix::shape);
            shapes.fold((0, 0), |(bytes, weights), shape| {
                (bytes + shape.bytes(), weights + rows * shape.rows * shape.columns)
            })
        };
        let (kind, (bytes, multiply_adds)) = match op {
            Op::Linear { parts, out, .. } if *out == self.logits => {
                (OpKind::Logits, matmuls(&self.matrices[parts.clone()]))
            }
            Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => {
                (OpKind::Matmul, matmuls(&self.matrices[parts.clone()]))
            }
            Op::Gated { gate, .. } => (OpKind::Matmul, matmuls(&self.matrices[*gate..][..2])),
            Op::Experts { routing, weights, .. } => {
                let (bytes, multiply_adds) = matmuls(&self.matrices[weights.start..][..3]);
                let chosen = self.chosen_experts;
                (OpKind::Experts, (bytes * chosen, multiply_adds * routing.used))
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
                    OpKind::Attention,
                    (
                        read * heads.layout(1).token_bytes(),
                        scores * heads.queries * (heads.dim + heads.value_dim()),
                    ),
                )
            }
            _ => (OpKind::Other, (0, 0)),
        };
        (kind, Cost { bytes: bytes as u64, multiply_adds: multiply_adds as u64, ..Cost::default() })
    }
}
