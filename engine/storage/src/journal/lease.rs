//! Keeps a shard's journal files until a partition that has moved to another shard syncs the
//! segments that its entries in those files belong to.

use std::sync::{Arc, OnceLock};

use crate::ids::Offset;

/// The reason why a partition no longer holds a [`JournalLease`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LeaseOutcome {
    /// The partition's segments contain the entries, or the partition is deleted.
    Released,
    /// The partition will never sync again, so the next recovery needs the entries.
    RetainedForRecovery,
}

/// A partition's claim on its entries in one journal file of its previous owner. The file and the
/// partition's current owner each have a clone.
#[derive(Clone, Debug)]
pub(crate) struct JournalLease {
    /// The offset up to which the partition must sync its segments to release the lease.
    pub(super) end_offset: Offset,
    outcome: Arc<OnceLock<LeaseOutcome>>,
}

impl JournalLease {
    pub(super) fn new(end_offset: Offset) -> Self {
        Self { end_offset, outcome: Arc::default() }
    }

    /// Returns the outcome that the partition's owner has set, or `None` while the lease is held.
    pub(super) fn get_outcome(&self) -> Option<LeaseOutcome> {
        self.outcome.get().copied()
    }

    pub(super) fn end_lease(self, outcome: LeaseOutcome) {
        self.outcome.set(outcome).expect("only the partition's owner ends a lease, and only once");
    }
}
