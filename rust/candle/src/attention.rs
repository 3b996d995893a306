//! Attention of a batch's rows to the KV cache, and its forms that work on gathered pages.

use candle_core::Tensor;

use crate::cache::Cache;
use crate::error::Result;
use crate::operations::{Operations, View};
use crate::paged::PagedAttention;
use crate::paging::{Gathered, Group};
use crate::rows::{flat, join};

/// Head sizes that candle's `sdpa` has in single precision, for one token and for many.
const FUSED_SIZES: &[usize] = &[32, 64, 96, 128];

/// Attends the queries at the start of each row to a cache that has their own keys already.
pub(crate) fn apply(
    operations: &Operations,
    rows: &Tensor,
    (cache, layer): (&Cache, usize),
    (scale, sinks): (f32, Option<&Tensor>),
    groups: &[Group],
) -> Result<Tensor> {
    let heads = cache.heads;
    let queries = rows.narrow(1, 0, heads.queries * heads.dim)?;
    let to_gathered = |group: &Gathered| -> Result<Tensor> {
        let (pieces, rows) = (group.seen.len(), group.rows.len());
        let cells = cache.gather(layer, &group.frames)?;
        let cells = cells.reshape((cache.parts(), pieces, (), heads.dim))?;
        let queries = queries.narrow(0, group.rows.start, rows)?;
        let attended = (operations.attend)(&View {
            queries: queries.reshape((pieces, (), heads.queries, heads.dim))?,
            keys: cells.narrow(0, 0, heads.kv)?,
            // A latent is its own value. Its rotary end is summed too, and cut off below.
            values: cells.narrow(0, cache.parts() - heads.kv, heads.kv)?,
            group,
            scale,
            sinks,
        })?;
        Ok(attended.narrow(3, 0, heads.value_dim())?.reshape((rows, ()))?)
    };
    let attend = |group: &Group| match group {
        Group::Gathered(group) => to_gathered(group),
        Group::Paged { rows, table } => {
            let attend = operations.attend_paged.expect("only then does a batch have such a group");
            let mut operand = vec![queries.narrow(0, rows.start, rows.len())?];
            if let Some(sinks) = sinks {
                let padding = heads.queries * (heads.dim - 1);
                operand.push(sinks.pad_with_zeros(0, 0, padding)?.unsqueeze(0)?);
            }
            let op = PagedAttention { heads, scale, rows: rows.len(), has_sinks: sinks.is_some() };
            attend(op, [&flat(&join(&operand, 0)?)?, cache.layer(layer), table])
        }
    };
    join(&groups.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)
}

/// The query heads that share a key are the rows of one product, so no key is repeated.
pub(crate) fn attend(view: &View<'_>) -> Result<Tensor> {
    let View { queries, keys, values, group, scale, sinks } = view;
    let ((pieces, tokens, heads, dim), (kv, _, len, _)) = (queries.dims4()?, keys.dims4()?);
    let (band, products) = (heads / kv, kv * pieces);
    let queries = queries.reshape((pieces, tokens, kv, band, dim))?.permute((2, 0, 3, 1, 4))?;
    let queries = (queries * f64::from(*scale))?.reshape((products, band * tokens, dim))?;
    let scores = queries.matmul(&keys.reshape((products, len, dim))?.t()?)?;
    let scores = scores
        .reshape((kv, pieces, band, tokens, len))?
        .broadcast_add(&group.mask.unsqueeze(1)?)?;
    let mut columns = vec![scores];
    if let Some(sinks) = sinks {
        let shape = (kv, pieces, band, tokens, 1);
        columns.push(sinks.reshape((kv, 1, band, 1, 1))?.broadcast_as(shape)?);
    }
    let scores = join(&columns, 4)?.reshape((products, band * tokens, ()))?;
    let weights = flat(&candle_nn::ops::softmax_last_dim(&scores)?.narrow(2, 0, len)?)?;
    let attended = weights.matmul(&values.reshape((products, len, dim))?)?;
    let attended = attended.reshape((kv, pieces, band, tokens, dim))?.permute((1, 3, 0, 2, 4))?;
    Ok(attended.reshape((pieces, tokens, heads, dim))?)
}

pub(crate) fn fused(view: &View<'_>) -> Result<Tensor> {
    if view.sinks.is_some() || !FUSED_SIZES.contains(&view.queries.dim(3)?) {
        return attend(view);
    }
    by_piece(view, |[queries, keys, values], mask| {
        Ok(candle_nn::ops::sdpa(&queries, &keys, &values, mask.as_ref(), false, view.scale, 1.0)?)
    })
}

/// Hands `sdpa` each piece as `[1][head][token or position][dim]`. It ignores the mask of a lone
/// token, which therefore gets just the positions that it sees.
pub(crate) fn by_piece(
    view: &View<'_>,
    sdpa: impl Fn([Tensor; 3], Option<Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let ((_, tokens, heads, _), len) = (view.queries.dims4()?, view.keys.dim(2)?);
    let attend = |(piece, seen): (usize, &std::ops::Range<usize>)| {
        let seen = if tokens == 1 { seen.clone() } else { 0..len };
        let cut = |cells: &Tensor| {
            flat(&cells.narrow(1, piece, 1)?.narrow(2, seen.start, seen.len())?.transpose(0, 1)?)
        };
        let queries = flat(&view.queries.narrow(0, piece, 1)?.transpose(1, 2)?)?;
        let mask = || -> Result<Tensor> {
            Ok(flat(&view.group.mask.get(piece)?)?.broadcast_as((1, heads, tokens, len))?)
        };
        let inputs = [queries, cut(&view.keys)?, cut(&view.values)?];
        Ok(sdpa(inputs, (tokens > 1).then(mask).transpose()?)?.transpose(1, 2)?)
    };
    join(&view.group.seen.iter().enumerate().map(attend).collect::<Result<Vec<_>>>()?, 0)
}

/// Stands in for `sdpa`, which only Metal has, so that what surrounds it runs anywhere.
#[cfg(test)]
pub(crate) fn simulated(view: &View<'_>) -> Result<Tensor> {
    if view.sinks.is_some() {
        return attend(view);
    }
    by_piece(view, |[queries, keys, values], mask| {
        let (heads, kv) = (queries.dim(1)? as u32, keys.dim(1)? as u32);
        let shared = Tensor::from_iter((0..heads).map(|head| head * kv / heads), keys.device())?;
        let scores = queries.matmul(&keys.index_select(&shared, 1)?.t()?)? * f64::from(view.scale);
        let scores = mask.iter().try_fold(scores?, |scores, mask| scores + mask)?;
        Ok(candle_nn::ops::softmax(&scores, 3)?.matmul(&values.index_select(&shared, 1)?)?)
    })
}
