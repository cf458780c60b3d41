//! [`CoordinatorManager`]: one core's group and transaction coordinators, and the verification
//! guards of its partitions.
//!
//! A coordinator's response is sent only after the records that it depends on are stored.

mod context;
mod groups;
mod markers;
mod messages;
mod migration;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{ClockReading, LeaderEpoch, PartitionId, ShardRequest, ShardResponse};
use uringlog_storage::{Ack, Error};
use uringlog_wire::ResponseError;

use self::context::{CoordinatorContext, CoordinatorShard, ShardContext};
use self::groups::GroupShard;
use self::messages::CoordinatorEvent;
pub use self::messages::{CoordinatorMessage, CoordinatorOutput, CoordinatorResponse};
pub use self::migration::CoordinatorExport;
use self::transactions::TxnShard;
use crate::TopicLookup;
use crate::groups::{GroupConfig, GroupCoordinator, GroupTopicOffsets};
use crate::transactions::{
    GuardContext, GuardKey, MarkerAction, MarkerRequest, TxnConfig, TxnEnvelope, TxnMessage,
    TxnRequest, TxnRequester, TxnWrite, TxnWriteContext, TxnWritePayload, VerificationGuards,
};

/// The configuration of the group and transaction coordinators.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct CoordinatorConfig {
    pub groups: GroupConfig,
    pub transactions: TxnConfig,
}

/// Describes a partition of an internal topic that this core leads.
#[derive(Clone, Debug)]
pub struct CoordinatorSpec {
    /// True for the offsets topic, false for the transactions topic.
    pub is_group_coordinator: bool,
    /// The log configuration of the internal topic.
    pub log_config: Arc<LogConfig>,
    /// The partition's leader epoch, which is also the coordinator epoch.
    pub leader_epoch: LeaderEpoch,
}

/// The purpose of an in-flight storage request.
enum PendingOperation<T> {
    Coordinator {
        load_id: u64,
        append_index: u64,
    },
    /// A producer sync or marker append, with the acknowledgement to send once it is durable.
    MarkerAction(CoordinatorOutput<T>),
    /// A `DescribeProducers` request, whose result validates an administrator's marker.
    AdminMarker(T, TransactionMarker),
}

/// State shared by all coordinators of a core.
struct SharedCoordinatorState<T> {
    config: CoordinatorConfig,
    rng: fastrand::Rng,
    /// The partition and the purpose of each in-flight storage request.
    pending_operations: Slab<(PartitionId, PendingOperation<T>)>,
    outputs: Vec<CoordinatorOutput<T>>,
}

impl<T: Copy + Send + 'static> SharedCoordinatorState<T> {
    fn send_storage_request(
        &mut self,
        operation: PendingOperation<T>,
        partition: PartitionId,
        request: ShardRequest,
    ) {
        self.outputs.push(CoordinatorOutput::StorageRequest(
            self.pending_operations.insert((partition, operation)) as u32,
            partition,
            request,
        ));
    }

    fn create_shard(&mut self, is_group_coordinator: bool) -> Box<dyn CoordinatorShard<T>> {
        if !is_group_coordinator {
            return Box::new(TxnShard::new(self.config.transactions.clone()));
        }
        let coordinator = GroupCoordinator::new(self.config.groups.clone(), self.rng.u64(..));
        Box::new(GroupShard { coordinator, output: Default::default() })
    }

    fn create_guard_context<'a>(
        &'a mut self,
        context: RuntimeContext<'a>,
    ) -> GuardContext<'a, CoordinatorOutput<T>> {
        GuardContext {
            now: context.now.monotonic,
            topic_lookup: context.topic_lookup,
            outputs: &mut self.outputs,
        }
    }
}

#[derive(Clone, Copy)]
struct RuntimeContext<'a> {
    now: ClockReading,
    topic_lookup: &'a dyn TopicLookup,
}

/// The coordinators and verification guards of one core. `T` is the caller's request id type.
///
/// In each event loop iteration, the caller passes in [messages](Self::handle_message) and [storage
/// responses](Self::handle_storage_response), calls [`poll`](Self::poll), and executes the
/// [outputs](Self::drain_outputs).
pub struct CoordinatorManager<T> {
    coordinators: BTreeMap<PartitionId, CoordinatorContext<T>>,
    guards: VerificationGuards<T>,
    shared_state: SharedCoordinatorState<T>,
    /// The earliest deadline of any coordinator.
    next_deadline: Option<Duration>,
}

impl<T: Copy + Send + 'static> CoordinatorManager<T> {
    /// Returns the committed offsets of every group on this core.
    pub fn list_committed_offsets(&self) -> Vec<GroupTopicOffsets> {
        self.coordinators.values().flat_map(CoordinatorContext::list_committed_offsets).collect()
    }

    /// Creates a manager with no coordinators. `seed` must be unique across cores and restarts.
    pub fn new(config: CoordinatorConfig, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let guards = VerificationGuards::new(rng.u64(..));
        let shared_state = SharedCoordinatorState {
            config,
            rng,
            pending_operations: Slab::new(),
            outputs: Vec::new(),
        };
        Self { coordinators: BTreeMap::new(), guards, shared_state, next_deadline: None }
    }

    /// Starts the coordinator of a local `partition`, or updates its `spec` if it is already
    /// running.
    pub fn load_coordinator(&mut self, partition: PartitionId, spec: CoordinatorSpec) {
        self.coordinators
            .entry(partition)
            .or_insert_with(|| CoordinatorContext::new(partition, spec.clone()))
            .spec = spec.clone();
        self.next_deadline = Some(Duration::ZERO);
    }

    /// Drops the coordinators and guards of the partitions that match `should_resign`, which this
    /// core no longer leads in the same epoch.
    pub fn resign_partitions(&mut self, should_resign: impl Fn(PartitionId) -> bool) {
        self.guards.remove_guards(
            &should_resign,
            ResponseError::NotLeaderOrFollower,
            &mut self.shared_state.outputs,
        );
        self.coordinators.retain(|partition, coordinator| {
            let is_resigned = should_resign(*partition);
            if is_resigned {
                coordinator.abort_and_unload(
                    &mut self.shared_state,
                    ResponseError::NotCoordinator,
                    None,
                );
            }
            !is_resigned
        });
    }

    /// Drops the verification guards of deleted topics, and schedules the deletion of their
    /// committed offsets.
    pub fn handle_topic_deletion(&mut self, now: ClockReading, topic_lookup: &dyn TopicLookup) {
        let context = RuntimeContext { now, topic_lookup };
        let is_deleted = |partition: PartitionId| {
            context.topic_lookup.find_name_by_id(partition.topic.0).is_none()
        };
        self.guards.remove_guards(
            is_deleted,
            ResponseError::UnknownTopicOrPartition,
            &mut self.shared_state.outputs,
        );
        self.coordinators.values_mut().for_each(|coordinator| {
            coordinator.handle_event(
                context,
                &mut self.shared_state,
                CoordinatorEvent::TopicsDeleted,
            )
        });
        self.next_deadline = Some(Duration::ZERO);
    }

    /// Handles `message`, which is addressed to the local `partition`.
    pub fn handle_message(
        &mut self,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        partition: PartitionId,
        message: CoordinatorMessage<T>,
    ) {
        let context = RuntimeContext { now, topic_lookup };
        match message {
            CoordinatorMessage::Group(request_id, envelope) => self.dispatch_event(
                context,
                partition,
                CoordinatorEvent::Group(request_id, envelope),
            ),
            CoordinatorMessage::Transaction(request_id, envelope) => self.dispatch_event(
                context,
                partition,
                CoordinatorEvent::Transaction(TxnRequester::Client(request_id), envelope),
            ),
            CoordinatorMessage::ProducerId(id) => {
                self.dispatch_event(context, partition, CoordinatorEvent::ProducerId(id))
            }
            CoordinatorMessage::TxnWrite(write) => self.guards.enqueue_write(
                &mut self.shared_state.create_guard_context(context),
                partition,
                write,
            ),
            CoordinatorMessage::AdminMarker(request_id, marker) => {
                self.shared_state.send_storage_request(
                    PendingOperation::AdminMarker(request_id, marker),
                    partition,
                    ShardRequest::DescribeProducers,
                )
            }
            CoordinatorMessage::Txn(message) => {
                self.handle_txn_message(context, partition, message)
            }
        }
        self.dispatch_verified_writes(context);
    }

    fn handle_txn_message(
        &mut self,
        context: RuntimeContext<'_>,
        partition: PartitionId,
        message: TxnMessage,
    ) {
        match message {
            TxnMessage::AddPartition { source_partition, correlation_id, txn_context } => {
                let TxnWriteContext { transactional_id, producer, adds_partition } = txn_context;
                let request = match adds_partition {
                    true => TxnRequest::AddPartitions(producer, vec![source_partition]),
                    false => TxnRequest::VerifyPartition(producer, source_partition),
                };
                let requester = TxnRequester::VerificationGuard {
                    partition: source_partition,
                    producer_id: producer.id,
                    correlation_id,
                };
                let envelope = TxnEnvelope { transactional_id, request };
                self.dispatch_event(
                    context,
                    partition,
                    CoordinatorEvent::Transaction(requester, envelope),
                );
            }
            TxnMessage::AddPartitionResponse { producer, correlation_id, result } => {
                let decode_error_code = |error_code| {
                    ResponseError::try_from_code(error_code)
                        .unwrap_or(ResponseError::CoordinatorNotAvailable)
                };
                self.guards.handle_add_partition_response(
                    &mut self.shared_state.create_guard_context(context),
                    GuardKey { partition, producer_id: producer },
                    correlation_id,
                    result.map_err(decode_error_code),
                );
            }
            TxnMessage::WriteMarker(source_partition, marker_request) => {
                let action = marker_request.action;
                let is_current_transaction = self.guards.invalidate_guard(
                    &mut self.shared_state.create_guard_context(context),
                    GuardKey { partition, producer_id: action.producer_id() },
                    Some(marker_request.txn_number),
                );
                if is_current_transaction {
                    let ack_output = CoordinatorOutput::SendTxnMessage(
                        source_partition,
                        TxnMessage::WriteMarkerAck(partition, marker_request),
                    );
                    self.execute_marker_action(context, partition, action, ack_output);
                }
            }
            TxnMessage::WriteMarkerAck(source_partition, marker_request) => self.dispatch_event(
                context,
                partition,
                CoordinatorEvent::WriteMarkerAck(source_partition, marker_request),
            ),
        }
    }

    fn dispatch_event(
        &mut self,
        context: RuntimeContext<'_>,
        partition: PartitionId,
        event: CoordinatorEvent<T>,
    ) {
        match self.coordinators.get_mut(&partition) {
            Some(coordinator) => coordinator.handle_event(context, &mut self.shared_state, event),
            None => {
                self.shared_state.outputs.extend(event.into_error(ResponseError::NotCoordinator))
            }
        }
        self.next_deadline = Some(Duration::ZERO);
    }

    fn dispatch_verified_writes(&mut self, context: RuntimeContext<'_>) {
        while let Some((partition, TxnWrite { request_id, txn_context, payload })) =
            self.guards.verified_writes.pop_front()
        {
            let request = match payload {
                TxnWritePayload::Batch(batch) if txn_context.adds_partition => {
                    ShardRequest::AppendFromZero(batch)
                }
                TxnWritePayload::Batch(batch) => ShardRequest::Append { batch, ack: Ack::Durable },
                TxnWritePayload::Offsets(envelope) => {
                    let producer = (txn_context.producer.id, txn_context.producer.epoch);
                    self.dispatch_event(
                        context,
                        partition,
                        CoordinatorEvent::TxnOffsetCommit(request_id, producer, *envelope),
                    );
                    continue;
                }
            };
            self.shared_state
                .outputs
                .push(CoordinatorOutput::ForwardToStorage(request_id, partition, request));
        }
    }

    /// Handles the response to the [`CoordinatorOutput::StorageRequest`] with `operation_tag`.
    pub fn handle_storage_response(
        &mut self,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        operation_tag: u32,
        response: Result<ShardResponse, Error>,
    ) {
        let context = RuntimeContext { now, topic_lookup };
        let (partition, operation) =
            self.shared_state.pending_operations.remove(operation_tag as usize);
        match (operation, response) {
            (PendingOperation::Coordinator { load_id, append_index }, response) => {
                if let Some(coordinator) = self.coordinators.get_mut(&partition) {
                    coordinator.handle_storage_response(
                        context,
                        &mut self.shared_state,
                        load_id,
                        append_index,
                        response,
                    );
                    self.next_deadline =
                        self.next_deadline.into_iter().chain(coordinator.next_deadline).min();
                }
            }
            (
                PendingOperation::AdminMarker(request_id, marker),
                Ok(ShardResponse::Producers(producers)),
            ) => self.write_admin_marker(context, request_id, partition, marker, &producers),
            (PendingOperation::AdminMarker(request_id, ..), _) => {
                self.shared_state.outputs.push(CoordinatorOutput::Respond(
                    request_id,
                    CoordinatorResponse::Rejected(ResponseError::KafkaStorageError),
                ))
            }
            // On `StaleProducerEpoch`, the partition has a later producer epoch and no open
            // transaction with the marker's epoch, so the marker is acknowledged as written.
            (
                PendingOperation::MarkerAction(ack @ CoordinatorOutput::SendTxnMessage(..)),
                Err(Error::StaleProducerEpoch(_)),
            )
            | (PendingOperation::MarkerAction(ack), Ok(_)) => self.shared_state.outputs.push(ack),
            (PendingOperation::MarkerAction(ack), Err(error)) => {
                self.shared_state.outputs.extend(ack.into_error(match error {
                    Error::StaleProducerEpoch(_) => ResponseError::InvalidProducerEpoch,
                    Error::StaleCoordinatorEpoch => ResponseError::TransactionCoordinatorFenced,
                    Error::Replication(_) => ResponseError::NotLeaderOrFollower,
                    _ => ResponseError::KafkaStorageError,
                }))
            }
        }
    }

    /// Handles expired verification guard timers, and polls each coordinator whose deadline has
    /// passed.
    #[inline]
    pub fn poll(&mut self, now: ClockReading, topic_lookup: &dyn TopicLookup) {
        let context = RuntimeContext { now, topic_lookup };
        let is_due = |deadline: Option<Duration>| {
            deadline.is_some_and(|deadline| deadline <= context.now.monotonic)
        };
        if is_due(self.guards.next_retry_at) {
            self.guards.handle_timeouts(&mut self.shared_state.create_guard_context(context));
            self.dispatch_verified_writes(context);
        }
        if is_due(self.next_deadline) {
            for coordinator in self
                .coordinators
                .values_mut()
                .filter(|coordinator| is_due(coordinator.next_deadline))
            {
                coordinator.poll(context, &mut self.shared_state);
            }
            self.next_deadline = self
                .coordinators
                .values()
                .filter_map(|coordinator| coordinator.next_deadline)
                .min();
        }
    }

    /// Returns the monotonic time at which [`poll`](Self::poll) must next be called.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.next_deadline.into_iter().chain(self.guards.next_retry_at).min()
    }

    /// Removes and returns the pending outputs, in order.
    #[inline]
    pub fn drain_outputs(&mut self) -> impl Iterator<Item = CoordinatorOutput<T>> {
        self.shared_state.outputs.drain(..).inspect(|output| {
            if let CoordinatorOutput::SendTxnMessage(
                _,
                TxnMessage::WriteMarkerAck(
                    partition,
                    MarkerRequest {
                        txn_number, action: MarkerAction::AppendMarker(marker), ..
                    },
                ),
            ) = output
            {
                self.guards.handle_marker_written(
                    GuardKey { partition: *partition, producer_id: marker.producer_id },
                    *txn_number,
                );
            }
        })
    }

    /// Stops every coordinator. Pending and future requests fail with `NotCoordinator`.
    pub fn stop_coordinators(&mut self, now: ClockReading, topic_lookup: &dyn TopicLookup) {
        let context = RuntimeContext { now, topic_lookup };
        self.coordinators
            .values_mut()
            .for_each(|coordinator| coordinator.stop_coordinator(context, &mut self.shared_state));
    }
}
