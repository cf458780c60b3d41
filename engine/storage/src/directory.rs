//! A data directory: its lock file, metadata and topic records. At most one process can have a data
//! directory open.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uringlog_io::{Disk, File, OpenMode};
use uuid::Uuid;

use crate::envelope::{self, FileError, StoredFile};
use crate::error::Error;
use crate::ids::PartitionId;
use crate::journal::JournalSet;
use crate::log::files;
use crate::topic::{
    PartitionSpec, TopicRecord, TopicStage, check_topic_name, list_orphan_directories,
};
use crate::{ballast, layout, node};

/// The maximum number of attempts to lock a data directory. Retries are needed because a killed
/// process can hold the lock until the kernel has released its io_uring instance.
const LOCK_ATTEMPTS_MAX: u32 = 100;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The contents of a data directory's `uringlog.meta` file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryMetadata {
    /// The cluster id, generated randomly when the data directory was created.
    pub cluster_id: Uuid,
    /// The number of starts after an unclean shutdown. Each increments every partition's leader
    /// epoch.
    pub unclean_start_count: i32,
    /// The exclusive upper bound of the producer ids that may have been allocated.
    pub producer_id_limit: i64,
    /// Whether the last process that opened the data directory synced all logs before it stopped.
    pub is_clean_shutdown: bool,
}

impl StoredFile for DirectoryMetadata {
    const MAGIC: [u8; 4] = *b"ULID";
}

impl DirectoryMetadata {
    /// Durably replaces `uringlog.meta` in `data_directory`.
    pub async fn store(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        envelope::replace_file(
            disk,
            &data_directory.join(layout::METADATA_FILE),
            envelope::encode(self),
        )
        .await
    }
}

/// The broker settings that were changed at run time, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DynamicConfig {
    /// The cluster-wide settings.
    pub cluster_settings: BTreeMap<String, String>,
    /// The settings of this node, which override `cluster_settings`.
    pub node_settings: BTreeMap<String, String>,
}

impl StoredFile for DynamicConfig {
    const MAGIC: [u8; 4] = *b"ULST";
}

impl DynamicConfig {
    /// Reads the dynamic settings in `data_directory`. Returns an empty `DynamicConfig` if the file
    /// does not exist.
    pub async fn read(disk: &Disk, data_directory: &Path) -> Result<Self, FileError> {
        Ok(envelope::read(disk, &data_directory.join(layout::DYNAMIC_CONFIG))
            .await?
            .unwrap_or_default())
    }

    /// Durably replaces the dynamic settings file in `data_directory`.
    pub async fn store(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        envelope::replace_file(
            disk,
            &data_directory.join(layout::DYNAMIC_CONFIG),
            envelope::encode(self),
        )
        .await
    }
}

/// The error of opening a data directory.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    /// Another process holds the directory's lock.
    #[error("{} is in use by another process; stop that one, or choose another directory", .0.display())]
    Locked(PathBuf),
    /// The directory has a `topics` or `meta.properties` entry, but no `uringlog.meta` file.
    #[error(
        "{} contains {entry_name} but no {}: it belongs to another program, or that file was lost (see uringlog verify)",
        .path.display(), layout::METADATA_FILE
    )]
    MissingMetadata {
        /// The path of the data directory.
        path: PathBuf,
        /// The name of the existing entry: `topics` or `meta.properties`.
        entry_name: String,
    },
    /// The directory belongs to a cluster node. A standalone process could read replicas that lag
    /// their leaders, and the cluster would truncate any records that it appended.
    #[error("{} belongs to a node of a cluster; serve it with that node's --node-id and --voters", .0.display())]
    ClusterNode(PathBuf),
    /// The metadata file or a topic record could not be read or written.
    #[error(transparent)]
    File(#[from] FileError),
}

impl From<io::Error> for DirectoryError {
    fn from(error: io::Error) -> Self {
        Self::File(error.into())
    }
}

/// An open data directory, which stays locked against other processes until the value is dropped.
#[derive(Debug)]
pub struct DataDirectory {
    /// The path of the data directory.
    pub path: PathBuf,
    /// The metadata that was stored when the directory was opened.
    pub metadata: DirectoryMetadata,
    /// The live topics when the directory was opened, sorted by name.
    pub topics: Vec<TopicRecord>,
    /// Whether the previous process that opened the data directory stopped without syncing all
    /// logs.
    pub(crate) had_unclean_shutdown: bool,
    _lock_file: File,
}

impl DataDirectory {
    /// Opens or creates `path`, and removes the topics whose creation or deletion was interrupted.
    /// The stored `is_clean_shutdown` is false until the metadata is stored again.
    ///
    /// Waiting for the directory lock may block the thread for up to two seconds.
    pub async fn open(disk: &Disk, path: &Path) -> Result<Self, DirectoryError> {
        if node::is_cluster_node(disk, path).await? {
            return Err(DirectoryError::ClusterNode(path.into()));
        }
        let directory = Self::load_locked_directory(disk, path).await?;
        if let [(name, index), other_orphans @ ..] =
            &list_orphan_directories(disk, path, &directory.topics).await?[..]
        {
            let other_orphan_count = other_orphans.len();
            tracing::warn!(
                "{name}-{index} and {other_orphan_count} more in {} belong to no topic, and are ignored; see uringlog verify",
                path.display()
            );
        }

        Ok(directory)
    }

    /// Like [`Self::open`], but for a cluster node, and also returns its replicas. The directory
    /// has topics only if it was standalone before, and the cluster has not yet [imported
    /// them](Self::remove_standalone_metadata).
    pub async fn open_node(
        disk: &Disk,
        path: &Path,
    ) -> Result<(Self, Vec<PartitionSpec>), DirectoryError> {
        let directory = Self::load_locked_directory(disk, path).await?;
        create_directories(disk, &Self::get_controller_path(path)).await?;
        Ok((directory, node::list_replicas(disk, path, true).await?))
    }

    /// Returns the path of the controller subdirectory of `data_directory`.
    pub fn get_controller_path(data_directory: &Path) -> PathBuf {
        data_directory.join(layout::CONTROLLER_DIRECTORY)
    }

    /// Deletes the topic records, dynamic settings and access file in `data_directory`, and keeps the
    /// partitions.
    pub async fn remove_standalone_metadata(disk: &Disk, data_directory: &Path) -> io::Result<()> {
        disk.remove_file(&data_directory.join(layout::ACCESS_FILE)).await?;
        let topics_directory = data_directory.join(layout::TOPICS_DIRECTORY);
        for file_name in disk.list_directory(&topics_directory).await? {
            disk.remove_file(&topics_directory.join(file_name)).await?;
        }
        disk.remove_file(&data_directory.join(layout::DYNAMIC_CONFIG)).await?;
        disk.remove_file(&data_directory.join(layout::STARTUP_DEFAULTS)).await?;
        disk.sync_directory(&topics_directory).await?;
        disk.sync_directory(data_directory).await
    }

    async fn load_locked_directory(disk: &Disk, path: &Path) -> Result<Self, DirectoryError> {
        create_directories(disk, path).await?;
        // Validate before locking, so that no file is created in another program's directory.
        if read_metadata(disk, path).await?.is_none() {
            sync_ancestors(disk, path).await?;
        }
        let lock_file = lock_directory(disk, path, OpenMode::Create).await?;
        ballast::check_disk_space(disk, path, &disk.open(path, OpenMode::Read).await?).await?;
        let mut metadata = read_metadata(disk, path).await?.unwrap_or_else(|| DirectoryMetadata {
            cluster_id: Uuid::new_v4(),
            unclean_start_count: 0,
            producer_id_limit: 0,
            is_clean_shutdown: true,
        });
        let had_unclean_shutdown = !metadata.is_clean_shutdown;
        metadata.unclean_start_count += i32::from(had_unclean_shutdown);
        metadata.is_clean_shutdown = false;
        metadata.store(disk, path).await?;
        for subdirectory_name in [layout::TOPICS_DIRECTORY, layout::JOURNAL_DIRECTORY] {
            create_directories(disk, &path.join(subdirectory_name)).await?;
        }
        // Sync the directories, because recovery relies on the previous process's directory
        // changes, which may be only in the page cache.
        for directory in
            [path, &path.join(layout::TOPICS_DIRECTORY), &path.join(layout::JOURNAL_DIRECTORY)]
        {
            disk.sync_directory(directory).await?;
        }

        let topic_records: Vec<_> =
            read_topics(disk, path).await?.into_iter().collect::<Result<_, _>>()?;
        let (live_records, incomplete_records): (Vec<_>, Vec<_>) =
            topic_records.into_iter().partition(|(_, stage)| *stage == TopicStage::Live);
        let mut topics: Vec<_> = live_records.into_iter().map(|(topic, _)| topic).collect();
        for (topic, stage) in incomplete_records {
            let get_live_partition_count = || {
                topics
                    .iter()
                    .find(|live_topic| live_topic.id == topic.id)
                    .unwrap_or(&topic)
                    .partition_count
            };
            for partition_index in
                if stage == TopicStage::AddingPartitions { get_live_partition_count() } else { 0 }
                    ..topic.partition_count
            {
                files::remove_partition_directory(
                    disk,
                    &topic.get_partition_path(path, partition_index),
                )
                .await?;
            }
            topic.remove_record(disk, path, stage).await?;
        }
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self {
            path: path.into(),
            metadata,
            topics,
            had_unclean_shutdown,
            _lock_file: lock_file,
        })
    }

    /// Completes startup, once every partition has been recovered. Deletes the journals, except for
    /// the entries of `offline_partitions`, and creates the 1 MiB ballast file.
    pub async fn complete_startup(
        &self,
        disk: &Disk,
        journals: &JournalSet,
        offline_partitions: &[PartitionId],
    ) {
        // Journal replay is idempotent, so a full disk need not prevent startup.
        if let Err(error) = journals.remove_replayed_files(disk, offline_partitions).await {
            tracing::warn!(
                "cannot delete the replayed journals in {}; the next startup replays them again: {error}",
                self.path.display()
            );
        }
        if let Err(error) = ballast::create_file_if_missing(disk, &self.path).await {
            tracing::warn!("cannot create the ballast file in {}: {error}", self.path.display());
        }
    }
}

/// Durably creates the directory `path` and its missing ancestors.
pub(crate) async fn create_directories(disk: &Disk, path: &Path) -> io::Result<()> {
    let mut missing_directories = Vec::new();
    for ancestor in path.ancestors().filter(|ancestor| !ancestor.as_os_str().is_empty()) {
        if disk.get_file_size(ancestor).await?.is_some() {
            break;
        }
        missing_directories.push(ancestor);
    }
    for directory in missing_directories.into_iter().rev() {
        disk.create_directory(directory).await?;
        disk.sync_directory(layout::get_parent(directory)).await?;
    }
    Ok(())
}

/// Syncs every ancestor of `path`, which another process may have created without a sync. An
/// unreadable or read-only ancestor was not created for `path`, and is skipped.
async fn sync_ancestors(disk: &Disk, path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    for ancestor in std::path::absolute(path)?.ancestors().skip(1) {
        match disk.sync_directory(ancestor).await {
            Err(error)
                if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | InvalidInput) => {
            }
            result => result?,
        }
    }
    Ok(())
}

pub(crate) async fn lock_directory(
    disk: &Disk,
    path: &Path,
    mode: OpenMode,
) -> Result<File, DirectoryError> {
    let lock_file = disk.open(&path.join(layout::LOCK_FILE), mode).await?;
    for _ in 0..LOCK_ATTEMPTS_MAX {
        match disk.lock(&lock_file).await {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
            }
            result => return Ok(result.map(|()| lock_file)?),
        }
    }
    Err(DirectoryError::Locked(path.into()))
}

/// Returns the metadata of the data directory at `path`, or `None` if it is uninitialized.
pub(crate) async fn read_metadata(
    disk: &Disk,
    path: &Path,
) -> Result<Option<DirectoryMetadata>, DirectoryError> {
    let metadata = envelope::read(disk, &path.join(layout::METADATA_FILE)).await?;
    let is_log_entry =
        |name: &String| name == layout::TOPICS_DIRECTORY || name == "meta.properties";
    if metadata.is_none()
        && let Some(entry_name) = disk.list_directory(path).await?.into_iter().find(is_log_entry)
    {
        return Err(DirectoryError::MissingMetadata { path: path.into(), entry_name });
    }
    Ok(metadata)
}

/// Returns each topic record with its stage, or its read error, ordered by topic id.
pub(crate) async fn read_topics(
    disk: &Disk,
    data_directory: &Path,
) -> io::Result<Vec<Result<(TopicRecord, TopicStage), FileError>>> {
    let directory = data_directory.join(layout::TOPICS_DIRECTORY);
    let mut topics = Vec::new();
    for path in disk.list_directory(&directory).await?.into_iter().map(|name| directory.join(name))
    {
        let has_stage_extension =
            |stage: &TopicStage| path.extension() == Some(stage.extension().as_ref());
        let Some(stage) = TopicStage::ALL.into_iter().find(has_stage_extension) else { continue };
        topics.push(envelope::read::<TopicRecord>(disk, &path).await.and_then(|topic| {
            let valid_topic = topic.filter(|topic| check_topic_name(&topic.name).is_ok());
            valid_topic.map(|topic| (topic, stage)).ok_or(FileError::Corrupt(path))
        }));
    }
    Ok(topics)
}

impl From<DirectoryError> for Error {
    fn from(error: DirectoryError) -> Self {
        match error {
            DirectoryError::Locked(path) => Self::Locked(path.into()),
            DirectoryError::MissingMetadata { .. } | DirectoryError::ClusterNode(_) => {
                Self::invalid(error)
            }
            DirectoryError::File(error) => error.into(),
        }
    }
}
