//! [`TxnCoordinator`]: routes each request to its transactional id, runs the timers, and batches
//! the changed states.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use uringlog_storage::Ack;
use uringlog_storage::batch::BatchBuilder;
use uringlog_storage::raw::{ClockReading, LeaderEpoch, PartitionId, ProducerId};
use uringlog_wire::ResponseError;

use super::record::{self, TxnMetadata};
use super::transaction::{Transaction, TxnContext};
use super::{
    MarkerRequest, TxnEnvelope, TxnOutput, TxnRequest, TxnRequester, TxnResponse, describe,
};
use crate::TopicLookup;
use crate::encoding::{NAME_BYTES_MAX, RecordDecodeError};

/// Maximum number of timers that one call of `handle_timeouts` processes.
const TIMERS_PER_TICK_MAX: usize = 256;

/// The transaction coordinator's configuration. `timeout_ms_max` and `id_expiration` have Kafka's
/// defaults; `id_count_max` has no Kafka equivalent.
#[derive(Clone, Debug)]
pub struct TxnConfig {
    /// Maximum transaction timeout that a producer may request.
    pub timeout_ms_max: i32,
    /// The idle time after which a transactional id is deleted.
    pub id_expiration: Duration,
    /// The maximum number of transactional ids per coordinator. At this count, a new id evicts the
    /// least recently used idle id.
    pub id_count_max: usize,
}

impl Default for TxnConfig {
    fn default() -> Self {
        Self {
            timeout_ms_max: 900_000,
            id_expiration: Duration::from_secs(7 * 24 * 3600),
            id_count_max: 100_000,
        }
    }
}

/// The inputs and output queues of a [`TxnCoordinator`] during one call.
pub(crate) struct TxnShardContext<'a, T> {
    pub(crate) now: ClockReading,
    pub(crate) topic_lookup: &'a dyn TopicLookup,
    /// The coordinator's partition of the transactions topic.
    pub(crate) partition: PartitionId,
    pub(crate) leader_epoch: LeaderEpoch,
    /// Number of batches that earlier calls of `take_batch` have returned.
    pub(crate) appended_batch_count: u64,
    /// Number of leading batches among `appended_batch_count` that are stored.
    pub(crate) stored_batch_count: u64,
    /// The outputs to send once all earlier state changes are stored.
    pub(crate) deferred_outputs: &'a mut Vec<TxnOutput<T>>,
    /// Outputs to send without waiting for an append.
    pub(crate) immediate_outputs: &'a mut Vec<TxnOutput<T>>,
}

/// The transactional ids of one partition of the transactions topic.
pub(crate) struct TxnCoordinator<T> {
    config: TxnConfig,
    transactions: BTreeMap<Arc<str>, Transaction<T>>,
    timers: BTreeSet<(Duration, Arc<str>)>,
    /// The evictable transactional ids, ordered by `updated_at_ms`.
    idle_transactional_ids: BTreeSet<(i64, Arc<str>)>,
    free_producer_ids: Vec<ProducerId>,
    /// Transactional ids that are waiting for a producer id.
    ids_awaiting_producer_id: BTreeSet<Arc<str>>,
    /// Transactional ids changed since the last `take_batch`. Only the latest state of each is
    /// stored.
    dirty_transactional_ids: BTreeSet<Arc<str>>,
    needs_sync: bool,
}

impl<T: Copy> TxnCoordinator<T> {
    pub(crate) fn new(config: TxnConfig) -> Self {
        Self {
            config,
            transactions: Default::default(),
            timers: Default::default(),
            idle_transactional_ids: BTreeSet::new(),
            free_producer_ids: Default::default(),
            ids_awaiting_producer_id: Default::default(),
            dirty_transactional_ids: Default::default(),
            needs_sync: false,
        }
    }

    pub(crate) fn handle_request(
        &mut self,
        shard_context: &mut TxnShardContext<'_, T>,
        requester: TxnRequester<T>,
        TxnEnvelope { transactional_id, request }: TxnEnvelope,
    ) {
        let metadata = self
            .transactions
            .get(&transactional_id)
            .map(|transaction| &transaction.metadata)
            .filter(|metadata| metadata.is_initialized());
        let needs_eviction = self.transactions.len() >= self.config.id_count_max
            && !self.transactions.contains_key(&transactional_id);
        let result = match request {
            TxnRequest::List(filter) => {
                let transactions = self
                    .transactions
                    .iter()
                    .map(|(id, transaction)| (&**id, &transaction.metadata));
                Ok(TxnResponse::Listing(
                    filter.list_transactions(transactions, shard_context.now.unix_ms),
                ))
            }
            _ if transactional_id.is_empty() || transactional_id.len() > NAME_BYTES_MAX => {
                Err(ResponseError::InvalidRequest)
            }
            TxnRequest::Describe => metadata
                .map(|metadata| {
                    describe::describe_transaction(metadata, shard_context.topic_lookup)
                })
                .ok_or(ResponseError::TransactionalIdNotFound),
            TxnRequest::InitProducerId { timeout_ms, .. }
                if !(1..=self.config.timeout_ms_max).contains(&timeout_ms) =>
            {
                Err(ResponseError::InvalidTransactionTimeout)
            }
            // `id_count_max` is reached and `idle_transactional_ids` is empty, so the client must
            // retry until an id can be evicted.
            TxnRequest::InitProducerId { .. }
                if needs_eviction && self.idle_transactional_ids.is_empty() =>
            {
                Err(ResponseError::ConcurrentTransactions)
            }
            request => {
                if needs_eviction && matches!(request, TxnRequest::InitProducerId { .. }) {
                    self.evict_oldest_id(shard_context);
                }
                return self.with_transaction(
                    shard_context,
                    &transactional_id,
                    |transaction, context| transaction.enqueue_request(context, requester, request),
                );
            }
        };
        shard_context.deferred_outputs.push(requester.build_response(result));
    }

    fn evict_oldest_id(&mut self, shard_context: &mut TxnShardContext<'_, T>) {
        if let Some((_, id)) = self.idle_transactional_ids.first().cloned() {
            self.with_transaction(shard_context, &id, Transaction::delete_transactional_id);
        }
    }

    fn with_transaction(
        &mut self,
        shard_context: &mut TxnShardContext<'_, T>,
        transactional_id: &Arc<str>,
        action: impl FnOnce(&mut Transaction<T>, &mut TxnContext<'_, '_, T>),
    ) {
        let transaction = self
            .transactions
            .entry(transactional_id.clone())
            .or_insert_with(|| Transaction::new(TxnMetadata::UNINITIALIZED));
        let config = &self.config;
        let free_producer_ids = &mut self.free_producer_ids;
        let mut context = TxnContext {
            shard_context,
            transactional_id,
            config,
            free_producer_ids,
            needs_producer_id: false,
            pending_change_needs_sync: None,
        };
        if let Some(idle_since_ms) = transaction.get_idle_since_ms() {
            self.idle_transactional_ids.remove(&(idle_since_ms, transactional_id.clone()));
        }
        action(transaction, &mut context);
        let deadline = transaction.process_requests(&mut context);
        if let Some(idle_since_ms) = transaction.get_idle_since_ms() {
            self.idle_transactional_ids.insert((idle_since_ms, transactional_id.clone()));
        }
        if let Some(needs_sync) = context.pending_change_needs_sync {
            self.dirty_transactional_ids.insert(transactional_id.clone());
            self.needs_sync |= needs_sync;
        }
        if context.needs_producer_id {
            self.ids_awaiting_producer_id.insert(transactional_id.clone());
            shard_context
                .immediate_outputs
                .push(TxnOutput::AllocateProducerId(shard_context.partition));
        }
        // A transactional id's timer is only rescheduled to an earlier deadline. If the timer fires
        // early, `process_requests` returns the actual deadline.
        if deadline.is_none_or(|deadline| {
            transaction.next_deadline.is_none_or(|scheduled_deadline| deadline < scheduled_deadline)
        }) {
            if let Some(scheduled_deadline) =
                std::mem::replace(&mut transaction.next_deadline, deadline)
            {
                self.timers.remove(&(scheduled_deadline, transactional_id.clone()));
            }
            self.timers.extend(deadline.map(|deadline| (deadline, transactional_id.clone())));
        }
        if deadline.is_none() {
            self.transactions.remove(transactional_id);
        }
    }

    /// Replays the stored record with `key` and `value`. `start_coordinator` must be called after the last
    /// record.
    pub(crate) fn replay_record(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), RecordDecodeError> {
        match record::decode_record(key, value)? {
            (id, Some(metadata)) => self.transactions.insert(id.into(), Transaction::new(metadata)),
            (id, None) => self.transactions.remove(&*id),
        };
        Ok(())
    }

    /// Schedules the timers of the replayed transactional ids, and resumes their incomplete
    /// transactions.
    pub(crate) fn start_coordinator(&mut self, shard_context: &mut TxnShardContext<'_, T>) {
        for id in Vec::from_iter(self.transactions.keys().cloned()) {
            self.with_transaction(shard_context, &id, |_, _| {});
        }
    }

    pub(crate) fn handle_marker_ack(
        &mut self,
        shard_context: &mut TxnShardContext<'_, T>,
        partition: PartitionId,
        marker_request: &MarkerRequest,
    ) {
        self.with_transaction(shard_context, &marker_request.transactional_id, |transaction, _| {
            transaction.handle_marker_ack(partition, marker_request)
        });
    }

    /// Adds the newly allocated `producer_id` to `free_producer_ids`, and resumes the transactional
    /// ids in `ids_awaiting_producer_id`.
    pub(crate) fn add_producer_id(
        &mut self,
        shard_context: &mut TxnShardContext<'_, T>,
        producer_id: ProducerId,
    ) {
        self.free_producer_ids.push(producer_id);
        while !self.free_producer_ids.is_empty()
            && let Some(id) = self.ids_awaiting_producer_id.pop_first()
        {
            self.with_transaction(shard_context, &id, |_, _| {});
        }
    }

    pub(crate) fn handle_timeouts(&mut self, shard_context: &mut TxnShardContext<'_, T>) {
        for _ in 0..TIMERS_PER_TICK_MAX {
            if self
                .timers
                .first()
                .is_some_and(|(deadline, _)| *deadline <= shard_context.now.monotonic)
                && let Some((_, id)) = self.timers.pop_first()
            {
                self.with_transaction(shard_context, &id, |transaction, _| {
                    transaction.next_deadline = None
                });
            } else {
                break;
            }
        }
    }

    /// Returns a batch with one record for each of `dirty_transactional_ids`, and the `Ack` level that the batch
    /// requires. Returns `None` if `dirty_transactional_ids` is empty.
    pub(crate) fn take_batch(&mut self, now_ms: i64) -> Option<(BatchBuilder, Ack)> {
        if self.dirty_transactional_ids.is_empty() {
            return None;
        }
        let mut batch_builder = BatchBuilder::default();
        for id in std::mem::take(&mut self.dirty_transactional_ids) {
            let metadata = self
                .transactions
                .get(&id)
                .map(|transaction| &transaction.metadata)
                .filter(|metadata| metadata.is_initialized());
            let (key, value) = record::encode_record(&id, metadata);
            batch_builder.push(now_ms, Some(&key), value.as_deref(), &[]);
        }
        let ack = if std::mem::take(&mut self.needs_sync) { Ack::Durable } else { Ack::Written };
        Some((batch_builder, ack))
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    /// Consumes the coordinator, and returns the requester of each queued request.
    pub(crate) fn into_requesters(self) -> impl Iterator<Item = TxnRequester<T>> {
        let requests =
            self.transactions.into_values().flat_map(|transaction| transaction.queued_requests);
        requests.map(|queued_request| queued_request.requester)
    }
}
