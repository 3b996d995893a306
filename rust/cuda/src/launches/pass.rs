//! Goes through the operations of a plan.

use rushlight_kernels::{Pairing, Write};
use rushlight_plan::{Op, Slot, WeightId};

use super::list::LaunchList;
use super::rows::{Access, View};
use crate::abi::Ptr;
use crate::batch::{Layout, Phase};
use crate::driver::Launch;
use crate::model::Model;
use crate::params::{
    COLUMN_THREADS, EMBED_THREADS, EmbedParams, HEAD_GATE, HEAD_NORM, HeadGateStep, HeadNormStep,
    KeepRowsParams, LAYER_NORM, LayerNormStep, NORM, NormStep, ROPE, RopeStep, SOFT_CAP,
    SoftCapStep, TOKEN_CLASSES, TOP_THREADS, TopLogitsParams, TopRequest, WARP,
};
use crate::programs::Program;

/// The launches of a forward pass.
pub(crate) fn forward(model: &Model, layout: &Layout) -> Vec<Launch> {
    let phase = &layout.phases[0];
    let list = LaunchList::new(model, phase.rows);
    let mut pass = Pass { list, layout, phase, looked_up: layout.looked_up.iter() };
    for (index, op) in model.ops.iter().enumerate() {
        // What follows the last write to the cache is only for outputs.
        if pass.list.rows == 0 || layout.to_states && matches!(op, Op::States { .. }) {
            break;
        }
        pass.add(op, model.weights.vectors(index));
    }
    layout.top_requests.into_iter().for_each(|requests| pass.select_candidates(requests));
    pass.list.finish()
}

struct Pass<'a> {
    list: LaunchList<'a>,
    layout: &'a Layout,
    phase: &'a Phase,
    looked_up: std::slice::Iter<'a, Ptr<f32>>,
}

impl Pass<'_> {
    fn add(&mut self, op: &Op, vectors: [Ptr<f32>; 3]) {
        let (list, layout) = (&mut self.list, self.layout);
        match *op {
            Op::Embed { table, scale, out } => self.embed((table, layout.tokens), scale, out),
            Op::EmbedPositions { table, out } => {
                self.embed((table, layout.positions.expect("the plan asks for them")), 1.0, out);
            }
            Op::LayerNorm { input, ref norm, out } => {
                let (x, out) = (list.slot(input).columns(), list.output(out).columns());
                let [weight, bias, _] = vectors;
                let step = LayerNormStep { x, out, weight, bias, epsilon: norm.epsilon };
                list.step(LAYER_NORM, &step, Access::Row(x.len as usize));
            }
            Op::Activate { slot, activation } => {
                let x = list.output(slot);
                list.activate(x, activation);
            }
            Op::RmsNorm { input, epsilon, out, write, .. } => {
                let (x, out) = (list.slot(input).columns(), list.output(out).columns());
                let step =
                    NormStep { x, out, weight: vectors[0], epsilon, adds: write == Write::Add };
                list.step(NORM, &step, Access::Row(x.len as usize));
            }
            Op::HeadNorm { slot, ref columns, ref weight, epsilon } => {
                let x = list.output(slot).heads(
                    columns.start,
                    weight.len(),
                    columns.len() / weight.len(),
                );
                let step = HeadNormStep { x: x.columns(), weight: vectors[0], epsilon };
                list.step(HEAD_NORM, &step, Access::Row(columns.len()));
            }
            Op::Linear { input, ref parts, out, write } => {
                let (x, out) = (list.slot(input), list.output(out));
                list.linear(x, parts.clone(), out, write == Write::Add);
            }
            Op::Gated { input, gate, activation, out } => {
                let (x, out) = (list.slot(input), list.output(out));
                list.gated(x, gate, activation, out);
            }
            Op::Gate { gates, activation, slot } => {
                let (gates, x) =
                    (View { runs: gates.runs, ..list.slot(gates.slot) }, list.output(slot));
                list.gate(gates, x, activation, x);
            }
            Op::HeadGate { gates, slot } => {
                let (gates, x) = (list.slot(gates), list.output(slot));
                let heads = x.heads(0, x.row_stride / gates.row_stride, gates.row_stride);
                let step = HeadGateStep { gates: gates.columns(), x: heads.columns() };
                list.step(HEAD_GATE, &step, Access::Row(x.row_stride));
            }
            Op::Copy { from, out, write } => {
                let (x, out) = (View { runs: from.runs, ..list.slot(from.slot) }, list.output(out));
                list.copy(x, out, write == Write::Add);
            }
            Op::PerHead { input, ref heads, out } => {
                let (x, out) = (list.slot(input), list.output(out));
                list.per_head(x, heads.clone(), out);
            }
            Op::Rope { slot, parts, rope: index } => {
                let (rope, cos_sin) =
                    (&list.model.ropes[index], layout.locate(self.phase.cos_sin[index]));
                let (pairs, adjacent) = (rope.frequencies.len(), rope.pairing == Pairing::Adjacent);
                let x = list.output(slot).runs(parts.start, 2 * pairs, parts.count, parts.stride);
                list.step(
                    ROPE,
                    &RopeStep { x: x.columns(), cos_sin, adjacent },
                    Access::Row(parts.count * pairs),
                );
            }
            Op::Attention { queries, kv, cache, scale, out, .. } => {
                if let Some(kv) = kv {
                    list.store_kv(layout, list.slot(kv), cache);
                }
                let (queries, out) = (list.slot(queries), list.output(out));
                list.attend((layout, self.phase), queries, (cache, scale, vectors[0]), out);
            }
            Op::Recurrent { input, ref recurrence, cache, out } => {
                let (input, out) = (list.slot(input), list.output(out));
                list.recurrent(layout, input, (recurrence, cache, vectors), out);
            }
            Op::Experts { input, scores, ref routing, ref weights, activation, out, write } => {
                list.route(list.slot(scores), routing, vectors);
                let (x, out) = (list.slot(input), list.output(out));
                list.experts(x, (routing, weights.start), activation, (out, write == Write::Add));
            }
            Op::Scale { slot, factor } => {
                let x = list.output(slot);
                list.scale(x, factor);
            }
            Op::SoftCap { slot, cap } => {
                let x = list.output(slot);
                list.elementwise(SOFT_CAP, &SoftCapStep { x: x.columns(), cap }, &[], x);
            }
            Op::KeepOutputs { ref slots } => self.keep_outputs(slots),
            Op::States { .. } => {}
        }
    }

    /// Looks up one of `indexes` for each row.
    fn embed(&mut self, (table, indexes): (WeightId, Ptr<u32>), scale: f32, out: Slot) {
        let (list, layout) = (&mut self.list, self.layout);
        let (table, out) = (list.model.weights.matrix(table), list.output(out));
        // The host has read the rows of a table that stays in its file.
        if table.panels == Ptr::default() {
            let rows = *self.looked_up.next().expect("every such table has been read");
            list.copy(View::whole(layout.locate(rows), out.row_stride), out, false);
            return list.scale(out, scale);
        }
        let (tokens, columns) = (layout.locate(indexes), out.row_stride as u32);
        let params = EmbedParams { table: table.panels, tokens, out: out.buffer, columns, scale };
        let threads = out.row_stride.div_ceil(8).next_multiple_of(WARP).min(EMBED_THREADS);
        list.launch(
            (Program::Matmul(table.shape.format), c"embed"),
            &params,
            [list.rows, 1, 1],
            threads,
        );
    }

    fn keep_outputs(&mut self, slots: &[Slot]) {
        let (list, layout) = (&mut self.list, self.layout);
        let Some(kept) = layout.kept_rows else { return };
        list.flush();
        self.phase = &layout.phases[1];
        list.rows = self.phase.rows;
        for &slot in if list.rows > 0 { slots } else { &[] } {
            let View { buffer, row_stride: width, .. } = list.output(slot);
            let (sources, rows) = (layout.locate(kept), list.rows as u32);
            let params = KeepRowsParams { slot: buffer, sources, rows, width: width as u32 };
            let grid = [width.div_ceil(COLUMN_THREADS), 1, 1];
            list.launch((Program::Common, c"keep_rows"), &params, grid, COLUMN_THREADS);
        }
    }

    fn select_candidates(&mut self, requests: Ptr<TopRequest>) {
        let (list, layout) = (&mut self.list, self.layout);
        let (logits, rows) = (list.slot(list.model.logits), list.rows);
        let params = TopLogitsParams {
            logits: logits.buffer,
            requests: layout.locate(requests),
            words: layout.locate(layout.words),
            maxima: list.model.scratch.class_maxima,
            out: list.model.scratch.candidates,
            vocabulary: logits.row_stride as u32,
        };
        let grid = [rows, TOKEN_CLASSES / TOP_THREADS, 1];
        list.launch((Program::Common, c"class_maxima"), &params, grid, TOP_THREADS);
        list.launch((Program::Common, c"top_candidates"), &params, [rows, 1, 1], TOP_THREADS);
    }
}
