//! The journal makes the appends of one event loop iteration durable with one `O_DSYNC` write,
//! for any number of partitions.
//!
//! An entry is a copy of bytes that are already written to a segment, with their location. It is
//! created only when all earlier bytes of its partition are durable or in the same commit, so the
//! durable bytes are always a prefix of the log. Replay is idempotent.

mod format;
mod lease;
mod replay;
mod writer;

pub(crate) use self::format::{EntryLocation, JournalCommit};
pub(crate) use self::lease::JournalLease;
pub use self::replay::JournalSet;
pub(crate) use self::replay::PartitionJournal;
pub(crate) use self::writer::{JournalEvent, JournalWriter};
