//! Cluster sizer: the load on each node, its resource utilization, and the minimum node count at
//! which no resource's utilization exceeds `1 - headroom`.
//!
//! For a fixed node count, utilization never decreases as ingress, replication or retention grows.

use std::time::Duration;

use super::input::NODES_MAX;
use super::load_profile::LoadProfile;
use super::model::bisect_max_value;
use super::{CostModel, PlanInput};
use crate::report::format_number;

/// The minimum partitions per node that keeps the load imbalance after a node failure within 10%.
const FAILOVER_PARTITIONS_PER_NODE: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum LimitingResource {
    Disk,
    Network,
    Cpu,
    Latency,
    Partition,
    DiskSize,
    Memory,
}

impl LimitingResource {
    pub(super) const ALL: [Self; 7] = [
        Self::Disk,
        Self::Network,
        Self::Cpu,
        Self::Latency,
        Self::Partition,
        Self::DiskSize,
        Self::Memory,
    ];

    pub(super) fn name(self) -> &'static str {
        ["disk", "network", "cpu", "latency", "partition", "disk-size", "memory"][self as usize]
    }
}

/// The load on one node at the peak. Rates are in bytes per second.
pub(super) struct NodeLoad {
    pub(super) profile: LoadProfile,
    /// The peak rate from all producers to the cluster, after compression.
    pub(super) peak_wire_rate: f64,
    /// The number of replicas per partition that remain after `--nodes-down` node failures.
    pub(super) replica_count: f64,
    pub(super) live_node_count: f64,
    pub(super) write_rate: f64,
    pub(super) read_rate: f64,
    /// The average rate from all producers to the cluster, after compression.
    pub(super) average_wire_rate: f64,
    pub(super) stored_bytes: f64,
    pub(super) process_bytes: f64,
}

/// Evaluates a [`PlanInput`] against a [`CostModel`] in one host-speed scenario.
#[derive(Clone, Copy)]
pub(super) struct ClusterSizer<'a> {
    pub(super) input: &'a PlanInput,
    pub(super) model: &'a CostModel,
    /// The index into each minimum-mean-maximum measurement: 0 is the slowest host, 2 the fastest.
    pub(super) scenario_index: usize,
    pub(super) hot_key_fraction: f64,
    /// The maximum ingress of one partition, indexed by `scenario_index`.
    pub(super) partition_write_limits: [f64; 3],
}

pub(super) fn format_ms(duration_s: f64) -> String {
    format!("{} ms", format_number(duration_s * 1e3))
}

impl<'a> ClusterSizer<'a> {
    pub(super) fn new(input: &'a PlanInput, model: &'a CostModel) -> Self {
        let base_sizer = Self {
            input,
            model,
            scenario_index: 1,
            hot_key_fraction: input.compute_hot_key_fraction(),
            partition_write_limits: [0.0; 3],
        };
        let find_write_limit = |scenario_index| {
            bisect_max_value(|ingress| {
                Self { scenario_index, ..base_sizer }.estimate_single_partition_cores(ingress)
                    <= 1.0
            })
        };
        Self { partition_write_limits: [0, 1, 2].map(find_write_limit), ..base_sizer }
    }

    pub(super) fn has_calibration_results(&self) -> bool {
        self.input.results.is_some()
    }

    /// Returns the maximum allowed utilization of each resource, `1 - input.headroom`.
    pub(super) fn get_max_utilization(&self) -> f64 {
        1.0 - self.input.headroom
    }

    /// Returns the broker cores per node, or `None` if the core count is unconstrained.
    pub(super) fn get_cores_per_node(&self) -> Option<f64> {
        self.input
            .cores
            .map(f64::from)
            .or(self.has_calibration_results().then_some(self.model.core_count))
    }

    pub(super) fn get_disk_rate(&self) -> Option<f64> {
        self.input.disk.or(self
            .model
            .disk_rate
            .filter(|_| self.has_calibration_results())
            .map(|disk_rates| disk_rates[self.scenario_index]))
    }

    /// Estimates the cores that `profile` requires in the scenario `scenario_index`. Without
    /// `--results`, the target host's cores are assumed to be 0.5 to 2 times as fast as the
    /// reference host's.
    pub(super) fn estimate_required_cores(&self, profile: LoadProfile) -> f64 {
        let uncertainty_factor =
            self.model.error_factor * if self.has_calibration_results() { 1.0 } else { 2.0 };
        self.model.estimate_required_cores(profile)
            * uncertainty_factor.powi(1 - self.scenario_index as i32)
    }

    /// Returns the maximum bytes per second that one consumer reads: `--consumer-rate`, or else the
    /// model's `partition_read_rate`. Returns infinity if neither is set or `consumer_groups` is 0.
    pub(super) fn get_partition_read_limit(&self) -> f64 {
        let measured_rate =
            self.model.partition_read_rate.map(|read_rates| read_rates[self.scenario_index]);
        self.input
            .consumer_rate
            .or(measured_rate)
            .filter(|_| self.input.consumer_groups > 0)
            .unwrap_or(f64::INFINITY)
    }

    fn estimate_single_partition_cores(&self, ingress: f64) -> f64 {
        let input = self.input;
        let fan_out = f64::from(input.consumer_groups + input.get_replica_count() - 1);
        self.estimate_required_cores(LoadProfile {
            fan_out,
            ..input.build_load_profile(self.model, ingress, 1.0)
        })
    }

    /// Returns the ingress at which one partition saturates its core.
    pub(super) fn get_partition_write_limit(&self) -> f64 {
        self.partition_write_limits[self.scenario_index]
    }

    /// Returns the busiest partition's fraction of the ingress, which is independent of the node
    /// count.
    pub(super) fn get_busiest_partition_fraction(&self) -> f64 {
        self.hot_key_fraction
            + self.input.partitions.map_or(0.0, |partition_count| {
                (1.0 - self.hot_key_fraction) / f64::from(partition_count)
            })
    }

    /// Returns the busiest node's load as a fraction of the ingress, with `replica_count` replicas
    /// on `node_count` nodes. Partitions and keys are indivisible.
    fn compute_busiest_node_fraction(&self, replica_count: f64, node_count: f64) -> f64 {
        let partition_count = self.input.partitions.map(f64::from);
        let key_count = self.input.keys.map(|key_count| key_count.get() as f64);
        let indivisible_unit_count = partition_count.into_iter().chain(key_count).reduce(f64::min);
        self.hot_key_fraction
            + (1.0 - self.hot_key_fraction)
                * indivisible_unit_count.map_or(replica_count / node_count, |unit_count| {
                    (unit_count * replica_count / node_count).ceil() / unit_count
                })
    }

    /// Returns `--partitions` if set. Otherwise returns the smallest multiple of `node_count` that
    /// sustains `ingress`, with at least one partition per core, and at least
    /// `FAILOVER_PARTITIONS_PER_NODE` per node if `--nodes-down` is above 0.
    pub(super) fn compute_partition_count(&self, node_count: u32, ingress: f64) -> f64 {
        let node_count = f64::from(node_count);
        let hot_key_rate = ingress * self.hot_key_fraction;
        let partition_rate_limit =
            self.get_partition_write_limit().min(self.get_partition_read_limit()).max(1.0)
                * self.get_max_utilization();
        let partitions_for_rate = (ingress - hot_key_rate)
            / (partition_rate_limit - hot_key_rate).max(partition_rate_limit / 10.0);
        let partitions_for_failover =
            if self.input.get_down_node_count() > 0 { FAILOVER_PARTITIONS_PER_NODE } else { 1.0 };
        let partitions_per_node = (partitions_for_rate / node_count)
            .ceil()
            .max(self.get_cores_per_node().unwrap_or(1.0))
            .max(partitions_for_failover);
        self.input.partitions.map_or(partitions_per_node * node_count, f64::from)
    }

    /// Computes the busiest node's load after `--nodes-down` node failures. `stored_bytes` is
    /// computed for all `node_count` nodes.
    pub(super) fn compute_node_load(&self, node_count: u32, ingress: f64) -> NodeLoad {
        let input = self.input;
        let live_node_count = f64::from(node_count - self.input.get_down_node_count());
        let replication_factor = f64::from(input.get_replica_count());
        let group_count = f64::from(input.consumer_groups);
        let cluster_profile = input.build_load_profile(
            self.model,
            ingress,
            self.compute_partition_count(node_count, ingress),
        );
        let replica_count = replication_factor.min(live_node_count);
        let compute_wire_rate = |ingress: f64| match input.record_size {
            Some(_) => input
                .build_load_profile(self.model, ingress, cluster_profile.partition_count)
                .estimate_bytes_per_s(),
            None => ingress / input.compression_ratio,
        };
        let peak_wire_rate = compute_wire_rate(ingress);
        let average_wire_rate = compute_wire_rate(ingress * input.get_average_to_peak_ratio());
        let write_fraction = self.compute_busiest_node_fraction(replica_count, live_node_count);
        let read_fraction = self.compute_busiest_node_fraction(1.0, live_node_count)
            * (group_count + replica_count - 1.0);
        let profile = LoadProfile {
            fan_out: read_fraction / write_fraction,
            replica_count,
            ..cluster_profile.scale_by(write_fraction)
        };
        let [process_bytes, partition_bytes, connection_bytes] = self.model.memory;
        NodeLoad {
            profile,
            peak_wire_rate,
            replica_count,
            live_node_count,
            write_rate: peak_wire_rate * write_fraction,
            read_rate: peak_wire_rate * read_fraction,
            average_wire_rate,
            stored_bytes: average_wire_rate
                * input.retention.as_secs_f64()
                * self.compute_busiest_node_fraction(replication_factor, node_count.into()),
            process_bytes: process_bytes
                + partition_bytes * profile.partition_count
                + connection_bytes
                    * (cluster_profile.producer_count
                        + group_count * cluster_profile.partition_count / live_node_count),
        }
    }

    /// Returns the seconds that linger and replication each add to the single-node latency.
    pub(super) fn estimate_added_latencies_s(&self) -> [f64; 2] {
        let input = self.input;
        let profile = self.input.build_load_profile(self.model, 1.0, 1.0);
        let waits_for_followers = input.get_replica_count() > 1
            && (input.acks == uringlog_bench::Acks::All
                || input.latency.is_some_and(|target| target.is_end_to_end));
        let follower_latency_us = self.model.latency_curves[usize::from(profile.is_synced)]
            .first()
            .map_or(0.0, |point| point.latency_us[1][0]);
        [
            profile.linger_s,
            f64::from(waits_for_followers)
                * self.model.replication.follower_latency_s[usize::from(profile.is_synced)]
                    .unwrap_or(follower_latency_us / 1e6),
        ]
    }

    /// Returns `(utilization, latency in seconds)` points for the `--latency` percentile, including
    /// linger and replication.
    pub(super) fn build_latency_curve(&self) -> Vec<(f64, f64)> {
        let added_latency_s = self.estimate_added_latencies_s().iter().sum::<f64>();
        let is_synced = self.input.build_load_profile(self.model, 1.0, 1.0).is_synced;
        let latency_curve = self
            .input
            .latency
            .map(|target| self.model.get_latency_curve(target, is_synced))
            .unwrap_or_default();
        latency_curve
            .into_iter()
            .map(|(utilization, latency_s)| (utilization, latency_s + added_latency_s))
            .collect()
    }

    /// Returns the highest CPU utilization that meets `--latency`, interpolated on the curve.
    pub(super) fn find_max_utilization_for_target(&self) -> Option<f64> {
        let target_latency_s = self.input.latency?.max_latency.as_secs_f64();
        let latency_curve = self.build_latency_curve();
        let met_point_count =
            latency_curve.partition_point(|(_, latency_s)| *latency_s < target_latency_s);
        let (utilization, latency_s) = *latency_curve.get(met_point_count.checked_sub(1)?)?;
        let interpolated_utilization =
            latency_curve.get(met_point_count).map_or(0.0, |(next_utilization, next_latency_s)| {
                (next_utilization - utilization) * (target_latency_s / latency_s).ln()
                    / (next_latency_s / latency_s).ln()
            });
        Some((utilization + interpolated_utilization).min(1.0))
    }

    /// Returns the latency at `utilization`, with the same log-linear interpolation as
    /// [`Self::find_max_utilization_for_target`].
    pub(super) fn interpolate_latency(&self, utilization: f64) -> Option<f64> {
        let latency_curve = self.build_latency_curve();
        let upper_index = latency_curve
            .partition_point(|(measured_utilization, _)| *measured_utilization <= utilization);
        let (lower_utilization, latency_s) = *latency_curve.get(upper_index.saturating_sub(1))?;
        let next_point = latency_curve.get(upper_index).filter(|_| upper_index > 0);
        Some(next_point.map_or(latency_s, |(next_utilization, next_latency_s)| {
            latency_s
                * (next_latency_s / latency_s).powf(
                    (utilization - lower_utilization) / (next_utilization - lower_utilization),
                )
        }))
    }

    /// Estimates the utilization of a node's busiest core. A partition runs on a single core.
    pub(super) fn estimate_core_utilization(
        &self,
        profile: LoadProfile,
        ingress: f64,
        core_count: f64,
    ) -> f64 {
        let busiest_partition_rate = Some(ingress * self.get_busiest_partition_fraction())
            .filter(|partition_rate| *partition_rate > 0.0);
        busiest_partition_rate
            .map_or(0.0, |partition_rate| self.estimate_single_partition_cores(partition_rate))
            .max(self.estimate_required_cores(profile) / core_count)
    }

    /// Returns the utilization of `resource` at `ingress` on `node_count` nodes, or `None` if the
    /// capacity of `resource` is unknown.
    pub(super) fn compute_utilization(
        &self,
        resource: LimitingResource,
        node_count: u32,
        ingress: f64,
    ) -> Option<f64> {
        let input = self.input;
        let node_load = self.compute_node_load(node_count, ingress);
        Some(match resource {
            LimitingResource::Disk => node_load.write_rate / self.get_disk_rate()?,
            LimitingResource::Network => {
                node_load.read_rate.max(node_load.write_rate) / input.network?
            }
            LimitingResource::Cpu => {
                self.estimate_required_cores(node_load.profile) / self.get_cores_per_node()?
            }
            LimitingResource::Latency => {
                self.estimate_core_utilization(
                    node_load.profile,
                    ingress,
                    self.get_cores_per_node().unwrap_or(f64::INFINITY),
                ) / self.find_max_utilization_for_target()?
            }
            LimitingResource::Partition => {
                let busiest_partition_rate = ingress * self.get_busiest_partition_fraction();
                (busiest_partition_rate > 0.0).then(|| {
                    self.estimate_single_partition_cores(busiest_partition_rate)
                        .max(busiest_partition_rate / self.get_partition_read_limit())
                })?
            }
            LimitingResource::DiskSize => node_load.stored_bytes / input.disk_size?,
            LimitingResource::Memory => {
                (node_load.process_bytes + node_load.write_rate * input.lag.as_secs_f64())
                    / input.memory?
            }
        })
    }

    pub(super) fn is_within_limit(
        &self,
        resource: LimitingResource,
        node_count: u32,
        ingress: f64,
    ) -> bool {
        self.compute_utilization(resource, node_count, ingress)
            .is_none_or(|utilization| utilization <= self.get_max_utilization() * (1.0 + 1e-12))
    }

    /// Returns the ingress at which each resource reaches `get_max_utilization` on `node_count`
    /// nodes, in ascending order.
    pub(super) fn compute_ingress_limits(&self, node_count: u32) -> Vec<(LimitingResource, f64)> {
        let ingress_limits = LimitingResource::ALL.map(|resource| {
            (
                resource,
                bisect_max_value(|ingress| self.is_within_limit(resource, node_count, ingress)),
            )
        });
        let mut ingress_limits: Vec<_> =
            ingress_limits.into_iter().filter(|(_, ingress)| ingress.is_finite()).collect();
        ingress_limits.sort_by(|a, b| a.1.total_cmp(&b.1));
        ingress_limits
    }

    pub(super) fn get_min_node_count(&self) -> u32 {
        self.input.get_replica_count().max(self.input.get_down_node_count() + 1)
    }

    /// Returns the most utilized resource, or `None` if no resource exceeds `get_max_utilization`.
    pub(super) fn find_exceeded_resource(
        &self,
        node_count: u32,
        ingress: f64,
    ) -> Option<LimitingResource> {
        let exceeded_resources = LimitingResource::ALL
            .into_iter()
            .filter(|resource| !self.is_within_limit(*resource, node_count, ingress));
        exceeded_resources.max_by(|a, b| {
            self.compute_utilization(*a, node_count, ingress)
                .partial_cmp(&self.compute_utilization(*b, node_count, ingress))
                .unwrap_or(std::cmp::Ordering::Equal)
        })
    }

    /// Returns the minimum node count at which no resource exceeds `get_max_utilization` at
    /// `ingress`, or `None` if that count is above `NODES_MAX`.
    pub(super) fn find_required_node_count(&self, ingress: f64) -> Option<u32> {
        (self.get_min_node_count()..=NODES_MAX).find(|node_count| {
            LimitingResource::ALL
                .iter()
                .all(|resource| self.is_within_limit(*resource, *node_count, ingress))
        })
    }

    /// Returns a node's average write rate, and its maximum write rate during catch-up if known.
    pub(super) fn estimate_catch_up_rates(
        &self,
        node_count: u32,
        ingress: f64,
    ) -> (f64, Option<f64>) {
        let input = PlanInput { nodes_down: Some(0), ..self.input.clone() };
        let node_load = ClusterSizer { input: &input, ..*self }
            .compute_node_load(node_count, ingress * input.get_average_to_peak_ratio());
        let cpu_limited_rate = self.get_cores_per_node().map(|core_count| {
            node_load.write_rate * core_count
                / self.estimate_required_cores(LoadProfile {
                    fan_out: 0.0,
                    replica_count: 1.0,
                    ..node_load.profile
                })
        });
        (
            node_load.write_rate,
            [self.get_disk_rate(), input.network, cpu_limited_rate]
                .into_iter()
                .flatten()
                .reduce(f64::min),
        )
    }
}

/// Formats `duration_s` to the nearest second, or to the nearest minute from two hours up.
pub(super) fn format_duration(duration_s: f64) -> String {
    let resolution_s = if duration_s >= 7200.0 { 60.0 } else { 1.0 };
    humantime::format_duration(Duration::from_secs(
        ((duration_s / resolution_s).round() * resolution_s) as u64,
    ))
    .to_string()
}
