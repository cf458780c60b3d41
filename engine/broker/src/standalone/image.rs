//! Converts the files of a standalone data directory to metadata records.
//!
//! The image of a standalone node describes a cluster of one live broker, which is the only replica and the leader of
//! every partition. The image itself is never stored.

use std::collections::BTreeMap;

use uringlog_cluster::access::AccessMetadata;
use uringlog_cluster::image::{
    BrokerMetadata, BrokerRegistration, BrokerState, ClusterBootstrap, Incarnation, MetadataBatch,
    MetadataImage, MetadataRecord, NodeId, PartitionRegistration, REPLICATION_SETTING_NAMES,
};
use uringlog_storage::raw::{DirectoryMetadata, DynamicConfig, PartitionId, TopicRecord};

use crate::settings::Settings;

/// Builds the initial image from the contents of the data directory.
pub(crate) fn build_standalone_image(
    settings: &Settings,
    directory_metadata: &DirectoryMetadata,
    topics: Vec<TopicRecord>,
    dynamic_config: DynamicConfig,
    access_metadata: &AccessMetadata,
) -> MetadataImage {
    let node = NodeId(settings.node_id);
    let unclean_start_count = directory_metadata.unclean_start_count;
    let mut replication_settings = settings.topic_defaults.clone();
    replication_settings.retain(|name, _| REPLICATION_SETTING_NAMES.contains(&name.as_str()));
    // Only other nodes read `incarnation`, `addresses` and `peer_address`, so the three fields hold placeholders.
    let registration = BrokerRegistration {
        incarnation: Incarnation { directory_id: 0, start_number: 0 },
        unclean_start_count,
        addresses: BTreeMap::new(),
        peer_address: settings.listen.clone(),
        rack: settings.rack.clone(),
        core_count: settings.cores.len() as u16,
        replication_settings,
    };
    let mut records = vec![
        MetadataRecord::Bootstrap(ClusterBootstrap {
            cluster_id: directory_metadata.cluster_id,
            voters: Default::default(),
            source_directory_id: None,
        }),
        MetadataRecord::Broker(node, BrokerMetadata { registration, state: BrokerState::Live }),
        MetadataRecord::DynamicConfig(None, dynamic_config.cluster_settings),
        MetadataRecord::DynamicConfig(Some(node), dynamic_config.node_settings),
        MetadataRecord::ProducerIds(directory_metadata.producer_id_limit),
        MetadataRecord::Access(access_metadata.to_records()),
    ];
    for topic in topics {
        records.extend(build_live_topic_records(topic, 0, node, unclean_start_count));
    }
    let mut image = MetadataImage::default();
    apply_records(&mut image, records);
    image
}

/// Returns the records of a committed `topic`, with `node` as the leader of the partitions from `first_partition_index` on.
pub(super) fn build_live_topic_records(
    topic: TopicRecord,
    first_partition_index: u32,
    node: NodeId,
    unclean_start_count: i32,
) -> Vec<MetadataRecord> {
    let registration = PartitionRegistration {
        replicas: vec![node],
        isr: vec![node],
        leader: Some(node),
        leader_epoch: topic.compute_leader_epoch(unclean_start_count),
        ..PartitionRegistration::default()
    };
    let topic_id = topic.id;
    let partition_records = (first_partition_index..topic.partition_count).map(|index| {
        MetadataRecord::Partition(PartitionId { topic: topic_id, index }, registration.clone())
    });
    std::iter::once(MetadataRecord::Topic(topic)).chain(partition_records).collect()
}

/// Applies `records` to `image` as one batch. The batch version always matches, since a standalone image has a single
/// writer.
pub(super) fn apply_records(image: &mut MetadataImage, records: Vec<MetadataRecord>) {
    image.apply_batch(&MetadataBatch { version: image.version, records });
}
