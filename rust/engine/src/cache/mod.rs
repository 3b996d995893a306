//! The KV cache: each sequence's page table, and the prefix cache that keeps pages for later
//! requests. What is cached changes only speed, never an answer.

mod branches;
mod coverage;
mod hash;
mod lookup;
mod manager;
mod options;
mod prefix;
mod retention;
mod table;

pub(crate) use self::branches::BranchPoints;
pub(crate) use self::hash::PrefixHashes;
pub(crate) use self::lookup::find_leader;
pub(crate) use self::manager::CacheManager;
pub(crate) use self::options::CacheOptions;
pub(crate) use self::prefix::Scope;
pub(crate) use self::retention::ContextShift;
pub(crate) use self::table::{Shifted, Table};
