//! Runs a plan on the CPU kernels. All scratch is reserved up front, so a pass allocates nothing.

use std::io;
use std::ops::Range;
use std::time::Instant;

use rushlight_kernels::{
    Attention, Buffer, Cpu, Experts, Heads, History, Linear, Matrix, PAGE_TOKENS, ScratchSize, f16,
};
use rushlight_plan::{
    BatchLimits, Context, Cost, Executor, Op, Page, Plan, Profile, Progress, Result, Rope, Segment,
    Slot, page_buffer,
};

use crate::matrices::{self, Residence};
use crate::slots::Slots;
use crate::work::Workload;

/// The executor whose results are bit-reproducible.
pub struct CpuExecutor {
    cpu: Cpu,
    ops: Vec<Op>,
    matrices: Vec<Matrix>,
    heads: Heads,
    /// Each with its `[token][cosines, sines]`.
    ropes: Vec<(Rope, Buffer<f32>)>,
    layer_ropes: Vec<usize>,
    logits: Slot,
    slots: Slots,
    linear: Linear,
    attention: Attention,
    experts: Option<Experts>,
    profile: Profile,
}

impl CpuExecutor {
    /// Loads the plan's weights.
    pub fn new(
        plan: Plan,
        mut cpu: Cpu,
        limits: BatchLimits,
        residence: Residence,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let matrices = matrices::load(&plan.weights, residence, &mut cpu, progress)?;
        let Plan { sizes, ropes, layer_ropes, ops, slots, logits, .. } = plan;
        let (tokens, threads) = (limits.tokens, cpu.pool.threads());
        let with_turns = |rope: Rope| {
            Buffer::zeroed(tokens * 2 * rope.frequencies.len()).map(|turns| (rope, turns))
        };
        let experts = ops.iter().find_map(|op| {
            let Op::Experts { routing, weights, .. } = op else { return None };
            Some(Experts::new(routing, tokens, sizes.hidden, matrices[weights.start].shape().rows))
        });
        let scratch = || -> io::Result<Self> {
            Ok(Self {
                slots: Slots::new(&slots, logits, limits)?,
                ropes: ropes.into_iter().map(with_turns).collect::<io::Result<_>>()?,
                linear: Linear::new(scratch_size(&ops, &matrices, tokens), threads)?,
                attention: Attention::new(sizes.heads, tokens, threads)?,
                experts: experts.transpose()?,
                profile: Profile::default(),
                heads: sizes.heads,
                cpu,
                ops,
                matrices,
                layer_ropes,
                logits,
            })
        };
        scratch().context("no memory for a batch; lower batch_tokens")
    }
}

/// What the largest product of a batch needs.
fn scratch_size(ops: &[Op], matrices: &[Matrix], tokens: usize) -> ScratchSize {
    ops.iter().fold(ScratchSize::default().and(tokens, matrices), |scratch, op| match op {
        Op::PerHead { heads, .. } => scratch.and(tokens * heads.len(), &matrices[heads.clone()]),
        Op::Experts { routing, weights, .. } => {
            scratch.and(tokens * routing.used, &matrices[weights.clone()])
        }
        _ => scratch,
    })
}

impl CpuExecutor {
    fn run(&mut self, index: usize, batch: &mut [Segment<'_>]) {
        let Self { cpu, matrices, slots, linear, heads, .. } = self;
        let rows = slots.rows;
        match self.ops[index] {
            Op::Embed { table, scale, out } => {
                let (table, width) = (&matrices[table], slots.width(out));
                let tokens = batch.iter().flat_map(|segment| segment.tokens);
                for (&token, row) in tokens.zip(slots.get(out).chunks_exact_mut(width)) {
                    table.read_row(token as usize, row);
                    row.iter_mut().for_each(|x| *x *= scale);
                }
            }
            Op::RmsNorm { input, ref weight, epsilon, out, write } => {
                let (input, out) = slots.pair(input, out);
                cpu.rms_norm(input, weight, epsilon, out, write);
            }
            Op::HeadNorm { slot, ref columns, ref weight, epsilon } => {
                let width = slots.width(slot);
                cpu.norm_heads(slots.get(slot), width, columns.clone(), weight, epsilon);
            }
            Op::Linear { input, ref parts, out, write } => {
                let (input, out) = slots.pair(input, out);
                linear.apply(cpu, input, &matrices[parts.clone()], out, write);
            }
            Op::Gated { input, gate, activation, out } => {
                let (input, out) = slots.pair(input, out);
                linear.gated(cpu, input, &matrices[gate..].as_chunks().0[0], activation, out);
            }
            Op::Gate { input, activation, out } => {
                let width = slots.width(out);
                let (input, out) = slots.pair(input, out);
                cpu.gate(input, activation, width, out);
            }
            Op::PerHead { input, ref heads, out } => {
                let (input, out) = slots.pair(input, out);
                linear.per_head(cpu, rows, input, &matrices[heads.clone()], out);
            }
            Op::Rope { slot, parts, rope } => {
                let ((rope, turns), width) = (&self.ropes[rope], slots.width(slot));
                let turns = &turns[..rows * 2 * rope.frequencies.len()];
                cpu.rotate(slots.get(slot), width, parts, turns, rope.pairing);
            }
            Op::Attention { queries, kv, layer, out } => {
                let width = slots.width(kv);
                store(cpu, *heads, (slots.get(kv), width), batch, layer.index);
                let (queries, out) = slots.pair(queries, out);
                self.attention.apply(cpu, queries, batch, layer, out);
            }
            Op::Experts { input, scores, ref routing, ref weights, out } => {
                let experts = self.experts.as_mut().expect("a plan with experts has their scratch");
                experts.route(cpu, routing, slots.get(scores));
                let (input, out) = slots.pair(input, out);
                experts.apply(cpu, linear, input, &matrices[weights.clone()], out);
            }
            Op::SoftCap { slot, cap } => cpu.soft_cap(slots.get(slot), cap),
            Op::KeepOutputs { slots: ref kept } => slots.keep_outputs(kept, batch),
            Op::States { .. } => {}
        }
    }

    /// Runs the plan to its end, or only `to_states`.
    fn pass(&mut self, batch: &mut [Segment<'_>], to_states: bool) -> &mut [f32] {
        let mut clock = (Instant::now(), self.cpu.pool.shared_time());
        self.slots.rows = batch.iter().map(|segment| segment.tokens.len()).sum();
        for (rope, turns) in &mut self.ropes {
            rope.fill_turns(batch.iter().flat_map(History::positions), turns);
        }
        for index in 0..self.ops.len() {
            // What follows the last attention is only for logits.
            if self.slots.rows == 0 {
                break;
            } else if to_states && let Op::States { slot } = self.ops[index] {
                return self.slots.get(slot);
            }
            self.run(index, batch);
            let workload = Workload {
                rows: self.slots.rows,
                matrices: &self.matrices,
                logits: self.logits,
                heads: self.heads,
                chosen_experts: self.experts.as_ref().map_or(0, Experts::chosen),
            };
            let (kind, work) = workload.cost(&self.ops[index], batch);
            let before =
                std::mem::replace(&mut clock, (Instant::now(), self.cpu.pool.shared_time()));
            let [seconds, shared] =
                [clock.0 - before.0, clock.1 - before.1].map(|time| time.as_secs_f64());
            self.profile.add(kind, Cost { seconds, serial_seconds: seconds - shared, ..work });
        }
        self.slots.get(self.logits)
    }
}

impl Executor for CpuExecutor {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        Ok(self.pass(batch, false))
    }

    fn embed(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        Ok(self.pass(batch, true))
    }

    fn profile(&self) -> Profile {
        self.profile
    }

    fn shift(
        &mut self,
        pages: &mut [Page],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        let Self { cpu, heads, ropes, layer_ropes, .. } = self;
        let turns_back = |(rope, _): &(Rope, _)| rope.turns_back(distance);
        let (turns, layout): (Vec<_>, _) =
            (ropes.iter().map(turns_back).collect(), heads.layout(layer_ropes.len()));
        let of_layer =
            |layer: usize| (&turns[layer_ropes[layer]][..], ropes[layer_ropes[layer]].0.pairing);
        let mut scratch = page_buffer(layout)?;

        // Each run lies within one page before the move, and within one after it.
        let mut from = positions.start;
        while from < positions.end {
            let (slot, to) = (from % PAGE_TOKENS, from - distance);
            let len = (PAGE_TOKENS - slot.max(to % PAGE_TOKENS)).min(positions.end - from);
            scratch.copy_from_slice(pages[from / PAGE_TOKENS].bytes());
            cpu.rotate_keys(
                bytemuck::cast_slice_mut(&mut scratch),
                *heads,
                slot..slot + len,
                of_layer,
            );
            let target = pages[to / PAGE_TOKENS].bytes_mut();
            layout.copy(&scratch, slot..slot + len, target, to % PAGE_TOKENS);
            from += len;
        }
        Ok(())
    }
}

/// Writes the keys and values at the end of each row into one layer of their pages.
fn store(
    cpu: &mut Cpu,
    heads: Heads,
    (mut rows, width): (&[f32], usize),
    batch: &mut [Segment<'_>],
    layer: usize,
) {
    for segment in batch {
        let Range { start, end } = segment.positions();
        let first_page = start / PAGE_TOKENS;
        cpu.pool.for_chunks(
            &mut segment.pages[first_page..end.div_ceil(PAGE_TOKENS)],
            1,
            |index, page| {
                let values: &mut [f16] = bytemuck::cast_slice_mut(page[0].bytes_mut());
                let values = &mut values[layer * heads.layer_len()..][..heads.layer_len()];
                let page_start = (first_page + index) * PAGE_TOKENS;
                for position in start.max(page_start)..end.min(page_start + PAGE_TOKENS) {
                    heads.store(
                        &rows[(position - start) * width..][width - heads.kv_width()..width],
                        values,
                        position - page_start,
                    );
                }
            },
        );
        rows = &rows[(end - start) * width..];
    }
}
