//! Continuous batching: one thread runs every request of a model, step by step.

mod cache_manager;
mod collector;
#[cfg(test)]
mod rig;
#[allow(clippy::module_inception)]
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;
mod thread;

pub(crate) use self::collector::Collector;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::thread::Engine;
