//! The KV cache: the table of pages that each sequence has, and the prefix cache that keeps pages
//! for later requests.

mod manager;
mod options;
mod prefix;
mod shift;
mod table;

pub(crate) use self::manager::{CacheManager, find_leader};
pub(crate) use self::options::CacheOptions;
pub(crate) use self::prefix::Scope;
pub(crate) use self::shift::ContextShift;
pub(crate) use self::table::{Shifted, Table};
