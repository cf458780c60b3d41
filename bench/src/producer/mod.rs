//! A non-blocking producer. A `RecordSource` appends to the `RecordAccumulator`, and one
//! `ProduceChannel` per broker sends the batches to their partition leaders.
//!
//! A batch that fails with a retriable error is resent after a backoff. The first record that
//! cannot be delivered stops the producer and fails the run.

mod accumulator;
mod channel;
mod source;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use uringlog_io::Completion;
use uringlog_wire::ResponseError;

use self::accumulator::{ProducerBatch, RecordAccumulator};
use self::channel::{BatchOutcome, ProduceChannel};
use self::source::RecordSource;
use self::transaction::{CompletedTransaction, TransactionManager};
use crate::cluster::{ProducerIdentity, RoutingTable};
use crate::connection::CompletionToken;
use crate::timeline::to_nanos;
use crate::worker_context::WorkerContext;
use crate::{Rate, SendMode};

pub(crate) struct Producer {
    client_index: usize,
    topic_index: usize,
    record_source: RecordSource,
    accumulator: RecordAccumulator,
    transaction_manager: Option<TransactionManager>,
    routes: Option<Arc<RoutingTable>>,
    /// One channel for each broker that has led a partition during the run.
    channels: Vec<ProduceChannel>,
    /// Maps each index in `RoutingTable::nodes` to an index in `channels`.
    channel_indexes: Vec<usize>,
    /// A reusable buffer for the batches whose requests have completed.
    completed_batches: Vec<(ProducerBatch, BatchOutcome)>,
    paused_until_ns: u64,
    next_deadline_ns: u64,
    has_failed: bool,
}

impl Producer {
    pub(crate) fn new(
        context: &WorkerContext<'_>,
        client_index: usize,
        producer_index: usize,
        identity: Option<ProducerIdentity>,
    ) -> Self {
        let topic_count = context.shared_state.cell.topics as usize;
        let (identity, transactional_identity) =
            identity.map(|identity| (identity.producer, identity.transactional_identity)).unzip();
        let create_transaction_manager = |(producer, transactional_identity)| {
            TransactionManager::new(
                context,
                client_index,
                producer_index,
                producer_index % topic_count,
                producer,
                transactional_identity,
            )
        };
        Self {
            client_index,
            topic_index: producer_index % topic_count,
            record_source: RecordSource::new(context.shared_state.cell, producer_index),
            accumulator: RecordAccumulator::new(
                context.shared_state,
                producer_index % topic_count,
                (producer_index / topic_count) as u16,
                identity,
            ),
            transaction_manager: identity
                .zip(transactional_identity.flatten())
                .map(create_transaction_manager),
            routes: None,
            channels: Vec::new(),
            channel_indexes: Vec::new(),
            completed_batches: Vec::new(),
            paused_until_ns: 0,
            next_deadline_ns: 0,
            has_failed: false,
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        let has_open_transaction = self
            .transaction_manager
            .as_ref()
            .is_some_and(|transaction_manager| transaction_manager.record_count > 0);
        self.has_failed
            || (self.record_source.is_exhausted
                && self.accumulator.record_count == 0
                && !has_open_transaction)
    }

    pub(crate) fn handle_completion(
        &mut self,
        context: &mut WorkerContext<'_>,
        completion: Completion,
    ) {
        self.next_deadline_ns = 0;
        match (
            CompletionToken::from_u64(completion.token).connection_index,
            &mut self.transaction_manager,
        ) {
            (transaction::COORDINATOR_CONNECTION_INDEX, Some(transaction_manager)) => {
                match transaction_manager.handle_completion(
                    context,
                    completion,
                    &mut self.accumulator,
                ) {
                    Ok(completed_transaction) => {
                        completed_transaction.into_iter().for_each(|completed_transaction| {
                            self.record_transaction(context, completed_transaction)
                        })
                    }
                    Err(error) => self.record_failure(context, error),
                }
            }
            (connection_index, _) => self.channels[connection_index].handle_completion(
                context,
                completion,
                &mut self.completed_batches,
            ),
        }
        self.handle_completed_batches(context);
    }

    fn record_transaction(
        &mut self,
        context: &mut WorkerContext<'_>,
        CompletedTransaction { record_count, committed_batches }: CompletedTransaction,
    ) {
        let Some(batches) = committed_batches else {
            return self.record_source.rewind_schedule(context, record_count);
        };
        context.stats.window_transaction_count +=
            u64::from(context.window_ns.contains(&context.now_ns));
        batches
            .iter()
            .for_each(|(batch, send_time_ns)| record_delivery(context, batch, *send_time_ns));
    }

    /// Generates records, sends requests and handles timeouts. Returns the deadline of the next
    /// `poll` in nanoseconds.
    pub(crate) fn poll(&mut self, context: &mut WorkerContext<'_>) -> u64 {
        if self.is_finished() {
            return u64::MAX;
        }
        if context.now_ns < self.next_deadline_ns
            && (self.record_source.is_exhausted || context.now_ns < context.window_ns.end)
        {
            return self.next_deadline_ns;
        }
        context.update_clock();
        self.update_routes(context);
        let target_batch_count = self.compute_target_batch_count(context);
        let start_sent_count = context.stats.sent_record_count;
        let max_record_count = self
            .transaction_manager
            .as_ref()
            .map_or(u64::MAX, TransactionManager::get_free_record_capacity);
        self.next_deadline_ns = match self.record_source.generate_records(
            context,
            &mut self.accumulator,
            target_batch_count,
            max_record_count,
        ) {
            Ok(_) if self.record_source.is_exhausted => u64::MAX,
            Ok(deadline_ns) => deadline_ns,
            Err(error) => {
                self.record_failure(context, error);
                u64::MAX
            }
        };
        self.transaction_manager.iter_mut().for_each(|transaction_manager| {
            transaction_manager.record_count += context.stats.sent_record_count - start_sent_count
        });
        self.expire_lingering_batches(context);
        let can_send_batches =
            self.transaction_manager.as_ref().is_none_or(|transaction_manager| {
                transaction_manager.can_send_batches(&self.accumulator)
            });
        if can_send_batches
            && context.now_ns >= self.paused_until_ns
            && self.enqueue_requests(context)
            && context.shared_state.load.rate == Rate::Max
        {
            // Set `next_deadline_ns` to `now_ns`, so that the next `poll` builds batches while the
            // queued requests are in flight.
            self.next_deadline_ns = context.now_ns;
        }
        for channel in &mut self.channels {
            self.next_deadline_ns =
                self.next_deadline_ns.min(channel.flush(context, &mut self.completed_batches));
        }
        self.handle_completed_batches(context);
        match self.transaction_manager.as_mut().map(|transaction_manager| {
            transaction_manager.poll(context, &self.accumulator, self.record_source.is_exhausted)
        }) {
            Some(Err(error)) => self.record_failure(context, error),
            Some(Ok(deadline_ns)) => self.next_deadline_ns = self.next_deadline_ns.min(deadline_ns),
            None => {}
        }
        if context.now_ns < self.paused_until_ns {
            self.next_deadline_ns = self.next_deadline_ns.min(self.paused_until_ns);
        }
        self.next_deadline_ns
    }

    fn update_routes(&mut self, context: &WorkerContext<'_>) {
        if self.routes.as_ref().is_some_and(|routes| Arc::ptr_eq(routes, &context.routes)) {
            return;
        }
        self.routes = Some(context.routes.clone());
        self.channel_indexes.clear();
        for leader_node in &context.routes.leader_nodes {
            let existing_channel_index =
                self.channels.iter().position(|channel| channel.can_serve_node(leader_node));
            self.channel_indexes.push(existing_channel_index.unwrap_or(self.channels.len()));
            if existing_channel_index.is_none() {
                self.channels.push(ProduceChannel::new(
                    context,
                    leader_node,
                    self.topic_index,
                    self.client_index,
                    self.channels.len(),
                    self.transaction_manager
                        .as_ref()
                        .map(|transaction_manager| &transaction_manager.identity),
                ));
            }
        }
        for channel in &mut self.channels {
            self.accumulator.ready_partitions.extend(channel.ready_partitions.drain(..));
        }
    }

    /// Returns the number of closed batches that fill `in_flight` requests to every leader, so that
    /// each acknowledgement is immediately followed by a new request.
    fn compute_target_batch_count(&self, context: &WorkerContext<'_>) -> usize {
        let cell = context.shared_state.cell;
        let batches_per_request =
            cell.producer.max_request_size / cell.producer.batch_size.max(cell.record_size);
        let partitions_per_leader =
            (cell.partitions as usize).div_ceil(self.channel_indexes.len().max(1));
        batches_per_request.clamp(1, partitions_per_leader)
            * self.channel_indexes.len()
            * cell.producer.in_flight
    }

    fn expire_lingering_batches(&mut self, context: &mut WorkerContext<'_>) {
        let cell = context.shared_state.cell;
        let linger_ns = to_nanos(Duration::from_millis(cell.producer.linger_ms));
        let uses_linger_timer = context.shared_state.load.rate != Rate::Max
            || cell.producer.send_mode == SendMode::OneAtATime;
        let is_buffer_full = self.accumulator.get_free_record_capacity(cell) == 0
            && self.accumulator.closed_batch_count == 0;
        context.stats.was_buffer_exhausted |= is_buffer_full
            && !self.record_source.is_exhausted
            && context.shared_state.load.rate == Rate::Max;
        let is_committing = self
            .transaction_manager
            .as_ref()
            .is_some_and(|transaction_manager| transaction_manager.get_free_record_capacity() == 0);
        let cutoff_time_ns = match context.now_ns.checked_sub(linger_ns) {
            _ if is_buffer_full
                || is_committing
                || (self.record_source.is_exhausted && !uses_linger_timer) =>
            {
                Some(u64::MAX)
            }
            cutoff_time_ns => cutoff_time_ns.filter(|_| uses_linger_timer),
        };
        self.accumulator.expire_lingering_batches(cutoff_time_ns);
        if let Some(open_time_ns) =
            self.accumulator.find_oldest_lingering_batch_time_ns().filter(|_| uses_linger_timer)
        {
            self.next_deadline_ns = self.next_deadline_ns.min(open_time_ns + linger_ns);
        }
    }

    /// Queues Produce requests while a channel has a sendable batch and fewer than `in_flight`
    /// requests. Returns whether any request was queued.
    fn enqueue_requests(&mut self, context: &mut WorkerContext<'_>) -> bool {
        let accumulator = &mut self.accumulator;
        let mut has_enqueued_any_request = false;
        loop {
            let mut has_enqueued_request = false;
            for partition in accumulator.ready_partitions.drain(..) {
                let channel_index = self.channel_indexes[context.routes.leader_indexes[context
                    .shared_state
                    .get_first_partition_index(self.topic_index)
                    + partition as usize]];
                self.channels[channel_index].ready_partitions.push_back(partition);
            }
            for channel in &mut self.channels {
                has_enqueued_request |= channel.enqueue_request(context, accumulator);
            }
            if !has_enqueued_request {
                return has_enqueued_any_request;
            }
            has_enqueued_any_request = true;
        }
    }

    /// Handles each batch in `completed_batches` according to its `BatchOutcome`: records the
    /// delivery, requeues the batch for retry, or fails the producer.
    fn handle_completed_batches(&mut self, context: &mut WorkerContext<'_>) {
        let mut completed_batches = std::mem::take(&mut self.completed_batches);
        for (batch, result) in completed_batches.drain(..) {
            match result {
                BatchOutcome::Delivered { send_time_ns } => {
                    self.accumulator.complete_batch(&batch);
                    match &mut self.transaction_manager {
                        Some(transaction_manager) => transaction_manager
                            .delivered_batches
                            .push((batch.without_bytes(), send_time_ns)),
                        None => record_delivery(context, &batch, send_time_ns),
                    }
                }
                // An earlier failed batch caused the sequence gap, so requeue `batch` after the
                // earlier batch.
                BatchOutcome::Rejected(ResponseError::OutOfOrderSequenceNumber)
                    if self.accumulator.has_earlier_retry(&batch) =>
                {
                    self.accumulator.requeue_batch(batch);
                }
                BatchOutcome::Rejected(error)
                    if error.is_retriable() || error == ResponseError::ConcurrentTransactions =>
                {
                    self.retry_batch(context, batch, &error.to_string())
                }
                BatchOutcome::Rejected(error) => {
                    self.record_failure(context, format!("the broker rejected a batch: {error}"));
                }
                BatchOutcome::Disconnected(reason) => self.retry_batch(context, batch, &reason),
            }
        }
        self.completed_batches = completed_batches;
    }

    fn retry_batch(&mut self, context: &mut WorkerContext<'_>, batch: ProducerBatch, reason: &str) {
        let settings = &context.shared_state.cell.producer;
        self.paused_until_ns = context.now_ns + to_nanos(settings.retry_backoff);
        if batch.attempt_count > settings.retries {
            self.record_failure(
                context,
                format!("a batch failed after {} retries: {reason}", settings.retries),
            );
        } else if self.paused_until_ns > batch.open_time_ns + to_nanos(settings.delivery_timeout) {
            let timeout_ms = settings.delivery_timeout.as_millis();
            self.record_failure(
                context,
                format!("a batch was not delivered within {timeout_ms} ms: {reason}"),
            );
        } else {
            context.stats.retried_batch_count += 1;
            context.request_route_refresh();
            self.accumulator.requeue_batch(batch);
            self.next_deadline_ns = self.next_deadline_ns.min(self.paused_until_ns);
        }
    }

    fn record_failure(&mut self, context: &mut WorkerContext<'_>, error_message: String) {
        self.has_failed = true;
        context.stats.record_error(error_message);
    }
}

/// Updates `context.stats` for `batch`, which was acknowledged or, in a transaction, committed.
fn record_delivery(context: &mut WorkerContext<'_>, batch: &ProducerBatch, send_time_ns: u64) {
    let stats = &mut context.stats;
    stats.delivered_record_count += batch.record_count;
    // At a fixed rate, a record counts toward `window_ns` by its intended send time, regardless of
    // `linger.ms`.
    let window_record_count = match context.shared_state.load.rate {
        Rate::Max => batch.record_count * u64::from(context.window_ns.contains(&context.now_ns)),
        Rate::Fixed(_) => batch
            .intended_send_times_ns
            .iter()
            .filter(|intended_send_time_ns| context.window_ns.contains(intended_send_time_ns))
            .count() as u64,
    };
    if window_record_count > 0 {
        let window_fraction = window_record_count as f64 / batch.record_count as f64;
        stats.window_record_count += window_record_count;
        stats.window_batch_count += window_fraction;
        stats.window_batch_bytes += window_fraction * batch.size_bytes as f64;
        stats.extend_delivery_span(context.now_ns, context.now_ns);
    }
    if context.shared_state.cell.producer.is_ack_observed() {
        for intended_send_time_ns in &batch.intended_send_times_ns {
            context.record_ack_latency(*intended_send_time_ns, send_time_ns);
        }
    }
}
