//! Per-partition counts of the appends that one reactor is waiting for.

use foldhash::HashMap;
use uringlog_storage::raw::PartitionId;

/// The number of pending appends of each partition. A partition's entry is removed when its count
/// reaches 0.
#[derive(Default)]
pub(crate) struct AppendCounts(HashMap<PartitionId, usize>);

impl AppendCounts {
    pub(super) fn contains(&self, partition: PartitionId) -> bool {
        self.0.contains_key(&partition)
    }

    pub(crate) fn add_append(&mut self, partition: PartitionId) {
        *self.0.entry(partition).or_default() += 1;
    }

    pub(crate) fn remove_append(&mut self, partition: PartitionId) {
        let append_count = self.0.get_mut(&partition).expect("the append was added");
        *append_count -= 1;
        if *append_count == 0 {
            self.0.remove(&partition);
        }
    }
}
