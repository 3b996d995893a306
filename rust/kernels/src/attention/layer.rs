//! The attention settings of one layer.

/// The parameters of attention that differ from one layer to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// Multiplies the scores.
    pub scale: f32,
    /// The sliding window: the positions that a token attends to, its own included.
    pub window: Option<usize>,
}

impl Layer {
    /// The first position that a token sees.
    pub fn first_seen(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}
