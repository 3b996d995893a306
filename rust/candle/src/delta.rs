//! The delta rule on a device, a token at a time.

use candle_core::{D, Device, Tensor};
use rushlight_kernels::{DeltaShape, DeltaWeights};

use crate::error::Result;
use crate::rows::{flat, join};

/// One delta-rule layer, with its weights on the device.
pub(crate) struct DeltaLayer {
    shape: DeltaShape,
    /// `[tap][channel]`
    convolution: Tensor,
    decay_rate: Tensor,
    decay_bias: Tensor,
    /// The key head of each value head.
    key_heads: Tensor,
}

/// One layer's state of one sequence.
struct State {
    /// `[value head][key][value]`
    matrices: Tensor,
    /// The convolution's last inputs, `[taps - 1][channel]`, unless it has only one tap.
    history: Option<Tensor>,
}

impl DeltaLayer {
    pub fn new(shape: DeltaShape, weights: &DeltaWeights, device: &Device) -> Result<Self> {
        let key_heads = (0..shape.value_heads).map(|head| shape.key_head(head) as u32);
        Ok(Self {
            shape,
            convolution: Tensor::from_slice(
                &weights.convolution,
                (shape.taps, shape.channels()),
                device,
            )?,
            decay_rate: Tensor::new(&weights.decay_rate[..], device)?,
            decay_bias: Tensor::new(&weights.decay_bias[..], device)?,
            key_heads: Tensor::from_iter(key_heads, device)?,
        })
    }

    /// Takes some tokens into a flat state, and returns their outputs.
    pub fn run(&self, stored: &mut Tensor, rows: &Tensor) -> Result<Tensor> {
        let mut state = self.load(stored)?;
        let outputs = self.recur(&mut state, rows)?;
        *stored = self.store(&state)?;
        Ok(outputs)
    }

    fn load(&self, stored: &Tensor) -> Result<State> {
        let shape = self.shape;
        let tiles =
            (shape.value_heads, shape.tiles_per_head(), shape.key_dim, DeltaShape::TILE_COLUMNS);
        let matrices =
            stored.narrow(0, 0, shape.matrices_len())?.reshape(tiles)?.transpose(1, 2)?;
        let matrices = matrices.flatten_from(2)?.narrow(2, 0, shape.value_dim)?;
        let history = || {
            let values =
                stored.narrow(0, shape.matrices_len(), shape.state_len() - shape.matrices_len())?;
            values.reshape((shape.taps - 1, shape.channels()))
        };
        Ok(State {
            matrices: flat(&matrices)?,
            history: (shape.taps > 1).then(history).transpose()?,
        })
    }

    fn store(&self, State { matrices, history }: &State) -> Result<Tensor> {
        let (shape, tiles) = (self.shape, self.shape.tiles_per_head());
        let padded =
            matrices.pad_with_zeros(2, 0, tiles * DeltaShape::TILE_COLUMNS - shape.value_dim)?;
        let tiled =
            padded.reshape((shape.value_heads, shape.key_dim, tiles, ()))?.transpose(1, 2)?;
        let parts = [&tiled].into_iter().chain(history).map(Tensor::flatten_all);
        join(&parts.collect::<Result<Vec<_>, _>>()?, 0)
    }

    fn recur(&self, state: &mut State, rows: &Tensor) -> Result<Tensor> {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = self.shape;
        let (tokens, channels) = (rows.dim(0)?, self.shape.channels());
        let new = rows.narrow(1, 0, channels)?;
        let inputs = join(&Vec::from_iter(state.history.take().into_iter().chain([new])), 0)?;
        state.history = (taps > 1).then(|| inputs.narrow(0, tokens, taps - 1)).transpose()?;
        let term = |tap| inputs.narrow(0, tap, tokens)?.broadcast_mul(&self.convolution.get(tap)?);
        let mixed = (1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?.silu()?;

        // `[token][value head][key][1]`
        let unit_heads = |part: usize| -> Result<Tensor> {
            let heads = mixed.narrow(1, part * key_heads * key_dim, key_heads * key_dim)?;
            let heads = heads.reshape((tokens, key_heads, key_dim))?;
            let squares = heads.sqr()?.sum_keepdim(D::Minus1)? + f64::from(DeltaShape::EPSILON);
            let heads = heads.broadcast_div(&squares?.sqrt()?)?;
            Ok(flat(&heads)?.index_select(&self.key_heads, 1)?.unsqueeze(3)?)
        };
        let (queries, keys) = ((unit_heads(0)? / (key_dim as f64).sqrt())?, unit_heads(1)?);
        let values = mixed.narrow(1, 2 * key_heads * key_dim, value_heads * value_dim)?;
        let values = values.reshape((tokens, value_heads, 1, value_dim))?;
        let betas = candle_nn::ops::sigmoid(&flat(&rows.narrow(1, channels, value_heads)?)?)?;
        let alphas =
            rows.narrow(1, channels + value_heads, value_heads)?.broadcast_add(&self.decay_bias)?;
        let softplus = (alphas.relu()? + (alphas.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
        let decays = softplus.broadcast_mul(&self.decay_rate)?.exp()?;

        let mut outputs = Vec::new();
        for token in 0..tokens {
            let per_head = |all: &Tensor| all.get(token)?.reshape((value_heads, 1, 1));
            let (key, decayed) =
                (keys.get(token)?, state.matrices.broadcast_mul(&per_head(&decays)?)?);
            let recalled = decayed.broadcast_mul(&key)?.sum_keepdim(1)?;
            let delta = (values.get(token)? - recalled)?.broadcast_mul(&per_head(&betas)?)?;
            state.matrices = (decayed + key.broadcast_mul(&delta)?)?;
            outputs.push(
                state.matrices.broadcast_mul(&queries.get(token)?)?.sum(1)?.reshape((1, ()))?,
            );
        }
        join(&outputs, 0)
    }
}
