//! The counters that each reactor keeps, and the snapshot of them that the metrics server requests.

use std::fmt;
use std::time::Duration;

use uringlog_cluster::groups::GroupTopicOffsets;
use uringlog_io::DurationHistogram;
use uringlog_storage::raw::{PartitionGauges, ScrubCounters};
use uringlog_wire::messages::ApiKey;

/// The exclusive upper bound of the supported API keys.
const API_KEY_COUNT: usize = 80;

/// Cumulative request counters of one reactor.
#[derive(Clone, Debug)]
pub(crate) struct RequestMetrics {
    /// The request latency histograms, indexed by `ApiKey`.
    pub(crate) request_latencies: Box<[DurationHistogram; API_KEY_COUNT]>,
    pub(crate) produced_bytes: u64,
    pub(crate) fetched_bytes: u64,
    pub(crate) failed_produce_count: u64,
    /// The number of migrations in which this reactor has received hash slots.
    pub(crate) migration_count: u64,
    pub(crate) failed_login_count: u64,
    pub(crate) throttle_time: Duration,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        let request_latencies = Box::new([DurationHistogram::default(); API_KEY_COUNT]);
        Self {
            request_latencies,
            produced_bytes: 0,
            fetched_bytes: 0,
            failed_produce_count: 0,
            failed_login_count: 0,
            migration_count: 0,
            throttle_time: Duration::ZERO,
        }
    }
}

impl RequestMetrics {
    #[inline]
    pub(crate) fn record_requests(
        &mut self,
        api_key: ApiKey,
        latency: Duration,
        request_count: u64,
    ) {
        self.request_latencies[api_key as usize].record(latency, request_count);
    }
}

/// A copy of one reactor's metrics.
#[derive(Debug, Default)]
pub(crate) struct MetricsSnapshot {
    pub(crate) request_metrics: RequestMetrics,
    /// The reactor thread's CPU time, excluding busy polling.
    pub(crate) busy_time: Duration,
    pub(crate) sync_latencies: DurationHistogram,
    pub(crate) partition_gauges: Vec<PartitionGauges>,
    pub(crate) scrub_counters: ScrubCounters,
    pub(crate) group_offsets: Vec<GroupTopicOffsets>,
}

/// Requests a [`MetricsSnapshot`] from a reactor.
pub(crate) struct MetricsRequest {
    /// Whether to collect the metrics. If false, the reactor sends an empty snapshot, as a liveness
    /// check of its event loop.
    pub(crate) is_full_snapshot: bool,
    /// The callback that receives the snapshot. It runs on the reactor's thread, so it must not
    /// block.
    pub(crate) send_snapshot: Box<dyn FnOnce(MetricsSnapshot) + Send>,
}

impl fmt::Debug for MetricsRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("MetricsRequest")
            .field("is_full_snapshot", &self.is_full_snapshot)
            .finish_non_exhaustive()
    }
}
