//! Raft's durable state in the controller directory: the log, the vote and the latest snapshot.
//!
//! The log, the vote and the snapshot are also cached in memory. One queue executes every write in order, so after a
//! crash the directory holds a prefix of the writes, which includes every acknowledged write.

mod log;
mod state_machine;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;

use uringlog_io::Disk;
use uringlog_storage::raw::FileError;

pub(crate) use self::log::RaftLog;
pub(crate) use self::state_machine::{ImageStateMachine, SnapshotData, SnapshotFile};
pub(crate) use self::writer::RaftWriter;

pub(crate) struct RaftStorage {
    pub(crate) log: RaftLog,
    pub(crate) state_machine: ImageStateMachine,
}

impl RaftStorage {
    /// Loads the Raft log and the state machine from `directory`. `writer` executes all later writes.
    pub(crate) async fn load(
        disk: &Disk,
        directory: &Path,
        writer: &RaftWriter,
    ) -> Result<Self, FileError> {
        let log = RaftLog::load(disk, directory, writer).await?;
        let state_machine = ImageStateMachine::load(disk, directory, writer, log.clone()).await?;
        Ok(Self { log, state_machine })
    }
}
