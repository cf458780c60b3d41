//! Collects the warnings of a report, in groups.

use uringlog_bench::{Bottleneck, RunResult};

use super::format::{format_number, format_time};
use super::summary::ResultSummary;
use crate::{CellResult, CoreLayout};

/// Warnings with a common cause.
pub struct WarningGroup {
    /// The heading of the group.
    pub title: &'static str,
    /// The warnings, of which there is at least one.
    pub warnings: Vec<String>,
}

fn collect_failures(cell: &CellResult) -> Vec<String> {
    let counts = cell.counts;
    let count_failure = (!counts.is_error_free()).then(|| {
        format!(
            "of {} records, {} were not delivered, {} lost, {} duplicated, {} reordered, {} corrupt",
            counts.sent, counts.failed, counts.lost, counts.duplicated, counts.reordered, counts.corrupt,
        )
    });
    let abort_failure = (counts.aborted_read > 0)
        .then(|| format!("{} records of aborted transactions were read", counts.aborted_read));
    let errors = cell.runs.iter().flat_map(|run| &run.errors).chain(&cell.error).cloned();
    let mut failures = Vec::from_iter(count_failure.into_iter().chain(abort_failure).chain(errors));
    failures.dedup();
    failures.into_iter().map(|failure| format!("FAILED: {failure}")).collect()
}

/// Returns one warning for each way in which a run of `cell` did not apply its load in full.
fn collect_load_warnings(cell: &CellResult) -> Vec<String> {
    let find_warning = |format_warning: &dyn Fn(&RunResult) -> Option<String>| {
        let mut runs = cell.runs.iter().flat_map(|run| run.concurrent_loads.iter().chain([run]));
        runs.find_map(format_warning)
    };
    let is_search = cell.case.search.is_some();
    let warnings = [
        find_warning(&|run| {
            run.is_window_truncated.then(|| {
                format!(
                    "the --max-disk limit ended the measurement window after {:.1} s",
                    run.window_s
                )
            })
        }),
        find_warning(&|run| {
            run.buffer_was_full.then(|| {
                format!(
                    "--buffer-memory was exhausted before batches were full; they averaged {:.0} records",
                    run.records_per_batch
                )
            })
        }),
        find_warning(&|run| {
            let target_rate =
                run.target_rate.filter(|_| run.limited_by != Bottleneck::Rate && !is_search)?;
            Some(format!(
                "reached {} of the target {} records/s, so latency includes queueing delay",
                format_number(run.records_per_s),
                format_number(target_rate)
            ))
        }),
        (is_search && cell.is_finished() && cell.select_throughput_runs().is_empty())
            .then(|| "no rate met the latency target".into()),
    ];
    warnings.into_iter().flatten().collect()
}

impl ResultSummary<'_> {
    /// Applies `collect_warnings` to each cell, and prefixes each warning with the cell's label.
    fn collect_cell_warnings(
        &self,
        collect_warnings: fn(&CellResult) -> Vec<String>,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        for (row, cell) in self.iter_cells() {
            let label = match row.cells.len() > 1 || row.full_label.is_empty() {
                true => format!("{} {}", cell.broker, row.full_label),
                false => row.full_label.clone(),
            };
            warnings.extend(
                collect_warnings(cell).iter().map(|warning| format!("{}: {warning}", label.trim())),
            );
        }
        warnings
    }

    fn collect_stall_warnings(&self) -> impl Iterator<Item = String> {
        let cells = &self.results.cells;
        let format_longest_stall = |runs: &[&RunResult]| {
            let stalls = runs.iter().flat_map(|run| &run.host_stalls);
            stalls.map(|stalls| stalls.max_ms * 1e3).reduce(f64::max).map(format_time)
        };
        let measured_runs =
            cells.iter().flat_map(|cell| &cell.runs).filter(|run| run.host_stalls.is_some());
        let retained_runs =
            Vec::from_iter(measured_runs.clone().filter(|run| run.is_p99_dominated_by_stalls()));
        let retained_warning = format_longest_stall(&retained_runs).map(|stall_text| {
            format!(
                "host stalls of up to {stall_text} dominated the p99 of {} of the {} fixed-rate runs; see the stall-adjusted p99",
                retained_runs.len(),
                measured_runs.count()
            )
        });
        let repeated_runs = Vec::from_iter(cells.iter().flat_map(|cell| &cell.disturbed_runs));
        let repeated_warning = format_longest_stall(&repeated_runs).map(|stall_text| {
            format!(
                "runs repeated because host stalls of up to {stall_text} dominated their p99: {}; result.json has them in \
                 disturbed_runs",
                repeated_runs.len()
            )
        });
        retained_warning.into_iter().chain(repeated_warning)
    }

    fn collect_host_warnings(&self) -> Vec<String> {
        let results = self.results;
        let has_overlapping_cores = |cell: &CellResult| {
            cell.case.layout == CoreLayout::Separate
                && cell.cores.broker.iter().any(|core| cell.cores.generator.contains(core))
        };
        let conditions = [
            (!results.optimized, "this is a debug build; use --release"),
            (
                results.file_system.as_ref().is_some_and(|file_system| file_system.in_memory),
                "the data directory is on an in-memory file system, so syncs are free and not durable",
            ),
            (
                results.cells.iter().any(has_overlapping_cores),
                "the broker and the generator share cores in some cells with layout=separate, because the host has \
                 too few",
            ),
        ];
        let warnings = conditions
            .into_iter()
            .filter(|(is_applicable, _)| *is_applicable)
            .map(|(_, text)| text.into());
        warnings
            .chain(results.format_steal_time_warning())
            .chain(self.collect_stall_warnings())
            .collect()
    }

    /// Lists the failures, and the conditions that reduce the accuracy of the results.
    pub fn collect_warnings(&self) -> Vec<WarningGroup> {
        let mut failures = self.collect_cell_warnings(collect_failures);
        if !self.results.complete {
            failures.push("the results are incomplete: some cells have runs remaining".into());
        }
        let groups = [
            ("Failed or incomplete cells", failures),
            (
                "Loads that were not applied in full",
                self.collect_cell_warnings(collect_load_warnings),
            ),
            ("The host and the build", self.collect_host_warnings()),
        ];
        let groups = groups.into_iter().map(|(title, warnings)| WarningGroup { title, warnings });
        groups.filter(|group| !group.warnings.is_empty()).collect()
    }
}
