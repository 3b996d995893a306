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
    /// Where each token's keys and values go.
    pub targets: Tensor,
    /// The rows that want logits, if any do.
    pub outputs: Option<Tensor>,
    /// For each rope, cosines and sines of `[token][1][pairs]`.
    pub turns: Vec<[Tensor; 2]>,
    /// For each of the model's windows, groups that cover the rows in order.
    pub groups: Vec<Vec<Group>>,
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
    pages: &'a [Page],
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
pub(crate) fn split_turns(turns: &Tensor, rope: &Rope) -> Result<[Tensor; 2]> {
    let turns = turns.reshape(((), 2, rope.frequencies.len()))?;
    Ok([flat(&turns.narrow(1, 0, 1)?)?, flat(&turns.narrow(1, 1, 1)?)?])
}

pub(crate) fn frame(page: &Page) -> usize {
    page.frame().expect("the pages of a batch are on its device")
}

/// The place of a position among all those of the cache.
pub(crate) fn place(pages: &[Page], position: usize) -> usize {
    frame(&pages[position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Batch {
    /// `ruler` counts up from 0, as far as the cache has positions.
    pub fn new(
        segments: &[Segment<'_>],
        cache: &Cache,
        ropes: &[Rope],
        windows: &[Option<usize>],
        ruler: &Tensor,
    ) -> Result<Self> {
        let mut upload = Upload::default();
        let positions =
            |segment: &Segment<'_>| segment.position..segment.position + segment.tokens.len();
        let tokens =
            upload.add(segments.iter().flat_map(|it| it.tokens).map(|&token| token as usize));
        let places =
            upload.add(segments.iter().flat_map(|it| positions(it).map(|at| place(it.pages, at))));
        let mut end = 0;
        let outputs = upload.add(segments.iter().flat_map(|segment| {
            end += segment.tokens.len();
            end - segment.outputs..end
        }));
        let mut add_turns = |rope: &Rope| {
            let mut turns = vec![0.0; tokens.len() * 2 * rope.frequencies.len()];
            rope.fill_turns(segments.iter().flat_map(positions), &mut turns);
            upload.add_floats(turns)
        };
        let turns: Vec<_> = ropes.iter().map(&mut add_turns).collect();

        let mut drafts = Vec::new();
        for (index, &window) in windows.iter().enumerate() {
            let layer = Layer { index: 0, scale: 1.0, window };
            let mut row = 0;
            for pieces in group(segments, cache.heads, layer) {
                let pages = pieces.iter().map(|piece| piece.pages.len()).max().unwrap_or(0);
                let frames = upload.add(pieces.iter().flat_map(|piece| {
                    (0..pages).map(|page| frame(&piece.pages[page.min(piece.pages.len() - 1)]))
                }));
                let own = upload.add(pieces.iter().flat_map(|piece| piece.positions.clone()));
                let ends = pieces.iter().map(|piece| piece.positions.end);
                let seen: Vec<_> = ends.map(|end| layer.first_seen(end - 1)..end).collect();
                drafts.push((index, row..row + own.len(), frames, own.clone(), seen));
                row += own.len();
            }
        }

        let read = upload.send(ruler.device())?;
        let mut groups: Vec<_> = windows.iter().map(|_| Vec::new()).collect();
        for (index, rows, frames, positions, seen) in drafts {
            let ruler = ruler.narrow(0, 0, frames.len() / seen.len() * PAGE_TOKENS)?;
            let mask =
                mask(&read(&positions)?.reshape((seen.len(), (), 1))?, &ruler, windows[index])?;
            groups[index].push(Group { rows, frames: indexes(read(&frames)?)?, mask, seen });
        }
        let split = |(turns, rope)| split_turns(&read(turns)?, rope);
        Ok(Self {
            tokens: indexes(read(&tokens)?)?,
            targets: cache.targets(&read(&places)?)?,
            outputs: (!outputs.is_empty()).then(|| indexes(read(&outputs)?)).transpose()?,
            turns: turns.iter().zip(ropes).map(split).collect::<Result<_>>()?,
            groups,
        })
    }
}

/// Cuts long segments, and joins neighbours that are alike, such as streams that decode.
fn group<'a>(segments: &'a [Segment<'_>], heads: Heads, layer: Layer) -> Vec<Vec<Piece<'a>>> {
    let mut groups: Vec<Vec<Piece<'_>>> = Vec::new();
    for segment in segments {
        let end = segment.position + segment.tokens.len();
        let step = (MAX_VALUES / (heads.queries * end)).max(1);
        for start in (segment.position..end).step_by(step) {
            let (first, end) = (layer.first_seen(start) / PAGE_TOKENS, end.min(start + step));
            let piece = Piece {
                positions: start - first * PAGE_TOKENS..end - first * PAGE_TOKENS,
                pages: &segment.pages[first..end.div_ceil(PAGE_TOKENS)],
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
