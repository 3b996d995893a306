//! A mixture of experts. Tokens are routed on the device.

use std::ops::Range;

use candle_core::{DType, Tensor};
use rushlight_kernels::{Activation, Routing};

use crate::error::Result;
use crate::matrix::{Matrix, Uploader};
use crate::operations::Operations;
use crate::rows::{download, flat, gate, join};
use crate::upload::{Upload, indexes};

pub(crate) struct Experts {
    routing: Routing,
    bias: Option<Tensor>,
    expert_scales: Option<Tensor>,
    activation: Activation,
    /// Each expert's gate and up projection together, and its down projection.
    weights: Vec<[Matrix; 2]>,
}

impl Experts {
    /// `ids` are each expert's gate, up and down projection.
    pub fn load(
        routing: Routing,
        ids: Range<usize>,
        activation: Activation,
        uploader: &mut Uploader<'_, '_>,
    ) -> Result<Self> {
        let expert = |at| Ok([uploader.matrix(at..at + 2)?, uploader.matrix(at + 2..at + 3)?]);
        let weights = ids.step_by(3).map(expert).collect::<Result<_>>()?;
        let upload =
            |values: &Option<Vec<f32>>| values.as_ref().map(|it| uploader.vector(it)).transpose();
        let (bias, expert_scales) = (upload(&routing.bias)?, upload(&routing.expert_scales)?);
        Ok(Self { routing, bias, expert_scales, activation, weights })
    }

    /// What the experts that `logits` choose make of each row of `x`.
    pub fn apply(&self, operations: &Operations, x: &Tensor, logits: &Tensor) -> Result<Tensor> {
        let (choices, shares) = self.route(logits)?;
        let results = one_by_one(operations, &self.weights, self.activation, x, &choices)?;
        let results = results.reshape((x.dim(0)?, self.routing.used, ()))?;
        Ok(results.broadcast_mul(&shares.unsqueeze(2)?)?.sum(1)?)
    }

    /// Each token's experts and their weights, both `[token][used]`.
    fn route(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        let Routing { used, sigmoid, groups, normalize, epsilon, scale, .. } = self.routing;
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
            shares = shares.broadcast_div(&(shares.sum_keepdim(1)? + f64::from(epsilon))?)?;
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
