//! The settings of a benchmark cell, which is one combination of a parameter sweep's values.
//!
//! The setting types are stored in result.json, so their serialized names must not change.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use uringlog_storage::batch::Codec;

use crate::{SizeDistribution, TrafficShape};

/// The size of the [`ValueMetadata`](crate::ValueMetadata) that starts every value, and therefore the
/// minimum record size.
pub const VALUE_METADATA_BYTES: usize = 16;
/// The maximum `in_flight` of an idempotent producer. Brokers deduplicate only its last 5 batches.
pub(crate) const IDEMPOTENT_IN_FLIGHT_MAX: usize = 5;
/// The typical size of a generated header's name and length fields.
const HEADER_OVERHEAD_BYTES: usize = 10;

/// The producer's `acks` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Acks {
    /// Do not wait for a response
    #[serde(rename = "0")]
    #[value(name = "0")]
    None,
    /// Wait for the leader
    #[serde(rename = "1")]
    #[value(name = "1")]
    Leader,
    /// Wait for every in-sync replica
    #[serde(rename = "all")]
    #[value(name = "all", alias = "-1")]
    All,
}

impl Acks {
    /// Returns the value of the `acks` field in a Produce request.
    pub fn to_wire_value(self) -> i16 {
        [0, 1, -1][self as usize]
    }
}

impl fmt::Display for Acks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["0", "1", "all"][*self as usize])
    }
}

/// How a producer assigns records to partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Partitioning {
    /// Switch partition after each batch-size bytes
    Sticky,
    /// Switch partition after each record
    RoundRobin,
    /// Hash a random key with murmur2, as the Java client does
    Key,
    /// Hash sequential keys with murmur2
    KeyRoundRobin,
    /// Send all of a producer's records to one partition
    Explicit,
}

impl Partitioning {
    /// Returns whether records have keys.
    pub fn is_keyed(self) -> bool {
        matches!(self, Self::Key | Self::KeyRoundRobin)
    }
}

/// How the application that calls a producer waits for acknowledgements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum SendMode {
    /// Keep sending, and handle acknowledgements asynchronously
    Pipelined,
    /// Wait for each record's acknowledgement before sending the next
    OneAtATime,
    /// Ignore acknowledgements. Ack latency is not measured, and only consumed records are counted
    FireAndForget,
}

/// Whether consumers read concurrently with the producers, or after the producers finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ReadMode {
    /// Read records while they are produced, which measures end-to-end latency
    Tail,
    /// Read from the log start, after the measurement window
    FromStart,
}

/// The rate at which producers generate records.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Rate {
    /// The maximum rate at which the broker accepts records.
    Max,
    /// A fixed number of records per second over all producers, on a precomputed schedule.
    Fixed(f64),
}

/// The rate and read mode of one run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadSpec {
    /// The rate at which producers generate records.
    pub rate: Rate,
    /// Whether consumers tail the log, or read from the log start after the measurement window.
    #[serde(rename = "reading")]
    pub read_mode: ReadMode,
}

/// Producer settings, named after the Java client's configuration keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ProducerSettings {
    pub acks: Acks,
    /// The maximum batch size before compression. A batch always has at least one record.
    pub batch_size: usize,
    pub linger_ms: u64,
    /// The maximum number of in-flight requests per connection.
    pub in_flight: usize,
    pub idempotence: bool,
    #[serde(with = "codec_name")]
    pub compression: Codec,
    pub partitioning: Partitioning,
    /// The number of distinct keys, when partitioning by key.
    pub keys: u64,
    /// The exponent of the keys' Zipf distribution. 0 is uniform.
    pub key_skew: f64,
    /// The partition that all producers use, with [`Partitioning::Explicit`].
    pub partition: Option<u32>,
    #[serde(rename = "sending")]
    pub send_mode: SendMode,
    pub retries: u32,
    #[serde(rename = "retry_backoff_ms", with = "milliseconds")]
    pub retry_backoff: Duration,
    #[serde(rename = "request_timeout_ms", with = "milliseconds")]
    pub request_timeout: Duration,
    #[serde(rename = "delivery_timeout_ms", with = "milliseconds")]
    pub delivery_timeout: Duration,
    #[serde(rename = "max_block_ms", with = "milliseconds")]
    pub max_block: Duration,
    pub buffer_memory: usize,
    pub max_request_size: usize,
    #[serde(flatten)]
    pub transactions: Option<TransactionSettings>,
}

/// Transaction settings. A record counts as acknowledged when its transaction commits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionSettings {
    /// The number of records per transaction.
    #[serde(rename = "transaction_size")]
    pub size: u32,
    /// The fraction of transactions that abort. Aborted records are produced again, and must never
    /// reach a consumer.
    pub abort_share: f64,
    /// Whether to use the KIP-890 transaction protocol. `None` enables KIP-890 if the cluster
    /// supports it.
    pub kip_890: Option<bool>,
}

impl ProducerSettings {
    /// Returns whether `acks`, `in_flight` and `retries` allow idempotence.
    pub fn can_be_idempotent(&self) -> bool {
        self.acks == Acks::All && self.in_flight <= IDEMPOTENT_IN_FLIGHT_MAX && self.retries > 0
    }

    /// Returns whether `acks` and `send_mode` let the application observe acknowledgements.
    pub(crate) fn is_ack_observed(&self) -> bool {
        self.acks != Acks::None && self.send_mode != SendMode::FireAndForget
    }
}

/// The fetch settings, `fan_out`, consumer count and `backlog_bytes` of a cell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ConsumerSettings {
    /// The number of independent subscriptions, each of which reads every record. With 0, records
    /// are only counted, from the end offsets.
    pub fan_out: usize,
    /// The number of consumers that split one subscription's partitions. `None` uses one per
    /// thread, or one per consumer group.
    pub consumers: Option<usize>,
    /// The interval between offset commits. If set, each subscription is a consumer group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit_interval_ms: Option<u64>,
    /// The number of unread bytes to accumulate by pausing consumers after the warm-up. The
    /// measurement window starts when the consumers resume, and ends `CellConfig::duration` after
    /// they drain the backlog.
    pub backlog_bytes: u64,
    /// Whether to evict the log from the page cache before consumers drain `backlog_bytes` or read
    /// with `ReadMode::FromStart`.
    pub cold: bool,
    pub fetch_min_bytes: i32,
    pub fetch_max_bytes: i32,
    pub partition_fetch_bytes: i32,
    #[serde(rename = "fetch_max_wait_ms", with = "milliseconds")]
    pub fetch_max_wait: Duration,
}

/// The workload parameters of a benchmark cell, which is one combination of a sweep's values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct CellConfig {
    #[serde(flatten)]
    pub producer: ProducerSettings,
    #[serde(flatten)]
    pub consumer: ConsumerSettings,
    #[serde(flatten)]
    pub shape: TrafficShape,
    /// The mean size of a record value, in bytes.
    pub record_size: usize,
    /// The fraction of each record value that is zero bytes. The remaining bytes are random.
    pub compressibility: f64,
    /// The number of pregenerated record values to select from, each random bytes followed by
    /// zeroes.
    pub payload_pool: Option<usize>,
    /// A file whose contents form every record value, with a `ValueMetadata` replacing the first 16
    /// bytes.
    pub payload_file: Option<PathBuf>,
    pub seed: u64,
    pub topics: u32,
    /// The number of producers per topic.
    pub producers: usize,
    /// The number of partitions per topic.
    pub partitions: u32,
    /// The replication factor of each topic. `None` uses the cluster's default.
    pub replication_factor: Option<i16>,
    pub topic_config: BTreeMap<String, String>,
    /// Additional properties of a client library's producers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub producer_config: BTreeMap<String, String>,
    /// Additional properties of a client library's consumers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub consumer_config: BTreeMap<String, String>,
    pub client_id: String,
    /// The time for which a partition leader may be unreachable before the run fails. `None`
    /// selects 10 s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outage_timeout_ms: Option<u64>,
    #[serde(rename = "warmup_ms", with = "milliseconds")]
    pub warmup: Duration,
    #[serde(rename = "duration_ms", with = "milliseconds")]
    pub duration: Duration,
    /// The number of written bytes at which the measurement window ends before `duration`, if any.
    pub volume_bytes: Option<u64>,
    /// The rate and read mode of each run. The first entry measures throughput, and the last entry
    /// measures latency.
    pub loads: Vec<LoadSpec>,
}

mod milliseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(
        duration: &Duration,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(duration.as_millis() as u64)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_millis)
    }
}

mod codec_name {
    use serde::{Deserialize, Deserializer, Serializer, de};
    use uringlog_storage::batch::Codec;

    pub(super) fn serialize<S: Serializer>(
        codec: &Codec,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(codec.name())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Codec, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl CellConfig {
    /// Returns the total number of producers over all topics.
    pub fn producer_count(&self) -> usize {
        self.producers.saturating_mul(self.topics as usize)
    }

    /// Returns the total number of partitions over all topics.
    pub fn partition_count(&self) -> u64 {
        u64::from(self.partitions) * u64::from(self.topics)
    }

    /// Returns the number of members of each consumer group, or `None` if consumers use no groups.
    pub fn get_group_size(&self) -> Option<usize> {
        let member_count = self.consumer.consumers.unwrap_or(1).min(self.partitions as usize);
        self.consumer.commit_interval_ms.map(|_| member_count)
    }

    pub(crate) fn count_group_members(&self) -> usize {
        let group_count = self.consumer.fan_out.saturating_mul(self.topics as usize);
        self.get_group_size().unwrap_or(0).saturating_mul(group_count)
    }

    /// Returns the mean size of a record's key, value and headers, in bytes.
    pub fn compute_mean_record_bytes(&self) -> usize {
        let TrafficShape { key_size, headers, header_size, .. } = &self.shape;
        let [key_bytes, header_count, header_value_bytes] = [key_size, headers, header_size]
            .map(|sizes| sizes.as_ref().map(SizeDistribution::mean));
        let key_bytes = key_bytes.unwrap_or(size_of::<u64>());
        self.record_size
            + if self.producer.partitioning.is_keyed() { key_bytes } else { 0 }
            + header_count.unwrap_or(0) * (HEADER_OVERHEAD_BYTES + header_value_bytes.unwrap_or(0))
    }
}
