//! Runs a plan on the CPU kernels. All scratch is reserved up front, so a pass allocates nothing.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use rushlight_kernels::{
    Buffer, Cpu, Experts, Linear, Matrix, Operand, Rounded, Rounding, ScratchSize, Upcoming, Write,
};
use rushlight_plan::{
    BatchLimits, CacheGroup, CacheKind, CacheLayer, Context, Cost, Executor, Op, Page, PageList,
    Plan, Profile, Progress, Result, Rope, RowReader, Segment, Slot, WeightId,
};

use crate::fusion;
use crate::kv::KvGroup;
use crate::logits::NeededPanels;
use crate::matrices::{self, Matrices, Residence};
use crate::recurrent::RecurrentGroup;
use crate::slots::Slots;
use crate::work::Workload;

/// A batch of up to so many rows is bound by memory, and its threads divide each matrix among them.
const DECODING_ROWS: usize = 16;

/// The executor whose results are bit-reproducible.
pub struct CpuExecutor {
    cpu: Cpu,
    ops: Vec<Op>,
    matrices: Vec<Matrix>,
    /// For each operation, the weights of the next matmul after it.
    upcoming: Vec<Upcoming>,
    /// For each operation that can round its result for the next, how.
    roundings: Vec<Option<Rounding>>,
    /// The result of the last operation, if it did so.
    rounded: Option<Rounded>,
    row_readers: BTreeMap<WeightId, RowReader>,
    /// Each with its `[token][cosines, sines]`.
    ropes: Vec<(Rope, Buffer<f32>)>,
    logits: Slot,
    needed_panels: NeededPanels,
    slots: Slots,
    linear: Linear,
    /// For each cache group, unless it is recurrent.
    kv_groups: Vec<Option<KvGroup>>,
    recurrent: Option<RecurrentGroup>,
    experts: Option<Experts>,
    profile: Profile,
    warnings: Vec<String>,
}

impl CpuExecutor {
    /// Loads the plan's weights.
    pub fn new(
        plan: Plan,
        mut cpu: Cpu,
        limits: BatchLimits,
        residence: &Residence,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let Matrices { all: matrices, warnings } =
            matrices::load(&plan, residence, &mut cpu, progress)?;
        let reader = |(id, weight)| Some((id, matrices::row_reader(weight, residence)?));
        let row_readers = plan.weights.iter().enumerate().filter_map(reader).collect();
        let Plan { sizes, ropes, cache, ops, slots, logits, .. } = plan;
        let (tokens, threads) = (limits.tokens, cpu.pool.threads());
        let with_table = |rope: Rope| {
            Buffer::zeroed(tokens * 2 * rope.frequencies.len()).map(|cos_sin| (rope, cos_sin))
        };
        let kv_group = |group: &CacheGroup| {
            let CacheKind::Attention { heads, window, rope } = group.kind else { return Ok(None) };
            KvGroup::new((heads, window, rope), group.layers.len(), tokens, threads).map(Some)
        };
        let recurrent = ops.iter().find_map(|op| {
            let &Op::Recurrent { ref recurrence, cache: CacheLayer { group, .. }, .. } = op else {
                return None;
            };
            Some(RecurrentGroup::new(
                recurrence,
                group,
                cache.groups[group].layers.len(),
                limits,
                threads,
            ))
        });
        let experts = ops.iter().find_map(|op| {
            let Op::Experts { routing, weights, .. } = op else { return None };
            Some(Experts::new(routing, tokens, sizes.hidden, matrices[weights.start].shape().rows))
        });
        let scratch = || -> io::Result<Self> {
            Ok(Self {
                slots: Slots::new(&slots, logits, limits)?,
                ropes: ropes.into_iter().map(with_table).collect::<io::Result<_>>()?,
                linear: Linear::new(scratch_size(&ops, &matrices, tokens), threads)?,
                kv_groups: cache.groups.iter().map(kv_group).collect::<io::Result<_>>()?,
                recurrent: recurrent.transpose()?,
                experts: experts.transpose()?,
                upcoming: upcoming(&ops, &matrices),
                roundings: fusion::roundings(&ops, &matrices, logits),
                rounded: None,
                needed_panels: NeededPanels::new(sizes.vocabulary),
                profile: Profile::default(),
                warnings,
                cpu,
                ops,
                matrices,
                row_readers,
                logits,
            })
        };
        scratch().context("no memory for a batch; lower batch_tokens")
    }

    /// What the user should know about the load.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn upcoming(ops: &[Op], matrices: &[Matrix]) -> Vec<Upcoming> {
    let (mut all, mut next) = (vec![Upcoming::default(); ops.len()], Upcoming::default());
    for (op, after) in ops.iter().zip(&mut all).rev() {
        *after = next;
        match op {
            Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => {
                next = Upcoming::of_parts(&matrices[parts.clone()]);
            }
            Op::Gated { gate, .. } => {
                next = Upcoming::of_gated(&matrices[*gate..].as_chunks().0[0])
            }
            // Nobody knows yet which experts will be chosen.
            Op::Experts { .. } => next = Upcoming::default(),
            _ => {}
        }
    }
    all
}

/// What the largest matmul of a batch needs.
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
    fn run(&mut self, index: usize, batch: &mut [Segment<'_>]) -> Result<()> {
        let Self { cpu, matrices, slots, linear, .. } = self;
        let (rows, rounded) = (slots.rows, self.rounded.take());
        // Fused rounding has a row in each lane, and a decoding step would leave most of those idle.
        let rounding = self.roundings[index].filter(|_| rows > DECODING_ROWS);
        match self.ops[index] {
            Op::Embed { table, scale, out } => {
                let tokens = batch.iter().flat_map(|segment| segment.tokens).copied();
                let (width, out) = (slots.width(out), slots.get(out));
                if let Some(reader) = self.row_readers.get_mut(&table) {
                    reader.read(tokens, out)?;
                } else {
                    for (token, row) in tokens.zip(out.chunks_exact_mut(width)) {
                        matrices[table].read_row(token as usize, row);
                    }
                }
                cpu.scale(out, scale);
            }
            Op::EmbedPositions { table, out } => {
                let (positions, width) =
                    (batch.iter().flat_map(Segment::positions), slots.width(out));
                for (position, row) in positions.zip(slots.get(out).chunks_exact_mut(width)) {
                    matrices[table].read_row(position, row);
                }
            }
            Op::LayerNorm { input, ref norm, out } => {
                let (input, out) = slots.pair(input, out);
                cpu.layer_norm(Some(input), norm, out);
            }
            Op::Activate { slot, activation } => cpu.activate(slots.get(slot), activation),
            Op::Scale { slot, factor } => cpu.scale(slots.get(slot), factor),
            Op::RmsNorm { input, ref weight, epsilon, out, write } => {
                let (input, out) = slots.pair(input, out);
                if let Some(rounding) = rounding {
                    self.rounded = Some(linear.norm_rounded(cpu, input, weight, epsilon, rounding));
                } else {
                    cpu.rms_norm(input, weight, epsilon, out, write);
                }
            }
            Op::HeadNorm { slot, ref columns, ref weight, epsilon } => {
                let width = slots.width(slot);
                cpu.norm_heads(slots.get(slot), width, columns.clone(), weight, epsilon);
            }
            Op::Linear { input, ref parts, out, write } => {
                let is_classifier = out == self.logits && parts.len() == 1;
                let (input, out) = slots.pair(input, out);
                if let Some(input) = rounded {
                    linear.apply_rounded(cpu, input, &matrices[parts.clone()], out, write);
                } else if let Some(panels) =
                    is_classifier.then(|| self.needed_panels.of(batch)).flatten()
                {
                    if write == Write::Replace {
                        out.fill(0.0);
                    }
                    linear.apply_to_panels(
                        cpu,
                        input,
                        (&matrices[parts.start], panels),
                        out,
                        write,
                    );
                } else {
                    linear.apply(cpu, input, &matrices[parts.clone()], out, write);
                }
            }
            Op::Gated { input, gate, activation, out } => {
                let (input, out) = slots.pair(input, out);
                let pair = &matrices[gate..gate + 2];
                if let Some(rounding) = rounding {
                    let input = rounded.map_or(Operand::Floats(input), Operand::Rounded);
                    self.rounded =
                        Some(linear.gated_rounded(cpu, input, pair, activation, rounding));
                } else {
                    linear.gated(cpu, input, pair, activation, out);
                }
            }
            Op::Gate { gates, activation, slot } => {
                let (input, out) = slots.pair(gates.slot, slot);
                cpu.gate(input, gates.runs, activation, out);
            }
            Op::HeadGate { gates, slot } => {
                let dim = slots.width(slot) / slots.width(gates);
                let (gates, x) = slots.pair(gates, slot);
                cpu.gate_heads(gates, dim, x);
            }
            Op::Copy { from, out, write } => {
                let (input, out) = slots.pair(from.slot, out);
                cpu.gather(input, from.runs, out, write);
            }
            Op::PerHead { input, ref heads, out } => {
                let (input, out) = slots.pair(input, out);
                linear.per_head(cpu, rows, input, &matrices[heads.clone()], out);
            }
            Op::Rope { slot, parts, rope } => {
                let ((rope, cos_sin), width) = (&self.ropes[rope], slots.width(slot));
                let cos_sin = &cos_sin[..rows * 2 * rope.frequencies.len()];
                cpu.rotate(slots.get(slot), width, parts, cos_sin, rope.pairing);
            }
            Op::Attention { queries, kv, cache, scale, ref sinks, out } => {
                let group = self.kv_groups[cache.group].as_mut().expect("it has keys and values");
                if let Some(kv) = kv {
                    let width = slots.width(kv);
                    group.store(cpu, slots.get(kv), width, batch, cache);
                }
                // Rows that are about to be dropped have had to store, but needn't attend.
                if let Some(Op::KeepOutputs { slots: kept }) = self.ops.get(index + 1) {
                    let others = kept.iter().copied().filter(|&it| it != out && it != queries);
                    slots.keep_outputs(others.chain([queries]), batch);
                }
                if slots.rows > 0 {
                    let positions = slots.positions();
                    group.attend(
                        cpu,
                        slots.pair(queries, out),
                        (batch, positions),
                        cache,
                        (scale, sinks),
                    );
                }
            }
            Op::Recurrent { input, ref recurrence, cache, out } => {
                let group = self.recurrent.as_mut().expect("a plan with a state has its scratch");
                group.run(cpu, (cache.index, recurrence), slots.pair(input, out), batch);
            }
            Op::Experts { input, scores, ref routing, ref weights, activation, out, write } => {
                let experts = self.experts.as_mut().expect("a plan with experts has their scratch");
                experts.route(cpu, routing, slots.get(scores));
                let (input, out) = slots.pair(input, out);
                if write == Write::Replace {
                    out.fill(0.0);
                }
                experts.apply(cpu, linear, input, &matrices[weights.clone()], activation, out);
            }
            Op::SoftCap { slot, cap } => cpu.soft_cap(slots.get(slot), cap),
            Op::KeepOutputs { slots: ref kept } => {
                slots.keep_outputs(kept.iter().copied(), batch);
                if self.ops[index..].iter().any(|op| matches!(op, Op::Rope { .. })) {
                    self.fill_rope_tables(batch);
                }
            }
            Op::States { .. } => {}
        }
        Ok(())
    }

    /// Computes the cosines and sines for the rows that are in use.
    fn fill_rope_tables(&mut self, batch: &[Segment<'_>]) {
        for (rope, cos_sin) in &mut self.ropes {
            rope.fill_cos_sin(batch.iter().flat_map(self.slots.positions()), cos_sin);
        }
    }

    /// Runs the plan to its end, or only `to_states`.
    fn pass(&mut self, batch: &mut [Segment<'_>], to_states: bool) -> Result<&mut [f32]> {
        let mut clock = Instant::now();
        self.cpu.pool.take_usage();
        self.profile.begin_pass();
        self.slots.begin(batch);
        self.fill_rope_tables(batch);
        for index in 0..self.ops.len() {
            // What follows the last write to the cache is only for logits.
            if self.slots.rows == 0 {
                break;
            } else if to_states && let Op::States { slot } = self.ops[index] {
                return Ok(self.slots.get(slot));
            }
            let is_decoding = self.slots.rows <= DECODING_ROWS;
            self.cpu.pool.look_ahead_to(if is_decoding {
                self.upcoming[index]
            } else {
                Upcoming::default()
            });
            self.run(index, batch)?;
            let workload = Workload {
                rows: self.slots.rows,
                matrices: &self.matrices,
                logits: self.logits,
                kv_groups: &self.kv_groups,
                positions: self.slots.positions(),
                chosen_experts: self.experts.as_ref().map_or(0, Experts::chosen),
            };
            let (kind, work) = workload.cost(&self.ops[index], batch);
            let (before, usage) =
                (std::mem::replace(&mut clock, Instant::now()), self.cpu.pool.take_usage());
            let seconds = (clock - before).as_secs_f64();
            let serial_seconds = seconds - usage.shared_time.as_secs_f64();
            let fewest_tasks = (work.multiply_adds > 0).then_some(usage.most_tasks);
            self.profile.add(kind, Cost { seconds, serial_seconds, fewest_tasks, ..work });
        }
        Ok(self.slots.get(self.logits))
    }
}

impl Executor for CpuExecutor {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        self.pass(batch, false)
    }

    fn embed(&mut self, batch: &mut [Segment<'_>]) -> Result<&mut [f32]> {
        self.pass(batch, true)
    }

    fn profile(&self) -> Profile {
        self.profile
    }

    fn accept_drafts(&mut self, pages: &mut [PageList], drafts: Range<usize>) -> Result<()> {
        let Some(group) = &mut self.recurrent else { return Ok(()) };
        for op in &self.ops {
            if let Op::Recurrent { recurrence, cache, .. } = op {
                group.accept_drafts(
                    &mut self.cpu,
                    (cache.index, recurrence),
                    pages,
                    drafts.clone(),
                );
            }
        }
        Ok(())
    }

    fn shift(
        &mut self,
        group: usize,
        pages: &mut [Option<Page>],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        let group = self.kv_groups[group].as_ref().expect("only keys and values are shifted");
        group.shift(&mut self.cpu, &self.ropes[group.rope].0, pages, positions, distance)
    }
}
