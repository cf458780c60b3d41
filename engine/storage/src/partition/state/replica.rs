//! A partition's role in a cluster, and the high watermark that the other replicas allow.
//!
//! The replication layer reports the [`IsrProgress`]. A leader's high watermark is the last write
//! boundary that every in-sync replica has written, limited by the first batch that must be durable
//! on all of them and is not yet. A replicated append is acknowledged only once the high watermark
//! has passed it.
//!
//! The *durable high watermark* is a boundary at or below the high watermark that is durable on
//! every in-sync replica. A follower's high watermark follows its leader's durable high watermark.

use std::collections::VecDeque;

use super::waiters::AppendWaiter;
use crate::error::{Error, ReplicationError};
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset};
use crate::partition::context::ShardContext;
use crate::request::{Ack, RequestId};

/// The length of `write_ends` at which every second entry is dropped.
const WRITE_END_COUNT_MAX: usize = 4096;

/// The role of a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRole {
    /// A replica that rejects client requests, and appends the leader's batches.
    Follower,
    /// A replica that serves client requests in the given leader epoch.
    Leader(LeaderEpoch),
    /// A leader that rejects appends, so that the next leader can replicate up to the log end
    /// offset.
    Draining(LeaderEpoch),
}

/// The minimum of each offset over the other replicas that a leader must wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IsrProgress {
    /// The lowest checkpointed log start offset among the in-sync followers.
    pub log_start_offset: Offset,
    /// The lowest offset up to which an in-sync follower has written its log.
    pub written_offset: Offset,
    /// The lowest offset up to which an in-sync follower's log is durable.
    pub durable_offset: Offset,
    /// Whether the ISR is smaller than `min.insync.replicas`. If so, the high watermark does not
    /// advance, and replicated appends fail.
    pub is_under_min_isr: bool,
}

/// The offsets that a leader sends to its followers, with or without batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct LeaderOffsets {
    /// The leader's log start offset.
    pub log_start_offset: Offset,
    /// The offset before which every record is below the high watermark and durable on the whole
    /// ISR.
    pub durable_high_watermark: Offset,
    /// The highest offset up to which a request has required the log to be durable.
    pub requested_durable_offset: Offset,
}

/// A snapshot of the offsets of a replica's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaPosition {
    /// The base offset of the first segment.
    pub first_segment_offset: Offset,
    /// The log start offset in the stored checkpoint.
    pub checkpointed_start_offset: Offset,
    /// The base offset of the next batch.
    pub log_end_offset: Offset,
    /// The leader epoch of the last batch. `None` if the log has never had a batch.
    pub last_epoch: Option<LeaderEpoch>,
    /// The offset after the last record in the page cache.
    pub written_offset: Offset,
    /// The offset after the last record that survives a power loss.
    pub durable_offset: Offset,
    /// The offset after the last record that consumers can read.
    pub high_watermark: Offset,
    /// The offset after the last tombstone or transaction marker that compaction has removed,
    /// locally or on the leader that the log was replicated from. A follower with a lower log end
    /// offset would never receive the removed record.
    pub expired_tombstone_end: Offset,
    /// The offsets to send to the followers, if this replica is the leader.
    pub leader_offsets: LeaderOffsets,
}

/// A change of `ReplicaRole` between follower and leader.
pub(crate) enum RoleTransition {
    BecameFollower,
    BecameLeader,
}

pub(crate) struct ReplicaState<T> {
    role: ReplicaRole,
    isr_progress: IsrProgress,
    /// The end of each write above the high watermark, which advances only to these boundaries.
    write_ends: VecDeque<LogOffsetMetadata>,
    /// An earlier high watermark, which becomes the durable high watermark once the ISR has synced
    /// up to that boundary.
    pending_durable_high_watermark: LogOffsetMetadata,
    requested_durable_offset: Offset,
    /// The log end offset when this replica became the leader. A previous leader may have
    /// acknowledged any record before this offset.
    epoch_start_offset: Offset,
    /// The replicated appends that wait for the ISR, each with its `Ack` level.
    waiters: VecDeque<(AppendWaiter<T>, Ack)>,
    /// The replica position that was last reported to the replication layer. `None` if the replica
    /// had failed.
    last_reported_position: Option<ReplicaPosition>,
}

impl<T: RequestId> ReplicaState<T> {
    /// Creates a follower whose log is written up to `log_end`.
    pub(crate) fn new(
        durable_high_watermark: LogOffsetMetadata,
        log_end: LogOffsetMetadata,
    ) -> Self {
        Self {
            role: ReplicaRole::Follower,
            isr_progress: IsrProgress::default(),
            write_ends: [log_end].into(),
            pending_durable_high_watermark: durable_high_watermark,
            requested_durable_offset: Offset(0),
            epoch_start_offset: Offset(0),
            waiters: VecDeque::new(),
            last_reported_position: Some(ReplicaPosition::default()),
        }
    }

    pub(crate) fn is_follower(&self) -> bool {
        self.role == ReplicaRole::Follower
    }

    pub(crate) fn get_isr_progress(&self) -> &IsrProgress {
        &self.isr_progress
    }

    pub(crate) fn get_requested_durable_offset(&self) -> Offset {
        self.requested_durable_offset
    }

    /// Returns whether `high_watermark` has reached `epoch_start_offset`, so that no previous
    /// leader can have exposed a higher high watermark.
    pub(crate) fn is_caught_up(&self, high_watermark: Offset) -> bool {
        high_watermark >= self.epoch_start_offset
    }

    /// Checks that `role` is `Leader` and, if `is_replicated` is true, that
    /// `isr_progress.is_under_min_isr` is false.
    #[inline]
    pub(crate) fn check_leader(&self, is_replicated: bool) -> Result<(), ReplicationError> {
        match self.role {
            ReplicaRole::Follower | ReplicaRole::Draining(_) => Err(ReplicationError::NotLeader),
            _ if is_replicated && self.isr_progress.is_under_min_isr => {
                Err(ReplicationError::TooFewReplicas)
            }
            ReplicaRole::Leader(_) => Ok(()),
        }
    }

    /// Sets `role`. On a change between follower and leader, resets `isr_progress` and returns the
    /// transition.
    pub(crate) fn set_role(
        &mut self,
        role: ReplicaRole,
        log_end_offset: Offset,
    ) -> Option<RoleTransition> {
        let was_follower = self.is_follower();
        self.role = role;
        if self.is_follower() == was_follower {
            return None;
        }
        self.isr_progress = IsrProgress::default();
        self.epoch_start_offset = if was_follower { log_end_offset } else { Offset(0) };
        self.requested_durable_offset = self.epoch_start_offset;
        Some(if was_follower {
            RoleTransition::BecameLeader
        } else {
            RoleTransition::BecameFollower
        })
    }

    /// Sets `isr_progress`. If `is_under_min_isr` is true, fails the appends in `waiters`.
    pub(crate) fn set_isr_progress(
        &mut self,
        context: &mut ShardContext<T>,
        isr_progress: IsrProgress,
    ) {
        self.isr_progress = isr_progress;
        if isr_progress.is_under_min_isr {
            self.fail_waiters(context, &ReplicationError::TooFewAfterAppend.into());
        }
    }

    pub(crate) fn request_durability(&mut self, end_offset: Offset) {
        self.requested_durable_offset = self.requested_durable_offset.max(end_offset);
    }

    pub(crate) fn record_write_end(&mut self, write_end: LogOffsetMetadata) {
        if self.write_ends.len() >= WRITE_END_COUNT_MAX {
            self.write_ends = self.write_ends.iter().step_by(2).copied().collect();
        }
        self.write_ends.push_back(write_end);
    }

    /// Returns whether the ISR satisfies `min.insync.replicas`, and `isr_durable_offset` has
    /// reached `epoch_start_offset`.
    pub(crate) fn can_advance_high_watermark(&self, isr_durable_offset: Offset) -> bool {
        !self.isr_progress.is_under_min_isr && isr_durable_offset >= self.epoch_start_offset
    }

    /// Returns `high_watermark` advanced to the last boundary that the ISR has written, and at most
    /// to `local_visible_end`.
    pub(crate) fn advance_high_watermark(
        &mut self,
        mut high_watermark: LogOffsetMetadata,
        local_visible_end: LogOffsetMetadata,
    ) -> LogOffsetMetadata {
        let offset_limit = local_visible_end.offset.min(self.isr_progress.written_offset);
        while let Some(end) = self.write_ends.pop_front_if(|end| end.offset <= offset_limit) {
            high_watermark = high_watermark.max(end);
        }
        if local_visible_end.offset == offset_limit {
            high_watermark = high_watermark.max(local_visible_end);
        }
        high_watermark
    }

    /// Returns the new durable high watermark: the first of `high_watermark` and
    /// `pending_durable_high_watermark` that is at or below `isr_durable_offset`, if any.
    pub(crate) fn advance_durable_high_watermark(
        &mut self,
        high_watermark: LogOffsetMetadata,
        isr_durable_offset: Offset,
    ) -> Option<LogOffsetMetadata> {
        let durable_high_watermark = [high_watermark, self.pending_durable_high_watermark]
            .into_iter()
            .find(|candidate_boundary| candidate_boundary.offset <= isr_durable_offset)?;
        self.pending_durable_high_watermark = high_watermark;
        Some(durable_high_watermark)
    }

    #[inline]
    pub(crate) fn add_waiter(&mut self, waiter: AppendWaiter<T>, ack: Ack) {
        self.waiters.push_back((waiter, ack));
    }

    /// Acknowledges the leading waiters that are below `high_watermark` and, for [`Ack::Durable`],
    /// below `isr_durable_offset`.
    pub(crate) fn complete_waiters(
        &mut self,
        context: &mut ShardContext<T>,
        high_watermark: Offset,
        isr_durable_offset: Offset,
        log_start_offset: Offset,
    ) {
        while let Some((waiter, _)) = self.waiters.pop_front_if(|(waiter, ack)| {
            let end_offset = waiter.get_end_offset();
            end_offset <= high_watermark
                && (*ack == Ack::Written || end_offset <= isr_durable_offset)
        }) {
            waiter.send_acknowledgment(context, log_start_offset);
        }
    }

    pub(crate) fn fail_waiters(&mut self, context: &mut ShardContext<T>, error: &Error) {
        self.waiters.drain(..).for_each(|(waiter, _)| waiter.send_error(context, error));
    }

    /// Stores `position` in `last_reported_position`, and returns whether the value changed.
    pub(crate) fn record_position(&mut self, position: Option<ReplicaPosition>) -> bool {
        std::mem::replace(&mut self.last_reported_position, position) != position
    }
}
