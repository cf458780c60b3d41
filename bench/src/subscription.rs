//! The state of a run's consumer groups, which their members share with the run's coordinator.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use crate::CellConfig;

/// The current assignment of one group member.
#[derive(Default)]
pub(crate) struct MemberAssignment {
    /// The number of assigned partitions, which is 0 while the member joins.
    pub(crate) partition_count: AtomicUsize,
    /// The sorted partitions of a member of uringlog's generator.
    partitions: Mutex<Vec<u32>>,
}

impl MemberAssignment {
    pub(crate) fn set_partitions(&self, partitions: Vec<u32>) {
        let partition_count = partitions.len();
        *self.partitions.lock().unwrap_or_else(PoisonError::into_inner) = partitions;
        self.partition_count.store(partition_count, SeqCst);
    }

    pub(crate) fn get_partitions(&self) -> Vec<u32> {
        self.partitions.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// A consumer group that reads one topic.
pub(crate) struct Subscription {
    pub(crate) group_id: String,
    pub(crate) topic_index: usize,
    pub(crate) members: Vec<MemberAssignment>,
    /// For each partition, the offset after the last record that the group consumed.
    pub(crate) consumed_offsets: Vec<AtomicI64>,
}

impl Subscription {
    /// Creates `fan_out` groups for each of `topic_names`, or none if `cell` uses no groups. The
    /// group at index `i` reads the topic at index `i % topic_names.len()`.
    pub(crate) fn create_groups(cell: &CellConfig, topic_names: &[String]) -> Vec<Self> {
        let Some(member_count) = cell.get_group_size() else { return Vec::new() };
        let create_group = |group_index: usize| {
            let topic_index = group_index % topic_names.len();
            Self {
                group_id: format!(
                    "{}-g{}",
                    topic_names[topic_index],
                    group_index / topic_names.len()
                ),
                topic_index,
                members: (0..member_count).map(|_| MemberAssignment::default()).collect(),
                consumed_offsets: (0..cell.partitions).map(|_| AtomicI64::new(0)).collect(),
            }
        };
        (0..cell.consumer.fan_out * topic_names.len()).map(create_group).collect()
    }

    /// Returns whether every member has partitions, and all partitions are assigned.
    pub(crate) fn is_stable(&self) -> bool {
        let partition_counts =
            Vec::from_iter(self.members.iter().map(|member| member.partition_count.load(SeqCst)));
        !partition_counts.contains(&0)
            && partition_counts.iter().sum::<usize>() == self.consumed_offsets.len()
    }

    pub(crate) fn get_consumed_offset(&self, partition: u32) -> i64 {
        self.consumed_offsets[partition as usize].load(Relaxed)
    }
}
