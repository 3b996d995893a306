//! Keeps less urgent requests from starving, by giving one at a time a turn at the head of the queue.
//!
//! Plain ageing would in time put a whole queue of background work ahead of a new urgent request.
//! A turn costs the urgent ones a single slot, for a small share of the steps. Only steps and tokens
//! are counted, so the order doesn't depend on the machine's speed.

use super::request_state::RequestState;

/// The steps for which a request is passed over before it may have a turn, and the steps between
/// two turns.
pub(super) const PATIENCE: usize = 256;
/// The tokens that a request generates in its turn. It first computes any prompt that it has left,
/// so a turn makes progress even if the request is preempted after each.
pub(super) const TURN_TOKENS: usize = 32;

/// Decides which request has the turn.
#[derive(Default)]
pub(super) struct Turns {
    /// The steps until another turn may begin.
    pause: usize,
}

impl Turns {
    /// Accounts for a step whose least urgent request had the priority `served`, and then ends or
    /// begins a turn if that is due. The request that has been passed over longest gets it.
    pub fn record_step(&mut self, requests: &mut [RequestState], served: i64) {
        self.pause = self.pause.saturating_sub(1);
        for request in requests.iter_mut() {
            let (generated, can_run) = (request.generated(), request.status.is_schedulable());
            let seniority = &mut request.seniority;
            if std::mem::replace(&mut seniority.generated, generated) != generated {
                seniority.passed_over = 0;
            } else if can_run && request.scheduling.priority > served {
                seniority.passed_over += 1;
            }
            if let Some(end) = seniority.turn_end {
                self.pause = PATIENCE;
                seniority.turn_end = (can_run && generated < end).then_some(end);
            }
        }
        let is_due = |it: &&mut RequestState| {
            it.seniority.passed_over >= PATIENCE && it.status.is_schedulable()
        };
        if self.pause == 0
            && let Some(next) =
                requests.iter_mut().rev().filter(is_due).max_by_key(|it| it.seniority.passed_over)
        {
            next.seniority.turn_end = Some(next.generated() + TURN_TOKENS);
            self.pause = PATIENCE;
        }
    }
}
