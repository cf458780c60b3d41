//! Updates the [`ReplicaSpec`] of each of a core's replicas from a new metadata image.
//!
//! Only the topics in the [`ImageDelta`] are processed. All topics are processed for the first
//! image, after a skipped image, and when a broker or a default setting changes.

use std::sync::Arc;
use std::time::Duration;

use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{LogOrigin, PartitionId, RequestId, ShardRequest, ShardState, TopicId};

use super::context::{ReplicaContext, StorageOperation};
use super::replica::{LogFileState, Replica};
use super::{ReplicaManager, ReplicaManagerConfig, ReplicaSpec};
use crate::image::{ImageDelta, MetadataImage, TopicImage, get_owner_core};

impl<T: RequestId> ReplicaManager<T> {
    /// Applies a newer `image`. `delta` is its difference from an earlier image, and is ignored
    /// unless `delta.base_version` is the version of the last applied image. Role changes take
    /// effect before this method returns.
    pub fn set_image(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        image: Arc<MetadataImage>,
        delta: &ImageDelta,
        get_log_config: impl Fn(TopicId) -> Arc<LogConfig>,
    ) {
        let was_registered = self.is_registered;
        self.is_registered = image
            .is_registered(self.shared_state.config.node, self.shared_state.config.incarnation);
        if !self.is_registered {
            return;
        }
        let previous_image = std::mem::replace(&mut self.shared_state.image, image.clone());
        let affected_topic_ids = if was_registered && delta.is_applicable_to(&previous_image) {
            for &topic in delta.deleted_topic_ids.iter().chain(&delta.changed_topic_ids) {
                let previous_partition_count = previous_image
                    .topics
                    .get(&topic)
                    .map_or(0, |topic| topic.record.partition_count);
                (0..previous_partition_count)
                    .for_each(|index| self.clear_spec_if_unassigned(PartitionId { topic, index }));
            }
            delta.changed_topic_ids.clone()
        } else {
            for partition_id in Vec::from_iter(self.replicas.keys().copied()) {
                self.clear_spec_if_unassigned(partition_id);
            }
            image.topics.keys().copied().collect()
        };
        let have_brokers_changed = image.brokers != previous_image.brokers;
        for topic in affected_topic_ids {
            self.update_topic_specs(
                now,
                shard,
                &image.topics[&topic],
                &get_log_config(topic),
                have_brokers_changed,
            );
        }
        self.poll(now, shard);
    }

    /// Schedules the removal of the local replica of partition `partition_id`, if the image no longer assigns
    /// the partition to this node.
    fn clear_spec_if_unassigned(&mut self, partition_id: PartitionId) {
        let node = self.shared_state.config.node;
        if let Some(replica) = self.replicas.get_mut(&partition_id)
            && self
                .shared_state
                .image
                .get_partition(partition_id)
                .is_none_or(|partition| !partition.replicas.contains(&node))
        {
            replica.spec = None;
            self.shared_state.ready_queue.push_back(partition_id);
        }
    }

    /// Creates or updates the replicas of `topic` that this core owns, and adds the changed
    /// replicas to `ready_queue`.
    fn update_topic_specs(
        &mut self,
        now: Duration,
        shard: &mut ShardState<T>,
        topic: &TopicImage,
        log_config: &Arc<LogConfig>,
        have_brokers_changed: bool,
    ) {
        let ReplicaManagerConfig { node, core_index, core_count, .. } = self.shared_state.config;
        let topic_name = &topic.record.name;
        let replication_config =
            self.shared_state.image.get_replication_config().with_overrides(&topic.record.settings);
        for (index, partition) in (0..).zip(&topic.partitions) {
            if !partition.replicas.contains(&node)
                || get_owner_core(topic_name, index, core_count) != core_index
            {
                continue;
            }
            let partition_id = PartitionId { topic: topic.record.id, index };
            let min_isr = partition.get_effective_min_isr(replication_config);
            let replica = self.replicas.entry(partition_id).or_insert_with(|| {
                let log_directory =
                    self.shared_state.config.data_directory.join(format!("{topic_name}-{index}"));
                Replica::new(log_directory.into(), LogFileState::Missing(LogOrigin::default()))
            });
            let has_new_config =
                replica.spec.as_ref().is_none_or(|spec| spec.log_config != *log_config);
            if has_new_config && replica.file_state == LogFileState::Online {
                let mut context = ReplicaContext {
                    partition_id,
                    now,
                    shard,
                    shared_state: &mut self.shared_state,
                    next_deadline: None,
                };
                context.send_storage_request(
                    StorageOperation::Untracked,
                    ShardRequest::Configure(log_config.clone()),
                );
            }
            let has_new_registration = replica.spec.as_ref().is_none_or(|spec| {
                spec.partition.version != partition.version || spec.min_isr != min_isr
            });
            if has_new_config || have_brokers_changed || has_new_registration {
                let spec = ReplicaSpec {
                    partition: partition.clone(),
                    min_isr,
                    log_config: log_config.clone(),
                };
                shard.set_redundant(partition_id, spec.is_redundant(node));
                replica.spec = Some(spec);
                self.shared_state.ready_queue.push_back(partition_id);
            }
        }
    }
}
