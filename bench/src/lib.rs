//! Load generators: Kafka-protocol producers and consumers for any compatible cluster.
//!
//! A [`CellConfig`] is one set of client settings. A [`BenchmarkRunner`] runs the cell under a [`LoadSpec`]
//! on new topics, then consumes and verifies every record.

mod bottleneck;
mod cell;
mod cell_validation;
mod cluster;
mod cluster_monitor;
mod connection;
mod consumer;
mod driver;
mod error;
mod external;
mod group_member;
mod groups;
mod hash;
mod histogram;
mod host;
mod local;
mod log_sample;
mod memory_reserve;
mod meter;
mod partitioner;
mod payload;
mod producer;
mod record_counts;
mod record_verifier;
mod result_merge;
mod results;
mod run;
mod run_coordinator;
mod runner;
mod send_schedule;
mod sequence_tracker;
mod series;
mod stalls;
mod startup;
mod stats;
mod subscription;
mod timeline;
mod traffic;
mod worker;
mod worker_context;

pub use bottleneck::Bottleneck;
pub use cell::{
    Acks, CellConfig, ConsumerSettings, LoadSpec, Partitioning, ProducerSettings, Rate, ReadMode,
    SendMode, TransactionSettings, VALUE_METADATA_BYTES,
};
pub use cluster::ClusterAdmin;
pub use driver::{ClientDriver, ClientLibrary, DriverProcess};
pub use error::Error;
pub use groups::{CommitThroughput, ConsumerGroups};
pub use histogram::{LatencyHistogram, LatencyPercentiles};
pub use host::{FileSystemInfo, HostInfo};
pub use local::{LocalBroker, READY_LINE_INFIX, create_scratch_directory};
pub use memory_reserve::MemoryReserve;
pub use payload::{PayloadGenerator, ValueMetadata};
pub use record_counts::RecordCounts;
pub use results::{ReadThroughput, RunResult};
pub use runner::{BenchmarkRunner, NodeOutage, ProgressListener};
pub use series::{IntervalStats, TimeSeries};
pub use stalls::HostStalls;
pub use startup::StartupMetrics;
pub use traffic::{Arrivals, PayloadFormat, RateShape, SizeDistribution, TrafficShape};
