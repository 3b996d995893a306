//! Fills the upload for a forward pass.

use std::ops::Range;

use rushlight_plan::{Op, Plan, Result, RowReader, Segment};

use super::layout::{Layout, Phase};
use super::upload::Upload;
use super::{attention, recurrent};
use crate::frames::frame_of;
use crate::model::Model;
use crate::params::{NONE, PAGE_TOKENS, TOP_THREADS, TopRequest};

/// The most logits of a row that the GPU selects. Its bound comes from `TOP_THREADS` maxima, and
/// lets too many candidates through when nearly all of those are needed.
const MAX_TOP_LOGITS: usize = TOP_THREADS * 3 / 4;

/// A batch that has been uploaded.
pub(crate) struct Pass {
    pub layout: Layout,
    /// For each row of output, whether the GPU selects candidates from it.
    pub has_candidates: Vec<bool>,
}

pub(crate) struct Describer {
    /// For the tables that stay in their files, with the width of a row.
    readers: Vec<(RowReader, usize)>,
    /// Whether any operation after `Op::KeepOutputs` depends on positions.
    has_second_phase: bool,
    embeds_positions: bool,
}

impl Describer {
    pub fn new(plan: &Plan) -> Self {
        let reader = |op: &Op| {
            let &Op::Embed { table, .. } = op else { return None };
            Some((RowReader::new(&plan.weights[table])?, plan.weights[table].shape.columns))
        };
        let mut last_ops = plan.ops.iter().skip_while(|op| !matches!(op, Op::KeepOutputs { .. }));
        Self {
            readers: plan.ops.iter().filter_map(reader).collect(),
            embeds_positions: plan.ops.iter().any(|op| matches!(op, Op::EmbedPositions { .. })),
            has_second_phase: last_ops
                .any(|op| matches!(op, Op::Rope { .. } | Op::Attention { .. })),
        }
    }

    /// Starts the upload of a batch, for a pass that may end `to_states`.
    pub fn send(
        &mut self,
        model: &Model,
        batch: &[Segment<'_>],
        to_states: bool,
        upload: &mut Upload,
    ) -> Result<Pass> {
        upload.clear();
        let tokens: Vec<_> = batch.iter().flat_map(|segment| segment.tokens).copied().collect();
        let mut layout = Layout { to_states, tokens: upload.array(&tokens), ..Layout::default() };
        if self.embeds_positions {
            let positions = batch.iter().flat_map(Segment::positions).map(|it| it as u32);
            layout.positions = Some(upload.array(&Vec::from_iter(positions)));
        }
        for (reader, width) in &mut self.readers {
            let (start, rows) = upload.floats(tokens.len() * *width);
            reader.read(tokens.iter().copied(), rows)?;
            layout.looked_up.push(start);
        }
        for (group, frames) in model.frames.iter().enumerate() {
            let is_recurrent = frames.group.is_recurrent();
            layout.places.push((!is_recurrent).then(|| upload.array(&places(batch, group))));
            if is_recurrent {
                layout.sequences = Some(recurrent::describe(batch, group, upload));
            }
        }

        let (first, kept) = (phase(model, batch, Segment::positions, upload), kept_rows(batch));
        let second = if kept.len() < first.rows && self.has_second_phase {
            phase(model, batch, Segment::output_positions, upload)
        } else {
            Phase { rows: kept.len(), ..first.clone() }
        };
        layout.kept_rows = (kept.len() < first.rows).then(|| upload.array(&kept));
        layout.phases = [first, second];

        let requests = top_requests(batch, to_states, upload);
        let has_candidates: Vec<_> = requests.iter().map(|request| request.count > 0).collect();
        layout.top_requests = has_candidates.contains(&true).then(|| upload.array(&requests));
        layout.words = upload.start_of_words();
        layout.base = upload.send(model)?;
        Ok(Pass { layout, has_candidates })
    }
}

/// Where each token's keys and values go in one cache group.
fn places(batch: &[Segment<'_>], group: usize) -> Vec<u32> {
    let mut places = Vec::new();
    for segment in batch {
        places.extend(segment.positions().map(|position| {
            let frame = frame_of(segment.pages[group][position / PAGE_TOKENS].as_ref());
            frame * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32
        }));
    }
    places
}

/// The rows of the tokens that want outputs.
fn kept_rows(batch: &[Segment<'_>]) -> Vec<u32> {
    let mut end = 0;
    let own = |segment: &Segment<'_>| {
        end += segment.tokens.len() as u32;
        end - segment.outputs as u32..end
    };
    batch.iter().flat_map(own).collect()
}

/// `positions` gives those of a segment's rows.
fn phase<'a>(
    model: &Model,
    batch: &[Segment<'a>],
    positions: fn(&Segment<'a>) -> Range<usize>,
    upload: &mut Upload,
) -> Phase {
    let mut phase = Phase { rows: batch.iter().flat_map(positions).count(), ..Phase::default() };
    // The host computes these, since a GPU's sine and cosine differ from the CPU's.
    for rope in &model.ropes {
        let (start, table) = upload.floats(phase.rows * 2 * rope.frequencies.len());
        rope.fill_cos_sin(batch.iter().flat_map(positions), table);
        phase.cos_sin.push(start);
    }
    for (index, frames) in model.frames.iter().enumerate() {
        let sequences = batch.iter().map(|segment| (positions(segment), &segment.pages[index][..]));
        let tiles =
            |heads| attention::describe(model, (heads, frames.group.window()), sequences, upload);
        phase.attention.push(frames.group.heads().map(tiles));
    }
    phase
}

/// One for each row of output.
fn top_requests(batch: &[Segment<'_>], to_states: bool, upload: &mut Upload) -> Vec<TopRequest> {
    let mut requests = Vec::new();
    for segment in batch.iter().filter(|segment| segment.outputs > 0) {
        let count = segment.top_logits.filter(|&count| count <= MAX_TOP_LOGITS && !to_states);
        let mask = count.and(segment.needed_logits);
        let request = TopRequest {
            count: count.unwrap_or(0) as u32,
            mask: mask.map_or(NONE as u32, |mask| upload.words(mask.iter().copied())),
            mask_words: mask.map_or(0, <[_]>::len) as u32,
        };
        requests.resize(requests.len() + segment.outputs, request);
    }
    requests
}
