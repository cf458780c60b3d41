//! Defines every exported metric, and computes it from the reactors' snapshots, the metadata or the operating system.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::sync::atomic::Ordering;

use uringlog_cluster::image::{BrokerState, MetadataImage, NodeId};
use uringlog_io::descriptors;
use uringlog_storage::raw::PartitionGauges;
use uringlog_wire::messages::ApiKey;

use super::families::MetricFamilies;
use crate::context::{MetricsSnapshot, RequestMetrics, SharedState};
use crate::metadata::Metadata;

/// Iterates over distinct partitions. A partition whose migration outlasts the scrape's timeout can
/// be in two snapshots.
fn iter_partition_gauges(snapshots: &[MetricsSnapshot]) -> impl Iterator<Item = &PartitionGauges> {
    let mut seen_ids = HashSet::new();
    snapshots
        .iter()
        .flat_map(|snapshot| &snapshot.partition_gauges)
        .filter(move |gauges| seen_ids.insert(gauges.id))
}

impl MetricFamilies {
    fn add_request_metrics(&mut self, snapshots: &[MetricsSnapshot]) {
        for api_key in ApiKey::iter() {
            let iter_histograms = || {
                snapshots.iter().filter_map(|snapshot| {
                    snapshot.request_metrics.request_latencies.get(api_key as usize).copied()
                })
            };
            if matches!(api_key, ApiKey::Produce | ApiKey::Fetch)
                || iter_histograms().any(|histogram| histogram.get_sample_count() > 0)
            {
                self.add_histogram(
                    "uringlog_request_seconds",
                    "Time from the start of a request until its response is ready.",
                    &[("api", &format!("{api_key:?}"))],
                    iter_histograms(),
                );
            }
        }
        self.add_histogram(
            "uringlog_sync_seconds",
            "Duration of file syncs.",
            &[],
            snapshots.iter().map(|snapshot| snapshot.sync_latencies),
        );
        let mut add_total_counter = |name, help, get_value: fn(&RequestMetrics) -> f64| {
            self.add_scalar_metric(
                name,
                help,
                &[],
                snapshots.iter().map(|snapshot| get_value(&snapshot.request_metrics)).sum(),
            )
        };
        add_total_counter(
            "uringlog_reactor_migrations_total",
            "Number of times that partitions have moved between reactors.",
            |metrics| metrics.migration_count as f64,
        );
        add_total_counter(
            "uringlog_produced_bytes_total",
            "Total size of the Produce requests received.",
            |metrics| metrics.produced_bytes as f64,
        );
        add_total_counter(
            "uringlog_fetched_bytes_total",
            "Total size of the record batches in Fetch responses.",
            |metrics| metrics.fetched_bytes as f64,
        );
        add_total_counter(
            "uringlog_failed_produces_total",
            "Number of Produce requests in which at least one partition failed.",
            |metrics| metrics.failed_produce_count as f64,
        );
        add_total_counter(
            "uringlog_failed_logins_total",
            "Number of connections closed for a client error before authentication completed.",
            |metrics| metrics.failed_login_count as f64,
        );
        add_total_counter(
            "uringlog_throttled_seconds_total",
            "Total throttle time imposed on clients by quotas.",
            |metrics| metrics.throttle_time.as_secs_f64(),
        );
    }

    fn add_reactor_metrics(&mut self, shared: &SharedState, snapshots: &[MetricsSnapshot]) {
        for ((core, snapshot), connection_count) in
            shared.settings.cores.iter().zip(snapshots).zip(&shared.connection_counts)
        {
            let labels = [("core", &*core.to_string())];
            self.add_scalar_metric(
                "uringlog_core_busy_seconds_total",
                "CPU time of the core's event loop, excluding busy polling.",
                &labels,
                snapshot.busy_time.as_secs_f64(),
            );
            self.add_scalar_metric(
                "uringlog_connections",
                "Number of open client connections on the core.",
                &labels,
                connection_count.load(Ordering::Relaxed) as f64,
            );
        }
    }

    fn add_storage_metrics(&mut self, snapshots: &[MetricsSnapshot]) {
        self.add_scalar_metric(
            "uringlog_failed_partitions",
            "Number of partitions on this node that are stalled, failed or corrupt.",
            &[],
            iter_partition_gauges(snapshots).filter(|gauges| !gauges.is_healthy).count() as f64,
        );
        self.add_scalar_metric(
            "uringlog_corrupt_ranges_total",
            "Number of corrupt byte ranges found in segments by reads, compaction or the scrub.",
            &[],
            snapshots
                .iter()
                .map(|snapshot| snapshot.scrub_counters.corrupt_range_count as f64)
                .sum(),
        );
        self.add_scalar_metric(
            "uringlog_scrubbed_bytes_total",
            "Number of segment bytes that the background scrub has verified.",
            &[],
            snapshots.iter().map(|snapshot| snapshot.scrub_counters.scrubbed_bytes as f64).sum(),
        );
    }

    fn add_partition_metrics(&mut self, metadata: &Metadata, snapshots: &[MetricsSnapshot]) {
        for gauges in iter_partition_gauges(snapshots) {
            let Some(topic) = metadata.find_topic_by_id(gauges.id.topic) else { continue };
            let labels =
                [("topic", &*topic.record.name), ("partition", &gauges.id.index.to_string())];
            self.add_scalar_metric(
                "uringlog_partition_start_offset",
                "Log start offset of the partition.",
                &labels,
                gauges.log_start_offset.0 as f64,
            );
            self.add_scalar_metric(
                "uringlog_partition_end_offset",
                "High watermark of the partition.",
                &labels,
                gauges.high_watermark.0 as f64,
            );
            self.add_scalar_metric(
                "uringlog_partition_size_bytes",
                "Total size of the partition's segments.",
                &labels,
                gauges.size_bytes as f64,
            );
            if let Some((lag, registration)) =
                gauges.follower_lag.zip(topic.get_registrations().get(gauges.id.index as usize))
            {
                self.add_scalar_metric(
                    "uringlog_partition_follower_lag",
                    "Offset lag of the slowest in-sync follower, reported by the leader.",
                    &labels,
                    lag as f64,
                );
                self.add_scalar_metric(
                    "uringlog_partition_in_sync_replicas",
                    "Number of replicas in the partition's ISR, reported by the leader.",
                    &labels,
                    registration.isr.len() as f64,
                );
            }
        }
    }

    fn add_group_metrics(&mut self, metadata: &Metadata, snapshots: &[MetricsSnapshot]) {
        let mut high_watermarks = HashMap::new();
        for gauges in iter_partition_gauges(snapshots) {
            if let Some(topic) = metadata.find_topic_by_id(gauges.id.topic) {
                high_watermarks
                    .insert((&*topic.record.name, gauges.id.index as i32), gauges.high_watermark.0);
            }
        }
        let mut seen_group_topics = HashSet::new();
        for group_offsets in snapshots.iter().flat_map(|snapshot| &snapshot.group_offsets) {
            if !seen_group_topics.insert((&group_offsets.group_id, &group_offsets.topic)) {
                continue;
            }
            for (index, offset) in &group_offsets.offsets {
                let labels = [
                    ("group", &*group_offsets.group_id),
                    ("topic", &group_offsets.topic),
                    ("partition", &index.to_string()),
                ];
                self.add_scalar_metric(
                    "uringlog_group_offset",
                    "Committed offset of the group, reported by its coordinator.",
                    &labels,
                    *offset as f64,
                );
                if let Some(high_watermark) = high_watermarks.get(&(&*group_offsets.topic, *index))
                {
                    self.add_scalar_metric(
                        "uringlog_group_lag",
                        "High watermark minus the group's committed offset, if this node has a replica.",
                        &labels,
                        high_watermark.saturating_sub(*offset).max(0) as f64,
                    );
                }
            }
        }
    }

    fn add_cluster_metrics(&mut self, image: &MetadataImage, local_node: NodeId) {
        let default_config = image.get_replication_config();
        let mut leader_count = 0_u32;
        let mut under_replicated_count = 0_u32;
        let mut under_min_isr_count = 0_u32;
        let mut leaderless_partition_count = 0_u32;
        for topic in image.topics.values() {
            let replication_config = default_config.with_overrides(&topic.record.settings);
            for registration in &topic.partitions {
                leaderless_partition_count += u32::from(registration.leader.is_none());
                if registration.leader == Some(local_node) {
                    let isr_size = registration.isr.len();
                    leader_count += 1;
                    under_replicated_count +=
                        u32::from(isr_size < registration.get_replication_factor());
                    under_min_isr_count += u32::from(
                        isr_size < registration.get_effective_min_isr(replication_config),
                    );
                }
            }
        }
        self.add_scalar_metric(
            "uringlog_led_partitions",
            "Number of partitions led by this node.",
            &[],
            leader_count.into(),
        );
        self.add_scalar_metric(
            "uringlog_under_replicated_partitions",
            "Number of partitions led by this node whose ISR is smaller than the replica set.",
            &[],
            under_replicated_count.into(),
        );
        self.add_scalar_metric(
            "uringlog_under_min_isr_partitions",
            "Number of partitions led by this node whose ISR is below min.insync.replicas.",
            &[],
            under_min_isr_count.into(),
        );
        self.add_scalar_metric(
            "uringlog_leaderless_partitions",
            "Number of partitions in the cluster that have no leader.",
            &[],
            leaderless_partition_count.into(),
        );
        let fenced_broker_count =
            image.brokers.values().filter(|broker| broker.state == BrokerState::Fenced).count();
        self.add_scalar_metric(
            "uringlog_fenced_nodes",
            "Number of nodes in the cluster that are fenced: stopped, or missing heartbeats.",
            &[],
            fenced_broker_count as f64,
        );
    }

    /// Adds the disk and process metrics, and returns at the first read error. `encode_metrics`
    /// ignores the error, so that the other metrics remain available when file descriptors are
    /// exhausted.
    fn add_system_metrics(&mut self, shared: &SharedState) -> Result<(), Box<dyn Error>> {
        let filesystem_stats = nix::sys::statvfs::statvfs(&shared.settings.data_directory)?;
        let convert_blocks_to_bytes =
            |block_count| block_count as f64 * filesystem_stats.fragment_size() as f64;
        self.add_scalar_metric(
            "uringlog_disk_size_bytes",
            "Size of the data directory's file system.",
            &[],
            convert_blocks_to_bytes(filesystem_stats.blocks()),
        );
        self.add_scalar_metric(
            "uringlog_disk_free_bytes",
            "Space available on the data directory's file system.",
            &[],
            convert_blocks_to_bytes(filesystem_stats.blocks_available()),
        );
        let process = procfs::process::Process::myself()?;
        let process_stats = process.stat()?;
        self.add_scalar_metric(
            "process_cpu_seconds_total",
            "User and system CPU time of the process, including io_uring workers.",
            &[],
            (process_stats.utime + process_stats.stime) as f64 / procfs::ticks_per_second() as f64,
        );
        self.add_scalar_metric(
            "process_resident_memory_bytes",
            "Resident memory size of the process.",
            &[],
            (process_stats.rss * procfs::page_size()) as f64,
        );
        self.add_scalar_metric(
            "process_open_fds",
            "Number of open file descriptors.",
            &[],
            process.fd_count()? as f64,
        );
        self.add_scalar_metric(
            "process_max_fds",
            "Limit on the number of open file descriptors.",
            &[],
            descriptors::get_fd_limit() as f64,
        );
        Ok(())
    }
}

pub(super) fn encode_metrics(
    shared: &SharedState,
    snapshots: &[MetricsSnapshot],
) -> prometheus::Result<String> {
    let mut families = MetricFamilies::default();
    let metadata = shared.metadata.load_full();
    families.add_scalar_metric(
        "uringlog_build_info",
        "Always 1. The version label is the uringlog release.",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1.0,
    );
    families.add_request_metrics(snapshots);
    families.add_reactor_metrics(shared, snapshots);
    families.add_storage_metrics(snapshots);
    families.add_partition_metrics(&metadata, snapshots);
    families.add_group_metrics(&metadata, snapshots);
    if shared.settings.is_clustered() && metadata.has_joined() {
        families.add_cluster_metrics(&metadata.image, NodeId(shared.settings.node_id));
    }
    let _ = families.add_system_metrics(shared);
    families.encode_text()
}
