//! SentencePiece's precompiled character map, which is its Unicode normalization as a table.
//!
//! The bytes are the size of a double-array trie, the trie in units of 32 bits, and then the
//! replacements, each ended by a zero.

use rushlight_plan::{Context, Result, refuse};
use tokenizers::normalizers::Precompiled;
use unicode_segmentation::UnicodeSegmentation;

use super::text::append;

/// The library looks a grapheme up as a whole only if it has fewer bytes than this.
const LONG_GRAPHEME: usize = 6;

pub(super) fn from_bytes(bytes: &[u8]) -> Result<Precompiled> {
    check(bytes)?;
    Precompiled::from(bytes).context("the normalizer")
}

pub(super) fn to_bytes(map: &Precompiled) -> Result<Vec<u8>> {
    // The library shows the bytes in no other way.
    let json = serde_json::to_value(map).context("the normalizer")?;
    base64::decode(json["precompiled_charsmap"].as_str().unwrap_or_default())
        .context("the normalizer")
}

/// Refuses a map whose trie points outside itself, on which the library would panic for some text.
pub(super) fn check(bytes: &[u8]) -> Result<()> {
    let is_sound = || {
        let (size, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
        let replacements = str::from_utf8(replacements).ok()?;
        let (units, []) = trie.as_chunks::<4>() else { return None };
        let unit = |index: usize| units.get(index).map(|it| u32::from_le_bytes(*it) as usize);
        for index in 0..units.len().max(1) {
            let node = unit(index)?;
            let (is_value, has_value) = (node >> 31 == 1, node >> 8 & 1 == 1);
            if is_value && index > 0 {
                continue;
            }
            // A child is at this index with its byte XORed in, and the node's value is at the index.
            let children = index ^ (node >> 10 << (8 * (node >> 9 & 1)));
            unit(children | 0xff)?;
            if has_value {
                replacements.get(unit(children)? & 0x7fff_ffff..)?;
            }
        }
        Some(())
    };
    if is_sound().is_none() {
        refuse!("the normalizer's precompiled_charsmap is damaged");
    }
    Ok(())
}

pub(super) fn apply(map: &Precompiled, text: &str) -> Result<String> {
    let mut result = String::new();
    result.try_reserve(text.len())?;
    for grapheme in text.graphemes(true) {
        if let Some(whole) =
            Some(grapheme).filter(|it| it.len() < LONG_GRAPHEME).and_then(|it| map.transform(it))
        {
            append(&mut result, whole)?;
        } else if grapheme.len() == 1 {
            append(&mut result, grapheme)?;
        } else {
            for character in grapheme.split_inclusive(|_| true) {
                append(&mut result, map.transform(character).unwrap_or(character))?;
            }
        }
    }
    Ok(result)
}
