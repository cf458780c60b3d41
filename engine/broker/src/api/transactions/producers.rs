//! Handlers for InitProducerId, AddPartitionsToTxn and EndTxn.

use std::collections::{BTreeMap, BTreeSet};

use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_cluster::transactions::ProducerIdAndEpoch;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use uringlog_wire::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse,
    InitProducerIdRequest, InitProducerIdResponse,
};

use super::{build_producer_id_and_epoch, get_txn_error_code};
use crate::api::authorization::Authorize;
use crate::api::internal::{ResponseHandle, commands, coordinator};
use crate::api::request_context::{RequestContext, ResponseBuilder};

/// The first EndTxn version that increments the producer epoch (KIP-890).
const EPOCH_BUMP_VERSION_MIN: i16 = 5;

/// Returns the `producer_id` and `producer_epoch` response fields, which are -1 on error.
fn get_id_and_epoch(result: Result<ProducerIdAndEpoch, ResponseError>) -> (i64, i16) {
    result.map_or((-1, -1), |producer| (producer.id.0, producer.epoch))
}

/// Handles InitProducerId. As in Kafka, every request without a `transactional_id` gets a new
/// producer id.
pub(in crate::api) fn handle_init_producer_id(
    context: &mut RequestContext<'_>,
    request: InitProducerIdRequest,
) -> ResponseBuilder<InitProducerIdResponse> {
    let previous_producer = (request.producer_id.0 != -1)
        .then(|| build_producer_id_and_epoch(request.producer_id, request.producer_epoch));
    let is_request_valid = previous_producer.is_some() == (request.producer_epoch != -1)
        && request
            .transactional_id
            .as_ref()
            .is_none_or(|transactional_id| !transactional_id.is_empty());
    let response_handle = match &request.transactional_id {
        _ if !is_request_valid => ResponseHandle::from_error(ResponseError::InvalidRequest),
        Some(id) => context.send_txn_request(
            id,
            coordinator::init_producer_id(request.transaction_timeout_ms, previous_producer),
        ),
        None => {
            let authorizer = context.authorizer;
            let authorization_result = if authorizer
                .is_authorized_by_resource_type(Operation::Write, ResourceType::Topic)
            {
                Ok(())
            } else {
                authorizer.authorize_cluster(Operation::IdempotentWrite).map_err(Into::into)
            };
            context.submit_command(authorization_result.map(|()| commands::allocate_producer_id()))
        }
    };
    let supports_producer_fenced = context.header.version >= 4;
    Box::new(move |responses, _| {
        let result = responses.take_with_error_code(response_handle);
        let (id, epoch) = get_id_and_epoch(result);
        let error_code = get_txn_error_code(&result, supports_producer_fenced);
        InitProducerIdResponse::default()
            .with_error_code(error_code)
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
    })
}

/// Handles AddPartitionsToTxn. If any partition is unknown or unauthorized, no partition is added
/// to the transaction.
pub(in crate::api) fn handle_add_partitions_to_txn(
    context: &mut RequestContext<'_>,
    request: AddPartitionsToTxnRequest,
) -> ResponseBuilder<AddPartitionsToTxnResponse> {
    let mut requested_partitions = BTreeMap::<_, BTreeSet<_>>::new();
    for topic in request.v3_and_below_topics {
        requested_partitions.entry(topic.name).or_default().extend(topic.partitions);
    }
    let metadata = context.reactor.metadata.clone();
    let supports_producer_fenced = context.header.version >= 2;
    let authorizer = context.authorizer.clone();
    let authorization = authorizer.authorize(
        Operation::Write,
        ResourceType::TransactionalId,
        &request.v3_and_below_transactional_id,
    );
    let resolve_partition = move |name: &str, index| {
        authorization
            .and_then(|()| authorizer.authorize_topic_name(&metadata, Operation::Write, name))?
            .get_partition_id(index)
    };
    let partition_lookups = requested_partitions.iter().flat_map(|(name, partition_indexes)| {
        partition_indexes.iter().map(|index| resolve_partition(name, *index))
    });
    let producer = build_producer_id_and_epoch(
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let response_handle = match partition_lookups.collect::<Result<_, ResponseError>>() {
        Ok(partitions) => context.send_txn_request(
            &request.v3_and_below_transactional_id,
            coordinator::add_partitions_to_txn(producer, partitions),
        ),
        Err(_) => ResponseHandle::from_error(ResponseError::OperationNotAttempted),
    };
    Box::new(move |responses, _| {
        let result = responses.take_with_error_code(response_handle);
        let topic_results = requested_partitions.into_iter().map(|(name, partition_indexes)| {
            let partition_results = partition_indexes.into_iter().map(|index| {
                let code = get_txn_error_code(
                    &resolve_partition(&name, index).and(result),
                    supports_producer_fenced,
                );
                AddPartitionsToTxnPartitionResult::default()
                    .with_partition_index(index)
                    .with_partition_error_code(code)
            });
            AddPartitionsToTxnTopicResult::default()
                .with_results_by_partition(partition_results.collect())
                .with_name(name)
        });
        AddPartitionsToTxnResponse::default()
            .with_results_by_topic_v3_and_below(topic_results.collect())
    })
}

pub(in crate::api) fn handle_end_txn(
    context: &mut RequestContext<'_>,
    request: EndTxnRequest,
) -> ResponseBuilder<EndTxnResponse> {
    let version = context.header.version;
    let requesting_producer =
        build_producer_id_and_epoch(request.producer_id, request.producer_epoch);
    let end_request = coordinator::end_txn(
        requesting_producer,
        request.committed,
        version >= EPOCH_BUMP_VERSION_MIN,
    );
    let response_handle = context.send_txn_request(&request.transactional_id, end_request);
    Box::new(move |responses, _| {
        let result = responses.take_with_error_code(response_handle);
        let (id, epoch) = get_id_and_epoch(result);
        let code = get_txn_error_code(&result, version >= 2);
        EndTxnResponse::default()
            .with_error_code(code)
            .with_producer_id(id.into())
            .with_producer_epoch(epoch)
    })
}
