//! All that the device needs to know of a batch.

use std::ops::Range;

use candle_core::Tensor;
use rushlight_plan::{Rope, Segment};

use crate::cache::Cache;
use crate::error::Result;
use crate::paging::{Paging, PendingPaging};
use crate::rows::flat;
use crate::upload::{Upload, indexes};

pub(crate) struct Batch {
    pub tokens: Tensor,
    /// Each row's position in its sequence.
    pub positions: Tensor,
    /// The rows that want logits, if any do.
    pub outputs: Option<Tensor>,
    /// For each rope, cosines and sines of `[token][1][pairs]`.
    pub cos_sin: Vec<[Tensor; 2]>,
    /// For each cache group that has keys and values.
    pub paging: Vec<Option<Paging>>,
}

/// Splits rows of cosines and then sines.
pub(crate) fn split_cos_sin(cos_sin: &Tensor, rope: &Rope) -> Result<[Tensor; 2]> {
    let cos_sin = cos_sin.reshape(((), 2, rope.frequencies.len()))?;
    Ok([flat(&cos_sin.narrow(1, 0, 1)?)?, flat(&cos_sin.narrow(1, 1, 1)?)?])
}

impl Batch {
    /// Describes the rows at the `positions` of each segment. `ruler` counts up from 0, as far as
    /// any cache has positions. `paged` says whether the device has paged attention.
    pub fn new<'a>(
        segments: &[Segment<'a>],
        positions: fn(&Segment<'a>) -> Range<usize>,
        caches: &[Option<Cache>],
        paged: bool,
        ropes: &[Rope],
        ruler: &Tensor,
    ) -> Result<Self> {
        let mut upload = Upload::default();
        let tokens =
            upload.add(segments.iter().flat_map(|it| it.tokens).map(|&token| token as usize));
        let row_positions = upload.add(segments.iter().flat_map(positions));
        let mut end = 0;
        let outputs = upload.add(segments.iter().flat_map(|segment| {
            end += segment.tokens.len();
            end - segment.outputs..end
        }));
        let rows = segments.iter().flat_map(positions).count();
        let mut add_cos_sin = |rope: &Rope| {
            let mut cos_sin = vec![0.0; rows * 2 * rope.frequencies.len()];
            rope.fill_cos_sin(segments.iter().flat_map(positions), &mut cos_sin);
            upload.add_floats(cos_sin)
        };
        let cos_sin: Vec<_> = ropes.iter().map(&mut add_cos_sin).collect();
        let mut add_paging = |(index, cache): (usize, &Option<Cache>)| {
            let sequences = segments.iter().map(|it| (positions(it), &it.pages[index][..]));
            Some(PendingPaging::new(
                &Vec::from_iter(sequences),
                cache.as_ref()?,
                paged,
                &mut upload,
            ))
        };
        let paging: Vec<_> = caches.iter().enumerate().map(&mut add_paging).collect();

        let read = upload.send(ruler.device())?;
        let finish = |(paging, cache): (Option<PendingPaging>, &Option<Cache>)| {
            paging.zip(cache.as_ref()).map(|(it, cache)| it.finish(cache, ruler, &read)).transpose()
        };
        let split = |(cos_sin, rope)| split_cos_sin(&read(cos_sin)?, rope);
        Ok(Self {
            tokens: indexes(read(&tokens)?)?,
            positions: indexes(read(&row_positions)?)?,
            outputs: (!outputs.is_empty()).then(|| indexes(read(&outputs)?)).transpose()?,
            cos_sin: cos_sin.iter().zip(ropes).map(split).collect::<Result<_>>()?,
            paging: paging.into_iter().zip(caches).map(finish).collect::<Result<_>>()?,
        })
    }
}
