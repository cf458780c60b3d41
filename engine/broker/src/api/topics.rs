//! Handlers for CreateTopics, CreatePartitions and DeleteTopics.

use std::hash::Hash;

use foldhash::HashMap;
use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_cluster::admin::{ApiError, NewTopic};
use uringlog_cluster::image::NodeId;
use uringlog_storage::raw::TopicRecord;
use uringlog_wire::messages::create_partitions_response::CreatePartitionsTopicResult;
use uringlog_wire::messages::create_topics_request::CreatableTopic;
use uringlog_wire::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use uringlog_wire::messages::delete_topics_response::DeletableTopicResult;
use uringlog_wire::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse,
};
use uringlog_wire::{ResponseError, TopicRef};
use uuid::Uuid;

use super::authorization::Authorize;
use super::configs::{ConfigValue, describe_topic_configs};
use super::errors::ErrorStatus;
use super::internal::commands::{self, CreatedTopic};
use super::request_context::{RequestContext, ResponseBuilder, to_str_bytes};
use crate::context::ReactorContext;

/// Deduplicates `resources` by `get_key`, keeping each first occurrence. A resource whose key
/// occurs more than once is paired with an INVALID_REQUEST error.
pub(super) fn deduplicate_resources<T, K: Hash + Eq>(
    resources: Vec<T>,
    get_key: impl Fn(&T) -> K,
) -> Vec<(T, Result<(), ApiError>)> {
    let mut unique_resources = Vec::<(T, Result<(), ApiError>)>::new();
    let mut indexes_by_key = HashMap::default();
    for resource in resources {
        match *indexes_by_key.entry(get_key(&resource)).or_insert(unique_resources.len()) {
            index if index == unique_resources.len() => unique_resources.push((resource, Ok(()))),
            index => {
                unique_resources[index].1 = Err(ApiError::new(
                    ResponseError::InvalidRequest,
                    "the request contains this resource more than once",
                ))
            }
        }
    }
    unique_resources
}

pub(super) fn handle_create_topics(
    context: &mut RequestContext<'_>,
    request: CreateTopicsRequest,
) -> ResponseBuilder<CreateTopicsResponse> {
    context.set_timeout(request.timeout_ms);
    let validate_only = request.validate_only;
    let mut pending_topics = Vec::new();
    for (topic, uniqueness_result) in
        deduplicate_resources(request.topics, |topic| topic.name.clone())
    {
        let command = uniqueness_result
            .and_then(|()| Ok(context.authorizer.authorize_topic_creation(&topic.name)?))
            .and_then(|()| parse_new_topic(&topic, context))
            .map(|new_topic| commands::create_topic(NewTopic { validate_only, ..new_topic }));
        pending_topics.push((topic.name, context.submit_command(command)));
    }
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, reactor| {
        let topic_results = pending_topics.into_iter().map(|(name, handle)| {
            let result = CreatableTopicResult::default().with_name(name);
            let CreatedTopic { record, replication_factor } = match responses.take(handle) {
                Ok(created_topic) => created_topic,
                Err(error) => {
                    let ErrorStatus { code, message } = error.into();
                    return result.with_error_code(code).with_error_message(message);
                }
            };
            let result = result.with_error_message(None).with_topic_id(record.id.0);
            if !authorizer.is_authorized(
                Operation::DescribeConfigs,
                ResourceType::Topic,
                &record.name,
            ) {
                return result
                    .with_topic_config_error_code(ResponseError::TopicAuthorizationFailed.code());
            }
            result
                .with_num_partitions(record.partition_count as i32)
                .with_replication_factor(replication_factor as i16)
                .with_configs(Some(describe_settings(reactor, &record)))
        });
        CreateTopicsResponse::default().with_topics(topic_results.collect())
    })
}

/// Validates the `replica_lists` of a topic's partitions. Every list must have `replication_factor`
/// entries or, if `replication_factor` is `None`, as many as the first list.
fn validate_assignments<'a>(
    context: &RequestContext<'_>,
    replica_lists: impl Iterator<Item = &'a Vec<BrokerId>>,
    replication_factor: Option<usize>,
) -> Result<Vec<Vec<NodeId>>, ApiError> {
    let assignments: Vec<_> = replica_lists
        .map(|broker_ids| context.validate_replicas(broker_ids))
        .collect::<Result<_, _>>()?;
    match replication_factor.or(assignments.first().map(Vec::len)).filter(|replication_factor| {
        assignments.iter().any(|replicas| replicas.len() != *replication_factor)
    }) {
        Some(replication_factor) => Err(ApiError::new(
            ResponseError::InvalidReplicaAssignment,
            format_args!(
                "the assignment of each partition must have {replication_factor} replicas"
            ),
        )),
        None => Ok(assignments),
    }
}

/// Returns a `NewTopic` with only the partition count, replication factor and assignments set.
fn parse_partition_layout(
    topic: &CreatableTopic,
    context: &RequestContext<'_>,
) -> Result<NewTopic, ApiError> {
    use ResponseError::{InvalidPartitions, InvalidReplicaAssignment, InvalidReplicationFactor};
    let node_count = context.reactor.metadata.image.brokers.len();
    match (topic.num_partitions, topic.replication_factor, &topic.assignments[..]) {
        (_, ..=-2 | 0, []) => Err(ApiError::new(
            InvalidReplicationFactor,
            format_args!(
                "replication factor {} is invalid; it must be at least 1, or -1 for the default",
                topic.replication_factor
            ),
        )),
        (..=-2 | 0, _, []) => Err(ApiError::new(
            InvalidPartitions,
            format_args!(
                "partition count {} is invalid; it must be at least 1, or -1 for the default",
                topic.num_partitions
            ),
        )),
        (_, replication_factor @ 2.., []) if replication_factor as usize > node_count => {
            Err(ApiError::new(
                InvalidReplicationFactor,
                format_args!(
                    "replication factor {replication_factor} exceeds the number of registered nodes, {node_count}"
                ),
            ))
        }
        (partition_count, replication_factor, []) => Ok(NewTopic {
            partition_count: partition_count.try_into().ok(),
            replication_factor: replication_factor.try_into().ok(),
            ..NewTopic::default()
        }),
        (-1, -1, assignments) => {
            let mut sorted_assignments = Vec::from_iter(assignments);
            sorted_assignments.sort_unstable_by_key(|assignment| assignment.partition_index);
            if !sorted_assignments
                .iter()
                .map(|assignment| assignment.partition_index)
                .eq(0..sorted_assignments.len() as i32)
            {
                return Err(ApiError::new(
                    InvalidReplicaAssignment,
                    format_args!(
                        "the assignments must cover each partition from 0 to {} once",
                        assignments.len() - 1
                    ),
                ));
            }
            let replicas = validate_assignments(
                context,
                sorted_assignments.iter().map(|assignment| &assignment.broker_ids),
                None,
            )?;
            Ok(NewTopic {
                partition_count: Some(sorted_assignments.len() as u32),
                assignments: Some(replicas),
                ..NewTopic::default()
            })
        }
        _ => Err(ApiError::new(
            ResponseError::InvalidRequest,
            "num_partitions and replication_factor must be -1 when assignments are given",
        )),
    }
}

fn parse_new_topic(
    topic: &CreatableTopic,
    context: &RequestContext<'_>,
) -> Result<NewTopic, ApiError> {
    let settings = topic.configs.iter().map(|setting| match &setting.value {
        Some(value) => Ok((setting.name.to_string(), value.to_string())),
        None => Err(ApiError::new(
            ResponseError::InvalidConfig,
            format_args!("config {:.100} has a null value", setting.name),
        )),
    });
    let settings = settings.collect::<Result<_, _>>()?;
    let partition_layout = parse_partition_layout(topic, context)
        .unwrap_or_else(|error| NewTopic { assignment_error: Some(error), ..NewTopic::default() });
    Ok(NewTopic { name: topic.name.to_string(), settings, ..partition_layout })
}

fn describe_settings(reactor: &ReactorContext, topic: &TopicRecord) -> Vec<CreatableTopicConfigs> {
    let configs = describe_topic_configs(reactor, topic).into_iter().map(|setting| {
        let ConfigValue { source, value, .. } = setting.get_effective_value();
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(Some(to_str_bytes(value)))
            .with_config_source(*source)
    });
    configs.collect()
}

pub(super) fn handle_create_partitions(
    context: &mut RequestContext<'_>,
    request: CreatePartitionsRequest,
) -> ResponseBuilder<CreatePartitionsResponse> {
    context.set_timeout(request.timeout_ms);
    let metadata = context.reactor.metadata.clone();
    let mut pending_topics = Vec::new();
    for (requested_topic, uniqueness_result) in
        deduplicate_resources(request.topics, |topic| topic.name.clone())
    {
        let command = uniqueness_result.and_then(|()| {
            let topic = context.authorizer.authorize_topic_name(
                &metadata,
                Operation::Alter,
                &requested_topic.name,
            )?;
            let partition_count = requested_topic.count.max(0) as u32;
            let added_partition_count = partition_count.saturating_sub(topic.record.partition_count) as usize;
            let replication_factor = topic.get_registrations()[0].get_replication_factor();
            let replicas = match requested_topic.assignments.filter(|_| added_partition_count > 0) {
                Some(assignments) if assignments.len() != added_partition_count => {
                    return Err(ApiError::new(
                        ResponseError::InvalidReplicaAssignment,
                        format_args!(
                            "expected assignments for {added_partition_count} new partitions, got {}",
                            assignments.len()
                        ),
                    ));
                }
                assignments => assignments
                    .map(|assignments| {
                        validate_assignments(
                            context,
                            assignments.iter().map(|assignment| &assignment.broker_ids),
                            Some(replication_factor),
                        )
                    })
                    .transpose()?,
            };
            Ok(commands::create_partitions(
                topic.record.id,
                partition_count,
                replicas,
                request.validate_only,
            ))
        });
        pending_topics.push((requested_topic.name, context.submit_command(command)));
    }
    Box::new(|responses, _| {
        let results = pending_topics.into_iter().map(|(name, handle)| {
            let ErrorStatus { code, message } = ErrorStatus::new(responses.take(handle).err());
            CreatePartitionsTopicResult::default()
                .with_name(name)
                .with_error_code(code)
                .with_error_message(message)
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    })
}

pub(super) fn handle_delete_topics(
    context: &mut RequestContext<'_>,
    request: DeleteTopicsRequest,
) -> ResponseBuilder<DeleteTopicsResponse> {
    context.set_timeout(request.timeout_ms);
    let topics_by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let requested_topics =
        topics_by_name.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id)));
    let requested_topics = deduplicate_resources(requested_topics.collect(), Clone::clone);
    let metadata = context.reactor.metadata.clone();
    let mut pending_topics = Vec::new();
    for ((name, id), uniqueness_result) in requested_topics {
        let topic = uniqueness_result.and_then(|()| match (&name, id.is_nil()) {
            _ if !context.reactor.shared.settings.allows_topic_deletion => {
                Err(match context.header.version {
                    ..3 => ResponseError::InvalidRequest.into(),
                    _ => ApiError::new(
                        ResponseError::TopicDeletionDisabled,
                        "topic deletion is disabled by delete.topic.enable=false",
                    ),
                })
            }
            (Some(name), true) => {
                Ok(context.authorizer.authorize_topic_name(&metadata, Operation::Delete, name)?)
            }
            (None, false) => Ok(context.authorizer.authorize_topic(
                &metadata,
                Operation::Delete,
                TopicRef::Id(id),
            )?),
            _ => Err(ApiError::new(
                ResponseError::InvalidRequest,
                "exactly one of the topic name and the topic id must be set",
            )),
        });
        let command = topic.map(|topic| commands::delete_topic(topic.record.id));
        pending_topics.push((name, id, context.submit_command(command)));
    }
    Box::new(|responses, _| {
        let results = pending_topics.into_iter().map(|(name, id, handle)| {
            let result = DeletableTopicResult::default();
            match responses.take(handle).map_err(ErrorStatus::from) {
                Ok(record) => result
                    .with_name(Some(to_str_bytes(record.name).into()))
                    .with_topic_id(record.id.0),
                Err(ErrorStatus { code, message }) => result
                    .with_name(name)
                    .with_topic_id(id)
                    .with_error_code(code)
                    .with_error_message(message),
            }
        });
        DeleteTopicsResponse::default().with_responses(results.collect())
    })
}
