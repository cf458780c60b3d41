//! The inputs of [`decide`](super::decide) other than the image and the command.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use uringlog_storage::config::SettingError;
use uringlog_storage::raw::to_collision_key;
use uuid::Uuid;

use crate::controller::Controller;
use crate::image::NodeId;

/// The static settings of the controller's node that admin commands depend on.
#[derive(Clone, Debug)]
pub struct AdminConfig {
    /// The value of `num.partitions`.
    pub default_partition_count: u32,
    /// The value of `max.partitions`.
    pub partitions_max: usize,
    /// The value of `offsets.topic.replication.factor`, if set.
    pub offsets_replication_factor: Option<usize>,
    /// The value of `transaction.state.log.replication.factor`, if set.
    pub transactions_replication_factor: Option<usize>,
    /// The static broker-wide defaults, by topic setting name.
    pub topic_defaults: BTreeMap<String, String>,
    /// The data directory, if it is on tmpfs or ramfs and therefore does not support
    /// `sync.before.ack=true`.
    pub volatile_directory: Option<PathBuf>,
    /// The names of all broker settings, both static and dynamic.
    pub broker_setting_names: Vec<&'static str>,
    /// Validates broker settings by the rules for a configuration file.
    pub validate_broker_settings: fn(&BTreeMap<String, String>) -> Result<(), SettingError>,
    /// Generates the id of a new topic.
    pub generate_topic_id: fn() -> Uuid,
}

/// The kind of controller that executes a command, with its state outside the metadata image.
#[derive(Clone, Copy)]
pub enum ControllerMode<'a> {
    /// The controller of a standalone node.
    Standalone {
        /// The standalone node's id. Its per-node dynamic settings apply to every topic.
        node: NodeId,
        /// The number of unclean starts of the data directory, which is the base of a new topic's
        /// leader epochs.
        unclean_start_count: i32,
        /// The topic names and partitions that are reserved but not in the metadata image.
        reservations: &'a TopicReservations,
    },
    /// The active controller of a cluster.
    Cluster(&'a Controller),
}

/// The topic names and partitions that may have files in a standalone node's data directory but are not in its image,
/// because their creation or deletion is in progress or has failed.
#[derive(Debug, Default)]
pub struct TopicReservations {
    /// The reserved topic names, keyed by [`to_collision_key`].
    topic_names: HashMap<String, String>,
    partition_count: usize,
}

impl TopicReservations {
    /// Reserves the topic `topic_name` and `partition_count` partitions. `topic_name` is `None` if the
    /// partitions belong to a topic that is in the metadata image.
    pub fn reserve_partitions(&mut self, topic_name: Option<&str>, partition_count: u32) {
        self.topic_names
            .extend(topic_name.map(|topic_name| (to_collision_key(topic_name), topic_name.into())));
        self.partition_count += partition_count as usize;
    }

    /// Releases the `topic_name` and `partition_count` that were passed to [`reserve_partitions`](Self::reserve_partitions).
    pub fn release_partitions(&mut self, topic_name: Option<&str>, partition_count: u32) {
        if let Some(topic_name) = topic_name {
            self.topic_names.remove(&to_collision_key(topic_name));
        }
        self.partition_count -= partition_count as usize;
    }

    pub(super) fn find_colliding_name(&self, topic_name: &str) -> Option<&str> {
        self.topic_names.get(&to_collision_key(topic_name)).map(String::as_str)
    }

    pub(super) fn partition_count(&self) -> usize {
        self.partition_count
    }
}
