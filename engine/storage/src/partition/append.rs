//! The path of an append: validation, staging, the write, the sync or journal commit, and the
//! acknowledgment.

use std::io;

use super::Partition;
use super::context::{JournalRelease, ShardContext};
use super::state::append_queue::{Extent, WriteResult};
use super::state::durability::SyncResult;
use super::state::health::PartitionHealth;
use super::state::waiters::AppendWaiter;
use crate::batch::{BatchProducer, CheckedBatch, TransactionMarker};
use crate::error::Error;
use crate::ids::Offset;
use crate::journal::JournalCommit;
use crate::log::SequenceCheck;
use crate::request::{Ack, RequestId};

impl<T: RequestId> Partition<T> {
    /// Stages `batch`. If `is_replicated`, the response also waits for the ISR to satisfy `ack`.
    pub(super) fn append_batch(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        batch: CheckedBatch,
        mut ack: Ack,
        is_replicated: bool,
    ) -> Result<(), Error> {
        let mut header = batch.header();
        let now_ms = context.now.unix_ms;
        let marker = TransactionMarker::from_batch(&header, batch.bytes());
        // A `marker` may use the disk reserve, because an open transaction blocks retention from
        // freeing disk space.
        let uses_disk_reserve = self.spec.config.uses_reserve || marker.is_some();
        self.health
            .check_writable()
            .and_then(|()| Ok(self.check_leader(is_replicated)?))
            .and_then(|()| context.check_accepts_appends(uses_disk_reserve))
            .inspect_err(|error| self.pipeline_guard.record_rejection(error))?;
        let uses_log_append_time = self.spec.config.uses_log_append_time;
        let base_offset = self.log.get_end_boundary().offset;
        let unsynced_record_count =
            base_offset.0 - self.durability.get_durable_offset().0 + i64::from(header.record_count);
        if unsynced_record_count >= self.spec.config.flush_record_count || header.is_transactional()
        {
            ack = Ack::Durable;
        }
        match self.log.producers.check_sequence(&header) {
            SequenceCheck::InOrder => {}
            SequenceCheck::Duplicate(original_batch) => {
                let waiter = AppendWaiter::for_batch(
                    request_id,
                    original_batch.base_offset,
                    original_batch.base_offset.plus(original_batch.record_count),
                    uses_log_append_time.then_some(original_batch.max_timestamp_ms),
                );
                self.register_waiter(context, waiter, ack, is_replicated);
                return Ok(());
            }
            SequenceCheck::UnknownProducer(producer) => {
                self.pipeline_guard.reject_batch_once(producer)?
            }
            SequenceCheck::OutOfOrder(producer, error) => {
                return self.pipeline_guard.reject_batch_once(producer).and(Err(error));
            }
            SequenceCheck::StaleEpoch(epoch) => return Err(Error::StaleProducerEpoch(epoch)),
        }

        self.log.transactions.check_batch(&header, marker)?;
        let append_time_ms = uses_log_append_time.then_some(now_ms);
        let batch_bytes =
            batch.assign_offsets(&mut header, base_offset, self.spec.leader_epoch, append_time_ms);
        if self.log.get_active_segment().should_roll(&header, &self.spec.config, now_ms) {
            self.roll_segment();
            self.apply_retention(context, false);
        }
        context.disk_space_monitor.record_append(batch_bytes.len() as u64);
        let batch_start = self.log.get_end_boundary();
        self.log.apply_batch(&header, marker, now_ms);
        let batch_end = self.log.get_end_boundary();
        self.appends.stage_batches(batch_start, batch_end, batch_bytes);
        if ack == Ack::Durable {
            self.durability.add_visibility_barrier(batch_start);
        }
        let waiter =
            AppendWaiter::for_batch(request_id, base_offset, batch_end.offset, append_time_ms);
        self.register_waiter(context, waiter, ack, is_replicated);
        Ok(())
    }

    /// Appends `batch` durably, and requires sequence number 0 from an unknown producer.
    pub(super) fn append_from_sequence_zero(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        batch: CheckedBatch,
    ) -> Result<(), Error> {
        match batch.header().producer() {
            Some(BatchProducer { id, base_sequence: actual_sequence @ 1.., .. })
                if !self.log.producers.contains(id) =>
            {
                Err(Error::OutOfOrderSequence { expected: 0, found: actual_sequence })
            }
            _ => self.append_batch(context, request_id, batch, Ack::Durable, true),
        }
    }

    /// Responds once the log is durable up to `end_offset`, which defaults to the log end offset.
    pub(super) fn wait_for_sync(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        end_offset: Option<Offset>,
    ) -> Result<(), Error> {
        let end_offset = end_offset.unwrap_or(self.log.get_end_boundary().offset);
        if let Some(error) = self.health.get_waiter_error()
            && end_offset > self.durability.get_durable_offset()
        {
            return Err(error);
        }
        let waiter = AppendWaiter::for_sync(Some(request_id), end_offset);
        if end_offset <= self.get_isr_durable_offset()
            && (self.replica.is_none() || end_offset <= self.high_watermark.offset)
        {
            waiter.send_acknowledgment(context, self.log.start_offset);
        } else {
            self.check_leader(true)?;
            self.register_waiter(context, waiter, Ack::Durable, true);
        }
        Ok(())
    }

    /// Starts a new segment at the log end offset. Its first write creates its file.
    pub(super) fn roll_segment(&mut self) {
        self.log.roll_segment(self.log.get_end_boundary().offset, &self.spec.config);
        self.appends.stage_new_segment(self.log.get_end_boundary());
    }

    #[inline(always)]
    fn register_waiter(
        &mut self,
        context: &mut ShardContext<T>,
        waiter: AppendWaiter<T>,
        ack: Ack,
        is_replicated: bool,
    ) {
        let end_offset = waiter.get_end_offset();
        if self.replica.is_some() && ack == Ack::Durable {
            self.request_durability(end_offset);
        }
        match (&mut self.replica, ack) {
            (Some(replica), _) if is_replicated => {
                replica.add_waiter(waiter, ack);
                // If `end_offset` is already written, no later write completion will complete its
                // waiter.
                if end_offset <= self.appends.get_written_end().offset {
                    self.advance_high_watermark(context);
                }
            }
            (_, Ack::Written) => {
                self.appends.add_waiter(waiter);
                self.appends.complete_waiters(context, self.log.start_offset);
            }
            (_, Ack::Durable) => {
                self.durability.add_waiter(waiter);
                self.durability.complete_waiters(context, self.log.start_offset);
            }
        }
    }

    /// Fails every pending append with `error`. Batches that are already appended are not removed
    /// from the log.
    pub(super) fn fail_waiters(&mut self, context: &mut ShardContext<T>, error: &Error) {
        self.appends.fail_waiters(context, error);
        self.durability.fail_waiters(context, error);
        if let Some(replica) = &mut self.replica {
            replica.fail_waiters(context, error);
        }
    }

    pub(super) fn start_write(&mut self, context: &mut ShardContext<T>) {
        if self.appends.needs_new_segment_file()
            && !self.durability.reserve_segment_descriptor(context, self.appends.get_written_end())
        {
            return;
        }
        let get_open_file = |base_offset| self.durability.get_open_file(base_offset).cloned();
        self.appends.start_write(context, &self.spec, get_open_file);
    }

    pub(super) fn finish_write(&mut self, context: &mut ShardContext<T>, result: WriteResult) {
        let WriteResult { extent, file, result } = result;
        self.appends.finish_write();
        if !self.health.can_modify_files() {
            return;
        }
        if let Err(error) = result {
            use io::ErrorKind::{NotFound, OutOfMemory, QuotaExceeded, StorageFull};
            // If `file` is `None`, `open` failed, which modifies no file and is usually caused by
            // `RLIMIT_NOFILE`.
            let is_transient = matches!(error.kind(), StorageFull | QuotaExceeded | OutOfMemory)
                || (file.is_none() && error.kind() != NotFound);
            return match is_transient {
                true => self.stall_write(context, extent, &error),
                false => self.mark_failed(context, "a write", &error),
            };
        }
        if self.health.is_stalled() {
            if !context.fd_pressure.is_active(context.now.monotonic) {
                tracing::info!("partition {} accepts writes again", self.spec.path.display());
            }
            self.health = PartitionHealth::Serving;
        }
        self.appends.advance_written_end(extent.end_boundary);
        if let Some(replica) = &mut self.replica {
            replica.record_write_end(extent.end_boundary);
        }
        self.read_state.record_write(extent.start_boundary, context.now.monotonic);
        self.checkpointer.schedule_checkpoint(context, self.spec.id, extent.get_size_bytes());
        self.durability.record_write(context, &self.spec, extent, file);
        self.appends.complete_waiters(context, self.log.start_offset);
        self.advance_high_watermark(context);
    }

    /// Rejects appends until a retry of the write of `extent` succeeds.
    fn stall_write(&mut self, context: &mut ShardContext<T>, extent: Extent, error: &io::Error) {
        let reason = format!("a write in {} failed: {error}", self.spec.path.display());
        if !context.fd_pressure.record_exhaustion_error(error) && self.health.is_serving() {
            tracing::warn!("{reason}; the partition rejects appends until a retry succeeds");
        }
        self.set_health(context, PartitionHealth::Stalled(reason.into()));
        self.appends.schedule_retry(context, self.spec.id, extent);
    }

    /// Requests a sync of the segments, even if the journal has all their bytes.
    pub(crate) fn request_sync(&mut self) {
        self.durability.request_sync();
    }

    pub(super) fn finish_sync(&mut self, context: &mut ShardContext<T>, result: SyncResult) {
        self.durability.finish_sync(context);
        match result {
            SyncResult::Completed(synced_end) => {
                self.durability.advance_synced_end(synced_end);
                let journal_release = JournalRelease::UpToOffset(synced_end.offset);
                context.journal_releases.push((self.spec.id, journal_release));
                self.advance_durable_offset(context, synced_end.offset);
                if context.fd_pressure.is_active(context.now.monotonic) {
                    self.close_files_if_synced();
                }
            }
            SyncResult::NotStarted(error) if error.kind() != io::ErrorKind::NotFound => {
                context.fd_pressure.record_exhaustion_error(&error);
                self.durability.schedule_retry(context, self.spec.id);
            }
            SyncResult::NotStarted(error) | SyncResult::Failed(error) => {
                self.mark_failed(context, "a sync", &error)
            }
        }
    }

    /// Closes the segment files that are open for writing, if the whole log is synced.
    pub(crate) fn close_files_if_synced(&mut self) {
        self.durability.close_files_if_synced(self.log.get_end_boundary());
    }

    /// Returns the number of batch bytes that the partition would add to a journal commit.
    pub(crate) fn get_journal_tail_bytes(&self) -> u64 {
        self.durability.get_journal_tail_bytes()
    }

    /// Adds the journal tail to `commit`, and returns the offset that the commit makes durable.
    /// Returns `None` if no append waits for a sync, or if the partition syncs its segments
    /// instead.
    pub(crate) fn join_journal_commit(
        &mut self,
        context: &mut ShardContext<T>,
        commit: Option<&mut JournalCommit>,
    ) -> Option<Offset> {
        self.durability.leave_journal_commit();
        if !self.health.can_modify_files() {
            return None;
        }
        let generation = self.log.generation;
        let written_end = self.appends.get_written_end();
        self.durability.join_journal_commit(context, &self.spec, generation, written_end, commit)
    }

    /// Applies the result of a journal commit. `durable_offset` is `None` if the commit failed; the
    /// partition then has no journal tail, and so syncs its segments.
    pub(crate) fn finish_journal_commit(
        &mut self,
        context: &mut ShardContext<T>,
        durable_offset: Option<Offset>,
    ) {
        self.durability.leave_journal_commit();
        if let Some(offset) = durable_offset {
            self.advance_durable_offset(context, offset);
        }
    }

    fn advance_durable_offset(&mut self, context: &mut ShardContext<T>, end_offset: Offset) {
        self.durability.advance_durable_offset(end_offset);
        self.durability.complete_waiters(context, self.log.start_offset);
        if !self.health.is_offline() {
            self.advance_high_watermark(context);
        }
    }

    /// Recomputes `high_watermark`, and retries the delayed reads if it has advanced.
    pub(super) fn advance_high_watermark(&mut self, context: &mut ShardContext<T>) {
        let high_watermark = if self.replica.is_some() {
            self.advance_replicated_high_watermark(context)
        } else {
            let durable_offset = self.durability.get_durable_offset();
            self.durability.advance_visible_end(durable_offset, self.appends.get_written_end())
        };
        let has_advanced = high_watermark.offset > self.high_watermark.offset;
        self.high_watermark = high_watermark;
        if has_advanced {
            self.log.transactions.remove_stable_transactions(high_watermark.offset);
            self.complete_delayed_reads(context);
        }
    }
}
