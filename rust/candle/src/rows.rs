//! Operations on each token's row by itself, and the reshaping around them.

use candle_core::{D, Tensor, WithDType};
use candle_nn::rotary_emb;
use rushlight_kernels::{Activation, Pairing, Rotated, Runs};

use crate::error::Result;

/// Contiguous, and at the start of its memory: several of candle's kernels ignore an offset.
pub(crate) fn flat(x: &Tensor) -> Result<Tensor> {
    let is_flat = x.is_contiguous() && x.layout().start_offset() == 0;
    Ok(if is_flat { x.clone() } else { x.force_contiguous()? })
}

/// All its values. Without the wait, Metal would report only a failure of its last commands.
pub(crate) fn download<T: WithDType>(x: &Tensor) -> Result<Vec<T>> {
    let x = flat(x)?.flatten_all()?;
    x.device().synchronize()?;
    Ok(x.to_vec1()?)
}

/// Replaces `len` places of a dimension, from `start` on, with what `change` makes of them.
pub(crate) fn within(
    x: &Tensor,
    (dim, start, len): (usize, usize, usize),
    change: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut parts = vec![change(x.narrow(dim, start, len)?)?];
    if start > 0 {
        parts.insert(0, x.narrow(dim, 0, start)?);
    }
    if start + len < x.dim(dim)? {
        parts.push(x.narrow(dim, start + len, x.dim(dim)? - start - len)?);
    }
    join(&parts, dim)
}

/// Concatenates, with a result that is contiguous unless it is the only part.
pub(crate) fn join(parts: &[Tensor], dim: usize) -> Result<Tensor> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let parts = parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>, _>>()?;
    Ok(Tensor::cat(&parts, dim)?)
}

pub(crate) fn norm(x: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(epsilon))?.sqrt()?;
    Ok(x.broadcast_div(&rms)?.broadcast_mul(weight)?)
}

pub(crate) fn fused_norm(x: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    Ok(candle_nn::ops::rms_norm(&flat(x)?, weight, epsilon)?)
}

/// Has `rotate` turn the first `len` values of some parts of each row.
pub(crate) fn rotate_parts(
    x: &Tensor,
    Rotated { start, count, stride }: Rotated,
    len: usize,
    rotate: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (rows, width) = x.dims2()?;
    let stride = if count == 1 { width } else { stride };
    within(x, (1, start - start % stride, count * stride), |heads| {
        let heads = heads.reshape((rows, count, stride))?;
        Ok(within(&heads, (2, start % stride, len), |x| rotate(&x))?.reshape((rows, ()))?)
    })
}

pub(crate) fn rotate(x: &Tensor, [cos, sin]: &[Tensor; 2], pairing: Pairing) -> Result<Tensor> {
    let ((rows, heads, len), pairs) = (x.dims3()?, cos.dim(2)?);
    let (paired, dim) = match pairing {
        Pairing::Adjacent => (x.reshape((rows, heads, pairs, 2))?, 3),
        Pairing::Halves => (x.reshape((rows, heads, 2, pairs))?, 2),
    };
    let (a, b) = (paired.get_on_dim(dim, 0)?, paired.get_on_dim(dim, 1)?);
    let first = (a.broadcast_mul(cos)? - b.broadcast_mul(sin)?)?;
    let second = (a.broadcast_mul(sin)? + b.broadcast_mul(cos)?)?;
    Ok(Tensor::stack(&[first, second], dim)?.reshape((rows, heads, len))?)
}

pub(crate) fn fused_rotate(
    x: &Tensor,
    [cos, sin]: &[Tensor; 2],
    pairing: Pairing,
) -> Result<Tensor> {
    let rope = if pairing == Pairing::Adjacent { rotary_emb::rope_i } else { rotary_emb::rope };
    // Each token is a batch of its own, with one position.
    Ok(rope(&flat(x)?.unsqueeze(2)?, cos, sin)?.squeeze(2)?)
}

/// Each row has the gates, and then what they gate.
pub(crate) fn gate(both: &Tensor, activation: Activation) -> Result<Tensor> {
    let inner = both.dim(1)? / 2;
    activate(&both.narrow(1, 0, inner)?, activation, &both.narrow(1, inner, inner)?)
}

/// Multiplies `x` by the activation of its `gates`.
pub(crate) fn activate(gates: &Tensor, activation: Activation, x: &Tensor) -> Result<Tensor> {
    let factors = match activation {
        Activation::Silu => gates.silu()?,
        Activation::Gelu => gates.gelu()?,
        Activation::ExactGelu => flat(gates)?.gelu_erf()?,
        Activation::Sigmoid => candle_nn::ops::sigmoid(&flat(gates)?)?,
        Activation::ClampedSwish { alpha, limit } => {
            let gates = gates.minimum(limit)?;
            let shares = candle_nn::ops::sigmoid(&flat(&(&gates * f64::from(alpha))?)?)?;
            return Ok((gates * shares * (x.clamp(-limit, limit)? + 1.0)?)?);
        }
    };
    Ok((factors * x)?)
}

/// Some columns of each row.
pub(crate) fn gather(x: &Tensor, Runs { start, len, count, stride }: Runs) -> Result<Tensor> {
    let rows = x.dim(0)?;
    if stride == 0 {
        let run = x.narrow(1, start, len)?.unsqueeze(1)?;
        return Ok(run.broadcast_as((rows, count, len))?.reshape((rows, count * len))?);
    }
    let runs =
        x.narrow(1, start - start % stride, count * stride)?.reshape((rows, count, stride))?;
    Ok(runs.narrow(2, start % stride, len)?.reshape((rows, count * len))?)
}
