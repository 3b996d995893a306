//! One request's state in a draft model, and the estimate of whether that model pays for it.
//!
//! Costs and gains are in decoding steps of the main model.

use crate::sequence::Sequence;

/// The share of a draft model's tokens that is expected to be accepted, before any has been tried.
const PRIOR: f32 = 0.8;
/// The weight of the latest draft token in the estimate.
const LEARNING_RATE: f32 = 0.06;
/// How far the estimate returns to the prior in a step without drafts, so that they are tried again.
const RECOVERY: f32 = 0.004;
/// What a request may spend on catching up before it has generated anything.
const ALLOWANCE: f32 = 2.0;

pub(crate) struct DraftState {
    /// The request's tokens with the draft model's cache, which lags while drafting doesn't pay.
    pub sequence: Option<Sequence>,
    /// The chance that a draft token is accepted if those before it are.
    pub acceptance: f32,
    /// What drafting would have gained while the draft model lagged, less what catching up has cost.
    savings: f32,
    /// The draft model's tokens in the coming batch.
    pub proposed: usize,
}

impl Default for DraftState {
    fn default() -> Self {
        Self { sequence: None, acceptance: PRIOR, savings: ALLOWANCE, proposed: 0 }
    }
}

impl DraftState {
    /// Learns from how many of the proposed tokens were accepted.
    pub fn observe(&mut self, accepted: usize) {
        let proposed = std::mem::take(&mut self.proposed);
        if proposed == 0 {
            self.acceptance += RECOVERY * (PRIOR - self.acceptance);
        }
        // The tokens after the first that was rejected say nothing.
        for index in 0..proposed.min(accepted + 1) {
            self.acceptance += LEARNING_RATE * (f32::from(index < accepted) - self.acceptance);
        }
    }

    /// Learns that the draft model has run, and come up with no token worth verifying.
    pub fn observe_doubt(&mut self) {
        self.acceptance -= LEARNING_RATE * self.acceptance;
    }

    /// Whether the draft model should catch up now, which would `cost` so much and then `gain` so
    /// much in each step. Nobody knows how long a reply will be, so it waits until it has missed as
    /// much as catching up costs (ski rental). A short reply to a long prompt thus pays nothing.
    pub fn affords(&mut self, cost: f32, gain: f32) -> bool {
        self.savings += gain;
        cost <= self.savings
    }

    /// Records what catching up has cost.
    pub fn spend(&mut self, cost: f32) {
        self.savings -= cost;
    }
}
