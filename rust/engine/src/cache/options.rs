//! What a request says about where its KV cache may come from, and how it outgrows the context.

use std::sync::Arc;

use super::ContextShift;
use crate::Snapshot;
use crate::output_queue::OutputQueue;

/// The options of a request that concern its KV cache.
#[derive(Clone, Default)]
pub(crate) struct CacheOptions {
    /// Only requests with equal salts share pages.
    pub salt: Option<Arc<str>>,
    /// A snapshot whose pages the request may use.
    pub snapshot: Option<Snapshot>,
    /// How the context shifts when it is full. `None` ends the request there.
    pub shift: Option<ContextShift>,
    /// Whether the request resumes the generation in its snapshot. A shifted cache serves only the
    /// generation that it came from.
    pub continues_snapshot: bool,
    /// Set if the request takes a snapshot of this stream.
    pub stream: Option<Arc<OutputQueue>>,
}
