//! Offsets committed by open transactions. A commit marker applies them, unless a later record of
//! the same key has been applied: compaction keeps the later record, so replay must give the same
//! result.

use std::collections::BTreeMap;

use uringlog_storage::raw::ProducerId;

use super::group::Group;
use super::record::{CommittedOffset, GroupChange};

/// Pending commits by topic name and partition index, in log order. A superseded commit has the
/// value `None`.
#[derive(Default)]
pub(super) struct PendingOffsets(BTreeMap<String, BTreeMap<i32, PendingCommits>>);

type PendingCommits = Vec<(ProducerId, Option<CommittedOffset>)>;

impl PendingOffsets {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, topic_name: &str, partition: i32) -> bool {
        self.0.get(topic_name).is_some_and(|partitions| partitions.contains_key(&partition))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = (&String, i32)> {
        self.0.iter().flat_map(|(topic_name, partitions)| {
            partitions.keys().map(move |index| (topic_name, *index))
        })
    }

    /// Sets the pending commits for `partition` of `topic_name` to `None` after a non-transactional
    /// commit, or removes them if `is_deletion` is true.
    pub(super) fn supersede_commits(
        &mut self,
        topic_name: &str,
        partition: i32,
        is_deletion: bool,
    ) {
        let Some(partitions) = self.0.get_mut(topic_name) else { return };
        if is_deletion {
            partitions.remove(&partition);
        }
        partitions.get_mut(&partition).into_iter().flatten().for_each(|(_, value)| *value = None);
        if partitions.is_empty() {
            self.0.remove(topic_name);
        }
    }
}

impl<T> Group<T> {
    pub(super) fn apply_transactional_change(
        &mut self,
        producer_id: ProducerId,
        change: GroupChange,
    ) {
        let GroupChange::Offset(topic_name, partition, committed_offset) = change else { return };
        let pending_commits =
            self.pending_offsets.0.entry(topic_name).or_default().entry(partition).or_default();
        pending_commits.retain(|(pending_producer_id, _)| *pending_producer_id != producer_id);
        pending_commits.push((producer_id, committed_offset));
        self.exists = true;
    }

    pub(super) fn end_transaction(&mut self, producer_id: ProducerId, is_commit: bool) {
        self.pending_offsets.0.retain(|topic_name, partitions| {
            partitions.retain(|partition, pending_commits| {
                if let Some(index) = pending_commits
                    .iter()
                    .position(|(pending_producer_id, _)| *pending_producer_id == producer_id)
                    && let Some(committed_offset) =
                        pending_commits.remove(index).1.filter(|_| is_commit)
                {
                    self.committed_offsets
                        .entry(topic_name.clone())
                        .or_default()
                        .insert(*partition, committed_offset);
                    pending_commits[..index].iter_mut().for_each(|(_, value)| *value = None);
                }
                !pending_commits.is_empty()
            });
            !partitions.is_empty()
        });
    }
}
