//! Builds the report's tables of results.

use bytesize::ByteSize;
use uringlog_bench::{Bottleneck, RunResult};

use super::cpu_comparison::is_cpu_comparison;
use super::format::{
    format_estimate, format_metric_estimate, format_metric_value, format_number,
    format_optional_number, format_time,
};
use super::summary::{CaseRow, ResultSummary, compute_mean};
use super::table::Table;
use crate::{CellResult, Metric, Spread};

/// Classifies the ratio of `row` by whether its spread excludes 1.
pub(super) fn get_verdict(row: &CaseRow<'_>) -> &'static str {
    row.compute_ratio().map_or("", |ratio| match ratio.compute_spread() {
        None => "one run",
        Some(Spread::ConfidenceInterval([low, _])) if low > 1.0 => "ahead",
        Some(Spread::ConfidenceInterval([_, high])) if high < 1.0 => "behind",
        Some(Spread::Range([low, _])) if low > 1.0 => "ahead in every run",
        Some(Spread::Range([_, high])) if high < 1.0 => "behind in every run",
        Some(_) => "within noise",
    })
}

/// Formats the latency `metric` of `cell` less host stalls, if `metric` is a tail latency.
fn format_adjusted_tail(cell: &CellResult, metric: Metric) -> String {
    let is_tail = matches!(metric, Metric::AckP99 | Metric::E2eP99 | Metric::AckMax);
    cell.compute_stall_adjusted_latency(metric).filter(|_| is_tail).map_or("-".into(), format_time)
}

/// Formats the total and the longest host stall in the windows of `runs`.
pub fn format_host_stalls(runs: &[&RunResult]) -> String {
    let stalls = Vec::from_iter(runs.iter().flat_map(|run| &run.host_stalls));
    let total_ms = stalls.iter().map(|stalls| stalls.total_ms).sum::<f64>();
    match stalls.iter().map(|stalls| stalls.max_ms).reduce(f64::max) {
        None => "-".into(),
        Some(0.0) => "0".into(),
        Some(max_ms) => {
            format!("{} (max {})", format_time(total_ms * 1e3), format_time(max_ms * 1e3))
        }
    }
}

fn build_metric_row(row: &CaseRow<'_>) -> Vec<String> {
    let format_broker_value = |cell_index: usize| match row.cells.get(cell_index) {
        Some(cell) if !cell.is_error_free() => "FAILED".into(),
        Some(cell) if row.cells.len() > 1 => cell
            .estimate_metric(row.metric)
            .map_or("-".into(), |estimate| format_metric_value(row.metric, estimate.value)),
        cell => format_metric_estimate(
            row.metric,
            cell.and_then(|cell| cell.estimate_metric(row.metric)),
        ),
    };
    let format_bottleneck = |cell_index: usize| {
        let bottleneck =
            row.cells.get(cell_index).and_then(|cell| cell.find_bottleneck(row.metric));
        bottleneck.map_or("", Bottleneck::name).to_string()
    };
    let mut adjusted_tails =
        Vec::from_iter(row.cells.iter().map(|cell| format_adjusted_tail(cell, row.metric)));
    if adjusted_tails.iter().all(|tail_text| tail_text == "-") {
        adjusted_tails.truncate(1);
    }
    let requested_metric = row.get_requested_metric();
    let is_external = row.cells[0].cores.broker.is_empty();
    vec![
        row.label.clone(),
        row.durability.describe(),
        if is_external { String::new() } else { row.case().layout.to_string() },
        row.case()
            .search
            .map_or(row.metric.title().into(), |target| format!("records/s with {target}")),
        format_broker_value(0),
        format_broker_value(1),
        adjusted_tails.join(" / "),
        format_estimate(row.compute_ratio(), "×"),
        format_estimate(
            row.compute_metric_ratio(requested_metric).filter(|_| row.metric != requested_metric),
            "×",
        ),
        get_verdict(row).into(),
        format_bottleneck(0),
        format_bottleneck(1),
    ]
}

/// Builds a row of the details table. `has_resource_usage` is false for one of several concurrent
/// loads, since they share the broker and the generator.
fn build_details_row(label: String, cell: &CellResult, has_resource_usage: bool) -> Vec<String> {
    let runs = cell.select_throughput_runs();
    let format_mean = |get_value: fn(&RunResult) -> Option<f64>| {
        format_optional_number(compute_mean(&runs, get_value))
    };
    let format_metric = |metric: Metric| {
        cell.estimate_metric(metric)
            .map_or("-".into(), |estimate| format_metric_value(metric, estimate.value))
    };
    let peak_bytes = runs.iter().filter_map(|run| run.broker_peak_bytes).max();
    let resource_cells = [
        format_host_stalls(&cell.select_latency_runs()),
        format_mean(|run| run.broker_cpu),
        format_mean(|run| Some(run.generator_cpu)),
        peak_bytes.map_or("-".into(), |byte_count| ByteSize(byte_count).to_string()),
        format_mean(|run| run.syncs_per_s),
    ];
    let mut cells = vec![
        label,
        cell.broker.clone(),
        cell.case.durability.to_string(),
        format_estimate(cell.estimate_metric(Metric::Throughput), ""),
        format_mean(|run| Some(run.payload_mb_per_s)),
        format_mean(|run| Some(run.records_per_batch).filter(|record_count| *record_count > 0.0)),
        compute_mean(&runs, |run| run.compression_ratio)
            .map_or("-".into(), |ratio| format!("{}×", format_number(ratio))),
        format_metric(Metric::Read),
        if cell.case.max_rate_repeats > 0 { format_metric(Metric::Sustained) } else { "-".into() },
        format_metric(Metric::AckP50),
        format_metric(Metric::AckP99),
        format_adjusted_tail(cell, Metric::AckP99),
        format_metric(Metric::E2eP50),
        format_metric(Metric::E2eP99),
        format_adjusted_tail(cell, Metric::E2eP99),
        cell.e2e_latency_us.map_or("-".into(), |percentiles| format_time(percentiles.max)),
    ];
    cells.extend(resource_cells.map(|text| if has_resource_usage { text } else { "-".into() }));
    cells.push(cell.find_bottleneck(Metric::Throughput).map_or("-", Bottleneck::name).into());
    cells
}

impl ResultSummary<'_> {
    /// Builds the non-empty tables of each workload's primary metric.
    pub fn build_headline_tables(&self) -> Vec<Table> {
        let [candidate_name, peer_name] =
            [0, 1].map(|broker_index| self.get_broker_name(broker_index));
        let mut metric_table = Table::new(&[
            "Workload",
            "Durability",
            "Layout",
            "Metric",
            candidate_name,
            peer_name,
            "Stall-adjusted",
            "Ratio",
            "Throughput ratio",
            "Verdict",
            &format!("Bottleneck: {candidate_name}"),
            &format!("Bottleneck: {peer_name}"),
        ]);
        let rows = self.select_headline_rows().into_iter().filter(|row| !is_cpu_comparison(row));
        metric_table.rows.extend(rows.map(build_metric_row));
        let tables = [self.build_cpu_table(), metric_table.without_empty_columns()];
        tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
    }

    /// Builds the table of detailed metrics, with one row per cell of `rows`, and one per concurrent
    /// load of a cell.
    pub(super) fn build_details_table(rows: &[CaseRow<'_>]) -> Table {
        let mut table = Table::new(&[
            "Cell",
            "Broker",
            "Durability",
            "Records/s",
            "MB/s",
            "Records/batch",
            "Compression",
            "MB/s read",
            "Highest sustained MB/s",
            "Ack p50",
            "Ack p99",
            "Ack p99, stall-adjusted",
            "E2E p50",
            "E2E p99",
            "E2E p99, stall-adjusted",
            "E2E max",
            "Host stalls",
            "Broker cores",
            "Generator cores",
            "Broker peak RSS",
            "Syncs/s",
            "Bottleneck",
        ]);
        for row in rows {
            let label = row
                .full_label
                .strip_prefix(&format!("{}: ", row.case().name))
                .unwrap_or(&row.full_label);
            for cell in &row.cells {
                table.rows.push(build_details_row(label.into(), cell, true));
                for (load_name, load_cell) in cell.split_loads() {
                    table.rows.push(build_details_row(format!("└ {load_name}"), &load_cell, false));
                }
            }
        }
        table.without_empty_columns()
    }
}
