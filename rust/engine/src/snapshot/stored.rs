//! Reads a snapshot file, and checks its structure and its checksums.

use std::ops::Range;

use rushlight_kernels::Shared;
use rushlight_plan::{Error, Result, Token};
use serde_json::{Map, Value};

use super::header::{FORMAT, Header, LENGTH_BYTES, Tensor, VERSION};
use super::parallel::in_parallel;

/// The longest header, as in safetensors.
pub(super) const MAX_HEADER: usize = 100_000_000;

macro_rules! refuse {
    ($($message:tt)*) => { return Err(Error::Snapshot(format!($($message)*))) };
}

fn damaged(part: &str) -> Error {
    Error::Snapshot(format!("the snapshot is damaged in {part}; copy it again, or make it anew"))
}

/// A file's bytes, with its structure checked.
pub(super) struct Stored {
    pub header: Header,
    pub memory: Shared,
    /// Where the tensors lie in `memory`.
    pub body: Range<usize>,
}

impl Stored {
    /// The header and the tokens are always checked, and with `verify` the cache too.
    pub fn read(memory: Shared, exact_length: bool, verify: bool) -> Result<(Self, Vec<Token>)> {
        let bytes = (*memory).as_ref();
        let (header, start) = read_header(bytes)?;
        let tensors = header.tensors();
        let [cache @ .., tokens, checksums] = &tensors[..] else {
            unreachable!("every file ends with its tokens and its checksums")
        };
        let (found, size) = (bytes.len(), start + checksums.bytes.end);
        if found < size {
            // A changed digit in the header would have made it disagree with itself.
            refuse!("the snapshot is truncated: it has {found} of {size} bytes; copy it again");
        } else if found > size && exact_length {
            refuse!("the snapshot has {} stray bytes after its end; copy it again", found - size);
        }

        let body = &bytes[start..];
        let words = |tensor: &Tensor| -> Vec<u32> {
            let words = body[tensor.bytes.clone()].as_chunks().0.iter();
            words.map(|&word| u32::from_le_bytes(word)).collect()
        };
        let sums = words(checksums);
        if crc32fast::hash(&bytes[..start]) != sums[0] {
            return Err(damaged("its header, which fails its checksum"));
        } else if crc32fast::hash(&body[tokens.bytes.clone()]) != sums[sums.len() - 1] {
            return Err(damaged("its tokens, which fail their checksum"));
        } else if verify {
            let parts: Vec<_> =
                cache.iter().flat_map(Tensor::part_ranges).zip(&sums[1..]).collect();
            let is_intact =
                |(part, sum): &(Range<usize>, &u32)| crc32fast::hash(&body[part.clone()]) == **sum;
            if let Some(page) = in_parallel(&parts, size, is_intact).iter().position(|it| !it) {
                return Err(damaged(&format!(
                    "page {page} of its cache, which fails its checksum"
                )));
            }
        }
        let tokens = words(tokens);
        Ok((Self { header, memory, body: start..size }, tokens))
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.memory).as_ref()[..self.body.end]
    }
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
        Some(version @ 1..=VERSION) => {
            Ok((Header::decode(&entries, version).ok_or_else(unreadable)?, LENGTH_BYTES + length))
        }
        Some(newer) if newer > VERSION => refuse!(
            "the snapshot has the newer format version {newer}, and this release reads up to {VERSION}; upgrade Rushlight"
        ),
        _ => Err(unreadable()),
    }
}
