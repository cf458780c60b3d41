//! Builds the metadata records for the partition changes that an admin command requests, without
//! modifying the metadata image.

use uringlog_storage::raw::{LeaderEpoch, PartitionId, TopicRecord};
use uringlog_wire::ResponseError;

use super::election::{ElectionTrigger, PartitionChangeBuilder};
use super::{Controller, ControllerError};
use crate::image::{MetadataImage, MetadataRecord, NodeId, PartitionRegistration};

/// Returns the metadata records that create or replace the topic `record`. `added_replicas` holds
/// the replicas of each new partition. The new partitions have the highest indexes and no leader.
pub fn build_topic_records(
    record: TopicRecord,
    added_replicas: Vec<Vec<NodeId>>,
) -> Vec<MetadataRecord> {
    let topic_id = record.id;
    let first_added_index = record.partition_count - added_replicas.len() as u32;
    let mut records = vec![MetadataRecord::Topic(record)];
    for (index, replicas) in (first_added_index..).zip(added_replicas) {
        let partition = PartitionRegistration {
            replicas,
            leader_epoch: LeaderEpoch(-1),
            ..PartitionRegistration::default()
        };
        records.push(MetadataRecord::Partition(PartitionId { topic: topic_id, index }, partition));
    }
    records
}

/// Returns the records that start reassigning partition `partition_id` to `target_replicas`, which must be
/// distinct nodes. If `target_replicas` is `None`, the records cancel the reassignment in progress.
pub fn plan_reassignment(
    image: &MetadataImage,
    partition_id: PartitionId,
    target_replicas: Option<Vec<NodeId>>,
) -> Result<Vec<MetadataRecord>, ControllerError> {
    let mut builder =
        PartitionChangeBuilder::new(image, image.get_replication_config(), partition_id)
            .ok_or(ControllerError::UnknownPartition(partition_id.index))?;
    if target_replicas.is_none() && builder.partition.target_replicas.is_none() {
        return Err(ControllerError::NoReassignmentInProgress(partition_id.index));
    }
    builder.start_reassignment(target_replicas);
    Ok(builder.into_records())
}

/// Returns the records that transfer the leadership of partition `partition_id` to its preferred replica.
pub fn plan_preferred_election(
    image: &MetadataImage,
    partition_id: PartitionId,
) -> Result<Vec<MetadataRecord>, ResponseError> {
    let mut builder =
        PartitionChangeBuilder::new(image, image.get_replication_config(), partition_id)
            .ok_or(ResponseError::UnknownTopicOrPartition)?;
    builder.elect_preferred_leader()?;
    Ok(builder.into_records())
}

/// Returns the records that elect, for the leaderless partition `partition_id`, the live replica with the most complete log
/// among those that have reported to `controller`. A standalone node has no `controller`.
pub fn plan_unclean_election(
    image: &MetadataImage,
    partition_id: PartitionId,
    controller: Option<&Controller>,
) -> Result<Vec<MetadataRecord>, ResponseError> {
    let mut builder =
        PartitionChangeBuilder::new(image, image.get_replication_config(), partition_id)
            .ok_or(ResponseError::UnknownTopicOrPartition)?;
    if builder.partition.leader.is_some() {
        return Err(ResponseError::ElectionNotNeeded);
    }
    if let Some(reports) =
        controller.and_then(|controller| controller.log_reports.get(&partition_id))
        && reports.leader_epoch == builder.partition.leader_epoch
    {
        builder.elect_from_log_reports(reports, ElectionTrigger::OperatorRequest);
    }
    if builder.partition.leader.is_none() {
        return Err(ResponseError::EligibleLeadersNotAvailable);
    }
    Ok(builder.into_records())
}
