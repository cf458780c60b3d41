//! The metrics of a capacity plan, each with its range, basis and derivation.

use serde::Serialize;

use super::sizing::{ClusterSizer, LimitingResource, NodeLoad, format_duration, format_ms};
use crate::report::format_number;

const GIB: f64 = (1_u64 << 30) as f64;

/// The source of a metric. A derived metric has the least reliable basis of its inputs, in the
/// order `Given`, `Measured`, `Modelled`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum MetricBasis {
    Given,
    Measured,
    Modelled,
}

#[derive(Serialize)]
pub(super) struct PlanMetric {
    #[serde(skip)]
    pub(super) key: &'static str,
    pub(super) title: &'static str,
    pub(super) value: Option<f64>,
    pub(super) range: [Option<f64>; 2],
    pub(super) unit: &'static str,
    pub(super) basis: MetricBasis,
    #[serde(rename = "arithmetic")]
    pub(super) derivation: String,
}

/// Rounds `value` to seven significant digits to remove floating-point error. Returns `None` if
/// `value` is not finite.
pub(super) fn round_to_significant_digits(value: f64) -> Option<f64> {
    format!("{value:.6e}").parse().ok().filter(|value: &f64| value.is_finite())
}

pub(super) fn format_trimmed_number(value: f64) -> String {
    let number_text = format_number(value);
    if number_text.contains('.') {
        number_text.trim_end_matches('0').trim_end_matches('.').into()
    } else {
        number_text
    }
}

pub(super) fn format_mb_per_s(bytes_per_s: f64) -> String {
    format!("{} MB/s", format_trimmed_number(bytes_per_s / 1e6))
}

/// A builder of the `PlanMetric` list for one `node_count` and `ingress`.
pub(super) struct PlanMetricBuilder<'a> {
    sizer: ClusterSizer<'a>,
    node_count: u32,
    ingress: f64,
    node_load: NodeLoad,
    metrics: Vec<PlanMetric>,
}

impl<'a> PlanMetricBuilder<'a> {
    pub(super) fn build_metrics(
        sizer: ClusterSizer<'a>,
        node_count: u32,
        ingress: f64,
    ) -> Vec<PlanMetric> {
        let mut builder = Self {
            sizer,
            node_count,
            ingress,
            node_load: sizer.compute_node_load(node_count, ingress),
            metrics: Vec::new(),
        };
        builder.add_cluster_metrics();
        builder.add_partition_metric();
        builder.add_cpu_metrics();
        builder.add_storage_metrics();
        builder.add_network_metric();
        builder.add_catch_up_metric();
        builder.add_memory_metrics();
        builder.metrics
    }

    fn add_metric(
        &mut self,
        key: &'static str,
        title: &'static str,
        unit: &'static str,
        value: Option<f64>,
        basis: MetricBasis,
        derivation: String,
    ) {
        let basis = if self.sizer.input.get_replica_count() > 1 && !derivation.is_empty() {
            MetricBasis::Modelled
        } else {
            basis
        };
        let value = value.and_then(round_to_significant_digits);
        self.metrics.push(PlanMetric {
            key,
            title,
            value,
            range: [value; 2],
            unit,
            basis,
            derivation,
        });
    }

    /// Returns the basis of metrics that depend on the cost model.
    fn get_model_basis(&self) -> MetricBasis {
        if self.sizer.has_calibration_results()
            && self.sizer.get_cores_per_node() == Some(self.sizer.model.core_count)
        {
            MetricBasis::Measured
        } else {
            MetricBasis::Modelled
        }
    }

    fn get_resource_basis(&self, resource: LimitingResource) -> MetricBasis {
        match resource {
            LimitingResource::Disk if self.sizer.input.disk.is_none() => MetricBasis::Measured,
            LimitingResource::Disk | LimitingResource::Network | LimitingResource::DiskSize => {
                MetricBasis::Given
            }
            _ => self.get_model_basis(),
        }
    }

    fn format_headroom(&self) -> String {
        if self.sizer.get_max_utilization() < 1.0 {
            format!(" / {} for headroom", format_trimmed_number(self.sizer.get_max_utilization()))
        } else {
            String::new()
        }
    }

    /// Formats `item_count / node_count`, or `busiest_node_count` if it differs from that mean, as
    /// with a hot key.
    fn format_distribution(
        &self,
        item_count: f64,
        item_label: &str,
        node_count: f64,
        busiest_node_count: f64,
    ) -> String {
        let is_even = (busiest_node_count / (item_count / node_count) - 1.0).abs() < 1e-9
            || item_count == 0.0
            || busiest_node_count.is_nan();
        if is_even {
            format!("{item_count} {item_label} / {node_count} nodes")
        } else {
            format!("{} on the busiest node", format_trimmed_number(busiest_node_count))
        }
    }

    fn add_cluster_metrics(&mut self) {
        let sizer = self.sizer;
        let input = self.sizer.input;
        let ingress_limits = self.sizer.compute_ingress_limits(self.node_count);
        let basis = ingress_limits
            .first()
            .map_or(MetricBasis::Given, |(resource, _)| self.get_resource_basis(*resource));
        let (node_count, derivation) =
            match (input.nodes, self.node_count > sizer.get_min_node_count()) {
                (Some(node_count), _) => (Some(node_count), String::new()),
                (None, true) => (
                    sizer.find_required_node_count(self.ingress),
                    format!(
                        "with one node fewer, {} exceeds its limit",
                        sizer
                            .find_exceeded_resource(self.node_count - 1, self.ingress)
                            .map_or("", LimitingResource::name)
                    ),
                ),
                (None, false) => (
                    sizer.find_required_node_count(self.ingress),
                    format!(
                        "the minimum for {} replicas, with {} down",
                        input.get_replica_count(),
                        input.get_down_node_count()
                    ),
                ),
            };
        self.add_metric(
            "nodes",
            "Nodes",
            "",
            node_count.map(f64::from),
            if derivation.is_empty() { MetricBasis::Given } else { basis },
            derivation,
        );
        let (max_ingress_mb_per_s, derivation) = ingress_limits.first().map_or(
            (None, "no limit is known".into()),
            |(resource, ingress)| {
                (
                    Some(ingress / 1e6),
                    format!(
                        "where {} reaches {}%, with {} down",
                        resource.name(),
                        format_trimmed_number(100.0 * sizer.get_max_utilization()),
                        input.get_down_node_count()
                    ),
                )
            },
        );
        self.add_metric(
            "max_ingress_mb_per_s",
            "Maximum ingress",
            "MB/s",
            max_ingress_mb_per_s,
            basis,
            derivation,
        );
    }

    fn add_partition_metric(&mut self) {
        let sizer = self.sizer;
        let input = sizer.input;
        let max_write_rate = sizer.get_partition_write_limit();
        let max_read_rate = sizer.get_partition_read_limit();
        let required_partition_count = sizer.compute_partition_count(self.node_count, self.ingress);
        let limits_text = if max_read_rate.is_finite() {
            format!(
                "{} written or {} read",
                format_mb_per_s(max_write_rate),
                format_mb_per_s(max_read_rate)
            )
        } else {
            format_mb_per_s(max_write_rate)
        };
        let derivation = format!(
            "{} / ({limits_text} per partition){}; at least one per core{}",
            format_mb_per_s(self.ingress),
            self.format_headroom(),
            if input.get_down_node_count() > 0 { " and ten per node for failover" } else { "" }
        );
        match input.partitions {
            Some(partition_count) => self.add_metric(
                "partitions",
                "Partitions",
                "",
                Some(partition_count.into()),
                MetricBasis::Given,
                String::new(),
            ),
            None => self.add_metric(
                "partitions",
                "Partitions",
                "",
                Some(required_partition_count).filter(|partition_count| *partition_count < 1e9),
                self.get_model_basis(),
                derivation,
            ),
        }
    }

    fn add_cpu_metrics(&mut self) {
        let sizer = self.sizer;
        let profile = self.node_load.profile;
        let required_cores = sizer.estimate_required_cores(profile);
        let max_utilization = sizer.find_max_utilization_for_target();
        let latency_term = max_utilization.map_or(String::new(), |utilization| {
            format!(" / {} for latency", format_trimmed_number(utilization))
        });
        let core_count =
            (required_cores / max_utilization.unwrap_or(1.0) / sizer.get_max_utilization()).ceil();
        if sizer.model.has_cpu_time {
            let derivation = format!(
                "{} records/s at {} per batch use {} cores{latency_term}{}",
                format_trimmed_number(profile.records_per_s),
                format_trimmed_number(profile.estimate_records_per_batch()),
                format_trimmed_number(required_cores),
                self.format_headroom()
            );
            self.add_metric(
                "cores_per_node",
                "Cores per node",
                "",
                Some(core_count),
                self.get_model_basis(),
                derivation,
            );
        }
        let utilization = sizer.estimate_core_utilization(
            profile,
            self.ingress,
            sizer.get_cores_per_node().unwrap_or(core_count),
        );
        if let Some(latency_s) =
            sizer.interpolate_latency(utilization).filter(|_| utilization <= 1.0)
        {
            let [linger_s, replication_s] = sizer.estimate_added_latencies_s();
            let derivation = format!(
                "{} of linger + {} for followers + {} at {}% load",
                format_ms(linger_s),
                format_ms(replication_s),
                format_ms(latency_s - linger_s - replication_s),
                format_trimmed_number(utilization * 100.0)
            );
            self.add_metric(
                "latency_ms",
                "Latency",
                "ms",
                Some(latency_s * 1e3),
                self.get_model_basis(),
                derivation,
            );
        }
    }

    fn add_storage_metrics(&mut self) {
        let input = self.sizer.input;
        let max_utilization = self.sizer.get_max_utilization();
        let NodeLoad {
            peak_wire_rate,
            replica_count,
            live_node_count,
            write_rate,
            average_wire_rate,
            stored_bytes,
            ..
        } = self.node_load;
        let derivation = format!(
            "{} × {}",
            format_mb_per_s(peak_wire_rate),
            self.format_distribution(
                replica_count,
                "replicas",
                live_node_count,
                write_rate / peak_wire_rate
            )
        );
        self.add_metric(
            "write_mb_per_s_per_node",
            "Writes per node",
            "MB/s",
            Some(write_rate / 1e6),
            MetricBasis::Given,
            derivation,
        );
        self.add_metric(
            "disk_mb_per_s_per_node",
            "Disk throughput per node",
            "MB/s",
            Some(write_rate / max_utilization / 1e6),
            MetricBasis::Given,
            format!("writes per node{}", self.format_headroom()),
        );
        let retained_bytes = average_wire_rate * input.retention.as_secs_f64();
        let derivation = format!(
            "{} × {} × {}{}",
            format_mb_per_s(average_wire_rate),
            format_duration(input.retention.as_secs_f64()),
            self.format_distribution(
                input.get_replica_count().into(),
                "replicas",
                self.node_count.into(),
                stored_bytes / retained_bytes
            ),
            self.format_headroom()
        );
        self.add_metric(
            "disk_tb_per_node",
            "Disk size per node",
            "TB",
            Some(stored_bytes / max_utilization / 1e12),
            MetricBasis::Given,
            derivation,
        );
    }

    fn add_network_metric(&mut self) {
        let max_utilization = self.sizer.get_max_utilization();
        let NodeLoad {
            peak_wire_rate, replica_count, live_node_count, write_rate, read_rate, ..
        } = self.node_load;
        let reader_count = f64::from(self.sizer.input.consumer_groups) + replica_count - 1.0;
        let derivation = if read_rate >= write_rate {
            format!(
                "{} × {}",
                format_mb_per_s(peak_wire_rate),
                self.format_distribution(
                    reader_count,
                    "groups and followers",
                    live_node_count,
                    read_rate / peak_wire_rate
                )
            )
        } else {
            "writes per node".into()
        };
        self.add_metric(
            "network_mb_per_s_per_node",
            "Network per node",
            "MB/s",
            Some(read_rate.max(write_rate) / max_utilization / 1e6),
            MetricBasis::Given,
            derivation + &self.format_headroom(),
        );
    }

    fn add_catch_up_metric(&mut self) {
        let (live_write_rate, max_write_rate) =
            self.sizer.estimate_catch_up_rates(self.node_count, self.ingress);
        let outage_s = self.sizer.input.outage.as_secs_f64();
        let derivation = match max_write_rate {
            Some(max_write_rate) if max_write_rate > live_write_rate => {
                format!(
                    "{} × {} / ({} - {})",
                    format_duration(outage_s),
                    format_mb_per_s(live_write_rate),
                    format_mb_per_s(max_write_rate),
                    format_mb_per_s(live_write_rate)
                )
            }
            Some(max_write_rate) => {
                format!(
                    "never: the maximum write rate {} does not exceed the live rate {}",
                    format_mb_per_s(max_write_rate),
                    format_mb_per_s(live_write_rate)
                )
            }
            None => "the maximum write rate is unknown".into(),
        };
        let basis = if self.sizer.get_cores_per_node().is_some() {
            self.get_model_basis()
        } else {
            MetricBasis::Given
        };
        self.add_metric(
            "catch_up_s",
            "Catch-up time after outage",
            "s",
            max_write_rate.filter(|max_write_rate| *max_write_rate > live_write_rate).map(
                |max_write_rate| outage_s * live_write_rate / (max_write_rate - live_write_rate),
            ),
            basis,
            derivation,
        );
    }

    fn add_memory_metrics(&mut self) {
        let sizer = self.sizer;
        let NodeLoad { write_rate, process_bytes, .. } = self.node_load;
        let lag_s = sizer.input.lag.as_secs_f64();
        let required_bytes = (process_bytes + write_rate * lag_s) / sizer.get_max_utilization();
        let derivation = format!(
            "({} GiB process memory + {} × {} of lag){}",
            format_trimmed_number(process_bytes / GIB),
            format_mb_per_s(write_rate),
            format_duration(lag_s),
            self.format_headroom()
        );
        self.add_metric(
            "memory_gib_per_node",
            "Memory per node",
            "GiB",
            Some(required_bytes / GIB),
            self.get_model_basis(),
            derivation,
        );
        let memory_bytes = sizer
            .input
            .memory
            .or(sizer.model.host_memory.filter(|_| sizer.has_calibration_results()))
            .unwrap_or(required_bytes);
        let derivation = format!(
            "({} GiB - process memory) / {}",
            format_trimmed_number(memory_bytes / GIB),
            format_mb_per_s(write_rate)
        );
        self.add_metric(
            "page_cache_lag_s",
            "Lag in the page cache",
            "s",
            Some((memory_bytes - process_bytes).max(0.0) / write_rate),
            self.get_model_basis(),
            derivation,
        );
    }
}
