//! The static configuration of a cluster node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use uringlog_cluster::admin::AdminConfig;
use uringlog_cluster::controller::ControllerConfig;
use uringlog_cluster::image::NodeId;
use uringlog_wire::Address;

/// The configuration of one node's quorum thread.
#[derive(Clone, Debug)]
pub struct QuorumConfig {
    /// The value of `node.id`.
    pub node_id: NodeId,
    /// The value of `controller.quorum.voters`.
    pub voters: BTreeMap<NodeId, Address>,
    /// The node's data directory. Raft's files are in a subdirectory.
    pub data_directory: PathBuf,
    /// The value of `controller.quorum.election.timeout.ms`: the minimum time that a candidate
    /// waits for votes before it starts another election.
    pub election_timeout: Duration,
    /// The value of `controller.quorum.fetch.timeout.ms`: the minimum time without a message from
    /// the leader before a follower starts an election.
    pub fetch_timeout: Duration,
    /// The address that is advertised to clients, by listener name.
    pub client_addresses: BTreeMap<String, Address>,
    /// The address that is advertised to other nodes.
    pub peer_address: Address,
    /// The value of `broker.rack`.
    pub rack: Option<String>,
    /// The number of reactors, each of which has its own replication connections.
    pub core_count: u16,
    /// The timeouts that this node applies while it is the active controller.
    pub controller: ControllerConfig,
    /// The defaults and limits that this node applies to admin commands while it is the active controller.
    pub admin: AdminConfig,
}
