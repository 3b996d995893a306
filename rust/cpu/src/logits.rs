//! Finds the part of the output matrix that a batch needs. Under a grammar that allows few tokens
//! this saves most of the matmul, which is a quarter or more of a small model.

use rushlight_kernels::Linear;
use rushlight_plan::Segment;

const _: () = assert!(Linear::PANEL == u32::BITS as usize, "a word of a token mask is a panel");

/// The panels of the output matrix in which some segment needs a logit.
pub(crate) struct NeededPanels {
    panels: Vec<u32>,
    all: usize,
}

impl NeededPanels {
    pub fn new(vocabulary: usize) -> Self {
        let all = vocabulary.div_ceil(Linear::PANEL);
        Self { panels: Vec::with_capacity(all), all }
    }

    /// Their indexes in order, or `None` if so many are needed that all are best computed.
    pub fn of(&mut self, batch: &[Segment<'_>]) -> Option<&[u32]> {
        let masks = || batch.iter().filter(|it| it.outputs > 0).map(|it| it.needed_logits);
        if masks().any(|mask| mask.is_none()) {
            return None;
        }
        let is_needed = |&panel: &u32| {
            masks().flatten().any(|mask| mask.get(panel as usize).is_some_and(|&word| word != 0))
        };
        self.panels.clear();
        self.panels.extend((0..self.all as u32).filter(is_needed));
        (2 * self.panels.len() <= self.all).then_some(&self.panels)
    }
}
