//! A layer's mixture of experts, from a tensor for each or from stacks of them.

use rushlight_kernels::{Activation, Routing, Shape, Write};
use rushlight_plan::Role::{Ordinary, Router, Sensitive};
use rushlight_plan::{Dialect, Op, Result, Slot, Weight, refuse};

use super::decoder::Decoder;
use super::names::Name;
use crate::config::{Config, Key};

/// What transformers calls a layer's router, and the module that has its experts.
#[derive(Clone, Copy)]
pub(super) struct ExpertNames {
    pub router: &'static str,
    pub experts: &'static str,
}

impl ExpertNames {
    pub fn router(self, layer: usize) -> Name<'static> {
        Name::new("ffn_gate_inp", self.router).at(layer)
    }
}

/// The usual names.
pub(super) const MLP_EXPERTS: ExpertNames =
    ExpertNames { router: "mlp.gate", experts: "mlp.experts" };

pub(super) const GATES: Name = Name::new("ffn_gate_exps", "");
pub(super) const UPS: Name = Name::new("ffn_up_exps", "");
pub(super) const DOWNS: Name = Name::new("ffn_down_exps", "");

pub(super) const USED: Key = Key("expert_used_count", "num_experts_per_tok");
pub(super) const EXPERT_INNER: Key = Key("expert_feed_forward_length", "moe_intermediate_size");
pub(super) const NORMALIZE: Key = Key("expert_weights_norm", "norm_topk_prob");

/// Top-k of a softmax, where the settings `count` and `used` give the experts and k.
pub(super) fn routing(config: &Config, count: Key<'_>, used: Key<'_>) -> Result<Routing> {
    Ok(Routing {
        experts: config.require(count, Config::size)?,
        used: config.require(used, Config::size)?,
        sigmoid: false,
        bias: None,
        groups: None,
        normalize: config.flag(NORMALIZE)?.unwrap_or(false),
        epsilon: 1e-20,
        scale: 1.0,
        expert_scales: None,
    })
}

impl Decoder<'_, '_> {
    /// Adds the usual routed experts to the residual stream.
    pub fn add_experts(&mut self, layer: usize, routing: Routing) -> Result<()> {
        let scores = self.route(MLP_EXPERTS, layer, routing.experts)?;
        self.run_experts(
            MLP_EXPERTS,
            layer,
            (scores, routing),
            Activation::Silu,
            (self.x, Write::Add),
        )
    }

    /// Multiplies the latest norm by a layer's router, and returns the slot of the scores.
    pub fn route(&mut self, names: ExpertNames, layer: usize, experts: usize) -> Result<Slot> {
        let router = self.b.take(names.router(layer), &[experts, self.sizes.hidden], Router)?;
        Ok(self.linear(self.normed, [router], "scores"))
    }

    /// Runs the latest norm through the experts that its `scores` choose, and writes their sum.
    pub fn run_experts(
        &mut self,
        names: ExpertNames,
        layer: usize,
        (scores, routing): (Slot, Routing),
        activation: Activation,
        out: (Slot, Write),
    ) -> Result<()> {
        let weights = self.expert_weights(names.experts, layer, routing.experts)?;
        self.run_given_experts(weights, layer, (scores, routing), activation, out)
    }

    /// The same for each expert's gate, up and down projection, which have been taken already.
    pub fn run_given_experts(
        &mut self,
        mut weights: Vec<[Weight; 3]>,
        layer: usize,
        (scores, routing): (Slot, Routing),
        activation: Activation,
        (out, write): (Slot, Write),
    ) -> Result<()> {
        let Routing { experts, used, sigmoid, normalize, scale, .. } = routing;
        let (groups, open) = routing.groups.unwrap_or((1, 1));
        if experts % groups != 0 || open > groups || used > experts / groups * open {
            refuse!(
                "a token can't choose {used} of {experts} experts from {open} of {groups} equal groups"
            );
        }
        let counts =
            [used, groups, open, sigmoid.into(), normalize.into()].map(|count| count as f32);
        self.b.record("routing", &[&counts[..], &[scale]].concat());
        self.b.state(Key("expert_count", ""), experts);
        self.b.state(USED, used);
        self.b.state(NORMALIZE, normalize);

        self.b.state(EXPERT_INNER, weights[0][0].shape.rows);
        for (expert, three) in weights.iter_mut().enumerate() {
            for (weight, stack) in three.iter_mut().zip([GATES, UPS, DOWNS]) {
                let Shape { rows, columns, .. } = weight.shape;
                *weight.place_mut(Dialect::Gguf) =
                    stack.at(layer).place(Dialect::Gguf, &[experts, rows, columns], expert * rows);
            }
        }
        let weights = self.b.add(weights.into_iter().flatten());
        self.b.push(Op::Experts {
            input: self.normed,
            scores,
            routing,
            weights,
            activation,
            out,
            write,
        });
        Ok(())
    }

    /// Each expert's gate, up and down projection.
    pub fn expert_weights(
        &mut self,
        module: &str,
        layer: usize,
        count: usize,
    ) -> Result<Vec<[Weight; 3]>> {
        let (hidden, inner) = (self.sizes.hidden, self.config.require(EXPERT_INNER, Config::size)?);
        let b = &mut self.b;
        b.check_room_for(3 * count)?;
        let [both, down] = ["gate_up_proj", "down_proj"].map(|name| format!("{module}.{name}"));
        // A fused stack has each expert's gate, and then its up projection.
        let (gates_and_ups, downs) =
            (Name::new("ffn_gate_up_exps", &both), Name::new(DOWNS.gguf, &down));
        let fused = b.peek(gates_and_ups.at(layer)).is_some();
        if !fused && self.config.dialect == Dialect::Transformers {
            let mut take = |expert: usize, kind: &str, shape: [usize; 2], role| {
                b.take(
                    Name::new("", &format!("{module}.{expert}.{kind}_proj")).at(layer),
                    &shape,
                    role,
                )
            };
            let expert = |expert| {
                Ok([
                    take(expert, "gate", [inner, hidden], Ordinary)?,
                    take(expert, "up", [inner, hidden], Ordinary)?,
                    take(expert, "down", [hidden, inner], Sensitive { layer })?,
                ])
            };
            return (0..count).map(expert).collect();
        }
        let downs = b.take(downs.at(layer), &[count, hidden, inner], Sensitive { layer })?;
        let mut stack =
            |name: Name<'_>, rows| b.take(name.at(layer), &[count, rows, hidden], Ordinary);
        Ok(if fused {
            let both = stack(gates_and_ups, 2 * inner)?;
            (0..count)
                .map(|e| {
                    [both.part(2 * e, inner), both.part(2 * e + 1, inner), downs.part(e, hidden)]
                })
                .collect()
        } else {
            let (gates, ups) = (stack(GATES, inner)?, stack(UPS, inner)?);
            (0..count)
                .map(|e| [gates.part(e, inner), ups.part(e, inner), downs.part(e, hidden)])
                .collect()
        })
    }
}
