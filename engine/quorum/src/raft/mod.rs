//! The configuration of openraft, and queries of its state.

mod network;

use std::io;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use openraft::{Config, RaftMetrics, SnapshotPolicy};
use uringlog_cluster::image::NodeId;

use self::network::RaftClientFactory;
pub(crate) use self::network::handle_raft_request;
use crate::config::QuorumConfig;
use crate::peer::PeerConnector;
use crate::raft_types::{RaftTypes, to_node_id};
use crate::storage::{ImageStateMachine, RaftLog, RaftStorage};
use crate::vote_guard::{LogProgress, VoteGuard};

pub(crate) type Raft = openraft::Raft<RaftTypes, ImageStateMachine>;

pub(crate) async fn start_raft(
    config: &QuorumConfig,
    raft_id: u64,
    storage: RaftStorage,
    connector: Arc<PeerConnector>,
    vote_guard: Arc<VoteGuard>,
) -> io::Result<Raft> {
    let raft_config = Config {
        enable_pre_vote: Some(true),
        backoff: Some("50ms 100ms 100ms 100ms".into()),
        install_snapshot_timeout: 30_000,
        max_payload_entries: 32,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(200),
        max_in_snapshot_log_to_keep: 50,
        // Without `allow_log_reversion`, a leader never replicates to a voter whose directory was
        // restored from a backup. `VoteGuard` prevents such a voter from electing a leader that
        // lacks committed entries, which openraft does not check.
        allow_log_reversion: Some(true),
        ..build_timer_config(
            config.election_timeout.as_millis() as u64,
            config.fetch_timeout.as_millis() as u64,
        )
    };
    let raft_config = Arc::new(raft_config.validate().map_err(io::Error::other)?);
    let network = RaftClientFactory { connector, vote_guard };
    Raft::new(raft_id, raft_config, network, storage.log, storage.state_machine)
        .await
        .map_err(io::Error::other)
}

/// Converts Kafka's `election_timeout_ms` and `fetch_timeout_ms` to openraft's timers. An openraft
/// follower waits for the leader lease of `election_timeout_max`, and then for a random timeout
/// between `election_timeout_min` and `election_timeout_max`.
fn build_timer_config(election_timeout_ms: u64, fetch_timeout_ms: u64) -> Config {
    Config {
        heartbeat_interval: election_timeout_ms / 4,
        election_timeout_min: election_timeout_ms,
        election_timeout_max: fetch_timeout_ms
            .saturating_sub(election_timeout_ms)
            .max(election_timeout_ms * 3 / 2),
        ..Config::default()
    }
}

pub(crate) fn get_metrics(raft: &Raft) -> RaftMetrics<RaftTypes> {
    raft.metrics().borrow_watched().clone()
}

pub(crate) fn get_leader(raft: &Raft) -> Option<NodeId> {
    raft.server_metrics().borrow_watched().current_leader.map(to_node_id)
}

/// Whether this node is a voter in the committed membership, and that membership is not joint.
pub(crate) fn is_voter(raft: &Raft) -> bool {
    let membership = raft.server_metrics().borrow_watched().committed_membership_config.clone();
    matches!(&membership.get_joint_config()[..], [voters] if voters.contains(raft.node_id()))
}

pub(crate) fn get_log_progress(raft: &Raft, log: &RaftLog) -> LogProgress {
    let metrics = raft.metrics();
    let metrics = metrics.borrow_watched();
    let can_be_elected = metrics.membership_config.voter_ids().any(|id| id == *raft.node_id());
    LogProgress {
        last_log_id: log.get_last_log_id().filter(|_| can_be_elected),
        last_applied_log_id: metrics.last_applied,
    }
}

pub(crate) fn get_term(raft: &Raft) -> u64 {
    raft.metrics().borrow_watched().current_term
}

pub(crate) fn get_fatal_error(raft: &Raft) -> Option<String> {
    raft.metrics().borrow_watched().running_state.as_ref().err().map(ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quorum_timeouts_produce_valid_raft_timers() {
        for (election_timeout_ms, fetch_timeout_ms, expected) in [
            (400, 1000, [100, 400, 600]),
            (1000, 2000, [250, 1000, 1500]),
            (5000, 1000, [1250, 5000, 7500]),
            (400, 10_000, [100, 400, 9600]),
            (20, 0, [5, 20, 30]),
        ] {
            let config =
                build_timer_config(election_timeout_ms, fetch_timeout_ms).validate().unwrap();
            let timer_durations_ms = [
                config.heartbeat_interval,
                config.election_timeout_min,
                config.election_timeout_max,
            ];
            assert_eq!(timer_durations_ms, expected);
        }
    }
}
