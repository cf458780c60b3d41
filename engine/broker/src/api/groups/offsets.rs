//! Handlers for OffsetCommit, OffsetFetch and OffsetDelete.

use uringlog_cluster::access::{Authorizer, Operation};
use uringlog_wire::messages::offset_commit_request::OffsetCommitRequestTopic;
use uringlog_wire::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use uringlog_wire::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use uringlog_wire::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use uringlog_wire::messages::offset_fetch_response::*;
use uringlog_wire::messages::*;
use uringlog_wire::{ResponseError, TopicRef};
use uuid::Uuid;

use crate::api::authorization::Authorize;
use crate::api::internal::coordinator;
use crate::api::request_context::{RequestContext, ResponseBuilder};
use crate::metadata::Metadata;

const MULTI_GROUP_VERSION_MIN: i16 = 8;
const TOPIC_AUTHORIZATION_ERROR: ResponseError = ResponseError::TopicAuthorizationFailed;

/// Returns whether `operation` is denied on the topic with `topic_id`, or with `topic_name` if `topic_id` is nil.
fn is_topic_unauthorized(
    authorizer: &Authorizer,
    metadata: &Metadata,
    operation: Operation,
    topic_name: &TopicName,
    topic_id: Uuid,
) -> bool {
    let topic_ref = if topic_id.is_nil() {
        TopicRef::Name(topic_name.as_bytes())
    } else {
        TopicRef::Id(topic_id)
    };
    !authorizer.is_unrestricted()
        && authorizer.authorize_topic(metadata, operation, topic_ref).err()
            == Some(TOPIC_AUTHORIZATION_ERROR)
}

fn build_commit_error(
    topic: OffsetCommitRequestTopic,
    error_code: ResponseError,
) -> OffsetCommitResponseTopic {
    let error_partition =
        OffsetCommitResponsePartition::default().with_error_code(error_code.code());
    let partitions = topic
        .partitions
        .iter()
        .map(|partition| error_partition.clone().with_partition_index(partition.partition_index));
    OffsetCommitResponseTopic::default()
        .with_partitions(partitions.collect())
        .with_name(topic.name)
        .with_topic_id(topic.topic_id)
}

pub(in crate::api) fn handle_offset_commit(
    context: &mut RequestContext<'_>,
    mut request: OffsetCommitRequest,
) -> ResponseBuilder<OffsetCommitResponse> {
    let requested_topics = request.topics.clone();
    let unauthorized_topics = Vec::from_iter(request.topics.extract_if(.., |topic| {
        is_topic_unauthorized(
            context.authorizer,
            &context.reactor.metadata,
            Operation::Read,
            &topic.name,
            topic.topic_id,
        )
    }));
    let response_handle = context.send_group_request(coordinator::commit_offsets(request));
    Box::new(|responses, _| match responses.take(response_handle) {
        Ok(mut response) => {
            response.topics.extend(
                unauthorized_topics
                    .into_iter()
                    .map(|topic| build_commit_error(topic, TOPIC_AUTHORIZATION_ERROR)),
            );
            response
        }
        Err(error) => OffsetCommitResponse::default().with_topics(
            requested_topics
                .into_iter()
                .map(|topic| build_commit_error(topic, error.code))
                .collect(),
        ),
    })
}

/// Removes the offsets of the `topics` on which `authorizer` denies `Operation::Describe`. A denied
/// topic gets `TOPIC_AUTHORIZATION_ERROR` if `has_explicit_topics` is true, and is omitted otherwise.
fn filter_authorized_topics(
    authorizer: &Authorizer,
    metadata: &Metadata,
    has_explicit_topics: bool,
    mut topics: Vec<OffsetFetchResponseTopics>,
) -> Vec<OffsetFetchResponseTopics> {
    let unauthorized_topics = Vec::from_iter(topics.extract_if(.., |topic| {
        is_topic_unauthorized(
            authorizer,
            metadata,
            Operation::Describe,
            &topic.name,
            topic.topic_id,
        )
    }));
    for mut topic in unauthorized_topics.into_iter().filter(|_| has_explicit_topics) {
        for partition in &mut topic.partitions {
            *partition = OffsetFetchResponsePartitions::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(-1)
                .with_error_code(TOPIC_AUTHORIZATION_ERROR.code());
        }
        topics.push(topic);
    }
    topics
}

pub(in crate::api) fn handle_offset_fetch(
    context: &mut RequestContext<'_>,
    request: OffsetFetchRequest,
) -> ResponseBuilder<OffsetFetchResponse> {
    if context.header.version < MULTI_GROUP_VERSION_MIN {
        return handle_single_group_offset_fetch(context, request);
    }
    let mut pending_groups = Vec::new();
    for group in request.groups {
        let group_id = group.group_id.clone();
        let has_explicit_topics = group.topics.is_some();
        let response_handle =
            context.send_group_request(coordinator::fetch_offsets(group, request.require_stable));
        pending_groups.push((group_id, has_explicit_topics, response_handle));
    }
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, reactor| {
        let group_responses =
            pending_groups.into_iter().map(|(group_id, has_explicit_topics, response_handle)| {
                let group = OffsetFetchResponseGroup::default().with_group_id(group_id);
                match responses.take(response_handle) {
                    Ok(topics) => group.with_topics(filter_authorized_topics(
                        &authorizer,
                        &reactor.metadata,
                        has_explicit_topics,
                        topics,
                    )),
                    Err(error) => group.with_error_code(error.code.code()),
                }
            });
        OffsetFetchResponse::default().with_groups(group_responses.collect())
    })
}

fn handle_single_group_offset_fetch(
    context: &mut RequestContext<'_>,
    request: OffsetFetchRequest,
) -> ResponseBuilder<OffsetFetchResponse> {
    let topics = request.topics.as_ref().map(|topics| {
        let convert_topic = |topic: &offset_fetch_request::OffsetFetchRequestTopic| {
            OffsetFetchRequestTopics::default()
                .with_name(topic.name.clone())
                .with_partition_indexes(topic.partition_indexes.clone())
        };
        topics.iter().map(convert_topic).collect()
    });
    let response_handle = context.send_group_request(coordinator::fetch_offsets(
        OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(topics),
        request.require_stable,
    ));
    let has_top_level_error = context.header.version >= 2;
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, reactor| {
        let build_topic = |name, partitions| {
            OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions)
        };
        let build_partition = |index| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(index)
                .with_committed_offset(-1)
        };
        let topics = match responses.take(response_handle) {
            Err(error) if has_top_level_error => {
                return OffsetFetchResponse::default().with_error_code(error.code.code());
            }
            Err(error) => {
                Iterator::collect(request.topics.into_iter().flatten().map(|requested_topic| {
                    let error_partitions = requested_topic
                        .partition_indexes
                        .into_iter()
                        .map(|index| build_partition(index).with_error_code(error.code.code()));
                    build_topic(requested_topic.name, error_partitions.collect())
                }))
            }
            Ok(topics) => Iterator::collect(
                filter_authorized_topics(
                    &authorizer,
                    &reactor.metadata,
                    request.topics.is_some(),
                    topics,
                )
                .into_iter()
                .map(|fetched_topic| {
                    let partitions =
                        fetched_topic.partitions.into_iter().map(|fetched_partition| {
                            let response = build_partition(fetched_partition.partition_index)
                                .with_committed_offset(fetched_partition.committed_offset);
                            response
                                .with_committed_leader_epoch(
                                    fetched_partition.committed_leader_epoch,
                                )
                                .with_metadata(fetched_partition.metadata)
                                .with_error_code(fetched_partition.error_code)
                        });
                    build_topic(fetched_topic.name, partitions.collect())
                }),
            ),
        };
        OffsetFetchResponse::default().with_topics(topics)
    })
}

pub(in crate::api) fn handle_offset_delete(
    context: &mut RequestContext<'_>,
    mut request: OffsetDeleteRequest,
) -> ResponseBuilder<OffsetDeleteResponse> {
    let unauthorized_topics = Vec::from_iter(request.topics.extract_if(.., |topic| {
        is_topic_unauthorized(
            context.authorizer,
            &context.reactor.metadata,
            Operation::Read,
            &topic.name,
            Uuid::nil(),
        )
    }));
    let response_handle = context.send_group_request(coordinator::delete_offsets(request));
    Box::new(|responses, _| match responses.take(response_handle) {
        Ok(mut response) => {
            response.topics.extend(unauthorized_topics.into_iter().map(|topic| {
                let error_partition = OffsetDeleteResponsePartition::default()
                    .with_error_code(TOPIC_AUTHORIZATION_ERROR.code());
                let partitions = topic.partitions.iter().map(|partition| {
                    error_partition.clone().with_partition_index(partition.partition_index)
                });
                OffsetDeleteResponseTopic::default()
                    .with_partitions(partitions.collect())
                    .with_name(topic.name)
            }));
            response
        }
        Err(error) => OffsetDeleteResponse::default().with_error_code(error.code.code()),
    })
}
