//! [`TopicInfo`]: one topic's effective configuration on this node, and the routes to its partitions.

use std::path::Path;
use std::sync::Arc;

use uringlog_cluster::image::{NodeId, PartitionRegistration, TopicImage};
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{LeaderEpoch, PartitionId, PartitionSpec, TopicRecord};
use uringlog_wire::ResponseError;

use super::{HashSlot, SlotMapping};

#[derive(Debug, PartialEq)]
pub(crate) struct TopicInfo {
    pub(crate) record: TopicRecord,
    /// The effective `LogConfig`: this node's `topic_defaults`, overridden by the topic's config
    /// entries.
    pub(crate) config: Arc<LogConfig>,
    image: Arc<TopicImage>,
    /// The routing entry of each partition, by partition index.
    routing_table: Box<[RoutingEntry]>,
}

/// The partition fields that the produce and fetch paths read.
#[derive(Debug, PartialEq)]
struct RoutingEntry {
    leader_epoch: LeaderEpoch,
    slot: HashSlot,
    is_local_leader: bool,
}

/// A partition, and its hash slot on this node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionRoute {
    pub(crate) slot: HashSlot,
    pub(crate) partition: PartitionId,
}

impl TopicInfo {
    pub(super) fn new(
        image: Arc<TopicImage>,
        config: Arc<LogConfig>,
        local_node: NodeId,
        slot_mapping: SlotMapping,
    ) -> Self {
        let routing_table = (0..)
            .zip(&image.partitions)
            .map(|(index, partition)| RoutingEntry {
                leader_epoch: partition.leader_epoch,
                slot: slot_mapping.get_slot(&image.record, index),
                is_local_leader: partition.leader == Some(local_node),
            })
            .collect();
        Self { record: image.record.clone(), config, image, routing_table }
    }

    /// Iterates over the routes to the partitions that this node leads.
    pub(crate) fn iter_leader_routes(&self) -> impl Iterator<Item = PartitionRoute> {
        (0..self.record.partition_count as i32)
            .filter_map(|index| self.get_leader_route(index, -1).ok())
    }

    /// Converts a request's `partition_index` to a `PartitionId`. Fails if `partition_index` is out
    /// of range.
    #[inline]
    pub(crate) fn get_partition_id(
        &self,
        partition_index: i32,
    ) -> Result<PartitionId, ResponseError> {
        let partition_index = u32::try_from(partition_index)
            .ok()
            .filter(|partition_index| *partition_index < self.record.partition_count);
        Ok(PartitionId {
            topic: self.record.id,
            index: partition_index.ok_or(ResponseError::UnknownTopicOrPartition)?,
        })
    }

    /// Returns the route to the local core for partition `partition_index`, without checking leadership.
    #[inline]
    pub(crate) fn get_local_route(
        &self,
        partition_index: i32,
    ) -> Result<PartitionRoute, ResponseError> {
        let partition = self.get_partition_id(partition_index)?;
        Ok(PartitionRoute { slot: self.routing_table[partition.index as usize].slot, partition })
    }

    /// Returns the route to partition `partition_index` if this node leads it in the client's `leader_epoch`. A `leader_epoch`
    /// of -1 matches any epoch.
    #[inline]
    pub(crate) fn get_leader_route(
        &self,
        partition_index: i32,
        leader_epoch: i32,
    ) -> Result<PartitionRoute, ResponseError> {
        let route = self.get_local_route(partition_index)?;
        let routing_entry = &self.routing_table[route.partition.index as usize];
        if leader_epoch != -1 && leader_epoch < routing_entry.leader_epoch.0 {
            Err(ResponseError::FencedLeaderEpoch)
        } else if leader_epoch > routing_entry.leader_epoch.0 {
            Err(ResponseError::UnknownLeaderEpoch)
        } else if !routing_entry.is_local_leader {
            Err(ResponseError::NotLeaderOrFollower)
        } else {
            Ok(route)
        }
    }

    #[inline]
    pub(crate) fn get_leader_epoch(&self, partition_index: u32) -> LeaderEpoch {
        self.routing_table[partition_index as usize].leader_epoch
    }

    /// Returns the registration of each partition, by index.
    pub(crate) fn get_registrations(&self) -> &[PartitionRegistration] {
        &self.image.partitions
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.config.uses_reserve
    }

    pub(crate) fn build_partition_spec(
        &self,
        data_directory: &Path,
        partition_id: PartitionId,
    ) -> PartitionSpec {
        self.record.build_partition_spec(
            data_directory,
            partition_id.index,
            self.config.clone(),
            self.get_leader_epoch(partition_id.index),
        )
    }
}
