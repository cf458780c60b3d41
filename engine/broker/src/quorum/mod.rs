//! Connects the broker to `uringlog-quorum`, which runs the controller quorum in cluster mode.

mod host;
mod peer_listener;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use uringlog_cluster::image::NodeId;
use uringlog_quorum::{Quorum, QuorumConfig, QuorumError};
use uringlog_storage::raw::{DataDirectory, DirectoryMetadata, PartitionId, PartitionSpec};

use self::host::{BrokerHost, SharedStateCell, forward_event};
use self::peer_listener::PeerListener;
use crate::admin_config::build_admin_config;
use crate::context::{CrashGuard, QuorumHandle, SharedState};
use crate::error::BrokerError;
use crate::security::BrokerSecurity;
use crate::settings::Settings;

impl From<QuorumError> for BrokerError {
    fn from(error: QuorumError) -> Self {
        match error {
            QuorumError::Cluster(message) => Self::Cluster(message),
            QuorumError::Directory(error) => Self::Directory(error),
            QuorumError::Io(error) => Self::Io(error),
        }
    }
}

/// A cluster node whose quorum thread has not started yet.
pub(crate) struct PreparedQuorumNode {
    quorum: Quorum,
    shared_state_cell: SharedStateCell,
}

impl PreparedQuorumNode {
    /// Binds the inter-node port and opens the data directory. Returns the node, the directory and its stored replicas.
    pub(crate) fn open(
        settings: &Settings,
        security: &BrokerSecurity,
    ) -> Result<(Self, DataDirectory, Vec<PartitionSpec>), BrokerError> {
        let listener = PeerListener::bind(settings, security)?;
        let config = QuorumConfig {
            node_id: NodeId(settings.node_id),
            voters: settings.voters.clone(),
            data_directory: settings.data_directory.clone(),
            election_timeout: settings.quorum_timeouts.election,
            fetch_timeout: settings.quorum_timeouts.fetch,
            client_addresses: listener.client_addresses,
            peer_address: listener.peer_address,
            rack: settings.rack.clone(),
            core_count: settings.cores.len() as u16,
            controller: settings.replication,
            admin: build_admin_config(settings),
        };
        let (quorum, directory, replicas) =
            Quorum::open(config, listener.socket, listener.security)?;
        Ok((Self { quorum, shared_state_cell: SharedStateCell::default() }, directory, replicas))
    }

    pub(crate) fn create_handle(&self) -> QuorumHandle {
        let sender = self.quorum.sender();
        let shared_state_cell = self.shared_state_cell.clone();
        QuorumHandle::new(self.quorum.incarnation(), move |event| {
            forward_event(&sender, &shared_state_cell, event);
        })
    }

    /// Starts the quorum thread. `intact_replicas` lists the replicas that the reactors recovered without corruption.
    ///
    /// The thread returns the final `DirectoryMetadata`, and the error that stopped the reactors, if any.
    pub(crate) fn start(
        self,
        shared_state: Arc<SharedState>,
        intact_replicas: BTreeSet<PartitionId>,
    ) -> io::Result<JoinHandle<(DirectoryMetadata, Result<(), BrokerError>)>> {
        self.shared_state_cell.get_or_init(|| Arc::downgrade(&shared_state));
        let run_quorum =
            self.quorum.into_task(Arc::new(BrokerHost(shared_state.clone())), intact_replicas)?;
        thread::Builder::new().name("uringlog-node".into()).spawn(move || {
            let mut crash_guard = CrashGuard::new(shared_state);
            let quorum_exit = run_quorum();
            crash_guard.disarm();
            (quorum_exit.directory_metadata, quorum_exit.result.map_err(BrokerError::from))
        })
    }
}
