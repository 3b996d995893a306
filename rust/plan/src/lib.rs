//! The types that model files, executors and the engine have in common.
//!
//! An architecture describes a model as a [`Plan`]: operations, weights and the shape of its cache.
//! An [`Executor`] runs a plan on batches that the engine forms. Nothing here opens a file or starts
//! a thread: a weight only refers to bytes of a file that is open already.

mod allocate;
mod cache;
mod device;
mod encoder;
mod error;
mod executor;
mod head;
mod lock;
mod op;
mod page;
mod place;
mod plan;
mod pool;
mod pooling;
mod profile;
mod progress;
mod recurrence;
mod rope;
mod row_reader;
mod strip_reader;
mod tokenizer;
mod weight;

pub use allocate::{try_resize, try_zeros};
pub use cache::{CacheGroup, CacheKind, CacheLayer, CacheLayout};
pub use device::{Abilities, Device, DeviceMemory, Loaded};
pub use encoder::{Encoder, EncoderExecutor, EncoderInput, EncoderLayer};
pub use error::{Context, Error, Result, catch_panic};
pub use executor::{BatchLimits, Checkpoint, Executor, Segment};
pub use head::{Head, HeadLayer};
pub use lock::lock;
pub use op::{Columns, Op, Slot, WeightId};
pub use page::{Frames, Page, PageId, PageList, page_buffer};
pub use place::{Dialect, Order, Place};
pub use plan::{Plan, Sizes};
pub use pool::KvPool;
pub use pooling::Pooling;
pub use profile::{Cost, OpKind, Profile};
pub use progress::Progress;
pub use recurrence::Recurrence;
pub use rope::{QueryScale, Rope};
pub use row_reader::RowReader;
pub use strip_reader::StripReader;
pub use tokenizer::{Token, TokenCodec};
pub use weight::{Role, Source, Weight};
