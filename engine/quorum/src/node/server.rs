//! Accepts connections from other nodes, and handles their requests.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use uringlog_cluster::controller::BrokerHeartbeat;
use uringlog_cluster::image::{Incarnation, NodeId};
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_io::LogThrottle;

use super::{PeerStatus, QuorumNode};
use crate::peer::{
    AcceptedPeer, ConnectionPurpose, MESSAGE_BYTES_MAX, PeerStream, receive_message, send_message,
};
use crate::raft::{get_log_progress, handle_raft_request};
use crate::rpc::{BootstrapInfo, PeerRequest, PeerResponse};

const CONCURRENT_HANDSHAKES_MAX: usize = 256;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Identifies the last heartbeat that was received on a connection.
struct HeartbeatId {
    node: NodeId,
    incarnation: Incarnation,
    sequence_number: u64,
}

impl QuorumNode {
    pub(super) async fn run_accept_loop(self: &Arc<Self>, listener: TcpListener) {
        let handshake_permits = Arc::new(Semaphore::new(CONCURRENT_HANDSHAKES_MAX));
        let log_throttle = Arc::new(Mutex::new(LogThrottle::new(WARNING_INTERVAL)));
        while let Ok(permit) = handshake_permits.clone().acquire_owned().await {
            let Ok((stream, peer_address)) = listener.accept().await else {
                sleep(ACCEPT_BACKOFF).await;
                continue;
            };
            let node = self.clone();
            let log_throttle = log_throttle.clone();
            tokio::spawn(async move {
                let handshake_result = node.connector.accept_handshake(stream).await;
                drop(permit);
                let error = match handshake_result {
                    Ok(peer) => return node.serve_peer(peer).await,
                    Err(error) => error,
                };
                if let io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData = error.kind()
                    && let Ok(mut throttle) = log_throttle.lock()
                    && throttle.try_acquire(node.get_uptime())
                {
                    tracing::warn!(
                        "rejected a connection from {peer_address} to the inter-node port: {error}"
                    );
                }
            });
        }
    }

    async fn serve_peer(&self, AcceptedPeer { node, purpose, stream }: AcceptedPeer) {
        match purpose {
            ConnectionPurpose::Rpc => self.serve_requests(stream).await,
            ConnectionPurpose::Replication { from_core, to_core } => {
                if to_core < self.config.core_count
                    && let Ok(stream) = stream.into_reactor_stream()
                {
                    let peer =
                        PeerConnectionId { node, remote_core_index: from_core, is_outbound: false };
                    self.host.accept_connection(to_core.into(), peer, stream).await;
                }
            }
        }
    }

    async fn serve_requests(&self, mut stream: PeerStream) {
        let mut last_heartbeat_id = None;
        while let Ok(request) = receive_message(&mut stream, MESSAGE_BYTES_MAX).await {
            let response = match request {
                PeerRequest::Heartbeat(heartbeat, bootstrap_info) => {
                    last_heartbeat_id = Some(self.update_peer_status(&heartbeat, bootstrap_info));
                    self.handle_heartbeat(*heartbeat)
                }
                PeerRequest::Raft { target_raft_id, request }
                    if target_raft_id == *self.raft_member.raft.node_id() =>
                {
                    handle_raft_request(
                        &self.raft_member.raft,
                        &self.raft_member.vote_guard,
                        *request,
                    )
                    .await
                    .map_or(PeerResponse::InvalidRecipient, |response| {
                        PeerResponse::Raft(response.into())
                    })
                }
                PeerRequest::Raft { .. } => PeerResponse::InvalidRecipient,
                PeerRequest::Commands(commands) => self
                    .execute_commands(commands)
                    .await
                    .map_or(PeerResponse::InvalidRecipient, PeerResponse::CommandResults),
            };
            if send_message(&mut stream, &response).await.is_err() {
                break;
            }
        }
        // Reports a disconnect to the controller, unless the peer has sent a later heartbeat on another connection.
        let mut state = self.lock_state();
        if let Some(HeartbeatId { node, incarnation, sequence_number }) = last_heartbeat_id
            && state.peer_statuses[&node].sequence_number == sequence_number
        {
            state.controller.handle_disconnect(self.get_uptime(), node, incarnation);
        }
    }

    fn update_peer_status(
        &self,
        heartbeat: &BrokerHeartbeat,
        bootstrap_info: Option<BootstrapInfo>,
    ) -> HeartbeatId {
        let node = heartbeat.node;
        let incarnation = heartbeat.registration.incarnation;
        let peer_statuses = &mut self.lock_state().peer_statuses;
        let sequence_number = peer_statuses.get(&node).map_or(0, |peer| peer.sequence_number + 1);
        let bootstrap_info = bootstrap_info
            .unwrap_or(BootstrapInfo { is_initialized: true, standalone_import: None });
        let directory_id = incarnation.directory_id;
        peer_statuses.insert(node, PeerStatus { directory_id, bootstrap_info, sequence_number });
        HeartbeatId { node, incarnation, sequence_number }
    }

    fn handle_heartbeat(&self, heartbeat: BrokerHeartbeat) -> PeerResponse {
        // Raft stops replicating to a process once another process registers its node id, so `PeerResponse::NodeReplaced`
        // is the only way to notify the replaced process.
        let image = self.get_image();
        let is_replaced = (1..=image.version).contains(&heartbeat.image_version)
            && !image.is_registered(heartbeat.node, heartbeat.registration.incarnation);
        self.lock_state().controller.handle_heartbeat(self.get_uptime(), heartbeat);
        self.controller_wakeup.notify_one();
        if is_replaced {
            PeerResponse::NodeReplaced
        } else {
            PeerResponse::Heartbeat(get_log_progress(&self.raft_member.raft, &self.raft_member.log))
        }
    }
}
