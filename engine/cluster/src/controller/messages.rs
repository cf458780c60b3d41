//! The messages from nodes to the controller. Any message may be lost, duplicated or delayed.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_storage::Offset;
use uringlog_storage::raw::{LeaderEpoch, PartitionId};

use super::log_comparison::LogReport;
use crate::image::{BrokerRegistration, Incarnation, NodeId};

/// The heartbeat that a node sends to each voter periodically, and immediately when any field
/// changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokerHeartbeat {
    /// The id of the sending node.
    pub node: NodeId,
    /// The sender's registration.
    pub registration: BrokerRegistration,
    /// The replicas that the sender recovered without corruption. `None` once this incarnation is registered.
    pub intact_replicas: Option<Arc<BTreeSet<PartitionId>>>,
    /// The incarnation stored in the sender's data directory before the current start, if any.
    pub previous_incarnation: Option<Incarnation>,
    /// The version of the sender's metadata image.
    pub image_version: u64,
    /// Whether the sender has begun a controlled shutdown.
    pub is_shutting_down: bool,
    /// The pending reports of the sender's replicas.
    pub reports: Vec<(PartitionId, PartitionReport)>,
}

/// The leader epoch of a log's last batch, and the log end offset. An election prefers the log with
/// the greater `LogEnd`.
pub type LogEnd = (Option<LeaderEpoch>, Offset);

/// A replica's request or report to the controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionReport {
    /// The leader requests an ISR change.
    AlterIsr {
        /// The version of the partition registration that the request is based on.
        version: u32,
        /// The lagging followers to remove from the ISR.
        removed_replicas: Vec<NodeId>,
        /// The caught-up followers to add to the ISR, each with its incarnation.
        added_replicas: Vec<(NodeId, Incarnation)>,
    },
    /// The leader is ready to transfer leadership to the partition's `successor`. The field is the
    /// version of the partition registration.
    TransferLeadership(u32),
    /// The sender's log is corrupt or not writable. The field is the current leader epoch.
    ReplicaFailed(LeaderEpoch),
    /// The leader epoch of a leaderless partition, and the sender's [`LogReport`], or `None` if the
    /// sender has no log.
    LogState(LeaderEpoch, Option<LogReport>),
    /// The leader lacks records that the sender has stored as committed. The field is the leader's
    /// epoch.
    LeaderIncomplete(LeaderEpoch),
}
