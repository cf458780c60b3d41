//! Compares two brokers by the CPU that they use for the same work, with their latencies and highest
//! sustained rates beside it.

use uringlog_bench::{Acks, Bottleneck};

use super::format::{format_estimate, format_metric_value, format_number};
use super::summary::{CaseRow, LayoutRows, ResultSummary, RowDurability};
use super::table::Table;
use crate::{CellResult, Durability, Metric};

/// One workload whose primary metric is [`Metric::Cpu`].
pub(super) struct CpuWorkload<'s, 'a> {
    /// The comparisons at each durability. The first has each broker's defaults, if they ran.
    comparisons: Vec<LayoutRows<'s, 'a>>,
}

impl<'s, 'a> CpuWorkload<'s, 'a> {
    pub(super) fn select_primary(&self) -> &'s CaseRow<'a> {
        self.comparisons[0].select_primary()
    }

    /// Returns the row of each ratio column: the primary row, and those at equal durability.
    fn select_ratio_rows(&self) -> [Option<&'s CaseRow<'a>>; 3] {
        let find_row = |durability| {
            let mut rows = self.comparisons.iter().map(LayoutRows::select_primary);
            rows.find(|row| row.durability == RowDurability::Equal(durability))
        };
        [Some(self.select_primary()), find_row(Durability::PageCache), find_row(Durability::Synced)]
    }

    /// Formats both brokers' values of `metric`, from the layout that favours the second broker.
    fn format_pair(
        &self,
        metric: Metric,
        get_value: impl Fn(&CellResult) -> Option<f64>,
    ) -> Option<String> {
        let cells = &self.comparisons[0].select_for_metric(metric).cells;
        let format_value = |cell: &&CellResult| match cell.is_error_free() {
            true => Some(format_metric_value(metric, get_value(cell)?)),
            false => Some("FAILED".into()),
        };
        Some(cells.iter().map(format_value).collect::<Option<Vec<_>>>()?.join(" / "))
    }

    fn format_estimates(&self, metric: Metric) -> Option<String> {
        self.format_pair(metric, |cell| Some(cell.estimate_metric(metric)?.value))
    }

    /// Formats the highest sustained rates, and names a limit that includes the client's CPU.
    fn format_sustained_rates(&self) -> Option<String> {
        let cells = &self.comparisons[0].select_for_metric(Metric::Sustained).cells;
        let mut bottlenecks =
            cells.iter().filter_map(|cell| cell.find_bottleneck(Metric::Sustained));
        let client_limit = bottlenecks.find(|bottleneck| {
            matches!(bottleneck, Bottleneck::Generator | Bottleneck::SharedCores)
        });
        let limit_text = client_limit
            .map_or(String::new(), |bottleneck| format!(" ({} limit)", bottleneck.name()));
        Some(self.format_estimates(Metric::Sustained)? + &limit_text)
    }

    /// Returns the end-to-end p50 and p99, or those of ack latency if the workload has no consumers.
    fn select_latency_metrics(&self) -> [Metric; 2] {
        match self.select_primary().cells[0].e2e_latency_us {
            Some(_) => [Metric::E2eP50, Metric::E2eP99],
            None => [Metric::AckP50, Metric::AckP99],
        }
    }
}

/// Returns whether a broker missed the target rate of `row`, so that its CPU usage is extrapolated.
pub(super) fn is_extrapolated(row: &CaseRow<'_>) -> bool {
    let mut runs = row.cells.iter().flat_map(|cell| cell.select_latency_runs());
    row.metric == Metric::Cpu && runs.any(|run| run.limited_by != Bottleneck::Rate)
}

fn format_ratio(row: &CaseRow<'_>) -> String {
    match row.is_error_free() {
        true => format_estimate(row.compute_ratio(), if is_extrapolated(row) { "×†" } else { "×" }),
        false => "FAILED".into(),
    }
}

/// Returns the geometric mean of `ratios`, or `None` if there are none.
pub(super) fn compute_geometric_mean(ratios: &[f64]) -> Option<f64> {
    (!ratios.is_empty())
        .then(|| (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp())
}

pub(super) fn is_cpu_comparison(row: &CaseRow<'_>) -> bool {
    row.metric == Metric::Cpu && row.cells.len() > 1
}

impl<'a> ResultSummary<'a> {
    pub(super) fn list_cpu_workloads(&self) -> Vec<CpuWorkload<'_, 'a>> {
        let workloads =
            self.group_workloads().into_iter().map(|comparisons| CpuWorkload { comparisons });
        workloads.filter(|workload| is_cpu_comparison(workload.select_primary())).collect()
    }

    /// Returns whether the first comparison of each CPU workload has both brokers' default settings.
    pub(super) fn compares_default_durability(&self) -> bool {
        self.list_cpu_workloads().iter().map(CpuWorkload::select_primary).all(|row| {
            let case = row.case();
            let has_settings = !(case.broker_settings.is_empty()
                && case.uringlog_settings.is_empty())
                || case.iter_cells().any(|cell| !cell.topic_config.is_empty());
            !has_settings
                && (row.durability == RowDurability::Defaults
                    || (row.durability != RowDurability::Equal(Durability::Synced)
                        && row.case().iter_cells().all(|cell| cell.producer.acks != Acks::All)))
        })
    }

    /// Builds the table with one row per CPU workload, and their geometric means.
    pub(super) fn build_cpu_table(&self) -> Table {
        let workloads = self.list_cpu_workloads();
        let mut table = Table::new(&[
            "Workload",
            "Broker cores",
            "Baseline cores",
            if self.compares_default_durability() { "CPU ratio, defaults" } else { "CPU ratio" },
            "Neither syncs",
            "Both sync",
            "p50",
            "p99",
            "Stall-adjusted p99",
            "Highest sustained MB/s",
        ]);
        let mut ratio_columns: [Vec<f64>; 3] = Default::default();
        for workload in &workloads {
            let ratio_rows = workload.select_ratio_rows();
            let ratios = ratio_rows.map(|row| row?.compute_ratio());
            for (ratio_column, ratio) in ratio_columns.iter_mut().zip(ratios) {
                ratio_column.extend(ratio.map(|ratio| ratio.value));
            }
            let [p50_metric, p99_metric] = workload.select_latency_metrics();
            let catch_up_text =
                || Some(format!("{} (catch-up read)", workload.format_estimates(Metric::Read)?));
            let mut cells = vec![
                Some(workload.select_primary().label.clone()),
                workload.format_estimates(Metric::Cpu),
                self.compute_baseline_cores(workload.select_primary().cells[0])
                    .map(|core_count| format!("{core_count:.3}")),
            ];
            cells.extend(ratio_rows.map(|row| row.map(format_ratio)));
            cells.extend([
                workload.format_estimates(p50_metric),
                workload.format_estimates(p99_metric),
                workload.format_pair(p99_metric, |cell| {
                    cell.compute_stall_adjusted_latency(p99_metric)
                }),
                workload.format_sustained_rates().or_else(catch_up_text),
            ]);
            table.rows.push(cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect());
        }
        if workloads.len() > 1 {
            let mut mean_row = vec!["Geometric mean".to_string(), "-".into(), "-".into()];
            mean_row.extend(ratio_columns.iter().map(|ratios| {
                let count_text = if ratios.len() < workloads.len() {
                    format!(" ({} workloads)", ratios.len())
                } else {
                    String::new()
                };
                compute_geometric_mean(ratios)
                    .map_or("-".into(), |mean| format!("{}×{count_text}", format_number(mean)))
            }));
            mean_row.resize(table.columns.len(), "-".into());
            table.rows.push(mean_row);
        }
        table.without_empty_columns()
    }
}
