//! Typed requests to group coordinators, transaction coordinators and verification guards.

use std::sync::Arc;

use uringlog_cluster::access::Authorizer;
use uringlog_cluster::admin::ApiError;
use uringlog_cluster::groups::{
    ClientInfo, GroupEnvelope, GroupError, GroupRequest, GroupResponse,
};
use uringlog_cluster::transactions::{
    ProducerIdAndEpoch, TxnEnvelope, TxnFilter, TxnRequest, TxnResponse, TxnWriteContext,
};
use uringlog_cluster::{CoordinatorMessage, CoordinatorResponse, TxnWrite, TxnWritePayload};
use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::PartitionId;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestGroup;
use uringlog_wire::messages::offset_fetch_response::OffsetFetchResponseTopics;
use uringlog_wire::messages::*;

use super::{TypedRequest, reject_response};
use crate::context::{InternalResponse, RequestId};

/// A request to a group coordinator, which is routed by group id.
pub(in crate::api) type TypedGroupRequest<T> = TypedRequest<GroupRequest, T>;
/// A request to a transaction coordinator, which is routed by transactional id.
pub(in crate::api) type TypedTxnRequest<T> = TypedRequest<TxnRequest, T>;
/// A request to a coordinator or verification guard, which is routed by an explicit
/// `PartitionRoute`.
pub(in crate::api) type TypedCoordinatorRequest<T> = TypedRequest<CoordinatorRequest, T>;

/// A [`CoordinatorMessage`] that has no request id yet.
#[allow(clippy::large_enum_variant, reason = "it is converted immediately, and never stored")]
pub(in crate::api) enum CoordinatorRequest {
    Group(GroupEnvelope),
    Transaction(TxnEnvelope),
    TxnOffsetCommit(TxnWriteContext, Box<GroupEnvelope>),
    AdminMarker(TransactionMarker),
}

impl CoordinatorRequest {
    pub(in crate::api) fn into_message(
        self,
        request_id: RequestId,
    ) -> CoordinatorMessage<RequestId> {
        match self {
            Self::Group(envelope) => CoordinatorMessage::Group(request_id, envelope),
            Self::Transaction(envelope) => CoordinatorMessage::Transaction(request_id, envelope),
            Self::TxnOffsetCommit(txn_context, envelope) => {
                let payload = TxnWritePayload::Offsets(envelope);
                CoordinatorMessage::TxnWrite(TxnWrite { request_id, txn_context, payload })
            }
            Self::AdminMarker(marker) => CoordinatorMessage::AdminMarker(request_id, marker),
        }
    }
}

impl<T> TypedGroupRequest<T> {
    /// Wraps the request in a `GroupEnvelope` with `client_info` and the API `version`.
    pub(in crate::api) fn with_client(
        self,
        client_info: ClientInfo,
        version: i16,
    ) -> TypedCoordinatorRequest<T> {
        let envelope = GroupEnvelope { client: client_info, version, request: self.message };
        TypedRequest { message: CoordinatorRequest::Group(envelope), decode: self.decode }
    }
}

impl<T> TypedTxnRequest<T> {
    pub(in crate::api) fn with_transactional_id(
        self,
        transactional_id: &str,
    ) -> TypedCoordinatorRequest<T> {
        let envelope =
            TxnEnvelope { transactional_id: transactional_id.into(), request: self.message };
        TypedRequest { message: CoordinatorRequest::Transaction(envelope), decode: self.decode }
    }
}

fn decode_coordinator_response(
    response: InternalResponse,
) -> Result<CoordinatorResponse, ApiError> {
    match response {
        InternalResponse::Coordinator(CoordinatorResponse::Rejected(code)) => Err(code.into()),
        InternalResponse::Coordinator(response) => Ok(response),
        unexpected_response => {
            Err(reject_response("InternalResponse::Coordinator", &unexpected_response))
        }
    }
}

/// Decodes a group coordinator's `response`. The outer `ApiError` means that the request was
/// rejected before it reached the group.
fn decode_group_result(
    response: InternalResponse,
) -> Result<Result<GroupResponse, GroupError>, ApiError> {
    match decode_coordinator_response(response)? {
        CoordinatorResponse::Group(result) => Ok(*result),
        unexpected_response => {
            Err(reject_response("CoordinatorResponse::Group", &unexpected_response))
        }
    }
}

fn decode_group_response(response: InternalResponse) -> Result<GroupResponse, ApiError> {
    decode_group_result(response)?
        .map_err(|GroupError { code, message }| ApiError { message, ..code.into() })
}

fn decode_txn_response(response: InternalResponse) -> Result<TxnResponse, ApiError> {
    match decode_coordinator_response(response)? {
        CoordinatorResponse::Transaction(response) => Ok(response),
        unexpected_response => {
            Err(reject_response("CoordinatorResponse::Transaction", &unexpected_response))
        }
    }
}

pub(in crate::api) fn join_group(
    request: JoinGroupRequest,
) -> TypedGroupRequest<JoinGroupResponse> {
    pair_with_response!(
        GroupRequest::Join(request),
        decode_group_response,
        GroupResponse::Join(response) => response
    )
}

pub(in crate::api) fn sync_group(
    request: SyncGroupRequest,
) -> TypedGroupRequest<SyncGroupResponse> {
    pair_with_response!(
        GroupRequest::Sync(request),
        decode_group_response,
        GroupResponse::Sync(response) => response
    )
}

pub(in crate::api) fn send_heartbeat(request: HeartbeatRequest) -> TypedGroupRequest<()> {
    pair_with_response!(
        GroupRequest::Heartbeat(request),
        decode_group_response,
        GroupResponse::Success => ()
    )
}

pub(in crate::api) fn leave_group(
    request: LeaveGroupRequest,
) -> TypedGroupRequest<LeaveGroupResponse> {
    pair_with_response!(
        GroupRequest::Leave(request),
        decode_group_response,
        GroupResponse::Leave(response) => response
    )
}

/// Builds a ConsumerGroupHeartbeat request. `authorizer` limits the topics that a regex
/// subscription matches.
pub(in crate::api) fn send_consumer_heartbeat(
    request: ConsumerGroupHeartbeatRequest,
    authorizer: Authorizer,
) -> TypedGroupRequest<ConsumerGroupHeartbeatResponse> {
    pair_with_response!(
        GroupRequest::ConsumerHeartbeat(request, authorizer),
        decode_group_response,
        GroupResponse::ConsumerHeartbeat(response) => response
    )
}

pub(in crate::api) fn commit_offsets(
    request: OffsetCommitRequest,
) -> TypedGroupRequest<OffsetCommitResponse> {
    pair_with_response!(
        GroupRequest::CommitOffsets(request),
        decode_group_response,
        GroupResponse::Commit(response) => response
    )
}

pub(in crate::api) fn fetch_offsets(
    request: OffsetFetchRequestGroup,
    requires_stable: bool,
) -> TypedGroupRequest<Vec<OffsetFetchResponseTopics>> {
    pair_with_response!(
        GroupRequest::FetchOffsets(request, requires_stable),
        decode_group_response,
        GroupResponse::Fetch(topics) => topics
    )
}

pub(in crate::api) fn delete_offsets(
    request: OffsetDeleteRequest,
) -> TypedGroupRequest<OffsetDeleteResponse> {
    pair_with_response!(
        GroupRequest::DeleteOffsets(request),
        decode_group_response,
        GroupResponse::DeleteOffsets(response) => response
    )
}

pub(in crate::api) fn describe_classic_group(
    group_id: GroupId,
) -> TypedGroupRequest<describe_groups_response::DescribedGroup> {
    pair_with_response!(
        GroupRequest::Describe(group_id),
        decode_group_response,
        GroupResponse::Describe(group) => group
    )
}

pub(in crate::api) fn describe_consumer_group(
    group_id: GroupId,
) -> TypedGroupRequest<consumer_group_describe_response::DescribedGroup> {
    pair_with_response!(
        GroupRequest::DescribeConsumer(group_id),
        decode_group_response,
        GroupResponse::DescribeConsumer(group) => group
    )
}

pub(in crate::api) fn delete_group(group_id: GroupId) -> TypedGroupRequest<()> {
    pair_with_response!(
        GroupRequest::Delete(group_id),
        decode_group_response,
        GroupResponse::Success => ()
    )
}

/// Builds a request that yields the groups of one coordinator that match the filters in `request`.
pub(in crate::api) fn list_groups(
    request: ListGroupsRequest,
    version: i16,
) -> TypedCoordinatorRequest<Vec<list_groups_response::ListedGroup>> {
    let list_request: TypedGroupRequest<_> = pair_with_response!(
        GroupRequest::List(request),
        decode_group_response,
        GroupResponse::List(groups) => groups
    );
    list_request.with_client(ClientInfo::default(), version)
}

/// Builds a request that commits offsets in a transaction, validated as OffsetCommit version
/// `commit_version`. The outer error comes from transaction verification, and the inner error from
/// the group coordinator.
pub(in crate::api) fn commit_txn_offsets(
    txn_context: TxnWriteContext,
    request: OffsetCommitRequest,
    commit_version: i16,
) -> TypedCoordinatorRequest<Result<OffsetCommitResponse, ResponseError>> {
    let envelope = GroupEnvelope {
        client: ClientInfo::default(),
        version: commit_version,
        request: GroupRequest::TxnCommitOffsets(txn_context.producer.id, request),
    };
    TypedRequest {
        message: CoordinatorRequest::TxnOffsetCommit(txn_context, Box::new(envelope)),
        decode: |response| match decode_group_result(response)? {
            Ok(GroupResponse::Commit(response)) => Ok(Ok(response)),
            Ok(unexpected_response) => {
                Err(reject_response("GroupResponse::Commit", &unexpected_response))
            }
            Err(error) => Ok(Err(error.code)),
        },
    }
}

pub(in crate::api) fn init_producer_id(
    timeout_ms: i32,
    previous_producer: Option<ProducerIdAndEpoch>,
) -> TypedTxnRequest<ProducerIdAndEpoch> {
    pair_with_response!(
        TxnRequest::InitProducerId { timeout_ms, previous_producer },
        decode_txn_response,
        TxnResponse::Producer(producer) => producer
    )
}

pub(in crate::api) fn add_partitions_to_txn(
    producer: ProducerIdAndEpoch,
    partitions: Vec<PartitionId>,
) -> TypedTxnRequest<()> {
    pair_with_response!(
        TxnRequest::AddPartitions(producer, partitions),
        decode_txn_response,
        TxnResponse::PartitionsAdded(_) => ()
    )
}

/// Builds an EndTxn request, which yields the producer id and epoch for the next transaction.
pub(in crate::api) fn end_txn(
    producer: ProducerIdAndEpoch,
    is_commit: bool,
    bumps_epoch: bool,
) -> TypedTxnRequest<ProducerIdAndEpoch> {
    pair_with_response!(
        TxnRequest::EndTxn { producer, is_commit, bumps_epoch },
        decode_txn_response,
        TxnResponse::Producer(next_producer) => next_producer
    )
}

pub(in crate::api) fn describe_transaction()
-> TypedTxnRequest<describe_transactions_response::TransactionState> {
    pair_with_response!(
        TxnRequest::Describe,
        decode_txn_response,
        TxnResponse::Description(state) => *state
    )
}

/// Builds a request that yields the transactions of one coordinator that match `filter`.
pub(in crate::api) fn list_transactions(
    filter: Arc<TxnFilter>,
) -> TypedCoordinatorRequest<Vec<list_transactions_response::TransactionState>> {
    let list_request: TypedTxnRequest<_> = pair_with_response!(
        TxnRequest::List(filter),
        decode_txn_response,
        TxnResponse::Listing(transactions) => transactions
    );
    list_request.with_transactional_id("")
}

/// Builds a request that appends `marker` to a partition for WriteTxnMarkers, bypassing the
/// transaction coordinator.
pub(in crate::api) fn write_marker(marker: TransactionMarker) -> TypedCoordinatorRequest<()> {
    pair_with_response!(
        CoordinatorRequest::AdminMarker(marker),
        decode_coordinator_response,
        CoordinatorResponse::MarkerWritten => ()
    )
}
