//! Pairs the results of each case across brokers, and selects the comparisons that a report quotes.

use std::collections::HashMap;

use uringlog_bench::{Acks, Bottleneck, RunResult};

use crate::{
    BenchmarkCase, BenchmarkResults, CellResult, Durability, Estimate, Metric, build_labels,
};

/// The durability of the cells of a [`CaseRow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum RowDurability {
    /// Each broker has its default for acks=all: uringlog syncs, and Kafka does not.
    Defaults,
    Equal(Durability),
}

impl RowDurability {
    pub(super) fn describe(self) -> String {
        match self {
            Self::Defaults => "defaults (only uringlog syncs)".into(),
            Self::Equal(durability) => durability.to_string(),
        }
    }
}

/// The results of one case on each broker that ran it.
pub(super) struct CaseRow<'a> {
    /// The case label without the durability and the layout.
    pub(super) label: String,
    /// The case label, including the durability and the layout if they vary.
    pub(super) full_label: String,
    pub(super) cells: Vec<&'a CellResult>,
    pub(super) metric: Metric,
    pub(super) durability: RowDurability,
}

impl CaseRow<'_> {
    pub(super) fn case(&self) -> &BenchmarkCase {
        &self.cells[0].case
    }

    /// Returns the improvement ratio of `cells[0]` over `cells[1]` in `self.metric`.
    pub(super) fn compute_ratio(&self) -> Option<Estimate> {
        self.compute_metric_ratio(self.metric)
    }

    pub(super) fn compute_metric_ratio(&self, metric: Metric) -> Option<Estimate> {
        let get_estimate = |cell_index: usize| {
            self.cells.get(cell_index).filter(|cell| cell.is_error_free())?.estimate_metric(metric)
        };
        Some(metric.compute_improvement_ratio(get_estimate(0)?, get_estimate(1)?))
    }

    /// Returns the metric from `get_requested_metric`, which is the same for all layouts of a
    /// workload.
    pub(super) fn get_requested_metric(&self) -> Metric {
        self.cells[0].get_requested_metric()
    }

    pub(super) fn is_error_free(&self) -> bool {
        self.cells.iter().all(|cell| cell.is_error_free())
    }
}

/// The rows of one workload at one durability, which differ only in their core layout.
pub(super) struct LayoutRows<'s, 'a>(pub(super) Vec<&'s CaseRow<'a>>);

impl<'s, 'a> LayoutRows<'s, 'a> {
    /// Selects the layout in which the second broker compares best in `metric`. A failed layout
    /// takes precedence, so that the failure is shown.
    pub(super) fn select_for_metric(&self, metric: Metric) -> &'s CaseRow<'a> {
        let get_ratio = |row: &CaseRow<'_>| match row.compute_metric_ratio(metric) {
            _ if !row.is_error_free() => f64::NEG_INFINITY,
            ratio => ratio.map_or(f64::INFINITY, |ratio| ratio.value),
        };
        self.0
            .iter()
            .min_by(|a, b| get_ratio(a).total_cmp(&get_ratio(b)))
            .expect("a workload has a row")
    }

    pub(super) fn select_primary(&self) -> &'s CaseRow<'a> {
        self.select_for_metric(self.0[0].get_requested_metric())
    }
}

/// Selects the metric by which to compare `cells`, which are one case on several brokers. A
/// generator bottleneck understates throughput, so `Efficiency` or `ReadEfficiency` replaces it,
/// but only if `cells[0]` has a higher throughput than `cells[1]`.
fn select_primary_metric(cells: &[&CellResult]) -> Metric {
    let metric = cells[0].get_requested_metric();
    let efficiency_metric = match metric {
        Metric::Throughput => Metric::Efficiency,
        Metric::Read => Metric::ReadEfficiency,
        _ => return metric,
    };
    let is_generator_limited =
        cells.iter().any(|cell| cell.find_bottleneck(metric) == Some(Bottleneck::Generator));
    let get_rate = |cell: &CellResult| cell.estimate_metric(metric).map(|estimate| estimate.value);
    let is_faster_than_peer =
        cells.get(1).is_some_and(|peer_cell| get_rate(cells[0]) > get_rate(peer_cell));
    if is_generator_limited
        && is_faster_than_peer
        && cells[0].estimate_metric(efficiency_metric).is_some()
    {
        efficiency_metric
    } else {
        metric
    }
}

/// Benchmark results grouped for display.
pub struct ResultSummary<'a> {
    pub(super) results: &'a BenchmarkResults,
    /// The name of the broker under test, and of the broker that it is compared with, if any.
    pub(super) broker_names: Vec<&'a str>,
    /// One row for each case of the first broker.
    pub(super) rows: Vec<CaseRow<'a>>,
    /// The rows with `RowDurability::Defaults`, which reuse the cells of `rows`.
    default_rows: Vec<CaseRow<'a>>,
}

pub(super) fn compute_mean(
    runs: &[&RunResult],
    get_value: impl Fn(&RunResult) -> Option<f64>,
) -> Option<f64> {
    Estimate::from_mean(&runs.iter().filter_map(|run| get_value(run)).collect::<Vec<_>>())
        .map(|mean| mean.value)
}

/// Returns the display name of the broker with the key `broker_name`.
pub(crate) fn get_display_name(broker_name: &str) -> &str {
    if broker_name == "kafka" { "Kafka" } else { broker_name }
}

impl<'a> ResultSummary<'a> {
    /// Pairs each cell of the first broker in `results` with the second broker's cell of the same
    /// case, if there is one.
    pub fn new(results: &'a BenchmarkResults) -> Self {
        // Two external clusters can differ in `tls`.
        let build_case_key = |cell: &CellResult, durability| {
            let tls = cell.case.tls && !cell.cores.broker.is_empty();
            let case = BenchmarkCase {
                uringlog_settings: Default::default(),
                durability,
                tls,
                ..cell.case.clone()
            };
            (case.name.clone(), case.list_settings())
        };
        let first_broker_name = results.cells.first().map_or("uringlog", |cell| &cell.broker);
        let (candidate_cells, peer_cells): (Vec<_>, Vec<_>) =
            results.cells.iter().partition(|cell| cell.broker == first_broker_name);
        let broker_names = [first_broker_name]
            .into_iter()
            .chain(peer_cells.first().map(|cell| &*cell.broker))
            .collect();
        let peer_cells: HashMap<_, _> = peer_cells
            .into_iter()
            .map(|cell| (build_case_key(cell, cell.case.durability), cell))
            .collect();
        let cases = Vec::from_iter(candidate_cells.iter().map(|cell| &cell.case));
        let label_pairs = build_labels(&cases, &["durability", "layout"])
            .into_iter()
            .zip(build_labels(&cases, &[]));
        let mut summary =
            Self { results, broker_names, rows: Vec::new(), default_rows: Vec::new() };
        for (cell, (label, full_label)) in candidate_cells.into_iter().zip(label_pairs) {
            let build_row = |peer_durability, durability| {
                let peer_cell = peer_cells.get(&build_case_key(cell, peer_durability)).copied();
                let cells = Vec::from_iter([cell].into_iter().chain(peer_cell));
                let metric = select_primary_metric(&cells);
                CaseRow {
                    label: label.clone(),
                    full_label: full_label.clone(),
                    metric,
                    cells,
                    durability,
                }
            };
            let durability = cell.case.durability;
            summary.rows.push(build_row(durability, RowDurability::Equal(durability)));
            if durability == Durability::Synced
                && cell.case.iter_cells().any(|cell| cell.producer.acks == Acks::All)
            {
                let row = build_row(Durability::PageCache, RowDurability::Defaults);
                summary.default_rows.extend((row.cells.len() > 1).then_some(row));
            }
        }
        summary
    }

    /// Returns the display name of the first or second broker, or an empty string if there is none.
    pub(super) fn get_broker_name(&self, broker_index: usize) -> &str {
        self.broker_names.get(broker_index).map_or("", |broker_name| get_display_name(broker_name))
    }

    /// Groups the rows by workload, and then by durability with `RowDurability::Defaults` first.
    pub(super) fn group_workloads(&self) -> Vec<Vec<LayoutRows<'_, 'a>>> {
        let mut workload_indexes = HashMap::new();
        for row in &self.rows {
            let next_index = workload_indexes.len();
            workload_indexes.entry(&row.label).or_insert(next_index);
        }
        let mut workloads =
            Vec::from_iter(workload_indexes.iter().map(|_| Vec::<LayoutRows<'_, 'a>>::new()));
        for row in self.default_rows.iter().chain(&self.rows) {
            let workload = &mut workloads[workload_indexes[&row.label]];
            // Without a second broker, no layout is preferred, so each has its own entry.
            let is_same_comparison = |rows: &&mut LayoutRows<'_, 'a>| {
                row.cells.len() > 1 && rows.0[0].durability == row.durability
            };
            match workload.iter_mut().find(is_same_comparison) {
                Some(rows) => rows.0.push(row),
                None => workload.push(LayoutRows(vec![row])),
            }
        }
        workloads
    }

    /// Selects, for each workload and durability, the core layout most favourable to the second
    /// broker.
    pub(super) fn select_headline_rows(&self) -> Vec<&CaseRow<'a>> {
        self.group_workloads().iter().flatten().map(LayoutRows::select_primary).collect()
    }

    /// Returns whether any comparison was selected from more than one core layout.
    pub(super) fn has_several_layouts(&self) -> bool {
        self.group_workloads().iter().flatten().any(|rows| rows.0.len() > 1)
    }

    /// Iterates over every cell, with its row.
    pub(super) fn iter_cells(&self) -> impl Iterator<Item = (&CaseRow<'a>, &'a CellResult)> {
        self.rows.iter().flat_map(|row| row.cells.iter().map(move |cell| (row, *cell)))
    }
}
