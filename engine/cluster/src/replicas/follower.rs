//! The follower role in one leader epoch. The log is truncated only by comparing epochs with the
//! leader, never to a high watermark.

use std::time::Duration;

use bytes::Bytes;
use uringlog_storage::raw::{LeaderEpoch, LogOrigin, ReplicaPosition, RequestId};
use uringlog_storage::{Error, Offset};

use super::context::ReplicaContext;
use super::messages::{
    FollowerProgress, FrameBody, OpenSessionRequest, PeerConnectionId, SessionKey,
};

/// The initial backoff before a session is reopened. The backoff doubles up to `RETRY_BACKOFF_MAX`.
const RETRY_BACKOFF_MIN: Duration = Duration::from_millis(5);
const RETRY_BACKOFF_MAX: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum SessionState {
    Open { session_id: u32, reported_progress: FollowerProgress },
    Closed { retry_at: Duration },
}

pub(super) struct FollowerState {
    pub(super) leader_epoch: LeaderEpoch,
    pub(super) connection: PeerConnectionId,
    session: SessionState,
    retry_backoff: Duration,
}

/// The truncation that a follower's log needs before replication can continue.
pub(super) enum Truncation {
    ToOffset(Offset),
    Full(LogOrigin),
}

impl FollowerState {
    pub(super) fn new(epoch: LeaderEpoch, connection: PeerConnectionId) -> Self {
        Self {
            leader_epoch: epoch,
            connection,
            session: SessionState::Closed { retry_at: Duration::ZERO },
            retry_backoff: RETRY_BACKOFF_MIN,
        }
    }

    pub(super) fn poll_session<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
    ) {
        let progress = FollowerProgress::from(*position);
        match &mut self.session {
            SessionState::Closed { retry_at } if context.is_due_or_schedule(*retry_at) => {
                context.shared_state.last_session_id =
                    context.shared_state.last_session_id.wrapping_add(1);
                let session_id = context.shared_state.last_session_id;
                let incarnation = context.shared_state.config.incarnation;
                self.session = SessionState::Open { session_id, reported_progress: progress };
                let open_request = OpenSessionRequest {
                    leader_epoch: self.leader_epoch,
                    incarnation,
                    log_end: (position.last_epoch, position.log_end_offset),
                    progress,
                    known_tombstone_end_offset: match position.last_epoch {
                        Some(_) => position.log_end_offset,
                        None => position.log_end_offset.max(position.expired_tombstone_end),
                    },
                };
                context.send_frame(
                    SessionKey { connection: self.connection, session_id },
                    FrameBody::OpenSession(open_request),
                    None,
                );
            }
            // While the leader waits for `requested_durable_offset`, a new `written_offset` is not
            // reported until `durable_offset` also advances.
            SessionState::Open { session_id, reported_progress }
                if reported_progress.durable_offset != progress.durable_offset
                    || (*reported_progress != progress
                        && progress.durable_offset
                            >= position
                                .leader_offsets
                                .requested_durable_offset
                                .min(progress.written_offset)) =>
            {
                *reported_progress = progress;
                context.send_frame(
                    SessionKey { connection: self.connection, session_id: *session_id },
                    FrameBody::FollowerProgress(progress),
                    None,
                );
            }
            _ => {}
        }
    }

    pub(super) fn handle_frame<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        session_key: SessionKey,
        body: FrameBody,
        batches: Bytes,
    ) -> Option<Truncation> {
        if self.get_session_key() != Some(session_key) {
            return None;
        }
        let (final_frame, truncation) = match body {
            FrameBody::Records(leader_offsets, end_offset) => {
                let has_batches = !batches.is_empty();
                match (
                    context.shard.append_as_follower(
                        context.partition_id,
                        batches,
                        end_offset,
                        self.leader_epoch,
                        leader_offsets,
                    ),
                    has_batches,
                ) {
                    (Ok(()), true) => {
                        self.retry_backoff = RETRY_BACKOFF_MIN;
                        return None;
                    }
                    (Ok(()), false) => return None,
                    (Err(Error::Corrupt(reason)), _)
                        if context.shard.get_replica_position(context.partition_id).is_ok() =>
                    {
                        let end_offset = context
                            .shard
                            .get_replica_position(context.partition_id)
                            .ok()?
                            .log_end_offset;
                        tracing::warn!(
                            "node {} sent corrupt batches starting at offset {end_offset}: {reason}",
                            self.connection.node
                        );
                        (Some(FrameBody::CorruptBatches(end_offset)), None)
                    }
                    (Err(_), _) => (Some(FrameBody::CloseSession), None),
                }
            }
            FrameBody::Diverged((epoch, end_offset)) => (
                None,
                Some(Truncation::ToOffset(epoch.map_or(end_offset, |epoch| {
                    end_offset.min(context.shard.get_epoch_end(context.partition_id, epoch).1)
                }))),
            ),
            FrameBody::ResetLog(origin) => (None, Some(Truncation::Full(origin))),
            _ => (None, None),
        };
        self.close_session(context, final_frame);
        truncation
    }

    fn get_session_key(&self) -> Option<SessionKey> {
        let SessionState::Open { session_id, .. } = self.session else { return None };
        Some(SessionKey { connection: self.connection, session_id })
    }

    /// Sends `final_frame` and closes the open session, if any. The session is reopened after
    /// `retry_backoff`, which then doubles up to `RETRY_BACKOFF_MAX`.
    pub(super) fn close_session<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        final_frame: Option<FrameBody>,
    ) {
        if let Some(session_key) = self.get_session_key() {
            if let Some(body) = final_frame {
                context.send_frame(session_key, body, None);
            }
            self.session = SessionState::Closed { retry_at: context.now + self.retry_backoff };
            self.retry_backoff = RETRY_BACKOFF_MAX.min(2 * self.retry_backoff);
        }
    }
}
