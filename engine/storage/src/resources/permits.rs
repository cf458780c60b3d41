//! Concurrency limits for the background syncs, checkpoints and compactions of a shard's
//! partitions.

use std::collections::VecDeque;

use crate::ids::PartitionId;

#[derive(Clone, Copy)]
pub(crate) enum PermitKind {
    Sync,
    Checkpoint,
    Compaction,
}

impl PermitKind {
    pub(crate) const ALL: [Self; 3] = [Self::Sync, Self::Checkpoint, Self::Compaction];

    /// Returns the number of permits of this `PermitKind` per shard. The capacities leave most I/O
    /// workers available for client appends.
    pub(crate) fn get_capacity(self) -> usize {
        match self {
            Self::Sync => 16,
            Self::Checkpoint => 8,
            Self::Compaction => 1,
        }
    }
}

/// The state of one partition in one [`PermitPool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PermitState {
    #[default]
    None,
    Queued,
    Acquired,
}

impl PermitState {
    pub(crate) fn is_acquired(self) -> bool {
        self == Self::Acquired
    }

    /// Changes `Queued` to `None`, so that the partition can request the permit again. Returns
    /// whether the state was `Queued`.
    pub(crate) fn dequeue_request(&mut self) -> bool {
        let was_queued = *self == Self::Queued;
        if was_queued {
            *self = Self::None;
        }
        was_queued
    }
}

pub(crate) struct PermitPool {
    available_count: usize,
    wait_queue: VecDeque<PartitionId>,
}

impl PermitPool {
    pub(crate) fn new(kind: PermitKind) -> Self {
        Self { available_count: kind.get_capacity(), wait_queue: VecDeque::new() }
    }

    /// Acquires a permit if `available_count` is positive, and otherwise adds `partition_id` to
    /// `wait_queue`. Returns whether `permit` is `Acquired`.
    pub(crate) fn acquire_permit(
        &mut self,
        partition_id: PartitionId,
        permit: &mut PermitState,
    ) -> bool {
        if *permit == PermitState::None && self.available_count > 0 {
            self.available_count -= 1;
            *permit = PermitState::Acquired;
        } else if *permit == PermitState::None {
            self.wait_queue.push_back(partition_id);
            *permit = PermitState::Queued;
        }
        *permit == PermitState::Acquired
    }

    pub(crate) fn release_permit(&mut self, permit: &mut PermitState) {
        if *permit == PermitState::Acquired {
            self.available_count += 1;
            *permit = PermitState::None;
        }
    }

    /// Pops the first partition from `wait_queue` if `available_count` is positive.
    pub(crate) fn pop_waiter(&mut self) -> Option<PartitionId> {
        if self.available_count > 0 { self.wait_queue.pop_front() } else { None }
    }
}

#[cfg(test)]
impl PermitPool {
    pub(crate) fn get_available_count(&self) -> usize {
        self.available_count
    }

    pub(crate) fn set_available_count(&mut self, available_count: usize) {
        self.available_count = available_count;
    }

    pub(crate) fn list_waiters(&self) -> Vec<PartitionId> {
        self.wait_queue.iter().copied().collect()
    }
}
