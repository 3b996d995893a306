//! Describes a batch's sequences to the kernels of recurrent layers.

use rushlight_plan::{PageList, Segment};

use super::layout::Sequences;
use super::upload::Upload;
use crate::frames::frame_of;
use crate::params::RecurrentSequence;

/// `group` is the recurrent cache group.
pub(super) fn describe(batch: &[Segment<'_>], group: usize, upload: &mut Upload) -> Sequences {
    let (mut sequences, mut of_row, mut first_draft) = (Vec::new(), Vec::new(), 0);
    for segment in batch {
        let frame = frame_of(segment.pages[group][0].as_ref());
        let (tokens, drafts) = (segment.tokens.len() as u32, segment.drafts as u32);
        let checkpoints = segment.checkpoints.iter().map(|checkpoint| {
            [(checkpoint.position - segment.position) as u32, frame_of(Some(&checkpoint.state))]
        });
        let saves = upload.words(checkpoints.chain([[tokens - drafts, frame]]).flatten());
        let (row, save_count) = (of_row.len() as u32, segment.checkpoints.len() as u32 + 1);
        of_row.resize(of_row.len() + segment.tokens.len(), sequences.len() as u32);
        sequences.push(RecurrentSequence {
            frame,
            row,
            tokens,
            saves,
            save_count,
            drafts,
            first_draft,
        });
        first_draft += drafts;
    }
    Sequences { start: upload.array(&sequences), count: batch.len(), of_row: upload.array(&of_row) }
}

/// The same for so many draft tokens that one sequence's state takes in after all.
pub(crate) fn describe_accepted(
    pages: &mut [PageList],
    group: usize,
    tokens: usize,
    upload: &mut Upload,
) -> Sequences {
    describe(&[Segment::new(&vec![0; tokens], 0, pages, 0)], group, upload)
}
