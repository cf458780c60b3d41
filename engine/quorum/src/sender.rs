//! The channel from the broker's threads to the quorum thread.

use tokio::sync::mpsc;
use uringlog_cluster::admin::{AdminCommand, CommandResult};
use uringlog_cluster::controller::PartitionReport;
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_storage::raw::PartitionId;
use uringlog_wire::Stream;

use crate::host::Callback;

pub(crate) enum QuorumRequest {
    Command(AdminCommand, Callback<CommandResult>),
    PartitionReports(Vec<(PartitionId, PartitionReport)>),
    Dial { core: usize, peer: PeerConnectionId, on_complete: Callback<Option<Box<Stream>>> },
    ControlledShutdown,
    Terminate,
}

/// Sends requests to the quorum thread without blocking. The queue is unbounded, so the caller must
/// limit its outstanding requests. After the thread has exited, requests are dropped.
#[derive(Clone)]
pub struct QuorumSender(mpsc::UnboundedSender<QuorumRequest>);

impl QuorumSender {
    pub(crate) fn create_channel() -> (Self, mpsc::UnboundedReceiver<QuorumRequest>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    fn send_request(&self, request: QuorumRequest) {
        let _ = self.0.send(request);
    }

    /// Executes `command` on the cluster's controller.
    pub fn submit_command(&self, command: AdminCommand, on_complete: Callback<CommandResult>) {
        self.send_request(QuorumRequest::Command(command, on_complete));
    }

    /// Adds `reports` to the next heartbeat to the controller.
    pub fn report_partitions(&self, reports: Vec<(PartitionId, PartitionReport)>) {
        self.send_request(QuorumRequest::PartitionReports(reports));
    }

    /// Opens a replication connection from the reactor `core` to `peer`. `on_complete` receives `None` if the dial
    /// fails.
    pub fn dial_peer(
        &self,
        core: usize,
        peer: PeerConnectionId,
        on_complete: Callback<Option<Box<Stream>>>,
    ) {
        self.send_request(QuorumRequest::Dial { core, peer, on_complete });
    }

    /// Transfers partition and controller leadership to other nodes, and then stops the reactors.
    pub fn start_controlled_shutdown(&self) {
        self.send_request(QuorumRequest::ControlledShutdown);
    }

    /// Ends the quorum thread. The reactors must have exited.
    pub fn terminate(&self) {
        self.send_request(QuorumRequest::Terminate);
    }
}
