//! The snapshot file: a safetensors container, which docs/snapshots.md specifies.

use std::io::{self, Write};
use std::ops::Range;

use rushlight_kernels::{PAGE_TOKENS, PageLayout, Shared};
use rushlight_plan::{Error, Page, Result, Token, page_buffer};
use serde_json::{Map, Value, json};

use super::fingerprint::Fingerprint;
use super::parallel::in_parallel;
use crate::cache::{Shifted, Table};

const FORMAT: &str = "rushlight-snapshot";
const VERSION: usize = 1;
/// The header is padded so that pages start on a cache line.
const ALIGNMENT: usize = 64;
/// As in safetensors.
const MAX_HEADER: usize = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();
const WORD: usize = size_of::<u32>();

const _: () = assert!(cfg!(target_endian = "little"), "pages are stored as they lie in memory");

macro_rules! refuse {
    ($($message:tt)*) => { return Err(Error::Snapshot(format!($($message)*))) };
}

fn damaged(part: &str) -> Error {
    Error::Snapshot(format!("the snapshot is damaged in {part}; copy it again, or make it anew"))
}

pub(super) struct Header {
    pub fingerprint: Fingerprint,
    pub layout: PageLayout,
    pub made_on: String,
    pub tokens: usize,
    /// These three are as in [`Table`] and [`Shifted`].
    pub computed: usize,
    pub kept: usize,
    pub dropped: usize,
    pub generation: Option<String>,
}

impl Header {
    /// The whole pages, and the positions after them.
    fn pages(&self) -> (usize, usize) {
        let positions = self.computed - self.dropped;
        (positions / PAGE_TOKENS, positions % PAGE_TOKENS)
    }

    /// Where the pages, the tail, the tokens and the checksums lie, if the first start at `start`.
    fn places(&self, mut start: usize) -> [Range<usize>; 4] {
        let ((pages, tail), layout) = (self.pages(), self.layout);
        [
            pages * layout.bytes(),
            tail * layout.token_bytes(),
            self.tokens * WORD,
            (pages + 3) * WORD,
        ]
        .map(|len| {
            start += len;
            start - len..start
        })
    }

    fn tensors(&self) -> impl Iterator<Item = (String, Value)> {
        let PageLayout { layers, heads, key_size, value_size } = self.layout;
        let ((pages, tail), width) = (self.pages(), key_size + value_size);
        let tensors = [
            ("pages", "F16", vec![pages, layers, heads, PAGE_TOKENS * width]),
            ("tail", "F16", vec![layers, heads, tail * width]),
            ("tokens", "U32", vec![self.tokens]),
            ("checksums", "U32", vec![pages + 3]),
        ];
        tensors.into_iter().zip(self.places(0)).map(
            |((name, dtype, shape), Range { start, end })| {
                (name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}))
            },
        )
    }

    /// All that comes before the pages.
    fn encode(&self) -> Vec<u8> {
        let mut metadata = json!({
            "format": FORMAT,
            "version": VERSION.to_string(),
            "made_on": self.made_on,
            "weights": format!("{:032x}", self.fingerprint.weights),
            "settings": format!("{:032x}", self.fingerprint.settings),
        });
        let PageLayout { layers, heads, key_size, value_size } = self.layout;
        let Self { tokens, computed, kept, dropped, .. } = *self;
        for (name, number) in NUMBERS
            .into_iter()
            .zip([layers, heads, key_size, value_size, tokens, computed, kept, dropped])
        {
            metadata[name] = number.to_string().into();
        }
        if let Some(generation) = &self.generation {
            metadata["generation"] = generation.as_str().into();
        }
        let entries = [("__metadata__".into(), metadata)].into_iter().chain(self.tensors());
        let mut text = Value::Object(entries.collect()).to_string().into_bytes();
        text.resize((LENGTH_BYTES + text.len()).next_multiple_of(ALIGNMENT) - LENGTH_BYTES, b' ');
        [&(text.len() as u64).to_le_bytes()[..], &text].concat()
    }

    /// `None` unless it is complete and agrees with itself, with no size that overflows.
    fn decode(entries: &Map<String, Value>) -> Option<Self> {
        let text = |name: &str| entries["__metadata__"][name].as_str();
        let hash = |name: &str| u128::from_str_radix(text(name)?, 16).ok();
        let numbers: Option<Vec<usize>> =
            NUMBERS.iter().map(|name| text(name)?.parse().ok()).collect();
        let [layers, heads, key_size, value_size, tokens, computed, kept, dropped] =
            numbers?.try_into().ok()?;
        let factors = [
            layers,
            heads,
            key_size.checked_add(value_size)?,
            tokens.checked_add(PAGE_TOKENS)?,
            16,
        ];
        factors.into_iter().try_fold(1, usize::checked_mul).filter(|&bound| bound > 0)?;
        let header = Self {
            fingerprint: Fingerprint { weights: hash("weights")?, settings: hash("settings")? },
            layout: PageLayout { layers, heads, key_size, value_size },
            made_on: text("made_on")?.to_owned(),
            tokens,
            computed,
            kept,
            dropped,
            generation: text("generation").map(str::to_owned),
        };
        let agrees = tokens > 0
            && (kept.checked_add(dropped)?..=tokens).contains(&computed)
            && header.tensors().all(|(name, tensor)| entries.get(&name) == Some(&tensor));
        agrees.then_some(header)
    }

    pub fn file_size(&self) -> usize {
        self.places(self.encode().len())[3].end
    }

    /// Writes the whole file, straight from the pages.
    pub fn write(&self, pages: &[Page], tokens: &[Token], out: &mut dyn Write) -> io::Result<()> {
        let (start, (whole, tail)) = (self.encode(), self.pages());
        if start.len() > MAX_HEADER {
            return Err(io::Error::other(format!(
                "its grammar and options are beyond the limit of {MAX_HEADER} bytes"
            )));
        }
        let mut trimmed = vec![0; tail * self.layout.token_bytes()];
        if tail > 0 {
            self.layout.copy(pages[whole].bytes(), 0..tail, &mut trimmed, 0);
        }
        let pages = pages[..whole].iter().map(Page::bytes);
        let mut checksums = Vec::new();
        for part in
            [&start[..]].into_iter().chain(pages).chain([&trimmed, bytemuck::cast_slice(tokens)])
        {
            checksums.extend(crc32fast::hash(part).to_le_bytes());
            out.write_all(part)?;
        }
        out.write_all(&checksums)
    }
}

const NUMBERS: [&str; 8] =
    ["layers", "heads", "key_size", "value_size", "tokens", "computed", "kept", "dropped"];

/// A file's bytes, with its structure checked.
pub(super) struct Stored {
    pub header: Header,
    memory: Shared,
    /// As [`Header::places`] gives them.
    places: [Range<usize>; 4],
}

impl Stored {
    /// The header and the tokens are always checked, and with `verify` the cache too.
    pub fn read(memory: Shared, exact_length: bool, verify: bool) -> Result<(Self, Vec<Token>)> {
        let bytes = (*memory).as_ref();
        let (header, start) = read_header(bytes)?;
        let places @ [_, tail, tokens, checksums] = &header.places(start);
        let (found, size) = (bytes.len(), checksums.end);
        if found < size {
            // A changed digit in the header would have made it disagree with itself.
            refuse!("the snapshot is truncated: it has {found} of {size} bytes; copy it again");
        } else if found > size && exact_length {
            refuse!("the snapshot has {} stray bytes after its end; copy it again", found - size);
        }

        let words = |place: &Range<usize>| {
            bytes[place.clone()].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
        };
        let (sums, pages): (Vec<_>, _) = (words(checksums).collect(), header.pages().0);
        let holds =
            |index: usize, place: Range<usize>| crc32fast::hash(&bytes[place]) == sums[index];
        if !holds(0, 0..start) {
            return Err(damaged("its header, which fails its checksum"));
        } else if !holds(pages + 2, tokens.clone()) {
            return Err(damaged("its tokens, which fail their checksum"));
        } else if verify {
            let parts: Vec<_> =
                (1..).zip(page_places(&header, start).chain([tail.clone()])).collect();
            let intact =
                in_parallel(&parts, tail.end, |(index, place)| holds(*index, place.clone()));
            if let Some(page) = intact.iter().position(|intact| !intact) {
                return Err(damaged(&format!(
                    "page {page} of its cache, which fails its checksum"
                )));
            }
        }
        let (tokens, places) = (words(tokens).collect(), places.clone());
        Ok((Self { header, memory, places }, tokens))
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.memory).as_ref()[..self.places[3].end]
    }

    /// Its pages where they lie, and the tail copied into one of its own.
    pub fn table(&self) -> Result<Table> {
        let (Header { layout, computed, kept, dropped, .. }, [whole, tail, ..]) =
            (&self.header, &self.places);
        let borrow = |place| Page::borrowed(&self.memory, place);
        let mut pages: Vec<_> = page_places(&self.header, whole.start).map(borrow).collect();
        if !tail.is_empty() {
            let mut page = page_buffer(*layout)?;
            layout.copy(&self.bytes()[tail.clone()], 0..self.header.pages().1, &mut page, 0);
            pages.push(Page::outside_budget(page));
        }
        let shifted =
            (*dropped > 0).then_some(Shifted { kept: *kept, dropped: *dropped, at: *computed });
        Ok(Table { pages, computed: *computed, shifted })
    }
}

fn page_places(header: &Header, start: usize) -> impl Iterator<Item = Range<usize>> {
    let bytes = header.layout.bytes();
    (0..header.pages().0).map(move |page| start + page * bytes..start + (page + 1) * bytes)
}

/// The header, and where it ends.
fn read_header(bytes: &[u8]) -> Result<(Header, usize)> {
    const OPENING: &[u8] = br#"{"__metadata__":"#;
    let foreign =
        || Error::Snapshot("this is not a Rushlight snapshot, or its start is damaged".into());
    let Some((length, rest)) = bytes.split_first_chunk::<LENGTH_BYTES>() else {
        refuse!("the snapshot is empty or truncated: it has {} bytes; copy it again", bytes.len());
    };
    if bytes.starts_with(b"version https://git-lfs") {
        refuse!("this is a Git LFS pointer, not the snapshot itself; run `git lfs pull`");
    }
    let length = usize::try_from(u64::from_le_bytes(*length)).ok();
    let length = length.filter(|&length| length <= MAX_HEADER).ok_or_else(foreign)?;
    let Some(text) = rest.get(..length) else {
        if !rest.iter().zip(OPENING).all(|(a, b)| a == b) {
            return Err(foreign());
        }
        refuse!("the snapshot is truncated within its header; copy it again");
    };
    let unreadable = || damaged("its header");
    let entries: Map<String, Value> = serde_json::from_slice(text)
        .map_err(|_| if text.starts_with(OPENING) { unreadable() } else { foreign() })?;
    let metadata =
        entries.get("__metadata__").filter(|it| it["format"] == FORMAT).ok_or_else(foreign)?;
    match metadata["version"].as_str().and_then(|version| version.parse().ok()) {
        Some(VERSION) => {
            Ok((Header::decode(&entries).ok_or_else(unreadable)?, LENGTH_BYTES + length))
        }
        Some(newer) if newer > VERSION => refuse!(
            "the snapshot has the newer format version {newer}, and this release reads up to {VERSION}; upgrade Rushlight"
        ),
        _ => Err(unreadable()),
    }
}
