//! The ListOffsets, OffsetFetch and OffsetCommit requests.

use std::collections::BTreeMap;

use uringlog_wire::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use uringlog_wire::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use uringlog_wire::messages::{ListOffsetsRequest, OffsetCommitRequest, OffsetFetchRequest};
use uringlog_wire::{Client, to_str_bytes};

use crate::cluster::ClusterClient;
use crate::error::{Error, check_error_code};
use crate::membership::GroupMembership;

/// The ListOffsets timestamp that requests the log start offset.
pub const EARLIEST_TIMESTAMP: i64 = -2;
/// The ListOffsets timestamp that requests the high watermark, or the last stable offset.
pub const LATEST_TIMESTAMP: i64 = -1;

/// Offsets by topic name and partition index.
pub type PartitionOffsets = BTreeMap<(String, i32), i64>;

/// Sends one ListOffsets request for `partitions`. `client` must be connected to their leader.
///
/// The partitions of a topic must be adjacent. Returns each partition's first offset at or after
/// `timestamp`, or -1 if there is none.
pub fn list_leader_offsets(
    client: &mut Client,
    partitions: &[(&str, i32)],
    timestamp: i64,
    isolation_level: i8,
) -> Result<PartitionOffsets, Error> {
    let build_partition = |(_, index): &(&str, i32)| {
        ListOffsetsPartition::default().with_partition_index(*index).with_timestamp(timestamp)
    };
    let request_topics = partitions.chunk_by(|(a, _), (b, _)| a == b).map(|topic_partitions| {
        let (topic, _) = topic_partitions[0];
        ListOffsetsTopic::default()
            .with_name(to_str_bytes(topic).into())
            .with_partitions(topic_partitions.iter().map(build_partition).collect())
    });
    let request = ListOffsetsRequest::default()
        .with_replica_id((-1).into())
        .with_isolation_level(isolation_level)
        .with_topics(request_topics.collect());
    let mut offsets = PartitionOffsets::new();
    for topic in client.call_with_max_version(&request, 7)?.topics {
        for partition in &topic.partitions {
            let index = partition.partition_index;
            check_error_code(format_args!("{}-{index}", *topic.name), partition.error_code, None)?;
            offsets.insert((topic.name.to_string(), index), partition.offset);
        }
    }
    Ok(offsets)
}

impl ClusterClient {
    /// Returns each partition's first offset at or after `timestamp`, or -1 if there is none.
    pub fn list_offsets(&mut self, topic: &str, timestamp: i64) -> Result<Vec<i64>, Error> {
        self.list_offsets_with_isolation(topic, timestamp, 0)
    }

    /// Like [`Self::list_offsets`], with an `isolation_level` of 0 (`read_uncommitted`) or 1
    /// (`read_committed`).
    pub fn list_offsets_with_isolation(
        &mut self,
        topic: &str,
        timestamp: i64,
        isolation_level: i8,
    ) -> Result<Vec<i64>, Error> {
        self.retry_request(|cluster| {
            let leaders = cluster.fetch_leaders(topic, false)?;
            let mut partitions_by_leader = BTreeMap::<_, Vec<_>>::new();
            for (index, leader) in (0..).zip(&leaders) {
                partitions_by_leader.entry(*leader).or_default().push((topic, index));
            }
            let mut offsets = vec![-1; leaders.len()];
            for (leader, partitions) in partitions_by_leader {
                let client = cluster.get_node_client(leader)?;
                for ((_, index), offset) in
                    list_leader_offsets(client, &partitions, timestamp, isolation_level)?
                {
                    *offsets.get_mut(index as usize).ok_or_else(|| {
                        Error::Protocol(format!(
                            "the ListOffsets response has unrequested partition {topic}-{index}"
                        ))
                    })? = offset;
                }
            }
            Ok(offsets)
        })
    }

    /// Returns all committed offsets of `group_id`.
    pub fn fetch_committed_offsets(&mut self, group_id: &str) -> Result<PartitionOffsets, Error> {
        let request = OffsetFetchRequest::default()
            .with_group_id(to_str_bytes(group_id).into())
            .with_topics(None);
        self.retry_request(|cluster| {
            let response =
                cluster.get_coordinator_client(group_id)?.call_with_max_version(&request, 7)?;
            check_error_code(format_args!("group {group_id}"), response.error_code, None)?;
            let mut offsets = PartitionOffsets::new();
            for topic in &response.topics {
                for partition in &topic.partitions {
                    check_error_code(format_args!("group {group_id}"), partition.error_code, None)?;
                    if partition.committed_offset >= 0 {
                        let topic_partition = (topic.name.to_string(), partition.partition_index);
                        offsets.insert(topic_partition, partition.committed_offset);
                    }
                }
            }
            Ok(offsets)
        })
    }

    /// Commits `offsets` with the member id and generation of `membership`. If `membership` has not
    /// joined, its group must have no members.
    pub fn commit_offsets(
        &mut self,
        membership: &GroupMembership,
        offsets: &PartitionOffsets,
    ) -> Result<(), Error> {
        let mut partitions_by_topic = BTreeMap::<_, Vec<_>>::new();
        for ((topic, index), offset) in offsets {
            let partition = OffsetCommitRequestPartition::default()
                .with_partition_index(*index)
                .with_committed_offset(*offset);
            partitions_by_topic.entry(topic).or_default().push(partition);
        }
        let topics = partitions_by_topic.into_iter().map(|(name, partitions)| {
            OffsetCommitRequestTopic::default()
                .with_name(to_str_bytes(name).into())
                .with_partitions(partitions)
        });
        let group_id = membership.group_id();
        let request = OffsetCommitRequest::default()
            .with_group_id(to_str_bytes(group_id).into())
            .with_member_id(to_str_bytes(membership.member_id()))
            .with_generation_id_or_member_epoch(membership.generation_id())
            .with_topics(topics.collect());
        self.retry_request(|cluster| {
            let response =
                cluster.get_coordinator_client(group_id)?.call_with_max_version(&request, 8)?;
            response.topics.iter().flat_map(|topic| &topic.partitions).try_for_each(|partition| {
                check_error_code(format_args!("group {group_id}"), partition.error_code, None)
            })
        })
    }
}
