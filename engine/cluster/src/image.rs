//! The metadata image: the brokers, topics, partition leaders and dynamic settings of a cluster or a standalone node.
//!
//! An image changes only through [`MetadataImage::apply_batch`]. Applying a record involves no validation and no
//! decision, so every node and every release builds the same image from the same log. The order and types of the
//! serialized fields are part of the on-disk format.

mod delta;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_storage::raw::{
    DynamicConfig, LeaderEpoch, PartitionId, TopicId, TopicRecord, to_collision_key,
};
use uringlog_wire::Address;
use uuid::Uuid;

pub use self::delta::ImageDelta;
use crate::access::{AccessMetadata, AccessRecord};

/// The replication settings, which must have the same values on every node. Each has the same name at the topic
/// level and the broker level.
pub const REPLICATION_SETTING_NAMES: [&str; 3] =
    ["min.insync.replicas", "sync.before.ack", "unclean.leader.election.enable"];

/// A node's `node.id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub i32);

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Identifies one process lifetime of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Incarnation {
    /// The random id that the data directory received when a cluster node first opened it.
    pub directory_id: u32,
    /// A counter that increases each time the node starts with the data directory `directory_id`.
    pub start_number: u64,
}

/// The identity, addresses and static replication settings that a node sends in its heartbeats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerRegistration {
    /// The current incarnation of the node.
    pub incarnation: Incarnation,
    /// The number of starts that followed an unclean shutdown.
    pub unclean_start_count: i32,
    /// The advertised client addresses, by listener name.
    pub addresses: BTreeMap<String, Address>,
    /// The address for connections from other nodes.
    pub peer_address: Address,
    /// The value of `broker.rack`.
    pub rack: Option<String>,
    /// The number of reactors.
    pub core_count: u16,
    /// The [`REPLICATION_SETTING_NAMES`] that are set in the node's static configuration, with their values.
    pub replication_settings: BTreeMap<String, String>,
}

/// The liveness state of a registered node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokerState {
    /// The node sends heartbeats, and may lead partitions.
    Live,
    /// The node is in controlled shutdown: it transfers leadership of its partitions and is not
    /// elected leader.
    ShuttingDown,
    /// The node's heartbeat session has expired.
    Fenced,
}

/// A registered node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct BrokerMetadata {
    pub registration: BrokerRegistration,
    pub state: BrokerState,
}

/// The replicas, ISR and leader of a partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionRegistration {
    /// The partition epoch, incremented on each change of the registration. The controller ignores
    /// a request with a lower `version`.
    pub version: u32,
    /// The assigned replicas. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// The final replica list of the reassignment in progress, if any.
    pub target_replicas: Option<Vec<NodeId>>,
    /// The members of `replicas` that the reassignment in progress added.
    pub adding_replicas: Vec<NodeId>,
    /// The leader replica, or `None` if the partition has no leader.
    pub leader: Option<NodeId>,
    /// The leader epoch: -1 until the first leader is elected, and incremented on each leader
    /// change.
    pub leader_epoch: LeaderEpoch,
    /// The target of the leadership transfer in progress, if any.
    pub successor_replica: Option<NodeId>,
    /// The in-sync replicas, which must all have a record before it is committed.
    pub isr: Vec<NodeId>,
    /// The eligible leader replicas (KIP-966). They left the ISR while it was below `min.insync.replicas`, so they
    /// have every committed record.
    pub eligible_replicas: Vec<NodeId>,
    /// The former members of `eligible_replicas` that may have lost unsynced records, or whose data
    /// directory changed.
    pub last_known_elr: Vec<NodeId>,
}

impl PartitionRegistration {
    /// Whether the partition has never had a leader.
    pub fn is_new(&self) -> bool {
        self.leader_epoch.0 < 0
    }

    /// Whether `node` is in `isr` or `eligible_replicas`, and therefore has every committed record.
    pub fn is_in_sync_or_eligible(&self, node: NodeId) -> bool {
        self.isr.contains(&node) || self.eligible_replicas.contains(&node)
    }

    /// Returns the replication factor, which excludes `adding_replicas` until their reassignment
    /// completes.
    pub fn get_replication_factor(&self) -> usize {
        self.replicas.len() - self.adding_replicas.len()
    }

    /// Returns the minimum ISR size for acks=all: `config.min_isr`, capped at the replication
    /// factor as in Kafka.
    pub fn get_effective_min_isr(&self, config: ReplicationConfig) -> usize {
        config.min_isr.min(self.get_replication_factor()).max(1)
    }
}

/// Election state that supplements a [`PartitionRegistration`]. It is empty for most partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElectionHistory {
    /// The first leader epoch after the last unclean election, if any.
    pub unclean_epoch: Option<LeaderEpoch>,
    /// The members of [`PartitionRegistration::last_known_elr`] that synced every record they
    /// acknowledged. Each has all committed records, unless its data directory was replaced with an
    /// older copy.
    pub unverified_replicas: Vec<NodeId>,
}

impl ElectionHistory {
    /// Whether an unclean election may have discarded committed records of a log whose last batch has `last_epoch`.
    pub fn has_unclean_election_after(&self, last_epoch: Option<LeaderEpoch>) -> bool {
        last_epoch < self.unclean_epoch
    }
}

/// A topic's record and its partitions, by index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TopicImage {
    pub record: TopicRecord,
    pub partitions: Vec<PartitionRegistration>,
}

/// The parsed values of the [`REPLICATION_SETTING_NAMES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct ReplicationConfig {
    pub min_isr: usize,
    pub sync_before_ack: bool,
    pub allows_unclean_election: bool,
}

impl ReplicationConfig {
    /// Returns this configuration overridden by `settings`, which must already be validated.
    pub fn with_overrides(self, settings: &BTreeMap<String, String>) -> Self {
        let [min_isr, sync_before_ack, allows_unclean_election] =
            REPLICATION_SETTING_NAMES.map(|name| settings.get(name).map(|value| value.trim()));
        let is_true = |value: &str| uringlog_config::parse_bool(value).unwrap_or(false);
        Self {
            min_isr: min_isr.and_then(|value| value.parse().ok()).unwrap_or(self.min_isr),
            sync_before_ack: sync_before_ack.map_or(self.sync_before_ack, is_true),
            allows_unclean_election: allows_unclean_election
                .map_or(self.allows_unclean_election, is_true),
        }
    }

    /// Returns each of the [`REPLICATION_SETTING_NAMES`] with its value.
    pub fn to_settings(self) -> impl Iterator<Item = (String, String)> {
        REPLICATION_SETTING_NAMES.map(String::from).into_iter().zip([
            self.min_isr.to_string(),
            self.sync_before_ack.to_string(),
            self.allows_unclean_election.to_string(),
        ])
    }
}

/// The identity of a cluster, fixed by its first metadata record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterBootstrap {
    /// The cluster id reported to clients.
    pub cluster_id: Uuid,
    /// The voters of the controller quorum. Empty in standalone mode.
    pub voters: BTreeSet<NodeId>,
    /// The [`Incarnation::directory_id`] of the standalone node whose topics were imported, if any.
    pub source_directory_id: Option<u32>,
}

/// One change to a [`MetadataImage`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum MetadataRecord {
    Bootstrap(ClusterBootstrap),
    Broker(NodeId, BrokerMetadata),
    /// Creates or replaces a topic. A `Partition` record follows for each added partition.
    Topic(TopicRecord),
    TopicDeleted(TopicId),
    Partition(PartitionId, PartitionRegistration),
    /// Replaces the dynamic settings of one node, or the cluster-wide settings if the node is
    /// `None`.
    DynamicConfig(Option<NodeId>, BTreeMap<String, String>),
    /// The next unallocated producer id. Every lower id may have been allocated.
    ProducerIds(i64),
    Access(Vec<AccessRecord>),
    ElectionHistory(PartitionId, ElectionHistory),
}

/// An entry of the metadata log. Its `records` apply only to an image whose version equals
/// `version`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MetadataBatch {
    pub version: u64,
    pub records: Vec<MetadataRecord>,
}

impl fmt::Display for MetadataBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} metadata records for image version {}",
            self.records.len(),
            self.version
        )
    }
}

/// The complete metadata at one version.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MetadataImage {
    /// The number of batches applied.
    pub version: u64,
    pub bootstrap: Option<ClusterBootstrap>,
    pub brokers: BTreeMap<NodeId, BrokerMetadata>,
    pub topics: BTreeMap<TopicId, Arc<TopicImage>>,
    /// The topic ids, keyed by [`to_collision_key`] of the topic name.
    topic_ids_by_name: BTreeMap<Arc<str>, TopicId>,
    pub partition_count: usize,
    pub dynamic_configs: BTreeMap<Option<NodeId>, BTreeMap<String, String>>,
    pub next_producer_id: i64,
    pub access: Arc<AccessMetadata>,
    /// The non-empty election histories, by partition. Format version 3 added this field.
    election_histories: BTreeMap<PartitionId, ElectionHistory>,
}

impl MetadataImage {
    /// Applies `batch`. Returns false, and changes nothing, if `batch.version` is not the current version.
    pub fn apply_batch(&mut self, batch: &MetadataBatch) -> bool {
        let is_current_version = batch.version == self.version;
        if is_current_version {
            batch.records.iter().cloned().for_each(|record| self.apply_record(record));
            self.version += 1;
        }
        is_current_version
    }

    pub(crate) fn apply_record(&mut self, metadata_record: MetadataRecord) {
        match metadata_record {
            MetadataRecord::Bootstrap(bootstrap) => self.bootstrap = Some(bootstrap),
            MetadataRecord::Broker(id, broker) => drop(self.brokers.insert(id, broker)),
            MetadataRecord::Topic(record) => {
                self.topic_ids_by_name.insert(to_collision_key(&record.name).into(), record.id);
                let create_topic =
                    || Arc::new(TopicImage { record: record.clone(), partitions: Vec::new() });
                let topic =
                    Arc::make_mut(self.topics.entry(record.id).or_insert_with(create_topic));
                self.partition_count += record.partition_count as usize - topic.partitions.len();
                topic
                    .partitions
                    .resize_with(record.partition_count as usize, PartitionRegistration::default);
                topic.record = record;
            }
            MetadataRecord::TopicDeleted(id) => {
                if let Some(topic) = self.topics.remove(&id) {
                    self.topic_ids_by_name.remove(&*to_collision_key(&topic.record.name));
                    self.partition_count -= topic.partitions.len();
                    self.election_histories.retain(|partition, _| partition.topic != id);
                }
            }
            MetadataRecord::Partition(id, registration) => {
                if let Some(topic) = self.topics.get_mut(&id.topic) {
                    Arc::make_mut(topic).partitions[id.index as usize] = registration;
                }
            }
            MetadataRecord::ElectionHistory(id, history)
                if history == ElectionHistory::default() =>
            {
                self.election_histories.remove(&id);
            }
            MetadataRecord::ElectionHistory(id, history) => {
                drop(self.election_histories.insert(id, history))
            }
            MetadataRecord::DynamicConfig(node, settings) => {
                drop(self.dynamic_configs.insert(node, settings))
            }
            MetadataRecord::ProducerIds(next_producer_id) => {
                self.next_producer_id = next_producer_id
            }
            MetadataRecord::Access(access_records) => {
                let access = Arc::make_mut(&mut self.access);
                access_records.into_iter().for_each(|record| access.apply_record(record));
            }
        }
    }

    /// Returns the topic whose name equals `name`, or differs from it only in '.' and '_'.
    pub fn find_colliding_topic(&self, name: &str) -> Option<&Arc<TopicImage>> {
        self.topics.get(self.topic_ids_by_name.get(&*to_collision_key(name))?)
    }

    /// Returns the topic named exactly `name`.
    pub fn find_topic_by_name(&self, name: &str) -> Option<&Arc<TopicImage>> {
        self.find_colliding_topic(name).filter(|topic| topic.record.name == name)
    }

    /// Returns the registration of partition `partition_id`, if it exists.
    pub fn get_partition(&self, partition_id: PartitionId) -> Option<&PartitionRegistration> {
        self.topics.get(&partition_id.topic)?.partitions.get(partition_id.index as usize)
    }

    /// Returns the election history of partition `partition_id`.
    pub fn get_election_history(&self, partition_id: PartitionId) -> &ElectionHistory {
        static EMPTY_HISTORY: ElectionHistory =
            ElectionHistory { unclean_epoch: None, unverified_replicas: Vec::new() };
        self.election_histories.get(&partition_id).unwrap_or(&EMPTY_HISTORY)
    }

    /// Iterates over the partitions of all topics.
    pub fn iter_partitions(&self) -> impl Iterator<Item = (PartitionId, &PartitionRegistration)> {
        self.topics.iter().flat_map(|(&topic, topic_image)| {
            (0..).map(move |index| PartitionId { topic, index }).zip(&topic_image.partitions)
        })
    }

    /// Returns the state of `node`, or `BrokerState::Fenced` if `node` is not registered.
    pub fn get_broker_state(&self, node: NodeId) -> BrokerState {
        self.brokers.get(&node).map_or(BrokerState::Fenced, |broker| broker.state)
    }

    /// Whether `incarnation` is the registered incarnation of `node`.
    pub fn is_registered(&self, node: NodeId, incarnation: Incarnation) -> bool {
        self.brokers.get(&node).is_some_and(|broker| broker.registration.incarnation == incarnation)
    }

    fn get_default_replication_config(&self) -> ReplicationConfig {
        ReplicationConfig {
            min_isr: if self.brokers.len() >= 3 { 2 } else { 1 },
            sync_before_ack: true,
            allows_unclean_election: false,
        }
    }

    fn apply_dynamic_config(&self, config: ReplicationConfig) -> ReplicationConfig {
        self.dynamic_configs
            .get(&None)
            .map_or(config, |dynamic_settings| config.with_overrides(dynamic_settings))
    }

    /// Merges the nodes' static replication settings: the maximum of `min_isr`, the OR of
    /// `sync_before_ack`, and the AND of `allows_unclean_election`.
    fn get_static_replication_config(&self) -> ReplicationConfig {
        let default_config = self.get_default_replication_config();
        let broker_configs = self
            .brokers
            .values()
            .map(|broker| default_config.with_overrides(&broker.registration.replication_settings));
        let merge_strictest_config =
            |a: ReplicationConfig, b: ReplicationConfig| ReplicationConfig {
                min_isr: a.min_isr.max(b.min_isr),
                sync_before_ack: a.sync_before_ack || b.sync_before_ack,
                allows_unclean_election: a.allows_unclean_election && b.allows_unclean_election,
            };
        broker_configs.reduce(merge_strictest_config).unwrap_or(default_config)
    }

    /// Returns the `ReplicationConfig` of a topic that has no topic-level overrides.
    pub fn get_replication_config(&self) -> ReplicationConfig {
        self.apply_dynamic_config(self.get_static_replication_config())
    }

    /// Returns the replication configuration that would apply if every node had the static settings
    /// in `registration`.
    pub(crate) fn get_replication_config_for_broker(
        &self,
        registration: &BrokerRegistration,
    ) -> ReplicationConfig {
        self.apply_dynamic_config(
            self.get_default_replication_config()
                .with_overrides(&registration.replication_settings),
        )
    }

    /// Returns a node's static `topic_defaults`, with the replication settings replaced by the cluster's values.
    pub fn get_static_defaults(
        &self,
        topic_defaults: &BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let mut static_defaults = topic_defaults.clone();
        static_defaults.extend(self.get_static_replication_config().to_settings());
        static_defaults
    }

    /// Returns the cluster-wide dynamic settings, and the per-node settings of `node` if it is
    /// `Some`.
    pub fn get_dynamic_config(&self, node: Option<NodeId>) -> DynamicConfig {
        let get_scope_settings =
            |scope| self.dynamic_configs.get(&scope).cloned().unwrap_or_default();
        DynamicConfig {
            cluster_settings: get_scope_settings(None),
            node_settings: if node.is_some() { get_scope_settings(node) } else { BTreeMap::new() },
        }
    }
}

/// Returns the core that owns partition `partition_index` of `topic_name` on a cluster node with `core_count` cores.
///
/// A recreated topic maps to the same cores, so one core orders the deletion of the old directory before the
/// creation of the new one.
pub fn get_owner_core(topic_name: &str, partition_index: u32, core_count: usize) -> usize {
    let topic_hash = topic_name
        .bytes()
        .fold(0_u16, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    // Leaders are also assigned to nodes round-robin. Without the `index / core_count` term, all
    // partitions led by one node could map to one core.
    (usize::from(topic_hash) + partition_index as usize + partition_index as usize / core_count)
        % core_count
}
