//! The type parameters of openraft, and the mapping from nodes to Raft members.

use openraft::EmptyNode;
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use uringlog_cluster::image::{MetadataBatch, NodeId};

openraft::declare_raft_types!(
    /// The openraft type configuration. An entry holds a `MetadataBatch`, and the response to a write is whether the
    /// image accepted the batch.
    pub(crate) RaftTypes: D = MetadataBatch, R = bool, Node = EmptyNode
);

pub(crate) type LogEntry = EntryOf<RaftTypes>;
pub(crate) type LogId = LogIdOf<RaftTypes>;
pub(crate) type Vote = VoteOf<RaftTypes>;

/// Returns the Raft member id of `node` on the data directory `directory_id`.
pub(crate) fn to_raft_id(node: NodeId, directory_id: u32) -> u64 {
    u64::from(directory_id) << 32 | node.0 as u64
}

pub(crate) fn to_node_id(raft_id: u64) -> NodeId {
    NodeId(raft_id as i32)
}
