//! Sends this node's heartbeats to every voter. Only the heartbeats to the controller carry partition reports.

use std::io;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use uringlog_cluster::image::NodeId;

use super::QuorumNode;
use crate::rpc::{PeerClient, PeerRequest, PeerResponse};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_BACKOFF: Duration = Duration::from_millis(50);
/// The interval at which a node that has not joined the cluster logs the reason.
const JOIN_WARNING_INTERVAL: Duration = Duration::from_secs(10);

impl QuorumNode {
    pub(super) async fn run_heartbeat_loop(&self, voter: NodeId) {
        let mut client = PeerClient::new(&self.connector, voter);
        let mut heartbeat_trigger = self.heartbeat_trigger.subscribe();
        let mut next_warning_time = JOIN_WARNING_INTERVAL / 2;
        loop {
            let mut log_progress = None;
            let send_result = async {
                client.connect().await?;
                heartbeat_trigger.mark_unchanged();
                let request = self.build_heartbeat(voter).await;
                match client.send_request(&request, HEARTBEAT_TIMEOUT).await? {
                    PeerResponse::Heartbeat(progress) => log_progress = Some(progress),
                    PeerResponse::NodeReplaced => {
                        self.stop_with_error(self.format_duplicate_node_error())
                    }
                    _ => {}
                }
                Ok(())
            }
            .await;
            self.raft_member.vote_guard.record_response(Instant::now(), voter, log_progress);
            self.record_voter_status(voter, &send_result);
            let accepting_voter_count = self.lock_state().voter_statuses.values().flatten().count();
            if send_result.is_ok() && accepting_voter_count < self.config.voters.len() {
                // Postpones `next_warning_time`, since the heartbeat loop of the unreachable voter
                // logs a warning that names that voter.
                next_warning_time = self.get_uptime() + JOIN_WARNING_INTERVAL / 2;
            }
            if self.get_uptime() >= next_warning_time && !self.has_joined() {
                next_warning_time = self.get_uptime() + JOIN_WARNING_INTERVAL;
                self.log_join_warning(voter, &send_result);
            }
            match send_result {
                Ok(()) => drop(timeout(HEARTBEAT_INTERVAL, heartbeat_trigger.changed()).await),
                Err(_) => sleep(RECONNECT_BACKOFF).await,
            }
        }
    }

    async fn build_heartbeat(&self, voter: NodeId) -> PeerRequest {
        let needs_bootstrap = self.get_image().bootstrap.is_none();
        let is_initialized =
            !needs_bootstrap || self.raft_member.raft.is_initialized().await.unwrap_or(true);
        let is_controller = self.get_controller_id() == Some(voter);
        let mut state = self.lock_state();
        let mut heartbeat = Box::new(state.heartbeat.clone());
        if is_controller {
            heartbeat.reports = std::mem::take(&mut state.partition_reports).into_iter().collect();
        }
        state.bootstrap_info.is_initialized |= is_initialized;
        PeerRequest::Heartbeat(heartbeat, needs_bootstrap.then(|| state.bootstrap_info.clone()))
    }

    /// Updates `voter_statuses` from `send_result`. Stops this node if it has not joined the cluster and a majority of
    /// the voters rejects its connections.
    fn record_voter_status(&self, voter: NodeId, send_result: &io::Result<()>) {
        let mut state = self.lock_state();
        let voter_status = match send_result {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error.to_string()),
            Err(_) => return drop(state.voter_statuses.remove(&voter)),
        };
        let has_status_changed = state.voter_statuses.insert(voter, voter_status.clone()).as_ref()
            != Some(&voter_status);
        let rejection_count =
            state.voter_statuses.values().filter(|status| status.is_err()).count();
        drop(state);
        let Err(reason) = voter_status else { return };
        let local_node = self.config.node_id;
        if 2 * rejection_count > self.config.voters.len() && !self.has_joined() {
            self.stop_with_error(format_args!("the cluster rejects node {local_node}: {reason}"));
        } else if has_status_changed {
            tracing::warn!("voter {voter} rejects node {local_node}: {reason}");
        }
    }

    fn log_join_warning(&self, voter: NodeId, send_result: &io::Result<()>) {
        let local_node = self.config.node_id;
        match send_result {
            Err(error) => tracing::warn!(
                "node {local_node} is not serving clients yet, and waits for voter {voter} at {}: {error}",
                self.config.voters[&voter]
            ),
            Ok(()) if self.get_voter_ids().first() == Some(&voter) => tracing::warn!(
                "node {local_node} is not serving clients yet: another process may have node.id={local_node}, or a majority of the voters may have lost their data directories"
            ),
            Ok(()) => {}
        }
    }
}
