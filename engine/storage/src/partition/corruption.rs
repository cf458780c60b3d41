//! Handles corrupt batches in a partition, and prepares the steps of its background verification.
//!
//! A corrupt replica of a partition that has other replicas goes offline, so that the cluster
//! replicates it again. Any other partition records each corrupt range, fails the reads of that
//! range, and serves the other offsets.

use std::io;
use std::ops::Range;

use uringlog_io::{Disk, OpenMode, is_media_error};

use super::Partition;
use super::context::ShardContext;
use super::state::health::PartitionHealth;
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::layout::SegmentFileKind;
use crate::log::corruption::{CorruptRange, CorruptRanges};
use crate::log::scan::ScanError;
use crate::log::seek::SegmentSeeker;
use crate::request::{FetchIsolation, RequestId, SegmentPosition};

/// The number of bytes that one step of a [`VerifyTask`] reads. A batch that exceeds
/// `VERIFY_STEP_BYTES` is still read completely.
const VERIFY_STEP_BYTES: u64 = 1 << 20;

/// The verification counters of a shard, cumulative since the shard started.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScrubCounters {
    /// The number of bytes that the scrub has verified.
    pub scrubbed_bytes: u64,
    /// The number of corrupt ranges that the scrub, a read or a compaction has found.
    pub corrupt_range_count: u64,
}

/// The trigger of a `VerifyTask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VerifyReason {
    /// The periodic scrub, which reads synced bytes from the device.
    Scrub,
    /// A verification requested after a scan or a follower has detected invalid batches. It reads
    /// through the page cache, like a fetch.
    Requested,
}

/// The offsets of one partition that remain to be verified.
#[derive(Clone, Debug)]
pub(crate) struct VerifyTask {
    pub(crate) partition_id: PartitionId,
    pub(crate) reason: VerifyReason,
    pub(crate) remaining_offsets: Range<Offset>,
    /// The segment position at which the previous `VerifyStep` ended.
    start_position: Option<SegmentPosition>,
}

/// One step of a [`VerifyTask`]. It borrows nothing from the partition, so it can run as an
/// asynchronous job.
pub(crate) struct VerifyStep {
    pub(crate) task: VerifyTask,
    seeker: SegmentSeeker,
    start_boundary: Option<LogOffsetMetadata>,
    segment_generation: u32,
}

impl VerifyStep {
    /// Verifies batches from `task.remaining_offsets.start` until `VERIFY_STEP_BYTES` is reached,
    /// and returns the verified range.
    pub(crate) async fn verify_next_range(
        &mut self,
        disk: &Disk,
    ) -> io::Result<Range<LogOffsetMetadata>> {
        if self.task.reason == VerifyReason::Scrub {
            match self.verify_range_with_mode(disk, OpenMode::ReadDirect).await {
                // The file system does not support O_DIRECT.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                result => return result,
            }
        }
        self.verify_range_with_mode(disk, OpenMode::Read).await
    }

    async fn verify_range_with_mode(
        &mut self,
        disk: &Disk,
        open_mode: OpenMode,
    ) -> io::Result<Range<LogOffsetMetadata>> {
        let seeker = &mut self.seeker;
        let file = disk
            .open(
                &SegmentFileKind::Log.build_path(&seeker.directory, seeker.segment.base_offset),
                open_mode,
            )
            .await?;
        seeker.open_files[SegmentFileKind::Log as usize] = Some(file.clone());
        let result = seeker
            .verify_range(
                disk,
                self.task.remaining_offsets.start,
                self.start_boundary,
                VERIFY_STEP_BYTES,
            )
            .await;
        seeker.open_files = Default::default();
        // If the segment was deleted during the step, closing `file` frees its disk blocks, which
        // must not block the event loop.
        disk.close(file).await.and(result)
    }
}

impl<T: RequestId> Partition<T> {
    /// Stores `is_redundant`: whether other replicas have a copy of the log, from which a corrupt
    /// local replica can be replaced.
    pub(crate) fn set_redundancy(&mut self, context: &mut ShardContext<T>, is_redundant: bool) {
        self.corruption_state.set_redundancy(is_redundant);
        self.mark_offline_if_redundant(context);
    }

    pub(super) fn describe_corruption(&self, range: &CorruptRange) -> String {
        format!(
            "{}: {range}",
            SegmentFileKind::Log.build_path(&self.spec.path, range.start.segment).display()
        )
    }

    /// Records `corrupt_ranges`, and logs and counts each range that was not already recorded.
    pub(super) fn record_corruption(
        &mut self,
        context: &mut ShardContext<T>,
        corrupt_ranges: &CorruptRanges,
    ) {
        for range in corrupt_ranges.iter() {
            if self.corruption_state.record_range(*range) {
                context.scrub_counters.corrupt_range_count += 1;
                tracing::error!("a segment is corrupt: {}", self.describe_corruption(range));
            }
        }
        self.mark_offline_if_redundant(context);
    }

    fn mark_offline_if_redundant(&mut self, context: &mut ShardContext<T>) {
        if let Some(range) = self.corruption_state.get_fatal_range() {
            self.mark_offline(context, Error::Corrupt(self.describe_corruption(&range).into()));
        }
    }

    fn mark_offline(&mut self, context: &mut ShardContext<T>, error: Error) {
        if !self.health.is_offline() {
            self.set_health(context, PartitionHealth::Offline(error));
        }
    }

    /// Handles `error` from a scan of the segment at `base_offset`, and returns the `Error` for the
    /// request that caused the scan.
    pub(super) fn handle_scan_error(
        &mut self,
        context: &mut ShardContext<T>,
        base_offset: Offset,
        error: ScanError,
    ) -> Error {
        let reason = format!(
            "{}: {error}",
            SegmentFileKind::Log.build_path(&self.spec.path, base_offset).display()
        );
        if let ScanError::Io(error) = &error
            && !(self.corruption_state.is_redundant() && is_media_error(error))
        {
            tracing::warn!("a read failed: {reason}");
            return Error::Unavailable(reason.into());
        }
        let error = Error::Corrupt(reason.as_str().into());
        if self.corruption_state.is_redundant() {
            context.scrub_counters.corrupt_range_count += 1;
            tracing::error!("a replica is corrupt and now offline: {reason}");
            self.mark_offline(context, error.clone());
        } else if let Some(end_offset) =
            self.log.get_segment(base_offset).map(|segment| segment.end_offset)
            && !self.corruption_state.get_ranges().overlaps(base_offset..end_offset)
        {
            tracing::warn!("verifying a segment because a scan of it failed: {reason}");
            self.request_verification(context, base_offset..end_offset);
        }
        error
    }

    /// Queues `offsets` in `verification_requests`, which have priority over the periodic scrub.
    pub(super) fn request_verification(
        &self,
        context: &mut ShardContext<T>,
        offsets: Range<Offset>,
    ) {
        let id = self.spec.id;
        if !context
            .verification_requests
            .iter()
            .any(|task| task.partition_id == id && task.remaining_offsets.end == offsets.end)
        {
            context.verification_requests.push_back(VerifyTask {
                partition_id: id,
                reason: VerifyReason::Requested,
                remaining_offsets: offsets,
                start_position: None,
            });
        }
    }

    /// Creates a scrub task for the partition's synced offsets. The next scrub pass covers later
    /// appends.
    pub(crate) fn create_scrub_task(&self) -> VerifyTask {
        let offsets = self.log.segments[0].base_offset..self.durability.get_synced_end().offset;
        VerifyTask {
            partition_id: self.spec.id,
            reason: VerifyReason::Scrub,
            remaining_offsets: offsets,
            start_position: None,
        }
    }

    /// Returns the next step of `task`, or `None` if `task.remaining_offsets` has no offset to
    /// verify or the partition is offline.
    pub(crate) fn create_verify_step(
        &self,
        context: &mut ShardContext<T>,
        task: VerifyTask,
    ) -> Option<VerifyStep> {
        let readable_end = match task.reason {
            VerifyReason::Scrub => self.durability.get_synced_end(),
            VerifyReason::Requested => self.appends.get_written_end(),
        };
        let offset = task.remaining_offsets.start;
        let segment = self.log.iter_segments_from(offset).next()?;
        if segment.base_offset.max(offset) >= task.remaining_offsets.end.min(readable_end.offset)
            || self.health.is_offline()
        {
            return None;
        }
        let mut seeker = self.create_seeker(context, segment, FetchIsolation::Written);
        seeker.readable_end = seeker.readable_end.min(readable_end);
        let start_boundary =
            self.read_state.find_batch_start(offset, segment.base_offset, task.start_position);
        Some(VerifyStep {
            task,
            seeker,
            start_boundary,
            segment_generation: self.read_state.get_segment_generation(),
        })
    }

    /// Applies the result of `step`, and returns its task with the remaining offsets.
    pub(crate) fn finish_verify_step(
        &mut self,
        context: &mut ShardContext<T>,
        step: VerifyStep,
        result: io::Result<Range<LogOffsetMetadata>>,
    ) -> VerifyTask {
        let VerifyStep { mut task, seeker, segment_generation, .. } = step;
        let base_offset = seeker.segment.base_offset;
        let is_offline = self.health.is_offline();
        if is_offline
            || segment_generation != self.read_state.get_segment_generation()
            || self.log.get_segment(base_offset).is_none()
        {
            return task;
        }
        self.record_corruption(context, &seeker.corrupt_ranges);
        let verified_end =
            result.map(|verified_range| verified_range.end).unwrap_or_else(|error| {
                self.handle_scan_error(context, base_offset, error.into());
                seeker.readable_end
            });
        task.remaining_offsets.start = verified_end.offset;
        task.start_position = Some(self.read_state.build_segment_position(verified_end));
        task
    }
}
