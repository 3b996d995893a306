//! The tags that a reasoning model puts around its thinking, and the search for the closing one.

pub(crate) const OPEN: &str = "<think>";
pub(crate) const CLOSE: &str = "</think>";

/// Where some bytes leave the search for [`CLOSE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// They end with this many of its bytes.
    Matched(usize),
    /// It ends after this many of them.
    Found(usize),
}

/// Goes on with a search whose text so far ends with `matched` bytes of the tag.
pub(crate) fn search(mut matched: usize, bytes: &[u8]) -> Search {
    for (index, &byte) in bytes.iter().enumerate() {
        // Only its first byte can start it anew.
        matched =
            if byte == CLOSE.as_bytes()[matched] { matched + 1 } else { (byte == b'<').into() };
        if matched == CLOSE.len() {
            return Search::Found(index + 1);
        }
    }
    Search::Matched(matched)
}

pub(crate) fn without_newlines(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|&&byte| byte == b'\n').count()..]
}
