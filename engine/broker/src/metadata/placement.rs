//! The mapping of partitions to *hash slots*, the unit in which reactors own partitions and
//! connections. A partition's slot is fixed, and the slot's owner can change.

use uringlog_cluster::image::get_owner_core;
use uringlog_storage::raw::{PartitionId, TopicRecord};

use crate::settings::Settings;

/// With this many slots for each core, two busy partitions rarely share a slot.
const SLOTS_PER_CORE: usize = 64;

/// The index of a hash slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HashSlot(pub(crate) u32);

impl HashSlot {
    pub(crate) fn to_index(self) -> usize {
        self.0 as usize
    }

    /// Returns the slot's owner under static placement, among `core_count` cores.
    pub(crate) fn get_home_core(self, core_count: usize) -> usize {
        self.to_index() % core_count
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotMapping {
    slot_count: u32,
    is_clustered: bool,
}

impl SlotMapping {
    /// A cluster node has one slot for each core, because other nodes compute a partition's core.
    pub(crate) fn new(settings: &Settings) -> Self {
        let is_clustered = settings.is_clustered();
        let slots_per_core = if is_clustered { 1 } else { SLOTS_PER_CORE };
        Self { slot_count: (settings.cores.len().max(1) * slots_per_core) as u32, is_clustered }
    }

    pub(crate) fn iter_slots(self) -> impl ExactSizeIterator<Item = HashSlot> + Clone {
        (0..self.slot_count).map(HashSlot)
    }

    pub(crate) fn get_next_slot(self, slot: HashSlot) -> HashSlot {
        HashSlot((slot.0 + 1) % self.slot_count)
    }

    /// Returns the slot of partition `index` of `topic`.
    pub(super) fn get_slot(self, topic: &TopicRecord, index: u32) -> HashSlot {
        match self.is_clustered {
            true => HashSlot(get_owner_core(&topic.name, index, self.slot_count as usize) as u32),
            false => self.get_standalone_slot(PartitionId { topic: topic.id, index }),
        }
    }

    /// Returns the slot of `partition` on a standalone node. A topic's partitions have consecutive
    /// slots, starting at a slot that its random id selects.
    #[inline]
    pub(crate) fn get_standalone_slot(self, partition: PartitionId) -> HashSlot {
        let first_slot = u32::from(partition.topic.0.as_u128() as u16);
        HashSlot((first_slot + partition.index) % self.slot_count)
    }
}
