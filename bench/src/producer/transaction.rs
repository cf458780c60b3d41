//! A producer's transaction state. At most one transaction is open, and EndTxn is sent after all
//! its records are acknowledged.

use uringlog_io::Completion;
use uringlog_storage::batch::BatchProducer;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use uringlog_wire::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse,
};
use uringlog_wire::protocol::StrBytes;
use uringlog_wire::{ResponseError, decode_response, encode_request};

use super::accumulator::{ProducerBatch, RecordAccumulator};
use crate::TransactionSettings;
use crate::cluster::TransactionalIdentity;
use crate::connection::BrokerConnection;
use crate::timeline::to_nanos;
use crate::worker_context::WorkerContext;

/// The connection index reserved for the transaction coordinator.
pub(super) const COORDINATOR_CONNECTION_INDEX: usize = u16::MAX as usize;
const RECEIVE_BUFFER_BYTES: usize = 4 << 10;
const ADD_PARTITIONS_VERSION: i16 = 1;
/// The backoff after a CONCURRENT_TRANSACTIONS error. The Java client uses 20 ms.
const CONCURRENT_TRANSACTIONS_BACKOFF_NS: u64 = 1_000_000;

#[derive(Clone, Copy)]
enum CoordinatorRequest {
    /// An AddPartitionsToTxn request, with the transaction's partition count after the request
    /// succeeds.
    AddPartitions(usize),
    EndTxn,
}

/// A transaction that has committed or aborted.
pub(super) struct CompletedTransaction {
    pub(super) record_count: u64,
    /// The batches with their send times, or `None` if the transaction aborted.
    pub(super) committed_batches: Option<Vec<(ProducerBatch, u64)>>,
}

pub(super) struct TransactionManager {
    pub(super) identity: TransactionalIdentity,
    settings: TransactionSettings,
    producer: BatchProducer,
    topic_name: StrBytes,
    connection: BrokerConnection,
    rng: fastrand::Rng,
    /// The number of records in the current transaction.
    pub(super) record_count: u64,
    pub(super) delivered_batches: Vec<(ProducerBatch, u64)>,
    added_partition_count: usize,
    /// The in-flight coordinator request and its deadline.
    in_flight_request: Option<(CoordinatorRequest, u64)>,
    /// The time of the first coordinator request failure since the last successful response.
    first_failure_time_ns: Option<u64>,
    paused_until_ns: u64,
}

impl TransactionManager {
    pub(super) fn new(
        context: &WorkerContext<'_>,
        client_index: usize,
        producer_index: usize,
        topic_index: usize,
        producer: BatchProducer,
        identity: TransactionalIdentity,
    ) -> Self {
        let endpoint = identity
            .coordinator_endpoint
            .lock()
            .expect("the coordinator mutex is not poisoned")
            .clone();
        Self {
            identity,
            settings: context
                .shared_state
                .cell
                .producer
                .transactions
                .expect("a transactional identity implies transaction settings"),
            producer,
            topic_name: context.shared_state.topics.topic_names[topic_index].clone().into(),
            connection: BrokerConnection::new(
                endpoint,
                client_index,
                COORDINATOR_CONNECTION_INDEX,
                RECEIVE_BUFFER_BYTES,
            ),
            rng: fastrand::Rng::with_seed(
                context.shared_state.cell.seed ^ (producer_index as u64) << 32,
            ),
            record_count: 0,
            delivered_batches: Vec::new(),
            added_partition_count: 0,
            in_flight_request: None,
            first_failure_time_ns: None,
            paused_until_ns: 0,
        }
    }

    /// Returns the remaining record capacity of the current transaction: `settings.size` minus
    /// `record_count`.
    pub(super) fn get_free_record_capacity(&self) -> u64 {
        u64::from(self.settings.size) - self.record_count
    }

    /// Returns whether Produce requests may be sent. Unless `uses_kip_890` is set,
    /// AddPartitionsToTxn must first succeed for all of `accumulator.transaction_partitions`.
    pub(super) fn can_send_batches(&self, accumulator: &RecordAccumulator) -> bool {
        self.identity.uses_kip_890
            || accumulator.transaction_partitions.as_ref().is_some_and(|transaction_partitions| {
                transaction_partitions.len() == self.added_partition_count
            })
    }

    fn get_end_txn_version(&self) -> i16 {
        if self.identity.uses_kip_890 { 5 } else { 1 }
    }

    /// Sends AddPartitionsToTxn for new partitions, or EndTxn once the transaction has
    /// `settings.size` records and all are acknowledged. If `is_source_exhausted`, also ends a
    /// transaction with fewer records. Returns the deadline of the next `poll`.
    pub(super) fn poll(
        &mut self,
        context: &mut WorkerContext<'_>,
        accumulator: &RecordAccumulator,
        is_source_exhausted: bool,
    ) -> Result<u64, String> {
        if self.in_flight_request.is_some_and(|(_, deadline_ns)| deadline_ns <= context.now_ns) {
            self.schedule_retry(context, "the request timed out")?;
        }
        let should_end_transaction = self.record_count > 0
            && (self.get_free_record_capacity() == 0 || is_source_exhausted)
            && accumulator.record_count == 0;
        if self.in_flight_request.is_none()
            && context.now_ns >= self.paused_until_ns
            && (should_end_transaction || !self.can_send_batches(accumulator))
        {
            self.enqueue_request(context, accumulator, should_end_transaction);
        }
        if let Err(error) = self.connection.flush(&mut context.io) {
            self.schedule_retry(context, &error.to_string())?;
        }
        let backoff_deadline_ns =
            Some(self.paused_until_ns).filter(|backoff_end_ns| context.now_ns < *backoff_end_ns);
        Ok(self
            .in_flight_request
            .map(|(_, deadline_ns)| deadline_ns)
            .or(backoff_deadline_ns)
            .unwrap_or(u64::MAX))
    }

    fn enqueue_request(
        &mut self,
        context: &WorkerContext<'_>,
        accumulator: &RecordAccumulator,
        should_end_transaction: bool,
    ) {
        if self.first_failure_time_ns.is_some() {
            self.connection.set_endpoint(
                &self
                    .identity
                    .coordinator_endpoint
                    .lock()
                    .expect("the coordinator mutex is not poisoned"),
            );
        }
        let transactional_id = StrBytes::from_string(self.identity.transactional_id.clone()).into();
        let BatchProducer { id: producer_id, epoch, .. } = self.producer;
        let transaction_partitions =
            accumulator.transaction_partitions.as_deref().unwrap_or_default();
        let client_id = &context.shared_state.cell.client_id;
        let (request_kind, frame) = if should_end_transaction {
            let request = EndTxnRequest::default()
                .with_transactional_id(transactional_id)
                .with_producer_id(producer_id.0.into())
                .with_producer_epoch(epoch)
                .with_committed(!accumulator.will_abort_transaction);
            (
                CoordinatorRequest::EndTxn,
                encode_request(&request, self.get_end_txn_version(), 0, client_id),
            )
        } else {
            let partition_indexes = transaction_partitions[self.added_partition_count..]
                .iter()
                .map(|index| *index as i32);
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(self.topic_name.clone().into())
                .with_partitions(partition_indexes.collect());
            let request = AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(transactional_id)
                .with_v3_and_below_producer_id(producer_id.0.into())
                .with_v3_and_below_producer_epoch(epoch)
                .with_v3_and_below_topics(vec![topic]);
            (
                CoordinatorRequest::AddPartitions(transaction_partitions.len()),
                encode_request(&request, ADD_PARTITIONS_VERSION, 0, client_id),
            )
        };
        self.connection.send_queue.push(frame.expect("the request version has all these fields"));
        self.in_flight_request = Some((
            request_kind,
            context.now_ns + to_nanos(context.shared_state.cell.producer.request_timeout),
        ));
    }

    pub(super) fn handle_completion(
        &mut self,
        context: &mut WorkerContext<'_>,
        completion: Completion,
        accumulator: &mut RecordAccumulator,
    ) -> Result<Option<CompletedTransaction>, String> {
        if let Err(error) = self.connection.handle_completion(completion) {
            return self.schedule_retry(context, &error.to_string()).map(|()| None);
        }
        let Some(frame) = self.connection.take_frame().map(|frame| frame.freeze()) else {
            return Ok(None);
        };
        let (request_kind, _) = self
            .in_flight_request
            .take()
            .ok_or("the transaction coordinator sent a response with no request in flight")?;
        let response = match request_kind {
            CoordinatorRequest::EndTxn => {
                decode_response::<EndTxnResponse>(frame, self.get_end_txn_version())
                    .map(|(_, response)| response)
            }
            CoordinatorRequest::AddPartitions(_) => decode_response::<AddPartitionsToTxnResponse>(
                frame,
                ADD_PARTITIONS_VERSION,
            )
            .map(|(_, response)| {
                let partition_results = response
                    .results_by_topic_v3_and_below
                    .iter()
                    .flat_map(|topic| &topic.results_by_partition);
                let mut error_codes = partition_results.map(|result| result.partition_error_code);
                let error_code = error_codes
                    .find(|code| ![0, ResponseError::OperationNotAttempted.code()].contains(code));
                EndTxnResponse::default().with_error_code(error_code.unwrap_or(0))
            }),
        };
        let response = response.map_err(|error| {
            format!("malformed response from the transaction coordinator: {error}")
        })?;
        match (ResponseError::try_from_code(response.error_code), request_kind) {
            (Some(ResponseError::ConcurrentTransactions), _) => self.start_backoff(
                context,
                CONCURRENT_TRANSACTIONS_BACKOFF_NS,
                "the previous transaction is still completing",
            )?,
            (Some(error), _) if error.is_retriable() => {
                self.schedule_retry(context, &error.to_string())?
            }
            (Some(error), _) => {
                return Err(format!("the coordinator rejected a transaction: {error}"));
            }
            (None, CoordinatorRequest::AddPartitions(partition_count)) => {
                self.added_partition_count = partition_count;
                self.first_failure_time_ns = None;
            }
            (None, CoordinatorRequest::EndTxn) => {
                return Ok(Some(self.begin_next_transaction(&response, accumulator)));
            }
        }
        Ok(None)
    }

    fn begin_next_transaction(
        &mut self,
        response: &EndTxnResponse,
        accumulator: &mut RecordAccumulator,
    ) -> CompletedTransaction {
        if self.identity.uses_kip_890 {
            self.producer.id = ProducerId(response.producer_id.0);
            self.producer.epoch = response.producer_epoch;
        }
        accumulator.reset_transaction(self.producer);
        self.added_partition_count = 0;
        self.first_failure_time_ns = None;
        let was_aborted = std::mem::replace(
            &mut accumulator.will_abort_transaction,
            self.rng.f64() < self.settings.abort_share,
        );
        let committed_batches =
            (!was_aborted).then_some(std::mem::take(&mut self.delivered_batches));
        CompletedTransaction {
            record_count: std::mem::take(&mut self.record_count),
            committed_batches,
        }
    }

    fn schedule_retry(&mut self, context: &WorkerContext<'_>, reason: &str) -> Result<(), String> {
        self.connection.reset();
        self.in_flight_request = None;
        context.request_route_refresh();
        self.start_backoff(
            context,
            to_nanos(context.shared_state.cell.producer.retry_backoff),
            reason,
        )
    }

    fn start_backoff(
        &mut self,
        context: &WorkerContext<'_>,
        backoff_ns: u64,
        reason: &str,
    ) -> Result<(), String> {
        let first_failure_time_ns = *self.first_failure_time_ns.get_or_insert(context.now_ns);
        let timeout = context.shared_state.cell.producer.max_block;
        self.paused_until_ns = context.now_ns + backoff_ns;
        let is_timed_out = context.now_ns > first_failure_time_ns + to_nanos(timeout);
        if is_timed_out {
            Err(format!(
                "a transaction made no progress within max.block.ms ({} ms): {reason}",
                timeout.as_millis()
            ))
        } else {
            Ok(())
        }
    }
}
