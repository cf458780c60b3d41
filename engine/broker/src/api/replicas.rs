//! Handlers for ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet};

use uringlog_cluster::access::Operation;
use uringlog_cluster::admin::ApiError;
use uringlog_cluster::image::NodeId;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use uringlog_wire::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use uringlog_wire::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use uringlog_wire::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, BrokerId,
    ElectLeadersRequest, ElectLeadersResponse, ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse, TopicName,
};

use super::authorization::Authorize;
use super::errors::ErrorStatus;
use super::internal::commands;
use super::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};
use crate::metadata::Metadata;

/// Returns the distinct partition indexes of each of `requested_topics`, or every partition of
/// every topic if `requested_topics` is `None`.
pub(super) fn select_partitions(
    metadata: &Metadata,
    requested_topics: Option<impl Iterator<Item = (TopicName, Vec<i32>)>>,
) -> BTreeMap<String, BTreeSet<i32>> {
    let Some(requested_topics) = requested_topics else {
        return metadata
            .iter_topics()
            .map(|topic| {
                (topic.record.name.clone(), (0..topic.record.partition_count as i32).collect())
            })
            .collect();
    };
    let mut selected_partitions = BTreeMap::<_, BTreeSet<_>>::new();
    requested_topics.for_each(|(name, partition_indexes)| {
        selected_partitions.entry(name.to_string()).or_default().extend(partition_indexes)
    });
    selected_partitions
}

pub(super) fn handle_elect_leaders(
    context: &mut RequestContext<'_>,
    request: ElectLeadersRequest,
) -> ResponseBuilder<ElectLeadersResponse> {
    context.set_timeout(request.timeout_ms);
    let metadata = context.reactor.metadata.clone();
    let selects_all_partitions = request.topic_partitions.is_none();
    let is_unclean_election = request.election_type == 1;
    if !(0..=1).contains(&request.election_type) {
        return build_immediate_response(
            ElectLeadersResponse::default().with_error_code(ResponseError::InvalidRequest.code()),
        );
    }
    if let Err(code) = context.authorizer.authorize_cluster(Operation::Alter) {
        // Version 0 has no top-level error code, so each partition also gets the error.
        let build_error_result = |index| {
            PartitionResult::default().with_partition_id(index).with_error_code(code.code())
        };
        let topic_results = request.topic_partitions.into_iter().flatten().map(|requested_topic| {
            ReplicaElectionResult::default()
                .with_topic(requested_topic.topic)
                .with_partition_result(
                    requested_topic.partitions.into_iter().map(build_error_result).collect(),
                )
        });
        return build_immediate_response(
            ElectLeadersResponse::default()
                .with_error_code(if context.header.version > 0 { code.code() } else { 0 })
                .with_replica_election_results(topic_results.collect()),
        );
    }
    let requested_partitions = select_partitions(
        &metadata,
        request
            .topic_partitions
            .map(|topics| topics.into_iter().map(|topic| (topic.topic, topic.partitions))),
    );
    let mut pending_topics = Vec::new();
    for (name, partition_indexes) in requested_partitions {
        let response_handles = Vec::from_iter(partition_indexes.into_iter().map(|index| {
            let partition =
                metadata.find_topic_by_name(&name).and_then(|topic| topic.get_partition_id(index));
            let command =
                partition.map(|partition| commands::elect_leader(partition, is_unclean_election));
            (index, context.submit_command(command.map_err(ApiError::from)))
        }));
        pending_topics.push((name, response_handles));
    }
    Box::new(move |responses, _| {
        let topics = pending_topics.into_iter().map(|(name, response_handles)| {
            let partition_results =
                response_handles.into_iter().filter_map(|(index, response_handle)| {
                    let ErrorStatus { code, message } =
                        ErrorStatus::new(responses.take(response_handle).err());
                    let is_omitted =
                        selects_all_partitions && code == ResponseError::ElectionNotNeeded.code();
                    let result = PartitionResult::default().with_partition_id(index);
                    (!is_omitted).then(|| result.with_error_code(code).with_error_message(message))
                });
            ReplicaElectionResult::default()
                .with_partition_result(partition_results.collect())
                .with_topic(to_str_bytes(name).into())
        });
        ElectLeadersResponse::default().with_replica_election_results(topics.collect())
    })
}

pub(super) fn handle_alter_partition_reassignments(
    context: &mut RequestContext<'_>,
    request: AlterPartitionReassignmentsRequest,
) -> ResponseBuilder<AlterPartitionReassignmentsResponse> {
    context.set_timeout(request.timeout_ms);
    if let Err(code) = context.authorizer.authorize_cluster(Operation::Alter) {
        return build_immediate_response(
            AlterPartitionReassignmentsResponse::default()
                .with_error_code(code.code())
                .with_error_message(None),
        );
    }
    let metadata = context.reactor.metadata.clone();
    let allows_replication_factor_change = request.allow_replication_factor_change;
    let mut pending_topics = Vec::new();
    for topic in request.topics {
        let mut response_handles = Vec::new();
        for requested_partition in &topic.partitions {
            let build_command = || {
                let topic_info = metadata.find_topic_by_name(&topic.name)?;
                let partition = topic_info.get_partition_id(requested_partition.partition_index)?;
                let replicas = requested_partition
                    .replicas
                    .as_ref()
                    .map(|broker_ids| context.validate_replicas(broker_ids))
                    .transpose()?;
                let replication_factor = topic_info.get_registrations()[partition.index as usize]
                    .get_replication_factor();
                if !allows_replication_factor_change
                    && replicas
                        .as_ref()
                        .is_some_and(|replicas| replicas.len() != replication_factor)
                {
                    return Err(ApiError::new(
                        ResponseError::InvalidReplicationFactor,
                        format_args!(
                            "the replication factor must remain {replication_factor}, since allow_replication_factor_change is false"
                        ),
                    ));
                }
                Ok(commands::reassign_partition(partition, replicas))
            };
            let response_handle = context.submit_command(build_command());
            response_handles.push((requested_partition.partition_index, response_handle));
        }
        pending_topics.push((topic.name, response_handles));
    }
    Box::new(move |responses, _| {
        let topics = pending_topics.into_iter().map(|(name, response_handles)| {
            let partition_responses =
                response_handles.into_iter().map(|(index, response_handle)| {
                    let ErrorStatus { code, message } =
                        ErrorStatus::new(responses.take(response_handle).err());
                    ReassignablePartitionResponse::default()
                        .with_partition_index(index)
                        .with_error_code(code)
                        .with_error_message(message)
                });
            ReassignableTopicResponse::default()
                .with_name(name)
                .with_partitions(partition_responses.collect())
        });
        AlterPartitionReassignmentsResponse::default()
            .with_error_message(None)
            .with_allow_replication_factor_change(allows_replication_factor_change)
            .with_responses(topics.collect())
    })
}

pub(super) fn handle_list_partition_reassignments(
    context: &mut RequestContext<'_>,
    request: ListPartitionReassignmentsRequest,
) -> ResponseBuilder<ListPartitionReassignmentsResponse> {
    if let Err(code) = context.authorizer.authorize_cluster(Operation::Describe) {
        return build_immediate_response(
            ListPartitionReassignmentsResponse::default()
                .with_error_code(code.code())
                .with_error_message(None),
        );
    }
    let metadata = &context.reactor.metadata;
    let requested_partitions = select_partitions(
        metadata,
        request
            .topics
            .map(|topics| topics.into_iter().map(|topic| (topic.name, topic.partition_indexes))),
    );
    let topics = requested_partitions.into_iter().filter_map(|(name, partition_indexes)| {
        let registrations = metadata.find_topic_by_name(&name).ok()?.get_registrations();
        let partitions = Vec::from_iter(partition_indexes.into_iter().filter_map(|index| {
            let registration = registrations.get(usize::try_from(index).ok()?)?;
            let target_replicas = registration.target_replicas.as_ref()?;
            let convert_node_id = |node: &NodeId| BrokerId(node.0);
            Some(
                OngoingPartitionReassignment::default()
                    .with_partition_index(index)
                    .with_replicas(registration.replicas.iter().map(convert_node_id).collect())
                    .with_adding_replicas(
                        registration.adding_replicas.iter().map(convert_node_id).collect(),
                    )
                    .with_removing_replicas(
                        registration
                            .replicas
                            .iter()
                            .filter(|node| !target_replicas.contains(node))
                            .map(convert_node_id)
                            .collect(),
                    ),
            )
        }));
        (!partitions.is_empty()).then(|| {
            OngoingTopicReassignment::default()
                .with_name(to_str_bytes(name).into())
                .with_partitions(partitions)
        })
    });
    build_immediate_response(
        ListPartitionReassignmentsResponse::default()
            .with_error_message(None)
            .with_topics(topics.collect()),
    )
}
