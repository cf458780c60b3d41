//! The inputs and outputs of one core's coordinators. `T` is the caller's request id type.

use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::{self, PartitionId, ProducerId};
use uringlog_wire::ResponseError;

use crate::transactions::{
    MarkerAction, MarkerRequest, TxnMessage, TxnOutput, TxnRequester, TxnWrite,
};
use crate::{groups, transactions};

/// A message for the core that owns a partition. A variant with a request id gets exactly one
/// response: a [`CoordinatorResponse`] or a storage response.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "messages are boxed when sent between cores")]
pub enum CoordinatorMessage<T> {
    /// A request to the group coordinator of an offsets topic partition.
    Group(T, groups::GroupEnvelope),
    /// A request to the transaction coordinator of a transactions topic partition.
    Transaction(T, transactions::TxnEnvelope),
    /// A transactional write, which must pass the partition's verification guard.
    TxnWrite(TxnWrite<T>),
    /// An administrator's marker that ends a hanging transaction.
    AdminMarker(T, TransactionMarker),
    /// A transaction message from the core that owns another partition.
    Txn(TxnMessage),
    /// The result of [`CoordinatorOutput::AllocateProducerId`].
    ProducerId(ProducerId),
}

/// The response to a [`CoordinatorMessage`].
#[derive(Debug)]
pub enum CoordinatorResponse {
    /// The response of a group coordinator.
    Group(Box<groups::GroupResult>),
    /// The response of a transaction coordinator.
    Transaction(transactions::TxnResponse),
    /// The marker of a [`CoordinatorMessage::AdminMarker`] is stored.
    MarkerWritten,
    /// The request failed, or its outcome is unknown.
    Rejected(ResponseError),
}

/// An action that the caller of a `CoordinatorManager` must execute. Outputs must be executed in
/// order.
#[derive(Debug)]
pub enum CoordinatorOutput<T> {
    /// Sends a [`CoordinatorResponse`] for the request id `T`.
    Respond(T, CoordinatorResponse),
    /// Sends a [`TxnMessage`] to the core that owns the `PartitionId`.
    SendTxnMessage(PartitionId, TxnMessage),
    /// Submits a `ShardRequest` to a local partition, and uses the storage response as the response
    /// for the request id `T`.
    ForwardToStorage(T, PartitionId, raw::ShardRequest),
    /// Submits a `ShardRequest` to a local partition. The storage response must be passed with the
    /// `u32` tag to
    /// [`handle_storage_response`](super::CoordinatorManager::handle_storage_response).
    StorageRequest(u32, PartitionId, raw::ShardRequest),
    /// Allocates a producer id for the transaction coordinator of the `PartitionId`.
    AllocateProducerId(PartitionId),
}

impl<T> From<TxnOutput<T>> for CoordinatorOutput<T> {
    fn from(output: TxnOutput<T>) -> Self {
        match output {
            TxnOutput::Respond(request_id, result) => Self::Respond(
                request_id,
                result.map_or_else(CoordinatorResponse::Rejected, CoordinatorResponse::Transaction),
            ),
            TxnOutput::SendMessage(destination, message) => {
                Self::SendTxnMessage(destination, message)
            }
            TxnOutput::AllocateProducerId(partition) => Self::AllocateProducerId(partition),
        }
    }
}

impl<T> CoordinatorOutput<T> {
    /// Converts this output to a rejection with `error_code`, for use when the records that it depends on
    /// may not have been stored. Returns `None` if the output is not a response.
    pub(super) fn into_error(self, error_code: ResponseError) -> Option<Self> {
        match self {
            Self::Respond(request_id, _) => {
                Some(Self::Respond(request_id, CoordinatorResponse::Rejected(error_code)))
            }
            Self::SendTxnMessage(
                destination,
                TxnMessage::AddPartitionResponse { producer, correlation_id, .. },
            ) => Some(Self::SendTxnMessage(
                destination,
                TxnMessage::AddPartitionResponse {
                    producer,
                    correlation_id,
                    result: Err(error_code.code()),
                },
            )),
            _ => None,
        }
    }
}

/// An input of a group or transaction coordinator.
pub(super) enum CoordinatorEvent<T> {
    Group(T, groups::GroupEnvelope),
    /// A TxnOffsetCommit request, with the id and epoch of its producer.
    TxnOffsetCommit(T, (ProducerId, i16), groups::GroupEnvelope),
    /// A marker action, and the acknowledgement to send once the action has completed.
    MarkerAction(MarkerAction, CoordinatorOutput<T>),
    Transaction(TxnRequester<T>, transactions::TxnEnvelope),
    WriteMarkerAck(PartitionId, MarkerRequest),
    ProducerId(ProducerId),
    TopicsDeleted,
}

impl<T> CoordinatorEvent<T> {
    pub(super) fn into_error(self, error_code: ResponseError) -> Option<CoordinatorOutput<T>> {
        match self {
            Self::Group(request_id, _) | Self::TxnOffsetCommit(request_id, ..) => Some(
                CoordinatorOutput::Respond(request_id, CoordinatorResponse::Rejected(error_code)),
            ),
            Self::MarkerAction(_, ack) => ack.into_error(error_code),
            Self::Transaction(requester, _) => {
                Some(requester.build_response(Err(error_code)).into())
            }
            Self::WriteMarkerAck(..) | Self::ProducerId(_) | Self::TopicsDeleted => None,
        }
    }
}
