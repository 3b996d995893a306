//! Forced text: the bytes that must follow a state, whitespace aside.

use crate::automaton::{Automaton, REFERENCE, Term};
use crate::bytes::ByteSet;
use crate::limits::Exhausted;

/// Appends forced text to `text`, which ends with what led to `state`, up to `limit` bytes in all.
pub(crate) fn extend(
    automaton: &mut Automaton,
    mut state: Term,
    text: &mut Vec<u8>,
    limit: usize,
) -> Result<(), Exhausted> {
    let spaces = b" \t\n\r".iter().fold(ByteSet::NONE, |set, &byte| set | ByteSet::of(byte));
    while text.len() < limit && !automaton.terms[state].nullable {
        let first = automaton.terms[state].first;
        let choice = if first.len() == 1 { first } else { first & !spaces };
        let Some((byte, _)) =
            choice.bounds().filter(|&(low, high)| low == high && low != REFERENCE)
        else {
            break;
        };
        let mut next = if choice == first { Vec::new() } else { gap(text, byte).to_vec() };
        next.push(byte);
        state = automaton.read(state, &next)?;
        if state == Term::NEVER {
            break;
        }
        text.extend(next);
    }
    Ok(())
}

/// The whitespace that is likely still to come between the end of `text` and `next`.
fn gap(text: &[u8], next: u8) -> &[u8] {
    let (solid, written) = text.split_at(text.trim_ascii_end().len());
    let Some((&last, earlier)) = solid.split_last() else { return &[] };
    let after = |byte: u8| {
        (0..earlier.len()).rev().filter(move |&at| earlier[at] == byte).find_map(|at| {
            let (spaces, rest) = solid[at + 1..]
                .split_at(solid.len() - at - 1 - solid[at + 1..].trim_ascii_start().len());
            (rest.first() == Some(&next)).then_some(spaces)
        })
    };
    // JSON's first comma is usually followed by what followed the brace, and at least a space.
    let usual: &[u8] = match last {
        b',' => after(b'{').filter(|spaces| !spaces.is_empty()).unwrap_or(b" "),
        b':' => b" ",
        _ => &[],
    };
    after(last).unwrap_or(usual).strip_prefix(written).unwrap_or_default()
}
