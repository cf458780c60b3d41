//! A running quorum node: the state that its tasks share, and the loop that dispatches each `QuorumRequest`.
//!
//! All tasks run on the quorum thread, and none holds the lock of `NodeState` across an await.

mod bootstrap;
mod commands;
mod controller;
mod heartbeats;
mod image_watcher;
mod membership;
mod record_log;
mod server;
mod shutdown;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep};
use uringlog_cluster::admin::AdminCommand;
use uringlog_cluster::controller::{BrokerHeartbeat, Controller, PartitionReport};
use uringlog_cluster::image::{MetadataImage, NodeId};
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_storage::raw::PartitionId;
use uringlog_wire::Stream;

use self::controller::CommandBatch;
use crate::config::QuorumConfig;
use crate::error::QuorumError;
use crate::host::{Callback, QuorumHost};
use crate::membership_file::DirectoryMembership;
use crate::peer::{ConnectionPurpose, PeerConnector};
use crate::raft::{self, Raft};
use crate::rpc::BootstrapInfo;
use crate::sender::QuorumRequest;
use crate::storage::RaftLog;
use crate::vote_guard::VoteGuard;

const REQUEST_BATCH_SIZE_MAX: usize = 1000;
const POLL_INTERVAL_MAX: Duration = Duration::from_millis(20);

/// This node's member of the Raft group.
pub(crate) struct RaftMember {
    pub(crate) raft: Raft,
    pub(crate) log: RaftLog,
    pub(crate) vote_guard: Arc<VoteGuard>,
    /// The metadata image as of the last Raft entry that this member has applied.
    pub(crate) image: watch::Receiver<Arc<MetadataImage>>,
}

pub(crate) struct QuorumNode {
    config: QuorumConfig,
    host: Arc<dyn QuorumHost>,
    connector: Arc<PeerConnector>,
    raft_member: RaftMember,
    state: Mutex<NodeState>,
    /// A signal that makes each heartbeat task send immediately, instead of after `HEARTBEAT_INTERVAL`.
    heartbeat_trigger: watch::Sender<()>,
    /// A signal that starts an iteration of `run_controller_loop`.
    controller_wakeup: Notify,
    /// The unused part of the last block of producer ids from the controller.
    available_producer_ids: tokio::sync::Mutex<Range<i64>>,
    start_time: Instant,
}

struct NodeState {
    /// The template of this node's heartbeats.
    heartbeat: BrokerHeartbeat,
    bootstrap_info: BootstrapInfo,
    /// The partition reports to include in the next heartbeat to the controller.
    partition_reports: BTreeMap<PartitionId, PartitionReport>,
    /// For each reachable voter, `Ok` if it accepted the last heartbeat, or `Err` with its reason
    /// for rejecting the connection.
    voter_statuses: BTreeMap<NodeId, Result<(), String>>,
    /// Whether this node has published a metadata image to the `QuorumHost`.
    has_joined: bool,
    /// The controller state. Every voter tracks heartbeats in it, so that a newly elected leader knows the live nodes.
    controller: Controller,
    /// Whether this node is the Raft leader, and has applied the entries of all earlier leaders.
    is_active_controller: bool,
    /// The nodes that have sent a heartbeat to this node.
    peer_statuses: BTreeMap<NodeId, PeerStatus>,
    /// The admin commands that are queued for `run_controller_loop`.
    command_batches: Vec<CommandBatch>,
    /// The first error that stopped the reactors.
    fatal_error: Option<QuorumError>,
}

/// The state from the last heartbeat that another node sent to this node.
struct PeerStatus {
    directory_id: u32,
    bootstrap_info: BootstrapInfo,
    /// A counter that increases with each heartbeat from the peer, across all of its connections.
    sequence_number: u64,
}

impl QuorumNode {
    pub(crate) fn new(
        config: QuorumConfig,
        host: Arc<dyn QuorumHost>,
        connector: Arc<PeerConnector>,
        raft_member: RaftMember,
        heartbeat: BrokerHeartbeat,
        bootstrap_info: BootstrapInfo,
    ) -> Arc<Self> {
        let state = NodeState {
            heartbeat,
            bootstrap_info,
            partition_reports: BTreeMap::new(),
            voter_statuses: BTreeMap::new(),
            has_joined: false,
            controller: Controller::new(config.controller, Duration::ZERO),
            is_active_controller: false,
            peer_statuses: BTreeMap::new(),
            command_batches: Vec::new(),
            fatal_error: None,
        };
        Arc::new(Self {
            config,
            host,
            connector,
            raft_member,
            state: Mutex::new(state),
            heartbeat_trigger: watch::Sender::new(()),
            controller_wakeup: Notify::new(),
            available_producer_ids: Default::default(),
            start_time: Instant::now(),
        })
    }

    /// Runs the node's tasks until `QuorumRequest::Terminate`.
    pub(crate) async fn run_tasks(
        self: &Arc<Self>,
        listener: TcpListener,
        requests: mpsc::UnboundedReceiver<QuorumRequest>,
        membership: &mut DirectoryMembership,
    ) {
        let heartbeat_loops =
            join_all(self.config.voters.keys().map(|voter| self.run_heartbeat_loop(*voter)));
        // The background tasks are not spawned, so that a panic in any task terminates the quorum thread and the
        // broker.
        let background_tasks = async {
            tokio::join!(
                self.run_accept_loop(listener),
                heartbeat_loops,
                self.run_controller_loop(),
                self.run_tick_loop(),
                self.run_membership_loop(),
                self.watch_image(membership)
            )
        };
        tokio::select! {
            () = self.run_request_loop(requests) => {}
            _ = background_tasks => {}
        }
    }

    pub(crate) fn take_fatal_error(&self) -> Option<QuorumError> {
        self.lock_state().fatal_error.take()
    }

    /// Whether this node has been a member of a Raft group.
    pub(crate) fn is_initialized(&self) -> bool {
        self.lock_state().bootstrap_info.is_initialized
    }

    fn lock_state(&self) -> MutexGuard<'_, NodeState> {
        self.state.lock().expect("a panic ends the quorum thread")
    }

    fn has_joined(&self) -> bool {
        self.lock_state().has_joined
    }

    fn get_image(&self) -> Arc<MetadataImage> {
        self.raft_member.image.borrow().clone()
    }

    fn get_uptime(&self) -> Duration {
        self.start_time.elapsed()
    }

    fn get_voter_ids(&self) -> BTreeSet<NodeId> {
        self.config.voters.keys().copied().collect()
    }

    /// Returns the last known Raft leader.
    fn get_controller_id(&self) -> Option<NodeId> {
        raft::get_leader(&self.raft_member.raft)
    }

    fn stop_with_error(&self, reason: impl ToString) {
        self.lock_state().fatal_error.get_or_insert(QuorumError::Cluster(reason.to_string()));
        self.host.stop_reactors();
    }

    async fn run_request_loop(
        self: &Arc<Self>,
        mut requests: mpsc::UnboundedReceiver<QuorumRequest>,
    ) {
        let mut request_batch = Vec::new();
        while requests.recv_many(&mut request_batch, REQUEST_BATCH_SIZE_MAX).await > 0 {
            let mut commands = Vec::new();
            for request in request_batch.drain(..) {
                match request {
                    QuorumRequest::Command(AdminCommand::AllocateProducerId, on_complete) => {
                        let node = self.clone();
                        tokio::spawn(async move {
                            on_complete(node.allocate_producer_id().await).await
                        });
                    }
                    QuorumRequest::Command(AdminCommand::DescribeDiskSpace, on_complete) => {
                        let node = self.clone();
                        tokio::spawn(
                            async move { on_complete(node.describe_disk_space().await).await },
                        );
                    }
                    QuorumRequest::Command(command, on_complete) => {
                        commands.push((command, on_complete));
                    }
                    QuorumRequest::PartitionReports(reports) => {
                        self.lock_state().partition_reports.extend(reports);
                        self.heartbeat_trigger.send_replace(());
                    }
                    QuorumRequest::Dial { core, peer, on_complete } => {
                        tokio::spawn(self.clone().dial_peer(core, peer, on_complete));
                    }
                    QuorumRequest::ControlledShutdown => self.start_controlled_shutdown(),
                    QuorumRequest::Terminate => return,
                }
            }
            if !commands.is_empty() {
                tokio::spawn(self.clone().forward_commands(commands));
            }
        }
    }

    async fn dial_peer(
        self: Arc<Self>,
        core: usize,
        peer: PeerConnectionId,
        on_complete: Callback<Option<Box<Stream>>>,
    ) {
        let purpose = ConnectionPurpose::Replication {
            from_core: core as u16,
            to_core: peer.remote_core_index,
        };
        let stream = self.connector.dial_node(peer.node, purpose).await;
        on_complete(stream.and_then(|stream| stream.into_reactor_stream()).ok()).await;
    }
}

/// Polls `condition`, at an interval that increases up to `POLL_INTERVAL_MAX`, until it is true or `timeout` has
/// elapsed.
async fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() && start_time.elapsed() < timeout {
        sleep((start_time.elapsed() / 8).min(POLL_INTERVAL_MAX)).await;
    }
}
