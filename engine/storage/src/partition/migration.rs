//! The states in which a partition can move to another shard. Its staged batches, waiters and
//! delayed reads move with it, but a job cannot.

use super::Partition;
use crate::request::RequestId;
use crate::resources::PermitKind;

impl<T: RequestId> Partition<T> {
    /// Returns whether a background sync, a checkpoint or a compaction is in progress, any of which
    /// can delay an export for longer than an append takes.
    pub(crate) fn has_background_job(&self) -> bool {
        self.has_any_permit() || !self.exclusive.is_idle()
    }

    pub(crate) fn begin_export(&mut self) {
        self.is_exporting = true;
    }

    /// Returns whether no job or queue of the shard refers to the partition, other than a permit
    /// wait queue.
    pub(crate) fn can_export(&self) -> bool {
        !self.is_dirty
            && !self.has_running_job()
            && !self.has_background_job()
            && self.durability.is_idle()
            && self.truncation.is_none()
            && self.removal_request_id.is_none()
    }

    /// Prepares an exported partition for its new shard. If `has_journal_leases` is true, syncs the
    /// segments, so that the previous shard can recycle its journal files.
    pub(crate) fn finish_import(&mut self, has_journal_leases: bool) {
        self.is_exporting = false;
        for permit_kind in PermitKind::ALL {
            self.dequeue_permit_request(permit_kind);
        }
        self.compactor.request_pass();
        if has_journal_leases {
            self.request_sync();
        }
    }
}
