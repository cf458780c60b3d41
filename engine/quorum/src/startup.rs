//! Opens a node's data directory before the reactors start, and runs the quorum thread after they have started.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use uringlog_cluster::access::AccessMetadata;
use uringlog_cluster::controller::BrokerHeartbeat;
use uringlog_cluster::image::{BrokerRegistration, Incarnation, REPLICATION_SETTING_NAMES};
use uringlog_io::{Socket, run_disk_job};
use uringlog_storage::raw::{
    AccessFile, DataDirectory, DirectoryError, DirectoryMetadata, DynamicConfig, PartitionId,
    PartitionSpec,
};

use crate::config::QuorumConfig;
use crate::error::QuorumError;
use crate::host::QuorumHost;
use crate::membership_file::{DirectoryContents, DirectoryMembership};
use crate::node::{QuorumNode, RaftMember};
use crate::peer::{PeerConnector, PeerSecurity};
use crate::raft::start_raft;
use crate::raft_types::to_raft_id;
use crate::rpc::{BootstrapInfo, StandaloneImport};
use crate::sender::{QuorumRequest, QuorumSender};
use crate::storage::{RaftStorage, RaftWriter};
use crate::vote_guard::VoteGuard;

/// A node whose stored state is loaded, and which has not contacted other nodes yet.
pub struct Quorum {
    config: QuorumConfig,
    listener: Socket,
    security: PeerSecurity,
    registration: BrokerRegistration,
    membership: DirectoryMembership,
    bootstrap_info: BootstrapInfo,
    storage: RaftStorage,
    writer: RaftWriter,
    sender: QuorumSender,
    requests: mpsc::UnboundedReceiver<QuorumRequest>,
}

/// The final state of the quorum thread.
pub struct QuorumExit {
    /// The directory's metadata, whose `cluster_id` changes when the node first joins a cluster.
    pub directory_metadata: DirectoryMetadata,
    /// The error that stopped the reactors, if there was one.
    pub result: Result<(), QuorumError>,
}

/// Takes `directory.topics`, and reads the `DynamicConfig` and `AccessMetadata` that a standalone
/// broker stored in `path`. Returns `None` if there are no topics and no access metadata.
fn load_standalone_import(
    directory: &mut DataDirectory,
    path: &Path,
) -> Result<Option<StandaloneImport>, DirectoryError> {
    let dynamic_config = run_disk_job(async |disk| DynamicConfig::read(disk, path).await)?;
    let access_metadata: AccessMetadata =
        run_disk_job(async |disk| AccessFile::read(disk, path).await)?;
    let topics = std::mem::take(&mut directory.topics);
    Ok((!topics.is_empty() || access_metadata != AccessMetadata::default()).then(|| {
        StandaloneImport {
            directory_metadata: directory.metadata.clone(),
            topics,
            dynamic_config,
            access: access_metadata,
        }
    }))
}

impl Quorum {
    /// Locks and loads `config.data_directory`. Returns the quorum, the opened directory and its stored replicas.
    ///
    /// `listener` is the socket on which other nodes connect.
    pub fn open(
        config: QuorumConfig,
        listener: Socket,
        security: PeerSecurity,
    ) -> Result<(Self, DataDirectory, Vec<PartitionSpec>), QuorumError> {
        let path = &config.data_directory;
        let (mut directory, replicas) =
            run_disk_job(async |disk| DataDirectory::open_node(disk, path).await)?;
        let standalone_import = load_standalone_import(&mut directory, path)?.map(Arc::new);
        // Mode 0700 is required, because the Raft log contains the users' credentials.
        let controller_directory = DataDirectory::get_controller_path(path);
        fs::set_permissions(&controller_directory, PermissionsExt::from_mode(0o700))?;
        let directory_contents = DirectoryContents {
            has_standalone_metadata: standalone_import.is_some(),
            has_replicas: !replicas.is_empty(),
        };
        let membership =
            DirectoryMembership::open(&config, directory.metadata.clone(), directory_contents)?;
        let writer = RaftWriter::start_thread(controller_directory.clone())?;
        let storage = run_disk_job(async |disk| {
            RaftStorage::load(disk, &controller_directory, &writer).await
        })
        .map_err(|error| QuorumError::from_read_error(&controller_directory, error))?;
        let mut replication_settings = config.admin.topic_defaults.clone();
        replication_settings.retain(|name, _| REPLICATION_SETTING_NAMES.contains(&name.as_str()));
        let registration = BrokerRegistration {
            incarnation: membership.incarnation(),
            unclean_start_count: directory.metadata.unclean_start_count,
            addresses: config.client_addresses.clone(),
            peer_address: config.peer_address.clone(),
            rack: config.rack.clone(),
            core_count: config.core_count,
            replication_settings,
        };
        let is_initialized = standalone_import.is_none() && membership.get_cluster_id().is_some();
        let bootstrap_info = BootstrapInfo { is_initialized, standalone_import };
        let (sender, requests) = QuorumSender::create_channel();
        let quorum = Self {
            config,
            listener,
            security,
            registration,
            membership,
            bootstrap_info,
            storage,
            writer,
            sender,
            requests,
        };
        Ok((quorum, directory, replicas))
    }

    /// Returns the incarnation that identifies this process to the controller and to other replicas.
    pub fn incarnation(&self) -> Incarnation {
        self.registration.incarnation
    }

    /// Returns a `QuorumSender`, whose requests are queued until the quorum thread starts.
    pub fn sender(&self) -> QuorumSender {
        self.sender.clone()
    }

    /// Returns the body of the quorum thread, which runs until [`QuorumSender::terminate`].
    ///
    /// `intact_replicas` are the replicas that the reactors have recovered without corruption.
    pub fn into_task(
        self,
        host: Arc<dyn QuorumHost>,
        intact_replicas: BTreeSet<PartitionId>,
    ) -> io::Result<impl FnOnce() -> QuorumExit + Send> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(move || {
            let initial_metadata = self.membership.directory_metadata.clone();
            let result = runtime.block_on(self.run_node(host.clone(), intact_replicas));
            // Unlike dropping `runtime`, `shutdown_background` does not wait for a DNS lookup that is in progress.
            runtime.shutdown_background();
            result.unwrap_or_else(|error| {
                host.stop_reactors();
                QuorumExit { directory_metadata: initial_metadata, result: Err(error.into()) }
            })
        })
    }

    async fn run_node(
        mut self,
        host: Arc<dyn QuorumHost>,
        intact_replicas: BTreeSet<PartitionId>,
    ) -> io::Result<QuorumExit> {
        let config = self.config;
        let controller_directory = DataDirectory::get_controller_path(&config.data_directory);
        let listener = TcpListener::from_std(self.listener.to_listener()?)?;
        let image = self.storage.state_machine.subscribe_to_image();
        let connector = Arc::new(PeerConnector::new(
            config.node_id,
            config.voters.clone(),
            config.fetch_timeout,
            self.security,
            self.membership.get_cluster_id(),
            image.clone(),
        ));
        let vote_guard =
            Arc::new(VoteGuard::new(config.voters.len(), config.controller.session_timeout));
        if self.membership.previous_incarnation.is_none() {
            vote_guard.disable();
        }
        let log = self.storage.log.clone();
        let raft_id = to_raft_id(config.node_id, self.registration.incarnation.directory_id);
        let raft =
            start_raft(&config, raft_id, self.storage, connector.clone(), vote_guard.clone())
                .await?;
        let heartbeat = BrokerHeartbeat {
            node: config.node_id,
            registration: self.registration,
            intact_replicas: Some(intact_replicas.into()),
            previous_incarnation: self.membership.previous_incarnation,
            image_version: 0,
            is_shutting_down: false,
            reports: Vec::new(),
        };
        let raft_member = RaftMember { raft: raft.clone(), log, vote_guard, image };
        let node =
            QuorumNode::new(config, host, connector, raft_member, heartbeat, self.bootstrap_info);

        node.run_tasks(listener, self.requests, &mut self.membership).await;

        self.writer.disable_retries();
        let _ = raft.shutdown().await;
        self.writer.shutdown().await;
        let fatal_error = node.take_fatal_error();
        if fatal_error.is_some() && !node.is_initialized() && self.membership.has_pending_import() {
            // No cluster has imported the topics, so a standalone broker may open the directory again.
            let _ = fs::remove_dir_all(controller_directory);
        }
        Ok(QuorumExit {
            directory_metadata: self.membership.directory_metadata,
            result: fatal_error.map_or(Ok(()), Err),
        })
    }
}
