//! [`ControllerError`]: the errors of replica assignment and reassignment.

/// The reason that replicas cannot be assigned or reassigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControllerError {
    /// The replication factor exceeds the number of registered nodes.
    #[error(
        "replication factor {replication_factor} exceeds the number of registered nodes, {node_count}"
    )]
    TooFewNodes {
        /// The requested number of replicas.
        replication_factor: usize,
        /// The number of registered nodes, including fenced ones.
        node_count: usize,
    },
    /// The partition does not exist, or its topic was deleted. The field is the partition index.
    #[error("partition {0} of the topic does not exist")]
    UnknownPartition(u32),
    /// The partition has no reassignment to cancel. The field is the partition index.
    #[error("partition {0} has no reassignment in progress")]
    NoReassignmentInProgress(u32),
}
