//! Small plans with random weights, each of which shows one kind of operation in its result.

use fastrand::Rng;
use rushlight_kernels::{
    Activation, DeltaShape, DeltaWeights, Format, Heads, Pairing, Rotated, Routing, Shape, Write,
};
use rushlight_plan::{CacheKind, Columns, Op, Plan, Rope, Sizes, Slot, Weight};

/// The rows of a probe's table of embeddings.
pub(crate) const VOCABULARY: usize = 64;
/// Fits every format's block.
const WIDTH: usize = 256;

pub(crate) struct Probe {
    pub name: String,
    /// The greatest error that is rounding, as a share of the result's root mean square.
    pub bound: f32,
    build: Box<dyn Fn(&mut Builder) -> Slot>,
}

impl Probe {
    pub fn plan(&self) -> Plan {
        let mut b = Builder { plan: Plan::default(), rng: Rng::with_seed(0) };
        b.plan.sizes = Sizes { layers: 1, hidden: WIDTH, ..Sizes::default() };
        b.plan.logits = (self.build)(&mut b);
        b.plan
    }
}

/// One for each kind of operation. That of attention has these heads.
pub(crate) fn all(heads: Heads) -> Vec<Probe> {
    // Quantized products round their input to 8 bits, each executor in its own way.
    const EXACT: f32 = 1e-4;
    const HALF: f32 = 1e-2;
    const QUANTIZED: f32 = 5e-2;
    let mut probes = Vec::new();
    let mut add = |name: &str, bound, build| probes.push(Probe { name: name.into(), bound, build });

    for &format in Format::ALL {
        let (kind, bound) = if format.is_quantized() { ("", QUANTIZED) } else { ("float ", HALF) };
        add(
            &format!("product of {kind}{format}"),
            bound,
            Box::new(move |b: &mut Builder| b.product(format)) as Box<dyn Fn(&mut Builder) -> Slot>,
        );
    }
    add("norm", EXACT, Box::new(Builder::norms));
    add("rope, adjacent", EXACT, Box::new(|b| b.rope(Pairing::Adjacent)));
    add("rope, halves", EXACT, Box::new(|b| b.rope(Pairing::Halves)));
    add("gate, SiLU", EXACT, Box::new(|b| b.gated(Activation::Silu)));
    add("gate, GELU", EXACT, Box::new(|b| b.gated(Activation::Gelu)));
    add("gate, apart", EXACT, Box::new(Builder::gate));
    add("product by head", QUANTIZED, Box::new(Builder::per_head));
    add("attention", HALF, Box::new(move |b| b.attention(heads, None)));
    add("attention, windowed", HALF, Box::new(move |b| b.attention(heads, Some(5))));
    let latent = Heads { queries: 3, kv: 1, dim: 48, latent: Some(32), ..Heads::default() };
    add("latent attention", HALF, Box::new(move |b| b.attention(latent, None)));
    add("delta rule", EXACT, Box::new(Builder::delta_rule));
    add("experts", QUANTIZED, Box::new(|b| b.experts(Format::Q6_K, false)));
    add("experts in groups", QUANTIZED, Box::new(|b| b.experts(Format::Q4_K, true)));
    add("experts in Q8_0", QUANTIZED, Box::new(|b| b.experts(Format::Q8_0, false)));
    probes
}

struct Builder {
    plan: Plan,
    rng: Rng,
}

impl Builder {
    fn noise(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| 2.0 * self.rng.f32() - 1.0).collect()
    }

    fn slot(&mut self, width: usize) -> Slot {
        self.plan.slots.push(width);
        Slot(self.plan.slots.len() - 1)
    }

    fn weight(&mut self, format: Format, rows: usize, columns: usize) -> usize {
        let shape = Shape { format, rows, columns };
        let mut bytes = vec![0; shape.bytes()];
        if format.is_writable() {
            format.quantize(&self.noise(rows * columns), &mut bytes);
        } else {
            // Such bytes make scales near 1: as an exponent alone, or else as half of an F16.
            let range = if format == Format::MXFP4 { 0x78..0x80 } else { 0x28..0x3c };
            bytes.fill_with(|| self.rng.u8(range.clone()));
        }
        self.plan.weights.push(Weight::in_memory(shape, bytes));
        self.plan.weights.len() - 1
    }

    fn embed(&mut self, format: Format, width: usize) -> Slot {
        let (table, out) = (self.weight(format, VOCABULARY, width), self.slot(width));
        self.plan.ops.push(Op::Embed { table, scale: 1.5, out });
        out
    }

    fn product(&mut self, format: Format) -> Slot {
        let (input, out) = (self.embed(format, WIDTH), self.slot(VOCABULARY));
        let first = self.weight(format, VOCABULARY, WIDTH);
        self.plan.ops.push(Op::Linear {
            input,
            parts: first..first + 1,
            out,
            write: Write::Replace,
        });
        out
    }

    fn norms(&mut self) -> Slot {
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

    fn rope(&mut self, pairing: Pairing) -> Slot {
        let (slot, frequencies) = (self.embed(Format::F32, 104), self.noise(8));
        self.plan.ropes.push(Rope { frequencies, long: None, pairing, magnitude: 1.2 });
        let parts = Rotated { start: 8, count: 3, stride: 32 };
        self.plan.ops.push(Op::Rope { slot, parts, rope: 0 });
        slot
    }

    fn gated(&mut self, activation: Activation) -> Slot {
        let (input, out) = (self.embed(Format::F32, 16), self.slot(40));
        let [gate, _] = [(); 2].map(|()| self.weight(Format::F32, 40, 16));
        self.plan.ops.push(Op::Gated { input, gate, activation, out });
        out
    }

    fn gate(&mut self) -> Slot {
        let (input, slot) = (self.embed(Format::F32, 80), self.slot(40));
        let [from, gates] = [0, 10].map(|start| Columns::strided(input, start, 10, 4, 20));
        self.plan.ops.extend([
            Op::Copy { from, out: slot, write: Write::Replace },
            Op::Copy { from: Columns::strided(input, 3, 20, 2, 0), out: slot, write: Write::Add },
            Op::Gate { gates, activation: Activation::Sigmoid, slot },
        ]);
        slot
    }

    fn delta_rule(&mut self) -> Slot {
        let shape = DeltaShape {
            key_heads: 2,
            value_heads: 4,
            key_dim: 16,
            value_dim: 40,
            taps: 4,
            alternating: true,
        };
        let (input, out) =
            (self.embed(Format::F32, shape.input_width()), self.slot(shape.output_width()));
        let weights = DeltaWeights {
            convolution: self.noise(shape.taps * shape.channels()),
            decay_rate: vec![-0.01, -0.1, -0.5, -2.0],
            decay_bias: self.noise(shape.value_heads),
        };
        let cache = self.plan.cache.add(CacheKind::Recurrent { values: shape.state_len() }, 0);
        self.plan.ops.push(Op::DeltaRule { input, shape, weights, cache, out });
        out
    }

    fn per_head(&mut self) -> Slot {
        let (input, out) = (self.embed(Format::F32, 3 * 40), self.slot(3 * 24));
        let [first, ..] = [(); 3].map(|()| self.weight(Format::Q8_0, 16, 32));
        self.plan.ops.push(Op::PerHead { input, heads: first..first + 3, out });
        out
    }

    fn attention(&mut self, heads: Heads, window: Option<usize>) -> Slot {
        let rows = self.embed(Format::F16, heads.qkv_width());
        let out = self.slot(heads.queries * heads.value_dim());
        let cache = self.plan.cache.add(CacheKind::Attention { heads, window, rope: 0 }, 0);
        let scale = 2.0 / (heads.dim as f32).sqrt();
        self.plan.ops.push(Op::Attention { queries: rows, kv: Some(rows), cache, scale, out });
        out
    }

    fn experts(&mut self, format: Format, in_groups: bool) -> Slot {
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
