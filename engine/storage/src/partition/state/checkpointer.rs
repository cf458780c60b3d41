//! Schedules and stores a partition's checkpoints and index entries, and deletes the segments that
//! a stored checkpoint no longer lists.
//!
//! A checkpoint is captured at the log end, and is stored only once that boundary is synced. So the
//! recovery point may lag the synced end, but never exceeds it.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use uringlog_io::Disk;

use super::deferred_task::DeferredTask;
use crate::envelope;
use crate::error::Error;
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset, PartitionId};
use crate::log::abort_index::PageFlush;
use crate::log::corruption::CorruptRanges;
use crate::log::index::IndexWrite;
use crate::log::log_start::store_checkpoint_with_log_start;
use crate::log::scan::ScanError;
use crate::log::{LogState, files};
use crate::partition::context::{PartitionEvent, PartitionTimer, ShardContext};
use crate::request::{OffsetLookupResult, RequestId, ShardResponse};
use crate::resources::{PermitKind, PermitState};
use crate::topic::PartitionSpec;

/// The minimum delay from a write to its checkpoint, unless [`CHECKPOINT_INTERVAL_BYTES`] are written first.
/// The two constants bound the bytes that recovery must scan after a crash.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(5);
const CHECKPOINT_INTERVAL_BYTES: u64 = 256 << 20;
/// The checkpoint delay per partition of the shard, which limits a shard to about 50 timer-driven
/// checkpoints per second.
const CHECKPOINT_DELAY_PER_PARTITION: Duration = Duration::from_millis(20);
/// Divided by `partition_count`, this gives the number of written bytes below which a partition
/// postpones its checkpoint for up to `checkpoint_delay_max`. A checkpoint takes about five syncs.
const SHARD_POSTPONED_BYTES_MAX: u64 = 1 << 30;
/// The shard-wide limit on unwritten offset index entries. Divided by `partition_count`, it gives
/// the entry count at which a partition flushes its indexes.
const SHARD_INDEX_ENTRY_COUNT_MAX: usize = 1 << 18;
/// The lower bound of the per-partition limit that is derived from `SHARD_INDEX_ENTRY_COUNT_MAX`.
const PARTITION_INDEX_ENTRY_COUNT_MIN: usize = 16;
const PARTITION_INDEX_ENTRY_COUNT_MAX: usize = 512;

/// The start and end of the log, as one checkpoint records them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CheckpointBounds {
    pub(crate) log_start_offset: Offset,
    first_segment_offset: Offset,
    pub(crate) recovery_point: LogOffsetMetadata,
    /// The durable high watermark, or the log end in standalone mode. Only the segments below this
    /// boundary are compacted.
    pub(crate) durable_high_watermark: LogOffsetMetadata,
}

impl CheckpointBounds {
    fn from_log(log: &LogState) -> Self {
        Self {
            log_start_offset: log.start_offset,
            first_segment_offset: log.segments[0].base_offset,
            recovery_point: log.get_end_boundary(),
            durable_high_watermark: log.durable_high_watermark.unwrap_or(log.get_end_boundary()),
        }
    }
}

/// The index entries, aborted transaction pages and checkpoint that one job writes.
#[derive(Default)]
pub(crate) struct CheckpointUpdate {
    index_writes: Vec<IndexWrite>,
    page_flush: PageFlush,
    /// The bounds of the checkpoint. `None` if the job writes only index entries.
    bounds: Option<CheckpointBounds>,
}

/// An encoded checkpoint that must not be stored until its recovery point is synced.
pub(crate) struct CapturedCheckpoint {
    index_writes: Vec<IndexWrite>,
    page_flush: PageFlush,
    bytes: Bytes,
    bounds: CheckpointBounds,
}

impl CapturedCheckpoint {
    pub(super) fn get_recovery_point(&self) -> LogOffsetMetadata {
        self.bounds.recovery_point
    }
}

/// The job for which the checkpointer has acquired a `PermitKind::Checkpoint` permit.
pub(crate) enum CheckpointerJob {
    CaptureCheckpoint,
    /// Rebuilds the indexes of the segment at the given base offset.
    RebuildIndexes(Offset),
    FlushIndexes,
}

pub(crate) enum CheckpointerResult {
    UpdateStored(io::Result<CheckpointUpdate>),
    /// The result of an index rebuild for the segment at `base_offset`. The indexes are unchanged
    /// if `result` lists corrupt ranges.
    IndexesRebuilt {
        base_offset: Offset,
        result: Result<CorruptRanges, ScanError>,
    },
}

pub(crate) struct Checkpointer<T> {
    permit: PermitState,
    checkpoint_task: DeferredTask,
    stored_bounds: CheckpointBounds,
    /// The base offsets of the segments that are removed from the log but still have files.
    base_offsets_pending_delete: Vec<Offset>,
    /// The request id of each trim, and the log start offset that must be stored before its
    /// response.
    pending_trims: Vec<(T, Offset)>,
    bytes_since_capture: u64,
    /// The time of the first change that no captured checkpoint contains.
    first_change_time: Option<Duration>,
    /// Whether the last checkpointer job failed, in which case no job starts until a checkpoint is
    /// due.
    is_backing_off: bool,
    /// The base offset of a segment whose indexes a read found to be missing or invalid.
    invalid_index_base_offset: Option<Offset>,
}

impl<T: RequestId> Checkpointer<T> {
    /// Creates a checkpointer for `log`, which must equal the stored checkpoint.
    pub(crate) fn new(log: &LogState) -> Self {
        Self {
            permit: PermitState::default(),
            checkpoint_task: DeferredTask::default(),
            stored_bounds: CheckpointBounds::from_log(log),
            base_offsets_pending_delete: Vec::new(),
            pending_trims: Vec::new(),
            bytes_since_capture: 0,
            first_change_time: None,
            is_backing_off: false,
            invalid_index_base_offset: None,
        }
    }

    pub(crate) fn get_stored_bounds(&self) -> CheckpointBounds {
        self.stored_bounds
    }

    /// Returns whether the stored checkpoint has the same bounds as `log`.
    pub(crate) fn has_checkpointed(&self, log: &LogState) -> bool {
        self.stored_bounds == CheckpointBounds::from_log(log)
    }

    pub(crate) fn has_permit(&self) -> bool {
        self.permit.is_acquired()
    }

    /// Cancels a queued checkpoint permit request. See [`PermitState::dequeue_request`].
    pub(crate) fn dequeue_permit_request(&mut self) -> bool {
        self.permit.dequeue_request()
    }

    fn acquire_permit(&mut self, context: &mut ShardContext<T>, partition_id: PartitionId) -> bool {
        context
            .get_permit_pool(PermitKind::Checkpoint)
            .acquire_permit(partition_id, &mut self.permit)
    }

    pub(crate) fn release_permit(&mut self, context: &mut ShardContext<T>) {
        context.get_permit_pool(PermitKind::Checkpoint).release_permit(&mut self.permit);
    }

    /// Marks `checkpoint_task` due without waiting for its timer.
    pub(crate) fn request_checkpoint(&mut self) {
        self.checkpoint_task.mark_due();
    }

    /// Schedules a checkpoint after a change that has added `written_bytes` to the log.
    pub(crate) fn schedule_checkpoint(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
        written_bytes: u64,
    ) {
        self.bytes_since_capture += written_bytes;
        self.first_change_time.get_or_insert(context.now.monotonic);
        if self.bytes_since_capture >= CHECKPOINT_INTERVAL_BYTES {
            self.checkpoint_task.mark_due();
        }
        if self.checkpoint_task.mark_scheduled() {
            let scaled_delay = CHECKPOINT_DELAY_PER_PARTITION * context.partition_count as u32;
            context.set_timer(
                CHECKPOINT_DELAY.max(scaled_delay),
                partition_id,
                PartitionTimer::Checkpoint,
            );
        }
    }

    pub(crate) fn handle_timer(&mut self, context: &mut ShardContext<T>, log: &LogState) {
        if self.can_postpone_checkpoint(context, log) {
            return context.set_timer(CHECKPOINT_DELAY, log.id, PartitionTimer::Checkpoint);
        }
        self.checkpoint_task.handle_timer();
        self.is_backing_off = false;
    }

    /// Returns whether a checkpoint of `log` would only save recovery a short scan. Compaction waits
    /// for the checkpoint of each new segment, so that checkpoint is not postponed.
    fn can_postpone_checkpoint(&self, context: &ShardContext<T>, log: &LogState) -> bool {
        let is_recent_change = |change_time| {
            context.now.monotonic + CHECKPOINT_DELAY <= change_time + context.checkpoint_delay_max
        };
        !self.is_backing_off
            && self.first_change_time.is_some_and(is_recent_change)
            && self.bytes_since_capture < SHARD_POSTPONED_BYTES_MAX / context.partition_count as u64
            && self.stored_bounds.durable_high_watermark.segment
                == log.get_active_segment().base_offset
    }

    /// Clears the due flag of `checkpoint_task` if the bounds of `log` equal `stored_bounds`.
    pub(crate) fn cancel_redundant_checkpoint(&mut self, log: &LogState) {
        if self.checkpoint_task.is_due() && self.has_checkpointed(log) {
            self.checkpoint_task.clear_due_flag();
        }
    }

    /// Requests a rebuild of the indexes of the segment at `base_offset`, unless one is pending.
    pub(crate) fn request_index_rebuild(&mut self, base_offset: Offset) {
        self.invalid_index_base_offset.get_or_insert(base_offset);
    }

    pub(crate) fn finish_index_rebuild(&mut self) {
        self.invalid_index_base_offset = None;
    }

    /// Requests a checkpoint, after which the segments at `base_offsets` are deleted.
    pub(crate) fn request_segment_deletion(&mut self, base_offsets: Vec<Offset>) {
        self.base_offsets_pending_delete.extend(base_offsets);
        self.checkpoint_task.mark_due();
    }

    /// Returns the `CheckpointerJob` that is due for `log`, if a checkpoint permit can be acquired.
    pub(crate) fn poll_job(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
        log: &LogState,
        high_watermark: Offset,
    ) -> Option<CheckpointerJob> {
        let abort_index = &log.transactions.abort_index;
        if !self.is_backing_off
            && abort_index.needs_flush(context.abort_page_entry_count, high_watermark)
        {
            self.checkpoint_task.mark_due();
        }
        let entry_count_max = (SHARD_INDEX_ENTRY_COUNT_MAX / context.partition_count.max(1))
            .clamp(PARTITION_INDEX_ENTRY_COUNT_MIN, PARTITION_INDEX_ENTRY_COUNT_MAX);
        let job = if self.checkpoint_task.is_due() {
            CheckpointerJob::CaptureCheckpoint
        } else if self.is_backing_off {
            return None;
        } else if let Some(base_offset) = self.invalid_index_base_offset {
            CheckpointerJob::RebuildIndexes(base_offset)
        } else if log.get_active_segment().offset_index.count_unwritten_entries() >= entry_count_max
        {
            CheckpointerJob::FlushIndexes
        } else {
            return None;
        };
        self.acquire_permit(context, partition_id).then_some(job)
    }

    /// Encodes `log` as a checkpoint, after expiring its producers and paging out its older aborted
    /// transactions.
    pub(crate) fn capture_checkpoint(
        &mut self,
        context: &ShardContext<T>,
        spec: &PartitionSpec,
        log: &mut LogState,
        high_watermark: Offset,
    ) -> CapturedCheckpoint {
        self.checkpoint_task.clear_due_flag();
        self.bytes_since_capture = 0;
        self.first_change_time = None;
        log.expire_producers(context.now.unix_ms, spec.config.producer_expiration_ms);
        let abort_index = &mut log.transactions.abort_index;
        let page_flush =
            abort_index.prepare_page_flush(spec.id, high_watermark, context.abort_page_entry_count);
        CapturedCheckpoint {
            index_writes: log.build_index_writes(true),
            page_flush,
            bytes: envelope::encode(log),
            bounds: CheckpointBounds::from_log(log),
        }
    }

    /// Releases the permit of a discarded `CapturedCheckpoint`, and marks `checkpoint_task` due
    /// again.
    pub(crate) fn abort_capture(&mut self, context: &mut ShardContext<T>) {
        self.checkpoint_task.mark_due();
        self.release_permit(context);
    }

    /// Starts the job that stores `checkpoint`, whose recovery point must be synced.
    pub(crate) fn start_checkpoint_write(
        &self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        checkpoint: CapturedCheckpoint,
    ) {
        let CapturedCheckpoint { index_writes, page_flush, bytes, bounds } = checkpoint;
        let mut deletable_base_offsets = self.base_offsets_pending_delete.clone();
        deletable_base_offsets.retain(|base_offset| *base_offset < bounds.first_segment_offset);
        for base_offset in &deletable_base_offsets {
            context.evict_segment(spec.id, *base_offset);
        }
        let directory = spec.path.clone();
        let old_start_offset = self.stored_bounds.log_start_offset;
        let new_start_offset = bounds.log_start_offset;
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            let write_job = async {
                page_flush.write_pages(&disk, &directory).await?;
                files::write_indexes_and_checkpoint(&disk, &directory, &index_writes, Some(bytes))
                    .await
            };
            let result = store_checkpoint_with_log_start(
                &disk,
                &directory,
                old_start_offset,
                new_start_offset,
                write_job,
            )
            .await;
            if result.is_ok() {
                page_flush.remove_stale_files(&disk, &directory).await;
                files::remove_segments(&disk, &directory, &deletable_base_offsets).await;
            }
            let update = CheckpointUpdate { index_writes, page_flush, bounds: Some(bounds) };
            PartitionEvent::CheckpointFinished(CheckpointerResult::UpdateStored(
                result.map(|()| update),
            ))
        });
    }

    /// Starts the job that writes the unwritten index entries of `log`, without a checkpoint.
    pub(crate) fn start_index_flush(
        &self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        log: &LogState,
    ) {
        let index_writes = log.build_index_writes(false);
        let directory = spec.path.clone();
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            let result =
                files::write_indexes_and_checkpoint(&disk, &directory, &index_writes, None).await;
            let update = CheckpointUpdate { index_writes, ..CheckpointUpdate::default() };
            PartitionEvent::CheckpointFinished(CheckpointerResult::UpdateStored(
                result.map(|()| update),
            ))
        });
    }

    /// Starts a job that advances only the stored checkpoint's log start offset, if it is below
    /// `log_start_offset`. Returns whether the job started.
    ///
    /// A stalled write prevents a full checkpoint, and may need the disk space that this job frees.
    pub(crate) fn start_log_start_write(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        log_start_offset: Offset,
    ) -> bool {
        let start_offset = log_start_offset.min(self.stored_bounds.recovery_point.offset);
        if start_offset <= self.stored_bounds.log_start_offset
            || self.is_backing_off
            || !self.acquire_permit(context, spec.id)
        {
            return false;
        }
        let directory = spec.path.clone();
        let removed_base_offsets = self.base_offsets_pending_delete.clone();
        for base_offset in &removed_base_offsets {
            context.evict_segment(spec.id, *base_offset);
        }
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            let result = files::advance_checkpoint_start(
                &disk,
                &directory,
                start_offset,
                &removed_base_offsets,
            )
            .await;
            let result = result.map(|log| CheckpointUpdate {
                bounds: Some(CheckpointBounds::from_log(&log)),
                ..CheckpointUpdate::default()
            });
            PartitionEvent::CheckpointFinished(CheckpointerResult::UpdateStored(result))
        });
        true
    }

    /// Records that `update` is stored, and releases its index entries and pages from `log`.
    /// Returns whether the stored durable high watermark has moved to another segment.
    pub(crate) fn apply_update(&mut self, log: &mut LogState, update: &CheckpointUpdate) -> bool {
        log.mark_indexes_written(&update.index_writes, update.bounds.is_some());
        log.transactions.abort_index.mark_pages_flushed(&update.page_flush);
        let bounds = update.bounds.unwrap_or(self.stored_bounds);
        let old_bounds = std::mem::replace(&mut self.stored_bounds, bounds);
        self.base_offsets_pending_delete
            .retain(|base_offset| *base_offset >= bounds.first_segment_offset);
        bounds.durable_high_watermark.segment != old_bounds.durable_high_watermark.segment
    }

    pub(crate) fn record_job_success(&mut self) {
        self.is_backing_off = false;
    }

    /// Fails the pending trims with `error`, and backs off until the next checkpoint timer.
    pub(crate) fn record_job_failure(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
        error: &Error,
    ) {
        self.is_backing_off = true;
        self.fail_trims(context, error);
        self.schedule_checkpoint(context, partition_id, 0);
    }

    pub(crate) fn add_pending_trim(&mut self, request_id: T, log_start_offset: Offset) {
        self.pending_trims.push((request_id, log_start_offset));
    }

    pub(crate) fn has_pending_trims(&self) -> bool {
        !self.pending_trims.is_empty()
    }

    /// Responds to each of `pending_trims` whose offset is at most `stored_bounds.log_start_offset`
    /// and, in a cluster, at most `isr_log_start_offset`.
    pub(crate) fn complete_trims(
        &mut self,
        context: &mut ShardContext<T>,
        isr_log_start_offset: Option<Offset>,
        leader_epoch: LeaderEpoch,
    ) {
        let local_offset = self.stored_bounds.log_start_offset;
        let stored_offset = local_offset.min(isr_log_start_offset.unwrap_or(local_offset));
        for (request_id, offset) in
            self.pending_trims.extract_if(.., |(_, offset)| *offset <= stored_offset)
        {
            let result = OffsetLookupResult { offset, timestamp_ms: None, leader_epoch };
            context.send_response(request_id, Ok(ShardResponse::OffsetLookup(Some(result))));
        }
    }

    pub(crate) fn fail_trims(&mut self, context: &mut ShardContext<T>, error: &Error) {
        for (request_id, _) in self.pending_trims.drain(..) {
            context.send_response(request_id, Err(error.clone()));
        }
    }
}
