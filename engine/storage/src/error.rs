//! The errors of the storage engine.

use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::envelope::FileError;
use crate::ids::{Offset, Watermarks};

/// An error of the storage engine. A request that fails with any error except
/// [`OutcomeUnknown`](Self::OutcomeUnknown) and [`Replication`](Self::Replication) has not modified
/// the log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Pending appends have exhausted `Options::memory_bytes`. Wait for an append to complete, and
    /// retry.
    #[error("the queue of appends is full; wait for an earlier one, and try again")]
    QueueFull,
    /// The disk's free space is below `min_free_bytes`, or a write failed with ENOSPC or EDQUOT.
    /// Retry after space has been freed.
    #[error("the disk is nearly full")]
    DiskFull,
    /// A transient fault other than `QueueFull` and `DiskFull`. The request can be retried.
    #[error("the log is temporarily unavailable: {0}")]
    Unavailable(Arc<str>),
    /// The request started to modify the log, and the modification may or may not be stored.
    #[error("the change may or may not be stored: {0}")]
    OutcomeUnknown(Arc<str>),
    /// Stored bytes failed verification. See `uringlog verify` and `repair`.
    #[error("the log is corrupt: {0}")]
    Corrupt(Arc<str>),
    /// An I/O error from the disk or the operating system. The log rejects writes until it is
    /// reopened.
    #[error("{0}")]
    Failed(Arc<str>),
    /// Another engine, shard or broker holds the lock of the data directory.
    #[error("{} is in use; close its owner, or read it with a Follower", .0.display())]
    Locked(Arc<Path>),
    /// The engine has been closed.
    #[error("the log is closed")]
    Closed,
    /// There is no such partition, or its topic has been deleted.
    #[error("no such partition")]
    UnknownPartition,
    /// An argument, such as a topic name, a topic setting or a record, is invalid, or the call is
    /// not allowed.
    #[error("{0}")]
    Invalid(Arc<str>),
    /// A record or a batch exceeds the topic's `max.message.bytes` or `segment.bytes`.
    #[error(
        "the batch takes up to {size} bytes, and max.message.bytes or segment.bytes is {limit}"
    )]
    TooLarge {
        /// The batch size in bytes, including the maximum framing overhead.
        size: usize,
        /// The lesser of `max.message.bytes` and `segment.bytes`.
        limit: usize,
    },
    /// The requested offset is out of range. The field contains the log's `Watermarks`.
    #[error("the offset is outside the log, which spans {} to {}", .0.log_start, .0.high_watermark)]
    OffsetOutOfRange(Watermarks),
    /// Retention or a trim has deleted the reader's next record. Seek to continue.
    #[error(
        "the reader is at offset {offset}, and the records before {log_start} have been deleted"
    )]
    Overtaken {
        /// The reader's next offset.
        offset: Offset,
        /// The current log start offset.
        log_start: Offset,
    },
    /// The log has been truncated to before the reader's position. The value is the truncation
    /// offset, if known. Seek to continue.
    #[error("the log has been truncated to before this reader's position{}", .0.map_or(String::new(), |offset| format!(", at offset {offset}")))]
    Cut(Option<Offset>),
    /// An idempotent producer skipped a sequence number, or resent a batch that precedes its last
    /// `RETAINED_BATCH_COUNT` (5) batches.
    #[error("expected sequence number {expected}, not {found}")]
    OutOfOrderSequence {
        /// The sequence number that follows the producer's last batch.
        expected: i32,
        /// The batch's base sequence number.
        found: i32,
    },
    /// The batch's producer epoch is lower than the producer's latest epoch. The field contains the
    /// latest epoch.
    #[error("the producer's epoch is older than its latest, {0}")]
    StaleProducerEpoch(i16),
    /// The marker's coordinator epoch is lower than that of the producer's last marker.
    #[error("the marker is from a coordinator that has been replaced")]
    StaleCoordinatorEpoch,
    /// The producer has an open transaction in the partition, but the batch is not transactional.
    #[error("the producer has an open transaction, and the batch is not transactional")]
    InTransaction,
    /// The batches that a read needs are corrupt, but the partition stays online. Only a
    /// [raw](crate::raw) shard returns `CorruptRange`; an embedded reader gets
    /// [`Corrupt`](Self::Corrupt).
    #[error("the log is corrupt: {0}")]
    CorruptRange(Arc<str>),
    /// A replication error, which only a cluster node returns.
    #[error(transparent)]
    Replication(#[from] ReplicationError),
}

/// The reason why a replica rejected or failed a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplicationError {
    /// The replica is not the partition leader. A batch that it accepted as the leader may be
    /// truncated by the next leader.
    #[error("this node is not the leader of the partition")]
    NotLeader,
    /// The batch was rejected, because the ISR is smaller than `min.insync.replicas`.
    #[error("fewer replicas are in sync than min.insync.replicas")]
    TooFewReplicas,
    /// The batch was appended, but the ISR then became smaller than `min.insync.replicas`. A leader
    /// change may truncate the batch.
    #[error("the batch was appended, but fewer replicas are in sync than min.insync.replicas")]
    TooFewAfterAppend,
    /// A newly elected leader's high watermark may be below the previous leader's high watermark.
    #[error("the leader is new, and its high watermark has not caught up")]
    NotCaughtUp,
}

impl Error {
    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string().into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::Failed(error.to_string().into()),
        }
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Io(error) => error.into(),
            FileError::Corrupt(_) => Self::Corrupt(error.to_string().into()),
            FileError::NewerFormat { .. } => Self::invalid(error),
        }
    }
}
