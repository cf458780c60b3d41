//! Reconciles one replica's log files and role with the metadata image.
//!
//! The files are deleted only if the partition is no longer assigned to this node, or while another
//! node leads and no election depends on them. Corrupt files are retained until their replacement
//! is in sync, since the leader's log may be corrupt too. Records known to be committed are
//! truncated only after an unclean election.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use uringlog_storage::raw::{
    LeaderEpoch, LogOrigin, PartitionSpec, ReplicaPosition, ReplicaRole, RequestId, ShardRequest,
    ShardResponse,
};
use uringlog_storage::{Error, Offset};

use super::ReplicaSpec;
use super::context::{ReplicaContext, StorageOperation};
use super::follower::{FollowerState, Truncation};
use super::leader::LeaderState;
use super::messages::{FrameBody, PeerConnectionId, SessionKey};
use crate::controller::{LogReport, PartitionReport};
use crate::image::get_owner_core;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The interval at which a replica retries `try_claim_path` while a deleted topic of the same name
/// still owns the log directory.
const PATH_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LogFileState {
    /// The log does not exist, and must be created with the contained `LogOrigin`.
    Missing(LogOrigin),
    /// A create, truncate or remove request is in flight.
    Updating,
    Online,
    /// Corruption was detected or a write failed. The field is the leader epoch of the failure.
    Failed(LeaderEpoch),
}

enum RoleState {
    None,
    Leader(LeaderState),
    Follower(FollowerState),
}

pub(super) struct Replica {
    pub(super) path: Arc<Path>,
    pub(super) file_state: LogFileState,
    /// The replica's desired state, or `None` if the replica must be deleted.
    pub(super) spec: Option<ReplicaSpec>,
    role: RoleState,
    /// The `LogOrigin` with which the log is recreated after its removal.
    next_origin: LogOrigin,
    /// Whether the current process or an earlier process may have retained corrupt files of this
    /// replica.
    may_have_retained_files: bool,
    /// The time at which a failed create, truncate or remove request is retried.
    retry_at: Option<Duration>,
    last_report: Option<(PartitionReport, Duration)>,
    pub(super) next_deadline: Option<Duration>,
    pub(super) is_queued: bool,
}

impl Replica {
    pub(super) fn new(path: Arc<Path>, file_state: LogFileState) -> Self {
        Self {
            path,
            file_state,
            spec: None,
            role: RoleState::None,
            next_origin: LogOrigin::default(),
            may_have_retained_files: true,
            retry_at: None,
            last_report: None,
            next_deadline: None,
            is_queued: false,
        }
    }

    pub(super) fn is_leader(&self) -> bool {
        matches!(self.role, RoleState::Leader(_))
    }

    /// Performs the next state transition that reconciles `file_state` and `role` with `spec`.
    /// `try_claim_path` reserves the log directory, and returns false if another replica owns the
    /// directory.
    pub(super) fn reconcile_log<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        mut try_claim_path: impl FnMut(&Arc<Path>) -> bool,
    ) {
        let local_node = context.shared_state.config.node;
        self.discard_retained_files(context);
        let Some(ReplicaSpec { partition, log_config, .. }) = &self.spec else {
            return if matches!(self.file_state, LogFileState::Online | LogFileState::Failed(_)) {
                self.remove_log(context, LogOrigin::default())
            };
        };
        match self.file_state {
            LogFileState::Updating => {}
            LogFileState::Missing(_) if partition.leader.is_none() && !partition.is_new() => {
                context.send_report(
                    &mut self.last_report,
                    PartitionReport::LogState(partition.leader_epoch, None),
                )
            }
            LogFileState::Missing(_)
                if self.retry_at.is_some_and(|retry_at| !context.is_due_or_schedule(retry_at)) => {}
            LogFileState::Missing(_) if !try_claim_path(&self.path) => {
                _ = context.is_due_or_schedule(context.now + PATH_POLL_INTERVAL)
            }
            LogFileState::Missing(origin) => {
                let partition_spec = PartitionSpec {
                    id: context.partition_id,
                    path: self.path.clone(),
                    config: log_config.clone(),
                    leader_epoch: partition.leader_epoch,
                };
                self.file_state = LogFileState::Updating;
                self.next_origin = origin;
                context.send_storage_request(
                    StorageOperation::CreateLog,
                    ShardRequest::CreateReplica(Box::new(partition_spec), origin),
                );
            }
            LogFileState::Online => {
                match context.shard.get_replica_position(context.partition_id) {
                    Ok(position) => self.apply_role(context, &position),
                    Err(_) => {
                        self.file_state = LogFileState::Failed(partition.leader_epoch);
                        self.resign_role(context, None);
                        self.reconcile_log(context, try_claim_path);
                    }
                }
            }
            // If `epoch` is still the current leader epoch, the leader may have a pending proposal
            // to add this replica to the ISR.
            LogFileState::Failed(epoch)
                if partition.is_in_sync_or_eligible(local_node)
                    || (partition.last_known_elr.contains(&local_node)
                        && (partition.last_known_elr.len() > 1 || partition.leader.is_some()))
                    || (partition.leader.is_some() && epoch == partition.leader_epoch) =>
            {
                context.send_report(
                    &mut self.last_report,
                    PartitionReport::ReplicaFailed(partition.leader_epoch),
                );
            }
            LogFileState::Failed(_) if partition.leader.is_some() || partition.is_new() => {
                tracing::warn!(
                    "{} is corrupt or has failed, and is copied again from its leader",
                    self.path.display()
                );
                context.shard.retain_files(context.partition_id);
                self.may_have_retained_files = true;
                self.remove_log(context, LogOrigin::default());
            }
            LogFileState::Failed(_) => {}
        }
    }

    /// Deletes retained corrupt files once their replacement is in the ISR, or the partition is no
    /// longer assigned to this node.
    fn discard_retained_files<T: RequestId>(&mut self, context: &mut ReplicaContext<'_, T>) {
        let local_node = context.shared_state.config.node;
        let can_discard_retained_files =
            self.spec.as_ref().is_none_or(|ReplicaSpec { partition, .. }| {
                self.file_state == LogFileState::Online && partition.isr.contains(&local_node)
            });
        if can_discard_retained_files
            && self.file_state != LogFileState::Updating
            && std::mem::take(&mut self.may_have_retained_files)
        {
            context.shard.delete_retained_files(context.partition_id, &self.path);
        }
    }

    fn apply_role<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
    ) {
        let Some(ReplicaSpec { partition, .. }) = &self.spec else { return };
        let leader = partition.leader;
        let leader_epoch = partition.leader_epoch;
        let local_node = context.shared_state.config.node;
        match &self.role {
            RoleState::Leader(LeaderState { leader_epoch: role_epoch, .. })
            | RoleState::Follower(FollowerState { leader_epoch: role_epoch, .. })
                if *role_epoch != leader_epoch =>
            {
                self.resign_role(context, (leader == Some(local_node)).then_some(leader_epoch))
            }
            _ => {}
        }
        let Some(spec) = &self.spec else { return };
        if let (RoleState::None, Some(node)) = (&self.role, leader) {
            let core_count = context
                .shared_state
                .image
                .brokers
                .get(&node)
                .map_or(1, |broker| broker.registration.core_count);
            let leader_core_index = get_owner_core(
                &context.shared_state.image.topics[&context.partition_id.topic].record.name,
                context.partition_id.index,
                core_count.into(),
            ) as u16;
            self.role = if node == local_node {
                RoleState::Leader(LeaderState::new(leader_epoch))
            } else {
                RoleState::Follower(FollowerState::new(
                    leader_epoch,
                    PeerConnectionId {
                        node,
                        remote_core_index: leader_core_index,
                        is_outbound: true,
                    },
                ))
            };
        }
        match &mut self.role {
            RoleState::Leader(leader) => leader.poll_followers(context, spec, position),
            RoleState::Follower(_)
                if self.retry_at.is_some_and(|retry_at| !context.is_due_or_schedule(retry_at)) => {}
            RoleState::Follower(follower) => follower.poll_session(context, position),
            RoleState::None => {
                let committed_offset = position.leader_offsets.durable_high_watermark;
                let epoch_starts = context
                    .shard
                    .list_epochs_from(context.partition_id, committed_offset.plus(-1))
                    .into();
                let log_report = LogReport {
                    start_offset: position.leader_offsets.log_start_offset,
                    end_offset: position.log_end_offset,
                    committed_offset,
                    epoch_starts,
                };
                context.send_report(
                    &mut self.last_report,
                    PartitionReport::LogState(leader_epoch, Some(log_report)),
                );
            }
        }
    }

    /// Resets `role` to `RoleState::None`. A leader keeps its pending client requests if
    /// `next_epoch`, the next epoch that this node leads, equals `leader_epoch + 1`.
    pub(super) fn resign_role<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        next_epoch: Option<LeaderEpoch>,
    ) {
        match std::mem::replace(&mut self.role, RoleState::None) {
            RoleState::Leader(mut leader) => {
                leader.close_sessions(context, None);
                if next_epoch != Some(LeaderEpoch(leader.leader_epoch.0 + 1)) {
                    context.shard.set_role(context.partition_id, ReplicaRole::Follower);
                }
            }
            RoleState::Follower(mut follower) => {
                follower.close_session(context, Some(FrameBody::CloseSession))
            }
            RoleState::None => {}
        }
    }

    fn remove_log<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        next_origin: LogOrigin,
    ) {
        self.resign_role(context, None);
        self.file_state = LogFileState::Updating;
        self.next_origin = next_origin;
        context.send_storage_request(StorageOperation::RemoveLog, ShardRequest::Remove);
    }

    /// Removes the records at or after `end_offset`, which the leader's log does not contain.
    fn truncate_log<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        end_offset: Offset,
        position: &ReplicaPosition,
    ) {
        let Some(ReplicaSpec { partition, log_config, .. }) = &self.spec else { return };
        let image = &context.shared_state.image;
        let committed_offset = position.leader_offsets.durable_high_watermark;
        let removes_committed_records =
            end_offset.max(position.leader_offsets.log_start_offset) < committed_offset;
        let may_remove_committed_records = image
            .get_election_history(context.partition_id)
            .has_unclean_election_after(position.last_epoch)
            || image
                .get_replication_config()
                .with_overrides(&image.topics[&context.partition_id.topic].record.settings)
                .allows_unclean_election;
        if removes_committed_records && !may_remove_committed_records {
            let report = PartitionReport::LeaderIncomplete(partition.leader_epoch);
            if self.last_report.as_ref().is_none_or(|(sent_report, _)| *sent_report != report) {
                tracing::error!(
                    "{} has committed records at offsets {end_offset} to {committed_offset} that the leader of epoch {} \
                     lacks, and keeps them. If no other leader is elected, delete that directory or set \
                     unclean.leader.election.enable=true on the topic to discard them",
                    self.path.display(),
                    partition.leader_epoch.0
                );
            }
            context.send_report(&mut self.last_report, report);
        } else if end_offset < position.leader_offsets.log_start_offset
            || (removes_committed_records && log_config.is_compacted())
        {
            // Compaction may have removed the earlier values of the truncated records' keys, so the
            // log is recreated.
            self.remove_log(context, LogOrigin::default());
        } else {
            tracing::info!(
                "{} is truncated from offset {} to {end_offset}, where it diverges from its leader's log",
                self.path.display(),
                position.log_end_offset
            );
            self.file_state = LogFileState::Updating;
            context.send_storage_request(
                StorageOperation::TruncateLog,
                ShardRequest::Truncate(end_offset),
            );
        }
    }

    pub(super) fn handle_frame<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        session_key: SessionKey,
        body: FrameBody,
        batches: Bytes,
    ) {
        match (&mut self.role, &self.spec) {
            (RoleState::Leader(leader), Some(spec)) if !session_key.connection.is_outbound => {
                leader.handle_frame(context, spec, session_key, body)
            }
            (RoleState::Follower(follower), _) if session_key.connection.is_outbound => {
                match (
                    follower.handle_frame(context, session_key, body, batches),
                    context.shard.get_replica_position(context.partition_id),
                ) {
                    (Some(Truncation::ToOffset(end_offset)), Ok(position)) => {
                        self.truncate_log(context, end_offset, &position)
                    }
                    (Some(Truncation::Full(origin)), Ok(position)) => {
                        if position.last_epoch.is_some() {
                            tracing::info!(
                                "{} is copied again: its log ends at offset {}, and its leader's starts at \
                                 offset {} and has no expired tombstones or markers below offset {}",
                                self.path.display(),
                                position.log_end_offset,
                                origin.log_start_offset,
                                origin.expired_tombstone_end
                            );
                        }
                        self.remove_log(context, origin);
                    }
                    _ => {}
                }
            }
            _ if matches!(body, FrameBody::OpenSession(_)) => {
                context.send_frame(session_key, FrameBody::CloseSession, None)
            }
            _ => {}
        }
    }

    pub(super) fn handle_disconnect<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        connection: PeerConnectionId,
    ) {
        match &mut self.role {
            RoleState::Leader(leader) => leader.close_sessions(context, Some(connection)),
            RoleState::Follower(follower) if follower.connection == connection => {
                follower.close_session(context, None)
            }
            _ => {}
        }
    }

    pub(super) fn handle_storage_response<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        operation: StorageOperation,
        response: Result<ShardResponse, Error>,
    ) {
        self.file_state = match (operation, &response, &mut self.role) {
            (StorageOperation::ReadRecords(session_key), _, RoleState::Leader(leader)) => {
                return leader.handle_read_result(context, session_key, response);
            }
            (StorageOperation::ReadRecords(..) | StorageOperation::Untracked, ..) => return,
            (StorageOperation::CreateLog, Err(_), _) | (StorageOperation::RemoveLog, ..) => {
                LogFileState::Missing(self.next_origin)
            }
            (StorageOperation::CreateLog | StorageOperation::TruncateLog, ..) => {
                LogFileState::Online
            }
        };
        if let (Err(error), None) = (&response, self.retry_at) {
            tracing::warn!(
                "cannot create, truncate or remove replica {}, and will retry: {error}",
                self.path.display()
            );
        }
        self.retry_at = response.is_err().then_some(context.now + RETRY_INTERVAL);
        // The topic's `LogConfig` in `spec` may have changed while the storage request was in
        // flight.
        if let (LogFileState::Online, Some(spec)) = (self.file_state, &self.spec) {
            context.send_storage_request(
                StorageOperation::Untracked,
                ShardRequest::Configure(spec.log_config.clone()),
            );
        }
    }
}
