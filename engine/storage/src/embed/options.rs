//! The options for opening a data directory and a topic.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use uringlog_io::Backend;

use super::topic::Partitioner;
use crate::error::Error;
use crate::topic::TopicRecord;
use crate::topic_rules;

/// The options for opening an [`Engine`](crate::Engine) or a [`Shard`](crate::Shard).
///
/// ```
/// let mut options = uringlog_storage::Options::default();
/// options.memory_bytes = 64 << 20;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The cores to which an engine pins its threads, one thread per core. If empty, the engine
    /// uses the last core in the caller's affinity mask.
    pub cores: Vec<usize>,
    /// The I/O back end. `None` selects io_uring if it is available, and the plain back end
    /// otherwise.
    pub backend: Option<Backend>,
    /// The memory limit per core for pending appends, from 256 KiB to 4 GiB. An append that would
    /// exceed `memory_bytes` fails with [`Error::QueueFull`]. The default is 8 MiB.
    pub memory_bytes: usize,
    /// The free space on the file system below which appends fail with [`Error::DiskFull`]. The
    /// default is 256 MiB or 5% of the file system, whichever is less.
    pub min_free_bytes: Option<u64>,
    /// The interval between checks for segments older than `retention.ms`. The default is 5
    /// minutes.
    pub retention_interval: Duration,
    /// Whether each core verifies up to 64 MiB of its segments every five minutes. Scrubbing delays
    /// appends, so the default is false. Readers always verify batch checksums.
    pub scrub_enabled: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cores: Vec::new(),
            backend: None,
            memory_bytes: 8 << 20,
            min_free_bytes: None,
            retention_interval: Duration::from_secs(300),
            scrub_enabled: false,
        }
    }
}

impl Options {
    pub(super) fn validate(&self) -> Result<(), Error> {
        if !(256 << 10..=4 << 30).contains(&(self.memory_bytes as u64)) {
            return Err(Error::invalid(format!(
                "memory_bytes must be from 256 KiB to 4 GiB, but is {}",
                self.memory_bytes
            )));
        }
        if !(Duration::from_millis(1)..=Duration::from_secs(1 << 30))
            .contains(&self.retention_interval)
        {
            return Err(Error::invalid(format!(
                "retention_interval must be from 1 ms to 30 years, but is {:?}",
                self.retention_interval
            )));
        }
        Ok(())
    }
}

/// The required partition count and settings of a topic, which are also used to create the topic if
/// it does not exist.
///
/// ```
/// let options = uringlog_storage::TopicOptions::default().partitions(8).set("retention.bytes", 1 << 30);
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct TopicOptions {
    /// The required partition count. See [`partitions`](Self::partitions).
    pub partitions: Option<u32>,
    /// The topic settings to store, by Kafka name. See [`set`](Self::set).
    pub settings: BTreeMap<String, String>,
    pub(super) partitioner: Option<Partitioner>,
}

impl TopicOptions {
    /// Sets the required partition count to `partition_count`. Opening an existing topic with a
    /// different count fails, because its keys would map to other partitions. By default, a new
    /// topic has one partition.
    pub fn partitions(self, partition_count: u32) -> Self {
        Self { partitions: Some(partition_count), ..self }
    }

    /// Sets the Kafka topic setting `setting_name`, such as `segment.bytes` or `retention.ms`. The `value`
    /// is stored with the topic, replacing any earlier value.
    pub fn set(mut self, setting_name: &str, value: impl ToString) -> Self {
        self.settings.insert(setting_name.into(), value.to_string());
        self
    }

    /// Sets the function that maps a key and the partition count to a partition index, instead of
    /// [`partition_for_key`](crate::partition_for_key). Its result is taken modulo the partition
    /// count.
    pub fn partitioner(
        self,
        partitioner: impl Fn(&[u8], u32) -> u32 + Send + Sync + 'static,
    ) -> Self {
        Self { partitioner: Some(Arc::new(partitioner)), ..self }
    }

    /// Checks that these options can be applied to the existing `topic`: `partitions`, if set,
    /// equals `topic.partition_count`, and `settings` is empty for an internal topic.
    pub fn check_existing_topic(&self, topic: &TopicRecord) -> Result<(), Error> {
        if !self.settings.is_empty() {
            topic_rules::check_topic_not_internal(topic)?;
        }
        self.check_partitions(&topic.name, topic.partition_count)
    }

    /// Checks that `self.partitions`, if set, equals the `partition_count` of topic `topic_name`.
    pub fn check_partitions(&self, topic_name: &str, partition_count: u32) -> Result<(), Error> {
        match self.partitions {
            Some(expected_count) if expected_count != partition_count => {
                Err(Error::invalid(format!(
                    "topic {topic_name} has {partition_count} partitions, not {expected_count}"
                )))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for TopicOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug_struct = formatter.debug_struct("TopicOptions");
        debug_struct.field("partitions", &self.partitions).field("settings", &self.settings);
        debug_struct.finish_non_exhaustive()
    }
}
