//! The benchmark harness.
//!
//! A [`Suite`] expands to [`BenchmarkCase`]s. A [`BenchmarkSession`] runs each case on each broker,
//! interleaved, and collects [`BenchmarkResults`], which can be [reported](report),
//! [compared](compare) and merged.

mod case;
mod cell_result;
pub mod compare;
pub mod doctor;
mod executor;
pub mod groups;
mod labels;
mod latency_target;
mod metric;
mod peers;
pub mod plan;
pub mod report;
mod requirements;
mod results;
mod rounds;
mod run_estimate;
mod schedule;
mod session;
mod statistics;
mod suite;
pub mod values;
mod warmup;
mod workload;

pub use case::{BenchmarkCase, ConditionArgs, CoreLayout, Durability, ProducerClient, TopicLoad};
pub use cell_result::{CellResult, CoreAssignment};
pub use labels::build_labels;
pub use latency_target::LatencyTarget;
pub use metric::Metric;
pub use peers::{
    BrokerUnderTest, CorePlacement, ExternalCluster, KafkaInstallation, LibrdkafkaInstallation,
    PeerPackage,
};
pub use requirements::ResourceRequirements;
pub use results::{BenchmarkResults, BrokerInfo};
pub use session::{BenchmarkSession, SessionObserver, SharedSchedule};
pub use statistics::{Estimate, Spread};
pub use suite::{BUILT_IN_SUITES, Suite};
pub use workload::WorkloadArgs;
