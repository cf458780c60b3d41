//! The result of capacity planning: its summary, warnings and metrics, as text and JSON.

use std::io::{self, Write};

use serde_json::{Value, json};
use uringlog_config::sanitize_text;

use super::metrics::{
    PlanMetric, PlanMetricBuilder, format_mb_per_s, format_trimmed_number,
    round_to_significant_digits,
};
use super::sizing::{ClusterSizer, LimitingResource, format_duration};
use super::{CostModel, PlanInput};
use crate::report::Table;

/// The hardware that a workload requires, or the ingress that a given cluster supports.
pub struct CapacityPlan<'a> {
    pub(super) sizer: ClusterSizer<'a>,
    pub(super) node_count: u32,
    /// The peak ingress for which `metrics` are computed, in bytes per second.
    pub(super) peak_ingress: f64,
    metrics: Vec<PlanMetric>,
    /// The ingress at which each resource reaches `get_max_utilization`, in ascending order.
    pub(super) ingress_limits: Vec<(LimitingResource, f64)>,
    /// The reasons why no node count meets the plan's targets. Empty if some node count does.
    pub infeasibility_reasons: Vec<String>,
}

impl<'a> CapacityPlan<'a> {
    /// Computes the capacity plan for `input` with `model`. Fails if `input` is incomplete or
    /// inconsistent.
    pub fn new(input: &'a PlanInput, model: &'a CostModel) -> anyhow::Result<Self> {
        input.validate_input(model)?;
        let sizer = ClusterSizer::new(input, model);
        anyhow::ensure!(
            input.latency.is_none() || !sizer.build_latency_curve().is_empty(),
            "--latency cannot be evaluated: the calibration results have no latency measurements \
             for this --acks and --durability; run `uringlog suite calibrate`"
        );
        let node_count = input
            .nodes
            .or_else(|| sizer.find_required_node_count(input.get_planned_ingress()?))
            .unwrap_or(sizer.get_min_node_count());
        let ingress_limits = sizer.compute_ingress_limits(node_count);
        let ingress = input
            .get_planned_ingress()
            .or(ingress_limits.first().map(|(_, ingress)| ingress.max(1.0)))
            .ok_or(anyhow::anyhow!(
                "no resource limit is known for these nodes; specify --disk or --network"
            ))?;
        let [slow_host_result, mut metrics, fast_host_result] = [0, 1, 2].map(|scenario_index| {
            PlanMetricBuilder::build_metrics(
                ClusterSizer { scenario_index, ..sizer },
                node_count,
                ingress,
            )
        });
        for metric in &mut metrics {
            let [slow_host_result, fast_host_result] =
                [&slow_host_result, &fast_host_result].map(|scenario_metrics| {
                    scenario_metrics
                        .iter()
                        .find(|scenario_metric| scenario_metric.key == metric.key)
                        .and_then(|scenario_metric| scenario_metric.value)
                });
            let iter_values =
                || [slow_host_result, metric.value, fast_host_result].into_iter().flatten();
            // A metric with no value in the slow-host scenario has no upper bound.
            metric.range = [
                iter_values().reduce(f64::min),
                iter_values().reduce(f64::max).filter(|_| slow_host_result.is_some()),
            ];
        }
        Ok(Self {
            sizer,
            node_count,
            peak_ingress: ingress,
            metrics,
            ingress_limits,
            infeasibility_reasons: sizer.list_infeasibility_reasons(ingress),
        })
    }

    fn is_feasible(&self) -> bool {
        self.infeasibility_reasons.is_empty()
            && self.sizer.find_exceeded_resource(self.node_count, self.peak_ingress).is_none()
    }

    /// Formats the plan's node count, its ingress and the first two entries of `ingress_limits`.
    pub(super) fn format_summary(&self) -> String {
        let nodes_text =
            format!("{} {}", self.node_count, if self.node_count == 1 { "node" } else { "nodes" });
        let ingress = format_mb_per_s(self.peak_ingress);
        let summary = match self.sizer.input.nodes {
            _ if !self.infeasibility_reasons.is_empty() => {
                format!("The target cannot be met. The metrics are for {nodes_text}.")
            }
            None => format!("A peak of {ingress} needs {nodes_text}."),
            Some(_) if self.ingress_limits.is_empty() => {
                format!("The metrics are for {ingress} on {nodes_text}.")
            }
            Some(_) => format!(
                "{nodes_text} {} sustain a peak of {ingress}.",
                if self.is_feasible() { "can" } else { "cannot" }
            ),
        };
        let limit_sentences =
            self.ingress_limits.iter().zip([" The bottleneck is", " The next is"]).map(
                |((resource, ingress), prefix)| {
                    format!("{prefix} {}, at {}.", resource.name(), format_mb_per_s(*ingress))
                },
            );
        summary + &limit_sentences.collect::<String>()
    }

    /// Lists the plan's parameters that are outside `model.calibration_range`.
    fn list_extrapolations(&self) -> Vec<String> {
        let model = self.sizer.model;
        let calibration_range = &model.calibration_range;
        let profile = self.sizer.compute_node_load(self.node_count, self.peak_ingress).profile;
        let producer_count = self.sizer.input.producers;
        let [min_record_bytes, max_record_bytes] = calibration_range.record_bytes;
        let mut extrapolations = Vec::new();
        if !(min_record_bytes..=max_record_bytes).contains(&profile.record_bytes) {
            extrapolations.push(format!(
                "record size {} B ({min_record_bytes} to {max_record_bytes})",
                profile.record_bytes
            ));
        }
        if profile.partition_count > calibration_range.max_partition_count {
            extrapolations.push(format!(
                "{} partitions per node ({})",
                format_trimmed_number(profile.partition_count.ceil()),
                calibration_range.max_partition_count
            ));
        }
        if f64::from(producer_count) > calibration_range.max_producer_count {
            extrapolations.push(format!(
                "{producer_count} producers ({})",
                calibration_range.max_producer_count
            ));
        }
        if profile.fan_out > calibration_range.max_fan_out {
            extrapolations.push(format!(
                "fan-out {} ({})",
                format_trimmed_number(profile.fan_out),
                calibration_range.max_fan_out
            ));
        }
        if let Some(core_count) = self.sizer.get_cores_per_node()
            && core_count > model.core_count
        {
            extrapolations.push(format!(
                "{core_count} cores, assuming linear scaling ({})",
                model.core_count
            ));
        }
        if !calibration_range.codecs.iter().any(|codec_name| codec_name == profile.codec.name()) {
            extrapolations.push(format!("codec {} (not measured)", profile.codec.name()));
        }
        if !calibration_range.durabilities[usize::from(profile.is_synced)] {
            let durability = if profile.is_synced { "synced" } else { "page-cache" };
            extrapolations.push(format!("durability {durability} (not measured)"));
        }
        extrapolations
    }

    /// Lists the model's warnings, the result of `list_extrapolations`, and the resource limits
    /// that were not checked.
    pub(super) fn collect_warnings(&self) -> Vec<String> {
        let sizer = self.sizer;
        let ClusterSizer { model, input, .. } = sizer;
        let mut warnings = model.warnings.clone();
        if let Some(key_count) = input.keys
            && (key_count.get() as f64)
                < 10.0 * sizer.compute_partition_count(self.node_count, self.peak_ingress)
        {
            warnings.push(format!(
                "With only {key_count} keys, uneven hashing can load one partition or node well \
                 above this estimate."
            ));
        }
        if !sizer.has_calibration_results() {
            warnings.push(format!(
                "The CPU, memory, partition and latency estimates come from the reference host \
                 ({}). Run `uringlog suite calibrate` on your hardware, and specify --results.",
                model.host
            ));
        }
        let extrapolations = self.list_extrapolations();
        if !extrapolations.is_empty() {
            warnings.push(format!(
                "This plan extrapolates beyond the calibrated range, shown in parentheses: {}.",
                extrapolations.join("; ")
            ));
        }
        if input.get_replica_count() > 1 {
            let is_synced = input.build_load_profile(model, 1.0, 1.0).is_synced;
            let warning = match model.replication.follower_cpu_ratio[usize::from(is_synced)] {
                Some(_) => {
                    "Follower costs were measured with three nodes on one host, so add the network \
                     round-trip time to the latency."
                }
                None => {
                    "The calibration results have no replicated run, so a follower is assumed to \
                     cost one leader write plus one consumer read."
                }
            };
            warnings.push(warning.into());
        }
        if sizer.get_disk_rate().is_none() {
            warnings.push("Disk throughput is unknown and was not checked. Specify --disk.".into());
        } else if input.disk.is_none() {
            warnings.push(
                "Disk throughput comes from a short test. If the disk can burst, specify its \
                 sustained throughput with --disk."
                    .into(),
            );
        }
        if input.network.is_none() {
            warnings.push(
                "Network bandwidth is unknown and was not checked. Specify --network.".into(),
            );
        }
        let down_node_count = input.get_down_node_count();
        if input.acks == uringlog_bench::Acks::All
            && down_node_count > 0
            && input.get_replica_count() == down_node_count + 1
        {
            warnings.push(format!(
                "With --nodes-down {down_node_count}, only one replica remains, so \
                 min.insync.replicas=2 would reject acks=all writes."
            ));
        }
        warnings
    }

    pub(super) fn build_table(&self) -> Table {
        let mut table = Table::new(&["Metric", "Value", "Range", "Basis", "Derivation"]);
        for PlanMetric { title, value, range, unit, basis, derivation, .. } in &self.metrics {
            let format_value = |value: f64| match *unit {
                "s" => format_duration(value),
                "TB" if value < 1.0 => format!("{} GB", format_trimmed_number(value * 1e3)),
                "TB" => format!("{value:.2} TB"),
                _ => format!("{} {unit}", format_trimmed_number(value)).trim().into(),
            };
            let range = match *range {
                [Some(low), Some(high)] if low < high => {
                    format!("{} to {}", format_value(low), format_value(high))
                }
                [Some(low), None] => format!("{} or more", format_value(low)),
                _ => "-".into(),
            };
            table.rows.push(vec![
                title.to_string(),
                value.map_or("-".into(), format_value),
                range,
                format!("{basis:?}").to_lowercase(),
                derivation.clone(),
            ]);
        }
        table
    }

    /// Yields each resource in `ingress_limits`, its utilization at `peak_ingress`, and its maximum
    /// ingress.
    pub(super) fn iter_utilizations(&self) -> impl Iterator<Item = (LimitingResource, f64, f64)> {
        self.ingress_limits.iter().filter_map(|(resource, max_ingress)| {
            Some((
                *resource,
                self.sizer.compute_utilization(*resource, self.node_count, self.peak_ingress)?,
                *max_ingress,
            ))
        })
    }

    /// Writes the plan as plain text.
    pub fn write_text(&self, mut output: impl Write) -> io::Result<()> {
        writeln!(output, "{}\n", self.format_summary())?;
        self.build_table().write_text(&mut output)?;
        let mut limit_table = Table::new(&["Limit", "Peak utilization", "Maximum ingress"]);
        limit_table.rows.extend(self.iter_utilizations().map(
            |(resource, utilization, max_ingress)| {
                vec![
                    resource.name().into(),
                    format!("{}%", format_trimmed_number(utilization * 100.0)),
                    format_mb_per_s(max_ingress),
                ]
            },
        ));
        if !limit_table.rows.is_empty() {
            writeln!(output).and_then(|()| limit_table.write_text(&mut output))?;
        }
        writeln!(output)?;
        self.collect_warnings()
            .iter()
            .try_for_each(|warning| writeln!(output, "Note: {}", sanitize_text(warning)))
    }

    /// Returns a JSON object with each metric's value under its key, plus the summary fields.
    pub fn to_json(&self) -> Value {
        let limit_entries = self.iter_utilizations().map(|(resource, utilization, max_ingress)| {
            json!({
                "limit": resource,
                "used": round_to_significant_digits(utilization),
                "max_ingress_mb_per_s": round_to_significant_digits(max_ingress / 1e6),
            })
        });
        let serialize_metric = |metric: &PlanMetric| {
            metric.value.map(|value| {
                if metric.unit.is_empty() { json!(value as u64) } else { json!(value) }
            })
        };
        let mut json_fields = serde_json::Map::from_iter(
            self.metrics.iter().map(|metric| (metric.key.into(), json!(serialize_metric(metric)))),
        );
        let summary_fields = [
            ("peak_ingress_mb_per_s", json!(round_to_significant_digits(self.peak_ingress / 1e6))),
            ("fits", json!(self.is_feasible())),
            ("limit", json!(self.ingress_limits.first().map(|(resource, _)| resource))),
            ("next_limit", json!(self.ingress_limits.get(1).map(|(resource, _)| resource))),
            ("unmet", json!(self.infeasibility_reasons)),
            ("warnings", json!(self.collect_warnings())),
            ("limits", limit_entries.collect()),
            ("figures", self.metrics.iter().map(|metric| (metric.key, json!(metric))).collect()),
            ("model", json!(self.sizer.model)),
        ];
        json_fields.extend(summary_fields.map(|(key, value)| (key.into(), value)));
        json_fields.into()
    }
}
