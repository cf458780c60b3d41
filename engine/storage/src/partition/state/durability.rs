//! Makes a partition's written bytes durable, by syncing its segments or through the journal.
//!
//! A sync covers the bytes that were written when it started, so the appends that arrive during one
//! sync share the next sync. Two syncs of one file never overlap, because Linux would report an
//! error to only one of them. A failed sync is never retried, because Linux has marked the
//! unwritten pages clean.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::Duration;

use uringlog_io::{Disk, File, OpenMode};

use super::append_queue::Extent;
use super::deferred_task::DeferredTask;
use super::waiters::{AppendWaiter, WaiterQueue};
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::journal::{EntryLocation, JournalCommit};
use crate::log::boot_marker;
use crate::partition::context::{PartitionEvent, PartitionTimer, ShardContext};
use crate::request::RequestId;
use crate::resources::{PermitKind, PermitState};
use crate::topic::PartitionSpec;

/// The delay from a write that no append waits for to its background sync. The sync must start
/// within 1 s, which leaves 250 ms to acquire a sync permit.
const SYNC_DELAY: Duration = Duration::from_millis(750);
/// The interval of segment positions at which writeback starts. A sync that had to submit one
/// second of dirty pages would preempt the event loop for milliseconds.
const WRITEBACK_BYTES: u64 = 1 << 20;
/// The shift between the writeback positions of consecutive partitions. A topic's partitions grow
/// at the same rate, and simultaneous writebacks would delay the journal's commits.
const WRITEBACK_PHASE_BYTES: u64 = 99 << 12;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The maximum size of `journal_tail`. Above this size, a copy to the journal costs more than a
/// segment sync.
const JOURNALED_TAIL_BYTES_MAX: u64 = 256 << 10;
/// The maximum number of unsynced segments that one partition keeps open. A segment stays open
/// until it is synced, because Linux may not report a writeback error to a descriptor that is
/// opened later.
const OPEN_SEGMENT_COUNT_MAX: usize = 16;

/// The partition's state in the shard's journal commit: idle, queued or committing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum JournalState {
    Idle,
    /// The partition is in [`ShardContext::journal_commit_queue`].
    Queued,
    /// The partition's `journal_tail` is in the journal commit that is in flight.
    Committing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SyncKind {
    /// An append waits for the sync.
    Foreground,
    Background,
}

pub(crate) enum SyncResult {
    /// The segments are synced up to the given boundary.
    Completed(LogOffsetMetadata),
    /// The partition directory could not be opened. No sync was issued, so a retry is safe.
    NotStarted(io::Error),
    Failed(io::Error),
}

pub(crate) struct DurabilityState<T> {
    /// The boundary before which every batch is synced in its segment.
    synced_end: LogOffsetMetadata,
    /// The offset before which every record is synced in its segment or in the journal.
    durable_offset: Offset,
    in_flight_sync: Option<SyncKind>,
    /// The segment base offset and the position up to which writeback has been started.
    writeback_end: (Offset, u64),
    is_writeback_running: bool,
    journal_state: JournalState,
    /// The appends that are acknowledged once they are durable.
    waiters: WaiterQueue<T>,
    /// The start boundary of each batch that is invisible to readers until the batch is durable.
    visibility_barriers: VecDeque<LogOffsetMetadata>,
    /// The latest consecutive writes that appends wait for, which a commit copies to the journal.
    journal_tail: VecDeque<Extent>,
    journal_tail_bytes: u64,
    /// The base offset and file of each unsynced segment, and of the last written segment.
    open_segments: VecDeque<(Offset, File)>,
    background_sync: DeferredTask,
    /// Whether the segments must be synced even if the journal contains all of their unsynced
    /// bytes.
    is_sync_requested: bool,
    /// Whether syncs are suspended until the [`PartitionTimer::RetrySync`] timer fires.
    is_backing_off: bool,
    permit: PermitState,
}

impl<T: RequestId> DurabilityState<T> {
    pub(crate) fn new(synced_end: LogOffsetMetadata) -> Self {
        Self {
            synced_end,
            durable_offset: synced_end.offset,
            in_flight_sync: None,
            writeback_end: Default::default(),
            is_writeback_running: false,
            journal_state: JournalState::Idle,
            waiters: WaiterQueue::new(),
            visibility_barriers: VecDeque::new(),
            journal_tail: VecDeque::new(),
            journal_tail_bytes: 0,
            open_segments: VecDeque::new(),
            background_sync: DeferredTask::default(),
            is_sync_requested: false,
            is_backing_off: false,
            permit: PermitState::default(),
        }
    }

    pub(crate) fn get_synced_end(&self) -> LogOffsetMetadata {
        self.synced_end
    }

    pub(crate) fn get_durable_offset(&self) -> Offset {
        self.durable_offset
    }

    pub(crate) fn get_journal_tail_bytes(&self) -> u64 {
        self.journal_tail_bytes
    }

    pub(crate) fn is_syncing(&self) -> bool {
        self.in_flight_sync.is_some()
    }

    pub(crate) fn is_journaling(&self) -> bool {
        self.journal_state == JournalState::Committing
    }

    /// Returns whether no sync, writeback or journal commit is queued or in flight.
    pub(crate) fn is_idle(&self) -> bool {
        !self.is_syncing() && !self.is_writeback_running && self.journal_state == JournalState::Idle
    }

    pub(crate) fn has_permit(&self) -> bool {
        self.permit.is_acquired()
    }

    /// Cancels a queued sync permit request. See [`PermitState::dequeue_request`].
    pub(crate) fn dequeue_permit_request(&mut self) -> bool {
        self.permit.dequeue_request()
    }

    #[inline]
    pub(crate) fn add_waiter(&mut self, waiter: AppendWaiter<T>) {
        self.waiters.push(waiter);
    }

    /// Adds a waiter for `end_offset`, so that the log is made durable up to that offset without
    /// `SYNC_DELAY`.
    pub(crate) fn request_durability(&mut self, end_offset: Offset) {
        if end_offset > self.durable_offset && !self.waiters.covers_offset(end_offset) {
            self.waiters.push(AppendWaiter::for_sync(None, end_offset));
        }
    }

    /// Acknowledges the `waiters` whose batches end at or before `durable_offset`.
    #[inline]
    pub(crate) fn complete_waiters(
        &mut self,
        context: &mut ShardContext<T>,
        log_start_offset: Offset,
    ) {
        self.waiters.complete_waiters_up_to(context, self.durable_offset, log_start_offset);
    }

    pub(crate) fn fail_waiters(&mut self, context: &mut ShardContext<T>, error: &Error) {
        self.waiters.fail_waiters(context, error);
    }

    pub(crate) fn add_visibility_barrier(&mut self, barrier_boundary: LogOffsetMetadata) {
        self.visibility_barriers.push_back(barrier_boundary);
    }

    pub(crate) fn clear_visibility_barriers(&mut self) {
        self.visibility_barriers.clear();
    }

    /// Removes the `visibility_barriers` before `durable_offset`. Returns the first remaining
    /// barrier or `written_end`, whichever is lower.
    #[inline]
    pub(crate) fn advance_visible_end(
        &mut self,
        durable_offset: Offset,
        written_end: LogOffsetMetadata,
    ) -> LogOffsetMetadata {
        while self
            .visibility_barriers
            .front()
            .is_some_and(|barrier_boundary| barrier_boundary.offset < durable_offset)
        {
            self.visibility_barriers.pop_front();
        }
        self.visibility_barriers
            .front()
            .map_or(written_end, |barrier_boundary| written_end.min(*barrier_boundary))
    }

    pub(crate) fn get_open_file(&self, segment_base_offset: Offset) -> Option<&File> {
        self.open_segments
            .iter()
            .rfind(|(base_offset, _)| *base_offset == segment_base_offset)
            .map(|(_, file)| file)
    }

    /// Closes the segment files if they are synced up to `log_end`.
    pub(crate) fn close_files_if_synced(&mut self, log_end: LogOffsetMetadata) {
        if self.synced_end == log_end {
            self.open_segments.clear();
        }
    }

    /// Returns whether the next write may open a new segment. The limit is `OPEN_SEGMENT_COUNT_MAX`
    /// open segments, or 1 under file descriptor pressure. At half the limit, requests a sync,
    /// which closes the earlier segments.
    pub(crate) fn reserve_segment_descriptor(
        &mut self,
        context: &ShardContext<T>,
        written_end: LogOffsetMetadata,
    ) -> bool {
        let has_fd_pressure = context.fd_pressure.is_imminent(context.now.monotonic);
        let open_segment_limit = if has_fd_pressure { 1 } else { OPEN_SEGMENT_COUNT_MAX };
        if self.open_segments.len() >= open_segment_limit {
            self.close_files_if_synced(written_end);
        }
        self.is_sync_requested |= 2 * self.open_segments.len() >= open_segment_limit;
        self.open_segments.len() < open_segment_limit
    }

    /// Records that `extent` has been written to `file`, and schedules its sync and its writeback.
    pub(crate) fn record_write(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        extent: Extent,
        file: Option<File>,
    ) {
        let written_end = extent.end_boundary;
        let size_bytes = extent.get_size_bytes();
        let base_offset = extent.start_boundary.segment;
        if self.get_open_file(base_offset).is_none() {
            self.open_segments.extend(file.map(|file| (base_offset, file)));
        }
        self.journal_tail_bytes += size_bytes;
        if self.waiters.is_empty()
            || !spec.config.journal_enabled
            || self.journal_tail_bytes > JOURNALED_TAIL_BYTES_MAX
        {
            self.clear_journal_tail();
        } else if size_bytes > 0 {
            self.journal_tail.push_back(extent);
        }
        if self.background_sync.mark_scheduled() {
            let sync_delay = SYNC_DELAY.min(spec.config.flush_interval);
            context.set_timer(sync_delay, spec.id, PartitionTimer::Sync);
        }
        // With writes of `WRITEBACK_BYTES / 2` or more, the disk is the bottleneck, and a single
        // sync costs less than incremental writeback.
        if size_bytes < WRITEBACK_BYTES / 2 {
            self.start_writeback(context, spec.id, written_end);
        }
    }

    fn start_writeback(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
        written_end: LogOffsetMetadata,
    ) {
        let LogOffsetMetadata { segment, position, .. } = written_end;
        let (clean_base_offset, clean_position) =
            self.writeback_end.max((self.synced_end.segment, self.synced_end.position));
        let start_position = if clean_base_offset == segment { clean_position } else { 0 };
        let phase_bytes = u64::from(partition_id.index) * WRITEBACK_PHASE_BYTES;
        let end_position = position.saturating_sub((position + phase_bytes) % WRITEBACK_BYTES);
        let awaits_segment_sync = !self.waiters.is_empty() && self.journal_tail.is_empty();
        if end_position <= start_position || self.is_writeback_running || awaits_segment_sync {
            return;
        }
        let Some(file) = self.get_open_file(segment).cloned() else { return };
        self.writeback_end = (segment, end_position);
        self.is_writeback_running = true;
        context.spawn_partition_job(partition_id, async move |disk: Disk| {
            let writeback_length = (end_position - start_position) as u32;
            // The next sync writes any pages that remain dirty, and reports any error.
            let _ = disk.start_writeback(&file, start_position, writeback_length).await;
            PartitionEvent::WritebackFinished
        });
    }

    pub(crate) fn finish_writeback(&mut self) {
        self.is_writeback_running = false;
    }

    /// Requests a sync of the segments, even if the journal contains all of their unsynced bytes.
    pub(crate) fn request_sync(&mut self) {
        self.is_sync_requested = true;
    }

    pub(crate) fn handle_sync_timer(&mut self) {
        self.background_sync.handle_timer();
    }

    /// Returns whether the first of `waiters` ends at or before `written_end`, while no foreground
    /// sync or journal commit is in flight.
    fn needs_foreground_sync(&self, written_end: LogOffsetMetadata) -> bool {
        self.journal_state != JournalState::Committing
            && self.in_flight_sync != Some(SyncKind::Foreground)
            && self
                .waiters
                .get_first_end_offset()
                .is_some_and(|waiter_end_offset| waiter_end_offset <= written_end.offset)
    }

    /// Starts a sync or queues the partition for the next journal commit, if either is due.
    /// `captured_recovery_point` is the recovery point of a checkpoint that is waiting for a sync.
    pub(crate) fn start_sync_if_due(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        written_end: LogOffsetMetadata,
        captured_recovery_point: Option<LogOffsetMetadata>,
    ) {
        if self.needs_foreground_sync(written_end) {
            if !self.can_journal_tail() {
                return self.start_sync(context, spec, written_end, SyncKind::Foreground);
            }
            if self.journal_state == JournalState::Idle {
                context.journal_commit_queue.push_back(spec.id);
            }
            self.journal_state = JournalState::Queued;
        }
        if captured_recovery_point.is_some_and(|recovery_point| {
            self.synced_end < recovery_point && recovery_point <= written_end
        }) {
            return self.start_sync(context, spec, written_end, SyncKind::Background);
        }
        // No background sync is needed before the next checkpoint if `durable_offset` has reached
        // `written_end`, or a waiter will force it to.
        if self.durable_offset >= written_end.offset
            || self.waiters.covers_offset(written_end.offset)
        {
            self.background_sync.clear_due_flag();
        }
        self.is_sync_requested &= self.synced_end < written_end;
        if (self.is_sync_requested || self.background_sync.is_due())
            && !self.is_syncing()
            && !self.is_backing_off
            && context.get_permit_pool(PermitKind::Sync).acquire_permit(spec.id, &mut self.permit)
        {
            self.start_sync(context, spec, written_end, SyncKind::Background);
        }
    }

    /// Starts a sync up to `written_end`. Does nothing while a sync is in flight, because the
    /// completion of that sync calls [`Self::start_sync_if_due`] again.
    fn start_sync(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        written_end: LogOffsetMetadata,
        sync_kind: SyncKind,
    ) {
        if self.is_syncing() || self.is_backing_off {
            return;
        }
        self.in_flight_sync = Some(sync_kind);
        self.background_sync.clear_due_flag();
        self.is_sync_requested = false;
        context.foreground_sync_count += usize::from(sync_kind == SyncKind::Foreground);
        let segment_files: Vec<_> =
            self.open_segments.iter().map(|(_, file)| file.clone()).collect();
        let has_new_segments = written_end.segment > self.synced_end.segment;
        let directory = spec.path.clone();
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            PartitionEvent::SyncFinished(
                sync_segments(
                    &disk,
                    &directory,
                    &segment_files,
                    has_new_segments,
                    sync_kind,
                    written_end,
                )
                .await,
            )
        });
    }

    /// Clears `in_flight_sync` and releases the sync permit, after the sync job has succeeded or
    /// failed.
    pub(crate) fn finish_sync(&mut self, context: &mut ShardContext<T>) {
        let was_foreground = self.in_flight_sync.take() == Some(SyncKind::Foreground);
        context.foreground_sync_count -= usize::from(was_foreground);
        context.get_permit_pool(PermitKind::Sync).release_permit(&mut self.permit);
    }

    /// Records a successful sync up to `synced_end`, and closes the files of the segments before
    /// `synced_end.segment`.
    pub(crate) fn advance_synced_end(&mut self, synced_end: LogOffsetMetadata) {
        self.synced_end = synced_end;
        self.open_segments.retain(|(base_offset, _)| *base_offset >= synced_end.segment);
    }

    /// Records that a sync or a journal commit has made the log durable up to `end_offset`.
    pub(crate) fn advance_durable_offset(&mut self, end_offset: Offset) {
        self.durable_offset = self.durable_offset.max(end_offset);
        while let Some(extent) =
            self.journal_tail.pop_front_if(|extent| extent.end_boundary.offset <= end_offset)
        {
            self.journal_tail_bytes -= extent.get_size_bytes();
        }
    }

    /// Schedules the retry of a sync that ended with [`SyncResult::NotStarted`].
    pub(crate) fn schedule_retry(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
    ) {
        self.is_backing_off = true;
        self.is_sync_requested = true;
        context.set_timer(RETRY_INTERVAL, partition_id, PartitionTimer::RetrySync);
    }

    pub(crate) fn handle_retry_timer(&mut self) {
        self.is_backing_off = false;
    }

    pub(crate) fn clear_journal_tail(&mut self) {
        self.journal_tail = VecDeque::new();
        self.journal_tail_bytes = 0;
    }

    /// Returns whether `journal_tail` has every batch that is written but not durable.
    fn can_journal_tail(&self) -> bool {
        self.journal_tail
            .front()
            .is_some_and(|extent| extent.start_boundary.offset <= self.durable_offset)
    }

    /// Resets `journal_state` to `Idle`.
    pub(crate) fn leave_journal_commit(&mut self) {
        self.journal_state = JournalState::Idle;
    }

    /// Moves `journal_tail` into `commit`, and returns the offset that the commit makes durable. If
    /// `commit` is `None` or `journal_tail` is incomplete, syncs the segments instead and returns
    /// `None`.
    pub(crate) fn join_journal_commit(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        generation: u32,
        written_end: LogOffsetMetadata,
        commit: Option<&mut JournalCommit>,
    ) -> Option<Offset> {
        if !self.needs_foreground_sync(written_end) {
            return None;
        }
        let Some(commit) = commit.filter(|_| self.can_journal_tail()) else {
            self.start_sync(context, spec, written_end, SyncKind::Foreground);
            return None;
        };
        self.journal_state = JournalState::Committing;
        self.journal_tail_bytes = 0;
        for Extent { start_boundary, bytes, .. } in self.journal_tail.drain(..) {
            let entry_location = EntryLocation {
                partition_id: spec.id,
                generation,
                segment_base_offset: start_boundary.segment,
                position: start_boundary.position as u32,
            };
            commit.push(entry_location, bytes);
        }
        Some(written_end.offset)
    }
}

/// Syncs `files`, and then `directory` if `has_new_segments` is true.
async fn sync_segments(
    disk: &Disk,
    directory: &Path,
    files: &[File],
    has_new_segments: bool,
    sync_kind: SyncKind,
    written_end: LogOffsetMetadata,
) -> SyncResult {
    let mut directory_file = None;
    if has_new_segments {
        match disk.open(directory, OpenMode::Read).await {
            Ok(file) => directory_file = Some(file),
            Err(error) => return SyncResult::NotStarted(error),
        }
    }
    let sync_job = async {
        for file in files {
            disk.sync_file(file, sync_kind == SyncKind::Foreground).await?;
        }
        match &directory_file {
            Some(file) => disk.sync_open_directory(file).await,
            None => Ok(()),
        }
    };
    match sync_job.await {
        Ok(()) => SyncResult::Completed(written_end),
        Err(error) => {
            // If the boot marker cannot be deleted, the next recovery reports lost pages as
            // corruption, which is safe.
            let _ = boot_marker::remove_markers(disk, directory).await;
            SyncResult::Failed(error)
        }
    }
}
