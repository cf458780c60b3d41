//! Replication bugs that tests inject to verify that the invariant checker detects them.

use uringlog_cluster::replicas::{FrameBody, OpenSessionRequest};
use uringlog_storage::Offset;

/// A replication bug that the invariant checker must detect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InjectedBug {
    /// Followers report their written offset as durable.
    UnsyncedFollowers,
    UncleanElections,
    /// Followers report the current leader epoch as the epoch of their last batch, so they never
    /// truncate.
    NoTruncation,
    /// Followers report that they have replicated every tombstone and marker that the leader's
    /// compaction has removed.
    IgnoredCompaction,
    /// A restarted node reports its registered incarnation and unclean start count, even if it
    /// crashed or its data directory was restored from a backup.
    UnverifiedDirectories,
}

impl InjectedBug {
    pub(crate) fn corrupt_frame(self, body: &mut FrameBody) {
        match (self, body) {
            (
                Self::NoTruncation,
                FrameBody::OpenSession(OpenSessionRequest {
                    leader_epoch,
                    log_end: (Some(last_epoch), _),
                    ..
                }),
            ) => *last_epoch = *leader_epoch,
            (Self::IgnoredCompaction, FrameBody::OpenSession(open_request)) => {
                open_request.known_tombstone_end_offset = Offset(i64::MAX)
            }
            (Self::UnsyncedFollowers, FrameBody::Records(leader_offsets, _)) => {
                leader_offsets.requested_durable_offset = Offset(0)
            }
            (Self::UnsyncedFollowers, FrameBody::FollowerProgress(progress)) => {
                progress.durable_offset = progress.written_offset
            }
            _ => {}
        }
    }
}
