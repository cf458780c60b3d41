//! A producer's channel to one broker, which builds Produce requests and matches responses to
//! batches.

use std::collections::VecDeque;
use std::sync::Arc;

use uringlog_io::Completion;
use uringlog_wire::ResponseError;
use uringlog_wire::produce::{ProduceRequestWriter, read_response};

use super::accumulator::{ProducerBatch, RecordAccumulator};
use crate::Acks;
use crate::cluster::{LeaderNode, TransactionalIdentity};
use crate::connection::{BrokerConnection, ConnectionEvent};
use crate::timeline::to_nanos;
use crate::worker_context::WorkerContext;

const RECEIVE_BUFFER_BYTES: usize = 32 << 10;
const LAST_PRODUCE_VERSION_BEFORE_KIP_890: i16 = 11;

/// The result of sending a `ProducerBatch` in a Produce request.
pub(super) enum BatchOutcome {
    Delivered {
        send_time_ns: u64,
    },
    Rejected(ResponseError),
    /// The connection failed, so it is unknown whether the broker appended the batch.
    Disconnected(Arc<str>),
}

struct InFlightRequest {
    correlation_id: i32,
    batch_count: usize,
    send_time_ns: u64,
    /// The request's deadline: the earlier of the request timeout and the oldest batch's delivery
    /// timeout.
    deadline_ns: u64,
}

pub(super) struct ProduceChannel {
    connection: BrokerConnection,
    produce_version: i16,
    request_writer: ProduceRequestWriter,
    /// The partitions that have a sendable batch, and whose leader is the channel's broker.
    pub(super) ready_partitions: VecDeque<u32>,
    in_flight_requests: VecDeque<InFlightRequest>,
    /// The batches of `in_flight_requests`, in order.
    in_flight_batches: VecDeque<ProducerBatch>,
    /// The number of `in_flight_requests` in the current socket send. With acks=0, the requests
    /// complete when the send completes.
    sending_request_count: usize,
    correlation_id: i32,
    partition_errors: Vec<(i32, i16)>,
}

impl ProduceChannel {
    pub(super) fn new(
        context: &WorkerContext<'_>,
        leader_node: &LeaderNode,
        topic_index: usize,
        client_index: usize,
        connection_index: usize,
        transactional_identity: Option<&TransactionalIdentity>,
    ) -> Self {
        let is_before_kip_890 =
            transactional_identity.is_some_and(|identity| !identity.uses_kip_890);
        let produce_version = leader_node.produce_version.min(if is_before_kip_890 {
            LAST_PRODUCE_VERSION_BEFORE_KIP_890
        } else {
            i16::MAX
        });
        let cell = context.shared_state.cell;
        let acks = cell.producer.acks.to_wire_value();
        let timeout_ms = cell.producer.request_timeout.as_millis() as i32;
        Self {
            connection: BrokerConnection::new(
                leader_node.endpoint.clone(),
                client_index,
                connection_index,
                RECEIVE_BUFFER_BYTES,
            ),
            produce_version,
            request_writer: ProduceRequestWriter::new(
                produce_version,
                &cell.client_id,
                transactional_identity.map(|identity| &*identity.transactional_id),
                acks,
                timeout_ms,
                &context.shared_state.topics.topic_names[topic_index],
            ),
            ready_partitions: VecDeque::new(),
            in_flight_requests: VecDeque::new(),
            in_flight_batches: VecDeque::new(),
            sending_request_count: 0,
            correlation_id: 0,
            partition_errors: Vec::new(),
        }
    }

    pub(super) fn can_serve_node(&self, leader_node: &LeaderNode) -> bool {
        self.connection.endpoint == leader_node.endpoint
            && self.produce_version <= leader_node.produce_version
    }

    fn count_free_request_slots(&self, context: &WorkerContext<'_>) -> usize {
        context.shared_state.cell.producer.in_flight - self.in_flight_requests.len()
    }

    /// Queues one Produce request with one batch from each of `ready_partitions`, up to
    /// `max_request_size`. Returns whether a request was queued.
    pub(super) fn enqueue_request(
        &mut self,
        context: &mut WorkerContext<'_>,
        accumulator: &mut RecordAccumulator,
    ) -> bool {
        let settings = &context.shared_state.cell.producer;
        let first_batch_index = self.in_flight_batches.len();
        let mut request_bytes = 0;
        let mut deadline_ns = context.now_ns + to_nanos(settings.request_timeout);
        while self.count_free_request_slots(context) > 0
            && let Some(&partition) = self.ready_partitions.front()
            && (request_bytes == 0
                || request_bytes + accumulator.peek_batch_size(partition)
                    <= settings.max_request_size)
        {
            self.ready_partitions.pop_front();
            if let Some(batch) = accumulator.take_batch(context, partition) {
                request_bytes += batch.bytes.len();
                deadline_ns =
                    deadline_ns.min(batch.open_time_ns + to_nanos(settings.delivery_timeout));
                self.in_flight_batches.push_back(batch);
            }
        }
        let batch_count = self.in_flight_batches.len() - first_batch_index;
        if batch_count > 0 {
            context.stats.window_request_count +=
                u64::from(context.window_ns.contains(&context.now_ns));
            self.correlation_id = self.correlation_id.wrapping_add(1);
            let partition_batches = self
                .in_flight_batches
                .range(first_batch_index..)
                .map(|batch| (batch.partition as i32, &batch.bytes));
            self.request_writer.write_request(
                &mut self.connection.send_queue,
                self.correlation_id,
                partition_batches,
            );
            let correlation_id = self.correlation_id;
            let send_time_ns = context.now_ns;
            self.in_flight_requests.push_back(InFlightRequest {
                correlation_id,
                batch_count,
                send_time_ns,
                deadline_ns,
            });
        }
        batch_count > 0
    }

    /// Sends the queued requests, and resets `connection` if `deadline_ns` of the oldest request
    /// has passed. Returns `deadline_ns` of the oldest entry in `in_flight_requests`.
    pub(super) fn flush(
        &mut self,
        context: &mut WorkerContext<'_>,
        completed_batches: &mut Vec<(ProducerBatch, BatchOutcome)>,
    ) -> u64 {
        if self
            .in_flight_requests
            .front()
            .is_some_and(|request| request.deadline_ns <= context.now_ns)
        {
            self.reset_connection("the request timed out", completed_batches);
        }
        match self.connection.flush(&mut context.io) {
            Ok(true) => self.sending_request_count = self.in_flight_requests.len(),
            Ok(false) => {}
            Err(error) => self.reset_connection(&error.to_string(), completed_batches),
        }
        self.in_flight_requests.front().map_or(u64::MAX, |request| request.deadline_ns)
    }

    pub(super) fn handle_completion(
        &mut self,
        context: &WorkerContext<'_>,
        completion: Completion,
        completed_batches: &mut Vec<(ProducerBatch, BatchOutcome)>,
    ) {
        match self.connection.handle_completion(completion) {
            Ok(ConnectionEvent::SendCompleted)
                if context.shared_state.cell.producer.acks == Acks::None =>
            {
                for InFlightRequest { batch_count, send_time_ns, .. } in
                    self.in_flight_requests.drain(..self.sending_request_count)
                {
                    completed_batches.extend(
                        self.in_flight_batches
                            .drain(..batch_count)
                            .map(|batch| (batch, BatchOutcome::Delivered { send_time_ns })),
                    );
                }
            }
            Ok(ConnectionEvent::DataReceived) => {
                while let Some(frame) = self.connection.take_frame() {
                    if let Err(reason) = self.handle_produce_response(&frame, completed_batches) {
                        self.reset_connection(reason, completed_batches);
                    }
                }
            }
            Ok(ConnectionEvent::SendCompleted | ConnectionEvent::NoProgress) => {}
            Err(error) => self.reset_connection(&error.to_string(), completed_batches),
        }
    }

    fn handle_produce_response(
        &mut self,
        frame: &[u8],
        completed_batches: &mut Vec<(ProducerBatch, BatchOutcome)>,
    ) -> Result<(), &'static str> {
        let correlation_id = read_response(frame, self.produce_version, &mut self.partition_errors)
            .map_err(|_| "malformed Produce response")?;
        let request = self
            .in_flight_requests
            .front()
            .filter(|request| request.correlation_id == correlation_id);
        let &InFlightRequest { batch_count, send_time_ns, .. } =
            request.ok_or("Produce response has an unexpected correlation id")?;
        self.in_flight_requests.pop_front();
        self.partition_errors.sort_unstable();
        for batch in self.in_flight_batches.drain(..batch_count) {
            let search_result = self
                .partition_errors
                .binary_search_by_key(&(batch.partition as i32), |(partition_index, _)| {
                    *partition_index
                });
            let result = match search_result
                .map(|index| self.partition_errors[index])
                .map(|(_, error_code)| ResponseError::try_from_code(error_code))
            {
                Ok(None | Some(ResponseError::DuplicateSequenceNumber)) => {
                    BatchOutcome::Delivered { send_time_ns }
                }
                Ok(Some(error)) => BatchOutcome::Rejected(error),
                Err(_) => BatchOutcome::Disconnected(
                    format!("Produce response omits partition {}", batch.partition).into(),
                ),
            };
            completed_batches.push((batch, result));
        }
        Ok(())
    }

    fn reset_connection(
        &mut self,
        reason: &str,
        completed_batches: &mut Vec<(ProducerBatch, BatchOutcome)>,
    ) {
        let reason: Arc<str> = format!("{}: {reason}", self.connection.endpoint.address).into();
        self.connection.reset();
        self.in_flight_requests.clear();
        completed_batches.extend(
            self.in_flight_batches
                .drain(..)
                .map(|batch| (batch, BatchOutcome::Disconnected(reason.clone()))),
        );
    }
}
