//! Fits a [`CostModel`] to benchmark runs. Runs are selected by their settings and not by case
//! name, so the results of any suite can be used.

use anyhow::{Context, ensure};
use uringlog_bench::{Bottleneck, LatencyPercentiles, RunResult};

use super::load_profile::LoadProfile;
use super::model::{
    CalibrationRange, CostModel, LatencyPoint, MinMeanMax, compute_dot_product, estimate_busy_cores,
};
use super::replication::ReplicationCosts;
use crate::{BenchmarkResults, CellResult, CoreLayout, ProducerClient};

const FIT_ITERATION_COUNT: usize = 2000;
/// Runs with at most this fraction of CPU steal time are always used for fitting.
const TOLERATED_STEAL_FRACTION: f64 = 0.05;

/// One benchmark run, with the load profile derived from it.
pub(super) struct RunSample<'a> {
    pub(super) profile: LoadProfile,
    pub(super) run: &'a RunResult,
    pub(super) cell: &'a CellResult,
}

impl RunSample<'_> {
    /// Returns the broker's core count, or `None` for an external cluster.
    pub(super) fn get_core_count(&self) -> Option<f64> {
        Some(self.cell.cores.broker.len() as f64).filter(|core_count| *core_count > 0.0)
    }
}

/// Returns [`iter_steady_samples`] of `cell` if it has one node, and an empty iterator otherwise.
pub(super) fn iter_single_node_samples(cell: &CellResult) -> impl Iterator<Item = RunSample<'_>> {
    iter_steady_samples(cell).filter(|_| cell.case.nodes == 1)
}

/// Returns the error-free runs of `cell`, if it uses the uringlog generator for one constant load with
/// no backlog.
pub(super) fn iter_steady_samples(cell: &CellResult) -> impl Iterator<Item = RunSample<'_>> {
    let is_steady = cell.case.client == ProducerClient::Uringlog
        && cell.case.cell.consumer.backlog_bytes == 0
        && cell.case.topic_loads.is_empty()
        && cell.case.cell.shape.rate_shape.is_none();
    let runs = cell.runs.iter().filter(move |run| {
        is_steady && run.is_error_free() && run.records_per_s > 0.0 && run.wire_mb_per_s > 0.0
    });
    runs.map(move |run| {
        let profile = LoadProfile::from_run(&cell.case, run);
        RunSample {
            profile: if run.target_rate.is_none() { profile.with_full_batches() } else { profile },
            run,
            cell,
        }
    })
}

/// Returns the samples whose steal fraction is at most [`TOLERATED_STEAL_FRACTION`] or the median,
/// whichever is higher.
pub(super) fn select_low_steal_samples<'a, 'b>(
    samples: &[&'b RunSample<'a>],
) -> Vec<&'b RunSample<'a>> {
    let mut steal_fractions =
        Vec::from_iter(samples.iter().map(|sample| sample.run.steal_fraction));
    steal_fractions.sort_by(f64::total_cmp);
    let max_steal_fraction = steal_fractions
        .get(steal_fractions.len() / 2)
        .map_or(0.0, |median_fraction| median_fraction.max(TOLERATED_STEAL_FRACTION));
    samples
        .iter()
        .copied()
        .filter(|sample| sample.run.steal_fraction <= max_steal_fraction)
        .collect()
}

/// One observation for [`fit_coefficients`].
struct FitObservation<const N: usize, F> {
    features: [f64; N],
    measured_value: f64,
    /// Maps the dot product of the coefficients and `features` to a prediction of `measured_value`.
    predict: F,
}

/// Returns the non-negative coefficients that minimize the relative error over `observations`. Each
/// iteration multiplies each coefficient by a weighted mean of `measured / predicted`.
fn fit_coefficients<const N: usize, F: Fn(f64) -> f64>(
    observations: &[FitObservation<N, F>],
) -> [f64; N] {
    let compute_max_feature_ratio = |column: usize| {
        observations
            .iter()
            .map(|observation| observation.features[column] / observation.measured_value)
            .fold(0.0, f64::max)
    };
    let mut coefficients = std::array::from_fn(|column| {
        if compute_max_feature_ratio(column) > 0.0 {
            1.0 / compute_max_feature_ratio(column) / N as f64
        } else {
            0.0
        }
    });
    for _ in 0..FIT_ITERATION_COUNT {
        let mut weighted_ratios = [0.0; N];
        let mut weights = [0.0; N];
        for FitObservation { features, measured_value, predict } in observations {
            let weighted_sum = compute_dot_product(&coefficients, features).max(1e-12);
            let predicted_value = predict(weighted_sum);
            let slope =
                (predict(weighted_sum * 1.001) - predict(weighted_sum)) / (weighted_sum * 0.001);
            for (column, weight) in
                features.iter().map(|feature| feature * slope / predicted_value).enumerate()
            {
                // Clamping the ratio limits the influence of an outlier.
                weighted_ratios[column] +=
                    weight * (measured_value / predicted_value).clamp(0.7, 1.3);
                weights[column] += weight;
            }
        }
        (0..N)
            .filter(|column| weights[*column] > 0.0)
            .for_each(|column| coefficients[column] *= weighted_ratios[column] / weights[column]);
    }
    coefficients
}

fn compute_min_mean_max(values: impl Iterator<Item = f64>) -> Option<MinMeanMax> {
    let values: Vec<_> = values.filter(|value| *value > 0.0).collect();
    let min_value = values.iter().copied().reduce(f64::min)?;
    let max_value = values.iter().copied().reduce(f64::max)?;
    Some([min_value, values.iter().sum::<f64>() / values.len() as f64, max_value])
}

/// Makes `values` non-decreasing by isotonic regression. Latency that falls as load rises is noise,
/// so adjacent violators are replaced by their geometric mean.
fn apply_isotonic_regression(values: Vec<&mut f64>) {
    let mut pools = Vec::<(f64, usize)>::new();
    for value in &values {
        let mut log_sum = value.ln();
        let mut value_count = 1;
        while let Some((sum, pool_size)) =
            pools.pop_if(|(sum, pool_size)| *sum / *pool_size as f64 > log_sum / value_count as f64)
        {
            log_sum += sum;
            value_count += pool_size;
        }
        pools.push((log_sum, value_count));
    }
    let pool_means = pools.into_iter().flat_map(|(sum, pool_size)| {
        std::iter::repeat_n((sum / pool_size as f64).exp(), pool_size)
    });
    values.into_iter().zip(pool_means).for_each(|(value, mean)| *value = mean);
}

/// Returns the broker's base memory, memory per partition and memory per connection, in bytes. The
/// per-unit values come from the runs with the highest `partition_count` and `producer_count`.
fn fit_memory_costs(samples: &[RunSample<'_>], idle_bytes: Option<u64>) -> [f64; 3] {
    let iter_peak_bytes = || {
        samples
            .iter()
            .filter_map(|sample| Some((sample.profile, sample.run.broker_peak_bytes? as f64)))
    };
    let Some(min_peak_bytes) = iter_peak_bytes().map(|(_, bytes)| bytes).reduce(f64::min) else {
        return [idle_bytes.unwrap_or(0) as f64, 0.0, 0.0];
    };
    let compute_bytes_per_unit = |get_count: fn(&LoadProfile) -> f64| {
        iter_peak_bytes()
            .max_by(|a, b| get_count(&a.0).total_cmp(&get_count(&b.0)))
            .map_or(0.0, |(profile, bytes)| (bytes - min_peak_bytes) / get_count(&profile))
    };
    // Buffer usage varies with the load, so the base memory is the maximum of `iter_peak_bytes`.
    [
        iter_peak_bytes().map(|(_, bytes)| bytes).fold(min_peak_bytes, f64::max),
        compute_bytes_per_unit(|profile| profile.partition_count),
        compute_bytes_per_unit(|profile| profile.producer_count),
    ]
}

fn compute_calibration_range(samples: &[RunSample<'_>]) -> CalibrationRange {
    let compute_range = |get_value: fn(&LoadProfile) -> f64| {
        compute_min_mean_max(samples.iter().map(|sample| get_value(&sample.profile)))
            .unwrap_or_default()
    };
    let [min_record_bytes, _, max_record_bytes] = compute_range(|profile| profile.record_bytes);
    let iter_max_rate_samples = || samples.iter().filter(|sample| sample.run.target_rate.is_none());
    let codecs: std::collections::BTreeSet<_> =
        iter_max_rate_samples().map(|sample| sample.profile.codec.name().to_string()).collect();
    CalibrationRange {
        record_bytes: [min_record_bytes, max_record_bytes],
        max_partition_count: compute_range(|profile| profile.partition_count)[2],
        max_producer_count: compute_range(|profile| profile.producer_count)[2],
        max_fan_out: iter_max_rate_samples()
            .map(|sample| sample.profile.fan_out)
            .fold(0.0, f64::max),
        codecs: codecs.into_iter().collect(),
        durabilities: [false, true].map(|is_synced| {
            iter_max_rate_samples().any(|sample| sample.profile.is_synced == is_synced)
        }),
    }
}

/// Lists the warnings about the accuracy of a model fitted to `results`.
fn collect_calibration_warnings(
    results: &BenchmarkResults,
    is_capacity_underestimated: bool,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if results.suite != "calibrate" || !results.complete {
        warnings.push(
            "The calibration results are not a complete run of `uringlog suite calibrate`, so \
             some cost coefficients cannot be separated."
                .into(),
        );
    }
    if !results.optimized {
        warnings.push("The calibration results come from a debug build.".into());
    }
    if results.file_system.as_ref().is_some_and(|file_system| file_system.in_memory) {
        warnings.push("The calibration results were measured on an in-memory file system.".into());
    }
    if is_capacity_underestimated {
        warnings.push(
            "The load generator was the bottleneck in some calibration runs, so this plan \
             underestimates the cluster's capacity."
                .into(),
        );
    }
    warnings.extend(
        results
            .format_steal_time_warning()
            .map(|warning| format!("During calibration, {warning}.")),
    );
    warnings
}

impl CostModel {
    /// Fits the model of `requested_broker_name` to `results`. `requested_broker_name` defaults to the only broker in `results`,
    /// or else to uringlog.
    pub fn fit(
        results: &BenchmarkResults,
        requested_broker_name: Option<&str>,
    ) -> anyhow::Result<Self> {
        let broker_names: Vec<_> = results.brokers.keys().map(String::as_str).collect();
        let broker_name = requested_broker_name
            .unwrap_or(if let [only_name] = broker_names[..] { only_name } else { "uringlog" })
            .trim()
            .to_ascii_lowercase();
        let broker_info = results.brokers.get(&broker_name).with_context(|| {
            format!(
                "the calibration results have no broker '{}'; available brokers: {}",
                broker_name.escape_debug(),
                broker_names.join(", ").escape_debug()
            )
        })?;
        let cells = results
            .cells
            .iter()
            .filter(|cell| cell.broker == broker_name && cell.case.layout == CoreLayout::Separate);
        let cells = Vec::from_iter(cells);
        let samples: Vec<_> = cells.iter().copied().flat_map(iter_single_node_samples).collect();
        let (max_rate_samples, fixed_rate_samples): (Vec<_>, Vec<_>) =
            samples.iter().partition(|sample| sample.run.target_rate.is_none());
        ensure!(
            !max_rate_samples.is_empty(),
            "the calibration results have no maximum-rate run of {broker_name} with \
             layout=separate; run `uringlog suite calibrate`"
        );
        let is_local = max_rate_samples[0].get_core_count().is_some();
        let node_count = broker_info
            .runtime
            .strip_prefix("nodes: ")
            .and_then(|node_count_text| node_count_text.parse().ok())
            .unwrap_or(1.0);
        let mut model = Self {
            host: if is_local { results.host.to_string() } else { broker_info.version.clone() },
            broker: broker_name,
            has_cpu_time: is_local,
            core_count: max_rate_samples[0].get_core_count().unwrap_or(1.0),
            disk_rate: compute_min_mean_max(results.sustained_write_mb_per_s.iter().copied())
                .or(compute_min_mean_max(
                    results.baselines.iter().map(|baselines| baselines.disk_write_mb_per_s),
                ))
                .map(|disk_rates| disk_rates.map(|rate_mb_per_s| rate_mb_per_s * 1e6)),
            sync_time: compute_min_mean_max(
                results.baselines.iter().map(|baselines| baselines.sync_us / 1e6),
            )
            .map(|[_, mean, _]| mean),
            partition_read_rate: compute_min_mean_max(
                max_rate_samples
                    .iter()
                    .filter(|sample| sample.profile.partition_count == 1.0)
                    .filter_map(|sample| Some(sample.run.read?.wire_mb_per_s * 1e6)),
            ),
            memory: fit_memory_costs(
                &samples,
                broker_info.startups.first().map(|startup| startup.idle_bytes),
            ),
            host_memory: is_local.then_some(results.host.memory_bytes as f64),
            calibration_range: compute_calibration_range(&samples),
            replication: ReplicationCosts::fit(&cells),
            ..Self::default()
        };
        model.fit_cpu_coefficients(&max_rate_samples, &fixed_rate_samples, node_count);
        model.latency_curves = [false, true]
            .map(|is_synced| model.build_latency_curve(&fixed_rate_samples, is_synced, node_count));
        let is_generator_limited =
            max_rate_samples.iter().any(|sample| sample.run.limited_by == Bottleneck::Generator);
        model.warnings = collect_calibration_warnings(results, !is_local && is_generator_limited);
        Ok(model)
    }

    fn fit_cpu_coefficients(
        &mut self,
        max_rate_samples: &[&RunSample<'_>],
        fixed_rate_samples: &[&RunSample<'_>],
        node_count: f64,
    ) {
        let get_core_count = |sample: &RunSample<'_>| sample.get_core_count().unwrap_or(node_count);
        let get_cpu = |sample: &RunSample<'_>| {
            sample
                .run
                .broker_cpu
                .unwrap_or(node_count.min(sample.profile.partition_count))
                .max(1e-3)
        };
        self.work_coefficients =
            fit_coefficients(&Vec::from_iter(max_rate_samples.iter().map(|sample| {
                FitObservation {
                    features: sample.profile.compute_work_features(),
                    measured_value: get_cpu(sample),
                    predict: |weighted_sum| weighted_sum,
                }
            })));
        let broker_limited_samples = select_low_steal_samples(max_rate_samples)
            .into_iter()
            .filter(|sample| sample.run.limited_by != Bottleneck::Generator);
        self.saturation_coefficients =
            fit_coefficients(&Vec::from_iter(broker_limited_samples.map(|sample| {
                FitObservation {
                    features: self
                        .compute_saturation_features(sample.profile, get_core_count(sample)),
                    measured_value: 1.0,
                    predict: |weighted_sum| weighted_sum,
                }
            })));
        // Replace a zero in `saturation_coefficients[..2]` with 1, so that one CPU-second takes one
        // second of elapsed time.
        self.saturation_coefficients[..2]
            .iter_mut()
            .filter(|coefficient| **coefficient == 0.0)
            .for_each(|coefficient| *coefficient = 1.0);
        let rate_met_samples: Vec<_> = fixed_rate_samples
            .iter()
            .filter(|sample| sample.run.limited_by == Bottleneck::Rate && self.has_cpu_time)
            .collect();
        let observations = rate_met_samples.iter().map(|sample| {
            let core_count = get_core_count(sample);
            let work_cpu = self.estimate_work_cpu(sample.profile);
            FitObservation {
                features: sample.profile.compute_wakeup_features(),
                measured_value: get_cpu(sample),
                predict: move |weighted_sum| {
                    estimate_busy_cores(core_count, work_cpu, weighted_sum)
                },
            }
        });
        self.wakeup_coefficients = fit_coefficients(&observations.collect::<Vec<_>>());
        let mut log_errors: Vec<_> = max_rate_samples
            .iter()
            .map(|sample| (self.estimate_work_cpu(sample.profile) / get_cpu(sample)).ln().abs())
            .collect();
        log_errors.sort_by(f64::total_cmp);
        self.error_factor = log_errors[log_errors.len() * 9 / 10].exp().max(1.05);
    }

    /// Builds the curve of latency against utilization from `fixed_rate_samples`. Rate-search runs
    /// are preferred, because they differ only in rate.
    fn build_latency_curve(
        &self,
        fixed_rate_samples: &[&RunSample<'_>],
        is_synced: bool,
        node_count: f64,
    ) -> Vec<LatencyPoint> {
        let iter_matching_samples =
            || fixed_rate_samples.iter().filter(|sample| sample.profile.is_synced == is_synced);
        let has_search = iter_matching_samples().any(|sample| sample.cell.case.search.is_some());
        let points = iter_matching_samples()
            .filter(|sample| sample.cell.case.search.is_some() == has_search)
            .filter_map(|sample| {
                let profile = sample.profile;
                let run = sample.run;
                let batch_fill_us =
                    1e6 * (profile.estimate_records_per_batch() - 1.0) * profile.producer_count
                        / profile.records_per_s;
                let adjust_percentiles =
                    |LatencyPercentiles { p50, p90, p99, p999, max, .. }| {
                        [p50, p90, p99, p999, max].map(|latency_us| {
                            (latency_us - batch_fill_us.min(profile.linger_s * 1e6))
                                .max(latency_us / 4.0)
                                .max(1.0)
                        })
                    };
                let utilization = self.estimate_required_cores(LoadProfile {
                    records_per_s: run.target_rate?,
                    ..profile
                }) / sample.get_core_count().unwrap_or(node_count);
                Some(LatencyPoint {
                    utilization,
                    latency_us: [
                        adjust_percentiles(run.ack_latency_us.or(run.e2e_latency_us)?),
                        adjust_percentiles(run.e2e_latency_us?),
                    ],
                })
            });
        let mut points: Vec<_> = points.collect();
        points.sort_by(|a, b| a.utilization.total_cmp(&b.utilization));
        for (latency_index, column) in (0..2).flat_map(|latency_index| {
            (0..super::model::PERCENTILES.len()).map(move |column| (latency_index, column))
        }) {
            apply_isotonic_regression(
                points
                    .iter_mut()
                    .map(|point| &mut point.latency_us[latency_index][column])
                    .collect(),
            );
        }
        points
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fit_recovers_coefficients_despite_noise_and_outlier() {
        let mut rng = fastrand::Rng::with_seed(1);
        let expected_coefficients = [5e-6, 0.0, 4e-10];
        let mut observations = Vec::from_iter((0..60).map(|_| {
            let features = [1e5, 1e6, 1e9].map(|scale| scale * rng.f64().powi(3));
            let measured_value =
                compute_dot_product(&expected_coefficients, &features) * (0.9 + 0.2 * rng.f64());
            FitObservation { features, measured_value, predict: |weighted_sum| weighted_sum }
        }));
        observations[0].measured_value *= 20.0;
        let fitted_coefficients = fit_coefficients(&observations);
        assert!(
            [0, 2].iter().all(|column| (fitted_coefficients[*column]
                / expected_coefficients[*column]
                - 1.0)
                .abs()
                < 0.05)
                && fitted_coefficients[1] < 1e-8,
            "{fitted_coefficients:?}"
        );
    }
}
