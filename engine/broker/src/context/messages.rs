//! The messages between reactors, and the ids that match a response or an I/O completion to its requester.

use std::sync::{Arc, mpsc};

use uringlog_cluster::admin::{AdminCommand, CommandResult};
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_cluster::{CoordinatorExport, CoordinatorMessage, TxnMessage};
use uringlog_storage::Error;
use uringlog_storage::raw::{
    LeaderEpoch, PartitionExport, PartitionId, ShardRequest, ShardResponse,
};
use uringlog_wire::{FrameBuffer, Stream};

use super::{ClientSession, MetricsRequest, RequestValidation};
use crate::metadata::HashSlot;
use std::any::Any;

/// Identifies one internal request. Its response is routed to reactor `core` with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub(crate) core: u16,
    pub(crate) requester: Requester,
    /// Identifies the sender within `requester`: a connection key, a topic change key or a storage request tag.
    pub(crate) key: u32,
    /// Distinguishes this request from earlier requests with the same `key`.
    pub(crate) sequence_number: u32,
    /// The index of the partition or sub-request within the request.
    pub(crate) part_index: u32,
}

/// The component of a reactor that receives the response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Requester {
    /// A connection's produce pipeline.
    Produce,
    /// A connection's `PendingRequest`: its one request in flight for an API other than Produce.
    PendingRequest,
    /// A connection's fetch session.
    Fetch,
    Controller,
    /// An append or read of the embedding API.
    EmbedderRequest,
    /// An admin command of the embedding API.
    EmbedderCommand,
    /// The reactor's group and transaction coordinators.
    Coordinators,
    /// The reactor's replica manager.
    Replicas,
    /// The response is discarded.
    Detached,
}

impl RequestId {
    /// Creates the id of a single-part request.
    pub(crate) fn new(core: usize, requester: Requester, key: u32) -> Self {
        Self { core: core as u16, requester, key, sequence_number: 0, part_index: 0 }
    }

    /// Packs the `embedder_id` of a request from a `RequestReceiver` into `key` and `sequence_number`.
    pub(crate) fn from_embedder_id(core: usize, embedder_id: u64) -> Self {
        Self {
            core: core as u16,
            requester: Requester::EmbedderRequest,
            key: (embedder_id >> 32) as u32,
            sequence_number: embedder_id as u32,
            part_index: 0,
        }
    }

    pub(crate) fn to_embedder_id(self) -> u64 {
        u64::from(self.key) << 32 | u64::from(self.sequence_number)
    }
}

/// The response to one internal request. The variant identifies the component that handled the
/// request.
#[derive(Debug)]
pub(crate) enum InternalResponse {
    Shard(Result<ShardResponse, Error>),
    Controller(CommandResult),
    Coordinator(uringlog_cluster::CoordinatorResponse),
    Validation(Box<RequestValidation>),
}

/// The state with which a reactor starts to serve a connection that was accepted or migrated.
#[derive(Debug)]
pub(crate) struct ConnectionHandoff {
    pub(crate) stream: Stream,
    /// Bytes that were received and not yet processed.
    pub(crate) frame_buffer: FrameBuffer,
    pub(crate) session: ClientSession,
    /// The hash slot whose owner serves the connection.
    pub(crate) slot: HashSlot,
    /// The `FetchSession` of a migrated connection. Its type belongs to a later layer.
    pub(crate) fetch_session: Option<Box<dyn Any + Send>>,
    /// True for a newly accepted connection. False for a migrated connection, which has completed
    /// its login.
    pub(crate) is_newly_accepted: bool,
}

/// An admin command from the embedding API, whose caller blocks until `result_sender` is used or dropped.
#[derive(Debug)]
pub(crate) struct EmbedderCommand {
    pub(crate) command: AdminCommand,
    pub(crate) result_sender: mpsc::Sender<CommandResult>,
}

/// A step in the migration of hash slots from a source reactor to a target reactor.
#[derive(Debug)]
pub(crate) enum MigrationMessage {
    /// From the source to the target, which starts to hold the messages for `slots`.
    Offer { source_core: usize, slots: Arc<[HashSlot]> },
    /// From the target to every reactor, which starts to route `slots` to the target.
    RouteUpdate { source_core: usize, target_core: usize, slots: Arc<[HashSlot]> },
    /// From every reactor to the source, after its last message that used the previous route.
    Fence,
    /// From the source to the target, with the state of the slots.
    Handoff(SlotHandoff),
    /// From the target to the source, once it serves the slots.
    Completed,
}

#[derive(Debug)]
pub(crate) struct SlotHandoff {
    pub(crate) source_core: usize,
    pub(crate) slots: Arc<[HashSlot]>,
    pub(crate) partitions: PartitionExport<RequestId>,
    pub(crate) coordinators: CoordinatorExport<RequestId>,
    /// The `Metadata::deletion_count` that `coordinators` have applied.
    pub(crate) deletion_count: u64,
}

/// A message in a reactor's mailbox. Payloads of infrequent variants are boxed, so that they do not
/// increase the size of `PartitionRequest` and `Response` messages.
#[derive(Debug)]
pub(crate) enum ReactorMessage {
    /// Transfers a client connection to the receiving reactor.
    AssignConnection(Box<ConnectionHandoff>),
    PartitionRequest(RequestId, PartitionId, ShardRequest),
    ControllerCommand(RequestId, Box<AdminCommand>),
    /// A client's request to a partition's coordinator or transaction verification guard.
    CoordinatorRequest(PartitionId, Box<CoordinatorMessage<RequestId>>),
    /// A message between transaction coordinators and verification guards. The message is dropped
    /// unless its `LeaderEpoch` is the partition's current leader epoch.
    TxnMessage(PartitionId, LeaderEpoch, Box<TxnMessage>),
    /// An authenticated inbound replication connection from another node.
    PeerAccepted(PeerConnectionId, Box<Stream>),
    /// The result of a `QuorumEvent::ConnectToPeer` for the peer connection `key`. `stream` is
    /// `None` if the connection attempt failed.
    PeerConnectCompleted {
        key: u32,
        stream: Option<Box<Stream>>,
    },
    Response(RequestId, InternalResponse),
    EmbedderCommand(Box<EmbedderCommand>),
    CollectMetrics(MetricsRequest),
    Migration(Box<MigrationMessage>),
}

impl ReactorMessage {
    /// Returns the partition whose owner must handle the message, if there is one.
    pub(crate) fn get_target_partition(&self) -> Option<PartitionId> {
        match self {
            Self::PartitionRequest(_, partition, _)
            | Self::CoordinatorRequest(partition, _)
            | Self::TxnMessage(partition, ..) => Some(*partition),
            _ => None,
        }
    }
}

/// The component that waits for an I/O completion. A completion token holds the `CompletionSource`
/// in its top byte and a key in its low 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompletionSource {
    Shard,
    Controller,
    Notifier,
    Accept,
    Receive,
    Send,
    PeerReceive,
    PeerSend,
}

impl CompletionSource {
    const ALL: [Self; 8] = [
        Self::Shard,
        Self::Controller,
        Self::Notifier,
        Self::Accept,
        Self::Receive,
        Self::Send,
        Self::PeerReceive,
        Self::PeerSend,
    ];

    pub(crate) fn encode_token(self, key: u32) -> u64 {
        (self as u64) << 56 | u64::from(key)
    }

    pub(crate) fn decode_token(token: u64) -> (Self, u32) {
        (Self::ALL[(token >> 56) as usize], token as u32)
    }
}
