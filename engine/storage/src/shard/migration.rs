//! Moves partitions between the shards of one data directory, without closing their files.
//!
//! The caller stops sending requests to the partitions, [begins](ShardState::begin_export) their
//! export, and [polls](ShardState::poll_export) it until their jobs have ended. Both shards must use
//! the same monotonic clock. A partition's entries stay in the journal of its previous shard, under
//! a lease, until the partition has synced its segments.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::time::Duration;

use foldhash::HashSet;

use super::ShardState;
use crate::ids::PartitionId;
use crate::journal::JournalLease;
use crate::partition::Partition;
use crate::partition::context::PartitionTimer;
use crate::request::RequestId;

/// The partitions that are leaving a shard. No shard serves them until they are
/// [imported](ShardState::import_partitions).
pub struct PartitionExport<T> {
    /// The partitions that are still in the shard, because they have a job in progress.
    remaining_ids: Vec<PartitionId>,
    partitions: Vec<(Box<Partition<T>>, Vec<JournalLease>)>,
    timers: Vec<Reverse<(Duration, PartitionId, PartitionTimer)>>,
}

impl<T> fmt::Debug for PartitionExport<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("PartitionExport");
        fields.field("remaining_ids", &self.remaining_ids).finish_non_exhaustive()
    }
}

impl<T: RequestId> ShardState<T> {
    /// Iterates over the partitions that are being created, which an export would not include.
    pub fn iter_pending_creations(&self) -> impl Iterator<Item = PartitionId> {
        self.pending_creations.iter().copied()
    }

    /// Iterates over the partitions whose export would have to wait for a background sync or a
    /// checkpoint, or to cancel a compaction.
    pub fn iter_busy_partitions(&self) -> impl Iterator<Item = PartitionId> {
        let busy_partitions =
            self.partitions.iter().filter(|(_, partition)| partition.has_background_job());
        busy_partitions.map(|(id, _)| *id)
    }

    /// Starts to export the partitions that match `is_selected`. They must get no further request.
    pub fn begin_export(
        &mut self,
        is_selected: impl Fn(PartitionId) -> bool,
    ) -> PartitionExport<T> {
        let remaining_ids =
            Vec::from_iter(self.partitions.keys().copied().filter(|id| is_selected(*id)));
        for id in &remaining_ids {
            self.update_partition(*id, |partition, _| partition.begin_export());
        }
        PartitionExport { remaining_ids, partitions: Vec::new(), timers: Vec::new() }
    }

    /// Moves the partitions whose jobs have ended into `export`, and returns whether `export` is
    /// complete. Call it after each [`run_iteration`](Self::run_iteration).
    pub fn poll_export(&mut self, export: &mut PartitionExport<T>) -> bool {
        // A lease on entries that a queued release covers would never end.
        self.apply_journal_releases();
        let mut exported_ids = HashSet::default();
        for id in std::mem::take(&mut export.remaining_ids) {
            let Some(partition) = self.partitions.get(&id) else { continue };
            if !partition.can_export() || self.context.seek_counts.contains_key(&id) {
                export.remaining_ids.push(id);
                continue;
            }
            let leases = self.journal_writer.export_leases(self.context.now.monotonic, id);
            export
                .partitions
                .extend(self.partitions.remove(&id).map(|partition| (partition, leases)));
            // `evict_partition` would defer the close of each shared file. If the next shard deferred
            // it too, neither would ever have the last handle.
            for base_offset in self.context.file_cache.list_base_offsets(id) {
                self.context.file_cache.remove(id, base_offset);
            }
            exported_ids.insert(id);
        }
        if !exported_ids.is_empty() {
            self.context.partition_count = self.partitions.len();
            let mut timers = std::mem::take(&mut self.context.timers).into_vec();
            export
                .timers
                .extend(timers.extract_if(.., |Reverse((_, id, _))| exported_ids.contains(id)));
            self.context.timers = BinaryHeap::from(timers);
        }
        export.remaining_ids.is_empty()
    }

    /// Starts to serve the partitions of `export`.
    ///
    /// # Panics
    ///
    /// If `export` is not complete.
    pub fn import_partitions(&mut self, export: PartitionExport<T>) {
        assert!(export.remaining_ids.is_empty(), "{export:?} is not complete");
        for (partition, leases) in export.partitions {
            let id = partition.get_spec().id;
            let has_journal_leases = !leases.is_empty();
            self.journal_writer.import_leases(id, leases);
            self.partitions.insert(id, partition);
            self.update_partition(id, |partition, _| partition.finish_import(has_journal_leases));
        }
        self.context.partition_count = self.partitions.len();
        self.context.timers.extend(export.timers);
    }
}
