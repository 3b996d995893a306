//! Continuous batching: one thread runs every request of a model, step by step.
//!
//! `thread` is the loop and `step` is one turn of it. `status` lists the states of a request,
//! `admission` chooses those that run, and `preemption` decides who gives up KV memory when there
//! isn't enough. `queue` orders the requests by priority, and `turns` keeps the last from starving.

mod admission;
mod backlog;
mod batch;
#[cfg(test)]
mod bounds;
mod draft_model;
mod draft_state;
#[cfg(test)]
mod fake_model;
#[cfg(test)]
mod harness;
mod outputs;
mod preemption;
#[cfg(test)]
mod priority_tests;
mod queue;
mod request_state;
mod seniority;
#[cfg(test)]
mod state_machine;
mod status;
mod step;
#[cfg(test)]
mod tests;
mod thread;
mod turns;

pub use self::draft_model::DraftParts;
pub(crate) use self::step::Scheduler;
pub use self::step::{Backend, SchedulerOptions};
pub(crate) use self::thread::Engine;
