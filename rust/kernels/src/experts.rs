//! A mixture of experts: each token chooses a few, and the batch is multiplied expert by expert.
#![allow(unsafe_code)]

use std::io;

use crate::linear::{Epilogue, Group, GroupedMatmul};
use crate::math::{exp, max, sigmoid, sum};
use crate::simd::dispatch;
use crate::{Activation, Buffer, Cpu, Linear, Matrix, Write};

/// How a token's scores choose its experts and weigh them.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// All experts.
    pub experts: usize,
    /// The experts that each token is routed to: the k of top-k.
    pub used: usize,
    /// Whether scores are sigmoids, and not a softmax.
    pub sigmoid: bool,
    /// Added to the scores for choosing, but not for weighing.
    pub bias: Option<Vec<f32>>,
    /// Equal groups of experts, and how many of them a token may choose from. A group counts for
    /// its best score, or with a bias for its best two.
    pub groups: Option<(usize, usize)>,
    /// Whether the chosen weights are made to add up to 1.
    pub normalize: bool,
    /// Added to the sum that they are then divided by.
    pub epsilon: f32,
    /// Multiplies the weights after that.
    pub scale: f32,
    /// A further factor for each expert's weight.
    pub expert_scales: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// The choice's row in the experts' input, where choices are sorted by expert.
    row: usize,
}

/// Scratch for a mixture of experts.
pub struct Experts {
    /// `[token][used]`
    choices: Vec<Choice>,
    /// One token's selection scores: for each expert, and below for each group of experts.
    ranks: Vec<f32>,
    group_ranks: Vec<f32>,
    /// Where each expert's rows end.
    ends: Vec<usize>,
    /// `[row][hidden]`: the experts' inputs, and later their outputs
    rows: Buffer<f32>,
    /// `[row][inner]`
    gated: Buffer<f32>,
}

impl Experts {
    /// Reserves scratch for batches of `tokens`, with experts of these hidden and intermediate
    /// sizes.
    pub fn new(routing: &Routing, tokens: usize, hidden: usize, inner: usize) -> io::Result<Self> {
        let rows = tokens * routing.used;
        Ok(Self {
            choices: Vec::with_capacity(rows),
            ranks: vec![0.0; routing.experts],
            group_ranks: Vec::with_capacity(routing.experts),
            ends: vec![0; routing.experts],
            rows: Buffer::zeroed(rows * hidden)?,
            gated: Buffer::zeroed(rows * inner)?,
        })
    }

    /// Chooses each token's experts from its row of the router's `logits`, which it overwrites.
    pub fn route(&mut self, cpu: &Cpu, routing: &Routing, logits: &mut [f32]) {
        self.choices.clear();
        for scores in logits.chunks_exact_mut(routing.experts) {
            dispatch!(cpu.isa, |_| if routing.sigmoid {
                for score in scores.iter_mut() {
                    *score = sigmoid(*score)
                }
            } else {
                let greatest = max(scores);
                for score in scores.iter_mut() {
                    *score = exp(*score - greatest)
                }
                let total = sum(scores);
                for score in scores.iter_mut() {
                    *score /= total
                }
            });
            self.choose(routing, scores);
        }

        self.ends.fill(0);
        self.choices.iter().for_each(|choice| self.ends[choice.expert] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for choice in &mut self.choices {
            choice.row = self.ends[choice.expert];
            self.ends[choice.expert] += 1;
        }
    }

    /// The number of experts that at least one token chose.
    pub fn chosen(&self) -> usize {
        self.ends.chunk_by(|a, b| a == b).filter(|ends| ends[0] > 0).count()
    }

    fn choose(&mut self, routing: &Routing, scores: &[f32]) {
        let Self { ranks, group_ranks, choices, .. } = self;
        ranks.copy_from_slice(scores);
        ranks.iter_mut().zip(routing.bias.iter().flatten()).for_each(|(rank, bias)| *rank += bias);
        if let Some((groups, used)) = routing.groups {
            let size = routing.experts / groups;
            group_ranks.clear();
            group_ranks.extend(ranks.chunks(size).map(|group| {
                let first = best(group);
                let others = max(&group[..first]).max(max(&group[first + 1..]));
                group[first] + if routing.bias.is_some() && size > 1 { others } else { 0.0 }
            }));
            (0..used).for_each(|_| _ = take_best(group_ranks));
            let unchosen =
                ranks.chunks_mut(size).zip(&*group_ranks).filter(|(_, rank)| **rank != TAKEN);
            unchosen.for_each(|(group, _)| group.fill(TAKEN));
        }
        let first = choices.len();
        let experts = (0..routing.used).map(|_| take_best(ranks));
        choices.extend(experts.map(|expert| Choice { expert, weight: scores[expert], row: 0 }));
        let chosen = &mut choices[first..];
        let total = if routing.normalize {
            chosen.iter().map(|choice| choice.weight).sum::<f32>() + routing.epsilon
        } else {
            1.0
        };
        chosen.iter_mut().for_each(|choice| choice.weight = choice.weight / total * routing.scale);
        if let Some(scales) = &routing.expert_scales {
            chosen.iter_mut().for_each(|choice| choice.weight *= scales[choice.expert]);
        }
    }

    /// Adds to `out` the weighted outputs of the experts [chosen](Self::route) for each row of `x`.
    /// `matrices` has each expert's gate, up and down projection.
    pub fn apply(
        &mut self,
        cpu: &mut Cpu,
        linear: &mut Linear,
        x: &[f32],
        matrices: &[Matrix],
        activation: Activation,
        out: &mut [f32],
    ) {
        let (hidden, inner) = (matrices[0].shape().columns, matrices[0].shape().rows);
        let Self { choices, ends, rows, gated, .. } = self;
        let used = choices.len() * hidden / x.len();
        for (x, choices) in x.chunks_exact(hidden).zip(choices.chunks_exact(used)) {
            choices
                .iter()
                .for_each(|choice| rows[choice.row * hidden..][..hidden].copy_from_slice(x));
        }
        let mut multiply =
            |first: usize, x: &[f32], strides: [usize; 2], epilogue, out: &mut [f32]| {
                let groups = (0..ends.len()).map(|expert| {
                    let start = expert.checked_sub(1).map_or(0, |before| ends[before]);
                    Group {
                        matrix: 3 * expert,
                        rows: ends[expert] - start,
                        starts: strides.map(|stride| start * stride),
                    }
                });
                let parts = if matches!(epilogue, Epilogue::Gate(_)) { 2 } else { 1 };
                let matmul = GroupedMatmul {
                    x,
                    strides,
                    matrices: &matrices[first..],
                    parts,
                    epilogue,
                    only_panels: None,
                };
                // SAFETY: the experts' rows follow one another, and `run` keeps each within its stride.
                unsafe { linear.run(cpu, &matmul, groups, out) };
            };
        multiply(0, rows, [hidden, inner], Epilogue::Gate(activation), gated);
        multiply(2, gated, [inner, hidden], Epilogue::Store(Write::Replace), rows);

        let isa = cpu.isa;
        cpu.for_rows(out, hidden, |token, out| {
            dispatch!(isa, |_| for choice in &choices[token * used..][..used] {
                for (out, y) in out.iter_mut().zip(&rows[choice.row * hidden..]) {
                    *out = y.mul_add(choice.weight, *out);
                }
            });
        });
    }
}

/// The selection score of an expert or group that is already chosen, or is ruled out.
const TAKEN: f32 = f32::NEG_INFINITY;

/// The index of the greatest score, or of the first if several tie.
fn best(ranks: &[f32]) -> usize {
    (1..ranks.len()).fold(0, |best, index| if ranks[index] > ranks[best] { index } else { best })
}

fn take_best(ranks: &mut [f32]) -> usize {
    let index = best(ranks);
    ranks[index] = TAKEN;
    index
}
