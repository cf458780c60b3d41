//! The metadata record that a data directory stores for each topic.
//!
//! The extension of a topic record's file is its `TopicStage`. One rename therefore commits a
//! creation or a deletion, and startup can determine which partition directories to remove.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_io::Disk;

use crate::config::{LogConfig, SettingError};
use crate::envelope::{self, StoredFile};
use crate::ids::{LeaderEpoch, PartitionId, TopicId};
use crate::layout;

const NAME_BYTES_MAX: usize = 249;

/// The stored metadata of a topic: its id, name, partition count and settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicRecord {
    /// The topic id.
    pub id: TopicId,
    /// The topic name, which has passed [`check_topic_name`].
    pub name: String,
    /// The number of partitions in the topic.
    pub partition_count: u32,
    /// The directory's `unclean_start_count` when the topic was created, which corresponds to
    /// leader epoch 0.
    pub initial_unclean_start_count: i32,
    /// The topic-level configs, which override the broker's defaults.
    pub settings: BTreeMap<String, String>,
}

impl StoredFile for TopicRecord {
    const MAGIC: [u8; 4] = *b"ULTP";
}

/// The lifecycle stage of a topic record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicStage {
    /// The partitions are being created. Startup removes them.
    Creating,
    /// The topic's creation has been committed, and its partitions are served.
    Live,
    /// The partitions are being deleted. Startup completes the deletion.
    Deleting,
    /// A second record of a live topic whose partitions are being added. Startup removes the new
    /// partitions.
    AddingPartitions,
}

impl TopicStage {
    pub(crate) const ALL: [Self; 4] =
        [Self::Creating, Self::Live, Self::Deleting, Self::AddingPartitions];

    /// Returns the stage of a topic whose partitions at and after index `first_partition` are being
    /// created.
    pub fn from_first_partition(first_partition: u32) -> Self {
        if first_partition == 0 { Self::Creating } else { Self::AddingPartitions }
    }

    pub(crate) fn extension(self) -> &'static str {
        ["creating", "topic", "deleting", "growing"][self as usize]
    }
}

/// The parameters with which a shard serves a partition.
#[derive(Clone, Debug)]
pub struct PartitionSpec {
    /// The partition's topic id and index.
    pub id: PartitionId,
    /// The partition's directory.
    pub path: Arc<Path>,
    /// The topic's settings.
    pub config: Arc<LogConfig>,
    /// The leader epoch of new batches.
    pub leader_epoch: LeaderEpoch,
}

/// Validates `topic_name` against Kafka's naming rules, which also make the name a safe path
/// component.
pub fn check_topic_name(topic_name: &str) -> Result<(), &'static str> {
    let is_legal_character = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match topic_name {
        "" | "." | ".." => Err("a topic name cannot be empty, '.' or '..'"),
        _ if topic_name.len() > NAME_BYTES_MAX => Err("a topic name has at most 249 characters"),
        _ if !topic_name.bytes().all(is_legal_character) => {
            Err("a topic name has only ASCII letters, digits, '.', '_' and '-'")
        }
        _ => Ok(()),
    }
}

/// Returns whether `topic_name` belongs to one of Kafka's internal topics, which no user may create.
pub fn is_reserved_topic_name(topic_name: &str) -> bool {
    ["__consumer_offsets", "__transaction_state", "__share_group_state", "__cluster_metadata"]
        .contains(&topic_name)
}

/// Returns `topic_name` with each '.' replaced by '_'. As in Kafka, two topics with the same
/// collision key cannot both exist.
pub fn to_collision_key(topic_name: &str) -> String {
    topic_name.replace('.', "_")
}

impl TopicRecord {
    /// Builds the topic's `LogConfig` by applying its `settings` over `defaults`.
    pub fn build_config(
        &self,
        defaults: &BTreeMap<String, String>,
    ) -> Result<LogConfig, SettingError> {
        let mut merged_settings = defaults.clone();
        merged_settings.extend(self.settings.clone());
        // `internal.segment.bytes` is applied last, so that it overrides `segment.bytes`.
        let internal_setting = merged_settings.remove_entry("internal.segment.bytes");
        let settings = merged_settings
            .iter()
            .chain(internal_setting.as_ref().map(|(name, value)| (name, value)));
        let mut config =
            LogConfig::new(settings.map(|(name, value)| (name.as_str(), value.as_str())))?;
        config.uses_reserve = is_reserved_topic_name(&self.name);
        Ok(config)
    }

    /// Returns the leader epoch of the topic's partitions at the directory's `unclean_start_count`.
    pub fn compute_leader_epoch(&self, unclean_start_count: i32) -> LeaderEpoch {
        LeaderEpoch(unclean_start_count.saturating_sub(self.initial_unclean_start_count))
    }

    /// Returns the directory of partition `partition_index` in `data_directory`.
    pub(crate) fn get_partition_path(
        &self,
        data_directory: &Path,
        partition_index: u32,
    ) -> PathBuf {
        data_directory.join(format!("{}-{partition_index}", self.name))
    }

    /// Builds the `PartitionSpec` of partition `index` in `data_directory`.
    pub fn build_partition_spec(
        &self,
        data_directory: &Path,
        index: u32,
        config: Arc<LogConfig>,
        leader_epoch: LeaderEpoch,
    ) -> PartitionSpec {
        let id = PartitionId { topic: self.id, index };
        let path = self.get_partition_path(data_directory, index).into();
        PartitionSpec { id, path, config, leader_epoch }
    }

    pub(crate) fn get_record_path(&self, data_directory: &Path, stage: TopicStage) -> PathBuf {
        data_directory.join(layout::TOPICS_DIRECTORY).join(format!(
            "{}.{}",
            self.id,
            stage.extension()
        ))
    }

    /// Records that the partitions at and after index `first_partition` are being created. Fails
    /// with `AlreadyExists` if one of their directories exists, because a rollback would delete the
    /// directory.
    pub async fn begin_creation(
        &self,
        disk: &Disk,
        data_directory: &Path,
        first_partition: u32,
    ) -> io::Result<()> {
        for path in (first_partition..self.partition_count)
            .map(|index| self.get_partition_path(data_directory, index))
        {
            if disk.get_file_size(&path).await?.is_some() {
                let message = format!("{} exists, but belongs to no topic", path.display());
                return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
            }
        }
        let path =
            self.get_record_path(data_directory, TopicStage::from_first_partition(first_partition));
        envelope::replace_file(disk, &path, envelope::encode(self)).await
    }

    /// Marks the topic [`Live`](TopicStage::Live). The partitions at and after index
    /// `first_partition` must have been created.
    pub async fn commit_creation(
        &self,
        disk: &Disk,
        data_directory: &Path,
        first_partition: u32,
    ) -> io::Result<()> {
        disk.sync_directory(data_directory).await?;
        self.rename_record(
            disk,
            data_directory,
            TopicStage::from_first_partition(first_partition),
            TopicStage::Live,
        )
        .await
    }

    /// Durably replaces the record file of a live topic in `data_directory`.
    pub async fn store(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        let path = self.get_record_path(data_directory, TopicStage::Live);
        envelope::replace_file(disk, &path, envelope::encode(self)).await
    }

    /// Marks the topic [`Deleting`](TopicStage::Deleting) by renaming its record file, which needs
    /// no free disk space.
    pub async fn begin_deletion(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        self.rename_record(disk, data_directory, TopicStage::Live, TopicStage::Deleting).await
    }

    /// Durably deletes the topic's record file for `stage`. The partitions that the record file
    /// covers must have been removed.
    pub async fn remove_record(
        &self,
        disk: &Disk,
        data_directory: &Path,
        stage: TopicStage,
    ) -> io::Result<()> {
        disk.sync_directory(data_directory).await?;
        disk.remove_file(&self.get_record_path(data_directory, stage)).await?;
        // The topic name must not be reused until the removal is durable: a record file that
        // reappears after a power loss would make startup delete the new topic's files.
        disk.sync_directory(&data_directory.join(layout::TOPICS_DIRECTORY)).await
    }

    async fn rename_record(
        &self,
        disk: &Disk,
        data_directory: &Path,
        old_stage: TopicStage,
        new_stage: TopicStage,
    ) -> io::Result<()> {
        disk.rename(
            &self.get_record_path(data_directory, old_stage),
            &self.get_record_path(data_directory, new_stage),
        )
        .await?;
        disk.sync_directory(&data_directory.join(layout::TOPICS_DIRECTORY)).await
    }
}

/// Returns the topic name and partition index of each entry in `data_directory` that is named like a
/// partition but does not belong to `topics`.
pub(crate) async fn list_orphan_directories(
    disk: &Disk,
    data_directory: &Path,
    topics: &[TopicRecord],
) -> io::Result<Vec<(String, u32)>> {
    let partition_counts: HashMap<_, _> =
        topics.iter().map(|topic| (&*topic.name, topic.partition_count)).collect();
    let parse_orphan_directory = |directory_name: String| {
        let (name, index) =
            directory_name.rsplit_once('-').filter(|(name, _)| check_topic_name(name).is_ok())?;
        let index = index.parse().ok().filter(|index| {
            partition_counts.get(name).is_none_or(|partition_count| index >= partition_count)
        })?;
        Some((name.into(), index))
    };
    Ok(disk
        .list_directory(data_directory)
        .await?
        .into_iter()
        .filter_map(parse_orphan_directory)
        .collect())
}
