//! Compares two sets of results, and classifies each metric as better, worse or within noise.

use std::collections::HashMap;
use std::fmt;

use uringlog_bench::Rate;
use uringlog_config::sanitize_text;

use crate::{BenchmarkResults, CellResult, Estimate, Metric, build_labels};

/// The multiplier of `threshold` for single runs, which have no confidence interval.
const SINGLE_RUN_THRESHOLD_FACTOR: f64 = 1.5;
/// The multiplier of `threshold` that a p99's whole confidence interval must exceed. Tail latency
/// depends on host conditions that consecutive repeats share, so repeats understate its variance.
const TAIL_LATENCY_THRESHOLD_FACTOR: f64 = 3.0;

/// How a metric changed from the baseline to the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ChangeVerdict {
    Better,
    Worse,
    WithinNoise,
    /// The candidate cell had errors, or has no value for the compared metric.
    Failed,
}

impl fmt::Display for ChangeVerdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["better", "worse", "within noise", "failed"][*self as usize])
    }
}

/// One metric of one cell, in the baseline and in the candidate.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct MetricChange {
    pub broker_name: String,
    pub label: String,
    pub metric: Metric,
    pub baseline: Estimate,
    pub candidate: Option<Estimate>,
    pub verdict: ChangeVerdict,
}

/// The comparison of candidate results with baseline results.
#[derive(Clone, Debug)]
pub struct ResultComparison {
    /// One entry for each compared metric of each cell in both the baseline and the candidate.
    pub changes: Vec<MetricChange>,
    /// Descriptions of host and build differences, and of cells in only the baseline or the
    /// candidate.
    pub differences: Vec<String>,
    /// The number of candidate cells with errors, whether or not the baseline contains them.
    pub failed_cell_count: usize,
}

fn select_metrics(cell: &CellResult) -> Vec<Metric> {
    let is_max_rate = cell.case.search.is_some() || cell.case.cell.loads[0].rate == Rate::Max;
    let mut metrics = Vec::from_iter(is_max_rate.then_some(Metric::Throughput));
    if cell.case.search.is_none() {
        let latency_metrics = if cell.ack_latency_us.is_some() {
            [Metric::AckP50, Metric::AckP99]
        } else {
            [Metric::E2eP50, Metric::E2eP99]
        };
        metrics.extend(latency_metrics);
    }
    let primary_metric = cell.get_requested_metric();
    metrics.extend((!metrics.contains(&primary_metric)).then_some(primary_metric));
    metrics
}

/// Classifies the change of `metric` from `baseline` to `candidate`. A significant change exceeds
/// the fraction `threshold`, and the 95% confidence interval of its ratio excludes 1.
fn classify_change(
    metric: Metric,
    baseline: Estimate,
    candidate: Estimate,
    threshold: f64,
) -> ChangeVerdict {
    let improvement_ratio = metric.compute_improvement_ratio(candidate, baseline);
    let is_tail_latency = matches!(metric, Metric::AckP99 | Metric::E2eP99);
    let noise_margin =
        if is_tail_latency { 1.0 + threshold * TAIL_LATENCY_THRESHOLD_FACTOR } else { 1.0 };
    let (is_significant, threshold) = match improvement_ratio.compute_confidence_interval() {
        Some([low, high]) => (low > noise_margin || high < 1.0 / noise_margin, threshold),
        None => (!is_tail_latency, threshold * SINGLE_RUN_THRESHOLD_FACTOR),
    };
    match improvement_ratio.value {
        _ if !is_significant || (candidate.value / baseline.value - 1.0).abs() <= threshold => {
            ChangeVerdict::WithinNoise
        }
        ..1.0 => ChangeVerdict::Worse,
        _ => ChangeVerdict::Better,
    }
}

fn describe_environment(results: &BenchmarkResults) -> Vec<(String, String)> {
    let host = &results.host;
    let mut environment_properties: Vec<_> = [
        ("processor", host.cpu.clone().unwrap_or_default()),
        ("number of cores", host.cores.to_string()),
        ("memory", format!("{:.0} GiB", host.memory_bytes as f64 / f64::from(1 << 30))),
        ("kernel", host.kernel.clone()),
        (
            "file system",
            results
                .file_system
                .as_ref()
                .map_or("none".into(), |file_system| file_system.name.clone()),
        ),
        ("number of generator hosts", (results.other_hosts.len() + 1).to_string()),
        ("generator's back end", results.generator_backend.clone()),
        ("build", if results.optimized { "release" } else { "debug" }.into()),
        ("commit", results.commit.clone().unwrap_or_default()),
    ]
    .map(|(name, value)| (name.to_string(), value))
    .into();
    environment_properties.extend(results.brokers.iter().map(|(name, broker_info)| {
        (format!("broker {name}"), format!("{} {}", broker_info.version, broker_info.runtime))
    }));
    environment_properties
}

impl ResultComparison {
    /// Compares `candidate` with `baseline`. Changes up to the fraction `threshold` are noise.
    pub fn new(baseline: &BenchmarkResults, candidate: &BenchmarkResults, threshold: f64) -> Self {
        let candidate_properties: HashMap<_, _> =
            describe_environment(candidate).into_iter().collect();
        let environment_differences =
            describe_environment(baseline).into_iter().filter_map(|(name, baseline_value)| {
                let candidate_value = candidate_properties
                    .get(&name)
                    .filter(|candidate_value| **candidate_value != baseline_value)?;
                Some(sanitize_text(&format!(
                    "the {name} differs: {baseline_value} in the baseline, {candidate_value} in \
                     the candidate"
                )))
            });
        let mut changes = Vec::new();
        let mut differences = environment_differences.collect::<Vec<_>>();
        let build_cell_key = |cell: &CellResult| {
            (cell.broker.clone(), cell.case.name.clone(), cell.case.list_settings())
        };
        let mut unmatched_cells: HashMap<_, _> =
            candidate.cells.iter().map(|cell| (build_cell_key(cell), cell)).collect();
        let labels =
            build_labels(&baseline.cells.iter().map(|cell| &cell.case).collect::<Vec<_>>(), &[]);
        for (baseline_cell, label) in baseline.cells.iter().zip(labels) {
            let broker = sanitize_text(&baseline_cell.broker);
            let Some(candidate_cell) = unmatched_cells.remove(&build_cell_key(baseline_cell))
            else {
                differences.push(format!("only the baseline has {label} on {broker}"));
                continue;
            };
            for metric in select_metrics(baseline_cell) {
                let (Some(baseline), candidate) =
                    (baseline_cell.estimate_metric(metric), candidate_cell.estimate_metric(metric))
                else {
                    continue;
                };
                let classification = candidate
                    .filter(|_| candidate_cell.is_error_free())
                    .map(|candidate| classify_change(metric, baseline, candidate, threshold));
                let verdict = classification.unwrap_or(ChangeVerdict::Failed);
                changes.push(MetricChange {
                    broker_name: broker.clone(),
                    label: label.clone(),
                    metric,
                    baseline,
                    candidate,
                    verdict,
                });
            }
        }
        differences.extend(
            (!unmatched_cells.is_empty())
                .then(|| format!("cells only in the candidate: {}", unmatched_cells.len())),
        );
        let failed_cell_count = candidate.cells.iter().filter(|cell| !cell.is_error_free()).count();
        differences.extend(
            (failed_cell_count > 0)
                .then(|| format!("failed cells in the candidate: {failed_cell_count}")),
        );
        Self { changes, differences, failed_cell_count }
    }

    /// Counts the changes with `verdict`.
    pub fn count_changes(&self, verdict: ChangeVerdict) -> usize {
        self.changes.iter().filter(|change| change.verdict == verdict).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tail_latency_change_requires_confidence_interval_beyond_margin() {
        let classify_scaled_metric = |metric, factor: f64| {
            let baseline = Estimate::from_mean(&[100.0, 102.0, 98.0]).unwrap();
            classify_change(metric, baseline, baseline.scale_by(factor), 0.1)
        };
        assert_eq!(classify_scaled_metric(Metric::AckP50, 1.25), ChangeVerdict::Worse);
        assert_eq!(classify_scaled_metric(Metric::AckP99, 1.25), ChangeVerdict::WithinNoise);
        assert_eq!(classify_scaled_metric(Metric::AckP99, 1.5), ChangeVerdict::Worse);
        assert_eq!(classify_scaled_metric(Metric::E2eP99, 0.6), ChangeVerdict::Better);
    }
}
