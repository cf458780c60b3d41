//! A consumer that reads a set of partitions from offset 0, and verifies every batch and record.
//! The isolation level is read_committed if the producers are transactional. As in the Java client,
//! fetches use a KIP-227 session if the broker grants one.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use uringlog_io::Completion;
use uringlog_wire::fetch::{AbortFilter, SESSIONS_MIN_VERSION};
use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic};
use uringlog_wire::messages::{FetchRequest, FetchResponse};
use uringlog_wire::protocol::StrBytes;
use uringlog_wire::{ResponseError, decode_response, encode_request};

use crate::connection::{BrokerConnection, CompletionToken};
use crate::record_verifier::{RecordVerifier, iter_batches};
use crate::sequence_tracker::SequenceTracker;
use crate::timeline::to_nanos;
use crate::worker_context::WorkerContext;

const RECEIVE_BUFFER_BYTES: usize = 256 << 10;
const PREFETCH_THRESHOLD_BYTES: usize = 64 << 10;

struct PartitionPosition {
    partition: u32,
    fetch_offset: i64,
    /// The index in `Consumer::fetchers` of the fetcher that has `partition` in its session or in a
    /// fetch in flight.
    fetcher_index: Option<usize>,
    verifier: RecordVerifier,
}

struct Fetcher {
    connection: BrokerConnection,
    in_flight_fetch: Option<InFlightFetch>,
    /// The id of the broker's last fetch session for this fetcher, or 0.
    session_id: i32,
    /// The epoch of the next fetch. 0 selects a full fetch, which replaces the session.
    session_epoch: i32,
    /// The indexes in `Consumer::positions` whose `fetch_offset` the next fetch must list.
    changed_position_indexes: Vec<usize>,
}

#[derive(Clone, Copy)]
struct InFlightFetch {
    version: i16,
    deadline_ns: u64,
}

/// One partition's records from a fetch response, awaiting verification.
struct FetchedRecords {
    position_index: usize,
    fetch_offset: i64,
    abort_filter: AbortFilter,
    record_bytes: Bytes,
}

pub(crate) struct Consumer {
    client_index: usize,
    topic_index: usize,
    /// The consumer's index in `LoadState::subscriptions`, if it is in a group.
    subscription_index: usize,
    /// The fetch position of each assigned partition, sorted by partition index.
    positions: Vec<PartitionPosition>,
    /// The index in `positions` of the first partition in the next Fetch request. The index rotates
    /// so that `fetch.max.bytes` starves no partition.
    first_position_index: usize,
    fetchers: Vec<Fetcher>,
    /// The number of `positions` without a `fetcher_index`.
    unassigned_position_count: usize,
    /// Whether any entry of `positions` may have no fetch in flight.
    has_idle_positions: bool,
    paused_until_ns: u64,
    /// The time since which no fetch offset has advanced. Set only once `end_offsets` is known.
    stalled_since_ns: Option<u64>,
    last_error_message: String,
    has_failed: bool,
    /// Records from responses of at least `PREFETCH_THRESHOLD_BYTES`. Verification is deferred
    /// until the next fetch is sent, because Kafka clients also prefetch.
    unverified_records: Vec<FetchedRecords>,
    is_prefetch_sent: bool,
    decompression_buffer: Vec<u8>,
}

impl Consumer {
    pub(crate) fn new(
        context: &WorkerContext<'_>,
        client_index: usize,
        subscription_index: usize,
        partitions: Vec<u32>,
    ) -> Self {
        let topic_index = subscription_index % context.shared_state.cell.topics as usize;
        let sequence_trackers =
            vec![SequenceTracker::default(); context.shared_state.cell.producers];
        let create_position = |partition| PartitionPosition {
            partition,
            fetch_offset: 0,
            fetcher_index: None,
            verifier: RecordVerifier {
                global_partition_index: context.shared_state.get_first_partition_index(topic_index)
                    + partition as usize,
                sequence_trackers: sequence_trackers.clone(),
            },
        };
        Self {
            client_index,
            topic_index,
            subscription_index,
            unassigned_position_count: partitions.len(),
            positions: partitions.into_iter().map(create_position).collect(),
            first_position_index: 0,
            fetchers: Vec::new(),
            has_idle_positions: true,
            paused_until_ns: 0,
            stalled_since_ns: None,
            last_error_message: "the broker sent no records".into(),
            has_failed: false,
            unverified_records: Vec::new(),
            is_prefetch_sent: false,
            decompression_buffer: Vec::new(),
        }
    }

    /// Returns whether the consumer has verified all records up to `end_offsets`, or has failed.
    pub(crate) fn has_reached_end(&self, end_offsets: &[i64]) -> bool {
        self.has_failed
            || (self.unverified_records.is_empty()
                && self.positions.iter().all(|position| {
                    position.fetch_offset >= end_offsets[position.verifier.global_partition_index]
                }))
    }

    /// Sends fetches and handles timeouts. Returns the deadline of the next `poll` in nanoseconds.
    pub(crate) fn poll(&mut self, context: &mut WorkerContext<'_>) -> u64 {
        let cell = context.shared_state.cell;
        if std::mem::take(&mut self.is_prefetch_sent) {
            self.verify_pending_records(context);
        }
        if let Some(end_offsets) = context.shared_state.end_offsets.get() {
            let stall_timeout_ns =
                to_nanos(cell.producer.request_timeout + cell.consumer.fetch_max_wait);
            if context.now_ns
                > *self.stalled_since_ns.get_or_insert(context.now_ns) + stall_timeout_ns
                && !self.has_reached_end(end_offsets)
            {
                self.record_failure(
                    context,
                    format!(
                        "a consumer did not reach the end offsets: {}",
                        self.last_error_message
                    ),
                );
            }
        }
        if self.has_failed {
            return u64::MAX;
        }
        if context.now_ns >= self.paused_until_ns && std::mem::take(&mut self.has_idle_positions) {
            self.release_outdated_sessions(context);
            (0..context.routes.leader_nodes.len())
                .for_each(|node_index| self.enqueue_fetch(context, node_index));
        }
        for fetcher_index in 0..self.fetchers.len() {
            let fetcher = &mut self.fetchers[fetcher_index];
            if fetcher.in_flight_fetch.is_some_and(|fetch| fetch.deadline_ns <= context.now_ns) {
                self.reset_connection(context, fetcher_index, "a fetch timed out".into());
            } else if let Err(error) = fetcher.connection.flush(&mut context.io) {
                self.reset_connection(context, fetcher_index, error.to_string());
            }
        }
        self.is_prefetch_sent = !self.unverified_records.is_empty();
        match (self.is_prefetch_sent, self.has_idle_positions) {
            (true, _) => 0,
            (_, true) => self.paused_until_ns,
            _ => u64::MAX,
        }
    }

    fn verify_pending_records(&mut self, context: &mut WorkerContext<'_>) {
        for FetchedRecords { position_index, fetch_offset, abort_filter, record_bytes } in
            self.unverified_records.drain(..)
        {
            let position = &mut self.positions[position_index];
            position.verifier.verify_batches(
                context,
                fetch_offset,
                abort_filter,
                &record_bytes,
                &mut self.decompression_buffer,
            );
            if let Some(subscription) =
                context.shared_state.subscriptions.get(self.subscription_index)
            {
                subscription.consumed_offsets[position.partition as usize]
                    .store(position.fetch_offset, Ordering::Relaxed);
            }
        }
    }

    /// Queues a Fetch request to the broker at `node_index` for its partitions with no fetch in
    /// flight. Does nothing if the broker already has a fetch in flight.
    fn enqueue_fetch(&mut self, context: &WorkerContext<'_>, node_index: usize) {
        let cell = context.shared_state.cell;
        let leader_node = &context.routes.leader_nodes[node_index];
        let existing_fetcher_index = self
            .fetchers
            .iter()
            .position(|fetcher| fetcher.connection.endpoint == leader_node.endpoint);
        let fetcher_index = existing_fetcher_index.unwrap_or(self.fetchers.len());
        if existing_fetcher_index.is_none() {
            let connection = BrokerConnection::new(
                leader_node.endpoint.clone(),
                self.client_index,
                fetcher_index,
                RECEIVE_BUFFER_BYTES,
            );
            self.fetchers.push(Fetcher {
                connection,
                in_flight_fetch: None,
                session_id: 0,
                session_epoch: 0,
                changed_position_indexes: Vec::new(),
            });
        }
        if self.fetchers[fetcher_index].in_flight_fetch.is_some() {
            return;
        }
        if self.fetchers[fetcher_index].session_epoch == 0 {
            self.assign_positions(context, node_index, fetcher_index);
            if self.fetchers[fetcher_index].changed_position_indexes.is_empty() {
                return;
            }
        }
        let fetcher = &mut self.fetchers[fetcher_index];
        let partitions = Vec::from_iter(fetcher.changed_position_indexes.drain(..).map(|index| {
            FetchPartition::default()
                .with_partition(self.positions[index].partition as i32)
                .with_fetch_offset(self.positions[index].fetch_offset)
                .with_partition_max_bytes(cell.consumer.partition_fetch_bytes)
        }));
        let topic = FetchTopic::default().with_topic(
            StrBytes::from_string(
                context.shared_state.topics.topic_names[self.topic_index].clone(),
            )
            .into(),
        );
        let mut request = FetchRequest::default()
            .with_max_wait_ms(cell.consumer.fetch_max_wait.as_millis() as i32)
            .with_min_bytes(cell.consumer.fetch_min_bytes)
            .with_isolation_level(cell.producer.transactions.is_some().into())
            .with_max_bytes(cell.consumer.fetch_max_bytes);
        request.topics.extend((!partitions.is_empty()).then(|| topic.with_partitions(partitions)));
        if leader_node.fetch_version >= SESSIONS_MIN_VERSION {
            (request.session_id, request.session_epoch) =
                (fetcher.session_id, fetcher.session_epoch);
        }
        let frame = encode_request(&request, leader_node.fetch_version, 0, &cell.client_id);
        let deadline_ns =
            context.now_ns + to_nanos(cell.producer.request_timeout + cell.consumer.fetch_max_wait);
        self.fetchers[fetcher_index]
            .connection
            .send_queue
            .push(frame.expect("every supported Fetch version has these fields"));
        self.fetchers[fetcher_index].in_flight_fetch =
            Some(InFlightFetch { version: leader_node.fetch_version, deadline_ns });
    }

    /// Prepares a full fetch of the unassigned and unfinished partitions that `node_index` leads.
    fn assign_positions(
        &mut self,
        context: &WorkerContext<'_>,
        node_index: usize,
        fetcher_index: usize,
    ) {
        let end_offsets = context.shared_state.end_offsets.get();
        for index in
            (self.first_position_index..self.positions.len()).chain(0..self.first_position_index)
        {
            let position = &mut self.positions[index];
            let is_at_end = end_offsets.is_some_and(|end_offsets| {
                position.fetch_offset >= end_offsets[position.verifier.global_partition_index]
            });
            if context.routes.leader_indexes[position.verifier.global_partition_index] == node_index
                && position.fetcher_index.is_none()
                && !is_at_end
            {
                position.fetcher_index = Some(fetcher_index);
                self.unassigned_position_count -= 1;
                self.fetchers[fetcher_index].changed_position_indexes.push(index);
            }
        }
    }

    pub(crate) fn handle_completion(
        &mut self,
        context: &mut WorkerContext<'_>,
        completion: Completion,
    ) {
        let fetcher_index = CompletionToken::from_u64(completion.token).connection_index;
        if let Err(error) = self.fetchers[fetcher_index].connection.handle_completion(completion) {
            return self.reset_connection(context, fetcher_index, error.to_string());
        }
        while let Some(frame) = self.fetchers[fetcher_index].connection.take_frame() {
            let version = self.fetchers[fetcher_index].in_flight_fetch.map(|fetch| fetch.version);
            match version.map(|version| decode_response::<FetchResponse>(frame.freeze(), version)) {
                Some(Ok((_, response))) => {
                    self.handle_fetch_response(context, fetcher_index, response)
                }
                _ => {
                    return self.reset_connection(
                        context,
                        fetcher_index,
                        "malformed or unexpected Fetch response".into(),
                    );
                }
            }
        }
    }

    fn handle_fetch_response(
        &mut self,
        context: &mut WorkerContext<'_>,
        fetcher_index: usize,
        response: FetchResponse,
    ) {
        self.verify_pending_records(context);
        self.is_prefetch_sent = false;
        context.stats.window_fetch_count += u64::from(context.window_ns.contains(&context.now_ns));
        self.handle_error_code(context, response.error_code);
        let mut can_reuse_session = response.error_code == 0 && response.session_id != 0;
        for partition in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            self.handle_error_code(context, partition.error_code);
            can_reuse_session &= partition.error_code == 0;
            let partition_index = partition.partition_index as u32;
            let Ok(position_index) = self
                .positions
                .binary_search_by_key(&partition_index, |position| position.partition)
            else {
                continue;
            };
            let fetch_offset = self.positions[position_index].fetch_offset;
            let bytes = partition.records.unwrap_or_default();
            if let Some((last_header, _)) = iter_batches(&bytes)
                .last()
                .filter(|(last_header, _)| last_header.end_offset().0 > fetch_offset)
            {
                self.positions[position_index].fetch_offset = last_header.end_offset().0;
                self.fetchers[fetcher_index].changed_position_indexes.push(position_index);
                self.first_position_index = position_index + 1;
                self.stalled_since_ns = None;
            }
            if !bytes.is_empty() {
                let abort_filter =
                    AbortFilter::new(partition.aborted_transactions.unwrap_or_default());
                self.unverified_records.push(FetchedRecords {
                    position_index,
                    fetch_offset,
                    abort_filter,
                    record_bytes: bytes,
                });
            }
        }
        self.clear_in_flight_fetch(fetcher_index);
        let fetcher = &mut self.fetchers[fetcher_index];
        fetcher.session_id = response.session_id;
        fetcher.session_epoch = fetcher.session_epoch.checked_add(1).unwrap_or(1);
        if !can_reuse_session {
            self.release_positions(fetcher_index);
        }
        if self.unverified_records.iter().map(|records| records.record_bytes.len()).sum::<usize>()
            < PREFETCH_THRESHOLD_BYTES
        {
            self.verify_pending_records(context);
        }
    }

    fn handle_error_code(&mut self, context: &mut WorkerContext<'_>, error_code: i16) {
        match ResponseError::try_from_code(error_code) {
            None
            | Some(
                ResponseError::FetchSessionIdNotFound | ResponseError::InvalidFetchSessionEpoch,
            ) => {}
            Some(error) if error.is_retriable() => self.start_backoff(context, error.to_string()),
            Some(error) => {
                self.record_failure(context, format!("the broker rejected a fetch: {error}"))
            }
        }
    }

    fn clear_in_flight_fetch(&mut self, fetcher_index: usize) {
        self.fetchers[fetcher_index].in_flight_fetch = None;
        self.has_idle_positions = true;
    }

    /// Releases the partitions of each idle fetcher whose set of partitions may have to change.
    fn release_outdated_sessions(&mut self, context: &WorkerContext<'_>) {
        let needs_full_fetches =
            self.unassigned_position_count > 0 || context.shared_state.end_offsets.get().is_some();
        for fetcher_index in 0..self.fetchers.len() {
            let fetcher = &self.fetchers[fetcher_index];
            let is_leader = (context.routes.leader_nodes.iter())
                .any(|leader_node| leader_node.endpoint == fetcher.connection.endpoint);
            if fetcher.in_flight_fetch.is_none()
                && fetcher.session_epoch != 0
                && (needs_full_fetches || !is_leader)
            {
                self.release_positions(fetcher_index);
            }
        }
    }

    /// Unassigns the partitions of the fetcher at `fetcher_index`, so that its next fetch is full.
    fn release_positions(&mut self, fetcher_index: usize) {
        self.fetchers[fetcher_index].session_epoch = 0;
        self.fetchers[fetcher_index].changed_position_indexes.clear();
        for position in &mut self.positions {
            let released_index = position.fetcher_index.take_if(|index| *index == fetcher_index);
            self.unassigned_position_count += usize::from(released_index.is_some());
        }
    }

    fn reset_connection(
        &mut self,
        context: &WorkerContext<'_>,
        fetcher_index: usize,
        reason: String,
    ) {
        self.fetchers[fetcher_index].connection.reset();
        self.clear_in_flight_fetch(fetcher_index);
        self.release_positions(fetcher_index);
        self.start_backoff(
            context,
            format!("{}: {reason}", self.fetchers[fetcher_index].connection.endpoint.address),
        );
    }

    fn start_backoff(&mut self, context: &WorkerContext<'_>, reason: String) {
        self.paused_until_ns =
            context.now_ns + to_nanos(context.shared_state.cell.producer.retry_backoff);
        self.last_error_message = reason;
        context.request_route_refresh();
    }

    fn record_failure(&mut self, context: &mut WorkerContext<'_>, error_message: String) {
        self.has_failed = true;
        context.stats.record_error(error_message);
    }
}
