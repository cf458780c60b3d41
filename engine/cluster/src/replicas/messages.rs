//! The replication protocol between the cores of two nodes.
//!
//! A follower connects to its leader and opens one *session* per partition. The leader then pushes
//! batches as it writes them, and the follower reports its progress. A connection delivers frames
//! in order, and loses them only by disconnecting, which closes its sessions.

use serde::{Deserialize, Serialize};
use uringlog_io::FileSlice;
use uringlog_storage::Offset;
use uringlog_storage::raw::{LeaderEpoch, LeaderOffsets, LogOrigin, PartitionId, ReplicaPosition};

use crate::controller::{LogEnd, PartitionReport};
use crate::image::{Incarnation, NodeId};

/// Identifies a connection between the local core and a core of another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerConnectionId {
    /// The remote node.
    pub node: NodeId,
    /// The core index on the remote node.
    pub remote_core_index: u16,
    /// Whether the local core initiates the connection. An outbound connection is opened when its
    /// first frame is sent.
    pub is_outbound: bool,
}

/// Identifies one replication session of a partition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SessionKey {
    pub(super) connection: PeerConnectionId,
    pub(super) session_id: u32,
}

/// One message of a replication session.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ReplicationFrame {
    pub partition: PartitionId,
    /// The id of the replication session, assigned by the follower.
    pub session_id: u32,
    pub body: FrameBody,
}

/// The offsets that a follower reports to its leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct FollowerProgress {
    pub start_offset: Offset,
    pub written_offset: Offset,
    pub durable_offset: Offset,
}

impl From<ReplicaPosition> for FollowerProgress {
    fn from(
        ReplicaPosition { checkpointed_start_offset, written_offset, durable_offset, .. }: ReplicaPosition,
    ) -> Self {
        Self { start_offset: checkpointed_start_offset, written_offset, durable_offset }
    }
}

/// A follower's request to open a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenSessionRequest {
    /// The leader epoch in the follower's metadata image.
    pub leader_epoch: LeaderEpoch,
    /// The follower's incarnation.
    pub incarnation: Incarnation,
    /// The last epoch and end offset of the follower's log.
    pub log_end: LogEnd,
    /// The follower's offsets, which are valid only if its log is a prefix of the leader's log.
    pub progress: FollowerProgress,
    /// The offset below which compaction of tombstones and markers on the leader does not affect
    /// the follower. The follower has either replicated those records, or has an empty log with the
    /// leader's `expired_tombstone_end`.
    pub known_tombstone_end_offset: Offset,
}

/// The payload of a [`ReplicationFrame`]. Only a follower sends `OpenSession`, `FollowerProgress` and
/// `CorruptBatches`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FrameBody {
    /// Opens a replication session.
    OpenSession(OpenSessionRequest),
    /// Reports that the follower's offsets have advanced.
    FollowerProgress(FollowerProgress),
    /// Reports that the batches starting at `Offset` failed validation, and closes the session.
    CorruptBatches(Offset),
    /// Closes the replication session. Both the leader and the follower may send this frame.
    CloseSession,
    /// The leader's offsets, and the end offset of any batches that follow the frame.
    Records(LeaderOffsets, Offset),
    /// Instructs the follower to truncate its log. `LogEnd` is the leader's latest epoch at or
    /// before the follower's last epoch, with that epoch's end offset.
    Diverged(LogEnd),
    /// Instructs the follower to replace its log with an empty log that starts at the contained
    /// [`LogOrigin`].
    ResetLog(LogOrigin),
}

/// An action that the caller of a `ReplicaManager` must execute.
#[derive(Debug)]
pub enum ReplicationOutput {
    /// Sends the [`ReplicationFrame`] on the connection, followed by the record batches in the `FileSlice`, if
    /// any.
    SendFrame(PeerConnectionId, ReplicationFrame, Option<FileSlice>),
    /// Sends the partition's [`PartitionReport`] to the controller.
    SendReport(PartitionId, PartitionReport),
}
