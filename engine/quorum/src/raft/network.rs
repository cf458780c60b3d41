//! Raft's RPCs over the connections between nodes. `VoteGuard` filters vote requests in both directions.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use tokio::time::Instant;

use super::Raft;
use crate::peer::PeerConnector;
use crate::raft_types::{RaftTypes, Vote, to_node_id};
use crate::rpc::{
    PeerClient, PeerRequest, PeerResponse, RaftAppendResult, RaftRequest, RaftResponse,
};
use crate::storage::SnapshotData;
use crate::vote_guard::VoteGuard;

/// The timeout of a non-empty AppendEntries request. The follower responds only after it has synced the entries.
const APPEND_TIMEOUT: Duration = Duration::from_secs(5);

/// Passes `raft_request` to `raft`, and returns the response. Returns `None` if Raft has stopped, or if `vote_guard`
/// rejects the candidate.
pub(crate) async fn handle_raft_request(
    raft: &Raft,
    vote_guard: &VoteGuard,
    raft_request: RaftRequest,
) -> Option<RaftResponse> {
    Some(match raft_request {
        RaftRequest::Vote(request) | RaftRequest::PreVote(request)
            if !vote_guard.allows_candidate(Instant::now(), request.last_log_id) =>
        {
            return None;
        }
        RaftRequest::Append(request) => {
            RaftResponse::Append(match raft.append_entries(request).await.ok()? {
                Ok(last_log_id) => RaftAppendResult::Success(last_log_id),
                Err(AppendError::Conflict { log_id, .. }) => RaftAppendResult::Conflict(log_id),
                Err(AppendError::HigherVote(vote)) => RaftAppendResult::HigherVote(vote),
            })
        }
        RaftRequest::Vote(request) => RaftResponse::Vote(raft.vote(request).await.ok()?),
        RaftRequest::PreVote(request) => RaftResponse::Vote(raft.pre_vote(request).await.ok()?),
        RaftRequest::Snapshot(vote, snapshot) => {
            RaftResponse::Snapshot(raft.install_full_snapshot(vote, snapshot.into()).await.ok()?)
        }
        RaftRequest::TransferLeader(request) => {
            RaftResponse::TransferLeader(raft.handle_transfer_leader(request).await.ok()?)
        }
    })
}

pub(super) struct RaftClientFactory {
    pub(super) connector: Arc<PeerConnector>,
    pub(super) vote_guard: Arc<VoteGuard>,
}

impl RaftNetworkFactory<RaftTypes> for RaftClientFactory {
    type Network = RaftClient;

    async fn new_client(&mut self, target_raft_id: u64, _: &EmptyNode) -> RaftClient {
        RaftClient {
            target_raft_id,
            peer_client: PeerClient::new(&self.connector, to_node_id(target_raft_id)),
            vote_guard: self.vote_guard.clone(),
        }
    }
}

pub(super) struct RaftClient {
    target_raft_id: u64,
    peer_client: PeerClient,
    vote_guard: Arc<VoteGuard>,
}

fn build_unreachable_error(reason: &str) -> Unreachable<RaftTypes> {
    Unreachable::new(&io::Error::other(reason))
}

fn build_mismatch_error() -> Unreachable<RaftTypes> {
    build_unreachable_error("the type of the Raft response does not match the request")
}

impl RaftClient {
    async fn send_request(
        &mut self,
        request: RaftRequest,
        timeout: Duration,
    ) -> Result<RaftResponse, Unreachable<RaftTypes>> {
        let request =
            PeerRequest::Raft { target_raft_id: self.target_raft_id, request: request.into() };
        match self.peer_client.send_request(&request, timeout).await {
            Ok(PeerResponse::Raft(response)) => Ok(*response),
            Ok(_) => Err(build_unreachable_error("the peer did not handle the Raft request")),
            Err(error) => Err(Unreachable::new(&error)),
        }
    }

    fn check_candidacy(
        &self,
        request: &VoteRequest<RaftTypes>,
    ) -> Result<(), Unreachable<RaftTypes>> {
        if self.vote_guard.allows_candidate(Instant::now(), request.last_log_id) {
            return Ok(());
        }
        Err(build_unreachable_error("another voter may have a more recent log"))
    }
}

impl RaftNetworkV2<RaftTypes> for RaftClient {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<RaftTypes>,
        rpc_option: RPCOption,
    ) -> Result<AppendResult<RaftTypes>, RPCError<RaftTypes>> {
        let timeout =
            if request.entries.is_empty() { rpc_option.hard_ttl() * 5 } else { APPEND_TIMEOUT };
        let response = self.send_request(RaftRequest::Append(request), timeout).await?;
        let RaftResponse::Append(result) = response else {
            return Err(build_mismatch_error().into());
        };
        Ok(match result {
            RaftAppendResult::Success(last_log_id) => Ok(last_log_id),
            RaftAppendResult::Conflict(log_id) => Err(AppendError::Conflict { log_id, hint: None }),
            RaftAppendResult::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        rpc_option: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        self.check_candidacy(&request)?;
        match self.send_request(RaftRequest::Vote(request), rpc_option.hard_ttl() * 2).await? {
            RaftResponse::Vote(response) => Ok(response),
            _ => Err(build_mismatch_error().into()),
        }
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<RaftTypes>,
        rpc_option: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        self.check_candidacy(&request)?;
        match self.send_request(RaftRequest::PreVote(request), rpc_option.hard_ttl()).await? {
            RaftResponse::Vote(response) => Ok(response),
            _ => Err(build_mismatch_error().into()),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<RaftTypes, SnapshotData>,
        cancel_signal: impl Future<Output = ReplicationClosed> + Send + 'static,
        rpc_option: RPCOption,
    ) -> Result<SnapshotResponse<RaftTypes>, StreamingError<RaftTypes>> {
        let request = RaftRequest::Snapshot(vote, snapshot.into());
        let response = tokio::select! {
            result = self.send_request(request, rpc_option.hard_ttl()) => result?,
            error = cancel_signal => return Err(error.into()),
        };
        match response {
            RaftResponse::Snapshot(response) => Ok(response),
            _ => Err(build_mismatch_error().into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<RaftTypes>,
        rpc_option: RPCOption,
    ) -> Result<TransferLeaderResponse<RaftTypes>, RPCError<RaftTypes>> {
        match self.send_request(RaftRequest::TransferLeader(request), rpc_option.hard_ttl()).await?
        {
            RaftResponse::TransferLeader(response) => Ok(response),
            _ => Err(build_mismatch_error().into()),
        }
    }
}
