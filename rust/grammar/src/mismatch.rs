//! Says where a text leaves a grammar, and what could have come there.

use crate::automaton::{Automaton, Term};
use crate::limits::Exhausted;

/// Ranges of characters that a description lists.
const MAX_LISTED: usize = 24;

/// Why a text is no sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// The first byte that no sentence has there, or the text's length if it ends too soon.
    pub offset: usize,
    /// The characters that could stand at that place, in words.
    pub expected: String,
}

/// Describes what may follow in a state between two characters.
pub(crate) fn expected(automaton: &mut Automaton, state: Term) -> Result<String, Exhausted> {
    let mut characters = Characters::default();
    for lead in automaton.terms[state].first.iter().filter(|&lead| lead < 0xf8) {
        let more = lead.leading_ones().saturating_sub(1);
        let code = u32::from(lead & 0x7f >> lead.leading_ones());
        characters.extend(automaton, state, lead, code, more)?;
    }
    let ranges = characters.ranges;
    let quote = |code| format!("{:?}", String::from_iter(char::from_u32(code)));
    let mut items = Vec::new();
    for &(low, high) in ranges.iter().take(MAX_LISTED) {
        match high - low {
            0..3 => items.extend((low..=high).map(quote)),
            _ => items.push(format!("{} to {}", quote(low), quote(high))),
        }
    }
    items.extend((ranges.len() > MAX_LISTED).then(|| "other characters".to_owned()));
    items.extend(automaton.terms[state].nullable.then(|| "the end".to_owned()));
    let last = items.pop().unwrap_or_default();
    Ok(if items.is_empty() { last } else { format!("{} or {last}", items.join(", ")) })
}

/// The characters found so far, in order.
#[derive(Default)]
struct Characters {
    ranges: Vec<(u32, u32)>,
    /// By the bytes still to come, a state that takes them whatever they are. It spares a wide
    /// class from being read a character at a time.
    open: [Option<Term>; 4],
}

impl Characters {
    /// Adds those that go on with `byte` and `more` bytes after it. Their bits start as `code`.
    fn extend(
        &mut self,
        automaton: &mut Automaton,
        state: Term,
        byte: u8,
        code: u32,
        more: u32,
    ) -> Result<(), Exhausted> {
        if self.ranges.len() > MAX_LISTED {
            return Ok(());
        }
        let (low, high) = (code << (6 * more), ((code + 1) << (6 * more)) - 1);
        let next = (more > 0).then(|| automaton.step(state, byte)).transpose()?;
        if let Some(next) = next.filter(|_| next != self.open[more as usize]) {
            for byte in automaton.terms[next].first.iter() {
                self.extend(automaton, next, byte, code << 6 | u32::from(byte & 0x3f), more - 1)?;
            }
            if self.ranges.last().is_some_and(|&(first, last)| first <= low && last == high) {
                self.open[more as usize] = Some(next);
            }
            return Ok(());
        }
        match self.ranges.last_mut() {
            Some((_, last)) if *last + 1 == low => *last = high,
            _ => self.ranges.push((low, high)),
        }
        Ok(())
    }
}
