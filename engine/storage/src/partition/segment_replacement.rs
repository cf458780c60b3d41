//! Compaction and truncation, which replace the segments of a partition while it is served.
//!
//! Compaction and truncation write new files and rename them over the old files, so a read in
//! flight is unaffected. During a compaction swap no checkpoint is stored, the log start offset is
//! fixed, and reads of the swapped segments wait. A truncation defers every request, and starts
//! once the log is fully synced and checkpointed.

use std::io;

use uringlog_io::Disk;

use super::context::{PartitionEvent, ShardContext};
use super::state::append_queue::AppendQueue;
use super::state::checkpointer::Checkpointer;
use super::state::compactor::{
    CleanableRange, CompactionAction, CompactionStep, Compactor, RewrittenSegmentGroup,
};
use super::state::durability::DurabilityState;
use super::state::health::PartitionHealth;
use super::state::truncation::PendingTruncation;
use super::{Partition, create_replica_state};
use crate::error::Error;
use crate::ids::Offset;
use crate::log::LogState;
use crate::log::scan::ScanError;
use crate::log::swap::SwapError;
use crate::log::truncate::{self, TruncationResult};
use crate::request::{FetchIsolation, RequestId, ShardRequest, ShardResponse};

impl<T: RequestId> Partition<T> {
    /// Returns whether a compaction swap or a truncation is replacing segment files. The files must
    /// not be read until the job completes.
    pub(crate) fn is_replacing_segments(&self) -> bool {
        self.exclusive.is_truncating() || self.exclusive.is_swapping()
    }

    /// Requests a compaction pass, and rolls an active segment that has exceeded
    /// `max.compaction.lag.ms`.
    pub(super) fn schedule_compaction(&mut self, context: &ShardContext<T>) {
        let config = &self.spec.config;
        if !config.compaction_enabled {
            return self.compactor.cancel_pass_request();
        }
        self.compactor.request_pass();
        let active_segment = self.log.get_active_segment();
        let exceeds_max_lag = active_segment.size_bytes > 0
            && active_segment.first_timestamp_ms
                < context.now.unix_ms.saturating_sub(config.max_compaction_lag_ms);
        if self.log.expired_tombstone_end.is_none() {
            // `expired_tombstone_end` is unknown, so assume that a tombstone was removed from the
            // last closed segment.
            self.log.expired_tombstone_end = Some(active_segment.base_offset);
        }
        if exceeds_max_lag && self.health.is_serving() && self.truncation.is_none() {
            self.roll_segment();
        }
    }

    pub(super) fn drive_compaction(&mut self, context: &mut ShardContext<T>) {
        let can_compact = self.spec.config.compaction_enabled
            && self.health.is_serving()
            && self.truncation.is_none()
            && !self.is_exporting
            && !context.is_closing;
        match self.compactor.poll_action(can_compact, self.exclusive.is_idle()) {
            Some(CompactionAction::StartPass) => {
                let (compactor, cleanable_range) = self.borrow_compactor();
                compactor.start_pass(context, &cleanable_range);
            }
            // Retention may have deleted the first segments of the group since its rewrite.
            Some(CompactionAction::SwapOrDiscardGroup(segment_group))
                if can_compact
                    && !self.compactor.omits_retained_tombstones(&segment_group)
                    && self.log.segments[0].base_offset
                        <= segment_group.compacted_segment.segment.base_offset =>
            {
                self.start_swap(context, segment_group)
            }
            Some(CompactionAction::SwapOrDiscardGroup(segment_group)) => {
                self.compactor.discard_group(context, &self.spec, &segment_group)
            }
            None => {}
        }
    }

    /// Returns `compactor` and the `CleanableRange`, which ends at the stored durable high
    /// watermark or the last stable offset, whichever is lower.
    fn borrow_compactor(&mut self) -> (&mut Compactor, CleanableRange<'_>) {
        let stored_high_watermark = self.checkpointer.get_stored_bounds().durable_high_watermark;
        let last_stable_boundary = self.get_visible_end(FetchIsolation::LastStable);
        let cleanable_range = CleanableRange {
            spec: &self.spec,
            log: &self.log,
            corrupt_ranges: self.corruption_state.get_ranges(),
            first_uncleanable_boundary: stored_high_watermark.min(last_stable_boundary),
        };
        (&mut self.compactor, cleanable_range)
    }

    fn start_swap(
        &mut self,
        context: &mut ShardContext<T>,
        segment_group: Box<RewrittenSegmentGroup>,
    ) {
        self.exclusive.begin_swap(segment_group.compacted_segment.segment.end_offset);
        // Advance `expired_tombstone_end` before the swap, so that a follower that connects during
        // the swap is checked against the new offset.
        self.log.expired_tombstone_end = self
            .log
            .expired_tombstone_end
            .max(segment_group.compacted_segment.expired_tombstone_end);
        self.read_state.invalidate_positions();
        self.compactor.start_swap(
            context,
            &self.spec,
            segment_group,
            self.log.expired_tombstone_end,
        );
    }

    pub(super) fn finish_compaction_step(
        &mut self,
        context: &mut ShardContext<T>,
        step: CompactionStep,
    ) {
        self.compactor.finish_job();
        match step {
            CompactionStep::ProgressRead(progress) => self.compactor.set_progress(progress),
            CompactionStep::SegmentsRewritten(segment_group) => {
                self.compactor.queue_swap(segment_group)
            }
            CompactionStep::SegmentsSwapped(segment_group, result) => {
                self.finish_swap(context, *segment_group, result)
            }
            CompactionStep::PassAborted => {}
            // Retention deleted the segment at `base_offset` during the compaction job.
            CompactionStep::PassFailed((base_offset, _))
                if self.log.segments[0].base_offset > base_offset => {}
            CompactionStep::PassFailed((_, ScanError::Io(error))) => {
                self.log_compaction_failure(&error)
            }
            CompactionStep::PassFailed((base_offset, corruption_error)) => {
                self.handle_scan_error(context, base_offset, corruption_error);
            }
        }
        self.compactor.release_permit_if_idle(context);
    }

    fn log_compaction_failure(&self, error: &io::Error) {
        tracing::warn!("cannot compact {}, will retry: {error}", self.spec.path.display());
    }

    fn finish_swap(
        &mut self,
        context: &mut ShardContext<T>,
        segment_group: RewrittenSegmentGroup,
        result: Result<(), SwapError>,
    ) {
        let deferred_trims = self.exclusive.end_swap();
        let RewrittenSegmentGroup { pass, compacted_segment } = segment_group;
        match result {
            Ok(()) => {
                let end_offset = compacted_segment.segment.end_offset;
                self.corruption_state
                    .remove_ranges(compacted_segment.segment.base_offset..end_offset);
                self.log.replace_segments(compacted_segment.segment);
                if end_offset < pass.progress.first_dirty_offset {
                    let (compactor, cleanable_range) = self.borrow_compactor();
                    compactor.start_rewrite(context, &cleanable_range, pass, end_offset, None);
                } else {
                    self.compactor.set_progress(pass.progress);
                    self.compactor.request_pass();
                }
            }
            Err(SwapError::NotStarted(error)) => self.log_compaction_failure(&error),
            Err(SwapError::Indeterminate(error)) => {
                let reason =
                    format!("replacing segments in {} failed: {error}", self.spec.path.display());
                self.mark_offline_until_restart(context, reason);
            }
        }
        self.complete_delayed_reads(context);
        for (request_id, offset) in deferred_trims {
            self.handle_request(context, request_id, ShardRequest::Trim(offset));
        }
    }

    /// Sets `health` to `Offline` with `reason`, after a segment swap whose outcome only recovery
    /// can determine.
    fn mark_offline_until_restart(&mut self, context: &mut ShardContext<T>, reason: String) {
        tracing::error!("{reason}; the partition is offline until a restart");
        if self.removal_request_id.is_none() {
            self.set_health(context, PartitionHealth::Offline(Error::Failed(reason.into())));
        }
    }

    pub(super) fn request_truncation(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        offset: Offset,
    ) -> Result<(), Error> {
        self.health.check_writable()?;
        let log_end_offset = self.log.get_end_boundary().offset;
        if !(self.log.start_offset..=log_end_offset).contains(&offset) {
            return Err(Error::OffsetOutOfRange(self.get_watermarks()));
        }
        if offset == log_end_offset {
            context.send_response(request_id, Ok(ShardResponse::Completed));
        } else {
            self.truncation = Some(PendingTruncation::new(request_id, offset));
            self.request_flush();
        }
        Ok(())
    }

    /// Starts the pending `truncation` if no job is running, `exclusive` is idle, and the log is
    /// synced and checkpointed.
    pub(super) fn start_truncation(&mut self, context: &mut ShardContext<T>) {
        let Some(truncation) = &self.truncation else { return };
        if self.has_running_job()
            || !self.is_synced()
            || !self.exclusive.is_idle()
            || !self.checkpointer.has_checkpointed(&self.log)
        {
            return;
        }
        let offset = truncation.get_offset();
        self.exclusive.begin_truncation();
        let first_segment_index = truncate::find_truncated_segment_index(&self.log, offset);
        for segment in self.log.segments.range(first_segment_index..) {
            context.evict_segment(self.spec.id, segment.base_offset);
        }
        self.close_files_if_synced();
        self.read_state.invalidate_positions();
        let directory = self.spec.path.clone();
        let log = self.log.clone();
        context.spawn_partition_job(self.spec.id, async move |disk: Disk| {
            let result = truncate::truncate_log(&disk, &directory, log, offset).await;
            PartitionEvent::TruncationFinished(result)
        });
    }

    pub(super) fn finish_truncation(
        &mut self,
        context: &mut ShardContext<T>,
        result: TruncationResult,
    ) {
        self.exclusive.end_truncation();
        let Some(truncation) = self.truncation.take() else { return };
        let deferred_requests;
        match result {
            TruncationResult::Completed(log) => {
                self.reset_to_log(*log);
                deferred_requests = truncation.send_response(context, Ok(()));
                self.read_state.handle_truncation();
                self.complete_delayed_reads(context);
            }
            TruncationResult::NotStarted((base_offset, error)) => {
                let error = self.handle_scan_error(context, base_offset, error);
                deferred_requests = truncation.send_response(context, Err(error));
            }
            TruncationResult::Indeterminate(error) => {
                let path = self.spec.path.display();
                let offset = truncation.get_offset();
                let reason = format!("truncating {path} to offset {offset} failed: {error}");
                let error = Error::OutcomeUnknown(reason.as_str().into());
                deferred_requests = truncation.send_response(context, Err(error));
                self.mark_offline_until_restart(context, reason);
            }
        }
        for (request_id, request) in deferred_requests {
            self.handle_request(context, request_id, request);
        }
    }

    /// Replaces the log with the truncated `log`, which is fully synced and checkpointed.
    fn reset_to_log(&mut self, log: LogState) {
        debug_assert!(!self.has_any_permit(), "resetting the partition would leak a permit");
        let log_end = log.get_end_boundary();
        self.corruption_state.remove_ranges(log_end.segment..Offset(i64::MAX));
        self.high_watermark = log.durable_high_watermark.unwrap_or(log_end);
        self.replica = create_replica_state(&log);
        self.appends = AppendQueue::new(log_end);
        self.durability = DurabilityState::new(log_end);
        self.checkpointer = Checkpointer::new(&log);
        self.log = log;
    }

    /// Fails the pending `truncation` with `error` unless its job has started, because the
    /// checkpoint that it requires may never be stored.
    pub(super) fn abort_truncation(&mut self, context: &mut ShardContext<T>, error: Error) {
        if !self.exclusive.is_truncating()
            && let Some(truncation) = self.truncation.take()
        {
            for (request_id, request) in truncation.send_response(context, Err(error)) {
                self.handle_request(context, request_id, request);
            }
        }
    }
}
