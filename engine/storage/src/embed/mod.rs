//! The embedding API: the storage engine as a library.
//!
//! A [`Shard`] and each thread of an [`Engine`] run the same [event loop](reactor). Handles on
//! other threads send it requests through a [channel], which the broker's reactors also serve.

mod catalog;
pub(crate) mod channel;
pub(crate) mod decoder;
mod driver;
mod engine;
mod follower;
mod log;
mod options;
mod pending;
mod reactor;
mod reader;
mod record;
mod segment_cursor;
mod shard;
mod staging;
mod topic;
mod transaction_filter;

pub use self::driver::LogId;
pub use self::engine::Engine;
pub use self::follower::Follower;
pub use self::log::Log;
pub use self::options::{Options, TopicOptions};
pub use self::pending::Pending;
pub use self::reader::{Reader, Start};
pub use self::record::{Entry, Record};
pub use self::shard::Shard;
pub use self::topic::{Topic, partition_for_key};
