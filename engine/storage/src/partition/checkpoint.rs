//! Runs a partition's checkpoints, and advances its log start offset for retention and trims.
//!
//! Readers see a new log start offset immediately. A segment's files are deleted only after a
//! checkpoint without that segment is stored. They are unlinked and never truncated, so a fetch in
//! flight can still read them.

use uringlog_io::Disk;

use super::Partition;
use super::context::{PartitionEvent, ShardContext};
use super::state::checkpointer::{CheckpointerJob, CheckpointerResult};
use crate::error::Error;
use crate::ids::Offset;
use crate::log::corruption::CorruptRanges;
use crate::log::files;
use crate::log::scan::ScanError;
use crate::log::seek::SegmentSeeker;
use crate::request::{FetchIsolation, RequestId};

impl<T: RequestId> Partition<T> {
    pub(super) fn drive_checkpointer(&mut self, context: &mut ShardContext<T>) {
        // A captured checkpoint would delay the export for as long as its sync fails. The next
        // shard captures it again.
        if self.is_exporting && self.truncation.is_none() {
            return self.abort_captured_checkpoint(context);
        }
        if self.exclusive.is_idle() {
            self.start_checkpointer_job(context);
        }
        if let Some(recovery_point) = self.exclusive.get_captured_recovery_point()
            && recovery_point <= self.durability.get_synced_end()
            && let Some(checkpoint) = self.exclusive.take_captured_checkpoint()
        {
            self.exclusive.begin_checkpointer_job();
            self.checkpointer.start_checkpoint_write(context, &self.spec, checkpoint);
        }
    }

    pub(super) fn abort_captured_checkpoint(&mut self, context: &mut ShardContext<T>) {
        if self.exclusive.take_captured_checkpoint().is_some() {
            self.checkpointer.abort_capture(context);
        }
    }

    fn start_checkpointer_job(&mut self, context: &mut ShardContext<T>) {
        self.checkpointer.cancel_redundant_checkpoint(&self.log);
        if self.health.is_stalled() {
            if self.checkpointer.start_log_start_write(context, &self.spec, self.log.start_offset) {
                self.exclusive.begin_checkpointer_job();
            }
            return;
        }
        let high_watermark = self.high_watermark.offset;
        match self.checkpointer.poll_job(context, self.spec.id, &self.log, high_watermark) {
            Some(CheckpointerJob::CaptureCheckpoint) => {
                let log = &mut self.log;
                let checkpoint =
                    self.checkpointer.capture_checkpoint(context, &self.spec, log, high_watermark);
                self.exclusive.capture_checkpoint(checkpoint);
            }
            Some(CheckpointerJob::RebuildIndexes(base_offset)) => {
                self.exclusive.begin_checkpointer_job();
                self.start_index_rebuild(context, base_offset);
            }
            Some(CheckpointerJob::FlushIndexes) => {
                self.exclusive.begin_checkpointer_job();
                self.checkpointer.start_index_flush(context, &self.spec, &self.log);
            }
            None => {}
        }
    }

    fn start_index_rebuild(&self, context: &mut ShardContext<T>, base_offset: Offset) {
        let segment = self.log.get_segment(base_offset);
        let seeker =
            segment.map(|segment| self.create_seeker(context, segment, FetchIsolation::Written));
        context.spawn_partition_job(self.spec.id, async move |disk: Disk| {
            let rebuild_job = async {
                let Some(mut seeker) = seeker else { return Ok(CorruptRanges::default()) };
                // Verify the batches first: a rebuild from a corrupt batch would overwrite a valid
                // index.
                seeker.verify_range(&disk, base_offset, None, u64::MAX).await?;
                if seeker.corrupt_ranges.is_empty() {
                    let SegmentSeeker { directory, segment, readable_end, .. } = &seeker;
                    files::rebuild_indexes(&disk, directory, segment, readable_end.position)
                        .await?;
                }
                Ok(seeker.corrupt_ranges)
            };
            let result = rebuild_job.await;
            PartitionEvent::CheckpointFinished(CheckpointerResult::IndexesRebuilt {
                base_offset,
                result,
            })
        });
    }

    pub(super) fn finish_checkpointer_job(
        &mut self,
        context: &mut ShardContext<T>,
        checkpointer_result: CheckpointerResult,
    ) {
        self.exclusive.end_checkpointer_job();
        self.checkpointer.release_permit(context);
        let result = match checkpointer_result {
            CheckpointerResult::UpdateStored(result) => result.map(|update| {
                if self.checkpointer.apply_update(&mut self.log, &update) {
                    self.compactor.request_pass();
                }
                self.complete_trims(context);
                self.close_files_if_synced();
            }),
            CheckpointerResult::IndexesRebuilt { base_offset, result } => {
                self.checkpointer.finish_index_rebuild();
                context.file_cache.remove(self.spec.id, base_offset);
                match result {
                    Err(ScanError::Io(error)) => Err(error),
                    Err(corruption_error) => {
                        self.handle_scan_error(context, base_offset, corruption_error);
                        return;
                    }
                    Ok(_) if self.log.get_segment(base_offset).is_none() => Ok(()),
                    Ok(corrupt_ranges) => {
                        self.record_corruption(context, &corrupt_ranges);
                        Ok(())
                    }
                }
            }
        };
        let Err(error) = result else { return self.checkpointer.record_job_success() };
        // The error loses no data: the recovery point does not advance, and the index entries stay
        // in `unwritten_bytes`.
        if !context.fd_pressure.record_exhaustion_error(&error) {
            let path = self.spec.path.display();
            tracing::warn!("cannot store the indexes or checkpoint of {path}, will retry: {error}");
        }
        let trim_error = Error::OutcomeUnknown(error.to_string().into());
        self.checkpointer.record_job_failure(context, self.spec.id, &trim_error);
        self.abort_truncation(context, Error::Unavailable(error.to_string().into()));
    }

    /// Removes the oldest segments below the last stable offset that exceed `retention.bytes` or,
    /// if `applies_time_retention`, `retention.ms`.
    pub(super) fn apply_retention(
        &mut self,
        context: &ShardContext<T>,
        applies_time_retention: bool,
    ) {
        let config = &self.spec.config;
        if !config.deletion_enabled
            || !self.health.can_modify_files()
            || self.is_follower()
            || self.truncation.is_some()
            || self.exclusive.is_swapping()
        {
            return;
        }
        let cutoff_ms = config
            .retention_ms
            .filter(|_| applies_time_retention)
            .map(|retention_ms| context.now.unix_ms.saturating_sub(retention_ms));
        let mut remaining_bytes = self.log.get_size_bytes();
        let last_stable_offset = self.get_visible_end(FetchIsolation::LastStable).offset;
        let expired_segments = self.log.segments.iter().take_while(|segment| {
            remaining_bytes -= segment.size_bytes;
            let exceeds_retention_time =
                cutoff_ms.is_some_and(|cutoff_ms| segment.get_largest_timestamp_ms() < cutoff_ms);
            let exceeds_retention_size = config
                .retention_bytes
                .is_some_and(|retention_bytes| remaining_bytes >= retention_bytes);
            segment.size_bytes > 0
                && segment.end_offset <= last_stable_offset
                && (exceeds_retention_time || exceeds_retention_size)
        });
        if let Some(start_offset) = expired_segments.last().map(|segment| segment.end_offset) {
            self.advance_start_offset(start_offset);
        }
    }

    /// Advances the log start offset to `offset`, which defaults to the high watermark, and
    /// responds once the new log start offset is durable.
    pub(super) fn handle_trim(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        offset: Option<Offset>,
    ) -> Result<(), Error> {
        self.health.check_not_failed()?;
        let offset = offset.unwrap_or(self.high_watermark.offset);
        if !(Offset(0)..=self.high_watermark.offset).contains(&offset) {
            return Err(Error::OffsetOutOfRange(self.get_watermarks()));
        }
        self.advance_start_offset(offset);
        self.checkpointer.add_pending_trim(request_id, self.log.start_offset);
        // Make the log durable up to `log.start_offset`, because a follower's log start offset
        // never exceeds the durable high watermark.
        self.request_durability(self.log.start_offset);
        self.complete_trims(context);
        // Request a checkpoint even if `log.start_offset` is unchanged, because an earlier
        // checkpoint write may have failed.
        if self.checkpointer.has_pending_trims() {
            self.checkpointer.request_checkpoint();
        }
        Ok(())
    }

    pub(super) fn complete_trims(&mut self, context: &mut ShardContext<T>) {
        let isr_log_start_offset =
            self.replica.as_ref().map(|replica| replica.get_isr_progress().log_start_offset);
        self.checkpointer.complete_trims(context, isr_log_start_offset, self.spec.leader_epoch);
    }

    pub(super) fn advance_start_offset(&mut self, start_offset: Offset) {
        if start_offset <= self.log.start_offset {
            return;
        }
        if start_offset >= self.log.get_end_boundary().offset
            && self.log.get_active_segment().size_bytes > 0
        {
            self.roll_segment();
        }
        let removed_base_offsets = self.log.advance_start_offset(start_offset);
        self.checkpointer.request_segment_deletion(removed_base_offsets);
        self.corruption_state.remove_ranges(Offset(0)..self.log.segments[0].base_offset);
    }
}
