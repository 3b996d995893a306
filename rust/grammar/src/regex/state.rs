//! A state of a deterministic automaton whose edges are ranges of characters.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct State {
    pub accepting: bool,
    /// Sorted, disjoint characters, and the state that they lead to.
    pub edges: Vec<(Range<u32>, u32)>,
}

impl State {
    pub fn new(accepting: bool) -> Self {
        Self { accepting, edges: Vec::new() }
    }

    /// Adds an edge on characters above those so far.
    pub fn push(&mut self, chars: Range<u32>, target: u32) {
        match self.edges.last_mut() {
            Some((last, to)) if last.end == chars.start && *to == target => last.end = chars.end,
            _ if chars.is_empty() => {}
            _ => self.edges.push((chars, target)),
        }
    }
}
