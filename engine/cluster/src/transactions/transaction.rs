//! The state machine of one transactional id.
//!
//! Requests are processed in order. A request that arrives while the previous transaction is
//! completing waits, typically for one sync. After `REQUEST_TIMEOUT` it fails with the retriable
//! `ConcurrentTransactions`.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll::{self, Pending, Ready};
use std::task::ready;
use std::time::Duration;

use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::{PartitionId, ProducerId};
use uringlog_wire::ResponseError::{self, *};

use super::record::{TxnMetadata, TxnState};
use super::{
    MarkerAction, MarkerRequest, ProducerIdAndEpoch, TxnConfig, TxnMessage, TxnOutput, TxnRequest,
    TxnRequester, TxnResponse, TxnShardContext,
};

/// The highest epoch assigned to a producer. `i16::MAX` is reserved for fencing that producer.
const PRODUCER_EPOCH_MAX: i16 = i16::MAX - 1;
/// The maximum time that a request may stay in `Transaction::queued_requests`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// Interval at which unacknowledged markers are resent.
const MARKER_RETRY_INTERVAL: Duration = Duration::from_secs(1);

type PollResponse = Poll<Result<TxnResponse, ResponseError>>;

/// The inputs and results of a [`Transaction`] while it handles one event.
pub(super) struct TxnContext<'a, 'b, T> {
    pub(super) shard_context: &'a mut TxnShardContext<'b, T>,
    pub(super) transactional_id: &'a Arc<str>,
    pub(super) config: &'a TxnConfig,
    pub(super) free_producer_ids: &'a mut Vec<ProducerId>,
    /// Whether the transaction is blocked until a producer id is allocated.
    pub(super) needs_producer_id: bool,
    /// Whether the metadata change must be synced, or `None` if the metadata is unchanged.
    pub(super) pending_change_needs_sync: Option<bool>,
}

impl<T> TxnContext<'_, '_, T> {
    fn poll_producer_id(&mut self) -> Poll<ProducerId> {
        self.needs_producer_id |= self.free_producer_ids.is_empty();
        self.free_producer_ids.pop().map_or(Pending, Ready)
    }
}

pub(super) struct QueuedRequest<T> {
    /// The time at which the queued request fails with `ConcurrentTransactions`.
    deadline: Duration,
    pub(super) requester: TxnRequester<T>,
    request: TxnRequest,
}

pub(super) struct Transaction<T> {
    pub(super) metadata: TxnMetadata,
    /// The 1-based number of the append that contains the last change of `metadata`.
    last_append_number: u64,
    pub(super) queued_requests: VecDeque<QueuedRequest<T>>,
    /// Whether the first element of `queued_requests` is a commit that is waiting for its partitions to
    /// sync.
    is_syncing_partitions: bool,
    /// The partitions that have not acknowledged the last [`MarkerRequest`].
    unacked_partitions: BTreeSet<PartitionId>,
    markers_sent_at: Option<Duration>,
    /// The deadline of this transactional id's entry in the coordinator's `timers`.
    pub(super) next_deadline: Option<Duration>,
}

impl<T: Copy> Transaction<T> {
    pub(super) fn new(metadata: TxnMetadata) -> Self {
        let unacked_partitions = metadata
            .iter_partitions()
            .filter(|_| matches!(metadata.state, TxnState::Prepare(_)))
            .collect();
        Self {
            metadata,
            last_append_number: 0,
            queued_requests: VecDeque::new(),
            is_syncing_partitions: false,
            unacked_partitions,
            markers_sent_at: None,
            next_deadline: None,
        }
    }

    pub(super) fn enqueue_request(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        requester: TxnRequester<T>,
        request: TxnRequest,
    ) {
        let deadline = context.shard_context.now.monotonic + REQUEST_TIMEOUT;
        self.queued_requests.push_back(QueuedRequest { deadline, requester, request });
    }

    pub(super) fn handle_marker_ack(
        &mut self,
        partition: PartitionId,
        marker_request: &MarkerRequest,
    ) {
        let is_ack_expected = match marker_request.action {
            MarkerAction::SyncProducer(_) => self.is_syncing_partitions,
            MarkerAction::AppendMarker(_) => matches!(self.metadata.state, TxnState::Prepare(_)),
        };
        if is_ack_expected
            && (marker_request.txn_number, marker_request.action.producer_id())
                == (self.metadata.txn_number, self.metadata.producer.id)
        {
            self.unacked_partitions.remove(&partition);
        }
    }

    /// Returns `metadata.updated_at_ms` if the transactional id has no open or prepared transaction
    /// and no queued request. Only such an id can be evicted.
    pub(super) fn get_idle_since_ms(&self) -> Option<i64> {
        let is_finished = matches!(self.metadata.state, TxnState::Empty | TxnState::Complete(_));
        (is_finished && self.metadata.is_initialized() && self.queued_requests.is_empty())
            .then_some(self.metadata.updated_at_ms)
    }

    /// Deletes the transactional id's metadata. Its producer id is never reused, so later requests
    /// from its producer are rejected.
    pub(super) fn delete_transactional_id(&mut self, context: &mut TxnContext<'_, '_, T>) {
        self.metadata = TxnMetadata::UNINITIALIZED;
        self.mark_dirty(context, true);
    }

    /// Processes `queued_requests` until a request returns `Pending`. Returns the next deadline, or `None`
    /// if the transactional id has no remaining state.
    pub(super) fn process_requests(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
    ) -> Option<Duration> {
        let now = context.shard_context.now.monotonic;
        loop {
            let next_deadline = self.handle_timeouts(context);
            let Some(QueuedRequest { deadline, requester, request }) =
                self.queued_requests.pop_front()
            else {
                return next_deadline;
            };
            match self.dispatch_request(context, &request) {
                Ready(result) => self.push_output(context, requester.build_response(result)),
                Pending if deadline <= now => {
                    self.is_syncing_partitions = false;
                    context
                        .shard_context
                        .immediate_outputs
                        .push(requester.build_response(Err(ConcurrentTransactions)));
                }
                Pending => {
                    self.queued_requests.push_front(QueuedRequest { deadline, requester, request });
                    return [self.handle_timeouts(context), Some(deadline)]
                        .into_iter()
                        .flatten()
                        .min();
                }
            }
        }
    }

    /// Aborts a timed-out transaction, completes a prepared transaction, or deletes a transactional
    /// id that has been unused for `id_expiration`. Returns the next deadline.
    fn handle_timeouts(&mut self, context: &mut TxnContext<'_, '_, T>) -> Option<Duration> {
        let now = context.shard_context.now;
        let deadline_ms = match self.metadata.state {
            TxnState::Prepare(is_commit) => {
                return self
                    .complete_transaction(context, is_commit)
                    .or_else(|| self.handle_timeouts(context));
            }
            TxnState::Ongoing => self
                .metadata
                .started_at_ms
                .unwrap_or(0)
                .saturating_add(self.metadata.timeout_ms.into()),
            _ if self.metadata.is_initialized() => self
                .metadata
                .updated_at_ms
                .saturating_add(context.config.id_expiration.as_millis() as i64),
            _ => return None,
        };
        if now.unix_ms < deadline_ms {
            return Some(now.monotonic + Duration::from_millis(deadline_ms.abs_diff(now.unix_ms)));
        }
        if self.metadata.state != TxnState::Ongoing {
            self.delete_transactional_id(context);
        } else if self.prepare_completion(context, false, true).is_pending() {
            return Some(now.monotonic + MARKER_RETRY_INTERVAL);
        }
        self.handle_timeouts(context)
    }

    fn dispatch_request(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        request: &TxnRequest,
    ) -> PollResponse {
        match *request {
            _ if matches!(self.metadata.state, TxnState::Prepare(_)) => Pending,
            TxnRequest::InitProducerId { timeout_ms, previous_producer } => {
                self.handle_init_producer_id(context, timeout_ms, previous_producer)
            }
            _ if !self.metadata.is_initialized() => Ready(Err(InvalidProducerIdMapping)),
            TxnRequest::AddPartitions(producer, ref partitions) => {
                Ready(self.handle_add_partitions_to_txn(context, producer, partitions))
            }
            TxnRequest::VerifyPartition(producer, partition) => {
                Ready(self.validate_producer(producer).and_then(|()| {
                    self.metadata
                        .contains_partition(partition)
                        .then_some(TxnResponse::PartitionsAdded(self.metadata.txn_number))
                        .ok_or(TransactionAbortable)
                }))
            }
            TxnRequest::EndTxn { producer, is_commit, bumps_epoch } => {
                self.handle_end_txn(context, producer, is_commit, bumps_epoch)
            }
            TxnRequest::Describe | TxnRequest::List(_) => {
                unreachable!("TxnCoordinator::handle_request handles Describe and List")
            }
        }
    }

    fn validate_producer(
        &self,
        ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch,
    ) -> Result<(), ResponseError> {
        (id == self.metadata.producer.id).then_some(()).ok_or(InvalidProducerIdMapping)?;
        (epoch == self.metadata.producer.epoch).then_some(()).ok_or(ProducerFenced)
    }

    fn handle_init_producer_id(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        timeout_ms: i32,
        previous_producer: Option<ProducerIdAndEpoch>,
    ) -> PollResponse {
        let TxnMetadata { producer, last_epoch, previous_producer_id, state, .. } = self.metadata;
        let previous_producer = previous_producer.filter(|_| self.metadata.is_initialized());
        let is_retry = previous_producer.is_some_and(|ProducerIdAndEpoch { id, epoch }| {
            let matches_id = id == producer.id
                || (Some(id) == previous_producer_id && epoch >= PRODUCER_EPOCH_MAX);
            matches_id && Some(epoch) == last_epoch && state != TxnState::Ongoing
        });
        if !is_retry
            && previous_producer.is_some_and(|previous_producer| previous_producer != producer)
        {
            return Ready(Err(ProducerFenced));
        } else if state == TxnState::Ongoing {
            ready!(self.prepare_completion(context, false, true));
            return if self.complete_transaction(context, false).is_none() {
                self.handle_init_producer_id(context, timeout_ms, previous_producer)
            } else {
                Pending
            };
        }
        if !is_retry && (producer.epoch >= PRODUCER_EPOCH_MAX || !self.metadata.is_initialized()) {
            self.set_producer_id(ready!(context.poll_producer_id()));
        } else if !is_retry {
            self.metadata.producer.epoch += 1;
        }
        let metadata = &mut self.metadata;
        metadata.last_epoch = previous_producer.map(|previous_producer| previous_producer.epoch);
        metadata.state = TxnState::Empty;
        metadata.timeout_ms = timeout_ms;
        metadata.started_at_ms = None;
        self.mark_dirty(context, true);
        Ready(Ok(TxnResponse::Producer(self.metadata.producer)))
    }

    fn set_producer_id(&mut self, producer_id: ProducerId) {
        self.metadata.previous_producer_id =
            self.metadata.is_initialized().then_some(self.metadata.producer.id);
        self.metadata.producer = ProducerIdAndEpoch { id: producer_id, epoch: 0 };
    }

    fn handle_add_partitions_to_txn(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        producer: ProducerIdAndEpoch,
        partitions: &[PartitionId],
    ) -> Result<TxnResponse, ResponseError> {
        self.validate_producer(producer)?;
        // An unknown topic is treated as deleted, so its partition would never get a marker.
        if partitions.iter().any(|partition| {
            context.shard_context.topic_lookup.find_name_by_id(partition.topic.0).is_none()
        }) {
            return Err(UnknownTopicOrPartition);
        }
        let metadata = &mut self.metadata;
        let mut has_changed =
            std::mem::replace(&mut metadata.state, TxnState::Ongoing) != TxnState::Ongoing;
        if has_changed {
            metadata.txn_number += 1;
            metadata.started_at_ms = Some(context.shard_context.now.unix_ms);
        }
        for partition in partitions {
            has_changed |=
                metadata.partitions.entry(partition.topic).or_default().insert(partition.index);
        }
        if has_changed {
            self.mark_dirty(context, true);
        }
        Ok(TxnResponse::PartitionsAdded(self.metadata.txn_number))
    }

    fn handle_end_txn(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        request_producer: ProducerIdAndEpoch,
        is_commit: bool,
        bumps_epoch: bool,
    ) -> PollResponse {
        let TxnMetadata { producer, last_epoch, previous_producer_id, state, .. } = self.metadata;
        // The InitProducerId of another instance also increments the epoch, but clears `last_epoch`.
        let was_epoch_bumped = last_epoch == Some(request_producer.epoch)
            && match producer.epoch {
                0 => {
                    Some(request_producer.id) == previous_producer_id
                        && request_producer.epoch == PRODUCER_EPOCH_MAX
                }
                epoch => request_producer == ProducerIdAndEpoch { epoch: epoch - 1, ..producer },
            };
        let is_retry = matches!(state, TxnState::Complete(_))
            && if bumps_epoch { was_epoch_bumped } else { request_producer == producer };
        if is_retry {
            return Ready(
                (state == TxnState::Complete(is_commit))
                    .then_some(TxnResponse::Producer(producer))
                    .ok_or(InvalidTxnState),
            );
        }
        self.validate_producer(request_producer)?;
        // Under KIP-890 (`bumps_epoch`), a producer cannot determine whether its transaction has
        // begun, so an abort is valid in any `state`.
        if state != TxnState::Ongoing && (is_commit || !bumps_epoch) {
            return Ready(Err(InvalidTxnState));
        }
        if is_commit {
            ready!(self.sync_partitions(context));
        }
        ready!(self.prepare_completion(context, is_commit, bumps_epoch));
        let next_producer =
            self.metadata.next_producer_id.map(|id| ProducerIdAndEpoch { id, epoch: 0 });
        // Queues the `WriteMarker` messages before the EndTxn response.
        self.complete_transaction(context, is_commit);
        Ready(Ok(TxnResponse::Producer(next_producer.unwrap_or(self.metadata.producer))))
    }

    fn sync_partitions(&mut self, context: &mut TxnContext<'_, '_, T>) -> Poll<()> {
        if !std::mem::replace(&mut self.is_syncing_partitions, true) {
            self.unacked_partitions = self.metadata.iter_partitions().collect();
            self.send_marker_requests(
                context,
                MarkerAction::SyncProducer(self.metadata.producer.id),
            );
        }
        if self.unacked_partitions.is_empty() { Ready(()) } else { Pending }
    }

    fn prepare_completion(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        is_commit: bool,
        bumps_epoch: bool,
    ) -> Poll<()> {
        let metadata = &mut self.metadata;
        if bumps_epoch && metadata.producer.epoch >= PRODUCER_EPOCH_MAX {
            metadata.next_producer_id = Some(ready!(context.poll_producer_id()));
        }
        if bumps_epoch {
            metadata.last_epoch = Some(metadata.producer.epoch);
            metadata.producer.epoch += 1;
        }
        if std::mem::replace(&mut metadata.state, TxnState::Prepare(is_commit)) != TxnState::Ongoing
        {
            metadata.started_at_ms = Some(context.shard_context.now.unix_ms);
        }
        self.unacked_partitions = metadata.iter_partitions().collect();
        self.markers_sent_at = None;
        self.is_syncing_partitions = false;
        self.mark_dirty(context, true);
        Ready(())
    }

    /// Sends the transaction markers. Once `unacked_partitions` is empty, completes the transaction
    /// and returns `None`. Otherwise returns the time of the next resend.
    fn complete_transaction(
        &mut self,
        context: &mut TxnContext<'_, '_, T>,
        is_commit: bool,
    ) -> Option<Duration> {
        let now = context.shard_context.now.monotonic;
        let ProducerIdAndEpoch { id, epoch } = self.metadata.producer;
        if self.markers_sent_at.is_none_or(|sent_at| sent_at + MARKER_RETRY_INTERVAL <= now) {
            self.markers_sent_at = Some(now);
            let coordinator_epoch = context.shard_context.leader_epoch.0;
            self.send_marker_requests(
                context,
                MarkerAction::AppendMarker(TransactionMarker {
                    producer_id: id,
                    producer_epoch: epoch,
                    is_commit,
                    coordinator_epoch,
                }),
            );
        }
        if !self.unacked_partitions.is_empty() {
            return self.markers_sent_at.map(|sent_at| sent_at + MARKER_RETRY_INTERVAL);
        }
        if let Some(id) = self.metadata.next_producer_id.take() {
            self.set_producer_id(id);
        }
        self.metadata.state = TxnState::Complete(is_commit);
        self.metadata.partitions.clear();
        // The `Complete` record needs no sync: if it is lost, the markers are resent.
        self.mark_dirty(context, false);
        None
    }

    fn send_marker_requests(&mut self, context: &mut TxnContext<'_, '_, T>, action: MarkerAction) {
        self.unacked_partitions.retain(|partition| {
            context.shard_context.topic_lookup.find_name_by_id(partition.topic.0).is_some()
        });
        for &partition in &self.unacked_partitions {
            let marker_request = MarkerRequest {
                transactional_id: context.transactional_id.clone(),
                txn_number: self.metadata.txn_number,
                action,
            };
            self.push_output(
                context,
                TxnOutput::SendMessage(
                    partition,
                    TxnMessage::WriteMarker(context.shard_context.partition, marker_request),
                ),
            );
        }
    }

    fn mark_dirty(&mut self, context: &mut TxnContext<'_, '_, T>, needs_sync: bool) {
        self.metadata.updated_at_ms = context.shard_context.now.unix_ms;
        self.last_append_number = context.shard_context.appended_batch_count + 1;
        context.pending_change_needs_sync = context.pending_change_needs_sync.max(Some(needs_sync));
    }

    /// Queues `output` to be sent once this transactional id's last change is stored. If that
    /// change is already stored, `output` does not wait for the changes of other transactional ids.
    fn push_output(&self, context: &mut TxnContext<'_, '_, T>, output: TxnOutput<T>) {
        if self.last_append_number <= context.shard_context.stored_batch_count {
            context.shard_context.immediate_outputs.push(output)
        } else {
            context.shard_context.deferred_outputs.push(output)
        }
    }
}
