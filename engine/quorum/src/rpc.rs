//! The requests and responses between the quorum threads of two nodes.
//!
//! A connection has one request in flight. Postcard encodes fields and variants by position, so
//! their order is part of the protocol.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use uringlog_cluster::access::AccessMetadata;
use uringlog_cluster::admin::{AdminCommand, CommandResult};
use uringlog_cluster::controller::BrokerHeartbeat;
use uringlog_cluster::image::NodeId;
use uringlog_storage::raw::{DirectoryMetadata, DynamicConfig, TopicRecord};

use crate::peer::{
    ConnectionPurpose, MESSAGE_BYTES_MAX, PeerConnector, PeerStream, receive_message, send_message,
};
use crate::raft_types::{LogId, RaftTypes, Vote};
use crate::storage::SnapshotFile;
use crate::vote_guard::LogProgress;

/// The metadata of a directory that a standalone broker has used, which a new cluster imports.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StandaloneImport {
    pub(crate) directory_metadata: DirectoryMetadata,
    pub(crate) topics: Vec<TopicRecord>,
    pub(crate) dynamic_config: DynamicConfig,
    pub(crate) access: AccessMetadata,
}

/// A node's state for cluster bootstrap. The node attaches it to each heartbeat until the node's image has a
/// `ClusterBootstrap` record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BootstrapInfo {
    /// Whether the node has been a member of a Raft group. If so, no new group may be initialized.
    pub(crate) is_initialized: bool,
    pub(crate) standalone_import: Option<Arc<StandaloneImport>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    Heartbeat(Box<BrokerHeartbeat>, Option<BootstrapInfo>),
    Raft { target_raft_id: u64, request: Box<RaftRequest> },
    Commands(Vec<AdminCommand>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerResponse {
    Heartbeat(LogProgress),
    /// The sender of the heartbeat was registered, and another process now has its node id.
    NodeReplaced,
    Raft(Box<RaftResponse>),
    CommandResults(Vec<CommandResult>),
    /// The receiver is not the addressed Raft member or not the controller. The request had no effect.
    InvalidRecipient,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RaftRequest {
    Append(AppendEntriesRequest<RaftTypes>),
    Vote(VoteRequest<RaftTypes>),
    PreVote(VoteRequest<RaftTypes>),
    Snapshot(Vote, SnapshotFile),
    TransferLeader(TransferLeaderRequest<RaftTypes>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RaftResponse {
    Append(RaftAppendResult),
    Vote(VoteResponse<RaftTypes>),
    Snapshot(SnapshotResponse<RaftTypes>),
    TransferLeader(TransferLeaderResponse<RaftTypes>),
}

/// A serializable equivalent of openraft's `AppendResult`.
#[derive(Serialize, Deserialize)]
pub(crate) enum RaftAppendResult {
    Success(Option<LogId>),
    Conflict(LogId),
    HigherVote(Vote),
}

/// Sends requests to one node, and reconnects after any failure.
pub(crate) struct PeerClient {
    connector: Arc<PeerConnector>,
    target_node: NodeId,
    stream: Option<PeerStream>,
}

impl PeerClient {
    pub(crate) fn new(connector: &Arc<PeerConnector>, target_node: NodeId) -> Self {
        Self { connector: connector.clone(), target_node, stream: None }
    }

    pub(crate) async fn connect(&mut self) -> io::Result<()> {
        if self.stream.is_none() {
            self.stream =
                Some(self.connector.dial_node(self.target_node, ConnectionPurpose::Rpc).await?);
        }
        Ok(())
    }

    pub(crate) async fn send_request(
        &mut self,
        request: &PeerRequest,
        request_timeout: Duration,
    ) -> io::Result<PeerResponse> {
        self.connect().await?;
        // This future may be dropped at any await, so `stream` is stored again only after a complete response.
        let mut stream = self.stream.take().expect("`connect` sets `stream`");
        let response = timeout(request_timeout, async {
            send_message(&mut stream, request).await?;
            receive_message(&mut stream, MESSAGE_BYTES_MAX).await
        })
        .await??;
        self.stream = Some(stream);
        Ok(response)
    }
}
