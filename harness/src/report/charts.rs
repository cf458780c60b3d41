//! Selects the charts of a report and computes their data.

use uringlog_bench::RunResult;

use super::format::{format_metric_value, format_number};
use super::plot::{
    self, BarScale, ChartAxis, ChartBar, ChartLine, FIRST_POINT_SERIES_INDEX, format_si,
    format_time_tick,
};
use super::summary::{CaseRow, ResultSummary, RowDurability};
use crate::metric::merge_histograms;
use crate::{CellResult, Metric};

pub(super) struct Chart {
    /// The chart's type, used in its file name.
    pub(super) kind: &'static str,
    pub(super) svg: String,
}

const LATENCY_AXIS: ChartAxis =
    ChartAxis { title: "", is_logarithmic: true, format: format_time_tick };
const TIME_AXIS: ChartAxis = ChartAxis {
    title: "seconds from the start of the warm-up",
    is_logarithmic: false,
    format: format_si,
};
const LATENCY_SERIES_NAMES: [&str; 2] = ["ack", "end to end"];

impl ResultSummary<'_> {
    pub(super) fn render_headline_chart(&self) -> anyhow::Result<Option<Chart>> {
        // With batch-size=1, the improvement ratio measures only request overhead, so the chart
        // omits it.
        let (unbatched_rows, batched_rows): (Vec<_>, Vec<_>) = self
            .select_headline_rows()
            .into_iter()
            .partition(|row| row.case().cell.producer.batch_size == 1);
        let build_bar = |row: &&CaseRow<'_>| {
            let ratio = row.compute_ratio()?;
            let is_external = row.cells[0].cores.broker.is_empty();
            let durability_text =
                if is_external { String::new() } else { row.durability.describe() };
            Some(ChartBar {
                series_index: if ratio.value < 1.0 { 3 } else { 0 },
                estimate: ratio,
                label: format!("{}× {durability_text}", format_number(ratio.value)),
            })
        };
        let bar_groups = Vec::from_iter(
            batched_rows
                .chunk_by(|a, b| (&a.label, a.metric) == (&b.label, b.metric))
                .map(|rows| {
                    let label = format!("{} ({})", rows[0].label, rows[0].metric.title());
                    (label, Vec::from_iter(rows.iter().filter_map(build_bar)))
                })
                .filter(|(_, bars)| !bars.is_empty()),
        );
        let [candidate_name, peer_name] =
            [0, 1].map(|broker_index| self.get_broker_name(broker_index));
        let mut title = format!("{candidate_name} against {peer_name}");
        title.extend(
            self.has_several_layouts().then(|| format!(", in {peer_name}'s best core layout")),
        );
        title.extend((!unbatched_rows.is_empty()).then_some(" (batched workloads only)"));
        let unit_label = format!("improvement ratio; below 1×, {peer_name} is better");
        (!bar_groups.is_empty())
            .then(|| {
                let svg =
                    plot::render_bar_chart(&title, &unit_label, &bar_groups, BarScale::Ratio)?;
                Ok(Chart { kind: "headline", svg })
            })
            .transpose()
    }

    pub(super) fn render_baseline_chart(&self) -> anyhow::Result<Option<Chart>> {
        let build_bar_group = |row: &CaseRow<'_>| {
            let build_bar = |(series_index, cell): (usize, &&CellResult)| {
                let (fraction, _) = self.compute_baseline_fraction(cell, row.metric)?;
                Some(ChartBar {
                    series_index,
                    estimate: fraction.scale_by(100.0),
                    label: format!("{}% {}", format_number(fraction.value * 100.0), cell.broker),
                })
            };
            let (_, baseline_name) = self.compute_baseline_fraction(row.cells[0], row.metric)?;
            Some((
                format!("{} (baseline: {baseline_name})", row.full_label),
                row.cells.iter().enumerate().filter_map(build_bar).collect(),
            ))
        };
        let bar_groups: Vec<_> = self
            .select_headline_rows()
            .into_iter()
            .filter(|row| row.durability != RowDurability::Defaults)
            .filter_map(build_bar_group)
            .collect();
        let title = "Performance relative to the hardware baseline";
        let unit = "% of the hardware baseline";
        (!bar_groups.is_empty())
            .then(|| {
                Ok(Chart {
                    kind: "floors",
                    svg: plot::render_bar_chart(title, unit, &bar_groups, BarScale::Percent)?,
                })
            })
            .transpose()
    }
}

/// Renders one bar chart for each distinct primary metric in `rows`.
pub(super) fn render_group_charts(rows: &[CaseRow<'_>]) -> anyhow::Result<Vec<Chart>> {
    let mut metrics = Vec::new();
    for row in rows {
        let base_metric = match row.metric {
            Metric::Efficiency => Metric::Throughput,
            Metric::ReadEfficiency => Metric::Read,
            metric => metric,
        };
        for metric in [base_metric, row.metric] {
            metrics.extend((!metrics.contains(&metric)).then_some(metric));
        }
    }
    let render_chart = |metric: Metric| {
        let build_bar_group = |row: &CaseRow<'_>| {
            let build_bar = |(series_index, cell): (usize, &&CellResult)| {
                let estimate = cell.estimate_metric(metric)?;
                let label =
                    format!("{} {}", format_metric_value(metric, estimate.value), cell.broker);
                Some(ChartBar { series_index, estimate, label })
            };
            (row.full_label.clone(), row.cells.iter().enumerate().filter_map(build_bar).collect())
        };
        let unit = format!(
            "{}; {} is better",
            metric.title(),
            if metric.is_lower_better() { "lower" } else { "higher" }
        );
        Ok(Chart {
            kind: "bars",
            svg: plot::render_bar_chart(
                metric.title(),
                &unit,
                &rows.iter().map(build_bar_group).collect::<Vec<_>>(),
                if metric.is_latency() { BarScale::Time } else { BarScale::Linear },
            )?,
        })
    };
    metrics.into_iter().map(render_chart).collect()
}

/// Builds one line for each combination of broker and `series_names` entry.
fn build_lines(
    row: &CaseRow<'_>,
    series_names: &[&str],
    compute_points: impl Fn(&CellResult, usize) -> Vec<(f64, f64)>,
) -> Vec<ChartLine> {
    let mut lines = Vec::new();
    for (index, cell) in row.cells.iter().enumerate() {
        for (series_index, name) in series_names.iter().enumerate() {
            lines.push(ChartLine {
                series_index: index + 2 * series_index,
                name: format!("{} {name}", cell.broker),
                points: compute_points(cell, series_index),
            });
        }
    }
    lines
}

fn compute_percentile_points(cell: &CellResult, series_index: usize) -> Vec<(f64, f64)> {
    let histogram = merge_histograms(&cell.select_latency_runs(), series_index);
    let sample_count =
        histogram.compute_percentiles().map_or(0.0, |percentiles| percentiles.count as f64);
    // The x coordinate is the inverse tail probability, 1 / (1 - quantile).
    let inverse_tail_probabilities = (0..)
        .map(|step_index| 10_f64.powf(f64::from(step_index) / 12.0))
        .take_while(|inverse_tail_probability| *inverse_tail_probability <= sample_count);
    inverse_tail_probabilities
        .filter_map(|inverse_tail_probability| {
            Some((
                inverse_tail_probability,
                histogram.get_quantile_us(1.0 - 1.0 / inverse_tail_probability)?,
            ))
        })
        .collect()
}

fn format_percentile(inverse_tail_probability: &f64) -> String {
    format!("p{}", ((100.0 - 100.0 / inverse_tail_probability) * 1e6).round() / 1e6)
}

fn compute_timeline_points(
    run: Option<&&RunResult>,
    get_value: impl Fn(&uringlog_bench::IntervalStats, f64) -> Option<f64>,
) -> Vec<(f64, f64)> {
    let Some(series) = run.map(|run| &run.series) else { return Vec::new() };
    let interval_s = series.interval_ms as f64 / 1e3;
    (1..)
        .zip(&series.intervals)
        .filter_map(|(interval_number, interval)| {
            Some((f64::from(interval_number) * interval_s, get_value(interval, interval_s)?))
        })
        .collect()
}

/// Renders the load, percentile and timeline charts of `row`.
pub(super) fn render_row_charts(row: &CaseRow<'_>) -> anyhow::Result<Vec<Chart>> {
    let percentile_axis =
        ChartAxis { title: "percentile", is_logarithmic: true, format: format_percentile };
    let build_rate_axis =
        || ChartAxis { title: "records/s", is_logarithmic: false, format: format_si };
    let mut load_lines = build_lines(row, &["measured"], |cell, _| {
        let build_point =
            |run: &RunResult| Some((run.target_rate?, cell.case.search?.get_run_latency_us(run)?));
        let mut points: Vec<_> = cell.runs.iter().filter_map(build_point).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        points
    });
    if let Some(target) = row.case().search {
        let max_rate = load_lines
            .iter()
            .flat_map(|line| &line.points)
            .map(|point| point.0)
            .fold(0.0, f64::max);
        let points =
            [0.0, max_rate].map(|rate| (rate, target.max_latency.as_secs_f64() * 1e6)).into();
        load_lines.push(ChartLine { series_index: 3, name: target.to_string(), points });
    }
    let rate_lines = build_lines(row, &["written", "read"], |cell, series_index| {
        let runs = cell.select_throughput_runs();
        let run = runs
            .first()
            .filter(|run| series_index == 0 || run.read_mode == uringlog_bench::ReadMode::Tail);
        compute_timeline_points(run, |interval, interval_s| {
            Some([interval.delivered, interval.received][series_index] as f64 / interval_s)
        })
    });
    let mut p99_lines = build_lines(row, &LATENCY_SERIES_NAMES, |cell, series_index| {
        compute_timeline_points(cell.select_latency_runs().first(), |interval, _| {
            [&interval.ack, &interval.e2e][series_index].get_quantile_us(0.99)
        })
    });
    p99_lines.extend(row.cells.iter().enumerate().map(|(cell_index, cell)| ChartLine {
        series_index: FIRST_POINT_SERIES_INDEX + cell_index,
        name: format!("host stall, {}", cell.broker),
        points: compute_timeline_points(cell.select_latency_runs().first(), |interval, _| {
            Some(interval.stalled_us as f64)
        }),
    }));
    let charts = [
        ("load", "Latency against load", [build_rate_axis(), LATENCY_AXIS], load_lines),
        (
            "percentiles",
            "Latency by percentile",
            [percentile_axis, LATENCY_AXIS],
            build_lines(row, &LATENCY_SERIES_NAMES, compute_percentile_points),
        ),
        ("rate-timeline", "Rate over the first run", [TIME_AXIS, build_rate_axis()], rate_lines),
        ("latency-timeline", "p99 over the first run", [TIME_AXIS, LATENCY_AXIS], p99_lines),
    ];
    let render_chart = |(kind, title, [x_axis, y_axis], lines): (_, _, [ChartAxis; 2], _)| {
        let svg =
            plot::render_line_chart(&format!("{title}: {}", row.full_label), x_axis, y_axis, lines)
                .transpose()?;
        Some(svg.map(|svg| Chart { kind, svg }))
    };
    charts.into_iter().filter_map(render_chart).collect()
}

/// Renders latency against load for `rows`, which differ only in their fixed rate.
pub(super) fn render_load_chart(rows: &[&CaseRow<'_>]) -> anyhow::Result<Option<Chart>> {
    let curves =
        build_lines(rows[0], &["ack p99", "end-to-end p99"], |broker_cell, series_index| {
            let cells = rows
                .iter()
                .flat_map(|row| &row.cells)
                .filter(|cell| cell.broker == broker_cell.broker);
            let mut points: Vec<_> = cells
                .filter_map(|cell| {
                    Some((
                        cell.latency_rate?,
                        cell.estimate_metric([Metric::AckP99, Metric::E2eP99][series_index])?.value,
                    ))
                })
                .collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            points
        });
    let title = format!("Latency against load: {}, and the other rates", rows[0].full_label);
    let svg = plot::render_line_chart(
        &title,
        ChartAxis { title: "records/s", is_logarithmic: true, format: format_si },
        LATENCY_AXIS,
        curves,
    )?;
    Ok(svg.map(|svg| Chart { kind: "load", svg }))
}
