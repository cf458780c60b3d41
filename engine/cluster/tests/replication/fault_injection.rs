//! Injects faults and administrative operations. At most one node at a time loses synced data.

use std::time::Duration;

use uringlog_cluster::controller::{Controller, ControllerConfig};
use uringlog_cluster::image::BrokerState;
use uringlog_io::simulated::{CrashKind, FaultConfig, SimulatedDisk};

use crate::backup::DirectoryBackup;
use crate::simulation::Simulation;

impl Simulation {
    fn sample_deadline(&mut self, max_delay_ms: u64) -> Duration {
        self.now.monotonic + Duration::from_millis(self.rng.u64(..max_delay_ms))
    }

    pub(crate) fn crash_node(&mut self, index: usize, crash_kind: CrashKind) {
        let restart_time = self.sample_deadline(3000);
        let now = self.now.monotonic;
        let simulated_node = &mut self.simulated_nodes[index];
        simulated_node.disk.simulate_crash(crash_kind);
        simulated_node.process = None;
        simulated_node.resume_time = restart_time.max(simulated_node.resume_time);
        if crash_kind == CrashKind::Process {
            self.controller.handle_disconnect(now, simulated_node.id, simulated_node.incarnation);
        }
        let id = simulated_node.id;
        let max_detection_delay_ms = if crash_kind == CrashKind::Process { 30 } else { 3000 };
        self.connections.disconnect_nodes(
            |node_id, _| node_id == id,
            || now + Duration::from_millis(self.rng.u64(..max_detection_delay_ms)),
        );
        self.connections.remove_node(id);
    }

    pub(crate) fn inject_random_fault(&mut self) {
        let index = self.rng.usize(..self.simulated_nodes.len());
        let now = self.now.monotonic;
        let id = self.simulated_nodes[index].id;
        let crash_kind = if self.has_power_loss && self.rng.bool() {
            CrashKind::PowerLoss
        } else {
            CrashKind::Process
        };
        match self.rng.u8(..19) {
            0 | 1 => self.crash_node(index, crash_kind),
            2 => {
                (0..self.simulated_nodes.len()).for_each(|index| self.crash_node(index, crash_kind))
            }
            3 => self.simulated_nodes[index].resume_time = self.sample_deadline(4000),
            4 | 5 => {
                // Partitions node `id` from one peer, from the controller, or from all peers and
                // the controller.
                let deadline = self.sample_deadline(5000);
                let all_peers = Vec::from_iter(
                    self.simulated_nodes
                        .iter()
                        .map(|simulated_node| Some(simulated_node.id))
                        .chain([None]),
                );
                let unreachable_peers = if self.rng.bool() {
                    all_peers
                } else {
                    Vec::from_iter(self.rng.choice(all_peers))
                };
                self.network_partitions
                    .extend(unreachable_peers.into_iter().map(|peer| ((id, peer), deadline)));
            }
            6 => self.connections.disconnect_nodes(
                |node_id, _| node_id == id,
                || now + Duration::from_millis(self.rng.u64(..300)),
            ),
            7 => {
                self.controller = Controller::new(
                    ControllerConfig {
                        leader_rebalance_interval: Some(Duration::from_secs(2)),
                        ..ControllerConfig::default()
                    },
                    now,
                );
                self.quorum_recovery_time = self.sample_deadline(3000);
                self.pending_batch = self.pending_batch.take().filter(|_| self.rng.bool());
            }
            8 => self.simulated_nodes[index]
                .process
                .iter_mut()
                .for_each(|process| process.heartbeat.is_shutting_down = true),
            9 | 10 => {
                let mut target_replicas = Vec::from_iter(
                    self.simulated_nodes.iter().map(|simulated_node| simulated_node.id),
                );
                self.rng.shuffle(&mut target_replicas);
                target_replicas.truncate(self.rng.usize(2..=3));
                let id = self.choose_partition();
                self.reassignments.push((id, (self.rng.u8(..4) > 0).then_some(target_replicas)));
            }
            11 => {
                // Stops the node for 6 to 14 s, so that compaction can remove tombstones that the
                // node has not replicated.
                self.crash_node(index, crash_kind);
                self.simulated_nodes[index].resume_time =
                    now + Duration::from_secs(self.rng.u64(6..14));
            }
            12 | 13 => {
                for simulated_node in &mut self.simulated_nodes {
                    simulated_node.backup = Some(DirectoryBackup::from_node(simulated_node));
                }
            }
            14..=16 if self.has_redundant_replicas() => self.restore_backup(index, crash_kind),
            _ if self.is_fully_replicated() => self.inject_disk_fault(index),
            _ => {}
        }
    }

    /// Returns whether every replica is in sync, and every node is live and registered with its
    /// current incarnation.
    pub(crate) fn is_fully_replicated(&self) -> bool {
        self.pending_batch.is_none()
            && self.simulated_nodes.iter().all(|simulated_node| {
                simulated_node.process.is_some()
                    && !simulated_node.has_disk_faults
                    && self.image.is_registered(simulated_node.id, simulated_node.incarnation)
                    && self.image.get_broker_state(simulated_node.id) == BrokerState::Live
            })
            && self
                .image
                .iter_partitions()
                .all(|(_, state)| state.isr == state.replicas && state.target_replicas.is_none())
    }

    /// Returns whether one node can lose its data without losing a committed record: every ISR has
    /// at least 2 replicas, no reassignment or metadata batch is pending, and no node has
    /// `has_disk_faults` or `has_unreported_loss` set.
    fn has_redundant_replicas(&self) -> bool {
        self.pending_batch.is_none()
            && self.simulated_nodes.iter().all(|simulated_node| {
                !simulated_node.has_disk_faults && !simulated_node.has_unreported_loss
            })
            && self
                .image
                .iter_partitions()
                .all(|(_, state)| state.isr.len() >= 2 && state.target_replicas.is_none())
    }

    /// Restarts the node at `index` from its backup. At random, the other nodes keep running,
    /// crash, or shut down cleanly.
    fn restore_backup(&mut self, index: usize, crash_kind: CrashKind) {
        let Some(backup) = self.simulated_nodes[index].backup.take() else { return };
        let restart_mode = self.rng.u8(..4);
        for node_index in (0..self.simulated_nodes.len())
            .filter(|node_index| restart_mode > 0 || *node_index == index)
        {
            if let (1, Some(process)) =
                (restart_mode, &mut self.simulated_nodes[node_index].process)
            {
                process.stop_process_cleanly(self.now).unwrap();
            }
            self.crash_node(node_index, crash_kind);
        }
        backup.restore_files(&mut self.simulated_nodes[index], self.rng.u64(..));
        self.simulated_nodes[index].has_unreported_loss = true;
        self.statistics.restore_count += 1;
    }

    fn inject_disk_fault(&mut self, index: usize) {
        let fault_kind = self.rng.u8(..3);
        let seed = self.rng.u64(..);
        if fault_kind > 0 {
            self.crash_node(index, CrashKind::Process);
        }
        let simulated_node = &mut self.simulated_nodes[index];
        simulated_node.has_unreported_loss = fault_kind > 0;
        let file_paths = simulated_node.disk.list_files();
        match fault_kind {
            0 => {
                simulated_node.disk.set_faults(FaultConfig {
                    sync_error_probability: 0.02,
                    write_error_probability: 0.01,
                    open_error_probability: 0.02,
                    ..FaultConfig::default()
                });
                simulated_node.has_disk_faults = true;
            }
            1 => {
                simulated_node.disk = SimulatedDisk::new(seed);
                simulated_node.incarnation.directory_id += 1;
                simulated_node.stored_incarnation = None;
            }
            _ => {
                // Deletes only a checkpointed segment, because recovery cannot distinguish the loss
                // of a segment above the recovery point from a torn tail.
                let is_first_segment_index = |path: &&std::path::PathBuf| {
                    path.ends_with("00000000000000000000.index")
                        && simulated_node
                            .disk
                            .read_contents(path)
                            .is_some_and(|bytes| !bytes.is_empty())
                };
                let segment_paths = Vec::from_iter(
                    file_paths
                        .iter()
                        .filter(is_first_segment_index)
                        .map(|path| path.with_extension("log")),
                );
                self.rng
                    .choice(segment_paths)
                    .into_iter()
                    .for_each(|path| simulated_node.disk.replace_file(&path, None));
            }
        }
    }
}
