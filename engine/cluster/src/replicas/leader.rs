//! The leader role in one epoch: tracks which followers are in sync, and therefore which offsets
//! the log may acknowledge.
//!
//! The leader waits for every follower that the controller may have in the ISR: the ISR in the
//! metadata image, plus the followers that the leader has proposed to add. The leader also waits
//! for a follower that has an `IsrJoinTarget`, so that the follower can catch up under load.
//!
//! A follower must receive every tombstone and transaction marker that applies to a record in its
//! log. So if compaction has removed a tombstone or marker after a follower's log end, the
//! follower's log is reset. The leader retains tombstones and markers while a follower is
//! replicating the compacted segments.

use std::time::Duration;

use uringlog_storage::raw::{
    IsrProgress, LeaderEpoch, LogOrigin, ReplicaPosition, ReplicaRole, RequestId, ShardRequest,
    ShardResponse,
};
use uringlog_storage::{Error, Offset};

use super::ReplicaSpec;
use super::context::{ReplicaContext, StorageOperation};
use super::messages::{
    FollowerProgress, FrameBody, OpenSessionRequest, PeerConnectionId, SessionKey,
};
use super::session::ReplicationSession;
use crate::controller::PartitionReport;
use crate::image::{BrokerState, Incarnation, NodeId};

/// The time after which a follower with no session is out of sync, even if `replica_lag_max` is
/// longer.
const DISCONNECTED_FOLLOWER_TIMEOUT: Duration = Duration::from_secs(3);
/// The replication lag below which the leader sets a follower's `join_target`.
const ISR_JOIN_LAG_MAX: Duration = Duration::from_millis(500);
/// The maximum time that the leader waits for a follower to reach its `IsrJoinTarget`.
const ISR_JOIN_TIMEOUT: Duration = Duration::from_secs(2);
/// The time after which a leader with an uncommitted ISR shrink assumes a network partition, and
/// sets `is_under_min_isr`.
const ISR_SHRINK_TIMEOUT: Duration = Duration::from_secs(3);
/// The maximum time that a leader waits for its followers to reach its log end offset before it
/// requests a leadership transfer.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The time after which a draining leader accepts appends again if its leadership transfer has not
/// completed.
const LEADERSHIP_TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);

/// The offsets that a follower must reach to join the ISR.
#[derive(Clone, Copy)]
struct IsrJoinTarget {
    /// The time at which the leader began to wait for the follower.
    started_at: Duration,
    /// The leader's log start offset at `started_at`. Earlier DeleteRecords requests did not wait
    /// for the follower.
    start_offset: Offset,
    /// The leader's log end offset at `started_at`.
    end_offset: Offset,
}

struct RemoteReplica {
    node: NodeId,
    progress: FollowerProgress,
    session: Option<ReplicationSession>,
    /// The time at which the follower's last session closed, or at which this entry was created.
    /// Valid only while `session` is `None`.
    disconnected_at: Duration,
    /// A timestamp and the leader's written offset at that timestamp, used to measure lag. `Some`
    /// only while the follower has not replicated up to that offset.
    lag_checkpoint: Option<(Duration, Offset)>,
    join_target: Option<IsrJoinTarget>,
    /// The partition version at which the leader proposed adding the follower to the ISR.
    proposed_version: Option<u32>,
    /// The follower's incarnation for which tombstones have been retained since its first session.
    /// The value is kept for `replica_lag_max` after a session closes, so that a disconnect does
    /// not reset a partially replicated log.
    tombstone_retention_incarnation: Option<Incarnation>,
}

pub(super) struct LeaderState {
    pub(super) leader_epoch: LeaderEpoch,
    followers: Vec<RemoteReplica>,
    /// The last value passed to `set_role`.
    applied_role: Option<ReplicaRole>,
    /// The last value passed to `set_isr_progress`.
    applied_isr_progress: Option<IsrProgress>,
    /// The last value passed to `set_tombstone_retention`.
    retains_tombstones: Option<bool>,
    /// The greatest log start offset adopted from a follower.
    max_follower_start_offset: Offset,
    drain_started_at: Option<Duration>,
    last_report: Option<(PartitionReport, Duration)>,
}

impl RemoteReplica {
    fn new(node: NodeId, now: Duration) -> Self {
        Self {
            node,
            progress: FollowerProgress::default(),
            session: None,
            disconnected_at: now,
            lag_checkpoint: None,
            join_target: None,
            proposed_version: None,
            tombstone_retention_incarnation: None,
        }
    }

    fn close_session<T: RequestId>(&mut self, context: &mut ReplicaContext<'_, T>) {
        if let Some(replication_session) = self.session.take() {
            self.disconnected_at = context.now;
            replication_session.close(context);
        }
        self.join_target = None;
    }

    /// Updates `lag_checkpoint` and `join_target`. Returns the deadline at which the follower
    /// exceeds `replica_lag_max` or `DISCONNECTED_FOLLOWER_TIMEOUT`, if any.
    fn update_lag<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
        is_in_isr: bool,
    ) -> Option<Duration> {
        let FollowerProgress { written_offset, durable_offset, .. } = self.progress;
        let now = context.now;
        let has_replicated = |offset: Offset| {
            written_offset >= offset
                && durable_offset >= offset.min(position.leader_offsets.requested_durable_offset)
        };
        let reached_checkpoint = self
            .lag_checkpoint
            .take_if(|(_, checkpoint_offset)| has_replicated(*checkpoint_offset));
        if !has_replicated(position.written_offset) {
            self.lag_checkpoint.get_or_insert((now, position.written_offset));
        }
        let is_within_join_lag = self.lag_checkpoint.is_none()
            || reached_checkpoint
                .is_some_and(|(started_at, _)| now < started_at + ISR_JOIN_LAG_MAX);
        let can_join_isr = |replication_session: &ReplicationSession| {
            context.shared_state.image.is_registered(self.node, replication_session.incarnation)
                && context.shared_state.image.get_broker_state(self.node) == BrokerState::Live
        };
        if is_in_isr
            || !self.session.as_ref().is_some_and(can_join_isr)
            || self.join_target.is_some_and(|join_target| {
                context.is_due_or_schedule(join_target.started_at + ISR_JOIN_TIMEOUT)
            })
        {
            self.join_target = None;
        } else if is_within_join_lag && self.join_target.is_none() {
            self.join_target = Some(IsrJoinTarget {
                started_at: now,
                start_offset: position.leader_offsets.log_start_offset,
                end_offset: position.log_end_offset,
            });
            context.shard.request_durability(context.partition_id, position.log_end_offset);
            context.is_due_or_schedule(now + ISR_JOIN_TIMEOUT);
        }
        let replica_lag_max = context.shared_state.config.replica_lag_max;
        if self.session.is_none()
            && self.tombstone_retention_incarnation.is_some()
            && context.is_due_or_schedule(self.disconnected_at + replica_lag_max)
        {
            self.tombstone_retention_incarnation = None;
        }
        let disconnect_deadline = self
            .session
            .is_none()
            .then(|| self.disconnected_at + DISCONNECTED_FOLLOWER_TIMEOUT.min(replica_lag_max));
        disconnect_deadline
            .into_iter()
            .chain(self.lag_checkpoint.map(|(started_at, _)| started_at + replica_lag_max))
            .min()
    }

    /// Returns the follower's incarnation once its durable offset and log start offset reach
    /// `join_target`.
    fn get_caught_up_incarnation(&self) -> Option<Incarnation> {
        self.join_target
            .filter(|target| {
                self.progress.durable_offset >= target.end_offset
                    && self.progress.start_offset >= target.start_offset
            })
            .and(self.session.as_ref())
            .map(|replication_session| replication_session.incarnation)
    }
}

impl LeaderState {
    pub(super) fn new(epoch: LeaderEpoch) -> Self {
        Self {
            leader_epoch: epoch,
            followers: Vec::new(),
            applied_role: None,
            applied_isr_progress: None,
            retains_tombstones: None,
            max_follower_start_offset: Offset(0),
            drain_started_at: None,
            last_report: None,
        }
    }

    pub(super) fn poll_followers<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        ReplicaSpec { partition, min_isr, .. }: &ReplicaSpec,
        position: &ReplicaPosition,
    ) {
        // Followers are only added here: removing a replica starts a new leader epoch.
        for &node in
            partition.replicas.iter().filter(|node| **node != context.shared_state.config.node)
        {
            if self.followers.iter().all(|follower| follower.node != node) {
                self.followers.push(RemoteReplica::new(node, context.now));
            }
        }
        let role = self.update_role(context, partition.successor_replica.is_some());
        if self.applied_role.replace(role) != Some(role) {
            context.shard.set_role(context.partition_id, role);
        }
        let max_offset = Offset(i64::MAX);
        let mut isr_progress = IsrProgress {
            log_start_offset: max_offset,
            written_offset: max_offset,
            durable_offset: max_offset,
            is_under_min_isr: partition.isr.len() < *min_isr,
        };
        let mut removed_replicas = Vec::new();
        let mut added_replicas = Vec::new();
        let mut has_pending_expansion = false;
        for follower in &mut self.followers {
            let is_in_isr = partition.isr.contains(&follower.node);
            let lag_deadline = follower.update_lag(context, position, is_in_isr);
            if let Some(incarnation) = follower.get_caught_up_incarnation() {
                added_replicas.push((follower.node, incarnation));
                follower.proposed_version = Some(partition.version);
            }
            let is_proposed = follower.proposed_version == Some(partition.version);
            if let Some(lag_deadline) = lag_deadline.filter(|deadline| {
                (is_in_isr || is_proposed) && context.is_due_or_schedule(*deadline)
            }) {
                removed_replicas.push(follower.node);
                isr_progress.is_under_min_isr |=
                    context.is_due_or_schedule(lag_deadline + ISR_SHRINK_TIMEOUT);
            }
            if is_in_isr || is_proposed || follower.join_target.is_some() {
                let FollowerProgress { start_offset, written_offset, durable_offset } =
                    follower.progress;
                isr_progress.log_start_offset = isr_progress.log_start_offset.min(start_offset);
                isr_progress.written_offset = isr_progress.written_offset.min(written_offset);
                isr_progress.durable_offset = isr_progress.durable_offset.min(durable_offset);
            }
            has_pending_expansion |= is_proposed;
            follower.session.iter_mut().for_each(|replication_session| {
                replication_session.poll_send(context, position, follower.progress)
            });
        }
        if self.applied_isr_progress.replace(isr_progress) != Some(isr_progress) {
            context.shard.set_isr_progress(context.partition_id, isr_progress);
        }
        self.update_tombstone_retention(context, position);
        self.advance_to_follower_start_offset(context, position);
        if has_pending_expansion || !removed_replicas.is_empty() {
            context.send_report(
                &mut self.last_report,
                PartitionReport::AlterIsr {
                    version: partition.version,
                    removed_replicas,
                    added_replicas,
                },
            );
        } else if self.drain_started_at.is_some_and(|started_at| {
            isr_progress.written_offset.min(position.high_watermark) >= position.log_end_offset
                || context.is_due_or_schedule(started_at + DRAIN_TIMEOUT)
        }) {
            context.send_report(
                &mut self.last_report,
                PartitionReport::TransferLeadership(partition.version),
            );
        }
    }

    /// Advances the log start offset to the highest start offset of any follower. A follower's
    /// start offset is higher if an earlier leader deleted records that the local log still has, as
    /// after a restore from backup.
    fn advance_to_follower_start_offset<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
    ) {
        let start_offsets = self.followers.iter().map(|follower| follower.progress.start_offset);
        let start_offset = start_offsets.max().unwrap_or_default().min(position.high_watermark);
        if start_offset
            > position.leader_offsets.log_start_offset.max(self.max_follower_start_offset)
        {
            self.max_follower_start_offset = start_offset;
            context.send_storage_request(
                StorageOperation::Untracked,
                ShardRequest::Trim(Some(start_offset)),
            );
        }
    }

    /// Retains tombstones while a follower's `written_offset` is below `durable_high_watermark`.
    /// Compaction removes records only below `durable_high_watermark`, so other followers need no
    /// retention.
    fn update_tombstone_retention<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
    ) {
        let retains_tombstones = self.followers.iter().any(|follower| {
            follower.tombstone_retention_incarnation.is_some()
                && follower.progress.written_offset < position.leader_offsets.durable_high_watermark
        });
        if self.retains_tombstones.replace(retains_tombstones) != Some(retains_tombstones) {
            context.shard.set_tombstone_retention(context.partition_id, retains_tombstones);
        }
    }

    fn update_role<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        has_successor: bool,
    ) -> ReplicaRole {
        self.drain_started_at = has_successor.then(|| self.drain_started_at.unwrap_or(context.now));
        match self.drain_started_at {
            Some(started_at)
                if !context.is_due_or_schedule(started_at + LEADERSHIP_TRANSFER_TIMEOUT) =>
            {
                ReplicaRole::Draining(self.leader_epoch)
            }
            _ => ReplicaRole::Leader(self.leader_epoch),
        }
    }

    fn find_follower_by_session(&mut self, session_key: SessionKey) -> Option<&mut RemoteReplica> {
        self.followers.iter_mut().find(|follower| {
            follower
                .session
                .as_ref()
                .is_some_and(|replication_session| replication_session.session_key == session_key)
        })
    }

    pub(super) fn handle_frame<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        spec: &ReplicaSpec,
        session_key: SessionKey,
        body: FrameBody,
    ) {
        match (body, self.find_follower_by_session(session_key)) {
            (FrameBody::OpenSession(open_request), _) => {
                if let Err(rejection) = self.open_session(context, spec, session_key, open_request)
                {
                    context.send_frame(session_key, rejection, None);
                }
            }
            (FrameBody::FollowerProgress(progress), Some(follower)) => follower.progress = progress,
            (body, Some(follower)) => {
                follower.close_session(context);
                if let FrameBody::CorruptBatches(offset) = body {
                    context.send_storage_request(
                        StorageOperation::Untracked,
                        ShardRequest::Verify(offset),
                    );
                }
            }
            (_, None) => {}
        }
    }

    fn open_session<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        spec: &ReplicaSpec,
        session_key: SessionKey,
        open_request: OpenSessionRequest,
    ) -> Result<(), FrameBody> {
        let follower = self
            .followers
            .iter_mut()
            .find(|follower| {
                follower.node == session_key.connection.node
                    && open_request.leader_epoch == self.leader_epoch
            })
            .ok_or(FrameBody::CloseSession)?;
        let position = context
            .shard
            .get_replica_position(context.partition_id)
            .map_err(|_| FrameBody::CloseSession)?;
        let (last_epoch, end_offset) = open_request.log_end;
        follower.close_session(context);
        if let Some(last_epoch) = last_epoch {
            let leader_log_end @ (local_epoch, local_end_offset) =
                context.shard.get_epoch_end(context.partition_id, last_epoch);
            if local_epoch.is_some_and(|epoch| epoch != last_epoch) || local_end_offset < end_offset
            {
                return Err(FrameBody::Diverged(leader_log_end));
            }
        }
        let is_election_candidate =
            context.shared_state.image.is_registered(follower.node, open_request.incarnation)
                && (spec.partition.is_in_sync_or_eligible(follower.node)
                    || follower.proposed_version == Some(spec.partition.version));
        let is_resuming = follower.tombstone_retention_incarnation
            == Some(open_request.incarnation)
            && last_epoch.is_some();
        let ReplicaPosition { first_segment_offset, expired_tombstone_end, .. } = position;
        let is_missing_tombstones = open_request.known_tombstone_end_offset < expired_tombstone_end
            && !is_election_candidate
            && !is_resuming;
        if end_offset < first_segment_offset
            || (last_epoch.is_none() && end_offset > first_segment_offset)
            || is_missing_tombstones
        {
            follower.tombstone_retention_incarnation = None;
            return Err(FrameBody::ResetLog(LogOrigin {
                log_start_offset: first_segment_offset,
                expired_tombstone_end,
            }));
        }
        follower.progress = open_request.progress;
        follower.session =
            Some(ReplicationSession::new(session_key, open_request.incarnation, end_offset));
        follower.tombstone_retention_incarnation = Some(open_request.incarnation);
        self.update_tombstone_retention(context, &position);
        Ok(())
    }

    /// Handles the storage `response` to a read for `session_key`. An error closes the session.
    pub(super) fn handle_read_result<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        session_key: SessionKey,
        response: Result<ShardResponse, Error>,
    ) {
        let Some(follower) = self.find_follower_by_session(session_key) else { return };
        match (
            response,
            context.shard.get_replica_position(context.partition_id),
            &mut follower.session,
        ) {
            (Ok(ShardResponse::Read(read_result)), Ok(position), Some(replication_session)) => {
                replication_session.send_records(context, position.leader_offsets, *read_result)
            }
            _ => {
                follower.close_session(context);
                context.send_frame(session_key, FrameBody::CloseSession, None);
            }
        }
    }

    /// Closes the sessions on a disconnected `connection`. If `connection` is `None`, closes all
    /// sessions and sends `CloseSession` to their followers.
    pub(super) fn close_sessions<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        connection: Option<PeerConnectionId>,
    ) {
        for follower in &mut self.followers {
            if let Some(&ReplicationSession { session_key, .. }) = follower.session.as_ref()
                && connection.is_none_or(|connection| connection == session_key.connection)
            {
                follower.close_session(context);
                if connection.is_none() {
                    context.send_frame(session_key, FrameBody::CloseSession, None);
                }
            }
        }
    }
}
