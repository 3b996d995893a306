//! Runs a plan on the CPU kernels. All scratch is reserved up front, so a pass allocates nothing.

use std::ops::Range;

use rushlight_kernels::{
    Attention, Buffer, Cpu, Heads, History, Linear, Matrix, PAGE_TOKENS, Packer, PageLayout, f16,
};

use crate::error::Context;
use crate::kv::page_buffer;
use crate::plan::{Op, Plan, Rope, Slot, Weight};
use crate::{BatchLimits, Executor, Page, Progress, Result, Segment};

/// The executor whose results are bit-reproducible.
pub struct CpuExecutor {
    cpu: Cpu,
    ops: Vec<Op>,
    matrices: Vec<Matrix>,
    heads: Heads,
    layout: PageLayout,
    rope: Rope,
    logits: Slot,
    slots: Slots,
    /// `[token][cosines, sines]`
    turns: Buffer<f32>,
    linear: Linear,
    attention: Attention,
}

impl CpuExecutor {
    /// Copies the plan's weights into the kernels' layout. Their files aren't needed afterwards.
    pub fn new(
        plan: Plan,
        mut cpu: Cpu,
        limits: BatchLimits,
        progress: &mut Progress<'_>,
    ) -> Result<Self> {
        let matrices = pack(&plan, &mut cpu, progress)?;
        let Plan { sizes, rope, ops, slots, logits, weights, .. } = plan;
        let widest = weights.iter().map(|weight| weight.shape.columns).max().unwrap_or(0);
        let scratch = || -> std::io::Result<Self> {
            Ok(Self {
                slots: Slots::new(&slots, logits, limits)?,
                turns: Buffer::zeroed(limits.tokens * sizes.heads.dim)?,
                linear: Linear::new(limits.tokens, widest)?,
                attention: Attention::new(sizes.heads, limits.tokens, cpu.pool.threads())?,
                heads: sizes.heads,
                layout: sizes.layout(),
                cpu,
                ops,
                matrices,
                rope,
                logits,
            })
        };
        scratch().context("no memory for a batch; lower batch_tokens")
    }
}

fn pack(plan: &Plan, cpu: &mut Cpu, progress: &mut Progress<'_>) -> Result<Vec<Matrix>> {
    let (mut done, total) = (0, plan.weight_bytes());
    let mut packer = Packer::new(plan.weights.iter().map(|weight| weight.shape))
        .context(format_args!("no memory for {total} bytes of weights; try quantize="))?;
    for (index, weight) in plan.weights.iter().enumerate() {
        weight.for_strips(Packer::ROWS, |first_row, strip| {
            packer.write(&mut cpu.pool, index, first_row, strip);
            done += strip.len();
            progress("loading", done, total)
        })?;
    }
    let with_bias = |(matrix, weight): (Matrix, &Weight)| match &weight.bias {
        Some(bias) => matrix.with_bias(bias),
        None => matrix,
    };
    Ok(packer.finish().into_iter().zip(&plan.weights).map(with_bias).collect())
}

impl Executor for CpuExecutor {
    fn forward(&mut self, batch: &mut [Segment<'_>]) -> &mut [f32] {
        let Self { cpu, matrices, slots, linear, heads, .. } = self;
        slots.rows = batch.iter().map(|segment| segment.tokens.len()).sum();
        let turns = &mut self.turns[..slots.rows * heads.dim];
        fill_turns(&self.rope, batch, turns);

        for op in &self.ops {
            match *op {
                Op::Embed { table, out } => {
                    let table = &matrices[table];
                    let tokens = batch.iter().flat_map(|segment| segment.tokens);
                    for (&token, row) in
                        tokens.zip(slots.get(out).chunks_exact_mut(table.shape().columns))
                    {
                        table.read_row(token as usize, row);
                    }
                }
                Op::RmsNorm { input, ref weight, epsilon, out } => {
                    let (input, out) = slots.pair(input, out);
                    cpu.rms_norm(input, weight, epsilon, out);
                }
                Op::Linear { input, ref parts, out, write } => {
                    let (input, out) = slots.pair(input, out);
                    linear.apply(cpu, input, &matrices[parts.clone()], out, write);
                }
                Op::Gated { input, gate, out } => {
                    let (input, out) = slots.pair(input, out);
                    linear.gated(cpu, input, &matrices[gate..].as_chunks().0[0], out);
                }
                Op::Rope { qkv } => cpu.rotate(slots.get(qkv), *heads, turns, self.rope.pairing),
                Op::Attention { qkv, layer, scale, out } => {
                    let (qkv, out) = slots.pair(qkv, out);
                    store(cpu, *heads, qkv, batch, layer);
                    self.attention.apply(cpu, qkv, batch, layer, scale, out);
                }
                Op::KeepOutputs { slots: ref kept } => slots.keep_outputs(kept, batch),
            }
        }
        slots.get(self.logits)
    }

    fn shift(
        &mut self,
        pages: &mut [Page],
        positions: Range<usize>,
        distance: usize,
    ) -> Result<()> {
        let Self { cpu, layout, rope, .. } = self;
        let angles = rope.frequencies.iter().map(|&turn| -(distance as f64) * f64::from(turn));
        let turns = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
        let turns: Vec<_> = turns.map(|x| x as f32).collect();
        let mut scratch = page_buffer(*layout)?;

        // Each run lies within one page before the move, and within one after it.
        let mut from = positions.start;
        while from < positions.end {
            let (slot, to) = (from % PAGE_TOKENS, from - distance);
            let len = (PAGE_TOKENS - slot.max(to % PAGE_TOKENS)).min(positions.end - from);
            scratch.copy_from_slice(pages[from / PAGE_TOKENS].bytes());
            cpu.rotate_keys(
                bytemuck::cast_slice_mut(&mut scratch),
                self.heads,
                &turns,
                rope.pairing,
            );
            let target = pages[to / PAGE_TOKENS].bytes_mut();
            layout.copy(&scratch, slot..slot + len, target, to % PAGE_TOKENS);
            from += len;
        }
        Ok(())
    }
}

fn fill_turns(rope: &Rope, batch: &[Segment<'_>], turns: &mut [f32]) {
    let pairs = rope.frequencies.len();
    let positions = batch.iter().flat_map(History::positions);
    for (position, row) in positions.zip(turns.chunks_exact_mut(2 * pairs)) {
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            // The angle is rounded to single precision, as it was in training.
            let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
            (row[pair], row[pairs + pair]) = (cos as f32, sin as f32);
        }
    }
}

/// Writes the batch's keys and values into one layer of their pages.
fn store(cpu: &mut Cpu, heads: Heads, mut qkv: &[f32], batch: &mut [Segment<'_>], layer: usize) {
    let width = heads.qkv_width();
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
                        &qkv[(position - start) * width..][..width],
                        values,
                        position - page_start,
                    );
                }
            },
        );
        qkv = &qkv[(end - start) * width..];
    }
}

impl History for Segment<'_> {
    fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }

    fn page(&self, index: usize) -> &[u8] {
        self.pages[index].bytes()
    }
}

/// The plan's slots, in one arena.
struct Slots {
    arena: Buffer<f32>,
    /// The start and the width of each.
    places: Vec<(usize, usize)>,
    /// Rows in use.
    rows: usize,
}

impl Slots {
    fn new(widths: &[usize], logits: Slot, limits: BatchLimits) -> std::io::Result<Self> {
        let mut end = 0;
        let place = |(index, &width): (usize, &usize)| {
            let (start, rows) =
                (end, if Slot(index) == logits { limits.outputs } else { limits.tokens });
            end += (rows * width).next_multiple_of(16);
            (start, width)
        };
        let places = widths.iter().enumerate().map(place).collect();
        Ok(Self { arena: Buffer::huge(end)?, places, rows: 0 })
    }

    fn range(&self, slot: Slot) -> Range<usize> {
        let (start, width) = self.places[slot.0];
        start..start + self.rows * width
    }

    fn get(&mut self, slot: Slot) -> &mut [f32] {
        let range = self.range(slot);
        &mut self.arena[range]
    }

    fn pair(&mut self, input: Slot, out: Slot) -> (&[f32], &mut [f32]) {
        let ranges = [self.range(input), self.range(out)];
        let [input, out] =
            self.arena.get_disjoint_mut(ranges).expect("the batch is within its limits");
        (input, out)
    }

    fn keep_outputs(&mut self, kept: &[Slot], batch: &[Segment<'_>]) {
        for &slot in kept {
            let width = self.places[slot.0].1;
            let (mut end, mut to) = (0, 0);
            for segment in batch {
                end += segment.tokens.len();
                self.get(slot)
                    .copy_within((end - segment.outputs) * width..end * width, to * width);
                to += segment.outputs;
            }
        }
        self.rows = batch.iter().map(|segment| segment.outputs).sum();
    }
}
