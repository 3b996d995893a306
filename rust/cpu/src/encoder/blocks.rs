//! The parts of an encoder's layer that treat each row by itself.

use std::io;
use std::ops::Range;

use rushlight_kernels::{
    Activation, Buffer, Cpu, LayerNorm, Linear, Matrix, Operand, Rounding, ScratchSize, Write,
};
use rushlight_plan::{Encoder, EncoderLayer, Weight, WeightId};

use super::refinement::Refinement;

/// The most rows that go through the matmuls at once. Only attention needs all rows of a text, so
/// the wide activations of a long one needn't be held, or leave the cache.
pub(super) const CHUNK: usize = 512;

/// Runs those parts on one chunk of rows at a time.
pub(super) struct Blocks {
    pub matmuls: Matmuls,
    normed: Buffer<f32>,
    inner: Buffer<f32>,
}

pub(super) struct Matmuls {
    pub cpu: Cpu,
    pub matrices: Vec<Matrix>,
    pub refinement: Refinement,
    linear: Linear,
}

impl Blocks {
    pub fn new(
        encoder: &Encoder,
        weights: &[Weight],
        matrices: Vec<Matrix>,
        cpu: Cpu,
    ) -> io::Result<Self> {
        let shape = matrices[encoder.layers[0].up.start].shape();
        let (hidden, inner) = (shape.columns, shape.rows);
        // Refinement adds up to one row for each.
        let size = (encoder.matmuls())
            .fold(ScratchSize::default(), |size, ids| size.and(2 * CHUNK, &matrices[ids]));
        let linear = Linear::new(size, cpu.pool.threads())?;
        let refinement = Refinement::new(weights, 2 * CHUNK * (3 * hidden).max(2 * inner))?;
        Ok(Self {
            matmuls: Matmuls { cpu, matrices, refinement, linear },
            normed: Buffer::zeroed(CHUNK * hidden)?,
            inner: Buffer::zeroed(CHUNK * inner)?,
        })
    }

    /// Computes the queries, keys and values of the residual stream `x`.
    pub fn begin_layer(
        &mut self,
        encoder: &Encoder,
        layer: &EncoderLayer,
        x: &[f32],
        qkv: &mut [f32],
    ) {
        let before = layer.attention_norm.as_ref().filter(|_| encoder.is_pre_norm);
        let x = normalized(&mut self.matmuls.cpu, x, before, &mut self.normed);
        self.matmuls.apply(x, &layer.qkv, qkv, Write::Replace);
    }

    /// Adds attention's output to the residual stream `x`, and then the feed-forward block's.
    pub fn finish_layer(
        &mut self,
        encoder: &Encoder,
        layer: &EncoderLayer,
        attended: &[f32],
        x: &mut [f32],
    ) {
        let Self { matmuls, normed, inner } = self;
        matmuls.apply(attended, &layer.attention_out, x, Write::Add);
        if let Some(norm) = layer.attention_norm.as_ref().filter(|_| !encoder.is_pre_norm) {
            matmuls.cpu.layer_norm(None, norm, x);
        }

        let before = encoder.is_pre_norm.then_some(&layer.feed_forward_norm);
        let input = normalized(&mut matmuls.cpu, x, before, normed);
        let Matmuls { cpu, matrices, refinement, linear } = matmuls;
        let (up, down) = (&matrices[layer.up.clone()], &matrices[layer.down.clone()]);
        let is_refined = refinement.is_needed(up) || refinement.is_needed(down);
        if let Some(rounding) = Rounding::of(down).filter(|_| !is_refined) {
            let input = Operand::Floats(input);
            let rounded = linear.gated_rounded(cpu, input, up, encoder.activation, rounding);
            linear.apply_rounded(cpu, rounded, down, x, Write::Add);
        } else {
            let inner = &mut inner[..input.len() / up[0].shape().columns * up[0].shape().rows];
            matmuls.activate(input, &layer.up, encoder.activation, inner);
            matmuls.apply(inner, &layer.down, x, Write::Add);
        }
        if !encoder.is_pre_norm {
            matmuls.cpu.layer_norm(None, &layer.feed_forward_norm, x);
        }
    }
}

impl Matmuls {
    fn apply(&mut self, x: &[f32], ids: &Range<WeightId>, out: &mut [f32], write: Write) {
        let (cpu, parts) = (&mut self.cpu, &self.matrices[ids.clone()]);
        if !self.refinement.is_needed(parts) {
            return self.linear.apply(cpu, x, parts, out, write);
        }
        let results = self.refinement.multiply((cpu, &mut self.linear), x, (parts, ids));
        match write {
            Write::Replace => out.copy_from_slice(results),
            Write::Add => out.iter_mut().zip(results).for_each(|(out, result)| *out += *result),
        }
    }

    /// The first half of a feed-forward block, with or without a gate.
    fn activate(
        &mut self,
        x: &[f32],
        ids: &Range<WeightId>,
        activation: Activation,
        out: &mut [f32],
    ) {
        let (cpu, parts) = (&mut self.cpu, &self.matrices[ids.clone()]);
        if !self.refinement.is_needed(parts) {
            return self.linear.gated(cpu, x, parts, activation, out);
        }
        let results = &*self.refinement.multiply((cpu, &mut self.linear), x, (parts, ids));
        let (isa, inner) = (cpu.isa, parts[0].shape().rows);
        cpu.pool.for_chunks(out, inner, |row, out| {
            let (gates, ups) =
                results[row * parts.len() * inner..][..parts.len() * inner].split_at(inner);
            out.copy_from_slice(gates);
            activation.apply(isa, out);
            out.iter_mut().zip(ups).for_each(|(out, up)| *out *= up);
        });
    }
}

/// Returns `x` itself, or its `norm` in `scratch`.
fn normalized<'a>(
    cpu: &mut Cpu,
    x: &'a [f32],
    norm: Option<&LayerNorm>,
    scratch: &'a mut [f32],
) -> &'a [f32] {
    let Some(norm) = norm else { return x };
    cpu.layer_norm(Some(x), norm, &mut scratch[..x.len()]);
    &scratch[..x.len()]
}
