//! Decides in each iteration whether the partitions with waiting durable appends use the journal or
//! sync their own segments.
//!
//! The journal reduces the number of syncs but writes bytes twice. It is used when the journal tails
//! total at most `single_partition_journal_bytes`, because a commit changes no file metadata, and so
//! takes half the time and CPU of a segment sync. It is also used when more than
//! `DIRECT_SYNC_COUNT_MAX` segment syncs would otherwise be in flight: for all tails if their mean is
//! at most `SMALL_TAIL_BYTES_MAX`, and otherwise for the tails within that size. A partition whose
//! tail exceeds `JOURNALED_TAIL_BYTES_MAX` always syncs its own segment.

use uringlog_io::Disk;

use super::ShardState;
use crate::journal::{JournalCommit, JournalEvent};
use crate::partition::context::JournalRelease;
use crate::request::RequestId;

const COMMIT_BYTES_MAX: usize = 8 << 20;
/// The maximum number of concurrent segment syncs that have about the latency of one journal
/// commit.
const DIRECT_SYNC_COUNT_MAX: usize = 2;
/// The tail size above which the disk's bandwidth limits throughput, so that concurrent segment
/// syncs are faster than writing the bytes twice.
const SMALL_TAIL_BYTES_MAX: u64 = 64 << 10;

impl<T: RequestId> ShardState<T> {
    pub(super) fn drive_journal(&mut self) {
        if !self.context.journal_commit_queue.is_empty() && !self.journal_writer.is_committing {
            self.start_journal_commit();
        }
        self.apply_journal_releases();
        self.rotate_journal_files();
    }

    pub(super) fn apply_journal_releases(&mut self) {
        for (partition_id, release) in self.context.journal_releases.drain(..) {
            match release {
                JournalRelease::UpToOffset(offset) => {
                    self.journal_writer.release_entries(partition_id, offset)
                }
                JournalRelease::RetainForRecovery => {
                    self.journal_writer.retain_for_recovery(partition_id)
                }
            }
        }
    }

    /// Recycles or deletes the journal files whose entries no partition needs for recovery, and
    /// opens the next journal file.
    fn rotate_journal_files(&mut self) {
        let now = self.context.now.monotonic;
        let must_free_space = self.context.is_closing || self.context.disk_space_monitor.is_full();
        let mut deletable_paths = self.journal_writer.take_deletable_files(now, must_free_space);
        if self.context.is_closing {
            deletable_paths.extend(self.journal_writer.take_spare_file());
        }
        for path in deletable_paths {
            self.context.spawn_journal_job(async move |disk: Disk| {
                // A journal file that is not deleted, or reappears after a crash, only duplicates
                // synced segment data.
                let _ = disk.remove_file(&path).await;
                JournalEvent::FileRemoved
            });
        }
        if !self.context.is_closing
            && let Some(job) = self.journal_writer.create_spare_file_job(now)
        {
            self.context.spawn_journal_job(job);
        }
        for partition_id in self.journal_writer.take_partitions_to_sync() {
            self.update_partition(partition_id, |partition, _| partition.request_sync());
        }
    }

    fn start_journal_commit(&mut self) {
        let mut pending_partition_ids = std::mem::take(&mut self.context.journal_commit_queue);
        let exceeds_direct_sync_limit = pending_partition_ids.len()
            + self.context.foreground_sync_count
            > DIRECT_SYNC_COUNT_MAX;
        let total_tail_bytes: u64 = pending_partition_ids
            .iter()
            .filter_map(|partition_id| self.partitions.get(partition_id))
            .map(|partition| partition.get_journal_tail_bytes())
            .sum();
        let has_small_mean =
            total_tail_bytes <= SMALL_TAIL_BYTES_MAX * pending_partition_ids.len() as u64;
        let single_partition_journal_bytes = self.single_partition_journal_bytes;
        let should_journal_tail = |tail_bytes| {
            total_tail_bytes <= single_partition_journal_bytes
                || (exceeds_direct_sync_limit
                    && (has_small_mean || tail_bytes <= SMALL_TAIL_BYTES_MAX))
        };
        let mut journal_commit = JournalCommit::default();
        let mut end_offsets = Vec::new();
        while journal_commit.get_size_bytes() < COMMIT_BYTES_MAX
            && let Some(partition_id) = pending_partition_ids.pop_front()
        {
            let Some(partition) = self.partitions.get_mut(&partition_id) else { continue };
            let should_use_journal = should_journal_tail(partition.get_journal_tail_bytes())
                && self.journal_writer.is_available();
            end_offsets.extend(
                partition
                    .join_journal_commit(
                        &mut self.context,
                        should_use_journal.then_some(&mut journal_commit),
                    )
                    .map(|end_offset| (partition_id, end_offset)),
            );
        }
        self.context.journal_commit_queue = pending_partition_ids;
        if !end_offsets.is_empty() {
            let now = self.context.now.monotonic;
            let commit_job =
                self.journal_writer.create_commit_job(now, journal_commit, end_offsets);
            self.context.spawn_journal_job(commit_job);
        }
    }

    pub(super) fn handle_journal_event(&mut self, event: JournalEvent) {
        self.journal_writer.handle_event(self.context.now.monotonic, &event);
        if let JournalEvent::CommitFinished(end_offsets, result) = event {
            for (partition_id, end_offset) in end_offsets {
                self.update_partition(partition_id, |partition, context| {
                    partition.finish_journal_commit(context, result.is_ok().then_some(end_offset))
                });
            }
        }
    }
}
