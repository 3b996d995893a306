//! Lists of sorted words, read a byte at a time without building a trie of them.

use crate::bytes::ByteSet;

/// The words from `start` to `end`, which all begin with the `depth` bytes that have been read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: u32,
    end: u32,
    depth: u32,
}

impl Span {
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }
}

#[derive(Clone, Default)]
pub(crate) struct Words {
    bytes: Vec<u8>,
    /// Where each word starts and ends in `bytes`.
    bounds: Vec<(usize, usize)>,
}

impl Words {
    /// Stores `words`, which must be sorted and distinct.
    pub fn add<'a>(&mut self, words: impl IntoIterator<Item = &'a str>) -> Span {
        let start = self.bounds.len() as u32;
        for word in words {
            self.bounds.push((self.bytes.len(), self.bytes.len() + word.len()));
            self.bytes.extend(word.bytes());
        }
        Span { start, end: self.bounds.len() as u32, depth: 0 }
    }

    /// What is left of each word.
    pub fn rests(&self, span: Span) -> impl Iterator<Item = &[u8]> {
        (self.bounds[span.start as usize..span.end as usize].iter())
            .map(move |&(start, end)| &self.bytes[start + span.depth as usize..end])
    }

    /// Whether a word has been read to its end, and the others.
    pub fn split_finished(&self, span: Span) -> (bool, Span) {
        let finished = self.rests(span).next().is_some_and(<[u8]>::is_empty);
        (finished, Span { start: span.start + u32::from(finished), ..span })
    }

    /// The words that go on with `byte`.
    pub fn after(&self, span: Span, byte: u8) -> Span {
        let bounds = &self.bounds[span.start as usize..span.end as usize];
        let next = |&(start, end): &(usize, usize)| self.bytes[start..end].get(span.depth as usize);
        Span {
            start: span.start + bounds.partition_point(|word| next(word) < Some(&byte)) as u32,
            end: span.start + bounds.partition_point(|word| next(word) <= Some(&byte)) as u32,
            depth: span.depth + 1,
        }
    }

    pub fn next_bytes(&self, span: Span) -> ByteSet {
        let (mut bytes, (_, mut span)) = (ByteSet::NONE, self.split_finished(span));
        while let Some(&[byte, ..]) = self.rests(span).next() {
            bytes = bytes | ByteSet::of(byte);
            span.start = self.after(span, byte).end;
        }
        bytes
    }

    pub fn memory(&self) -> usize {
        self.bytes.len() + size_of_val(&self.bounds[..])
    }
}
