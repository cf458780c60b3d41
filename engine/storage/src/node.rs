//! The replica directories of a cluster node. The controller stores the topics, so each replica
//! directory has a metadata file with its partition id.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_io::Disk;

use crate::config::LogConfig;
use crate::envelope::{self, FileError, StoredFile};
use crate::ids::{LeaderEpoch, PartitionId};
use crate::layout::{self, SegmentFileKind};
use crate::log::{LogState, files};
use crate::topic::{PartitionSpec, list_orphan_directories};

/// The contents of a replica's `replica` file, which identifies the partition even if the
/// checkpoint is corrupt. Deleting a replica removes the `replica` file last.
#[derive(Serialize, Deserialize)]
struct ReplicaMetadata(PartitionId);

impl StoredFile for ReplicaMetadata {
    const MAGIC: [u8; 4] = *b"ULRP";
}

pub(crate) async fn is_cluster_node(disk: &Disk, data_directory: &Path) -> io::Result<bool> {
    Ok(disk.get_file_size(&data_directory.join(layout::CONTROLLER_DIRECTORY)).await?.is_some())
}

async fn read_file_if_valid<S: StoredFile>(
    disk: &Disk,
    path: &Path,
) -> Result<Option<S>, FileError> {
    match envelope::read(disk, path).await {
        Err(FileError::Corrupt(_)) => Ok(None),
        result => result,
    }
}

/// Returns the replicas in `data_directory`, with `retention.ms=-1`. If `should_repair` is true,
/// recreates each missing `REPLICA_METADATA_FILE` from the checkpoint.
pub(crate) async fn list_replicas(
    disk: &Disk,
    data_directory: &Path,
    should_repair: bool,
) -> Result<Vec<PartitionSpec>, FileError> {
    let config =
        Arc::new(LogConfig::new([("retention.ms", "-1")]).expect("retention.ms=-1 is valid"));
    let mut replica_specs = Vec::new();
    for (name, index) in list_orphan_directories(disk, data_directory, &[]).await? {
        let path = data_directory.join(format!("{name}-{index}"));
        let mut id = read_file_if_valid(disk, &path.join(layout::REPLICA_METADATA_FILE))
            .await?
            .map(|ReplicaMetadata(id)| id);
        if id.is_none() {
            id = read_file_if_valid::<LogState>(disk, &path.join(layout::CHECKPOINT_FILE))
                .await?
                .map(|checkpoint| checkpoint.id);
            if let Some(id) = id.filter(|_| should_repair) {
                envelope::store(
                    disk,
                    &path.join(layout::REPLICA_METADATA_FILE),
                    &ReplicaMetadata(id),
                )
                .await?;
            }
        }
        replica_specs.extend(id.filter(|id| id.index == index).map(|id| PartitionSpec {
            id,
            path: path.into(),
            config: config.clone(),
            leader_epoch: LeaderEpoch(i32::MAX),
        }));
    }
    Ok(replica_specs)
}

/// Durably creates a replica at `path` with the empty `log`, and replaces any files of an earlier
/// attempt.
pub(crate) async fn create_replica(disk: &Disk, path: &Path, log: &mut LogState) -> io::Result<()> {
    if disk.get_file_size(path).await?.is_some() {
        let metadata =
            read_file_if_valid::<ReplicaMetadata>(disk, &path.join(layout::REPLICA_METADATA_FILE))
                .await
                .map_err(io::Error::other)?;
        let is_same_partition =
            metadata.is_some_and(|ReplicaMetadata(id)| id.index == log.id.index);
        for file_name in disk.list_directory(path).await?.iter().filter(|file_name| {
            !is_same_partition && SegmentFileKind::Log.parse_base_offset(file_name).is_some()
        }) {
            if disk.get_file_size(&path.join(file_name)).await? > Some(0) {
                let message = format!(
                    "{} has records of an unknown topic; move it out of the data directory",
                    path.display()
                );
                return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
            }
        }
        files::remove_partition_directory(disk, path).await?;
    }
    files::create_partition_directory(disk, path, log).await?;
    envelope::store(disk, &path.join(layout::REPLICA_METADATA_FILE), &ReplicaMetadata(log.id))
        .await?;
    disk.sync_directory(layout::get_parent(path)).await
}

/// Moves the corrupt replica at `path` to its quarantine path. If the quarantine path exists, it
/// contains a more complete copy, so `path` is deleted instead.
pub(crate) async fn quarantine_replica(
    disk: &Disk,
    path: &Path,
    id: PartitionId,
) -> io::Result<()> {
    let quarantine_path = layout::get_quarantine_path(path, id);
    if disk.get_file_size(&quarantine_path).await?.is_some() {
        files::remove_partition_directory(disk, path).await
    } else {
        disk.rename(path, &quarantine_path).await
    }
}
