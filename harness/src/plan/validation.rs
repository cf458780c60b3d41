//! Plan validation: generates a suite for one node's load, and compares measured results with the
//! cost model's predictions.

use anyhow::ensure;
use serde::Serialize;
use uringlog_bench::{Bottleneck, VALUE_METADATA_BYTES};

use super::calibration::{RunSample, iter_single_node_samples, select_low_steal_samples};
use super::{CapacityPlan, CostModel};
use crate::report::{Table, format_number};
use crate::{BenchmarkResults, CellResult, CoreLayout, LatencyTarget, build_labels};

/// The maximum relative error at which a prediction counts as accurate.
const RELATIVE_ERROR_TOLERANCE: f64 = 0.15;

impl CapacityPlan<'_> {
    /// Returns a TOML suite that runs the busiest node's load at its planned rate and at maximum
    /// rate. Producers and consumers simulate the followers. The load is scaled down if the node
    /// has more cores than the model's `core_count`.
    pub fn generate_suite(&self) -> String {
        let sizer = self.sizer;
        let input = self.sizer.input;
        let scale_factor = sizer
            .get_cores_per_node()
            .map_or(1.0, |core_count| (sizer.model.core_count / core_count).min(1.0));
        let profile = sizer
            .compute_node_load(self.node_count, self.peak_ingress)
            .profile
            .scale_by(scale_factor);
        let format_count = |count: f64| (count - 1e-9).ceil().max(1.0).to_string();
        let quote_text = |text: &dyn std::fmt::Display| format!("\"{text}\"");
        let broker_cores_text = sizer
            .get_cores_per_node()
            .filter(|_| sizer.model.has_cpu_time)
            .map(|core_count| format_count(core_count * scale_factor));
        let is_compressed = profile.codec != uringlog_storage::batch::Codec::None;
        let durability = if profile.is_synced { "synced" } else { "page-cache" };
        let suite_settings = [
            (
                "description",
                Some(quote_text(&format_args!(
                    "{}% of the load on the busiest of {} nodes, at a peak of {} MB/s",
                    format_number(scale_factor * 100.0),
                    self.node_count,
                    format_number(self.peak_ingress / 1e6)
                ))),
            ),
            ("latency-rate", Some(format_count(profile.records_per_s))),
            (
                "record-size",
                Some(format_count(profile.record_bytes.max(VALUE_METADATA_BYTES as f64))),
            ),
            ("batch-size", Some(format_count(profile.batch_bytes))),
            ("linger-ms", Some(input.linger.as_millis().to_string())),
            ("producers", Some(format_count(profile.producer_count))),
            ("partitions", Some(format_count(profile.partition_count))),
            ("partitioning", profile.is_keyed.then(|| quote_text(&"key"))),
            ("keys", input.keys.map(|key_count| key_count.get().min(10_000_000).to_string())),
            ("key-skew", profile.is_keyed.then(|| input.key_skew.to_string())),
            ("compression", is_compressed.then(|| quote_text(&profile.codec.name()))),
            (
                "compressibility",
                is_compressed.then(|| format!("{:.3}", 1.0 - 1.0 / profile.compression_ratio)),
            ),
            ("acks", Some(quote_text(&input.acks))),
            (
                "durability",
                (input.acks == uringlog_bench::Acks::All).then(|| quote_text(&durability)),
            ),
            ("fan-out", Some(format_count(profile.fan_out))),
            (
                "consume",
                Some(quote_text(&if profile.fan_out > 0.0 { "tail" } else { "from-start" })),
            ),
            ("replication-factor", Some("1".into())),
            ("layout", Some(quote_text(&"separate"))),
            ("broker-cores", broker_cores_text),
        ];
        let header_comment = match &*sizer.model.broker {
            "uringlog" => "",
            "kafka" => "# Run this with --against kafka.\n",
            _ => "# Run this with --bootstrap-server, against one node.\n",
        };
        let setting_lines = suite_settings
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)));
        header_comment.to_string() + &setting_lines.collect::<String>()
    }

    /// Returns the `--latency` target minus the replication delay, for a single-node run.
    pub fn get_single_node_target(&self) -> Option<LatencyTarget> {
        let [_, replication_delay] =
            self.sizer.estimate_added_latencies_s().map(std::time::Duration::from_secs_f64);
        let replication_delay =
            std::time::Duration::from_micros(replication_delay.as_micros() as u64);
        self.sizer.input.latency.map(|target| LatencyTarget {
            max_latency: target.max_latency.saturating_sub(replication_delay),
            ..target
        })
    }
}

/// A predicted metric value, and its measured mean over the runs with the lowest CPU steal time.
#[derive(Serialize)]
pub struct PredictionResult {
    workload: String,
    #[serde(rename = "measure")]
    metric: &'static str,
    predicted: f64,
    measured: f64,
    /// `predicted / measured - 1`, or NaN if `predicted` is a latency target.
    error: f64,
    /// The minimum and maximum of the values that `measured` averages.
    range: [f64; 2],
    /// Whether the generator was the bottleneck, so that `measured` is only a lower bound.
    #[serde(rename = "generator_limited")]
    is_generator_limited: bool,
}

/// A comparison of measured results with a cost model's predictions.
#[derive(Serialize)]
pub struct PlanValidation {
    #[serde(rename = "outcomes")]
    predictions: Vec<PredictionResult>,
    /// One message for each missed rate, missed latency target or failed cell.
    pub failures: Vec<String>,
}

fn evaluate_prediction(
    workload: &str,
    metric: &'static str,
    samples: &[&RunSample<'_>],
    get_value_pair: impl Fn(&RunSample<'_>) -> Option<[f64; 2]>,
) -> Option<PredictionResult> {
    let samples = select_low_steal_samples(samples);
    let value_pairs: Vec<_> = samples.iter().filter_map(|sample| get_value_pair(sample)).collect();
    let [predicted, measured] = [0, 1].map(|index| {
        value_pairs.iter().map(|value_pair| value_pair[index]).sum::<f64>()
            / value_pairs.len() as f64
    });
    let range = [
        value_pairs.iter().map(|value_pair| value_pair[1]).reduce(f64::min)?,
        value_pairs.iter().map(|value_pair| value_pair[1]).reduce(f64::max)?,
    ];
    let is_generator_limited =
        2 * samples.iter().filter(|sample| sample.run.limited_by == Bottleneck::Generator).count()
            > samples.len();
    Some(PredictionResult {
        workload: workload.into(),
        metric,
        predicted,
        measured,
        error: predicted / measured - 1.0,
        range,
        is_generator_limited,
    })
}

impl PlanValidation {
    /// Evaluates every cell of `model`'s broker in `results`. A fixed-rate run fails if it does not
    /// reach its requested rate or does not meet the latency `target`.
    pub fn new(
        model: &CostModel,
        results: &BenchmarkResults,
        target: Option<LatencyTarget>,
    ) -> anyhow::Result<Self> {
        let cells: Vec<_> = results
            .cells
            .iter()
            .filter(|cell| cell.broker == model.broker && cell.case.layout == CoreLayout::Separate)
            .collect();
        let labels = build_labels(&Vec::from_iter(cells.iter().map(|cell| &cell.case)), &[]);
        let mut validation = Self { predictions: Vec::new(), failures: Vec::new() };
        for (cell, label) in cells.iter().zip(labels) {
            validation.evaluate_cell(model, cell, &label, target);
        }
        ensure!(
            !validation.predictions.is_empty(),
            "the --check results have no run of {} with layout=separate",
            model.broker
        );
        Ok(validation)
    }

    fn evaluate_cell(
        &mut self,
        model: &CostModel,
        cell: &CellResult,
        label: &str,
        target: Option<LatencyTarget>,
    ) {
        let Self { predictions, failures } = self;
        let cell_samples: Vec<_> =
            iter_single_node_samples(cell).filter(|sample| !sample.run.is_probe).collect();
        let (max_rate_samples, fixed_rate_samples): (Vec<_>, Vec<_>) =
            cell_samples.iter().partition(|sample| sample.run.target_rate.is_none());
        let get_core_count =
            |sample: &RunSample<'_>| sample.get_core_count().unwrap_or(model.core_count);
        predictions.extend(evaluate_prediction(
            label,
            "CPU, cores",
            &fixed_rate_samples,
            |sample| {
                Some([
                    model.estimate_cpu(sample.profile, get_core_count(sample)),
                    sample.run.broker_cpu?,
                ])
            },
        ));
        predictions.extend(evaluate_prediction(
            label,
            "Highest records/s",
            &max_rate_samples,
            |sample| {
                Some([
                    model.estimate_max_rate(sample.profile, get_core_count(sample)),
                    sample.run.records_per_s,
                ])
            },
        ));
        let rate_missed_samples =
            fixed_rate_samples.iter().filter(|sample| sample.run.limited_by != Bottleneck::Rate);
        failures.extend(rate_missed_samples.take(1).map(|sample| {
            format!(
                "{label} reached only {} records/s; bottleneck: {}",
                format_number(sample.run.records_per_s),
                sample.run.limited_by.name()
            )
        }));
        failures.extend(
            (!cell.is_error_free() || !cell.is_finished())
                .then(|| format!("{label} failed or is incomplete")),
        );
        if let Some(target) = target {
            let max_latency_ms = target.max_latency.as_secs_f64() * 1e3;
            let latency_prediction = evaluate_prediction(
                label,
                "Latency against its bound, ms",
                &fixed_rate_samples,
                |sample| Some([max_latency_ms, target.get_run_latency_us(sample.run)? / 1e3]),
            );
            failures.extend(
                latency_prediction
                    .iter()
                    .filter(|latency_prediction| latency_prediction.measured >= max_latency_ms)
                    .map(|latency_prediction| {
                        format!(
                            "{label} missed {target}: measured {} ms",
                            format_number(latency_prediction.measured)
                        )
                    }),
            );
            predictions.extend(latency_prediction.map(|latency_prediction| PredictionResult {
                error: f64::NAN,
                ..latency_prediction
            }));
        }
    }

    /// Builds a table with one row per prediction.
    pub fn build_table(&self) -> Table {
        let mut table = Table::new(&[
            "Workload",
            "Metric",
            "Predicted",
            "Measured",
            "Range",
            "Error",
            "Verdict",
        ]);
        for PredictionResult {
            workload,
            metric,
            predicted,
            measured,
            error,
            range: [min, max],
            is_generator_limited,
        } in &self.predictions
        {
            let verdict = match error.abs() {
                error if error.is_nan() => {
                    if measured < predicted {
                        "met"
                    } else {
                        "missed"
                    }
                }
                ..=RELATIVE_ERROR_TOLERANCE => "within 15%",
                _ if *is_generator_limited && predicted > measured => "generator-limited",
                _ => "outside 15%",
            };
            let error = if error.is_nan() { "-".into() } else { format!("{:+.0}%", error * 100.0) };
            table.rows.push(vec![
                workload.clone(),
                metric.to_string(),
                format_number(*predicted),
                format_number(*measured),
                format!("{}–{}", format_number(*min), format_number(*max)),
                error,
                verdict.into(),
            ]);
        }
        table
    }
}
