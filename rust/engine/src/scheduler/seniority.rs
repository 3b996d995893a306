//! What a request keeps of its waiting, from which `turns` decides whose turn it is.

#[derive(Default)]
pub(super) struct Seniority {
    /// The tokens that it had generated at the latest step.
    pub generated: usize,
    /// The steps since its latest token in which only more urgent requests ran.
    pub passed_over: usize,
    /// While it has the turn, the count of generated tokens at which that ends.
    pub turn_end: Option<usize>,
}

impl Seniority {
    pub fn has_turn(&self) -> bool {
        self.turn_end.is_some()
    }
}
