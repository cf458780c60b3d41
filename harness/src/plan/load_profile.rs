//! A load profile, and the features that the cost model derives from it: the rate of each operation
//! that uses broker CPU.

use uringlog_bench::{Acks, Partitioning, ReadMode, RunResult};
use uringlog_storage::batch::{Codec, HEADER_BYTES};

use crate::{BenchmarkCase, Durability};

const RECORD_FRAMING_BYTES: f64 = 9.0;
const REQUEST_BYTES_MAX: f64 = 1_048_576.0;

/// The display name and unit of a cost model feature.
pub(super) struct CostFeature {
    pub(super) name: &'static str,
    /// The number of feature units in one displayed unit, such as 1e6 bytes in an MB.
    pub(super) unit_size: f64,
}

impl CostFeature {
    const fn new(name: &'static str, unit_size: f64) -> Self {
        Self { name, unit_size }
    }
}

/// The cost model features whose CPU cost per unit is independent of utilization.
pub(super) const WORK_FEATURES: [CostFeature; 21] = [
    CostFeature::new("request", 1.0),
    CostFeature::new("batch", 1.0),
    CostFeature::new("record", 1.0),
    CostFeature::new("MB written", 1e6),
    CostFeature::new("partition write", 1.0),
    CostFeature::new("active partition-second", 1.0),
    CostFeature::new("MB read", 1e6),
    CostFeature::new("batch read", 1.0),
    CostFeature::new("synced request", 1.0),
    CostFeature::new("synced batch", 1.0),
    CostFeature::new("synced write", 1.0),
    CostFeature::new("MB synced", 1e6),
    CostFeature::new("batch × sqrt(size in KiB)", 32.0),
    CostFeature::new("write × sqrt(size in KiB)", 32.0),
    CostFeature::new("synced write × sqrt(size in KiB)", 32.0),
    CostFeature::new("round trip of all in-flight requests", 1.0),
    CostFeature::new("synced round trip", 1.0),
    CostFeature::new("MB decompressed with gzip", 1e6),
    CostFeature::new("MB decompressed with snappy", 1e6),
    CostFeature::new("MB decompressed with lz4", 1e6),
    CostFeature::new("MB decompressed with zstd", 1e6),
];

/// The index of "MB written" in [`WORK_FEATURES`].
pub(super) const BYTES_WRITTEN_INDEX: usize = 3;

/// The cost model features for thread wakeups, which an idle broker incurs per batch and a loaded
/// broker amortizes.
pub(super) const WAKEUP_FEATURES: [CostFeature; 6] = [
    CostFeature::new("wakeup for a batch", 1.0),
    CostFeature::new("wakeup for a consumer", 1.0),
    CostFeature::new("partition in a consumer's fetch", 1.0),
    CostFeature::new("wakeup for a sync", 1.0),
    CostFeature::new("MB received in small reads", 1e6),
    CostFeature::new("idle second", 1.0),
];

/// The load on a cluster, a node or a partition. Counts can be fractional after scaling.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoadProfile {
    pub(super) records_per_s: f64,
    pub(super) record_bytes: f64,
    pub(super) batch_bytes: f64,
    pub(super) linger_s: f64,
    pub(super) producer_count: f64,
    pub(super) max_in_flight: f64,
    pub(super) partition_count: f64,
    pub(super) is_keyed: bool,
    pub(super) codec: Codec,
    pub(super) compression_ratio: f64,
    pub(super) is_synced: bool,
    /// The number of times that each record is read, by consumers and followers.
    pub(super) fan_out: f64,
    /// The number of records written per record produced. The extra writes are follower appends.
    pub(super) replica_count: f64,
}

impl LoadProfile {
    /// Builds the profile of `run` at its achieved rate.
    pub(super) fn from_run(case: &BenchmarkCase, run: &RunResult) -> Self {
        let cell = &case.cell;
        let producer = &case.cell.producer;
        let is_compressed = producer.compression != Codec::None;
        Self {
            records_per_s: run.records_per_s,
            record_bytes: cell.record_size as f64,
            batch_bytes: producer.batch_size as f64,
            linger_s: producer.linger_ms as f64 / 1e3,
            producer_count: cell.producer_count() as f64,
            max_in_flight: producer.in_flight as f64,
            partition_count: cell.partition_count() as f64,
            is_keyed: !matches!(
                producer.partitioning,
                Partitioning::Sticky | Partitioning::Explicit
            ),
            codec: producer.compression,
            compression_ratio: if is_compressed {
                (run.payload_mb_per_s / run.wire_mb_per_s).max(1.0)
            } else {
                1.0
            },
            is_synced: producer.acks == Acks::All && case.durability != Durability::PageCache,
            fan_out: if run.read_mode == ReadMode::Tail {
                cell.consumer.fan_out as f64
            } else {
                0.0
            },
            replica_count: 1.0,
        }
    }

    /// Returns the load profile scaled by `fraction`, with an unchanged batch size.
    pub(super) fn scale_by(self, fraction: f64) -> Self {
        let producer_count =
            if self.is_keyed { self.producer_count } else { self.producer_count * fraction };
        Self {
            records_per_s: self.records_per_s * fraction,
            partition_count: self.partition_count * fraction,
            producer_count,
            ..self
        }
    }

    /// Returns the load profile with an infinite `linger_s`, so that every batch is full.
    pub(super) fn with_full_batches(self) -> Self {
        Self { linger_s: f64::INFINITY, ..self }
    }

    /// Estimates the mean records per batch. A keyed producer has one open batch per partition.
    pub(super) fn estimate_records_per_batch(self) -> f64 {
        let max_records_per_batch = ((self.batch_bytes - HEADER_BYTES as f64)
            / (self.record_bytes + RECORD_FRAMING_BYTES))
            .floor()
            .max(1.0);
        let open_batch_count =
            self.producer_count * if self.is_keyed { self.partition_count } else { 1.0 };
        max_records_per_batch.min(1.0 + self.linger_s * self.records_per_s / open_batch_count)
    }

    fn estimate_batches_per_s(self) -> f64 {
        self.records_per_s / self.estimate_records_per_batch()
    }

    /// Estimates the bytes sent and stored per second, including Kafka's framing.
    pub(super) fn estimate_bytes_per_s(self) -> f64 {
        self.records_per_s * (self.record_bytes + RECORD_FRAMING_BYTES) / self.compression_ratio
            + self.estimate_batches_per_s() * HEADER_BYTES as f64
    }

    fn estimate_batches_per_request(self) -> f64 {
        let has_multiple_ready_batches = self.is_keyed || self.linger_s.is_infinite();
        let max_batches_per_request =
            REQUEST_BYTES_MAX * self.estimate_batches_per_s() / self.estimate_bytes_per_s();
        if has_multiple_ready_batches {
            max_batches_per_request.min(self.partition_count).max(1.0)
        } else {
            1.0
        }
    }

    /// Estimates the maximum number of in-flight batches over all producers.
    fn estimate_in_flight_batches(self) -> f64 {
        self.producer_count.max(1.0) * self.max_in_flight * self.estimate_batches_per_request()
    }

    /// Estimates the round trips per second, where one round trip completes all in-flight batches.
    pub(super) fn estimate_round_trips_per_s(self) -> f64 {
        self.estimate_batches_per_s() / self.estimate_in_flight_batches()
    }

    /// Returns the rate of each feature, in the order of [`WORK_FEATURES`].
    pub(super) fn compute_work_features(self) -> [f64; WORK_FEATURES.len()] {
        let records_per_s = self.records_per_s;
        let batches_per_s = self.estimate_batches_per_s();
        let bytes_per_s = self.estimate_bytes_per_s();
        let requests_per_s = batches_per_s / self.estimate_batches_per_request();
        // Batches that arrive concurrently for one partition are coalesced into one write.
        let writes_per_s =
            batches_per_s * (self.partition_count / self.estimate_in_flight_batches()).min(1.0);
        // Producers wait for round trips only at maximum rate (infinite `linger_s`), when their
        // in-flight windows are full.
        let round_trips_per_s =
            if self.linger_s.is_infinite() { self.estimate_round_trips_per_s() } else { 0.0 };
        let active_partition_count = self.partition_count.min(if self.is_keyed {
            batches_per_s
        } else {
            self.producer_count + bytes_per_s / self.batch_bytes
        });
        let sync_indicator = f64::from(self.is_synced);
        let decompressed_bytes_per_s =
            |codec| f64::from(self.codec == codec) * records_per_s * self.record_bytes;
        [
            requests_per_s,
            batches_per_s,
            records_per_s,
            bytes_per_s,
            writes_per_s,
            active_partition_count,
            bytes_per_s * self.fan_out,
            batches_per_s * self.fan_out,
            requests_per_s * sync_indicator,
            batches_per_s * sync_indicator,
            writes_per_s * sync_indicator,
            bytes_per_s * sync_indicator,
            // The square-root features model a cost per byte that decreases with batch and write
            // size.
            (batches_per_s * bytes_per_s).sqrt(),
            (writes_per_s * bytes_per_s).sqrt(),
            (writes_per_s * bytes_per_s).sqrt() * sync_indicator,
            round_trips_per_s,
            round_trips_per_s * sync_indicator,
            decompressed_bytes_per_s(Codec::Gzip),
            decompressed_bytes_per_s(Codec::Snappy),
            decompressed_bytes_per_s(Codec::Lz4),
            decompressed_bytes_per_s(Codec::Zstd),
        ]
    }

    /// Returns the rate of each feature, in the order of [`WAKEUP_FEATURES`].
    pub(super) fn compute_wakeup_features(self) -> [f64; WAKEUP_FEATURES.len()] {
        let batches_per_s = self.estimate_batches_per_s();
        let sync_indicator = f64::from(self.is_synced);
        [
            batches_per_s,
            batches_per_s * self.fan_out,
            batches_per_s * self.fan_out * self.partition_count,
            batches_per_s * sync_indicator,
            self.estimate_bytes_per_s(),
            1.0,
        ]
    }
}
