//! Per-layer embeddings: a second, much larger table, from which each layer gets a slice of its
//! token's row. The table stays in its file, and only the rows of a batch are read.

use std::f32::consts::FRAC_1_SQRT_2;

use rushlight_kernels::{Activation, Write};
use rushlight_plan::Role::{HighPrecision, Lookup};
use rushlight_plan::{Columns, Op, Result, Slot};

use crate::arch::decoder::{Branch, Decoder};
use crate::arch::names::{Name, PER_LAYER_EMBEDDING};
use crate::config::Key;

const PROJECTION: Name = Name::new("per_layer_model_proj", "model.per_layer_model_projection");
const PROJECTION_NORM: Name = Name::new("per_layer_proj_norm", "model.per_layer_projection_norm");
const GATE: Name = Name::new("inp_gate", "per_layer_input_gate");
const OUT: Name = Name::new("proj", "per_layer_projection");
const OUT_NORM: Name = Name::new("post_norm", "post_per_layer_input_norm");

const WIDTH: Key = Key("embedding_length_per_layer_input", "hidden_size_per_layer_input");

/// Every layer's input, side by side in one slot.
pub(super) struct PerLayerInputs {
    slot: Slot,
    width: usize,
}

impl PerLayerInputs {
    /// Computes `(table row * sqrt(width) + norm(projection of x / sqrt(hidden))) / sqrt(2)`, if the
    /// model has such a table.
    pub fn compute(d: &mut Decoder<'_, '_>) -> Result<Option<Self>> {
        let usual = if d.b.peek(PER_LAYER_EMBEDDING).is_some() { 256 } else { 0 };
        let (width, hidden) = (d.config.count(WIDTH)?.unwrap_or(usual), d.sizes.hidden);
        d.b.state(WIDTH, width);
        if width == 0 {
            return Ok(None);
        }
        let all = d.sizes.layers * width;
        let table = d.b.matrix(PER_LAYER_EMBEDDING, [d.sizes.vocabulary, all], Lookup)?.start;
        let slot = d.b.slot("per-layer inputs", all);
        d.b.push(Op::Embed { table, scale: (width as f32).sqrt() * FRAC_1_SQRT_2, out: slot });

        let weight = d.b.take(PROJECTION, &[all, hidden], HighPrecision)?;
        let projected = d.linear(d.x, [weight], "per-layer projections");
        let weight =
            d.b.vector(PROJECTION_NORM, width)?.iter().map(|x| x * FRAC_1_SQRT_2).collect();
        // Scaling the input of an RMS norm is the same as scaling its epsilon.
        let epsilon = d.epsilon * hidden as f32;
        d.b.push(Op::HeadNorm { slot: projected, columns: 0..all, weight, epsilon });
        d.b.push(Op::Copy {
            from: Columns::range(projected, 0..all),
            out: slot,
            write: Write::Add,
        });
        d.live_slots.push(slot);
        Ok(Some(Self { slot, width }))
    }

    /// Gates a layer's input by the residual stream, and adds the result to that.
    pub fn add_to_layer(&self, d: &mut Decoder<'_, '_>, layer: usize) -> Result<()> {
        let (&Self { slot, width }, hidden) = (self, d.sizes.hidden);
        let weight = d.b.take(GATE.at(layer), &[width, hidden], HighPrecision)?;
        let gates = Columns::range(d.linear(d.x, [weight], "per-layer gates"), 0..width);
        let own =
            d.copy(Columns::range(slot, layer * width..(layer + 1) * width), "per-layer input");
        d.b.push(Op::Gate { gates, activation: Activation::Gelu, slot: own });
        let weights = d.b.matrix(OUT.at(layer), [hidden, width], HighPrecision)?;
        d.add_normed(Branch { input: own, weights }, OUT_NORM.at(layer))
    }
}
