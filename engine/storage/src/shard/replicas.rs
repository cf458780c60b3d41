//! The operations that the replication layer calls on a shard. The public methods do not wait for
//! I/O, so they take no request id.

use std::path::Path;

use bytes::Bytes;

use super::ShardState;
use crate::error::Error;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::log::{LogState, files};
use crate::partition::context::{JobClass, JobResult};
use crate::partition::{IsrProgress, LeaderOffsets, ReplicaPosition, ReplicaRole};
use crate::request::{LogOrigin, RequestId};
use crate::topic::PartitionSpec;
use crate::{layout, node};

impl<T: RequestId> ShardState<T> {
    /// Returns the `ReplicaPosition` of partition `id`. Fails if the partition is unknown, offline
    /// or failed.
    pub fn get_replica_position(&self, id: PartitionId) -> Result<ReplicaPosition, Error> {
        self.partitions.get(&id).ok_or(Error::UnknownPartition)?.get_replica_position()
    }

    /// Returns the latest epoch at or before `epoch` that has batches in replica `id`, and its end
    /// offset.
    pub fn get_epoch_end(
        &self,
        id: PartitionId,
        epoch: LeaderEpoch,
    ) -> (Option<LeaderEpoch>, Offset) {
        self.partitions.get(&id).map(|partition| partition.get_epoch_end(epoch)).unwrap_or_default()
    }

    /// Returns the leader epochs of the batches of replica `id` from `offset` on, each with its
    /// start offset.
    pub fn list_epochs_from(&self, id: PartitionId, offset: Offset) -> &[(LeaderEpoch, Offset)] {
        self.partitions.get(&id).map_or(&[], |partition| partition.list_epochs_from(offset))
    }

    /// Sets whether compaction retains the tombstones of partition `id`. While `retains_tombstones`
    /// is true, a leader's [`ReplicaPosition::expired_tombstone_end`] does not advance.
    pub fn set_tombstone_retention(&mut self, id: PartitionId, retains_tombstones: bool) {
        self.update_partition(id, |partition, _| {
            partition.set_tombstone_retention(retains_tombstones)
        });
    }

    /// Assigns `role` to replica `id`. A leader that becomes a follower fails its pending requests.
    pub fn set_role(&mut self, id: PartitionId, role: ReplicaRole) {
        self.update_partition(id, |partition, context| partition.set_role(context, role));
    }

    /// Sets the `isr_progress` of leader `id`: the minimum offsets of its in-sync followers.
    pub fn set_isr_progress(&mut self, id: PartitionId, isr_progress: IsrProgress) {
        self.update_partition(id, |partition, context| {
            partition.set_isr_progress(context, isr_progress)
        });
    }

    /// Makes the log of leader `id` and its followers durable up to `end_offset` without delay.
    pub fn request_durability(&mut self, id: PartitionId, end_offset: Offset) {
        self.update_partition(id, |partition, _| partition.request_durability(end_offset));
    }

    /// Passes `leader_offsets` and `batches`, which may be empty and end at `end_offset`, from the
    /// leader of `epoch` to follower `id`. If any batch is invalid, appends no batch and fails with
    /// [`Error::Corrupt`].
    pub fn append_as_follower(
        &mut self,
        id: PartitionId,
        batches: Bytes,
        end_offset: Offset,
        epoch: LeaderEpoch,
        leader_offsets: LeaderOffsets,
    ) -> Result<(), Error> {
        let mut result = Err(Error::UnknownPartition);
        self.update_partition(id, |partition, context| {
            result =
                partition.append_as_follower(context, batches, end_offset, epoch, leader_offsets)
        });
        result
    }

    /// Marks replica `id` so that its removal quarantines its files instead of deleting them,
    /// because they may contain the only copy of some records.
    pub fn retain_files(&mut self, id: PartitionId) {
        self.update_partition(id, |partition, _| partition.retain_files());
    }

    /// Deletes the quarantined files of the replica at `partition_path`, if any exist.
    pub fn delete_retained_files(&mut self, id: PartitionId, partition_path: &Path) {
        let retained_path = layout::get_quarantine_path(partition_path, id);
        self.context.spawn_job(JobClass::Background, async move |disk| {
            if let Err(error) = files::remove_partition_directory(&disk, &retained_path).await {
                tracing::warn!(
                    "cannot delete the quarantined replica {}: {error}",
                    retained_path.display()
                );
            }
            JobResult::CleanupFinished
        });
    }

    /// Returns the id of the next replica that has failed, or whose `ReplicaPosition` has changed.
    pub fn poll_changed_replica(&mut self) -> Option<PartitionId> {
        self.context.changed_replicas.pop()
    }

    pub(super) fn create_replica(&mut self, request_id: T, spec: PartitionSpec, origin: LogOrigin) {
        if self.context.disk_space_monitor.is_full() {
            return self.context.send_response(request_id, Err(Error::DiskFull));
        }
        let mut log = LogState::new(spec.id, origin.log_start_offset, &spec.config);
        log.expired_tombstone_end = Some(origin.expired_tombstone_end);
        log.generation = self.last_generation + 1;
        log.durable_high_watermark = Some(log.get_end_boundary());
        self.pending_creations.insert(spec.id);
        self.context.spawn_job(JobClass::Background, async move |disk| {
            let log = node::create_replica(&disk, &spec.path, &mut log).await.map(|()| log);
            JobResult::PartitionCreated(request_id, Box::new((spec, log)))
        });
    }
}
