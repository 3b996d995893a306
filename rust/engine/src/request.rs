//! A request that has been checked, on its way to the scheduler.

use std::sync::Arc;

use rushlight_plan::Token;

use crate::decode::TokenDecoder;
use crate::output_queue::OutputQueue;
use crate::scheduler::Collector;
use crate::snapshot::Pending;
use crate::{Resumption, Snapshot};

/// A request that has been checked, and is ready for the queue.
pub struct Request {
    pub(crate) tokens: Vec<Token>,
    pub(crate) options: CacheOptions,
    pub(crate) task: Task,
    /// The tokens of its second sequence, if it is guided.
    pub(crate) shadow: Option<Vec<Token>>,
}

impl Request {
    pub(crate) fn new(tokens: Vec<Token>, options: CacheOptions, task: Task) -> Self {
        Self { tokens, options, task, shadow: None }
    }
}

/// Where a sequence's cache may come from.
#[derive(Clone, Default)]
pub(crate) struct CacheOptions {
    pub salt: Option<Arc<str>>,
    pub snapshot: Option<Snapshot>,
    pub window: Option<ContextShift>,
    pub resumes: Option<Resumption>,
    /// The stream that it is to be a snapshot of.
    pub stream: Option<Arc<OutputQueue>>,
}

/// A context that shifts when it is full. The cache is then a function of this and the tokens.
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
}

/// What a request wants of its tokens.
pub(crate) enum Task {
    Generate(Box<TokenDecoder>),
    /// Logits for the guided generation just before it among the sequences, whose tokens it takes.
    Shadow,
    Read(Collector),
    Snapshot(Box<Pending>),
}
