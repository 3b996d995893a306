//! Context shifting: making room in a full context by dropping older tokens.

/// When the context is full, the first `keep` tokens stay, the older half of the rest is dropped,
/// and the newer half moves back. A shifted cache is a function of this and of the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextShift {
    pub context: usize,
    /// Less than the context.
    pub keep: usize,
}

impl ContextShift {
    /// The positions that one shift drops.
    pub fn distance(self) -> usize {
        (self.context - self.keep).div_ceil(2)
    }

    /// The positions that are filled after a shift.
    pub fn remaining(self) -> usize {
        self.context - self.distance()
    }
}
