//! [`Metadata`]: the immutable snapshot of topics, routes, dynamic settings and ACLs that the reactors read.
//!
//! A snapshot is always derived from a [`MetadataImage`], in both standalone and cluster mode. Only the standalone
//! controller or the quorum thread publishes snapshots, and derives each from the previous snapshot with
//! [`Metadata::apply_image`].

mod placement;
#[cfg(test)]
mod tests;
mod topic;
mod update;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use uringlog_cluster::access::AclIndex;
use uringlog_cluster::image::{ImageDelta, MetadataImage, get_owner_core};
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_cluster::{TopicLookup, find_coordinator_partition};
use uringlog_storage::raw::{DynamicConfig, LeaderEpoch, PartitionId, TopicId};
use uringlog_wire::{ResponseError, TopicRef};
use uuid::Uuid;

pub(crate) use self::placement::{HashSlot, SlotMapping};
pub(crate) use self::topic::{PartitionRoute, TopicInfo};

/// An immutable snapshot of the cluster's metadata. The default value represents a node that has not joined its
/// cluster.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    pub(crate) image: Arc<MetadataImage>,
    /// The difference between the previous snapshot's image and `image`. A reactor that skipped the previous snapshot
    /// cannot use it; see [`ImageDelta::is_applicable_to`].
    pub(crate) delta: Arc<ImageDelta>,
    topics_by_name: HashMap<Arc<[u8]>, Arc<TopicInfo>>,
    topics_by_id: HashMap<TopicId, Arc<TopicInfo>>,
    /// The number of snapshots since the process started.
    pub(crate) snapshot_number: u64,
    /// The number of topic records created, changed or deleted since the process started.
    topics_version: u64,
    /// The number of topics deleted since the process started.
    pub(crate) deletion_count: u64,
    pub(crate) dynamic_config: Arc<DynamicConfig>,
    pub(crate) acl_index: Arc<AclIndex>,
    /// The cluster id in base64. It is empty until this node has joined its cluster, and the node accepts no client
    /// connection while it is empty.
    pub(crate) cluster_id: Arc<str>,
    /// The topic defaults from the static configuration, by topic setting name.
    pub(crate) static_defaults: Arc<BTreeMap<String, String>>,
    /// `static_defaults`, overridden by `dynamic_config`.
    pub(crate) topic_defaults: Arc<BTreeMap<String, String>>,
}

impl TopicLookup for Metadata {
    fn find_id_and_partition_count(&self, name: &str) -> Option<(Uuid, u32)> {
        let topic_record = &self.find_topic_by_name(name).ok()?.record;
        Some((topic_record.id.0, topic_record.partition_count))
    }

    fn find_name_by_id(&self, id: Uuid) -> Option<&str> {
        self.topics_by_id.get(&TopicId(id)).map(|topic| &*topic.record.name)
    }

    fn iter_names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.iter_topics().map(|topic| &*topic.record.name))
    }

    fn version(&self) -> u64 {
        self.topics_version
    }
}

impl Metadata {
    /// Whether this node has joined its cluster. Always true in standalone mode.
    pub(crate) fn has_joined(&self) -> bool {
        !self.cluster_id.is_empty()
    }

    pub(crate) fn iter_topics(&self) -> impl Iterator<Item = &Arc<TopicInfo>> {
        self.topics_by_id.values()
    }

    pub(crate) fn find_topic(&self, topic: TopicRef<'_>) -> Result<&Arc<TopicInfo>, ResponseError> {
        match topic {
            TopicRef::Name(name) => {
                self.topics_by_name.get(name).ok_or(ResponseError::UnknownTopicOrPartition)
            }
            TopicRef::Id(id) => {
                self.topics_by_id.get(&TopicId(id)).ok_or(ResponseError::UnknownTopicId)
            }
        }
    }

    pub(crate) fn find_topic_by_name(&self, name: &str) -> Result<&Arc<TopicInfo>, ResponseError> {
        self.find_topic(TopicRef::Name(name.as_bytes()))
    }

    pub(crate) fn find_topic_by_id(&self, id: TopicId) -> Option<&Arc<TopicInfo>> {
        self.topics_by_id.get(&id)
    }

    /// Returns the route and leader epoch of `partition`, if this node leads it.
    pub(crate) fn find_leader_route(
        &self,
        partition: PartitionId,
    ) -> Option<(PartitionRoute, LeaderEpoch)> {
        let topic = self.topics_by_id.get(&partition.topic)?;
        let route = topic.get_leader_route(partition.index as i32, -1).ok()?;
        Some((route, topic.get_leader_epoch(partition.index)))
    }

    /// Returns the route to the coordinator of `coordinator_key`, a group id or transactional id.
    /// Requires that the internal topic `topic_name` exists and this node leads the key's
    /// partition.
    pub(crate) fn find_coordinator_route(
        &self,
        topic_name: &str,
        coordinator_key: &str,
    ) -> Option<PartitionRoute> {
        let (route, _) =
            self.find_leader_route(find_coordinator_partition(self, topic_name, coordinator_key)?)?;
        Some(route)
    }

    /// Returns the peer connection to the core that leads `partition` on another node, and the leader epoch.
    pub(crate) fn find_leader_connection(
        &self,
        partition: PartitionId,
    ) -> Option<(PeerConnectionId, LeaderEpoch)> {
        let registration = self.image.get_partition(partition)?;
        let leader_id = registration.leader?;
        let core_count = self.image.brokers.get(&leader_id)?.registration.core_count;
        let name = &self.image.topics[&partition.topic].record.name;
        let core = get_owner_core(name, partition.index, core_count.into()) as u16;
        Some((
            PeerConnectionId { node: leader_id, remote_core_index: core, is_outbound: true },
            registration.leader_epoch,
        ))
    }
}
