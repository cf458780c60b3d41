//! Logs the metadata records that this node has committed as the active controller.

use std::collections::BTreeMap;

use uringlog_cluster::image::{BrokerState, MetadataImage, MetadataRecord};

use crate::peer::format_node_ids;

pub(super) fn log_metadata_records(previous_image: &MetadataImage, records: &[MetadataRecord]) {
    let mut leaderless_partitions = BTreeMap::new();
    for record in records {
        match record {
            MetadataRecord::Broker(node, broker)
                if broker.state == BrokerState::Fenced
                    && previous_image.get_broker_state(*node) == BrokerState::Live =>
            {
                tracing::warn!("node {node} stopped sending heartbeats, and is fenced");
            }
            MetadataRecord::Broker(node, broker) => {
                tracing::info!("node {node} is {}", format!("{:?}", broker.state).to_lowercase());
            }
            MetadataRecord::Topic(topic) => {
                let is_new_topic = !previous_image.topics.contains_key(&topic.id);
                let action = if is_new_topic { "created" } else { "changed" };
                tracing::info!(partitions = topic.partition_count, "{action} topic {}", topic.name);
            }
            MetadataRecord::TopicDeleted(topic_id) => {
                if let Some(topic) = previous_image.topics.get(topic_id) {
                    tracing::info!("deleted topic {}", topic.record.name);
                }
            }
            MetadataRecord::Partition(partition_id, partition)
                if partition.leader.is_none()
                    && previous_image
                        .get_partition(*partition_id)
                        .is_some_and(|previous_partition| previous_partition.leader.is_some()) =>
            {
                leaderless_partitions.insert(*partition_id, partition);
            }
            _ => {}
        }
    }
    if let Some((partition_id, partition)) = leaderless_partitions.first_key_value() {
        let topic_name = &previous_image.topics[&partition_id.topic].record.name;
        let partition_index = partition_id.index;
        let other_partition_count = leaderless_partitions.len() - 1;
        let candidate_nodes =
            format_node_ids(partition.eligible_replicas.iter().chain(&partition.last_known_elr));
        tracing::warn!(
            "{topic_name}-{partition_index} and {other_partition_count} more partitions have no leader; {topic_name}-{partition_index} needs an intact replica on one of these nodes: {candidate_nodes}"
        );
    }
}
