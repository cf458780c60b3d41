//! Controlled shutdown: partition leadership moves to other nodes first, and then Raft leadership.

use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::image::BrokerState;

use super::{QuorumNode, wait_until};
use crate::raft_types::to_node_id;

const PARTITION_TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
const CONTROLLER_TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);

impl QuorumNode {
    /// Spawns a task that transfers partition and Raft leadership, and then stops the reactors. Has no effect if a
    /// controlled shutdown has already started.
    pub(super) fn start_controlled_shutdown(self: &Arc<Self>) {
        if std::mem::replace(&mut self.lock_state().heartbeat.is_shutting_down, true) {
            return;
        }
        let node = self.clone();
        tokio::spawn(async move {
            node.heartbeat_trigger.send_replace(());
            wait_until(PARTITION_TRANSFER_TIMEOUT, || node.is_partition_transfer_finished()).await;
            node.transfer_raft_leadership().await;
            node.host.stop_reactors();
        });
    }

    /// Whether this node is `ShuttingDown` and leads no partition with a `successor_replica`. Also
    /// true if this node is unregistered or cannot reach a majority of the voters, since no
    /// transfer is then possible.
    fn is_partition_transfer_finished(&self) -> bool {
        let local_node = self.config.node_id;
        let image = self.get_image();
        let is_drained = image.get_broker_state(local_node) == BrokerState::ShuttingDown
            && image.iter_partitions().all(|(_, partition)| {
                partition.leader != Some(local_node) || partition.successor_replica.is_none()
            });
        let state = self.lock_state();
        let is_registered =
            image.is_registered(local_node, state.heartbeat.registration.incarnation);
        let has_quorum =
            2 * state.voter_statuses.values().flatten().count() > self.config.voters.len();
        is_drained || !is_registered || !has_quorum
    }

    async fn transfer_raft_leadership(&self) {
        let local_node = self.config.node_id;
        let raft = &self.raft_member.raft;
        let image = self.get_image();
        let successor_raft_id = raft.voter_ids().find(|raft_id| {
            let voter = to_node_id(*raft_id);
            voter != local_node && image.get_broker_state(voter) == BrokerState::Live
        });
        if let Some(successor_raft_id) = successor_raft_id
            && raft.is_leader()
            && raft.trigger().transfer_leader(successor_raft_id).await.is_ok()
        {
            let has_controller_changed =
                || self.get_controller_id().is_some_and(|node| node != local_node);
            wait_until(CONTROLLER_TRANSFER_TIMEOUT, has_controller_changed).await;
        }
    }
}
