//! A request that has been checked, on its way to the scheduler.

use crate::decode::{Collector, TokenDecoder};
use crate::sequence::Sequence;
use crate::snapshot::PendingSnapshot;

/// A request that has been checked, and is ready for the queue.
pub struct Request {
    pub(crate) task: Task,
    /// The prompt's sequence and, under classifier-free guidance, the negative prompt's after it.
    pub(crate) sequences: Vec<Sequence>,
    pub(crate) scheduling: Scheduling,
}

/// How a request competes with the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scheduling {
    /// A lower number goes first, and takes slots, batch tokens and KV memory from a higher one.
    pub priority: i64,
    /// Makes it one of a group, such as the choices of one HTTP request. The oldest of a group has
    /// the place of its age, and the others run only on what no such request of their priority needs.
    pub group: Option<u64>,
    /// Whether its caller bounds how many requests it has in the engine, and waits for them before
    /// it submits more. Such a request takes no place in `max_queue`, and is never refused for load.
    pub paced: bool,
}

impl Request {
    pub(crate) fn new(task: Task, sequence: Sequence) -> Self {
        Self { task, sequences: vec![sequence], scheduling: Scheduling::default() }
    }

    /// Sets how it competes with other requests.
    #[must_use]
    pub fn scheduled(self, scheduling: Scheduling) -> Self {
        Self { scheduling, ..self }
    }
}

/// What a request does with the model's outputs.
pub(crate) enum Task {
    /// Samples tokens, and streams their text.
    Generate(Box<TokenDecoder>),
    /// Gathers the prompt's logits, or its embedding.
    Collect(Collector),
    /// Turns the KV cache into a snapshot.
    Snapshot(Box<PendingSnapshot>),
}
