//! The result of recovery, as the embedding API reports it.

use std::ops::Range;
use std::path::PathBuf;

use crate::error::Error;
use crate::ids::Offset;

/// The result of recovering a data directory when it was opened.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// let shard = Shard::open(directory.path())?;
/// for PartitionRecovery { topic, partition, outcome, .. } in &shard.recovery_report().partitions {
///     eprintln!("{topic}-{partition}: {outcome:?}");
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryReport {
    /// Whether the previous process stopped without syncing every partition, or a repair has run
    /// since it stopped.
    pub unclean_shutdown: bool,
    /// The partitions that are offline or that recovery had to change, by topic name and index.
    pub partitions: Vec<PartitionRecovery>,
    /// The journal files with a corrupt commit, each renamed to `.damaged`. After a power loss,
    /// records in such a commit may be missing from the end of a partition.
    pub corrupt_journals: Vec<PathBuf>,
}

/// One partition's entry in a [`RecoveryReport`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionRecovery {
    /// The topic name.
    pub topic: String,
    /// The partition index.
    pub partition: u32,
    /// The action that recovery took for the partition.
    pub outcome: RecoveryOutcome,
}

/// The action that recovery took for a partition with invalid files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecoveryOutcome {
    /// A torn tail was moved to `.cut` files. The partition is online.
    Truncated {
        /// The offsets of the torn tail's batches; the range may be empty. The next append is
        /// assigned `removed_offsets.start`, so any state that the caller has derived from the
        /// range is invalid.
        removed_offsets: Range<Offset>,
        /// The size of the torn tail in bytes.
        removed_bytes: u64,
        /// A description of the first invalid batch: its file, byte position and error.
        cause: String,
    },
    /// The checkpoint was unreadable, and was rebuilt from the segments. The partition is online.
    CheckpointRebuilt,
    /// Every request on the partition fails with the given error. For [`Error::Corrupt`], run
    /// `uringlog repair`.
    Offline(Error),
}
