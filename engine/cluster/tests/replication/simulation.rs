//! The replication simulation: a cluster, its clients and a virtual clock.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use uringlog_cluster::controller::{
    BrokerHeartbeat, Controller, ControllerConfig, MetadataDelta, ReplicaPlacer,
    build_topic_records, plan_reassignment,
};
use uringlog_cluster::image::{Incarnation, MetadataBatch, MetadataImage, NodeId};
use uringlog_cluster::replicas::{PeerConnectionId, ReplicationFrame, ReplicationOutput};
use uringlog_io::FileSlice;
use uringlog_io::simulated::{CrashKind, SimulatedDisk};
use uringlog_storage::Error;
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{
    ClockReading, PartitionId, ReplicaPosition, ShardRequest, ShardResponse, TopicId, TopicRecord,
};
use uuid::Uuid;

use crate::backup::DirectoryBackup;
use crate::checker::{InvariantViolation, ReplicaChecker};
use crate::clients::OpenTransactions;
use crate::connections::{ConnectionEvent, SimulatedConnections};
use crate::injected_bugs::InjectedBug;
use crate::network::SimulatedNetwork;
use crate::node::{NodeProcess, Requester};

/// The name of the topic that receives only acks=all appends and DeleteRecords requests.
pub(crate) const ACKS_ALL_TOPIC: &str = "strict";
/// The name of the compacted topic, which receives both acks=all and acks=1 appends.
pub(crate) const COMPACTED_TOPIC: &str = "keyed";
const TOPICS: [(&str, u32); 2] = [(ACKS_ALL_TOPIC, 2), (COMPACTED_TOPIC, 1)];
const STEP_DURATION: Duration = Duration::from_millis(20);
/// A duration in milliseconds that exceeds the virtual time of any simulation run.
const INFINITE_DURATION_MS: i64 = 1_000_000;
/// The virtual time at which fault injection stops.
const FAULT_PHASE_END: Duration = Duration::from_secs(20);
/// The virtual time by which the cluster must have converged.
const CONVERGENCE_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) fn get_topic_name(id: PartitionId) -> &'static str {
    TOPICS[id.topic.0.as_u128() as usize].0
}

/// Event counts of one simulation run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RunStatistics {
    pub(crate) acknowledged_record_count: usize,
    pub(crate) epoch_count: usize,
    pub(crate) restore_count: usize,
    /// The number of follower logs that were reset because the follower had not replicated a
    /// tombstone or marker before it expired.
    pub(crate) log_reset_count: usize,
}

pub(crate) struct SimulatedNode {
    pub(crate) id: NodeId,
    pub(crate) incarnation: Incarnation,
    /// The last incarnation that has run on `disk`.
    pub(crate) stored_incarnation: Option<Incarnation>,
    pub(crate) disk: SimulatedDisk,
    pub(crate) backup: Option<DirectoryBackup>,
    pub(crate) process: Option<NodeProcess>,
    /// The virtual time until which the node process is stopped or paused.
    pub(crate) resume_time: Duration,
    pub(crate) has_disk_faults: bool,
    /// Whether `disk` has lost synced data and the controller has not yet registered the node's
    /// restart.
    pub(crate) has_unreported_loss: bool,
}

impl SimulatedNode {
    fn process_mut(&mut self) -> &mut NodeProcess {
        self.process.as_mut().expect("the node must be running")
    }
}

pub(crate) struct Simulation {
    pub(crate) rng: fastrand::Rng,
    pub(crate) now: ClockReading,
    injected_bug: Option<InjectedBug>,
    /// Whether injected crashes include power loss. If true, `has_synced_acks` is also true.
    pub(crate) has_power_loss: bool,
    pub(crate) has_synced_acks: bool,
    /// The mean number of simulation steps between injected faults.
    fault_interval_steps: u8,
    delete_retention_ms: i64,
    /// Whether `retention.bytes` and `retention.ms` are enabled on every topic.
    has_retention: bool,
    /// The number of timestamp kinds that producers choose from, in this order: producer clock,
    /// random past, random future, and -1.
    pub(crate) timestamp_kind_count: u8,
    /// The offset of the producers' clock from the nodes' clock, in milliseconds.
    pub(crate) timestamp_skew_ms: i64,
    pub(crate) transactions: OpenTransactions,
    pub(crate) statistics: RunStatistics,
    pub(crate) simulated_nodes: Vec<SimulatedNode>,
    pub(crate) connections: SimulatedConnections,
    /// The end time of each network partition, keyed by (node, peer). A peer of `None` is the
    /// controller.
    pub(crate) network_partitions: BTreeMap<(NodeId, Option<NodeId>), Duration>,
    heartbeats: SimulatedNetwork<BrokerHeartbeat>,
    pub(crate) controller: Controller,
    pub(crate) quorum_recovery_time: Duration,
    pub(crate) image: MetadataImage,
    metadata_log: Vec<MetadataBatch>,
    pub(crate) pending_batch: Option<MetadataBatch>,
    pub(crate) reassignments: Vec<(PartitionId, Option<Vec<NodeId>>)>,
    pub(crate) checker: ReplicaChecker,
    pub(crate) config: LogConfig,
}

impl Simulation {
    pub(crate) fn new(seed: u64, injected_bug: Option<InjectedBug>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let simulated_nodes = (1..=rng.i32(3..=4)).map(|id| SimulatedNode {
            id: NodeId(id),
            incarnation: Incarnation { directory_id: 0, start_number: 0 },
            stored_incarnation: None,
            disk: SimulatedDisk::new(rng.u64(..)),
            backup: None,
            process: None,
            resume_time: Duration::ZERO,
            has_disk_faults: false,
            has_unreported_loss: false,
        });
        let simulated_nodes = simulated_nodes.collect();
        let mut heartbeats = SimulatedNetwork::new(seed);
        let has_power_loss = rng.u8(..4) > 0;
        heartbeats.fault_probability = rng.f64() * 0.1;
        Self {
            has_synced_acks: has_power_loss || rng.bool(),
            fault_interval_steps: rng.choice([40, 40, 120]).unwrap(),
            delete_retention_ms: rng.choice([0, 500, 3000, INFINITE_DURATION_MS]).unwrap(),
            has_retention: rng.u8(..4) == 0,
            timestamp_kind_count: rng.u8(1..=4),
            timestamp_skew_ms: rng.choice([0, 60_000, -INFINITE_DURATION_MS * 2]).unwrap(),
            transactions: OpenTransactions::new(),
            statistics: RunStatistics::default(),
            now: ClockReading { monotonic: Duration::ZERO, unix_ms: 1 << 40 },
            controller: Controller::new(ControllerConfig::default(), Duration::ZERO),
            config: LogConfig::new([]).unwrap(),
            rng,
            injected_bug,
            has_power_loss,
            simulated_nodes,
            connections: Default::default(),
            network_partitions: Default::default(),
            heartbeats,
            quorum_recovery_time: Default::default(),
            image: Default::default(),
            metadata_log: Default::default(),
            pending_batch: Default::default(),
            reassignments: Default::default(),
            checker: Default::default(),
        }
    }

    pub(crate) fn run_to_completion(mut self) -> Result<RunStatistics, InvariantViolation> {
        while self.now.monotonic < FAULT_PHASE_END {
            if self.rng.u8(..self.fault_interval_steps) == 0 && !self.image.topics.is_empty() {
                self.inject_random_fault();
            }
            self.run_iteration()?;
            self.send_client_request();
        }
        self.heartbeats.fault_probability = 0.0;
        self.heartbeats.retain(|_| false);
        for index in 0..self.simulated_nodes.len() {
            if self.simulated_nodes[index].has_disk_faults {
                self.crash_node(index, CrashKind::Process);
            }
        }
        while !self.has_converged() {
            if self.now.monotonic > CONVERGENCE_DEADLINE {
                let partition_states = self.image.iter_partitions().map(|(id, state)| {
                    format!(
                        "{state:?} at {:?}",
                        self.get_replica_positions(id)
                            .iter()
                            .map(|(_, position)| *position)
                            .collect::<Vec<_>>()
                    )
                });
                return Err(InvariantViolation::NoConvergence(
                    Vec::from_iter(partition_states).join("\n"),
                ));
            }
            self.run_iteration()?;
            self.end_transaction();
        }
        for id in Vec::from_iter(self.image.iter_partitions().map(|(id, _)| id)) {
            self.check_partition(id)?;
        }
        Ok(RunStatistics {
            acknowledged_record_count: self.checker.acknowledged_records.len(),
            epoch_count: self
                .image
                .iter_partitions()
                .map(|(_, state)| state.leader_epoch.0 as usize)
                .sum(),
            ..self.statistics
        })
    }

    /// Checks the log start offset and committed records of each replica of partition `id`. The
    /// replicas must have converged.
    fn check_partition(&mut self, id: PartitionId) -> Result<(), InvariantViolation> {
        let log_starts = Vec::from_iter(
            self.get_replica_positions(id)
                .iter()
                .map(|(_, position)| position.leader_offsets.log_start_offset),
        );
        let acknowledged_log_start = self.checker.acknowledged_log_starts.get(&id);
        if let Some(log_start) =
            log_starts.iter().find(|log_start| Some(*log_start) < acknowledged_log_start)
        {
            return Err(InvariantViolation::LogStartRegression(id, *log_start));
        }
        let max_log_start = log_starts.into_iter().max().unwrap();
        let requested_log_start =
            self.checker.requested_log_starts.get(&id).copied().unwrap_or_default();
        if max_log_start > requested_log_start && !self.has_retention {
            return Err(InvariantViolation::LostRecord(id, requested_log_start.0));
        }
        let processes =
            self.simulated_nodes.iter_mut().flat_map(|simulated_node| &mut simulated_node.process);
        let replica_processes =
            processes.filter(|process| process.shard.get_replica_position(id).is_ok());
        let logs = Vec::from_iter(
            replica_processes.map(|process| process.read_committed(self.now, id, max_log_start)),
        );
        self.checker.check_final_logs(id, max_log_start, &logs)
    }

    pub(crate) fn get_replica_positions(
        &self,
        id: PartitionId,
    ) -> Vec<(&SimulatedDisk, ReplicaPosition)> {
        self.simulated_nodes
            .iter()
            .filter_map(|simulated_node| {
                Some((
                    &simulated_node.disk,
                    simulated_node.process.as_ref()?.shard.get_replica_position(id).ok()?,
                ))
            })
            .collect()
    }

    fn has_converged(&self) -> bool {
        self.is_fully_replicated()
            && self.transactions.is_empty()
            && self
                .simulated_nodes
                .iter()
                .flat_map(|simulated_node| &simulated_node.process)
                .all(|process| process.shard.is_idle())
            && self.image.iter_partitions().all(|(id, state)| {
                let replica_positions = self.get_replica_positions(id);
                replica_positions.len() == state.replicas.len()
                    && replica_positions.iter().all(|(_, position)| {
                        (position.log_end_offset, position.high_watermark)
                            == (
                                replica_positions[0].1.log_end_offset,
                                replica_positions[0].1.log_end_offset,
                            )
                    })
            })
    }

    pub(crate) fn choose_partition(&mut self) -> PartitionId {
        let topic_index = self.rng.usize(..TOPICS.len());
        PartitionId {
            topic: TopicId(Uuid::from_u128(topic_index as u128)),
            index: self.rng.u32(..TOPICS[topic_index].1),
        }
    }

    fn run_iteration(&mut self) -> Result<(), InvariantViolation> {
        self.now.monotonic += STEP_DURATION;
        self.now.unix_ms += STEP_DURATION.as_millis() as i64;
        let now = self.now.monotonic;
        self.network_partitions.retain(|_, deadline| *deadline > now);
        self.run_controller();
        for index in 0..self.simulated_nodes.len() {
            self.run_node_lifecycle(index);
        }
        for _ in 0..self.rng.usize(1..40) {
            let mut is_busy = false;
            for index in 0..self.simulated_nodes.len() {
                is_busy |= self.run_node_iteration(index)?;
            }
            if !is_busy {
                break;
            }
        }
        let id = self.choose_partition();
        let simulated_node = &self.simulated_nodes[self.rng.usize(..self.simulated_nodes.len())];
        match simulated_node.process.as_ref().map(|process| process.shard.get_replica_position(id))
        {
            Some(Ok(position))
                if get_topic_name(id) == ACKS_ALL_TOPIC
                    && self.rng.u8(..4) == 0
                    && self.injected_bug != Some(InjectedBug::UnsyncedFollowers) =>
            {
                self.checker.check_replica(&simulated_node.disk, id, &position)
            }
            _ => Ok(()),
        }
    }

    fn run_controller(&mut self) {
        let now = self.now.monotonic;
        self.controller.handle_tick(now, now >= self.quorum_recovery_time);
        while let Some(heartbeat) = self.heartbeats.receive(now) {
            self.controller.handle_heartbeat(now, heartbeat);
        }
        if now < self.quorum_recovery_time || self.rng.u8(..3) == 0 {
            return;
        } else if let Some(batch) = self.pending_batch.take() {
            assert!(self.image.apply_batch(&batch));
            return self.metadata_log.push(batch);
        }
        let mut delta = MetadataDelta::new(self.image.clone().into());
        if self.image.topics.is_empty() && self.image.brokers.len() == self.simulated_nodes.len() {
            for (topic_index, (topic_name, partition_count)) in (0..).zip(TOPICS) {
                let topic_record = TopicRecord {
                    id: TopicId(Uuid::from_u128(topic_index)),
                    name: topic_name.into(),
                    partition_count,
                    initial_unclean_start_count: 0,
                    settings: self.build_topic_settings(topic_name),
                };
                let replicas =
                    ReplicaPlacer::new(delta.image(), 3).unwrap().assign_replicas(partition_count);
                delta.append_records(build_topic_records(topic_record, replicas));
            }
        }
        for (id, target_replicas) in self.reassignments.drain(..) {
            delta.append_records(
                plan_reassignment(delta.image(), id, target_replicas).unwrap_or_default(),
            );
        }
        self.controller.generate_records(now, &mut delta);
        self.pending_batch = delta.into_batch();
    }

    fn build_topic_settings(&self, topic_name: &str) -> BTreeMap<String, String> {
        let compacting_policy = if self.has_retention { "compact,delete" } else { "compact" };
        let settings = [
            (
                "cleanup.policy",
                if topic_name == COMPACTED_TOPIC { compacting_policy } else { "delete" },
            ),
            ("delete.retention.ms", &self.delete_retention_ms.to_string()),
            ("retention.bytes", if self.has_retention { "8000" } else { "-1" }),
            ("retention.ms", if self.has_retention { "10000" } else { "-1" }),
            ("index.interval.bytes", "100"),
            ("internal.segment.bytes", "2000"),
            ("min.cleanable.dirty.ratio", "0.1"),
            ("sync.before.ack", &self.has_synced_acks.to_string()),
            (
                "unclean.leader.election.enable",
                &(self.injected_bug == Some(InjectedBug::UncleanElections)).to_string(),
            ),
        ];
        settings.map(|(topic_name, value)| (topic_name.into(), value.into())).into()
    }

    fn start_node(&mut self, index: usize) {
        let simulated_node = &mut self.simulated_nodes[index];
        simulated_node.incarnation.start_number = self.now.monotonic.as_millis() as u64;
        simulated_node.has_disk_faults = false;
        let previous_incarnation =
            simulated_node.stored_incarnation.replace(simulated_node.incarnation);
        let mut process = NodeProcess::start(
            &simulated_node.disk,
            simulated_node.id,
            simulated_node.incarnation,
            previous_incarnation,
            self.now,
        )
        .unwrap();
        if let (Some(InjectedBug::UnverifiedDirectories), Some(broker)) =
            (self.injected_bug, self.image.brokers.get(&simulated_node.id))
        {
            process.heartbeat.previous_incarnation = Some(broker.registration.incarnation);
            process.heartbeat.registration.unclean_start_count =
                broker.registration.unclean_start_count;
        }
        simulated_node.process = Some(process);
    }

    /// Starts the node at `index` if it has no process. Otherwise applies new metadata batches,
    /// sends a heartbeat if one is due, and may complete a controlled shutdown.
    fn run_node_lifecycle(&mut self, index: usize) {
        let now = self.now.monotonic;
        let simulated_node = &mut self.simulated_nodes[index];
        if now < simulated_node.resume_time {
            return;
        }
        let Some(process) = &mut simulated_node.process else { return self.start_node(index) };
        simulated_node.has_unreported_loss &=
            !self.image.is_registered(simulated_node.id, simulated_node.incarnation);
        assert!(
            simulated_node.has_disk_faults
                || process.shard.get_scrub_counters().corrupt_range_count == 0,
            "node {} reports corruption that was not injected",
            simulated_node.id
        );
        if self.network_partitions.contains_key(&(simulated_node.id, None)) {
            return;
        }
        if (process.image.version as usize) < self.metadata_log.len() && self.rng.bool() {
            self.metadata_log[process.image.version as usize..]
                .iter()
                .take(self.rng.usize(1..30))
                .for_each(|batch| _ = process.image.apply_batch(batch));
            process.publish_image(now);
        }
        if now >= process.next_heartbeat_time {
            self.heartbeats.send(now, process.heartbeat.clone());
            process.heartbeat.reports = Vec::new();
            process.next_heartbeat_time = now + Duration::from_millis(200);
        }
        if process.heartbeat.is_shutting_down && self.rng.u8(..30) == 0 {
            if !simulated_node.has_disk_faults && self.rng.u8(..4) > 0 {
                process.stop_process_cleanly(self.now).unwrap();
            }
            self.crash_node(index, CrashKind::Process);
        }
    }

    /// Runs one event loop iteration of the node at `index`. Returns whether the node produced
    /// output or its shard is not idle.
    fn run_node_iteration(&mut self, index: usize) -> Result<bool, InvariantViolation> {
        let simulated_node = &self.simulated_nodes[index];
        if simulated_node.process.is_none() || self.now.monotonic < simulated_node.resume_time {
            return Ok(false);
        }
        let node = simulated_node.id;
        self.deliver_connection_events(index)?;
        let now = self.now;
        for (requester, response) in
            self.simulated_nodes[index].process_mut().run_iteration(now).unwrap()
        {
            self.handle_shard_response(node, requester, response);
        }
        let process = self.simulated_nodes[index].process_mut();
        let outputs = Vec::from_iter(process.replicas.drain_outputs());
        let is_busy = !outputs.is_empty() || !process.shard.is_idle();
        for output in outputs {
            match output {
                ReplicationOutput::SendFrame(connection, frame, slice) => {
                    self.send_frame(index, connection, frame, slice)
                }
                ReplicationOutput::SendReport(id, report) => {
                    self.simulated_nodes[index].process_mut().queue_report(id, report)
                }
            }
        }
        Ok(is_busy)
    }

    fn deliver_connection_events(&mut self, index: usize) -> Result<(), InvariantViolation> {
        let now = self.now.monotonic;
        let node = self.simulated_nodes[index].id;
        let process = self.simulated_nodes[index].process_mut();
        let can_reach = |peer| {
            !self.network_partitions.contains_key(&(node, Some(peer)))
                && !self.network_partitions.contains_key(&(peer, Some(node)))
        };
        while let Some((connection, event)) = self.connections.receive_event(node, now, can_reach) {
            match event {
                ConnectionEvent::Frame(_, frame, batches) => {
                    let can_tombstones_expire = self.delete_retention_ms != INFINITE_DURATION_MS
                        && get_topic_name(frame.partition) == COMPACTED_TOPIC;
                    self.statistics.log_reset_count += usize::from(self.checker.check_log_reset(
                        node,
                        &frame,
                        can_tombstones_expire,
                    )?);
                    process.replicas.handle_frame(
                        now,
                        &mut process.shard,
                        connection,
                        frame,
                        batches.unwrap(),
                    )
                }
                ConnectionEvent::Disconnect => {
                    process.replicas.handle_disconnect(now, &mut process.shard, connection)
                }
            }
        }
        Ok(())
    }

    fn handle_shard_response(
        &mut self,
        node: NodeId,
        requester: Requester,
        response: Result<ShardResponse, Error>,
    ) {
        let now = self.now.monotonic;
        match (requester, response) {
            (Requester::Producer(id, record), Ok(ShardResponse::Appended(append_result))) => {
                let record_position = (id, append_result.base_offset.0);
                self.checker.acknowledged_records.entry(record_position).or_insert(record);
                assert!(
                    self.injected_bug.is_some()
                        || self.checker.acknowledged_records[&record_position] == record,
                    "two different records were acknowledged at {record_position:?}"
                );
            }
            (Requester::Marker(id), Ok(_)) => {
                self.transactions.retain(|_, transaction| transaction.id != id)
            }
            (Requester::Trim(id, start_offset), Ok(_)) => {
                let acknowledged_log_start =
                    self.checker.acknowledged_log_starts.entry(id).or_default();
                *acknowledged_log_start = start_offset.max(*acknowledged_log_start);
            }
            (Requester::Connection(frame_id), Ok(ShardResponse::SliceLoaded(bytes))) => {
                self.connections.set_frame_batches(frame_id, bytes)
            }
            (Requester::Connection(_), _) => {
                self.connections.disconnect_nodes(|node_id, _| node_id == node, || now)
            }
            _ => {}
        }
    }

    fn send_frame(
        &mut self,
        index: usize,
        connection: PeerConnectionId,
        mut frame: ReplicationFrame,
        slice: Option<FileSlice>,
    ) {
        let now = self.now.monotonic;
        let node = self.simulated_nodes[index].id;
        self.checker.record_open_session(node, &frame);
        if let Some(injected_bug) = self.injected_bug {
            injected_bug.corrupt_frame(&mut frame.body);
        }
        let id = frame.partition;
        let delay_ms = if self.rng.u8(..50) == 0 { self.rng.u64(..500) } else { 0 };
        let arrival_time = now + Duration::from_millis(delay_ms);
        self.connections.send_frame(
            node,
            connection,
            arrival_time,
            frame,
            slice.is_none().then(Bytes::new),
        );
        if let Some(slice) = slice {
            let requester = Requester::Connection(self.connections.sent_frame_count);
            self.simulated_nodes[index].process_mut().shard.handle_request(
                requester,
                id,
                ShardRequest::LoadSlice(slice),
            );
        }
        if self.simulated_nodes[connection.node.0 as usize - 1].process.is_none() {
            self.connections
                .disconnect_nodes(|node_id, _| node_id == connection.node, || now + STEP_DURATION);
            self.connections.remove_node(connection.node);
        }
    }
}
