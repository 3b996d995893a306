//! Tells the child of a fork from its parent.

use rushlight_plan::{Error, Result};

/// The process that something was made in. A forked child has the memory but not the threads,
/// and a lock that one of those held stays locked, so this is checked before any lock is taken.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn check(self) -> Result<()> {
        if self.0 == std::process::id() { Ok(()) } else { Err(Error::Forked) }
    }
}
