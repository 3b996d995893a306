//! Counts the work of an operation that has just run.

use rushlight_kernels::Matrix;
use rushlight_plan::{Cost, Op, OpKind, Segment, Slot};

use crate::kv::KvGroup;
use crate::slots::RowPositions;

/// What the cost of an operation depends on, besides the operation and its batch.
pub(crate) struct Workload<'a, 's> {
    pub rows: usize,
    pub matrices: &'a [Matrix],
    pub logits: Slot,
    pub kv_groups: &'a [Option<KvGroup>],
    pub positions: RowPositions<'s>,
    /// The experts that the batch chose in the latest layer.
    pub chosen_experts: usize,
}

impl<'s> Workload<'_, 's> {
    pub fn cost(&self, op: &Op, batch: &[Segment<'s>]) -> (OpKind, Cost) {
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
            Op::Attention { cache, .. } => {
                let KvGroup { heads, window, .. } =
                    self.kv_groups[cache.group].as_ref().expect("it has keys and values");
                let seen = |position: usize| (position + 1).min(window.unwrap_or(usize::MAX));
                let runs = || batch.iter().map(self.positions).filter(|run| !run.is_empty());
                let read: usize = runs().map(|run| seen(run.start) + run.len() - 1).sum();
                let scores: usize = runs().flatten().map(seen).sum();
                let per_score = heads.queries * (heads.dim + heads.value_dim());
                (OpKind::Attention, (read * heads.layout(1).token_bytes(), scores * per_score))
            }
            // A state is read and written.
            Op::Recurrent { recurrence, .. } => {
                let bytes = 2 * batch.len() * recurrence.state_len() * size_of::<f32>();
                (OpKind::Attention, (bytes, rows * recurrence.multiply_adds()))
            }
            _ => (OpKind::Other, (0, 0)),
        };
        (kind, Cost { bytes: bytes as u64, multiply_adds: multiply_adds as u64, ..Cost::default() })
    }
}
