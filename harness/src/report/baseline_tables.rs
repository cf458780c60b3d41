//! Builds the report's tables of hardware baselines and broker startup.

use uringlog_bench::{CellConfig, RunResult, StartupMetrics};

use super::format::{format_estimate, format_number, format_time};
use super::summary::{CaseRow, ResultSummary};
use super::table::Table;
use crate::doctor::BaselineKind;
use crate::{CellResult, Durability, Estimate, Metric};

impl ResultSummary<'_> {
    /// Builds the table of mean hardware baselines.
    pub fn build_baseline_table(baselines: &[crate::doctor::HardwareBaselines]) -> Table {
        let rows = BaselineKind::ALL.map(|baseline_kind| {
            vec![
                baseline_kind.title().into(),
                format_estimate(baseline_kind.estimate_mean(baselines), ""),
            ]
        });
        Table { rows: rows.into(), ..Table::new(&["Hardware baseline", "Measured"]) }
    }

    /// Returns `cell`'s `metric` as a fraction of the applicable hardware baseline, and the name of
    /// the baseline.
    pub(super) fn compute_baseline_fraction(
        &self,
        cell: &CellResult,
        metric: Metric,
    ) -> Option<(Estimate, &'static str)> {
        let estimate_baseline =
            |baseline_kind: BaselineKind| baseline_kind.estimate_mean(&self.results.baselines);
        let runs = cell.select_throughput_runs();
        let is_synced = cell.case.durability == Durability::Synced;
        if !metric.is_lower_better()
            && cell.case.search.is_none()
            && runs.first()?.target_rate.is_some()
            && !matches!(metric, Metric::Read | Metric::ReadEfficiency)
        {
            return None;
        }
        if metric.is_lower_better() {
            let sync_us =
                if is_synced { estimate_baseline(BaselineKind::Sync)?.value } else { 0.0 };
            let baseline_latency = Estimate::from_constant(
                estimate_baseline(BaselineKind::RoundTrip)?.value + sync_us,
            );
            let measured_latency = cell
                .estimate_metric(Metric::E2eP50)
                .filter(|_| !matches!(metric, Metric::AckP50 | Metric::AckP99))
                .or(cell.estimate_metric(Metric::AckP50))?;
            return Some((
                baseline_latency.divide_by(measured_latency),
                if is_synced { "round trip and sync, at p50" } else { "round trip, at p50" },
            ));
        }
        if matches!(metric, Metric::Read | Metric::ReadEfficiency) {
            return Some((
                cell.estimate_metric(Metric::Read)?
                    .divide_by(estimate_baseline(BaselineKind::Sendfile)?),
                "sendfile",
            ));
        }
        let wire_mb_per_s =
            Estimate::from_mean(&runs.iter().map(|run| run.wire_mb_per_s).collect::<Vec<_>>())?;
        if runs.iter().any(|run| run.log_bytes > self.results.host.memory_bytes) {
            return Some((
                wire_mb_per_s
                    .divide_by(Estimate::from_mean(&self.results.sustained_write_mb_per_s)?),
                "sustained raw write",
            ));
        }
        if is_synced {
            return Some((
                wire_mb_per_s.divide_by(estimate_baseline(BaselineKind::DiskWrite)?),
                "disk write",
            ));
        }
        // One connection saturates at most one core, and the generator uses half of any shared
        // cores.
        let broker_core_count = if cell.cores.broker == cell.cores.generator {
            cell.cores.broker.len().div_ceil(2)
        } else {
            cell.cores.broker.len()
        };
        let core_count = broker_core_count.min(cell.case.cell.producer_count()) as f64;
        Some((
            wire_mb_per_s.divide_by(estimate_baseline(BaselineKind::Ingest)?.scale_by(core_count)),
            "raw receive, checksum and write",
        ))
    }

    /// Returns the cores that the raw loop and raw sendfile need to move the bytes of `cell`'s
    /// fixed-rate loads to every replica and subscription.
    pub(super) fn compute_baseline_cores(&self, cell: &CellResult) -> Option<f64> {
        let ingest_mb_per_s = BaselineKind::Ingest.estimate_mean(&self.results.baselines)?.value;
        let sendfile_mb_per_s =
            BaselineKind::Sendfile.estimate_mean(&self.results.baselines)?.value;
        let run = *cell.select_latency_runs().first()?;
        let load_runs = match run.concurrent_loads.is_empty() {
            true => std::slice::from_ref(run),
            false => &run.concurrent_loads,
        };
        let compute_cores = |(config, load_run): (&CellConfig, &RunResult)| {
            let replica_count =
                config.replication_factor.map_or(f64::from(cell.case.nodes.min(3)), f64::from);
            let send_count = replica_count - 1.0 + config.consumer.fan_out as f64;
            load_run.wire_mb_per_s
                * (replica_count / ingest_mb_per_s + send_count / sendfile_mb_per_s)
        };
        Some(cell.case.iter_cells().zip(load_runs).map(compute_cores).sum())
    }

    /// Builds the table of each broker's startup time and idle resource usage.
    pub(super) fn build_startup_table(&self) -> Table {
        let mut table =
            Table::new(&["Broker", "Start to first ack", "Idle resident, MiB", "Idle CPU, %"]);
        for (broker_name, broker_info) in
            self.results.brokers.iter().filter(|(_, broker_info)| !broker_info.startups.is_empty())
        {
            let compute_mean = |get_value: fn(&StartupMetrics) -> f64| {
                broker_info.startups.iter().map(get_value).sum::<f64>()
                    / broker_info.startups.len() as f64
            };
            table.rows.push(vec![
                broker_name.clone(),
                format_time(compute_mean(|startup| startup.first_ack_ms * 1e3)),
                format_number(compute_mean(|startup| {
                    startup.idle_bytes as f64 / f64::from(1 << 20)
                })),
                format_number(compute_mean(|startup| startup.idle_cpu * 100.0)),
            ]);
        }
        table.without_empty_columns()
    }

    /// Builds the table of each row's performance relative to its hardware baseline.
    pub(super) fn build_baseline_fraction_table(&self) -> Table {
        let mut table = Table::new(&["Cell", "Hardware baseline", "% of baseline"]);
        let build_row = |row: &CaseRow<'_>| {
            let (fraction, baseline_name) =
                self.compute_baseline_fraction(row.cells[0], row.metric)?;
            Some(vec![
                row.full_label.clone(),
                baseline_name.into(),
                format_estimate(Some(fraction.scale_by(100.0)), ""),
            ])
        };
        table.rows.extend(self.rows.iter().filter_map(build_row));
        table
    }
}
