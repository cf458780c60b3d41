//! The operations of a partition in a cluster: role changes, the replicated high watermark, and a
//! follower's appends.
//!
//! A follower validates its leader's batches and stores them unchanged. It rolls its own segments,
//! so the segment boundaries of two replicas can differ.

use bytes::Bytes;

use super::Partition;
use super::context::ShardContext;
use super::state::replica::{
    IsrProgress, LeaderOffsets, ReplicaPosition, ReplicaRole, RoleTransition,
};
use crate::batch::{self, BatchHeader, TransactionMarker};
use crate::error::{Error, ReplicationError};
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset};
use crate::log::LogState;
use crate::request::RequestId;

impl<T: RequestId> Partition<T> {
    pub(super) fn is_follower(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| replica.is_follower())
    }

    /// Checks that the `ReplicaRole` allows an append and, if `is_replicated` is true, that the ISR
    /// satisfies `min.insync.replicas`.
    #[inline]
    pub(super) fn check_leader(&self, is_replicated: bool) -> Result<(), ReplicationError> {
        self.replica.as_ref().map_or(Ok(()), |replica| replica.check_leader(is_replicated))
    }

    /// Returns the offset up to which the log is durable locally and on every in-sync replica.
    pub(super) fn get_isr_durable_offset(&self) -> Offset {
        let local_offset = self.durability.get_durable_offset();
        match &self.replica {
            Some(replica) => local_offset.min(replica.get_isr_progress().durable_offset),
            None => local_offset,
        }
    }

    pub(super) fn get_follower_lag(&self) -> Option<i64> {
        let leader_replica = self.replica.as_ref().filter(|replica| !replica.is_follower())?;
        let written_offset = self.appends.get_written_end().offset;
        Some((written_offset.0 - leader_replica.get_isr_progress().written_offset.0).max(0))
    }

    /// Requests an immediate sync of a replica's log up to `end_offset`, locally and on its
    /// followers.
    pub(crate) fn request_durability(&mut self, end_offset: Offset) {
        let Some(replica) = &mut self.replica else { return };
        replica.request_durability(end_offset);
        self.durability.request_durability(end_offset.min(self.log.get_end_boundary().offset));
    }

    pub(crate) fn set_tombstone_retention(&mut self, retains_tombstones: bool) {
        self.compactor.set_tombstone_retention(retains_tombstones);
    }

    pub(crate) fn set_role(&mut self, context: &mut ShardContext<T>, role: ReplicaRole) {
        let log_end_offset = self.log.get_end_boundary().offset;
        let Some(replica) = &mut self.replica else { return };
        if let ReplicaRole::Leader(epoch) | ReplicaRole::Draining(epoch) = role {
            self.spec.leader_epoch = epoch;
        }
        match replica.set_role(role, log_end_offset) {
            Some(RoleTransition::BecameFollower) => {
                let error = ReplicationError::NotLeader.into();
                self.fail_waiters(context, &error);
                self.read_state.fail_delayed_reads(context, &error);
                self.checkpointer.fail_trims(context, &error);
                self.durability.clear_visibility_barriers();
                self.compactor.set_tombstone_retention(false);
                self.durability.request_sync();
            }
            Some(RoleTransition::BecameLeader) => self.request_durability(log_end_offset),
            None => {}
        }
    }

    pub(crate) fn set_isr_progress(
        &mut self,
        context: &mut ShardContext<T>,
        isr_progress: IsrProgress,
    ) {
        let Some(replica) = &mut self.replica else { return };
        replica.set_isr_progress(context, isr_progress);
        if self.health.can_modify_files() {
            self.advance_high_watermark(context);
            self.complete_trims(context);
        }
    }

    /// Returns the new high watermark, acknowledges the appends below that watermark, and advances
    /// the durable high watermark.
    pub(super) fn advance_replicated_high_watermark(
        &mut self,
        context: &mut ShardContext<T>,
    ) -> LogOffsetMetadata {
        let durable_offset = self.get_isr_durable_offset();
        let mut high_watermark = self.high_watermark;
        let Some(replica) = &mut self.replica else { return high_watermark };
        if replica.can_advance_high_watermark(durable_offset) {
            let written_end = self.appends.get_written_end();
            let visible_end = self.durability.advance_visible_end(durable_offset, written_end);
            high_watermark = replica.advance_high_watermark(high_watermark, visible_end);
        }
        let log_start_offset = self.log.start_offset;
        replica.complete_waiters(context, high_watermark.offset, durable_offset, log_start_offset);
        let durable_high_watermark =
            replica.advance_durable_high_watermark(high_watermark, durable_offset);
        if durable_high_watermark > self.log.durable_high_watermark {
            self.log.durable_high_watermark = durable_high_watermark;
            self.checkpointer.schedule_checkpoint(context, self.spec.id, 0);
        }
        high_watermark
    }

    pub(crate) fn get_replica_position(&self) -> Result<ReplicaPosition, Error> {
        self.health.check_not_failed()?;
        let requested_durable_offset = self
            .replica
            .as_ref()
            .map_or(Offset(0), |replica| replica.get_requested_durable_offset());
        Ok(ReplicaPosition {
            first_segment_offset: self.log.segments[0].base_offset,
            checkpointed_start_offset: self.checkpointer.get_stored_bounds().log_start_offset,
            log_end_offset: self.log.get_end_boundary().offset,
            last_epoch: self.log.epochs.get_latest_epoch(),
            written_offset: self.appends.get_written_end().offset,
            durable_offset: self.durability.get_durable_offset(),
            high_watermark: self.high_watermark.offset,
            expired_tombstone_end: self.log.expired_tombstone_end.unwrap_or_default(),
            leader_offsets: LeaderOffsets {
                log_start_offset: self.log.start_offset,
                durable_high_watermark: self.log.durable_high_watermark.unwrap_or_default().offset,
                requested_durable_offset,
            },
        })
    }

    /// Returns the latest leader epoch at or before `epoch` that has batches, and the end offset of
    /// that leader epoch.
    pub(crate) fn get_epoch_end(&self, epoch: LeaderEpoch) -> (Option<LeaderEpoch>, Offset) {
        let (floor_epoch, next_epoch_start) = self.log.epochs.find_epoch_end(epoch);
        (floor_epoch, next_epoch_start.unwrap_or(self.log.get_end_boundary().offset))
    }

    /// Returns the leader epochs of the batches from `offset` on, each with its start offset.
    pub(crate) fn list_epochs_from(&self, offset: Offset) -> &[(LeaderEpoch, Offset)] {
        self.log.epochs.list_entries_from(offset)
    }

    /// Adds the partition to `context.changed_replicas` if its `ReplicaPosition` has changed.
    #[inline]
    pub(super) fn report_position_change(&mut self, context: &mut ShardContext<T>) {
        if self.replica.is_some() {
            let replica_position = self.get_replica_position().ok();
            if self
                .replica
                .as_mut()
                .is_some_and(|replica| replica.record_position(replica_position))
            {
                context.changed_replicas.push(self.spec.id);
            }
        }
    }

    /// Appends `batches`, which end at `end_offset`, from the leader of `epoch`. The local log must
    /// be a prefix of the leader's log.
    pub(crate) fn append_as_follower(
        &mut self,
        context: &mut ShardContext<T>,
        batches: Bytes,
        end_offset: Offset,
        epoch: LeaderEpoch,
        leader_offsets: LeaderOffsets,
    ) -> Result<(), Error> {
        let log_end_offset = self.get_next_offset()?;
        if !batches.is_empty() {
            context.check_accepts_appends(self.spec.config.uses_reserve)?;
            validate_leader_batches(&self.log, &batches, end_offset, epoch)
                .map_err(|reason| Error::Corrupt(reason.into()))?;
            context.disk_space_monitor.record_append(batches.len() as u64);
            self.stage_leader_batches(batches, context.now.unix_ms);
        } else if log_end_offset < end_offset && end_offset < log_end_offset.plus(i32::MAX) {
            // A repair has left an offset gap at the end of the leader's log.
            let latest_epoch = self.log.epochs.get_latest_epoch().unwrap_or_default();
            let filler_batch = batch::build_empty_batch(log_end_offset..end_offset, latest_epoch);
            self.stage_leader_batches(filler_batch.into(), context.now.unix_ms);
        }
        self.request_durability(leader_offsets.requested_durable_offset);
        let leader_progress = IsrProgress {
            written_offset: leader_offsets.durable_high_watermark,
            durable_offset: leader_offsets.durable_high_watermark,
            ..IsrProgress::default()
        };
        self.set_isr_progress(context, leader_progress);
        if !self.exclusive.is_swapping() {
            let written_offset = self.appends.get_written_end().offset;
            self.advance_start_offset(leader_offsets.log_start_offset.min(written_offset));
        }
        Ok(())
    }

    fn stage_leader_batches(&mut self, mut bytes: Bytes, now_ms: i64) {
        let first_header = BatchHeader::parse(&bytes).expect("the batches have been validated");
        let log_end_offset = self.log.get_end_boundary().offset;
        if first_header.base_offset != log_end_offset {
            // Either a repair has left an offset gap, or the leader's compaction has extended a
            // batch of the local log over later offsets. An empty batch fills the missing offsets.
            let overlaps_log_end = first_header.base_offset < log_end_offset;
            let filler_end_offset =
                if overlaps_log_end { first_header.end_offset() } else { first_header.base_offset };
            let filler_offsets = log_end_offset..filler_end_offset;
            let filler_batch = batch::build_empty_batch(filler_offsets, first_header.leader_epoch);
            self.stage_leader_batches(filler_batch.into(), now_ms);
            bytes = bytes.slice(if overlaps_log_end { first_header.size() } else { 0 }..);
        }
        let mut extent_start = self.log.get_end_boundary();
        let mut staged_length = 0;
        for (position, header) in iter_batches(&bytes) {
            if self.log.get_active_segment().should_roll(&header, &self.spec.config, now_ms) {
                if position > staged_length {
                    let extent_bytes = bytes.slice(staged_length..position);
                    self.appends.stage_batches(
                        extent_start,
                        self.log.get_end_boundary(),
                        extent_bytes,
                    );
                }
                self.roll_segment();
                extent_start = self.log.get_end_boundary();
                staged_length = position;
            }
            let marker = TransactionMarker::from_batch(&header, &bytes[position..]);
            self.log.apply_batch(&header, marker, now_ms);
        }
        if bytes.len() > staged_length {
            let extent_bytes = bytes.slice(staged_length..);
            self.appends.stage_batches(extent_start, self.log.get_end_boundary(), extent_bytes);
        }
    }
}

/// Yields the position and header of each batch in `bytes`, up to the first malformed or incomplete
/// batch.
fn iter_batches(bytes: &[u8]) -> impl Iterator<Item = (usize, BatchHeader)> {
    let parse_header_at = |position: usize| {
        let header = BatchHeader::parse(&bytes[position..])
            .filter(|header| header.is_well_formed() && header.size() <= bytes.len() - position);
        Some((position, header?))
    };
    std::iter::successors(parse_header_at(0), move |(position, header)| {
        parse_header_at(position + header.size())
    })
}

/// Checks that `bytes` are valid batches that continue `log` up to `end_offset`. The checksum does
/// not cover base offsets and leader epochs, so both fields are checked for continuity.
fn validate_leader_batches(
    log: &LogState,
    bytes: &[u8],
    end_offset: Offset,
    epoch: LeaderEpoch,
) -> Result<(), &'static str> {
    let log_end_offset = log.get_end_boundary().offset;
    let mut latest_epoch = log.epochs.get_latest_epoch().unwrap_or_default();
    let mut validated_length = 0;
    let mut next_offset = None;
    for (position, header) in iter_batches(bytes) {
        let is_contiguous = match next_offset {
            Some(next_offset) => header.base_offset == next_offset,
            None => {
                header.end_offset() > log_end_offset
                    && header.base_offset < log_end_offset.plus(i32::MAX)
            }
        };
        if !header.has_valid_checksum(&bytes[position..position + header.size()]) {
            return Err("a batch's checksum does not match");
        } else if !is_contiguous || !(latest_epoch..=epoch).contains(&header.leader_epoch) {
            return Err("a batch's offset or leader epoch is out of order");
        }
        validated_length = position + header.size();
        next_offset = Some(header.end_offset());
        latest_epoch = header.leader_epoch;
    }
    if validated_length == bytes.len() && next_offset == Some(end_offset) {
        Ok(())
    } else {
        Err("a batch's header is not valid")
    }
}
