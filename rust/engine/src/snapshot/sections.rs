//! Maps a page table to the sections of a snapshot file, and back.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use rushlight_kernels::{PageLayout, Shared};
use rushlight_plan::{CacheGroup, CacheKind, CacheLayout, Checkpoint, Page, PageList, Token};

use super::header::{Content, Header, Section};
use super::stored::MAX_HEADER;
use crate::cache::{Shifted, Table};

/// The sections that hold a table. For an empty table, they say only the shape of each group.
pub(super) fn describe(layout: &CacheLayout, table: &Table) -> Vec<Section> {
    let section = |(index, group): (usize, &CacheGroup)| match group.kind {
        CacheKind::Attention { heads, window, .. } => {
            let released = table.pages[index].iter().take_while(|page| page.is_none());
            let layout = heads.layout(group.layers.len());
            Section::Attention { layout, window, first_page: released.count() }
        }
        CacheKind::Recurrent { values } => {
            let positions = table.states(index).map(|(position, _)| position).collect();
            Section::Recurrent { layers: group.layers.len(), values, positions }
        }
    };
    layout.groups.iter().enumerate().map(section).collect()
}

/// The sections of an empty table in a format `version`, to compare a file's shape with a model's.
pub(super) fn shape_of(layout: &CacheLayout, version: usize) -> Vec<Section> {
    match single_layout(layout).filter(|_| version == 1) {
        Some(layout) => vec![Section::Attention { layout, window: None, first_page: 0 }],
        None => describe(layout, &Table::new(layout)),
    }
}

/// The same for the sections of a file.
pub(super) fn shape_of_sections(sections: &[Section]) -> Vec<Section> {
    let emptied = |section: &Section| match *section {
        Section::Attention { layout, window, .. } => {
            Section::Attention { layout, window, first_page: 0 }
        }
        Section::Recurrent { layers, values, .. } => {
            Section::Recurrent { layers, values, positions: Vec::new() }
        }
    };
    sections.iter().map(emptied).collect()
}

/// The layout of a page with every layer, as version 1 has it, if all groups have the same heads.
fn single_layout(layout: &CacheLayout) -> Option<PageLayout> {
    let heads = layout.groups.first()?.heads()?;
    let is_uniform = layout.groups.iter().all(|group| group.heads() == Some(heads));
    let layers = layout.groups.iter().map(|group| group.layers.len()).sum();
    (is_uniform && layout.shared_layers.is_empty()).then(|| heads.layout(layers))
}

/// Writes a whole file, straight from the pages.
pub(super) fn write(
    header: &Header,
    table: &Table,
    tokens: &[Token],
    out: &mut dyn Write,
) -> io::Result<()> {
    let start = header.encode();
    if start.len() > MAX_HEADER {
        return Err(io::Error::other(format!(
            "its grammar and options are beyond the limit of {MAX_HEADER} bytes"
        )));
    }
    let mut checksums = Vec::new();
    let mut write_part = |part: &[u8]| {
        checksums.extend(crc32fast::hash(part).to_le_bytes());
        out.write_all(part)
    };
    write_part(&start)?;
    for tensor in header.tensors() {
        match tensor.content {
            Content::Pages(group) => {
                let mut whole = table.pages[group].iter().take(header.whole_pages()).flatten();
                whole.try_for_each(|page| write_part(&page.bytes()))?;
            }
            Content::States(group) => {
                table.states(group).try_for_each(|(_, state)| write_part(&state.bytes()))?;
            }
            Content::Tail(group) => {
                let mut trimmed = vec![0; tensor.bytes.len()];
                if let Section::Attention { layout, .. } = header.sections[group]
                    && let Some(page) = table.page(group, header.whole_pages())
                {
                    layout.copy(&page.bytes(), 0..header.tail(), &mut trimmed, 0);
                }
                write_part(&trimmed)?;
            }
            Content::Tokens => write_part(bytemuck::cast_slice(tokens))?,
            Content::Checksums => {}
        }
    }
    out.write_all(&checksums)
}

/// The table of a file whose tensors begin at `start` of `memory`, and whose shape is the
/// `layout`'s. Pages and states stay where they lie, and only the tails are copied.
pub(super) fn read(header: &Header, memory: &Shared, start: usize, layout: &CacheLayout) -> Table {
    let Header { computed, kept, dropped, .. } = *header;
    let shifted = (dropped > 0).then_some(Shifted { kept, dropped, at: computed });
    let mut table = Table { computed, shifted, ..Table::new(layout) };
    for tensor in header.tensors() {
        let parts = tensor.part_ranges().map(|part| start + part.start..start + part.end);
        let (Content::Pages(index) | Content::States(index) | Content::Tail(index)) =
            tensor.content
        else {
            continue;
        };
        match (tensor.content, &header.sections[index]) {
            (Content::Pages(_), &Section::Attention { first_page, .. }) => {
                let parts: Vec<_> = parts.collect();
                add_pages(&mut table.pages, layout, header, index, first_page, memory, &parts);
            }
            (Content::Tail(_), Section::Attention { layout: shape, .. }) if header.tail() > 0 => {
                let mut page = vec![0; shape.bytes()];
                let trimmed = &(**memory).as_ref()[start..][tensor.bytes];
                shape.copy(trimmed, 0..header.tail(), &mut page, 0);
                let (page, whole) = (Arc::new(page) as Shared, 0..shape.bytes());
                add_pages(&mut table.pages, layout, header, index, 0, &page, &[whole]);
            }
            (_, Section::Recurrent { positions, .. }) => {
                for (&position, part) in positions.iter().zip(parts) {
                    let state = Page::borrowed(memory, part);
                    match position == computed {
                        true => table.pages[index] = vec![Some(state)],
                        false => table.checkpoints.push(Checkpoint { position, state }),
                    }
                }
            }
            _ => {}
        }
    }
    table
}

/// Appends `missing` empty entries and then the `pages` of a section to the lists of its groups.
fn add_pages(
    lists: &mut [PageList],
    layout: &CacheLayout,
    header: &Header,
    section: usize,
    missing: usize,
    memory: &Shared,
    pages: &[Range<usize>],
) {
    if header.sections.len() == layout.groups.len() {
        let pages = pages.iter().map(|range| Some(Page::borrowed(memory, range.clone())));
        lists[section].extend(std::iter::repeat_n(None, missing).chain(pages));
        return;
    }
    // A page of version 1 has every layer, so each group picks its own layers out of it.
    for (group, list) in layout.groups.iter().zip(lists) {
        let size = group.layer_bytes();
        let layers = group.layers.iter().map(|layer| layer * size..(layer + 1) * size).collect();
        list.extend(pages.iter().map(|page| Some(Page::scattered(memory, page.start, &layers))));
    }
}
