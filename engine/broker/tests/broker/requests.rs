//! Helpers that build and send group and admin requests.

use uringlog_wire::messages::create_partitions_request::CreatePartitionsTopic;
use uringlog_wire::messages::describe_configs_request::DescribeConfigsResource;
use uringlog_wire::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use uringlog_wire::messages::join_group_request::JoinGroupRequestProtocol;
use uringlog_wire::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestTopic;
use uringlog_wire::messages::sync_group_request::SyncGroupRequestAssignment;

use crate::support::*;

pub(crate) const TOPIC_RESOURCE: i8 = 2;
pub(crate) const BROKER_RESOURCE: i8 = 4;
pub(crate) const CONFIG_SET: i8 = 0;
pub(crate) const CONFIG_DELETE: i8 = 1;

pub(crate) fn build_str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

impl TestNode {
    /// Returns a unique group id, after waiting until its coordinator has loaded.
    pub(crate) fn create_group_id(&mut self) -> GroupId {
        let group_id = GroupId(generate_topic_name().0);
        wait_until!({
            self.client
                .call_with_version(
                    &FindCoordinatorRequest::default().with_key(group_id.0.clone()),
                    3,
                )
                .unwrap()
                .error_code
                == 0
        });
        wait_until!({
            self.client
                .call_with_version(
                    &OffsetFetchRequest::default().with_group_id(group_id.clone()),
                    7,
                )
                .unwrap()
                .error_code
                == 0
        });
        group_id
    }

    pub(crate) fn commit_offset(&mut self, request: &OffsetCommitRequest) -> Option<ResponseError> {
        decode_error_code(
            self.client.call_with_version(request, 9).unwrap().topics[0].partitions[0].error_code,
        )
    }

    pub(crate) fn fetch_committed_offset(
        &mut self,
        group: &GroupId,
        topic: &TestTopic,
        partition: i32,
    ) -> i64 {
        let request_topic = OffsetFetchRequestTopic::default()
            .with_name(topic.name.clone())
            .with_partition_indexes(vec![partition]);
        let response = self
            .client
            .call_with_version(
                &OffsetFetchRequest::default()
                    .with_group_id(group.clone())
                    .with_topics(Some(vec![request_topic])),
                7,
            )
            .unwrap();
        assert_eq!(decode_error_code(response.error_code), None);
        response.topics[0].partitions[0].committed_offset
    }

    /// Obtains a member id from the coordinator of `group`, and returns a JoinGroup request with
    /// that id.
    pub(crate) fn prepare_join_request(&mut self, group: &GroupId) -> JoinGroupRequest {
        let response = self.client.call(&build_join_request(group)).unwrap();
        assert_eq!(decode_error_code(response.error_code), Some(MemberIdRequired));
        build_join_request(group).with_member_id(response.member_id)
    }

    pub(crate) fn send_heartbeat(
        &mut self,
        group: &GroupId,
        join_response: &JoinGroupResponse,
    ) -> Option<ResponseError> {
        let request = HeartbeatRequest::default()
            .with_group_id(group.clone())
            .with_member_id(join_response.member_id.clone());
        decode_error_code(
            self.client
                .call(&request.with_generation_id(join_response.generation_id))
                .unwrap()
                .error_code,
        )
    }

    /// Sends IncrementalAlterConfigs. `config_changes` holds (config name, operation, value) triples.
    pub(crate) fn alter_configs(
        &mut self,
        resource_type: i8,
        resource_name: &str,
        config_changes: &[(&str, i8, &str)],
    ) -> Option<ResponseError> {
        let build_config = |&(config_name, operation, value): &(&str, i8, &str)| {
            AlterableConfig::default()
                .with_name(build_str_bytes(config_name))
                .with_config_operation(operation)
                .with_value(Some(build_str_bytes(value)))
        };
        let resource = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(build_str_bytes(resource_name));
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![
            resource.with_configs(config_changes.iter().map(build_config).collect()),
        ]);
        decode_error_code(self.client.call(&request).unwrap().responses[0].error_code)
    }

    /// Returns the value of `config_name` and its `config_source` code.
    pub(crate) fn describe_config(
        &mut self,
        resource_type: i8,
        resource_name: &str,
        config_name: &str,
    ) -> Result<(String, i8), ResponseError> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(build_str_bytes(resource_name));
        let request = DescribeConfigsRequest::default().with_resources(vec![
            resource.with_configuration_keys(Some(vec![build_str_bytes(config_name)])),
        ]);
        let result = self.client.call(&request).unwrap().results.remove(0);
        decode_error_code(result.error_code).map_or_else(
            || {
                Ok((
                    result.configs[0].value.as_ref().unwrap().to_string(),
                    result.configs[0].config_source,
                ))
            },
            Err,
        )
    }

    pub(crate) fn create_partitions(
        &mut self,
        topic_name: &TopicName,
        partition_count: i32,
    ) -> Option<ResponseError> {
        let topic = CreatePartitionsTopic::default()
            .with_name(topic_name.clone())
            .with_count(partition_count)
            .with_assignments(None);
        let request =
            CreatePartitionsRequest::default().with_topics(vec![topic]).with_timeout_ms(30_000);
        decode_error_code(self.client.call(&request).unwrap().results[0].error_code)
    }

    pub(crate) fn delete_topic(&mut self, topic_name: &TopicName) -> Option<ResponseError> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name.clone()])
            .with_timeout_ms(30_000);
        decode_error_code(
            self.client.call_with_version(&request, 5).unwrap().responses[0].error_code,
        )
    }
}

/// Builds an OffsetCommit request with no member id or generation.
pub(crate) fn build_commit_request(
    group: &GroupId,
    topic: &TestTopic,
    partition: i32,
    offset: i64,
) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_partition_index(partition)
        .with_committed_offset(offset);
    let topic =
        OffsetCommitRequestTopic::default().with_name(topic.name.clone()).with_topic_id(topic.id);
    OffsetCommitRequest::default()
        .with_group_id(group.clone())
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

/// Builds a JoinGroup request whose protocol metadata is an empty consumer subscription.
pub(crate) fn build_join_request(group: &GroupId) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name("range".into())
        .with_metadata(Bytes::from_static(&[0, 0, 0, 0, 0, 0, 255, 255, 255, 255]));
    let request = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_protocol_type("consumer".into());
    request
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocols(vec![protocol])
}

/// Builds a SyncGroup request that assigns each member in `join_response.members` its own member id
/// as the assignment bytes.
pub(crate) fn build_sync_request(
    group: &GroupId,
    join_response: &JoinGroupResponse,
) -> SyncGroupRequest {
    let assignments = join_response.members.iter().map(|member| {
        SyncGroupRequestAssignment::default()
            .with_member_id(member.member_id.clone())
            .with_assignment(member.member_id.clone().into_bytes())
    });
    SyncGroupRequest::default()
        .with_group_id(group.clone())
        .with_member_id(join_response.member_id.clone())
        .with_generation_id(join_response.generation_id)
        .with_protocol_type(join_response.protocol_type.clone())
        .with_protocol_name(join_response.protocol_name.clone())
        .with_assignments(assignments.collect())
}

/// Builds the ConsumerGroupHeartbeat request (KIP-848) with which a member joins `group`.
pub(crate) fn build_consumer_join_request(
    group: &GroupId,
    member_id: &str,
    topic: &TopicName,
) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group.clone())
        .with_member_id(build_str_bytes(member_id))
        .with_rebalance_timeout_ms(600_000)
        .with_subscribed_topic_names(Some(vec![topic.clone()]))
        .with_topic_partitions(Some(Vec::new()))
}
