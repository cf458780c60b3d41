//! The transaction simulation: one node, its producers and consumers, and a network that carries
//! client requests and the messages between the node's cores.

use std::collections::BTreeMap;
use std::time::Duration;

use uringlog_cluster::transactions::{self, MarkerRequest, TxnResponse};
use uringlog_cluster::{
    CoordinatorConfig, CoordinatorMessage, CoordinatorOutput, CoordinatorResponse, TxnMessage,
    TxnWrite, TxnWritePayload, groups,
};
use uringlog_io::simulated::{CrashKind, FaultConfig, SimulatedDisk};
use uringlog_storage::raw::FetchIsolation;
use uringlog_storage::raw::*;
use uringlog_storage::{Ack, Error, Offset};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestGroup;

use crate::checker::{AtomicityChecker, Violation, parse_committed_records};
use crate::network::SimulatedNetwork;
use crate::node::{Node, get_partition_id, list_partitions};
use crate::producer::{
    Producer, ProducerRequest, ProducerResult, ProducerStep, TRANSACTION_TIMEOUT_MS,
    TRANSACTIONAL_IDS, get_group_partition,
};

const STEP_DURATION: Duration = Duration::from_millis(4);
const BLOCKING_REQUEST_ID: u64 = u64::MAX;

/// A transaction bug that `AtomicityChecker` must detect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InjectedBug {
    /// A fetch response omits its first aborted transaction.
    IncompleteAbortList,
    /// Partition 1 of topic "plain" acknowledges one append in 20 without storing it.
    DroppedRecords,
    /// The coordinators append their records with `Ack::Written` instead of `Ack::Durable`.
    UnsyncedCoordinatorRecords,
    /// Partition 1 of topic "plain" acknowledges transaction markers without storing them.
    DroppedMarkers,
    /// Batches from producers without KIP-890 bypass the verification guard.
    NoVerification,
}

#[derive(Clone)]
enum Packet {
    Request(ProducerRequest),
    Response(u64, ProducerResult),
    TxnMessage(PartitionId, TxnMessage),
}

#[derive(Debug)]
enum BlockingResponse {
    Storage(Result<ShardResponse, Error>),
    Coordinator(CoordinatorResponse),
}

pub(crate) struct Simulation {
    rng: fastrand::Rng,
    injected_bug: Option<InjectedBug>,
    /// Whether the disk completes all in-flight operations at each step, in order.
    is_disk_in_order: bool,
    disk: SimulatedDisk,
    settings: Vec<(&'static str, &'static str)>,
    pub(crate) coordinator_config: CoordinatorConfig,
    node: Option<Node>,
    pub(crate) now: ClockReading,
    network: SimulatedNetwork<Packet>,
    producers: Vec<Producer>,
    pub(crate) checker: AtomicityChecker,
    last_allocated_id: u64,
    /// The response to the request with `BLOCKING_REQUEST_ID`.
    blocking_response: Option<BlockingResponse>,
}

impl Simulation {
    pub(crate) fn new(seed: u64, injected_bug: Option<InjectedBug>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let format_bool = |value| if value { "true" } else { "false" };

        let settings = vec![
            ("sync.before.ack", format_bool(rng.bool())),
            ("journal.enable", format_bool(rng.bool())),
        ];
        Self {
            is_disk_in_order: rng.u8(..3) > 0,
            rng,
            injected_bug,
            disk: SimulatedDisk::new(seed),
            settings,
            coordinator_config: CoordinatorConfig::default(),
            node: None,
            now: ClockReading { monotonic: Duration::ZERO, unix_ms: 1_700_000_000_000 },
            network: SimulatedNetwork::new(!seed),
            producers: Vec::new(),
            checker: AtomicityChecker::default(),
            last_allocated_id: 0,
            blocking_response: None,
        }
    }

    /// Runs the random workload across five crashes and checks atomicity. Returns the numbers of
    /// committed and of uncommitted transactions.
    pub(crate) fn run_to_completion(&mut self) -> Result<(usize, usize), Violation> {
        for _ in 0..5 {
            self.restart_node();
            self.network.fault_probability = [0.0, 0.01, 0.08][self.rng.usize(..3)];
            let fault_probability = if self.rng.u8(..6) == 0 { 0.002 } else { 0.0 };
            self.disk.set_faults(FaultConfig {
                write_error_probability: fault_probability,
                sync_error_probability: fault_probability,
                open_error_probability: 10.0 * fault_probability,
                ..self.get_base_faults()
            });
            for _ in 0..self.rng.u32(..1200) {
                self.run_random_action()?;
            }
        }
        self.restart_node();
        self.producers.clear();
        // Delayed requests are still delivered, so any transaction that they open must expire after
        // `TRANSACTION_TIMEOUT_MS`.
        self.network.fault_probability = 0.0;
        self.run_for_duration(Duration::from_millis(6000 + TRANSACTION_TIMEOUT_MS as u64));
        let can_evict = self.coordinator_config.transactions.id_count_max < TRANSACTIONAL_IDS.len();
        assert!(can_evict || self.checker.evicted_request_count == 0);
        let mut logs = BTreeMap::new();
        let mut group_offsets = BTreeMap::new();
        for id in list_partitions() {
            let formatted_end_offsets =
                [OffsetQuery::Latest, OffsetQuery::LastStable].map(|query| {
                    format!("{:?}", self.call_storage(id, ShardRequest::FindOffset(query)))
                });
            (formatted_end_offsets[0] == formatted_end_offsets[1])
                .then_some(())
                .ok_or(Violation::StalledLastStableOffset(id))?;
        }
        for id in list_partitions().take(4) {
            logs.insert(id, self.read_committed(id, 0, usize::MAX)?);
        }
        for id in TRANSACTIONAL_IDS {
            group_offsets.extend(
                self.fetch_group_offset(id)?.map(|transaction_index| (id, transaction_index)),
            );
        }
        self.checker.check_atomicity(&logs, &group_offsets).map(|committed_count| {
            (committed_count, self.checker.transactions.len() - committed_count)
        })
    }

    fn get_base_faults(&self) -> FaultConfig {
        FaultConfig { completes_in_order: self.is_disk_in_order, ..FaultConfig::default() }
    }

    pub(crate) fn restart_node(&mut self) {
        if self.node.take().is_some() {
            self.disk.simulate_crash(if self.rng.u8(..4) == 0 {
                CrashKind::Process
            } else {
                CrashKind::PowerLoss
            });
            // If the process was killed before it recorded a failed sync, recovery reports the lost
            // pages as corruption until a reboot. The storage tests in `corrupt_tail` cover
            // unrecorded sync failures.
            if !self.disk.take_failed_sync_paths().is_empty() {
                self.disk.simulate_crash(CrashKind::PowerLoss);
            }
        }
        self.disk.set_faults(self.get_base_faults());
        self.network.retain(|packet| !matches!(packet, Packet::TxnMessage(..)));
        let seed = self.rng.u64(..u64::MAX / 2);
        self.node = Some(
            Node::start(
                &self.disk,
                self.now,
                seed,
                self.coordinator_config.clone(),
                &self.settings,
            )
            .unwrap(),
        );
    }

    fn node_mut(&mut self) -> &mut Node {
        self.node.as_mut().expect("restart must be called before the node is used")
    }

    /// At random, starts or kills a producer, abandons a transaction, or reads committed records or
    /// offsets. Then runs one event loop iteration.
    fn run_random_action(&mut self) -> Result<(), Violation> {
        self.producers.retain(|producer| !producer.is_fenced);
        let id = TRANSACTIONAL_IDS[self.rng.usize(..TRANSACTIONAL_IDS.len())];
        let producer_index = self.rng.usize(..self.producers.len().max(1));
        let is_running = self.producers.iter().any(|producer| producer.transactional_id == id);
        let uses_kip_890 = self.rng.bool();
        match self.rng.u32(..1000) {
            _ if !is_running => self.producers.push(Producer::new(id, uses_kip_890)),
            0 => self.producers.push(Producer::new(id, uses_kip_890)),
            1 => drop(self.producers.swap_remove(producer_index)),
            2..8 => self.producers[producer_index].abandon_transaction(),
            8..12 => drop(self.fetch_group_offset(id)?),
            12..18 => {
                let id =
                    get_partition_id(["plain", "keyed"][self.rng.usize(..2)], self.rng.u32(..2));
                let start_offset = self.rng.i64(0..100);
                self.read_committed(id, start_offset, 3)?;
            }
            _ => {}
        }
        self.run_iteration();
        Ok(())
    }

    pub(crate) fn run_for_duration(&mut self, duration: Duration) {
        let deadline = self.now.monotonic + duration;
        while self.now.monotonic < deadline || !self.node_mut().is_idle() {
            let idle_duration = if self.node_mut().is_idle() {
                (duration / 100).min(deadline - self.now.monotonic)
            } else {
                Duration::ZERO
            };
            self.advance_clock(idle_duration);
            self.run_iteration();
        }
    }

    fn advance_clock(&mut self, duration: Duration) {
        self.now = ClockReading {
            monotonic: self.now.monotonic + duration,
            unix_ms: self.now.unix_ms + duration.as_millis() as i64,
        };
        self.node_mut().now = self.now;
    }

    fn run_iteration(&mut self) {
        self.advance_clock(STEP_DURATION);
        let now = self.now.monotonic;
        for producer in &mut self.producers {
            self.last_allocated_id += 1;
            if let Some(request) =
                producer.poll_request(now, self.last_allocated_id, &mut self.rng, &mut self.checker)
            {
                self.network.send(now, Packet::Request(request));
            }
        }
        while let Some(packet) = self.network.receive(now) {
            self.deliver_packet(packet);
        }
        for output in
            self.node_mut().run_iteration().expect("polling the simulated disk must not fail")
        {
            self.handle_output(output);
        }
        for (request_id, response) in std::mem::take(&mut self.node_mut().responses) {
            match response {
                response if request_id == BLOCKING_REQUEST_ID => {
                    self.blocking_response = Some(BlockingResponse::Storage(response))
                }
                response => self.network.send(
                    now,
                    Packet::Response(
                        request_id,
                        response.map(|_| None).map_err(convert_storage_error),
                    ),
                ),
            }
        }
    }

    fn deliver_packet(&mut self, packet: Packet) {
        let find_requester = |request_id| {
            self.producers.iter().position(|producer| {
                producer
                    .in_flight_request
                    .is_some_and(|(in_flight_id, _)| in_flight_id == request_id)
            })
        };
        match packet {
            // Without KIP-890, a delayed EndTxn or TxnOffsetCommit is indistinguishable from a
            // request of the next transaction, so the simulation drops it.
            Packet::Request(ProducerRequest {
                uses_kip_890: false,
                step: ProducerStep::EndTxn(_) | ProducerStep::CommitOffsets,
                request_id,
                ..
            }) if find_requester(request_id).is_none() => {}
            Packet::Request(request) => match request.into_message(self.now.unix_ms) {
                (
                    id,
                    CoordinatorMessage::TxnWrite(TxnWrite {
                        request_id,
                        payload: TxnWritePayload::Batch(batch),
                        ..
                    }),
                ) if self.injected_bug == Some(InjectedBug::NoVerification)
                    && !request.uses_kip_890 =>
                {
                    self.node_mut().send_client_request(
                        request_id,
                        id,
                        ShardRequest::Append { batch, ack: Ack::Durable },
                    );
                }
                (id, message) => self.node_mut().send_message(id, message),
            },
            Packet::Response(request_id, result) => {
                if let Some(index) = find_requester(request_id) {
                    assert!(
                        self.injected_bug.is_some()
                            || result != Err(ResponseError::OutOfOrderSequenceNumber)
                    );
                    self.producers[index].handle_response(result, &mut self.checker);
                }
            }
            Packet::TxnMessage(
                destination,
                TxnMessage::WriteMarker(
                    source,
                    marker_request @ MarkerRequest {
                        action: transactions::MarkerAction::AppendMarker(_),
                        ..
                    },
                ),
            ) if self.injected_bug == Some(InjectedBug::DroppedMarkers)
                && destination == get_partition_id("plain", 1) =>
            {
                self.node_mut().send_message(
                    source,
                    CoordinatorMessage::Txn(TxnMessage::WriteMarkerAck(
                        destination,
                        marker_request,
                    )),
                );
            }
            Packet::TxnMessage(destination, txn_message) => {
                self.node_mut().send_message(destination, CoordinatorMessage::Txn(txn_message))
            }
        }
    }

    fn handle_output(&mut self, output: CoordinatorOutput<u64>) {
        let now = self.now.monotonic;
        match output {
            CoordinatorOutput::Respond(BLOCKING_REQUEST_ID, response) => {
                self.blocking_response = Some(BlockingResponse::Coordinator(response))
            }
            CoordinatorOutput::Respond(request_id, response) => self
                .network
                .send(now, Packet::Response(request_id, convert_coordinator_response(response))),
            CoordinatorOutput::SendTxnMessage(destination, txn_message) => {
                self.network.send(now, Packet::TxnMessage(destination, txn_message))
            }
            CoordinatorOutput::ForwardToStorage(request_id, id, _)
                if self.injected_bug == Some(InjectedBug::DroppedRecords)
                    && id == get_partition_id("plain", 1)
                    && request_id % 20 == 0 =>
            {
                self.network.send(now, Packet::Response(request_id, Ok(None)))
            }
            CoordinatorOutput::ForwardToStorage(request_id, id, request) => {
                self.node_mut().send_client_request(request_id, id, request)
            }
            CoordinatorOutput::StorageRequest(tag, id, mut request) => {
                if let (
                    ShardRequest::Append { ack, .. },
                    Some(InjectedBug::UnsyncedCoordinatorRecords),
                ) = (&mut request, self.injected_bug)
                {
                    *ack = Ack::Written;
                }
                self.node_mut().send_coordinator_request(tag, id, request);
            }
            CoordinatorOutput::AllocateProducerId(id) => {
                self.last_allocated_id += 1;
                let producer_id = ProducerId(self.last_allocated_id as i64);
                self.node_mut().send_message(id, CoordinatorMessage::ProducerId(producer_id));
            }
        }
    }

    fn wait_for_response(&mut self) -> BlockingResponse {
        let response = (0..100_000).find_map(|_| {
            self.run_iteration();
            self.blocking_response.take()
        });
        response.expect("no response to the blocking request within 100,000 iterations")
    }

    pub(crate) fn call_storage(
        &mut self,
        id: PartitionId,
        request: ShardRequest,
    ) -> Result<ShardResponse, Error> {
        self.node_mut().send_client_request(BLOCKING_REQUEST_ID, id, request);
        match self.wait_for_response() {
            BlockingResponse::Storage(response) => response,
            unexpected_response => {
                panic!("expected a storage response, got {unexpected_response:?}")
            }
        }
    }

    /// Sends `request` directly to the node, bypassing the network, and waits for its result.
    pub(crate) fn call_coordinator(&mut self, request: ProducerRequest) -> ProducerResult {
        let (id, message) = ProducerRequest { request_id: BLOCKING_REQUEST_ID, ..request }
            .into_message(self.now.unix_ms);
        self.node_mut().send_message(id, message);
        match self.wait_for_response() {
            BlockingResponse::Storage(response) => {
                response.map(|_| None).map_err(convert_storage_error)
            }
            BlockingResponse::Coordinator(response) => convert_coordinator_response(response),
        }
    }

    /// Fetches partition `id` up to `fetch_count` times from `fetch_offset`, and returns the
    /// transaction index of each committed record.
    pub(crate) fn read_committed(
        &mut self,
        id: PartitionId,
        mut fetch_offset: i64,
        fetch_count: usize,
    ) -> Result<Vec<usize>, Violation> {
        let mut transaction_indexes = Vec::new();
        for _ in 0..fetch_count {
            let read_request = ReadRequest {
                offset: Offset(fetch_offset),
                start_position: None,
                max_bytes: self.rng.usize(..900),
                allows_seek: true,
                isolation: FetchIsolation::LastStable,
                wait_condition: None,
            };
            let Ok(ShardResponse::Read(read_result)) =
                self.call_storage(id, ShardRequest::Read(read_request))
            else {
                break;
            };
            let ReadResult {
                records: ReadRecords::Slice { slice, .. }, aborted_transactions, ..
            } = *read_result
            else {
                break;
            };
            let Ok(ShardResponse::SliceLoaded(bytes)) =
                self.call_storage(id, ShardRequest::LoadSlice(slice))
            else {
                break;
            };
            let skipped_transaction_count =
                usize::from(self.injected_bug == Some(InjectedBug::IncompleteAbortList))
                    .min(aborted_transactions.len());
            let (fetched_indexes, end_offset) = parse_committed_records(
                &bytes,
                fetch_offset,
                &aborted_transactions[skipped_transaction_count..],
            );
            fetched_indexes
                .iter()
                .try_for_each(|transaction_index| self.checker.record_read(*transaction_index))?;
            transaction_indexes.extend(fetched_indexes);
            fetch_offset = end_offset;
        }
        Ok(transaction_indexes)
    }

    /// Returns the transaction index stored as the committed offset of group `id`, or `None` if the
    /// offset is missing or has a pending transactional commit.
    fn fetch_group_offset(&mut self, id: &'static str) -> Result<Option<usize>, Violation> {
        let group_request = OffsetFetchRequestGroup::default()
            .with_group_id(uringlog_wire::messages::GroupId(id.into()))
            .with_topics(None);
        let envelope = groups::GroupEnvelope {
            client: Default::default(),
            version: 8,
            request: groups::GroupRequest::FetchOffsets(group_request, true),
        };
        self.node_mut().send_message(
            get_group_partition(id),
            CoordinatorMessage::Group(BLOCKING_REQUEST_ID, envelope),
        );
        let BlockingResponse::Coordinator(CoordinatorResponse::Group(result)) =
            self.wait_for_response()
        else {
            return Ok(None);
        };
        let Ok(groups::GroupResponse::Fetch(topics)) = *result else { panic!("{result:?}") };
        let transaction_index = topics
            .first()
            .and_then(|topic| usize::try_from(topic.partitions[0].committed_offset).ok());
        transaction_index
            .map_or(Ok(()), |transaction_index| self.checker.record_read(transaction_index))
            .map(|()| transaction_index)
    }
}

fn convert_coordinator_response(response: CoordinatorResponse) -> ProducerResult {
    match response {
        CoordinatorResponse::Rejected(error_code) => Err(error_code),
        CoordinatorResponse::Transaction(TxnResponse::Producer(identity)) => Ok(Some(identity)),
        _ => Ok(None),
    }
}

fn convert_storage_error(error: Error) -> ResponseError {
    match error {
        Error::StaleProducerEpoch(_) => ResponseError::InvalidProducerEpoch,
        Error::OutOfOrderSequence { .. } => ResponseError::OutOfOrderSequenceNumber,
        _ => ResponseError::KafkaStorageError,
    }
}
