//! Builds the plans of the probes, from seeded random weights.

use fastrand::Rng;
use rushlight_kernels::{
    Activation, DeltaShape, DeltaWeights, Format, Heads, LayerNorm, Pairing, Rotated, Routing,
    Shape, ShortConvolution, Write,
};
use rushlight_plan::{CacheKind, Columns, Op, Plan, Recurrence, Rope, Sizes, Slot, Weight};

/// The rows of a probe's table of embeddings.
pub(crate) const VOCABULARY: usize = 64;
/// Fits every format's block.
const WIDTH: usize = 256;
/// The columns of a matmul, rounded down to whole blocks: over a segment, and no multiple of a tile.
const COLUMNS: usize = 1024 + 256 + 64 + 3;
const DISTINCT_BLOCKS: usize = 101;

pub(crate) struct Builder {
    plan: Plan,
    rng: Rng,
}

impl Builder {
    /// The plan whose result is the slot that `build` returns.
    pub fn plan(build: impl Fn(&mut Self) -> Slot) -> Plan {
        let mut b = Self { plan: Plan::default(), rng: Rng::with_seed(0) };
        b.plan.sizes = Sizes { layers: 1, hidden: WIDTH, ..Sizes::default() };
        b.plan.logits = build(&mut b);
        b.plan
    }

    fn noise(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| 2.0 * self.rng.f32() - 1.0).collect()
    }

    fn slot(&mut self, width: usize) -> Slot {
        self.plan.slots.push(width);
        Slot(self.plan.slots.len() - 1)
    }

    /// Random bytes, which use every bit of the format, drawn until their weights are of a usual size.
    fn block(&mut self, format: Format) -> Vec<u8> {
        let mut block = vec![0; format.block_bytes()];
        let mut weights = vec![0.0; format.block_weights()];
        while !(weights.iter().all(|x: &f32| x.abs() < 2.0)
            && weights.iter().any(|x| x.abs() > 0.1))
        {
            self.rng.fill(&mut block);
            format.dequantize(&block, &mut weights);
        }
        block
    }

    fn weight(&mut self, format: Format, rows: usize, columns: usize) -> usize {
        let shape = Shape { format, rows, columns };
        let mut bytes = vec![0; shape.bytes()];
        if format.is_quantized() {
            let blocks: Vec<_> = (0..DISTINCT_BLOCKS).map(|_| self.block(format)).collect();
            for block in bytes.chunks_exact_mut(format.block_bytes()) {
                block.copy_from_slice(&blocks[self.rng.usize(..DISTINCT_BLOCKS)]);
            }
        } else {
            format.quantize(&self.noise(rows * columns), &mut bytes);
        }
        self.plan.weights.push(Weight::in_memory(shape, bytes));
        self.plan.weights.len() - 1
    }

    fn embed(&mut self, format: Format, width: usize) -> Slot {
        let (table, out) = (self.weight(format, VOCABULARY, width), self.slot(width));
        self.plan.ops.push(Op::Embed { table, scale: 1.5, out });
        out
    }

    /// Two matrices side by side, which don't fill their last panels, and of which one has a bias.
    pub fn matmul(&mut self, format: Format) -> Slot {
        let (columns, rows) = (COLUMNS - COLUMNS % format.block_weights(), [131, 38]);
        let (input, out) = (self.embed(format, columns), self.slot(rows[0] + rows[1]));
        // If the input came from that embedding alone, a mistake in unpacking could cancel itself.
        let from = Columns::range(self.embed(Format::F32, columns), 0..columns);
        self.plan.ops.push(Op::Copy { from, out: input, write: Write::Add });
        let [first, second] = rows.map(|rows| self.weight(format, rows, columns));
        self.plan.weights[second].bias = Some(self.noise(rows[1]));
        let (parts, write) = (first..second + 1, Write::Replace);
        self.plan.ops.push(Op::Linear { input, parts, out, write });
        out
    }

    pub fn norms(&mut self) -> Slot {
        let (input, out) = (self.embed(Format::F32, 96), self.embed(Format::F32, 96));
        let (whole, head, epsilon) = (self.noise(96), self.noise(24), 0.1);
        self.plan.ops.extend([
            Op::RmsNorm { input, weight: whole, epsilon, out, write: Write::Add },
            Op::HeadNorm { slot: out, columns: 8..80, weight: head, epsilon },
            Op::Scale { slot: out, factor: 0.8 },
            Op::SoftCap { slot: out, cap: 3.0 },
        ]);
        out
    }

    /// Its rows are longer than what a block of threads stages at once, and their mean isn't 0.
    pub fn layer_norm(&mut self) -> Slot {
        const LEN: usize = 4096 + 70;
        let (input, out) = (self.embed(Format::F32, LEN), self.slot(LEN));
        let norm = LayerNorm { weight: self.noise(LEN), bias: self.noise(LEN), epsilon: 0.1 };
        self.plan.ops.extend([
            Op::Activate { slot: input, activation: Activation::Gelu },
            Op::LayerNorm { input, norm, out },
            Op::Activate { slot: out, activation: Activation::ExactGelu },
        ]);
        out
    }

    /// The table has a row for every position that the probe reaches.
    pub fn positions(&mut self) -> Slot {
        let (table, out) = (self.weight(Format::F32, 100, 40), self.slot(40));
        self.plan.ops.push(Op::EmbedPositions { table, out });
        out
    }

    pub fn rope(&mut self, pairing: Pairing) -> Slot {
        let (slot, frequencies) = (self.embed(Format::F32, 104), self.noise(8));
        self.plan.ropes.push(Rope { magnitude: 1.2, ..Rope::new(frequencies, pairing) });
        let parts = Rotated { start: 8, count: 3, stride: 32 };
        self.plan.ops.push(Op::Rope { slot, parts, rope: 0 });
        slot
    }

    pub fn gated(&mut self, activation: Activation) -> Slot {
        let (input, out) = (self.embed(Format::F32, 16), self.slot(40));
        let [gate, _] = [(); 2].map(|()| self.weight(Format::F32, 40, 16));
        self.plan.ops.push(Op::Gated { input, gate, activation, out });
        out
    }

    pub fn gate(&mut self) -> Slot {
        let (input, slot) = (self.embed(Format::F32, 80), self.slot(40));
        let [from, gates] = [0, 10].map(|start| Columns::strided(input, start, 10, 4, 20));
        let head_gates = self.embed(Format::F32, 5);
        self.plan.ops.extend([
            Op::Copy { from, out: slot, write: Write::Replace },
            Op::Copy { from: Columns::strided(input, 3, 20, 2, 0), out: slot, write: Write::Add },
            Op::Gate { gates, activation: Activation::Sigmoid, slot },
            Op::HeadGate { gates: head_gates, slot },
        ]);
        slot
    }

    pub fn delta_rule(&mut self, shape: DeltaShape) -> Slot {
        let weights = DeltaWeights {
            convolution: self.noise(shape.taps * shape.channels()),
            decay_rate: vec![-0.01, -0.1, -0.5, -2.0],
            decay_bias: self.noise(shape.value_heads),
        };
        self.recurrent(Recurrence::DeltaRule(shape, weights))
    }

    /// Its channels are more than a block of threads has.
    pub fn convolution(&mut self) -> Slot {
        let (channels, taps) = (300, 4);
        let (weights, bias) = (self.noise(taps * channels), self.noise(channels));
        self.recurrent(Recurrence::Convolution(ShortConvolution { weights, bias }))
    }

    fn recurrent(&mut self, recurrence: Recurrence) -> Slot {
        let input = self.embed(Format::F32, recurrence.input_width());
        let out = self.slot(recurrence.output_width());
        let cache = self.plan.cache.add(CacheKind::Recurrent { values: recurrence.state_len() }, 0);
        self.plan.ops.push(Op::Recurrent { input, recurrence, cache, out });
        out
    }

    pub fn wide_outputs(&mut self) -> Slot {
        let slot = self.embed(Format::F32, 9000);
        self.plan.ops.push(Op::KeepOutputs { slots: vec![slot] });
        slot
    }

    pub fn per_head(&mut self) -> Slot {
        let (input, out) = (self.embed(Format::F32, 3 * 40), self.slot(3 * 24));
        let [first, ..] = [(); 3].map(|()| self.weight(Format::Q8_0, 16, 32));
        self.plan.ops.push(Op::PerHead { input, heads: first..first + 3, out });
        out
    }

    pub fn attention(&mut self, heads: Heads, window: Option<usize>, has_sinks: bool) -> Slot {
        let rows = self.embed(Format::F16, heads.qkv_width());
        let out = self.slot(heads.queries * heads.value_dim());
        let cache = self.plan.cache.add(CacheKind::Attention { heads, window, rope: 0 }, 0);
        let frequencies = self.noise((heads.dim - heads.latent.unwrap_or(0)) / 2);
        self.plan.ropes.push(Rope::new(frequencies, Pairing::Halves));
        let scale = 2.0 / (heads.dim as f32).sqrt();
        let sinks = self.noise(if has_sinks { heads.queries } else { 0 });
        let sinks = sinks.into_iter().map(|sink| 4.0 + 3.0 * sink).collect();
        self.plan.ops.push(Op::Attention {
            queries: rows,
            kv: Some(rows),
            cache,
            scale,
            sinks,
            out,
        });
        out
    }

    pub fn experts(&mut self, format: Format, in_groups: bool) -> Slot {
        const EXPERTS: usize = 6;
        let [input, out] = [(); 2].map(|()| self.embed(Format::F32, WIDTH));
        let scores = self.embed(Format::F32, EXPERTS);
        let [first, ..] = [(); 3 * EXPERTS].map(|()| self.weight(format, WIDTH, WIDTH));
        let routing = Routing {
            experts: EXPERTS,
            used: 2,
            sigmoid: in_groups,
            bias: in_groups.then(|| self.noise(EXPERTS)),
            groups: in_groups.then_some((3, 2)),
            normalize: in_groups,
            epsilon: 0.1,
            scale: 2.5,
            expert_scales: in_groups.then(|| self.noise(EXPERTS)),
        };
        let weights = first..first + 3 * EXPERTS;
        let activation = if in_groups { Activation::Gelu } else { Activation::Silu };
        self.plan.ops.push(Op::Experts {
            input,
            scores,
            routing,
            weights,
            activation,
            out,
            write: Write::Add,
        });
        out
    }
}
