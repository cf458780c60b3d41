//! The APIs that kafka-transactions.sh uses: ListTransactions, DescribeTransactions, DescribeProducers, and
//! WriteTxnMarkers, with which an operator aborts a hanging transaction.

use std::sync::Arc;

use foldhash::HashSet;
use uringlog_cluster::TRANSACTIONS_TOPIC;
use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_cluster::transactions::TxnFilter;
use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::{ProducerId, ProducerState, check_topic_name};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::describe_producers_response::{
    self, PartitionResponse, TopicResponse,
};
use uringlog_wire::messages::describe_transactions_response::TransactionState;
use uringlog_wire::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use uringlog_wire::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};

use crate::api::authorization::Authorize;
use crate::api::errors::get_error_code;
use crate::api::internal::{coordinator, shard};
use crate::api::request_context::{RequestContext, ResponseBuilder, build_immediate_response};

pub(in crate::api) fn handle_list_transactions(
    context: &mut RequestContext<'_>,
    request: ListTransactionsRequest,
) -> ResponseBuilder<ListTransactionsResponse> {
    let build_error_response =
        |code: ResponseError| ListTransactionsResponse::default().with_error_code(code.code());
    let filter = match TxnFilter::new(request) {
        Ok(filter) => Arc::new(filter),
        Err(code) => return build_immediate_response(build_error_response(code)),
    };
    let response_handles = context.send_to_all_coordinators(TRANSACTIONS_TOPIC, || {
        coordinator::list_transactions(filter.clone())
    });
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, _| {
        let mut response = ListTransactionsResponse::default()
            .with_unknown_state_filters(filter.unknown_states.clone());
        for response_handle in response_handles {
            match responses.take(response_handle) {
                Ok(listings) => {
                    response.transaction_states.extend(listings.into_iter().filter(|listing| {
                        authorizer.is_authorized(
                            Operation::Describe,
                            ResourceType::TransactionalId,
                            &listing.transactional_id,
                        )
                    }))
                }
                Err(_) => return build_error_response(ResponseError::CoordinatorNotAvailable),
            }
        }
        response
    })
}

/// Handles DescribeTransactions, ignoring duplicates in `request.transactional_ids`.
pub(in crate::api) fn handle_describe_transactions(
    context: &mut RequestContext<'_>,
    request: DescribeTransactionsRequest,
) -> ResponseBuilder<DescribeTransactionsResponse> {
    let mut seen_transactional_ids = HashSet::default();
    let mut pending_transactions = Vec::new();
    for transactional_id in request
        .transactional_ids
        .into_iter()
        .filter(|transactional_id| seen_transactional_ids.insert(transactional_id.clone()))
    {
        let response_handle =
            context.send_txn_request(&transactional_id, coordinator::describe_transaction());
        pending_transactions.push((transactional_id, response_handle));
    }
    let authorizer = context.authorizer.clone();
    Box::new(move |responses, _| {
        let transaction_states =
            pending_transactions.into_iter().map(|(transactional_id, response_handle)| {
                let mut transaction_state =
                    responses.take_with_error_code(response_handle).unwrap_or_else(|error_code| {
                        TransactionState::default().with_error_code(error_code.code())
                    });
                transaction_state.topics.retain(|topic| {
                    authorizer.is_authorized(Operation::Describe, ResourceType::Topic, &topic.topic)
                });
                transaction_state.with_transactional_id(transactional_id)
            });
        DescribeTransactionsResponse::default()
            .with_transaction_states(transaction_states.collect())
    })
}

fn describe_producer(producer: ProducerState) -> describe_producers_response::ProducerState {
    describe_producers_response::ProducerState::default()
        .with_producer_id(producer.id.0.into())
        .with_producer_epoch(producer.epoch.into())
        .with_last_sequence(producer.last_sequence.unwrap_or(-1))
        .with_last_timestamp(producer.last_append_ms.unwrap_or(-1))
        .with_coordinator_epoch(producer.coordinator_epoch.unwrap_or(-1))
        .with_current_txn_start_offset(
            producer.transaction_start_offset.map_or(-1, |start_offset| start_offset.0),
        )
}

/// Handles DescribeProducers, ignoring duplicate partitions in `request`.
pub(in crate::api) fn handle_describe_producers(
    context: &mut RequestContext<'_>,
    request: DescribeProducersRequest,
) -> ResponseBuilder<DescribeProducersResponse> {
    let metadata = context.reactor.metadata.clone();
    let mut seen_partitions = HashSet::default();
    let mut pending_topics = Vec::new();
    for mut topic in request.topics {
        topic
            .partition_indexes
            .retain(|index| seen_partitions.insert((topic.name.clone(), *index)));
        let topic_lookup = check_topic_name(&topic.name)
            .or(Err(ResponseError::InvalidTopicException))
            .and_then(|()| {
                context.authorizer.authorize_topic_name(&metadata, Operation::Read, &topic.name)
            });
        let response_handles = Vec::from_iter(topic.partition_indexes.iter().map(|index| {
            let route = topic_lookup.and_then(|topic_info| topic_info.get_leader_route(*index, -1));
            (*index, context.send_partition_request(route, shard::describe_producers()))
        }));
        pending_topics.push((topic.name, response_handles));
    }
    Box::new(|responses, _| {
        let topic_responses = pending_topics.into_iter().map(|(name, response_handles)| {
            let partition_responses =
                response_handles.into_iter().map(|(index, response_handle)| {
                    let result = responses.take_with_error_code(response_handle);
                    PartitionResponse::default()
                        .with_partition_index(index)
                        .with_error_code(get_error_code(&result))
                        .with_active_producers(
                            result.into_iter().flatten().map(describe_producer).collect(),
                        )
                });
            TopicResponse::default().with_name(name).with_partitions(partition_responses.collect())
        });
        DescribeProducersResponse::default().with_topics(topic_responses.collect())
    })
}

pub(in crate::api) fn handle_write_txn_markers(
    context: &mut RequestContext<'_>,
    request: WriteTxnMarkersRequest,
) -> ResponseBuilder<WriteTxnMarkersResponse> {
    let metadata = context.reactor.metadata.clone();
    let authorization_result =
        if context.authorizer.is_authorized_on_cluster(Operation::ClusterAction) {
            Ok(())
        } else {
            context.authorizer.authorize_cluster(Operation::Alter)
        };
    let mut pending_markers = Vec::new();
    for requested_marker in request.markers {
        let marker = TransactionMarker {
            producer_id: ProducerId(requested_marker.producer_id.0),
            producer_epoch: requested_marker.producer_epoch,
            is_commit: requested_marker.transaction_result,
            coordinator_epoch: requested_marker.coordinator_epoch,
        };
        let mut pending_topics = Vec::new();
        for topic in requested_marker.topics {
            let response_handles = Vec::from_iter(topic.partition_indexes.iter().map(|index| {
                let route = match metadata.find_topic_by_name(&topic.name) {
                    _ if marker.producer_id.0 < 0 || marker.producer_epoch < 0 => {
                        Err(ResponseError::InvalidRequest)
                    }
                    topic_info => {
                        topic_info.and_then(|topic_info| topic_info.get_leader_route(*index, -1))
                    }
                };
                let marker_request = coordinator::write_marker(marker);
                (
                    *index,
                    context
                        .send_coordinator_request(authorization_result.and(route), marker_request),
                )
            }));
            pending_topics.push((topic.name, response_handles));
        }
        pending_markers.push((requested_marker.producer_id, pending_topics));
    }
    Box::new(|responses, _| {
        let marker_results = pending_markers.into_iter().map(|(producer_id, pending_topics)| {
            let topics = pending_topics.into_iter().map(|(name, response_handles)| {
                let partitions = response_handles.into_iter().map(|(index, response_handle)| {
                    WritableTxnMarkerPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(get_error_code(
                            &responses.take_with_error_code(response_handle),
                        ))
                });
                WritableTxnMarkerTopicResult::default()
                    .with_name(name)
                    .with_partitions(partitions.collect())
            });
            WritableTxnMarkerResult::default()
                .with_producer_id(producer_id)
                .with_topics(topics.collect())
        });
        WriteTxnMarkersResponse::default().with_markers(marker_results.collect())
    })
}
