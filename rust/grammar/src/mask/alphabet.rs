//! Accepts whole subtrees of a trie without reading them.
//!
//! Below most nodes there are only letters, or only plain text. If a state takes every text of that
//! alphabet up to the subtree's height, it takes every token there.

use std::collections::hash_map::Entry;
use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};

use crate::automaton::{Automaton, Term};
use crate::bytes::ByteSet;
use crate::limits::Exhausted;
use crate::utf8::Utf8;

/// How far ahead a state is explored. Few tokens are longer.
const HORIZON: u16 = 20;

/// Each holds those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Alphabet {
    #[default]
    Lowercase,
    Letters,
    Alphanumeric,
    /// Printable, without the quote and the backslash.
    PlainAscii,
    /// With valid UTF-8 too.
    Plain,
    Any,
}

impl Alphabet {
    /// The least that has `byte`.
    pub fn of(byte: u8) -> Self {
        match byte {
            b'a'..=b'z' => Self::Lowercase,
            b'A'..=b'Z' => Self::Letters,
            b'0'..=b'9' => Self::Alphanumeric,
            ..b' ' | b'"' | b'\\' | 0x7f => Self::Any,
            0x80.. => Self::Plain,
            _ => Self::PlainAscii,
        }
    }
}

/// The bytes of each alphabet but the last.
static ALPHABETS: LazyLock<[ByteSet; Alphabet::Any as usize]> = LazyLock::new(|| {
    std::array::from_fn(|index| {
        let bytes = (0..=u8::MAX).filter(|&byte| Alphabet::of(byte) as usize <= index);
        bytes.fold(ByteSet::NONE, |set, byte| set | ByteSet::of(byte))
    })
});

/// A state that is to read an alphabet, from this place within a character.
type Reader = (Term, Utf8, Alphabet);

/// What has been found out about the states of one automaton.
#[derive(Default)]
pub(super) struct Lookahead {
    /// Where one byte can lead, or `None` if there is one that is refused.
    successors: HashMap<Reader, Option<Vec<Reader>>>,
    depths: HashMap<Reader, u16>,
}

impl Lookahead {
    /// About how many bytes it takes.
    pub fn memory(&self) -> usize {
        128 * self.successors.len() + 16 * self.depths.len()
    }

    /// A number of bytes up to which `reader` takes every text.
    pub fn depth(&mut self, automaton: &mut Automaton, reader: Reader) -> Result<u16, Exhausted> {
        if let Some(&known) = self.depths.get(&reader) {
            return Ok(known);
        }
        let (mut level, mut seen, mut depth) = (vec![reader], HashSet::from_iter([reader]), 0);
        'search: while depth < HORIZON {
            for reader in std::mem::take(&mut level) {
                let Some(next) = self.successors(automaton, reader)? else { break 'search };
                automaton.spend(4 * next.len())?;
                level.extend(next.iter().filter(|&&next| seen.insert(next)));
            }
            depth = if level.is_empty() { u16::MAX } else { depth + 1 };
            // An ambiguous grammar may have more states ahead than the trie has nodes.
            if seen.len() > 16 * usize::from(HORIZON) {
                break;
            }
        }
        self.depths.insert(reader, depth);
        Ok(depth)
    }

    fn successors(
        &mut self,
        automaton: &mut Automaton,
        reader: Reader,
    ) -> Result<Option<&[Reader]>, Exhausted> {
        if let Entry::Vacant(entry) = self.successors.entry(reader) {
            let (state, utf8, alphabet) = reader;
            let bytes = ALPHABETS[alphabet as usize] & utf8.next_bytes();
            let mut next = Vec::new();
            if bytes & automaton.terms[state].first == bytes {
                automaton.spend(bytes.len() as usize)?;
                for byte in bytes.iter() {
                    let utf8 = utf8.read(&[byte]).expect("it is one of the next bytes");
                    let after = (automaton.step(state, byte)?, utf8, alphabet);
                    if next.last() != Some(&after) && !next.contains(&after) {
                        next.push(after);
                    }
                }
            }
            let takes_all = !next.is_empty() && next.iter().all(|next| next.0 != Term::NEVER);
            entry.insert(takes_all.then_some(next));
        }
        Ok(self.successors[&reader].as_deref())
    }
}
