//! The cost model of one broker on one host, and its predictions for a load profile.
//!
//! The serialized field names appear in `plan --json` and reference.json, and must not change.

use serde::{Deserialize, Serialize};

use super::load_profile::{BYTES_WRITTEN_INDEX, LoadProfile, WAKEUP_FEATURES, WORK_FEATURES};
use super::replication::ReplicationCosts;
use crate::LatencyTarget;
use crate::report::{Table, format_number};

/// The percentiles of a [`LatencyPoint`].
pub(super) const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 100.0];

/// The minimum, mean and maximum of a set of measurements.
pub(super) type MinMeanMax = [f64; 3];

/// Latency at one utilization, excluding the time for a batch to fill.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LatencyPoint {
    /// The fraction of the broker's cores that the load required.
    #[serde(rename = "load")]
    pub(super) utilization: f64,
    /// The ack latency and the end-to-end latency, at each of [`PERCENTILES`].
    #[serde(rename = "us")]
    pub(super) latency_us: [[f64; PERCENTILES.len()]; 2],
}

/// The range of workload parameters that the calibration covered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct CalibrationRange {
    pub(super) record_bytes: [f64; 2],
    #[serde(rename = "partitions")]
    pub(super) max_partition_count: f64,
    #[serde(rename = "producers")]
    pub(super) max_producer_count: f64,
    #[serde(rename = "readers")]
    pub(super) max_fan_out: f64,
    pub(super) codecs: Vec<String>,
    /// Whether unsynced and synced writes were measured, indexed by `is_synced`.
    pub(super) durabilities: [bool; 2],
}

/// The fitted resource costs of a broker. Times are in seconds, and sizes in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CostModel {
    pub(super) broker: String,
    pub(super) host: String,
    /// Whether the calibration measured broker CPU time, which is false for an external cluster. If
    /// false, each node is modelled as one core that is fully utilized at maximum rate.
    #[serde(rename = "knows_cpu")]
    pub(super) has_cpu_time: bool,
    /// The broker's core count during calibration.
    #[serde(rename = "cores")]
    pub(super) core_count: f64,
    /// The CPU time per unit of each of [`WORK_FEATURES`].
    #[serde(rename = "work")]
    pub(super) work_coefficients: [f64; WORK_FEATURES.len()],
    /// The CPU time per unit of each of [`WAKEUP_FEATURES`].
    #[serde(rename = "waking")]
    pub(super) wakeup_coefficients: [f64; WAKEUP_FEATURES.len()],
    /// The elapsed time at maximum rate for, in order: one CPU-second of general work; one
    /// CPU-second of per-byte work, which the kernel partly runs on other cores; an unsynced round
    /// trip; and a synced round trip.
    #[serde(rename = "pace")]
    pub(super) saturation_coefficients: [f64; 4],
    /// The 90th percentile of the ratio between fitted and measured CPU usage, at least 1.05.
    #[serde(rename = "scatter")]
    pub(super) error_factor: f64,
    /// The curves of latency against utilization, indexed by `is_synced`. Each is non-decreasing.
    #[serde(rename = "curves")]
    pub(super) latency_curves: [Vec<LatencyPoint>; 2],
    pub(super) disk_rate: Option<MinMeanMax>,
    pub(super) sync_time: Option<f64>,
    pub(super) partition_read_rate: Option<MinMeanMax>,
    /// The broker's base memory, memory per partition and memory per connection, in bytes.
    pub(super) memory: [f64; 3],
    pub(super) host_memory: Option<f64>,
    #[serde(rename = "reach")]
    pub(super) calibration_range: CalibrationRange,
    #[serde(default)]
    pub(super) replication: ReplicationCosts,
    /// The warnings about the accuracy of the calibration.
    #[serde(rename = "doubts")]
    pub(super) warnings: Vec<String>,
}

pub(super) fn compute_dot_product(coefficients: &[f64], features: &[f64]) -> f64 {
    coefficients.iter().zip(features).map(|(coefficient, feature)| coefficient * feature).sum()
}

/// Estimates the total CPU usage. Wakeups use at most the time that `work_cpu` leaves idle, because
/// a busier event loop handles more events per iteration.
pub(super) fn estimate_busy_cores(core_count: f64, work_cpu: f64, wakeup_cpu: f64) -> f64 {
    let idle_cpu = (core_count - work_cpu).max(0.05 * core_count);
    work_cpu + wakeup_cpu * idle_cpu / wakeup_cpu.hypot(idle_cpu)
}

/// Returns the highest value that satisfies `predicate`, or infinity if 1e21 does. `predicate` must
/// be monotonic: true up to a threshold, and false above it.
pub(super) fn bisect_max_value(predicate: impl Fn(f64) -> bool) -> f64 {
    let mut lower_bound = 1e-3_f64;
    let mut upper_bound = 1e21;
    match (predicate(lower_bound), predicate(upper_bound)) {
        (_, true) => return f64::INFINITY,
        (false, _) => return 0.0,
        _ => {}
    }
    for _ in 0..60 {
        let midpoint = (lower_bound * upper_bound).sqrt();
        if predicate(midpoint) { lower_bound = midpoint } else { upper_bound = midpoint }
    }
    lower_bound
}

impl CostModel {
    /// Loads the model of the host on which the published results were measured.
    pub fn load_reference() -> Self {
        serde_json::from_str(include_str!("reference.json"))
            .expect("reference.json is a serialized CostModel")
    }

    /// Estimates the cores that `profile` uses, excluding wakeups.
    pub(super) fn estimate_work_cpu(&self, profile: LoadProfile) -> f64 {
        let compute_work_cpu = |profile: LoadProfile| {
            compute_dot_product(&self.work_coefficients, &profile.compute_work_features())
        };
        match self.replication.follower_cpu_ratio[usize::from(profile.is_synced)] {
            Some(follower_cost_ratio) if profile.replica_count > 1.0 => {
                let leader_profile = profile.scale_by(1.0 / profile.replica_count);
                let follower_count = profile.replica_count - 1.0;
                compute_work_cpu(LoadProfile {
                    fan_out: (profile.fan_out * profile.replica_count - follower_count).max(0.0),
                    ..leader_profile
                }) + follower_count
                    * follower_cost_ratio
                    * compute_work_cpu(LoadProfile { fan_out: 0.0, ..leader_profile })
            }
            _ => compute_work_cpu(profile),
        }
    }

    /// Returns [`Self::estimate_work_cpu`] multiplied by the larger of
    /// `saturation_coefficients[..2]`, at least 1, to include a saturated core's wait time.
    pub(super) fn estimate_required_cores(&self, profile: LoadProfile) -> f64 {
        self.estimate_work_cpu(profile)
            * self.saturation_coefficients[0].max(self.saturation_coefficients[1]).max(1.0)
    }

    /// Estimates the observed CPU usage, including wakeups, of a broker with `core_count` cores.
    pub(super) fn estimate_cpu(&self, profile: LoadProfile, core_count: f64) -> f64 {
        estimate_busy_cores(
            core_count,
            self.estimate_work_cpu(profile),
            compute_dot_product(&self.wakeup_coefficients, &profile.compute_wakeup_features()),
        )
    }

    /// Returns the features that `saturation_coefficients` multiplies. Their dot product is 1 at
    /// the maximum rate.
    pub(super) fn compute_saturation_features(
        &self,
        profile: LoadProfile,
        core_count: f64,
    ) -> [f64; 4] {
        let round_trips_per_s = profile.estimate_round_trips_per_s();
        let sync_indicator = f64::from(profile.is_synced);
        let core_count = core_count.min(profile.partition_count.max(1.0));
        let byte_cpu = self.work_coefficients[BYTES_WRITTEN_INDEX] * profile.estimate_bytes_per_s();
        [
            (self.estimate_work_cpu(profile) - byte_cpu).max(0.0) / core_count,
            byte_cpu / core_count,
            round_trips_per_s * (1.0 - sync_indicator),
            round_trips_per_s * sync_indicator,
        ]
    }

    /// Estimates the maximum records per second that the producers in `profile` can reach.
    pub(super) fn estimate_max_rate(&self, profile: LoadProfile, core_count: f64) -> f64 {
        bisect_max_value(|records_per_s| {
            compute_dot_product(
                &self.saturation_coefficients,
                &self.compute_saturation_features(
                    LoadProfile { records_per_s, ..profile.with_full_batches() },
                    core_count,
                ),
            ) <= 1.0
        })
    }

    /// Returns `(utilization, latency in seconds)` points for the percentile that `target` bounds.
    pub(super) fn get_latency_curve(
        &self,
        target: LatencyTarget,
        is_synced: bool,
    ) -> Vec<(f64, f64)> {
        let percentile_index = PERCENTILES
            .iter()
            .position(|percentile| *percentile >= target.percentile)
            .expect("PERCENTILES ends with 100");
        self.latency_curves[usize::from(is_synced)]
            .iter()
            .map(|point| {
                (
                    point.utilization,
                    point.latency_us[usize::from(target.is_end_to_end)][percentile_index] / 1e6,
                )
            })
            .collect()
    }

    /// Builds a table of the model's cost coefficients.
    pub fn build_table(&self) -> Table {
        let mut table = Table::new(&["Cost per", "Amount", "Unit"]);
        let unit = if self.has_cpu_time { "µs of CPU" } else { "µs of node time" };
        let coefficients = WORK_FEATURES
            .iter()
            .zip(self.work_coefficients)
            .chain(WAKEUP_FEATURES.iter().zip(self.wakeup_coefficients));
        let cpu_rows = coefficients.map(|(feature, coefficient)| {
            (feature.name, coefficient * feature.unit_size * 1e6, unit)
        });
        let memory_rows = ["process", "partition", "connection"]
            .into_iter()
            .zip(self.memory)
            .map(|(name, bytes)| (name, bytes / 1024.0, "KiB"));
        let rows = cpu_rows
            .chain(self.sync_time.map(|sync_time_s| ("sync", sync_time_s * 1e6, "µs")))
            .chain(memory_rows);
        let follower_labels = ["follower", "synced follower"].into_iter();
        let rows = rows.chain(follower_labels.zip(self.replication.follower_cpu_ratio).filter_map(
            |(name, follower_cost_ratio)| {
                Some((name, follower_cost_ratio? * 100.0, "% of leader CPU"))
            },
        ));
        table.rows.extend(
            rows.filter(|(_, amount, _)| *amount >= 0.005)
                .map(|(name, amount, unit)| vec![name.into(), format_number(amount), unit.into()]),
        );
        table
    }
}
