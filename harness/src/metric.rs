//! The metrics that a report or a comparison can show, and their values in a single run.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use uringlog_bench::{Bottleneck, LatencyHistogram, RunResult};

use crate::Estimate;

/// A performance metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    /// Records per second, at maximum rate or as found by a rate search
    Throughput,
    /// MB of record values per broker CPU-second
    Efficiency,
    /// MB per second read by consumers that are catching up
    Read,
    /// MB read per broker CPU-second by consumers that are catching up
    ReadEfficiency,
    /// Median ack latency
    AckP50,
    /// 99th percentile of ack latency
    AckP99,
    /// Median end-to-end latency
    E2eP50,
    /// 99th percentile of end-to-end latency
    E2eP99,
    /// Transactions committed per second
    Transactions,
    /// Maximum ack latency, which shows the duration of a failover
    AckMax,
    /// Broker cores used at a fixed rate
    Cpu,
    /// MB of record values per second that are both produced and consumed, at maximum rate
    Sustained,
}

impl Metric {
    /// Returns the metric's display name, which includes its unit unless it is a latency.
    pub fn title(self) -> &'static str {
        [
            "records/s",
            "MB per broker CPU-second",
            "MB/s read",
            "MB read per broker CPU-second",
            "ack p50",
            "ack p99",
            "end-to-end p50",
            "end-to-end p99",
            "transactions/s",
            "max ack latency",
            "broker cores",
            "sustained MB/s",
        ][self as usize]
    }

    /// For a latency metric, returns its index in `RunResult::histograms` and its quantile.
    pub(crate) fn get_histogram_quantile(self) -> Option<(usize, f64)> {
        match self {
            Self::AckP50 => Some((0, 0.5)),
            Self::AckP99 => Some((0, 0.99)),
            Self::AckMax => Some((0, 1.0)),
            Self::E2eP50 => Some((1, 0.5)),
            Self::E2eP99 => Some((1, 0.99)),
            Self::Throughput
            | Self::Efficiency
            | Self::Read
            | Self::ReadEfficiency
            | Self::Transactions
            | Self::Cpu
            | Self::Sustained => None,
        }
    }

    /// Returns whether the metric is a latency, in microseconds.
    pub fn is_latency(self) -> bool {
        self.get_histogram_quantile().is_some()
    }

    /// Returns whether a lower value is better. Such a metric comes from the runs at a fixed rate.
    pub fn is_lower_better(self) -> bool {
        self.is_latency() || self == Self::Cpu
    }

    /// Returns a ratio that is above 1 if `candidate` is better than `baseline`.
    pub fn compute_improvement_ratio(self, candidate: Estimate, baseline: Estimate) -> Estimate {
        if self.is_lower_better() {
            baseline.divide_by(candidate)
        } else {
            candidate.divide_by(baseline)
        }
    }

    pub(crate) fn get_run_value(self, run: &RunResult) -> Option<f64> {
        match self {
            Self::Throughput => Some(run.records_per_s),
            Self::Transactions => Some(run.transactions_per_s),
            Self::Efficiency => Some(run.payload_mb_per_s / run.broker_cpu?),
            // A run that missed its target rate is scaled to the work that was scheduled.
            Self::Cpu => {
                let missed_rate = run.target_rate.filter(|_| run.limited_by != Bottleneck::Rate);
                Some(
                    run.broker_cpu?
                        * missed_rate.map_or(1.0, |rate| (rate / run.records_per_s).max(1.0)),
                )
            }
            Self::Sustained => {
                Some(run.payload_mb_per_s * run.sustained_records_per_s? / run.records_per_s)
            }
            Self::Read => Some(run.read?.wire_mb_per_s),
            Self::ReadEfficiency => Some(run.read?.wire_mb_per_s / run.read?.broker_cpu?),
            _ => self.get_histogram_quantile().and_then(|(histogram_index, quantile)| {
                run.histograms[histogram_index].get_quantile_us(quantile)
            }),
        }
    }
}

/// Merges `histograms[histogram_index]` over `runs`.
pub(crate) fn merge_histograms(runs: &[&RunResult], histogram_index: usize) -> LatencyHistogram {
    let mut merged_histogram = LatencyHistogram::default();
    runs.iter().for_each(|run| merged_histogram.merge(&run.histograms[histogram_index]));
    merged_histogram
}
