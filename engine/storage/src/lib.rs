//! A durable, tailable log, with no broker, socket or runtime.
//!
//! ```
//! use uringlog_storage::{Ack, Engine, Start};
//!
//! # let directory = tempfile::tempdir().unwrap();
//! let log = Engine::open(&directory)?.log("orders")?;
//! let offset = log.append("paid", Ack::Durable)?.wait()?;
//! let mut reader = log.reader(Start::Offset(offset));
//! assert_eq!(reader.try_next()?.unwrap().value, Some(&b"paid"[..]));
//! # Ok::<(), uringlog_storage::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Append and read from any thread or executor | An [`Engine`], and its [`Log`]s and [`Reader`]s |
//! | Append on your own thread, with no thread handoff, lock or allocation | A [`Shard`] |
//! | Read a directory that another process owns | A [`Follower`] |
//!
//! `uringlog serve` serves the same directory to Kafka clients.

mod access;
mod ballast;
pub mod batch;
mod checksum;
mod codec;
pub mod config;
mod directory;
mod embed;
mod envelope;
mod error;
mod ids;
pub mod inspect;
mod journal;
mod layout;
mod log;
mod node;
mod partition;
pub mod raw;
mod recovery;
mod request;
mod resources;
mod shard;
mod time;
mod topic;
pub mod topic_rules;

pub use embed::{
    Engine, Entry, Follower, Log, LogId, Options, Pending, Reader, Record, Shard, Start, Topic,
    TopicOptions, partition_for_key,
};
pub use error::Error;
pub use ids::{Offset, Watermarks};
pub use recovery::{PartitionRecovery, RecoveryOutcome, RecoveryReport};
pub use request::Ack;
pub use uringlog_io::Backend;
