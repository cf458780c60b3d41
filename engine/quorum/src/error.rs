//! The error type of starting and running the quorum thread.

use std::io;
use std::path::Path;

use uringlog_storage::raw::{DirectoryError, FileError};

/// An error that prevents a node from starting, or from remaining in its cluster.
#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    /// The node's configuration or stored state conflicts with the cluster. The message states how to fix the conflict.
    #[error("{0}")]
    Cluster(String),
    /// The data directory could not be opened.
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl QuorumError {
    /// Converts `error`, from reading a file in `controller_directory`, to `QuorumError::Cluster`.
    pub(crate) fn from_read_error(controller_directory: &Path, error: FileError) -> Self {
        Self::Cluster(match error {
            FileError::Corrupt(path) => format!(
                "{} is corrupt; if a majority of the voters is running, delete {} and this node rejoins the cluster",
                path.display(),
                controller_directory.display()
            ),
            error => error.to_string(),
        })
    }
}
