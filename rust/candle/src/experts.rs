//! A mixture of experts. Tokens are routed on the device.

use std::ops::Range;

use candle_core::quantized::QTensor;
use candle_core::{DType, Tensor};
use candle_nn::moe::moe_gemm_gguf;
use rushlight_kernels::{Activation, Format, Routing};

use crate::batch::{Upload, indexes};
use crate::error::Result;
use crate::matrix::{Matrix, Uploader};
use crate::operations::Operations;
use crate::rows::{download, flat, gate, join};

/// The formats that candle's grouped product has.
const GROUPED: &[Format] =
    &[Format::Q8_0, Format::Q6_K, Format::Q5_K, Format::Q4_K, Format::Q3_K, Format::Q2_K];
/// It keeps four rows in a block's shared memory, and takes a row of its grid for each choice.
/// Beyond either limit its launch fails, and nothing says so.
const MAX_ROW_BYTES: usize = 12_032;
const MAX_CHOICES: usize = 65_535;

pub(crate) struct Experts {
    routing: Routing,
    bias: Option<Tensor>,
    expert_scales: Option<Tensor>,
    activation: Activation,
    weights: Weights,
}

enum Weights {
    /// Each expert's gate and up projection together, and its down projection.
    Apart(Vec<[Matrix; 2]>),
    /// Those two, each as `[expert][rows][columns]`.
    Stacked(Box<[QTensor; 2]>),
}

impl Experts {
    /// `ids` are each expert's gate, up and down projection.
    pub fn load(
        routing: Routing,
        ids: Range<usize>,
        activation: Activation,
        operations: &Operations,
        uploader: &mut Uploader<'_, '_>,
    ) -> Result<Self> {
        let all = uploader.weights[ids.clone()].as_chunks::<3>().0;
        let inner: Vec<_> = all.iter().flat_map(|[gate, up, _]| [gate, up]).collect();
        let outer: Vec<_> = all.iter().map(|[.., down]| down).collect();
        let stacks = [inner, outer];
        let is_stackable = stacks.iter().all(|stack| {
            let format = stack[0].shape.format;
            GROUPED.contains(&format)
                && stack[0].shape.row_bytes() <= MAX_ROW_BYTES
                && stack.iter().all(|weight| weight.shape.format == format && weight.bias.is_none())
        });
        let weights = if operations.groups_experts && is_stackable {
            let [inner, outer] = stacks.map(|stack| {
                let (shape, count) = (stack[0].shape, all.len());
                uploader
                    .quantized(&stack, &[count, stack.len() / count * shape.rows, shape.columns])
            });
            Weights::Stacked(Box::new([inner?, outer?]))
        } else {
            let expert = |at| Ok([uploader.matrix(at..at + 2)?, uploader.matrix(at + 2..at + 3)?]);
            Weights::Apart(ids.step_by(3).map(expert).collect::<Result<_>>()?)
        };
        let upload =
            |values: &Option<Vec<f32>>| values.as_ref().map(|it| uploader.vector(it)).transpose();
        let (bias, expert_scales) = (upload(&routing.bias)?, upload(&routing.expert_scales)?);
        Ok(Self { routing, bias, expert_scales, activation, weights })
    }

    /// What the experts that `logits` choose make of each row of `x`.
    pub fn apply(&self, operations: &Operations, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        let (choices, shares) = self.route(logits)?;
        let results = match &self.weights {
            Weights::Apart(experts) => {
                one_by_one(operations, experts, self.activation, x, &choices)?
            }
            Weights::Stacked(stacks) => grouped(stacks, self.activation, x, &choices)?,
        };
        let results = results.reshape((x.dim(0)?, self.routing.used, ()))?;
        Ok(results.broadcast_mul(&shares.unsqueeze(2)?)?.sum(1)?)
    }

    /// Each token's experts and their weights, both `[token][used]`.
    fn route(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        let Routing { used, sigmoid, groups, normalize, scale, .. } = self.routing;
        let logits = &flat(logits)?;
        let scores = match sigmoid {
            true => candle_nn::ops::sigmoid(logits)?,
            false => candle_nn::ops::softmax_last_dim(logits)?,
        };
        let mut ranks =
            self.bias.iter().try_fold(scores.clone(), |sum, bias| sum.broadcast_add(bias))?;
        if let Some((groups, open)) = groups {
            let members = ranks.reshape((scores.dim(0)?, groups, ()))?;
            let counted = members.dim(2)?.min(if self.bias.is_some() { 2 } else { 1 });
            let merits = members.sort_last_dim(false)?.0.narrow(2, 0, counted)?.sum(2)?;
            let bar = merits.sort_last_dim(false)?.0.narrow(1, open - 1, 1)?;
            let handicaps = (merits.broadcast_lt(&bar)?.to_dtype(DType::F32)? * 1e30)?;
            ranks = members.broadcast_sub(&handicaps.unsqueeze(2)?)?.reshape(scores.shape())?;
        }
        let choices = flat(&ranks.arg_sort_last_dim(false)?.narrow(1, 0, used)?)?;
        let mut shares = scores.gather(&choices, 1)?;
        if normalize {
            shares = shares.broadcast_div(&(shares.sum_keepdim(1)? + 1e-20)?)?;
        }
        if let Some(scales) = &self.expert_scales {
            let own = scales.index_select(&choices.flatten_all()?, 0)?.reshape(choices.shape())?;
            shares = (shares * own)?;
        }
        Ok((choices, (shares * f64::from(scale))?))
    }
}

/// A row for each choice. The host launches a product for each expert, and so has to download the
/// choices: running every expert instead would cost ten to thirty times the arithmetic.
fn one_by_one(
    operations: &Operations,
    experts: &[[Matrix; 2]],
    activation: Activation,
    x: &Tensor,
    choices: &Tensor,
) -> Result<Tensor> {
    let (used, choices) = (choices.dim(1)?, download::<u32>(choices)?);
    let mut order: Vec<_> = (0..choices.len()).collect();
    order.sort_by_key(|&choice| choices[choice]);
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);

    let mut upload = Upload::default();
    let (tokens, places) =
        (upload.add(order.iter().map(|choice| choice / used)), upload.add(places));
    let read = upload.send(x.device())?;
    let (sorted, mut start) = (flat(x)?.index_select(&indexes(read(&tokens)?)?, 0)?, 0);
    let mut results = Vec::new();
    for own in order.chunk_by(|&a, &b| choices[a] == choices[b]) {
        let [inner, outer] = &experts[choices[own[0]] as usize];
        let both = inner.apply(operations, &sorted.narrow(0, start, own.len())?)?;
        results.push(outer.apply(operations, &gate(&both, activation)?)?);
        start += own.len();
    }
    Ok(join(&results, 0)?.index_select(&indexes(read(&places)?)?, 0)?)
}

/// The same in two products, with nothing downloaded. candle has another kernel for prompts, which
/// lacks a barrier between reading a tile and writing the next.
fn grouped(
    [inner, outer]: &[QTensor; 2],
    activation: Activation,
    x: &Tensor,
    choices: &Tensor,
) -> Result<Tensor> {
    let (tokens, used) = choices.dims2()?;
    let step = MAX_CHOICES / used;
    let piece = |start: usize| {
        let rows = |all: &Tensor| flat(&all.narrow(0, start, step.min(tokens - start))?);
        let experts = rows(choices)?.flatten_all()?;
        let order = Tensor::arange(0, experts.dim(0)? as u32, x.device())?;
        // Choice `i` reads row `i / share` of the input, and writes row `i`.
        let product = |x: &Tensor, weights, share| -> Result<Tensor> {
            Ok(moe_gemm_gguf(
                &flat(x)?,
                weights,
                &None,
                &order,
                &experts,
                share,
                false,
                DType::F32,
            )?)
        };
        product(&gate(&product(&rows(x)?, inner, used)?, activation)?, outer, 1)
    };
    join(&(0..tokens).step_by(step).map(piece).collect::<Result<Vec<_>>>()?, 0)
}
