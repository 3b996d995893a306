//! A layer's mixture of experts, from a tensor for each or from stacks of them.

use rushlight_kernels::{Routing, Shape, Write};
use rushlight_plan::Role::{Ordinary, Router, Sensitive};
use rushlight_plan::{Dialect, Op, Result, Weight, refuse};

use super::decoder::Decoder;
use super::names::Name;
use crate::config::{Config, Key};

const ROUTER: Name = Name::new("ffn_gate_inp", "mlp.gate");
const GATES: Name = Name::new("ffn_gate_exps", "");
const UPS: Name = Name::new("ffn_up_exps", "");
/// Each expert's gate, and then its up projection.
const GATES_AND_UPS: Name = Name::new("ffn_gate_up_exps", "mlp.experts.gate_up_proj");
const DOWNS: Name = Name::new("ffn_down_exps", "mlp.experts.down_proj");

const USED: Key = Key("expert_used_count", "num_experts_per_tok");
pub(super) const EXPERT_INNER: Key = Key("expert_feed_forward_length", "moe_intermediate_size");
pub(super) const NORMALIZE: Key = Key("expert_weights_norm", "norm_topk_prob");

/// The greatest of a softmax over as many experts as `count` says.
pub(super) fn routing(config: &Config, count: Key<'_>) -> Result<Routing> {
    Ok(Routing {
        experts: config.require(count, Config::size)?,
        used: config.require(USED, Config::size)?,
        sigmoid: false,
        bias: None,
        groups: None,
        normalize: config.flag(NORMALIZE)?.unwrap_or(false),
        scale: 1.0,
    })
}

impl Decoder<'_, '_> {
    /// Adds the work of the routed experts to the residual stream.
    pub fn add_experts(&mut self, layer: usize, routing: Routing) -> Result<()> {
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

        let parts = self.b.matrix(ROUTER.at(layer), [experts, self.sizes.hidden], Router)?;
        let scores = self.b.slot("scores", experts);
        self.b.push(Op::Linear { input: self.normed, parts, out: scores, write: Write::Replace });
        let mut weights = self.expert_weights(layer, experts)?;
        self.b.state(EXPERT_INNER, weights[0][0].shape.rows);
        for (expert, three) in weights.iter_mut().enumerate() {
            for (weight, stack) in three.iter_mut().zip([GATES, UPS, DOWNS]) {
                let Shape { rows, columns, .. } = weight.shape;
                *weight.place_mut(Dialect::Gguf) =
                    stack.at(layer).place(Dialect::Gguf, &[experts, rows, columns], expert * rows);
            }
        }
        let weights = self.b.add(weights.into_iter().flatten());
        self.b.push(Op::Experts { input: self.normed, scores, routing, weights, out: self.x });
        Ok(())
    }

    /// Each expert's gate, up and down projection.
    fn expert_weights(&mut self, layer: usize, count: usize) -> Result<Vec<[Weight; 3]>> {
        let (hidden, inner) = (self.sizes.hidden, self.config.require(EXPERT_INNER, Config::size)?);
        let b = &mut self.b;
        let fused = b.peek(GATES_AND_UPS.at(layer)).is_some();
        if !fused && self.config.dialect == Dialect::Transformers {
            let mut take = |expert: usize, kind: &str, shape: [usize; 2], role| {
                b.take(
                    Name::new("", &format!("mlp.experts.{expert}.{kind}_proj")).at(layer),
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
        let downs = b.take(DOWNS.at(layer), &[count, hidden, inner], Sensitive { layer })?;
        let mut stack =
            |name: Name<'_>, rows| b.take(name.at(layer), &[count, rows, hidden], Ordinary);
        Ok(if fused {
            let both = stack(GATES_AND_UPS, 2 * inner)?;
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
