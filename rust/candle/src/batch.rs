//! All that the device needs to know of a batch, in one upload.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use rushlight_kernels::{Heads, Layer, PAGE_TOKENS};
use rushlight_plan::{Page, Rope, Segment};

use crate::cache::Cache;
use crate::error::Result;
use crate::rows::flat;

/// The most scores that attention makes at once, and the most cells that it gathers for several
/// sequences: 128 MiB of each.
const MAX_VALUES: usize = 32 << 20;

pub(crate) struct Batch {
    pub tokens: Tensor,
    /// The rows that want logits, if any do.
    pub outputs: Option<Tensor>,
    /// For each rope, cosines and sines of `[token][1][pairs]`.
    pub cos_sin: Vec<[Tensor; 2]>,
    /// For each cache group that has keys and values.
    pub paging: Vec<Option<Paging>>,
}

/// Where a batch writes and reads one cache group's pages.
pub(crate) struct Paging {
    /// Where each token's keys and values go.
    pub targets: Tensor,
    /// These cover the rows in order.
    pub groups: Vec<Group>,
}

/// Pieces of sequences that are attended together. All have as many tokens, and about as many pages.
pub(crate) struct Group {
    pub rows: Range<usize>,
    /// `[piece][page]`, flat. A piece with fewer pages repeats its last.
    pub frames: Tensor,
    /// `[piece][token][position]`: 0, or minus infinity where the token doesn't see.
    pub mask: Tensor,
    /// For each piece, the positions among its pages that its last token sees.
    pub seen: Vec<Range<usize>>,
}

/// Tokens of one sequence, with positions that count from the first page that they see.
struct Piece<'a> {
    positions: Range<usize>,
    pages: &'a [Option<Page>],
}

/// Numbers on their way to the device. The integers among them are exact in single precision.
#[derive(Default)]
pub(crate) struct Upload(Vec<f32>);

impl Upload {
    pub fn add(&mut self, integers: impl IntoIterator<Item = usize>) -> Range<usize> {
        self.add_floats(integers.into_iter().map(|integer| integer as f32))
    }

    pub fn add_floats(&mut self, floats: impl IntoIterator<Item = f32>) -> Range<usize> {
        let start = self.0.len();
        self.0.extend(floats);
        start..self.0.len()
    }

    /// Returns a reader of the parts, which are then on the device.
    pub fn send(self, device: &Device) -> Result<impl Fn(&Range<usize>) -> Result<Tensor> + use<>> {
        let all = Tensor::new(self.0, device)?;
        Ok(move |part: &Range<usize>| flat(&all.narrow(0, part.start, part.len())?))
    }
}

pub(crate) fn indexes(floats: Tensor) -> Result<Tensor> {
    Ok(floats.to_dtype(DType::U32)?)
}

/// Splits rows of cosines and then sines.
pub(crate) fn split_cos_sin(cos_sin: &Tensor, rope: &Rope) -> Result<[Tensor; 2]> {
    let cos_sin = cos_sin.reshape(((), 2, rope.frequencies.len()))?;
    Ok([flat(&cos_sin.narrow(1, 0, 1)?)?, flat(&cos_sin.narrow(1, 1, 1)?)?])
}

pub(crate) fn frame(page: &Option<Page>) -> usize {
    page.as_ref().and_then(Page::frame).expect("the pages of a batch are on its device")
}

/// The place of a position among all those of the cache.
pub(crate) fn place(pages: &[Option<Page>], position: usize) -> usize {
    frame(&pages[position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Batch {
    /// Describes the rows at the `positions` of each segment. `ruler` counts up from 0, as far as
    /// any cache has positions.
    pub fn new<'a>(
        segments: &[Segment<'a>],
        positions: fn(&Segment<'a>) -> Range<usize>,
        caches: &[Option<Cache>],
        ropes: &[Rope],
        ruler: &Tensor,
    ) -> Result<Self> {
        let mut upload = Upload::default();
        let tokens =
            upload.add(segments.iter().flat_map(|it| it.tokens).map(|&token| token as usize));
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
            Some(PendingPaging::new(&Vec::from_iter(sequences), cache.as_ref()?, &mut upload))
        };
        let paging: Vec<_> = caches.iter().enumerate().map(&mut add_paging).collect();

        let read = upload.send(ruler.device())?;
        let finish = |(paging, cache): (Option<PendingPaging>, &Option<Cache>)| {
            paging.zip(cache.as_ref()).map(|(it, cache)| it.finish(cache, ruler, &read)).transpose()
        };
        let split = |(cos_sin, rope)| split_cos_sin(&read(cos_sin)?, rope);
        Ok(Self {
            tokens: indexes(read(&tokens)?)?,
            outputs: (!outputs.is_empty()).then(|| indexes(read(&outputs)?)).transpose()?,
            cos_sin: cos_sin.iter().zip(ropes).map(split).collect::<Result<_>>()?,
            paging: paging.into_iter().zip(caches).map(finish).collect::<Result<_>>()?,
        })
    }
}

/// A sequence's positions in the batch, and its pages of one cache group.
type Sequence<'a> = (Range<usize>, &'a [Option<Page>]);

/// A [`Paging`] whose numbers are parts of an upload that has yet to be sent.
struct PendingPaging {
    places: Range<usize>,
    groups: Vec<PendingGroup>,
}

struct PendingGroup {
    rows: Range<usize>,
    frames: Range<usize>,
    positions: Range<usize>,
    seen: Vec<Range<usize>>,
}

impl PendingPaging {
    fn new(sequences: &[Sequence<'_>], cache: &Cache, upload: &mut Upload) -> Self {
        let places = upload
            .add(sequences.iter().flat_map(|(run, pages)| run.clone().map(|at| place(pages, at))));
        let (layer, mut row) = (Layer { scale: 1.0, window: cache.window }, 0);
        let add_group = |pieces: Vec<Piece<'_>>| {
            let pages = pieces.iter().map(|piece| piece.pages.len()).max().unwrap_or(0);
            let frames = upload.add(pieces.iter().flat_map(|piece| {
                (0..pages).map(|page| frame(&piece.pages[page.min(piece.pages.len() - 1)]))
            }));
            let positions = upload.add(pieces.iter().flat_map(|piece| piece.positions.clone()));
            let ends = pieces.iter().map(|piece| piece.positions.end);
            let seen = ends.map(|end| layer.first_seen(end - 1)..end).collect();
            row += positions.len();
            PendingGroup { rows: row - positions.len()..row, frames, positions, seen }
        };
        let groups = group(sequences, cache.heads, layer).into_iter().map(add_group).collect();
        Self { places, groups }
    }

    fn finish(
        self,
        cache: &Cache,
        ruler: &Tensor,
        read: impl Fn(&Range<usize>) -> Result<Tensor>,
    ) -> Result<Paging> {
        let finish = |PendingGroup { rows, frames, positions, seen }| {
            let ruler = ruler.narrow(0, 0, frames.len() / seen.len() * PAGE_TOKENS)?;
            let mask =
                mask(&read(&positions)?.reshape((seen.len(), (), 1))?, &ruler, cache.window)?;
            Ok(Group { rows, frames: indexes(read(&frames)?)?, mask, seen })
        };
        let groups = self.groups.into_iter().map(finish).collect::<Result<_>>()?;
        Ok(Paging { targets: cache.targets(&read(&self.places)?)?, groups })
    }
}

/// Cuts long segments, and joins neighbours that are alike, such as streams that decode.
fn group<'a>(sequences: &[Sequence<'a>], heads: Heads, layer: Layer) -> Vec<Vec<Piece<'a>>> {
    let mut groups: Vec<Vec<Piece<'_>>> = Vec::new();
    for (positions, pages) in sequences {
        let end = positions.end;
        let step = (MAX_VALUES / (heads.queries * end)).max(1);
        for start in positions.clone().step_by(step) {
            let (first, end) = (layer.first_seen(start) / PAGE_TOKENS, end.min(start + step));
            let piece = Piece {
                positions: start - first * PAGE_TOKENS..end - first * PAGE_TOKENS,
                pages: &pages[first..end.div_ceil(PAGE_TOKENS)],
            };
            let fits = |group: &&mut Vec<Piece<'_>>| {
                let pages = || group.iter().chain([&piece]).map(|piece| piece.pages.len());
                let padded = pages().count() * pages().max().unwrap_or(0);
                let width = heads.kv_width().max(heads.queries * piece.positions.len());
                group[0].positions.len() == piece.positions.len()
                    && padded <= 2 * pages().sum::<usize>()
                    && padded * PAGE_TOKENS * width <= MAX_VALUES
            };
            match groups.last_mut().filter(fits) {
                Some(group) => group.push(piece),
                None => groups.push(vec![piece]),
            }
        }
    }
    groups
}

fn mask(positions: &Tensor, ruler: &Tensor, window: Option<usize>) -> Result<Tensor> {
    let age = positions.broadcast_sub(ruler)?;
    let hidden = Tensor::full(f32::NEG_INFINITY, age.shape(), age.device())?;
    let mask = age.lt(0.0)?.where_cond(&hidden, &age.zeros_like()?)?;
    Ok(window
        .into_iter()
        .try_fold(mask, |mask, size| age.ge(size as f64)?.where_cond(&hidden, &mask))?)
}
