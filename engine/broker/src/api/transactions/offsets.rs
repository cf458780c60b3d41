//! Handlers for AddOffsetsToTxn and TxnOffsetCommit.

use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_cluster::transactions::TxnWriteContext;
use uringlog_cluster::{OFFSETS_TOPIC, find_coordinator_partition};
use uringlog_wire::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use uringlog_wire::messages::txn_offset_commit_request::TxnOffsetCommitRequestTopic;
use uringlog_wire::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use uringlog_wire::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, OffsetCommitRequest, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};
use uringlog_wire::{ResponseError, TopicRef};

use super::{build_producer_id_and_epoch, get_txn_error_code};
use crate::api::authorization::Authorize;
use crate::api::errors;
use crate::api::internal::{ResponseHandle, coordinator};
use crate::api::request_context::{RequestContext, ResponseBuilder};

const ABORTABLE_ERROR_VERSION_MIN: i16 = 4;
/// The first TxnOffsetCommit version that adds the group's offsets partition to the transaction
/// (KIP-890).
const IMPLICIT_ADD_PARTITION_VERSION_MIN: i16 = 5;
const TOPIC_IDS_VERSION_MIN: i16 = 6;

fn authorize_txn_offsets(
    context: &RequestContext<'_>,
    transactional_id: &str,
    group_id: &str,
) -> Result<(), ResponseError> {
    context.authorizer.authorize(
        Operation::Write,
        ResourceType::TransactionalId,
        transactional_id,
    )?;
    context.authorizer.authorize(Operation::Read, ResourceType::Group, group_id)
}

pub(in crate::api) fn handle_add_offsets_to_txn(
    context: &mut RequestContext<'_>,
    request: AddOffsetsToTxnRequest,
) -> ResponseBuilder<AddOffsetsToTxnResponse> {
    let producer = build_producer_id_and_epoch(request.producer_id, request.producer_epoch);
    let supports_producer_fenced = context.header.version >= 2;
    let partition =
        find_coordinator_partition(&*context.reactor.metadata, OFFSETS_TOPIC, &request.group_id)
            .ok_or(ResponseError::NotCoordinator);
    let response_handle =
        match authorize_txn_offsets(context, &request.transactional_id, &request.group_id)
            .and(partition)
        {
            Ok(partition) => context.send_txn_request(
                &request.transactional_id,
                coordinator::add_partitions_to_txn(producer, vec![partition]),
            ),
            Err(code) => ResponseHandle::from_error(code),
        };
    Box::new(move |responses, _| {
        AddOffsetsToTxnResponse::default().with_error_code(get_txn_error_code(
            &responses.take_with_error_code(response_handle),
            supports_producer_fenced,
        ))
    })
}

fn build_offset_commit_request(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_committed_metadata(partition.committed_metadata.clone())
        });
        let commit_topic =
            OffsetCommitRequestTopic::default().with_partitions(partitions.collect());
        commit_topic.with_name(topic.name.clone()).with_topic_id(topic.topic_id)
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id.clone())
        .with_generation_id_or_member_epoch(request.generation_id_or_member_epoch)
        .with_member_id(request.member_id.clone())
        .with_group_instance_id(request.group_instance_id.clone())
        .with_topics(topics.collect())
}

pub(in crate::api) fn handle_txn_offset_commit(
    context: &mut RequestContext<'_>,
    request: TxnOffsetCommitRequest,
) -> ResponseBuilder<TxnOffsetCommitResponse> {
    let version = context.header.version;
    let metadata = context.reactor.metadata.clone();
    let route = match metadata.find_coordinator_route(OFFSETS_TOPIC, &request.group_id) {
        _ if request.group_id.is_empty() => Err(ResponseError::InvalidGroupId),
        route => route.ok_or(ResponseError::NotCoordinator),
    };
    let authorization_result =
        authorize_txn_offsets(context, &request.transactional_id, &request.group_id);
    let route = authorization_result.and(route);
    let authorizer = context.authorizer.clone();
    let resolve_partition = move |topic: &TxnOffsetCommitRequestTopic, index| {
        let topic_ref = if version >= TOPIC_IDS_VERSION_MIN {
            TopicRef::Id(topic.topic_id)
        } else {
            TopicRef::Name(topic.name.as_bytes())
        };
        authorization_result
            .and_then(|()| authorizer.authorize_topic(&metadata, Operation::Read, topic_ref))?
            .get_partition_id(index)
    };
    let has_valid_partition = request.topics.iter().any(|topic| {
        topic
            .partitions
            .iter()
            .any(|partition| resolve_partition(topic, partition.partition_index).is_ok())
    });
    let submission_result = route.and_then(|route| {
        if !has_valid_partition {
            return Err(ResponseError::UnknownTopicOrPartition);
        }
        let txn_context = TxnWriteContext {
            transactional_id: request.transactional_id.as_str().into(),
            producer: build_producer_id_and_epoch(request.producer_id, request.producer_epoch),
            adds_partition: version >= IMPLICIT_ADD_PARTITION_VERSION_MIN,
        };
        let mut commit_request = build_offset_commit_request(&request);
        // An unauthorized topic stays in `commit_request` with no partitions, so that its topic
        // indexes match those of `request`.
        for (requested_topic, topic) in request.topics.iter().zip(&mut commit_request.topics) {
            if resolve_partition(requested_topic, 0) == Err(ResponseError::TopicAuthorizationFailed)
            {
                topic.partitions.clear();
            }
        }
        // The OffsetCommit version with the same validation as this TxnOffsetCommit `version`.
        let commit_version = if version >= TOPIC_IDS_VERSION_MIN { 10 } else { 8 };
        let txn_commit_request =
            coordinator::commit_txn_offsets(txn_context, commit_request, commit_version);
        Ok(context.send_coordinator_request(Ok(route), txn_commit_request))
    });
    Box::new(move |responses, _| {
        let result = submission_result.and_then(|response_handle| {
            responses.take_with_error_code(response_handle).map_err(|error_code| {
                let supports_abortable_error = version >= ABORTABLE_ERROR_VERSION_MIN;
                errors::map_verification_error(
                    error_code,
                    supports_abortable_error,
                    ResponseError::CoordinatorNotAvailable,
                )
            })?
        });
        let topics = request.topics.iter().enumerate().map(|(topic_index, topic)| {
            let partitions =
                topic.partitions.iter().enumerate().map(|(partition_entry_index, partition)| {
                    let code = match (&result, resolve_partition(topic, partition.partition_index))
                    {
                        (_, Err(code @ ResponseError::TopicAuthorizationFailed)) => code.code(),
                        (Ok(commit_response), _) => {
                            commit_response.topics[topic_index].partitions[partition_entry_index]
                                .error_code
                        }
                        (_, Err(code)) | (&Err(code), _) => code.code(),
                    };
                    TxnOffsetCommitResponsePartition::default()
                        .with_partition_index(partition.partition_index)
                        .with_error_code(code)
                });
            let response =
                TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect());
            response.with_name(topic.name.clone()).with_topic_id(topic.topic_id)
        });
        TxnOffsetCommitResponse::default().with_topics(topics.collect())
    })
}
