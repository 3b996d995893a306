//! A plan's weights on the GPU: one allocation, with the matrices in the CPU's panels.

use rushlight_kernels::{Cpu, Shape};
use rushlight_plan::{
    Op, Plan, Progress, Recurrence, Result, RowReader, StripReader, Weight, WeightId, try_resize,
};

use crate::abi::Ptr;
use crate::driver::{Buffer, Stream};
use crate::params::PANEL;

/// Everything starts at a multiple of this, as the driver's allocations do.
const ALIGNMENT: usize = 256;

/// Whether a weight is uploaded. A table that is only looked up in stays in its file.
pub(crate) fn is_on_device(weight: &Weight) -> bool {
    RowReader::new(weight).is_none()
}

/// The vectors of an operation: norm weights and the like. Those that it lacks are empty.
fn vectors_of(op: &Op) -> [&[f32]; 3] {
    match op {
        Op::RmsNorm { weight, .. } | Op::HeadNorm { weight, .. } => [weight, &[], &[]],
        Op::LayerNorm { norm, .. } => [&norm.weight, &norm.bias, &[]],
        Op::Attention { sinks, .. } => [sinks, &[], &[]],
        Op::Recurrent { recurrence: Recurrence::Convolution(layer), .. } => {
            [&layer.weights, &layer.bias, &[]]
        }
        Op::Recurrent { recurrence: Recurrence::DeltaRule(_, weights), .. } => {
            [&weights.convolution, &weights.decay_rate, &weights.decay_bias]
        }
        Op::Experts { routing, .. } => {
            [routing.bias.as_deref(), routing.expert_scales.as_deref(), None]
                .map(Option::unwrap_or_default)
        }
        _ => [&[]; 3],
    }
}

/// Where a matrix is.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub shape: Shape,
    pub panels: Ptr<u8>,
    /// Null if it has none.
    pub bias: Ptr<f32>,
}

/// Where everything is.
pub(crate) struct Weights {
    matrices: Vec<Matrix>,
    /// For each operation.
    vectors: Vec<[Ptr<f32>; 3]>,
    /// The size of the allocation.
    pub bytes: usize,
}

impl Weights {
    /// Lays a plan's weights out from `start` on, each matrix with its bias after it.
    pub fn lay_out(plan: &Plan, start: Ptr<u8>) -> Self {
        let mut end = 0;
        let mut place = |bytes: usize| {
            let own = if bytes == 0 { Ptr::default() } else { start.add(end) };
            end += bytes.next_multiple_of(ALIGNMENT);
            own
        };
        let mut matrices = Vec::new();
        for weight in &plan.weights {
            let shape = weight.shape_as_run();
            let panels = place(if is_on_device(weight) { shape.packed_bytes() } else { 0 });
            let bias = place(weight.bias.as_deref().map_or(0, size_of_val)).cast();
            matrices.push(Matrix { shape, panels, bias });
        }
        let of_op = |op| vectors_of(op).map(|vector| place(size_of_val(vector)).cast());
        let vectors = plan.ops.iter().map(of_op).collect();
        Self { matrices, vectors, bytes: end }
    }

    /// Fills `buffer`, a few megabytes at a time, so that the host never holds much of the model.
    pub fn upload(
        plan: &Plan,
        (buffer, stream): (&Buffer, &Stream),
        cpu: &mut Cpu,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let weights = Self::lay_out(plan, buffer.start());
        let uploaded =
            || plan.weights.iter().zip(&weights.matrices).filter(|it| is_on_device(it.0));
        let (mut done, total) = (0, uploaded().map(|(_, matrix)| matrix.shape.bytes()).sum());
        let (mut reader, mut panels) = (StripReader::default(), Vec::new());
        for (weight, &Matrix { shape, panels: mut to, bias }) in uploaded() {
            for strip in weight.strips(PANEL, shape.format, &cpu.pool) {
                try_resize(&mut panels, Shape { rows: strip.len(), ..shape }.packed_bytes())?;
                let rows = reader.read(weight, strip, shape.format, &mut cpu.pool)?;
                let len = cpu.pack(shape, rows, &mut panels);
                stream.upload(&panels[..len], to)?;
                (to, done) = (to.add(len), done + rows.len());
                progress("loading", done, total)?;
            }
            stream.upload(weight.bias.as_deref().unwrap_or_default(), bias)?;
        }
        for (op, &places) in plan.ops.iter().zip(&weights.vectors) {
            vectors_of(op)
                .into_iter()
                .zip(places)
                .try_for_each(|(it, to)| stream.upload(it, to))?;
        }
        Ok(weights)
    }

    pub fn matrix(&self, id: WeightId) -> Matrix {
        self.matrices[id]
    }

    /// The vectors of the operation at this index, in the order of their fields. Null for none.
    pub fn vectors(&self, op: usize) -> [Ptr<f32>; 3] {
        self.vectors[op]
    }
}
