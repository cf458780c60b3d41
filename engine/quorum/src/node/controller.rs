//! The controller role of the Raft leader.
//!
//! Each iteration decides one batch of metadata records on the latest image, commits the batch
//! through Raft, and then responds to the commands in it. At most one batch is uncommitted.

use std::time::Duration;

use openraft::ReadPolicy;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use uringlog_cluster::admin::{
    AdminCommand, ApiError, CommandOutput, CommandResult, ControllerMode, decide,
    expand_internal_topic_replicas,
};
use uringlog_cluster::controller::MetadataDelta;
use uringlog_cluster::image::{BrokerState, MetadataImage, PartitionRegistration};
use uringlog_storage::raw::PartitionId;
use uringlog_wire::ResponseError;

use super::record_log::log_metadata_records;
use super::{QuorumNode, wait_until};
use crate::raft;

const TICK_INTERVAL: Duration = Duration::from_millis(50);
/// The timeout of one attempt by a new Raft leader to apply the entries of earlier leaders.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(500);
/// The commit timeout of a metadata batch. A timeout is reported as a loss of quorum.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum time that a command response waits for leader elections in the affected partitions.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum time that a command response waits, after leader elections, for every live node to
/// apply the new `MetadataImage`.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(1);

/// The admin commands of one `PeerRequest::Commands`. If they are not executed, `result_sender` is dropped.
pub(super) struct CommandBatch {
    commands: Vec<AdminCommand>,
    result_sender: oneshot::Sender<Vec<CommandResult>>,
}

/// Whether the new partitions in `results` have leaders, and no partition in `election_partitions` is changing its leader.
fn are_leaders_elected(
    image: &MetadataImage,
    results: &[CommandResult],
    election_partitions: &[PartitionId],
) -> bool {
    let changed_topics = results.iter().filter_map(|result| match result {
        Ok(CommandOutput::Topic(record, _)) => image.topics.get(&record.id),
        _ => None,
    });
    let is_awaiting_first_leader = |partition: &PartitionRegistration| {
        partition.is_new()
            && partition
                .replicas
                .iter()
                .any(|node| image.get_broker_state(*node) == BrokerState::Live)
    };
    let is_transferring_leadership = |partition_id: &PartitionId| {
        image
            .get_partition(*partition_id)
            .is_some_and(|partition| partition.successor_replica.is_some())
    };
    !changed_topics.flat_map(|topic| &topic.partitions).any(is_awaiting_first_leader)
        && !election_partitions.iter().any(is_transferring_leadership)
}

impl QuorumNode {
    /// Executes `commands`, and returns their results after waiting up to `ELECTION_TIMEOUT` for
    /// partition leaders and up to `PROPAGATION_TIMEOUT` for the live nodes to apply the image.
    /// Returns `None`, with no effect, if this node is not the active controller.
    pub(super) async fn execute_commands(
        &self,
        commands: Vec<AdminCommand>,
    ) -> Option<Vec<CommandResult>> {
        let election_partitions =
            Vec::from_iter(commands.iter().filter_map(|command| match command {
                AdminCommand::ElectLeader { partition, .. } => Some(*partition),
                _ => None,
            }));
        let (result_sender, result_receiver) = oneshot::channel();
        self.lock_state().command_batches.push(CommandBatch { commands, result_sender });
        self.controller_wakeup.notify_one();
        let results = result_receiver.await.ok()?;
        if !matches!(results[..], [Ok(CommandOutput::ProducerId(_))]) {
            let has_leaders =
                || are_leaders_elected(&self.get_image(), &results, &election_partitions);
            wait_until(ELECTION_TIMEOUT, has_leaders).await;
            let image = self.get_image();
            wait_until(PROPAGATION_TIMEOUT, || self.is_applied_by_live_nodes(&image)).await;
        }
        Some(results)
    }

    fn is_applied_by_live_nodes(&self, image: &MetadataImage) -> bool {
        self.lock_state().controller.iter_live_heartbeats(self.get_uptime()).all(|heartbeat| {
            heartbeat.image_version >= image.version
                || !image.is_registered(heartbeat.node, heartbeat.registration.incarnation)
        })
    }

    /// Advances the controller's clock every `TICK_INTERVAL`, even while `run_controller_loop` waits for a commit.
    pub(super) async fn run_tick_loop(&self) {
        let mut last_controller_id = None;
        loop {
            sleep(TICK_INTERVAL).await;
            {
                let state = &mut *self.lock_state();
                state.controller.handle_tick(self.get_uptime(), state.is_active_controller);
            }
            if let Some(controller) = self.get_controller_id()
                && last_controller_id.replace(controller) != Some(controller)
            {
                tracing::info!("node {controller} is the controller");
                self.heartbeat_trigger.send_replace(());
            }
            if let Some(error) = raft::get_fatal_error(&self.raft_member.raft) {
                return self.stop_with_error(format_args!("the metadata log has failed: {error}"));
            }
            self.controller_wakeup.notify_one();
        }
    }

    pub(super) async fn run_controller_loop(&self) {
        let raft = &self.raft_member.raft;
        let mut active_term = None;
        loop {
            self.controller_wakeup.notified().await;
            let leader_term = raft.is_leader().then(|| raft::get_term(raft));
            if leader_term != active_term {
                let is_caught_up =
                    leader_term.is_some() && self.confirm_leadership(CATCH_UP_TIMEOUT).await;
                active_term = leader_term.filter(|_| is_caught_up);
            }
            let batches = {
                let mut state = self.lock_state();
                state.is_active_controller = active_term.is_some();
                state.controller.handle_tick(self.get_uptime(), active_term.is_some());
                std::mem::take(&mut state.command_batches)
            };
            if active_term.is_none() {
                drop(batches);
                self.initialize_raft().await;
            } else if !self.commit_batches(batches).await {
                active_term = None;
            }
        }
    }

    /// Waits until a majority confirms this node as leader, and the image has every committed entry. Returns false
    /// if that fails or takes longer than `read_timeout`.
    async fn confirm_leadership(&self, read_timeout: Duration) -> bool {
        let read_barrier = self.raft_member.raft.ensure_linearizable(ReadPolicy::ReadIndex);
        matches!(timeout(read_timeout, read_barrier).await, Ok(Ok(_)))
    }

    /// Generates and commits the metadata records for `batches` and for any due leader elections. Returns false if the
    /// records may not have committed.
    async fn commit_batches(&self, mut batches: Vec<CommandBatch>) -> bool {
        let previous_image = self.get_image();
        let mut delta = MetadataDelta::new(previous_image.clone());
        let mut responses = Vec::new();
        {
            let mut state = self.lock_state();
            if previous_image.bootstrap.is_none() {
                batches.clear();
                if !self.try_bootstrap_cluster(&state, &mut delta) {
                    return true;
                }
            }
            for CommandBatch { commands, result_sender } in batches {
                let execute_command = |command| {
                    let controller_mode = ControllerMode::Cluster(&state.controller);
                    let (records, result) =
                        decide(delta.image(), command, &self.config.admin, controller_mode);
                    delta.append_records(records);
                    result
                };
                responses.push((
                    result_sender,
                    Vec::from_iter(commands.into_iter().map(execute_command)),
                ));
            }
            expand_internal_topic_replicas(&self.config.admin, &mut delta);
            state.controller.generate_records(self.get_uptime(), &mut delta);
        }
        let mut is_committed = true;
        if let Some(batch) = delta.into_batch() {
            let write_future =
                timeout(WRITE_TIMEOUT, self.raft_member.raft.client_write(batch.clone()));
            is_committed = matches!(write_future.await, Ok(Ok(response)) if response.data);
            if is_committed {
                log_metadata_records(&previous_image, &batch.records);
            }
        } else if responses.iter().any(|(_, results)| results.iter().any(Result::is_ok)) {
            // A command that needs no record has succeeded only if no newer leader has changed the image.
            is_committed = self.confirm_leadership(WRITE_TIMEOUT).await;
        }
        for (result_sender, mut results) in responses {
            if !is_committed {
                results.fill(Err(ApiError::new(
                    ResponseError::RequestTimedOut,
                    "the controller has lost its quorum, so the change may or may not be applied",
                )));
            }
            let _ = result_sender.send(results);
        }
        is_committed
    }
}
