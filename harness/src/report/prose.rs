//! Writes the report's sentences: its conclusion, its notes on method, its totals and its
//! environment. Each sentence appears only if the results contain what it describes.

use bytesize::ByteSize;

use super::cpu_comparison::{compute_geometric_mean, is_cpu_comparison, is_extrapolated};
use super::format::{format_metric_value, format_number};
use super::result_tables::get_verdict;
use super::summary::{CaseRow, ResultSummary, RowDurability};
use crate::{Estimate, Metric, Spread};

fn find_min_and_max(values: impl Iterator<Item = f64> + Clone) -> Option<[f64; 2]> {
    Some([values.clone().reduce(f64::min)?, values.reduce(f64::max)?])
}

impl ResultSummary<'_> {
    fn format_cpu_conclusion(&self) -> Option<String> {
        let [candidate_name, peer_name] =
            [0, 1].map(|broker_index| self.get_broker_name(broker_index));
        let workloads = self.list_cpu_workloads();
        let ratios = Vec::from_iter(
            workloads
                .iter()
                .filter_map(|workload| Some(workload.select_primary().compute_ratio()?.value)),
        );
        let mean_text = format_number(compute_geometric_mean(&ratios)?);
        let [min_text, max_text] = find_min_and_max(ratios.iter().copied())?.map(format_number);
        let condition = if self.compares_default_durability() {
            " with each broker on its defaults"
        } else {
            ""
        };
        let workload_count = ratios.len();
        let loss_count = ratios.iter().filter(|ratio| **ratio < 1.0).count();
        let detail = match (workload_count, loss_count) {
            (1, _) => String::new(),
            (_, 0) => format!(
                ": the geometric mean of {workload_count} workloads, from {min_text}× to {max_text}×"
            ),
            _ => format!(
                ": the geometric mean of {workload_count} workloads, from {min_text}× to {max_text}×, and {candidate_name} \
                 uses more CPU in {loss_count} of them"
            ),
        };
        Some(format!(
            "For the same work{condition}, {peer_name} uses {mean_text}× the CPU of {candidate_name}{detail}."
        ))
    }

    fn format_comparison_conclusion(&self, rows: &[&CaseRow<'_>]) -> Option<String> {
        let [candidate_name, peer_name] =
            [0, 1].map(|broker_index| self.get_broker_name(broker_index));
        let rows = Vec::from_iter(rows.iter().filter(|row| row.compute_ratio().is_some()));
        let ratios = rows.iter().filter_map(|row| row.compute_ratio()).map(|ratio| ratio.value);
        let [min_text, max_text] = find_min_and_max(ratios)?.map(format_number);
        if let [row] = rows[..] {
            let format_value = |cell_index: usize| {
                Some(format_metric_value(
                    row.metric,
                    row.cells[cell_index].estimate_metric(row.metric)?.value,
                ))
            };
            return Some(format!(
                "In {}, {candidate_name} measures {} and {peer_name} {}, a ratio of {min_text}× ({}).",
                row.metric.title(),
                format_value(0)?,
                format_value(1)?,
                get_verdict(row)
            ));
        }
        let count_verdicts =
            |verdict: &str| rows.iter().filter(|row| get_verdict(row) == verdict).count();
        let [ahead_count, behind_count] = ["ahead", "behind"].map(count_verdicts);
        Some(format!(
            "Of {} comparisons with {peer_name}, {candidate_name} is ahead in {ahead_count}, behind in {behind_count} and \
             undecided in {}, with ratios from {min_text}× to {max_text}×.",
            rows.len(),
            rows.len() - ahead_count - behind_count
        ))
    }

    fn format_single_broker_conclusion(&self, rows: &[&CaseRow<'_>]) -> Option<String> {
        let estimate_row = |row: &&CaseRow<'_>| {
            let cell = row.cells[0];
            Some((
                row.metric,
                cell.estimate_metric(row.metric).filter(|_| cell.is_error_free())?.value,
            ))
        };
        let (metric, _) = rows.iter().find_map(estimate_row)?;
        let values = rows
            .iter()
            .filter_map(estimate_row)
            .filter(|(row_metric, _)| *row_metric == metric)
            .map(|(_, value)| value);
        let [min_text, max_text] =
            find_min_and_max(values.clone())?.map(|value| format_metric_value(metric, value));
        let value_text = match values.count() {
            1 => min_text,
            workload_count => {
                format!("from {min_text} to {max_text} over {workload_count} workloads")
            }
        };
        Some(format!("In {}, {} measures {value_text}.", metric.title(), self.get_broker_name(0)))
    }

    /// Returns the main result in one sentence, after the number of failed cells if there are any.
    pub fn format_conclusion(&self) -> String {
        let rows = self.select_headline_rows();
        let cells = &self.results.cells;
        let failed_count = cells.iter().filter(|cell| !cell.is_error_free()).count();
        let failure_text =
            (failed_count > 0).then(|| format!("{failed_count} of {} cells failed.", cells.len()));
        let result_text = self
            .format_cpu_conclusion()
            .or_else(|| self.format_comparison_conclusion(&rows))
            .or_else(|| self.format_single_broker_conclusion(&rows))
            .unwrap_or("No workload has a result.".into());
        Vec::from_iter(failure_text.into_iter().chain([result_text])).join(" ")
    }

    /// Explains how to read the headline tables.
    pub fn format_method_note(&self) -> String {
        let [candidate_name, peer_name] =
            [0, 1].map(|broker_index| self.get_broker_name(broker_index));
        let rows = self.select_headline_rows();
        let estimate_row =
            |row: &&CaseRow<'_>| row.compute_ratio().or(row.cells[0].estimate_metric(row.metric));
        let spreads = Vec::from_iter(
            rows.iter().filter_map(estimate_row).filter_map(Estimate::compute_spread),
        );
        let iter_runs = || self.results.cells.iter().flat_map(|cell| &cell.runs);
        let sentences = [
            (self.broker_names.len() > 1, format!("A ratio above 1 means that {candidate_name} is better.")),
            (
                rows.iter().any(|row| is_cpu_comparison(row)),
                format!("A pair of values is {candidate_name} / {peer_name}, at the durability of the first ratio."),
            ),
            (
                rows.iter().any(|row| is_cpu_comparison(row)) && !self.results.baselines.is_empty(),
                "Baseline cores are what the raw receive, checksum and write, and raw sendfile, need for the same \
                 bytes in 1 MiB chunks, without a sync or write-back."
                    .into(),
            ),
            (
                rows.iter().any(|row| row.durability == RowDurability::Defaults),
                "With default settings and acks=all, uringlog syncs each record before its acknowledgement, and Kafka \
                 does not."
                    .into(),
            ),
            (
                self.has_several_layouts(),
                format!("Each comparison is from the core layout that favours {peer_name} in that metric."),
            ),
            (
                self.has_several_layouts() && self.results.cells.iter().any(|cell| cell.case.max_rate_repeats > 0),
                "The highest sustained rate was measured only on shared cores.".into(),
            ),
            (
                rows.iter().any(|row| is_extrapolated(row)),
                "Where a broker missed the target rate (†), its CPU is scaled up to that rate.".into(),
            ),
            (
                spreads.iter().any(|spread| matches!(spread, Spread::ConfidenceInterval(_))),
                "Parentheses give 95% confidence intervals over the repeats.".into(),
            ),
            (
                spreads.iter().any(|spread| matches!(spread, Spread::Range(_))),
                "Where the repeats are too few for a confidence interval, “range” gives the lowest and highest \
                 values that single runs yield."
                    .into(),
            ),
            (
                self.results.cells.iter().any(|cell| cell.estimate_metric(Metric::E2eP50).or(cell.estimate_metric(Metric::AckP50)).is_some()),
                "Latency is measured from each record's intended send time.".into(),
            ),
            (
                iter_runs().any(|run| run.host_stalls.is_some()),
                "A stall-adjusted latency subtracts from each record's latency the time for which a core was measured to \
                 be paused."
                    .into(),
            ),
            (iter_runs().any(|run| run.jit_cpu.is_some()), "Kafka's CPU excludes its JIT compiler.".into()),
            (
                rows.iter().any(|row| row.metric != row.get_requested_metric()),
                "A generator-limited row is compared per broker CPU-second.".into(),
            ),
        ];
        let sentences = sentences
            .into_iter()
            .filter_map(|(is_applicable, sentence)| is_applicable.then_some(sentence));
        Vec::from_iter(sentences).join(" ")
    }

    /// Returns the command, host, generator and brokers as name-value pairs.
    pub fn describe_environment(&self) -> Vec<(String, String)> {
        let results = self.results;
        let host = &self.results.host;
        let file_system = results
            .file_system
            .as_ref()
            .map_or(String::new(), |file_system| format!(", {}", file_system.name));
        let start_time = std::time::UNIX_EPOCH
            + std::time::Duration::from_millis(results.started_unix_ms.clamp(0, 1 << 47) as u64);
        let mut environment_properties = vec![
            ("Command".to_string(), format!("uringlog {}", results.arguments.join(" "))),
            ("Started".into(), humantime::format_rfc3339_seconds(start_time).to_string()),
            ("Host".into(), format!("{host}{file_system}")),
            (
                "Generator".into(),
                format!(
                    "uringlog {} {}, {}",
                    results.version,
                    results.commit.as_deref().unwrap_or_default(),
                    results.generator_backend
                ),
            ),
        ];
        environment_properties.extend(results.other_hosts.iter().map(|host| {
            (
                "Additional generator host".into(),
                format!("{} cores, Linux {}", host.cores, host.kernel),
            )
        }));
        let clients = results.clients.iter();
        environment_properties
            .extend(clients.map(|(name, version)| (format!("Client {name}"), version.clone())));
        for (broker_name, broker_info) in &results.brokers {
            let settings_text: String = broker_info
                .settings
                .iter()
                .map(|(name, value)| format!(", {name}={value}"))
                .collect();
            environment_properties.push((
                format!("Broker {broker_name}"),
                format!("{}, {}{settings_text}", broker_info.version, broker_info.runtime),
            ));
        }
        environment_properties
    }

    /// Summarizes the record counts, and compares the largest run's log size with host memory.
    pub fn format_totals(&self) -> String {
        let record_counts = self
            .results
            .cells
            .iter()
            .map(|cell| cell.counts)
            .fold(Default::default(), uringlog_bench::RecordCounts::merge);
        let [sent, received, lost, duplicated, reordered, corrupt] = [
            record_counts.sent,
            record_counts.received,
            record_counts.lost,
            record_counts.duplicated,
            record_counts.reordered,
            record_counts.corrupt,
        ]
        .map(indicatif::HumanCount);
        let max_log_bytes = self
            .results
            .cells
            .iter()
            .flat_map(|cell| &cell.runs)
            .map(|run| run.log_bytes)
            .max()
            .unwrap_or(0);
        let memory_note = match max_log_bytes > self.results.host.memory_bytes {
            // The memory of an external cluster is unknown.
            _ if self.results.file_system.is_none() => "",
            true => ", which exceeds host memory",
            false => ", which fits in the page cache, so throughput can exceed the disk's",
        };
        format!(
            "Sent {sent} records and read back {received}: {lost} lost, {duplicated} duplicated, \
             {reordered} reordered, {corrupt} corrupt. The largest run wrote {}{memory_note}.",
            ByteSize(max_log_bytes)
        )
    }
}
