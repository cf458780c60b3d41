//! The rules for topics that the broker and the embedding API both enforce.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uringlog_io::Disk;

use crate::config::{self, LogConfig, SettingError};
use crate::directory::DynamicConfig;
use crate::envelope::{self, FileError, StoredFile};
use crate::error::Error;
use crate::layout;
use crate::topic::{TopicRecord, check_topic_name, is_reserved_topic_name};

/// The rule that a request on a topic violates.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TopicRuleError {
    /// The name fails [`check_topic_name`].
    #[error("{0}")]
    InvalidName(&'static str),
    /// The requested name is reserved for an internal topic, which only the broker creates.
    #[error("topic name {0} is reserved for an internal topic")]
    ReservedName(String),
    /// A topic with the requested name already exists.
    #[error("Topic '{0}' already exists.")]
    AlreadyExists(String),
    /// The name has the same [collision key](crate::raw::to_collision_key) as an existing topic.
    #[error(
        "topic name {name} collides with the existing topic {existing_name}: they differ only in '.' and '_'"
    )]
    NameCollision {
        /// The requested topic name.
        name: String,
        /// The name of the existing topic.
        existing_name: String,
    },
    /// The requested partition count is 0.
    #[error("the partition count is 0, and must be at least 1")]
    NoPartitions,
    /// The requested partition count of an existing topic does not exceed its current count.
    #[error(
        "the topic has {current_count} partitions; the new count must be greater, but is {requested_count}"
    )]
    PartitionCountNotIncreased {
        /// The topic's current partition count.
        current_count: u32,
        /// The requested total number of partitions.
        requested_count: u32,
    },
    /// The new partitions would exceed `max.partitions`.
    #[error(
        "cannot add {added_count} partitions to the existing {partition_count}: max.partitions is {limit}"
    )]
    PartitionLimit {
        /// The number of partitions in all topics.
        partition_count: usize,
        /// The number of partitions requested.
        added_count: u32,
        /// The value of `max.partitions`.
        limit: usize,
    },
    /// The request would modify an internal topic.
    #[error(
        "cannot modify an internal topic: it stores committed offsets or transaction state, and only \
         the broker's coordinators write to it"
    )]
    InternalTopic,
    /// The `cleanup.policy` of an internal topic would change.
    #[error(
        "an internal topic must have cleanup.policy=compact; any other policy would delete committed offsets or transaction state"
    )]
    InternalCleanupPolicy,
    /// The request would delete records by offset from a topic whose `cleanup.policy` includes
    /// `compact` but not `delete`.
    #[error(
        "cannot delete records from a topic with cleanup.policy=compact; set cleanup.policy=compact,delete"
    )]
    DeleteNotAllowed,
    /// `sync.before.ack` is true, but the data directory is on tmpfs or ramfs.
    #[error(
        "{} is on tmpfs or ramfs, where no record survives a reboot, but {scope} has sync.before.ack=true; \
         use a directory on a disk, or set sync.before.ack=false",
        .directory.display()
    )]
    VolatileDirectory {
        /// The path of the data directory.
        directory: PathBuf,
        /// The topic or broker configuration that has `sync.before.ack=true`.
        scope: String,
    },
    /// A setting is unknown or has an invalid value.
    #[error(transparent)]
    Setting(#[from] SettingError),
}

impl From<TopicRuleError> for Error {
    fn from(error: TopicRuleError) -> Self {
        Self::invalid(error)
    }
}

/// Checks the `name` of a new topic. `existing_name` is the topic with the same collision key, if
/// any. `is_internal` is true only when the broker creates one of its internal topics.
pub fn check_new_name(
    name: &str,
    existing_name: Option<&str>,
    is_internal: bool,
) -> Result<(), TopicRuleError> {
    check_topic_name(name).map_err(TopicRuleError::InvalidName)?;
    if is_reserved_topic_name(name) && !is_internal {
        return Err(TopicRuleError::ReservedName(name.into()));
    }
    match existing_name {
        None => Ok(()),
        Some(existing_name) if existing_name == name => {
            Err(TopicRuleError::AlreadyExists(name.into()))
        }
        Some(existing_name) => Err(TopicRuleError::NameCollision {
            name: name.into(),
            existing_name: existing_name.into(),
        }),
    }
}

/// Checks that `added_count` is positive, and that `partition_count + added_count` does not exceed `limit`.
pub fn check_partition_limit(
    partition_count: usize,
    added_count: u32,
    limit: usize,
) -> Result<(), TopicRuleError> {
    if added_count == 0 {
        return Err(TopicRuleError::NoPartitions);
    }
    if partition_count + added_count as usize > limit {
        return Err(TopicRuleError::PartitionLimit { partition_count, added_count, limit });
    }
    Ok(())
}

/// Checks that `topic` can grow to `requested_count` partitions, and returns the number to add.
pub fn check_partition_increase(
    topic: &TopicRecord,
    requested_count: u32,
) -> Result<u32, TopicRuleError> {
    check_topic_not_internal(topic)?;
    let current_count = topic.partition_count;
    if requested_count <= current_count {
        return Err(TopicRuleError::PartitionCountNotIncreased { current_count, requested_count });
    }
    Ok(requested_count - current_count)
}

/// Rejects an internal topic, which no client may delete or add partitions to.
pub fn check_topic_not_internal(topic: &TopicRecord) -> Result<(), TopicRuleError> {
    if is_reserved_topic_name(&topic.name) { Err(TopicRuleError::InternalTopic) } else { Ok(()) }
}

/// Validates the settings of a new or reconfigured `topic`, applied over `defaults`, and returns
/// its `LogConfig`.
pub fn check_settings(
    topic: &TopicRecord,
    defaults: &BTreeMap<String, String>,
) -> Result<LogConfig, TopicRuleError> {
    let config = topic.build_config(defaults)?;
    let is_compacted = topic.settings.get("cleanup.policy").is_some_and(|value| value == "compact");
    if is_reserved_topic_name(&topic.name) && !is_compacted {
        return Err(TopicRuleError::InternalCleanupPolicy);
    }
    Ok(config)
}

/// Rejects `sync_before_ack` if there is a `volatile_directory`, which is a data directory on tmpfs or ramfs. `scope`
/// names the topic or configuration in the error.
pub fn check_durability(
    volatile_directory: Option<&Path>,
    sync_before_ack: bool,
    scope: impl Display,
) -> Result<(), TopicRuleError> {
    match volatile_directory {
        Some(directory) if sync_before_ack => Err(TopicRuleError::VolatileDirectory {
            directory: directory.into(),
            scope: scope.to_string(),
        }),
        _ => Ok(()),
    }
}

/// Fails with `InternalTopic` if `config` belongs to an internal topic, which no client may append
/// to or truncate.
#[inline(always)]
pub fn check_topic_writable(config: &LogConfig) -> Result<(), TopicRuleError> {
    // `TopicRecord::build_config` sets `uses_reserve` only for the internal topics.
    if config.uses_reserve { Err(TopicRuleError::InternalTopic) } else { Ok(()) }
}

/// Checks that a client may advance the log start offset: `config` must not be compact-only, or
/// belong to an internal topic.
pub fn check_delete_records(config: &LogConfig) -> Result<(), TopicRuleError> {
    check_topic_writable(config)?;
    if config.is_compact_only() { Err(TopicRuleError::DeleteNotAllowed) } else { Ok(()) }
}

/// Applies the broker's dynamic settings in `dynamic_config` over `startup_defaults`. The keys of
/// `startup_defaults` and of the result are topic setting names.
pub fn merge_defaults(
    startup_defaults: &BTreeMap<String, String>,
    dynamic_config: &DynamicConfig,
) -> BTreeMap<String, String> {
    let dynamic_defaults = config::SETTINGS.iter().filter_map(|setting| {
        let value = [&dynamic_config.node_settings, &dynamic_config.cluster_settings]
            .into_iter()
            .find_map(|layer| layer.get(setting.broker_name?))?;
        Some((setting.name.into(), uringlog_config::normalize_value(setting.name, value.trim())))
    });
    startup_defaults.clone().into_iter().chain(dynamic_defaults).collect()
}

/// The topic defaults in the configuration of the standalone broker that last served a directory,
/// by topic setting name. They are stored so that the embedding API applies the same values.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartupDefaults(pub BTreeMap<String, String>);

impl StoredFile for StartupDefaults {
    const MAGIC: [u8; 4] = *b"ULDF";
}

impl StartupDefaults {
    /// Reads the `defaults` file in `data_directory`. Returns empty defaults if the file is
    /// missing.
    pub(crate) async fn read(disk: &Disk, data_directory: &Path) -> Result<Self, FileError> {
        Ok(envelope::read(disk, &data_directory.join(layout::STARTUP_DEFAULTS))
            .await?
            .unwrap_or_default())
    }

    /// Durably replaces the `defaults` file in `data_directory`, unless its contents equal `self`.
    pub async fn store(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        if Self::read(disk, data_directory)
            .await
            .is_ok_and(|stored_defaults| stored_defaults == *self)
        {
            return Ok(());
        }
        envelope::store(disk, &data_directory.join(layout::STARTUP_DEFAULTS), self).await
    }
}
