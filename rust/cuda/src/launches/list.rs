//! The list of launches while it is being built.

use std::ffi::CStr;

use rushlight_kernels::Activation;
use rushlight_plan::Slot;

use super::rows::{Access, RowSteps, View};
use crate::abi::{Field, Ptr};
use crate::driver::Launch;
use crate::model::Model;
use crate::params::{
    ACTIVATE, ActivateStep, CLAMPED_GATE, COPY, ClampedGateStep, CopyStep, EXACT_GELU, GATE, GELU,
    GateStep, SCALE, SIGMOID, SILU, ScaleStep,
};
use crate::programs::Program;

pub(super) struct LaunchList<'a> {
    pub model: &'a Model,
    /// The rows in use.
    pub rows: usize,
    /// For each form of a matmul's input, the buffer whose present values it holds.
    pub rounded: [Option<Ptr<f32>>; 3],
    launches: Vec<Launch>,
    /// Small operations that wait for more to be fused with.
    pending: RowSteps,
}

impl<'a> LaunchList<'a> {
    pub fn new(model: &'a Model, rows: usize) -> Self {
        Self { model, rows, rounded: [None; 3], launches: Vec::new(), pending: RowSteps::default() }
    }

    pub fn finish(mut self) -> Vec<Launch> {
        self.flush();
        self.launches
    }

    /// Launches the pending steps.
    pub fn flush(&mut self) {
        let kernel = self.model.kernels.get(Program::Common, c"row_steps");
        self.launches.extend(std::mem::take(&mut self.pending).launch(kernel, self.rows));
    }

    pub fn launch(
        &mut self,
        (program, name): (Program, &'static CStr),
        params: &impl Field,
        grid: [usize; 3],
        threads: usize,
    ) {
        self.flush();
        self.launches.push(self.model.kernels.get(program, name).with(params, grid, threads));
    }

    pub fn step(&mut self, kind: usize, fields: &impl Field, access: Access<'_>) {
        if self.pending.is_full() {
            self.flush();
        }
        self.pending.push(kind, fields, access);
    }

    /// A step that computes each element of `out` from the same element of each of `reads`.
    pub fn elementwise(&mut self, kind: usize, fields: &impl Field, reads: &[View], out: View) {
        self.step(
            kind,
            fields,
            Access::Elementwise { width: out.runs.width(), reads, writes: Some(out) },
        );
    }

    pub fn slot(&self, slot: Slot) -> View {
        View::whole(self.model.scratch.slots[slot.0], self.model.widths[slot.0])
    }

    /// A slot that an operation is about to write, and whose rounded copies are therefore outdated.
    pub fn output(&mut self, slot: Slot) -> View {
        let view = self.slot(slot);
        self.rounded = self.rounded.map(|held| held.filter(|&held| held != view.buffer));
        view
    }

    pub fn copy(&mut self, x: View, out: View, adds: bool) {
        self.elementwise(COPY, &CopyStep { x: x.columns(), out: out.columns(), adds }, &[x], out);
    }

    pub fn scale(&mut self, x: View, factor: f32) {
        self.elementwise(SCALE, &ScaleStep { x: x.columns(), factor }, &[], x);
    }

    /// `out = x * activation(gates)`
    pub fn gate(&mut self, gates: View, x: View, activation: Activation, out: View) {
        let (reads, written) = ([gates, x], out);
        let [gates, x, out] = [gates, x, out].map(View::columns);
        if let Activation::ClampedSwish { alpha, limit } = activation {
            let step = ClampedGateStep { gates, x, out, alpha, limit };
            return self.elementwise(CLAMPED_GATE, &step, &reads, written);
        }
        let step = GateStep { gates, x, out, activation: number_of(activation) };
        self.elementwise(GATE, &step, &reads, written);
    }

    pub fn activate(&mut self, x: View, activation: Activation) {
        let step = ActivateStep { x: x.columns(), activation: number_of(activation) };
        self.elementwise(ACTIVATE, &step, &[], x);
    }
}

/// The kernels' number for an activation that is a function of one value.
fn number_of(activation: Activation) -> u32 {
    (match activation {
        Activation::Silu => SILU,
        Activation::Gelu => GELU,
        Activation::Sigmoid => SIGMOID,
        Activation::ExactGelu => EXACT_GELU,
        Activation::ClampedSwish { .. } => unreachable!("it comes only with what it gates"),
    }) as u32
}
