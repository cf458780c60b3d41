//! Lists and describes consumer groups of both the classic and the consumer (KIP-848) protocol.

use std::collections::BTreeMap;

use uringlog_wire::messages::{
    ConsumerGroupDescribeRequest, ConsumerProtocolAssignment, DescribeGroupsRequest,
    ListGroupsRequest,
};
use uringlog_wire::{ClientError, ResponseError, to_str_bytes};

use crate::cluster::ClusterClient;
use crate::error::{Error, check_error_code};
use crate::membership::decode_consumer_protocol;

/// One member of a described group.
#[derive(Clone, Debug)]
pub struct MemberDescription {
    /// The member id that the coordinator assigned.
    pub id: String,
    /// The member's `client.id`.
    pub client_id: String,
    /// The host from which the member connected.
    pub host: String,
    /// The topic name and index of each assigned partition.
    pub partitions: Vec<(String, i32)>,
}

/// The state and members of a group of either protocol.
#[derive(Clone, Debug)]
pub struct GroupDescription {
    /// Kafka's name of the group state, such as `Stable`.
    pub state: String,
    /// The name of the partition assignor.
    pub assignor: String,
    /// The current members of the group.
    pub members: Vec<MemberDescription>,
}

impl ClusterClient {
    /// Describes `group_id` with ConsumerGroupDescribe. Returns `None` if the broker lacks that API or has no such
    /// KIP-848 group.
    fn describe_consumer_group(
        &mut self,
        group_id: &str,
    ) -> Result<Option<GroupDescription>, Error> {
        let request = ConsumerGroupDescribeRequest::default()
            .with_group_ids(vec![to_str_bytes(group_id).into()]);
        let group = match self.get_coordinator_client(group_id)?.call(&request) {
            Err(ClientError::UnsupportedApi(..)) => None,
            result => result?.groups.pop(),
        };
        let fallback_error_codes =
            [ResponseError::GroupIdNotFound, ResponseError::UnsupportedVersion]
                .map(|error| error.code());
        let Some(group) = group.filter(|group| !fallback_error_codes.contains(&group.error_code))
        else {
            return Ok(None);
        };
        check_error_code(
            format_args!("group {group_id}"),
            group.error_code,
            group.error_message.as_deref(),
        )?;
        let members = group.members.iter().map(|member| {
            let topic_assignments = member.assignment.topic_partitions.iter();
            let partitions = topic_assignments
                .flat_map(|topic| {
                    topic.partitions.iter().map(|index| (topic.topic_name.to_string(), *index))
                })
                .collect();
            MemberDescription {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                partitions,
            }
        });
        Ok(Some(GroupDescription {
            state: group.group_state.to_string(),
            assignor: group.assignor_name.to_string(),
            members: members.collect(),
        }))
    }

    fn describe_classic_group(&mut self, group_id: &str) -> Result<GroupDescription, Error> {
        let request =
            DescribeGroupsRequest::default().with_groups(vec![to_str_bytes(group_id).into()]);
        let group = self
            .get_coordinator_client(group_id)?
            .call_with_max_version(&request, 5)?
            .groups
            .pop()
            .unwrap_or_default();
        let error_code = if &*group.group_state == "Dead" {
            ResponseError::GroupIdNotFound.code()
        } else {
            group.error_code
        };
        check_error_code(format_args!("group {group_id}"), error_code, None)?;
        let members = group.members.iter().map(|member| {
            let assignment: Option<ConsumerProtocolAssignment> =
                decode_consumer_protocol(&member.member_assignment)
                    .filter(|_| &*group.protocol_type == "consumer");
            let topics = assignment.iter().flat_map(|assignment| &assignment.assigned_partitions);
            let partitions = topics
                .flat_map(|topic| {
                    topic.partitions.iter().map(|index| (topic.topic.to_string(), *index))
                })
                .collect();
            MemberDescription {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                partitions,
            }
        });
        Ok(GroupDescription {
            state: group.group_state.to_string(),
            assignor: group.protocol_data.to_string(),
            members: members.collect(),
        })
    }

    /// Describes the classic or KIP-848 group `group_id`. Returns `GroupIdNotFound` if it does not
    /// exist.
    pub fn describe_group(&mut self, group_id: &str) -> Result<GroupDescription, Error> {
        self.retry_request(|cluster| match cluster.describe_consumer_group(group_id)? {
            Some(group) => Ok(group),
            None => cluster.describe_classic_group(group_id),
        })
    }

    /// Returns the state of each group, by group id. If `state_filters` is not empty, only groups
    /// in one of those states are listed.
    pub fn list_groups(
        &mut self,
        state_filters: &[String],
    ) -> Result<BTreeMap<String, String>, Error> {
        let request = ListGroupsRequest::default()
            .with_states_filter(state_filters.iter().map(|state| to_str_bytes(state)).collect());
        self.retry_request(|cluster| {
            let mut states_by_group = BTreeMap::new();
            for node_id in Vec::from_iter(cluster.nodes().keys().copied()) {
                let response = cluster.get_node_client(node_id)?.call(&request)?;
                check_error_code(format_args!("node {node_id}"), response.error_code, None)?;
                states_by_group.extend(
                    response
                        .groups
                        .iter()
                        .map(|group| (group.group_id.to_string(), group.group_state.to_string())),
                );
            }
            Ok(states_by_group)
        })
    }
}
