//! The channel from the reactors to the quorum thread. The channel depends on no Raft or async
//! runtime type.

use std::sync::Arc;

use uringlog_cluster::admin::AdminCommand;
use uringlog_cluster::controller::PartitionReport;
use uringlog_cluster::image::Incarnation;
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_storage::raw::PartitionId;

use super::RequestId;

/// A message to the quorum thread.
pub(crate) enum QuorumEvent {
    /// A command for the cluster's controller. The result is sent to the requester as a
    /// `ReactorMessage::Response`.
    Command(RequestId, AdminCommand),
    PartitionReports(Vec<(PartitionId, PartitionReport)>),
    /// Requests a connection to `peer`. Reactor `core` receives a `ReactorMessage::PeerConnectCompleted` with `key`.
    ConnectToPeer {
        core: usize,
        key: u32,
        peer: PeerConnectionId,
    },
    /// Transfers partition and controller leadership to other nodes, then stops the reactors.
    ControlledShutdown,
    /// Ends the quorum thread, after the reactors have exited.
    Terminate,
}

/// Sends events to the quorum thread without blocking.
///
/// The event queue is unbounded. Admission control limits the number of `QuorumEvent::Command`s,
/// and the numbers of replicas and peer connections limit the other events.
#[derive(Clone)]
pub(crate) struct QuorumHandle {
    /// Identifies this process run to the controller and to other replicas.
    pub(crate) incarnation: Incarnation,
    enqueue_event: Arc<dyn Fn(QuorumEvent) + Send + Sync>,
}

impl QuorumHandle {
    pub(crate) fn new(
        incarnation: Incarnation,
        enqueue_event: impl Fn(QuorumEvent) + Send + Sync + 'static,
    ) -> Self {
        Self { incarnation, enqueue_event: Arc::new(enqueue_event) }
    }

    pub(crate) fn send(&self, event: QuorumEvent) {
        (self.enqueue_event)(event);
    }
}
