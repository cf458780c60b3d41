//! The requests and responses of a transaction coordinator, and the messages that it exchanges with
//! partitions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_storage::batch::{CheckedBatch, TransactionMarker};
use uringlog_storage::raw::{PartitionId, ProducerId};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::{describe_transactions_response, list_transactions_response};

use super::TxnFilter;
use crate::groups::GroupEnvelope;

/// The producer identity in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerIdAndEpoch {
    /// The producer id.
    pub id: ProducerId,
    /// The producer epoch. A producer with a higher epoch fences producers with lower epochs.
    pub epoch: i16,
}

/// A `TxnRequest` and its transactional id.
#[derive(Clone, Debug)]
pub struct TxnEnvelope {
    /// The transactional id, which is empty for [`TxnRequest::List`].
    pub transactional_id: Arc<str>,
    /// The request body.
    pub request: TxnRequest,
}

/// A request to a transaction coordinator.
#[derive(Clone, Debug)]
pub enum TxnRequest {
    /// Fences the transactional id's earlier producers and aborts their open transaction. Returns
    /// [`TxnResponse::Producer`].
    InitProducerId {
        /// The transaction timeout in milliseconds (`transaction.timeout.ms`).
        timeout_ms: i32,
        /// The producer's current id and epoch, or `None` for a new producer.
        previous_producer: Option<ProducerIdAndEpoch>,
    },
    /// Adds partitions to the transaction, beginning one if none is open. Returns
    /// [`TxnResponse::PartitionsAdded`].
    AddPartitions(ProducerIdAndEpoch, Vec<PartitionId>),
    /// Returns [`TxnResponse::PartitionsAdded`] if the partition is already in the transaction.
    VerifyPartition(ProducerIdAndEpoch, PartitionId),
    /// Commits or aborts the transaction. Returns [`TxnResponse::Producer`].
    EndTxn {
        /// The requesting producer.
        producer: ProducerIdAndEpoch,
        /// True to commit, false to abort.
        is_commit: bool,
        /// Whether the producer epoch is incremented, as in KIP-890.
        bumps_epoch: bool,
    },
    /// Describes the state of one transactional id. Returns [`TxnResponse::Description`].
    Describe,
    /// Lists the transactional ids that match a filter. Returns [`TxnResponse::Listing`].
    List(Arc<TxnFilter>),
}

/// The response to a [`TxnRequest`].
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum TxnResponse {
    /// The producer id and epoch that the producer must use in later requests.
    Producer(ProducerIdAndEpoch),
    /// The transaction's sequence number within its transactional id.
    PartitionsAdded(u64),
    Description(Box<describe_transactions_response::TransactionState>),
    Listing(Vec<list_transactions_response::TransactionState>),
}

/// The transactional id and producer that a write specifies, before verification.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TxnWriteContext {
    /// The transactional id.
    pub transactional_id: Arc<str>,
    /// The writing producer.
    pub producer: ProducerIdAndEpoch,
    /// Whether the write implicitly adds its partition to the transaction, as in KIP-890.
    pub adds_partition: bool,
}

/// A write that is part of a transaction.
#[derive(Debug)]
pub struct TxnWrite<T> {
    /// The id of the client request that receives the write's response.
    pub request_id: T,
    /// The transaction that the write belongs to.
    pub txn_context: TxnWriteContext,
    /// The record batch or offset commit to append.
    pub payload: TxnWritePayload,
}

/// The data of a [`TxnWrite`].
#[derive(Debug)]
pub enum TxnWritePayload {
    /// A record batch.
    Batch(CheckedBatch),
    /// An [offset commit](crate::groups::GroupRequest::TxnCommitOffsets).
    Offsets(Box<GroupEnvelope>),
}

/// A message between the cores that own two partitions. Delivery is unreliable: a message may be
/// lost, duplicated or delayed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum TxnMessage {
    /// A verification guard's request to add `source_partition` to a transaction, or to verify that
    /// the partition was added.
    AddPartition {
        source_partition: PartitionId,
        correlation_id: u64,
        txn_context: TxnWriteContext,
    },
    /// The coordinator's response to `AddPartition`. `result` is the transaction number or a Kafka
    /// error code.
    AddPartitionResponse { producer: ProducerId, correlation_id: u64, result: Result<u64, i16> },
    /// A [`MarkerRequest`], with the transactions topic partition of the coordinator that sent it.
    WriteMarker(PartitionId, MarkerRequest),
    /// The acknowledgement of a [`MarkerRequest`], with the partition that completed it.
    WriteMarkerAck(PartitionId, MarkerRequest),
}

/// An idempotent request from a coordinator to each partition of a transaction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MarkerRequest {
    /// The transactional id.
    pub transactional_id: Arc<str>,
    /// The transaction's sequence number. A verification guard with a higher `txn_number` drops the
    /// request.
    pub txn_number: u64,
    /// The action that the partition must execute.
    pub action: MarkerAction,
}

/// The action of a [`MarkerRequest`]. Both actions invalidate the producer's verification guard.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum MarkerAction {
    /// Makes the producer's earlier writes durable.
    SyncProducer(ProducerId),
    /// Appends a marker and syncs it.
    AppendMarker(TransactionMarker),
}

impl MarkerAction {
    pub(crate) fn producer_id(self) -> ProducerId {
        match self {
            Self::SyncProducer(producer)
            | Self::AppendMarker(TransactionMarker { producer_id: producer, .. }) => producer,
        }
    }
}

/// An action that a transaction coordinator or a verification guard requires of its caller.
pub(crate) enum TxnOutput<T> {
    Respond(T, Result<TxnResponse, ResponseError>),
    /// Sends a `TxnMessage` to the core that owns the `PartitionId`.
    SendMessage(PartitionId, TxnMessage),
    /// Allocates a producer id for the transaction coordinator of the `PartitionId`.
    AllocateProducerId(PartitionId),
}

/// The recipient of a coordinator's response.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TxnRequester<T> {
    Client(T),
    /// The verification guard of `producer_id` on `partition`.
    VerificationGuard {
        partition: PartitionId,
        producer_id: ProducerId,
        correlation_id: u64,
    },
}

impl<T> TxnRequester<T> {
    pub(crate) fn build_response(self, result: Result<TxnResponse, ResponseError>) -> TxnOutput<T> {
        match self {
            Self::Client(request_id) => TxnOutput::Respond(request_id, result),
            Self::VerificationGuard { partition, producer_id, correlation_id } => {
                let result = result.map_err(|error| error.code()).map(|response| match response {
                    TxnResponse::PartitionsAdded(txn_number) => txn_number,
                    unexpected_response => {
                        unreachable!("a guard expects PartitionsAdded, got {unexpected_response:?}")
                    }
                });
                TxnOutput::SendMessage(
                    partition,
                    TxnMessage::AddPartitionResponse {
                        producer: producer_id,
                        correlation_id,
                        result,
                    },
                )
            }
        }
    }
}
