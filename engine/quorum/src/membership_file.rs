//! Records which node and which cluster a data directory belongs to.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uringlog_cluster::image::{ClusterBootstrap, Incarnation, NodeId};
use uringlog_io::run_disk_job;
use uringlog_storage::raw::{
    Clock, DataDirectory, DirectoryError, DirectoryMetadata, StoredFile, read_file, store_file,
};
use uringlog_wire::format_cluster_id;
use uuid::Uuid;

use crate::config::QuorumConfig;
use crate::error::QuorumError;
use crate::peer::format_node_ids;

/// The node identity of a data directory. The file is stored in the same directory as the Raft vote, so that a node
/// that loses its vote also loses its `directory_id`, and rejoins as a different Raft member.
#[derive(Clone, Serialize, Deserialize)]
struct NodeFile {
    node: NodeId,
    incarnation: Incarnation,
    /// Whether `DirectoryMetadata::cluster_id` has been set to the id of the cluster.
    has_joined: bool,
    voters: BTreeSet<NodeId>,
}

impl StoredFile for NodeFile {
    const MAGIC: [u8; 4] = *b"ULND";
}

/// The kinds of data that the data directory contained at startup.
#[derive(Clone, Copy)]
pub(crate) struct DirectoryContents {
    /// Whether a standalone broker stored topics, users, ACLs or quotas in the data directory.
    pub(crate) has_standalone_metadata: bool,
    pub(crate) has_replicas: bool,
}

pub(crate) struct DirectoryMembership {
    data_directory: PathBuf,
    node_file: NodeFile,
    contents: DirectoryContents,
    /// The value of `NodeFile::incarnation` at startup, or `None` if the node file did not exist.
    pub(crate) previous_incarnation: Option<Incarnation>,
    pub(crate) directory_metadata: DirectoryMetadata,
}

fn get_node_file_path(data_directory: &Path) -> PathBuf {
    DataDirectory::get_controller_path(data_directory).join("node")
}

impl DirectoryMembership {
    /// Validates the stored node id and voters against `config`, and durably starts a new incarnation.
    pub(crate) fn open(
        config: &QuorumConfig,
        directory_metadata: DirectoryMetadata,
        contents: DirectoryContents,
    ) -> Result<Self, QuorumError> {
        let data_directory = config.data_directory.clone();
        let node_file_path = get_node_file_path(&data_directory);
        let controller_directory = DataDirectory::get_controller_path(&data_directory);
        let stored_file: Option<NodeFile> =
            run_disk_job(async |disk| read_file(disk, &node_file_path).await)
                .map_err(|error| QuorumError::from_read_error(&controller_directory, error))?;
        let previous_incarnation = stored_file.as_ref().map(|stored_file| stored_file.incarnation);
        let mut node_file = stored_file.unwrap_or_else(|| {
            let (directory_id, ..) = Uuid::new_v4().as_fields();
            NodeFile {
                node: config.node_id,
                incarnation: Incarnation { directory_id, start_number: 0 },
                has_joined: false,
                voters: BTreeSet::new(),
            }
        });
        if node_file.node != config.node_id {
            return Err(QuorumError::Cluster(format!(
                "{} is the directory of node {}, not of node {}",
                data_directory.display(),
                node_file.node,
                config.node_id
            )));
        }
        let voters = BTreeSet::from_iter(config.voters.keys().copied());
        if node_file.has_joined && node_file.voters != voters {
            return Err(QuorumError::Cluster(format!(
                "{} belongs to a cluster whose voters are {}, but --voters lists {}; a voter's address may change, but not its id",
                data_directory.display(),
                format_node_ids(&node_file.voters),
                format_node_ids(&voters)
            )));
        }
        node_file.voters = voters;
        let now_ms = Clock::default().now().unix_ms as u64;
        node_file.incarnation.start_number = now_ms.max(node_file.incarnation.start_number + 1);
        run_disk_job(async |disk| store_file(disk, &node_file_path, &node_file).await)
            .map_err(DirectoryError::from)?;
        Ok(Self { data_directory, node_file, contents, previous_incarnation, directory_metadata })
    }

    pub(crate) fn incarnation(&self) -> Incarnation {
        self.node_file.incarnation
    }

    /// Whether the data directory has standalone metadata that no cluster has imported.
    pub(crate) fn has_pending_import(&self) -> bool {
        self.contents.has_standalone_metadata && !self.node_file.has_joined
    }

    /// Returns the data directory's cluster id, or `None` for an empty directory, which can join any cluster.
    pub(crate) fn get_cluster_id(&self) -> Option<Uuid> {
        let DirectoryContents { has_standalone_metadata, has_replicas } = self.contents;
        (self.node_file.has_joined || has_standalone_metadata || has_replicas)
            .then_some(self.directory_metadata.cluster_id)
    }

    /// Durably records `bootstrap.cluster_id` in the data directory. Fails if the directory has another cluster's data.
    pub(crate) async fn join_cluster(
        &mut self,
        bootstrap: &ClusterBootstrap,
    ) -> Result<(), String> {
        let is_import_source =
            bootstrap.source_directory_id == Some(self.incarnation().directory_id);
        if self.get_cluster_id().is_some_and(|cluster_id| cluster_id != bootstrap.cluster_id)
            || (self.contents.has_standalone_metadata && !is_import_source)
        {
            return Err(format!(
                "{} holds data that does not belong to cluster {}; give this node an empty directory",
                self.data_directory.display(),
                format_cluster_id(bootstrap.cluster_id)
            ));
        }
        if self.node_file.has_joined {
            return Ok(());
        }
        self.directory_metadata.cluster_id = bootstrap.cluster_id;
        self.node_file.has_joined = true;
        let data_directory = self.data_directory.clone();
        let directory_metadata = self.directory_metadata.clone();
        let node_file = self.node_file.clone();
        let store_task = tokio::task::spawn_blocking(move || {
            run_disk_job(async |disk| {
                directory_metadata.store(disk, &data_directory).await?;
                DataDirectory::remove_standalone_metadata(disk, &data_directory).await?;
                store_file(disk, &get_node_file_path(&data_directory), &node_file).await
            })
        });
        store_task.await.map_err(io::Error::from).flatten().map_err(|error| error.to_string())
    }
}
