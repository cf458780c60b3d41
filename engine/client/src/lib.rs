//! A blocking Kafka client for the CLI, the load generators' control path and the benchmark harness.
//!
//! A [`ClusterClient`] bootstraps from a [`ClientConfig`], and routes each request to a bootstrap
//! broker, a specific node or a coordinator. It sends one request at a time, so it is unsuitable
//! for a data path. Every retry in this crate and its callers uses
//! [`RetryPolicy::run_with_retries`].

mod cluster;
mod config;
mod coordinator;
mod error;
mod groups;
mod membership;
mod offsets;
mod retry;

pub use cluster::{ClusterClient, wait_for_nodes};
pub use config::{ClientConfig, ClientConfigFile, ConfigFileError};
pub use coordinator::{CoordinatorType, ProducerIdAndEpoch, find_coordinator, init_producer_id};
pub use error::{Error, check_error_code};
pub use groups::{GroupDescription, MemberDescription};
pub use membership::GroupMembership;
pub use offsets::{EARLIEST_TIMESTAMP, LATEST_TIMESTAMP, PartitionOffsets, list_leader_offsets};
pub use retry::RetryPolicy;
