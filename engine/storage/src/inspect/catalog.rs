//! The metadata and topics of an inspected directory. Lost topic records are reconstructed from the
//! partitions' checkpoints.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uringlog_io::{Disk, File, OpenMode};
use uuid::Uuid;

use super::Finding;
use crate::config::LogConfig;
use crate::directory::{self, DirectoryError, DirectoryMetadata, create_directories};
use crate::envelope::{self, FileError};
use crate::ids::{LeaderEpoch, PartitionId};
use crate::log::LogState;
use crate::topic::{PartitionSpec, TopicRecord, TopicStage, list_orphan_directories};
use crate::topic_rules::StartupDefaults;
use crate::{layout, node};

pub(super) struct DirectoryCatalog {
    data_directory: PathBuf,
    metadata: DirectoryMetadata,
    is_metadata_missing: bool,
    topics: Vec<TopicRecord>,
    /// The subset of `topics` whose record files must be rewritten.
    missing_topics: Vec<TopicRecord>,
    corrupt_files: Vec<PathBuf>,
    /// The hosted partitions, if the directory belongs to a cluster node.
    pub(super) replica_specs: Option<Vec<PartitionSpec>>,
    pub(super) findings: Vec<Finding>,
    _lock_file: Option<File>,
}

impl DirectoryCatalog {
    pub(super) async fn read(
        disk: &Disk,
        data_directory: &Path,
        now_ms: i64,
    ) -> Result<Self, DirectoryError> {
        let entry_names = disk.list_directory(data_directory).await?;
        let has_entry =
            |expected_name| entry_names.iter().any(|entry_name| entry_name == expected_name);
        if !has_entry(layout::METADATA_FILE) && !has_entry(layout::TOPICS_DIRECTORY) {
            let message = format!("{} is not a uringlog data directory", data_directory.display());
            return Err(io::Error::new(io::ErrorKind::NotFound, message).into());
        }
        let lock_file = if has_entry(layout::LOCK_FILE) {
            Some(directory::lock_directory(disk, data_directory, OpenMode::Read).await?)
        } else {
            None
        };
        let metadata_path = data_directory.join(layout::METADATA_FILE);
        let stored_metadata = match envelope::read::<DirectoryMetadata>(disk, &metadata_path).await
        {
            Err(FileError::Corrupt(_)) => None,
            stored_metadata => stored_metadata?,
        };
        let mut catalog = Self {
            data_directory: data_directory.into(),
            is_metadata_missing: stored_metadata.is_none(),
            findings: Vec::from_iter(stored_metadata.is_none().then(|| {
                Finding::new_corruption(
                    &metadata_path,
                    "the file is missing or corrupt; repair assigns a new cluster id",
                )
            })),
            // Derive `unclean_start_count` and `producer_id_limit` from `now_ms`, so that they
            // exceed any value that the lost metadata can have contained.
            metadata: stored_metadata.unwrap_or(DirectoryMetadata {
                cluster_id: Uuid::new_v4(),
                unclean_start_count: (now_ms / 60_000) as i32,
                producer_id_limit: now_ms * 1000,
                is_clean_shutdown: false,
            }),
            topics: Vec::new(),
            missing_topics: Vec::new(),
            corrupt_files: Vec::new(),
            replica_specs: None,
            _lock_file: lock_file,
        };
        catalog.verify_broker_files(disk, data_directory).await;
        if node::is_cluster_node(disk, data_directory).await? {
            catalog.replica_specs = Some(node::list_replicas(disk, data_directory, false).await?);
            return Ok(catalog);
        }
        let mut known_topics = Vec::new();
        let topic_records = if has_entry(layout::TOPICS_DIRECTORY) {
            directory::read_topics(disk, data_directory).await?
        } else {
            Vec::new()
        };
        for record in topic_records {
            match record {
                Ok((topic, stage)) => {
                    catalog.topics.extend((stage == TopicStage::Live).then(|| topic.clone()));
                    known_topics.push(topic);
                }
                Err(FileError::Corrupt(path)) => {
                    let reason = "the topic record has an invalid magic, length or checksum";
                    catalog.add_corrupt_file(path, reason);
                }
                Err(error) => return Err(error.into()),
            }
        }
        catalog.find_missing_topics(disk, &known_topics).await?;
        Ok(catalog)
    }

    /// Verifies the `DynamicConfig`, `StartupDefaults` and access files in `data_directory`, and
    /// adds a finding for each corrupt file.
    async fn verify_broker_files(&mut self, disk: &Disk, data_directory: &Path) {
        if let Err(FileError::Corrupt(path)) =
            directory::DynamicConfig::read(disk, data_directory).await
        {
            let reason = "the file is corrupt; repair drops the broker's dynamic settings, \
                          including retention";
            self.add_corrupt_file(path, reason);
        }
        if let Err(FileError::Corrupt(path)) = StartupDefaults::read(disk, data_directory).await {
            let reason = "the file is corrupt; repair drops the broker's startup defaults for \
                          topics, and the next start of the broker stores them again";
            self.add_corrupt_file(path, reason);
        }
        if let Err(FileError::Corrupt(path)) =
            crate::access::verify_access_file(disk, data_directory).await
        {
            let reason =
                "the file is corrupt; repair drops the broker's stored users, ACLs and quotas";
            self.add_corrupt_file(path, reason);
        }
    }

    fn add_corrupt_file(&mut self, path: PathBuf, reason: &str) {
        self.findings.push(Finding::new_corruption(&path, reason));
        self.corrupt_files.push(path);
    }

    /// Reconstructs topics from the partition directories that have a valid checkpoint but belong
    /// to none of `known_topics`.
    async fn find_missing_topics(
        &mut self,
        disk: &Disk,
        known_topics: &[TopicRecord],
    ) -> io::Result<()> {
        let mut missing_topics = BTreeMap::<String, TopicRecord>::new();
        for (name, index) in
            list_orphan_directories(disk, &self.data_directory, known_topics).await?
        {
            let path = self.data_directory.join(format!("{name}-{index}"));
            let id = envelope::read::<LogState>(disk, &path.join(layout::CHECKPOINT_FILE))
                .await
                .ok()
                .flatten()
                .map(|checkpoint| checkpoint.id);
            let is_unknown_topic = |id: &PartitionId| {
                id.index == index
                    && known_topics.iter().all(|topic| topic.id != id.topic && topic.name != name)
            };
            let Some(id) = id.filter(is_unknown_topic) else {
                self.findings.push(Finding {
                    is_corruption: false,
                    ..Finding::new_corruption(&path, "the directory belongs to no topic")
                });
                continue;
            };
            let topic = missing_topics.entry(name.clone()).or_insert_with(|| {
                let reason = "the topic record is missing; repair creates one with only \
                              retention.ms=-1";
                self.findings.push(Finding::new_corruption(&path, reason));
                let settings = [("retention.ms".into(), "-1".into())].into();
                TopicRecord {
                    id: id.topic,
                    name,
                    partition_count: 0,
                    initial_unclean_start_count: 0,
                    settings,
                }
            });
            topic.partition_count = topic.partition_count.max(index.saturating_add(1));
        }
        self.missing_topics = missing_topics.into_values().collect();
        self.topics.extend(self.missing_topics.iter().cloned());
        Ok(())
    }

    /// Iterates over the specs of all partitions. The specs omit the broker's topic defaults, which
    /// verification does not use.
    pub(super) fn iter_partition_specs(&self) -> impl Iterator<Item = PartitionSpec> {
        self.replica_specs.iter().flatten().cloned().chain(self.topics.iter().flat_map(
            move |topic| {
                let config = topic.build_config(&BTreeMap::new()).or_else(|_| LogConfig::new([]));
                let config = Arc::new(config.expect("the defaults are valid"));
                let leader_epoch = match self.is_metadata_missing {
                    true => LeaderEpoch(i32::MAX),
                    false => topic.compute_leader_epoch(self.metadata.unclean_start_count),
                };
                (0..topic.partition_count).map(move |partition_index| {
                    topic.build_partition_spec(
                        &self.data_directory,
                        partition_index,
                        config.clone(),
                        leader_epoch,
                    )
                })
            },
        ))
    }

    /// Stores `metadata` and `missing_topics`, and renames `corrupt_files`. Clears
    /// `is_clean_shutdown`, so that the next startup increments the leader epochs.
    pub(super) async fn restore_metadata(&mut self, disk: &Disk) -> io::Result<()> {
        self.metadata.is_clean_shutdown = false;
        self.metadata.store(disk, &self.data_directory).await?;
        create_directories(disk, &self.data_directory.join(layout::TOPICS_DIRECTORY)).await?;
        for path in &self.corrupt_files {
            disk.rename(path, &path.with_extension("damaged")).await?;
        }
        for topic in &self.missing_topics {
            envelope::replace_file(
                disk,
                &topic.get_record_path(&self.data_directory, TopicStage::Live),
                envelope::encode(topic),
            )
            .await?;
        }
        disk.sync_directory(&self.data_directory.join(layout::TOPICS_DIRECTORY)).await?;
        disk.sync_directory(&self.data_directory).await
    }
}
