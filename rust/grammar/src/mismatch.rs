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
    let mut ranges = Vec::new();
    for lead in automaton.terms[state].first.iter().filter(|&lead| lead < 0xf8) {
        let more = lead.leading_ones().saturating_sub(1);
        let code = u32::from(lead & 0x7f >> lead.leading_ones());
        extend(automaton, state, lead, code, more, &mut ranges)?;
    }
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

/// Adds the characters that go on with `byte` and `more` bytes after it. Their bits start as `code`.
fn extend(
    automaton: &mut Automaton,
    state: Term,
    byte: u8,
    code: u32,
    more: u32,
    ranges: &mut Vec<(u32, u32)>,
) -> Result<(), Exhausted> {
    if more > 0 {
        let state = automaton.step(state, byte)?;
        return automaton.terms[state].first.iter().try_for_each(|byte| {
            extend(automaton, state, byte, code << 6 | u32::from(byte & 0x3f), more - 1, ranges)
        });
    }
    match ranges.last_mut() {
        Some((_, high)) if *high + 1 == code => *high = code,
        _ => ranges.push((code, code)),
    }
    Ok(())
}
