//! A request's counts and times so far, which its caller can read however it ends.

use std::time::{Duration, Instant};

use rushlight_plan::Result;

use crate::{Finish, Summary};

/// What the engine has noted about a request. Nothing changes it once the request has ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Milestones {
    pub prompt: usize,
    pub cached: usize,
    pub dropped: usize,
    pub arrived: Option<Instant>,
    pub started: Option<Instant>,
    pub first_token: Option<Instant>,
    pub ended: Option<Instant>,
}

/// How far a request has come. Its times run until it ends.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// How it ended, if it has.
    pub end: Option<Result<Finish>>,
    /// The tokens of its prompt.
    pub prompt: usize,
    /// The tokens that it has generated, read or not.
    pub generated: usize,
    /// Tokens of the prompt that it didn't have to compute.
    pub cached: usize,
    /// Tokens that shifting has taken out of its context.
    pub dropped: usize,
    /// The wait for its first batch.
    pub queued: Duration,
    /// From there to its first token.
    pub prefill: Duration,
    /// From there to its last.
    pub decode: Duration,
}

impl Milestones {
    pub fn progress(&self, generated: usize, end: Option<&Result<Summary>>) -> Progress {
        let now = self.ended.unwrap_or_else(Instant::now);
        let [arrived, started, first_token] =
            [self.arrived, self.started, self.first_token].map(|at| at.unwrap_or(now));
        let so_far = Summary {
            finish: Finish::Length,
            cached: self.cached,
            dropped: self.dropped,
            queued: started - arrived,
            prefill: first_token - started,
            decode: now - first_token,
        };
        // A request that finished reports the same figures here as in its reply.
        let Summary { cached, dropped, queued, prefill, decode, .. } =
            *end.and_then(|end| end.as_ref().ok()).unwrap_or(&so_far);
        let end = end.map(|end| end.clone().map(|summary| summary.finish));
        Progress { end, prompt: self.prompt, generated, cached, dropped, queued, prefill, decode }
    }
}
