//! Renders benchmark results as a self-contained HTML page, SVG charts, Markdown and CSV.

mod baseline_tables;
mod charts;
mod cpu_comparison;
mod format;
pub(crate) mod plot;
mod prose;
mod result_tables;
mod summary;
mod table;
mod warnings;
mod workload_table;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Context;
use maud::{DOCTYPE, Html, html};
use uringlog_bench::Bottleneck;

use self::charts::Chart;
pub use self::format::{
    format_estimate, format_metric_value, format_number, format_spread, format_time,
};
pub use self::result_tables::format_host_stalls;
pub use self::summary::ResultSummary;
pub(crate) use self::summary::get_display_name;
use self::summary::{CaseRow, compute_mean};
pub use self::table::Table;
use self::table::escape_markdown;
pub use self::warnings::WarningGroup;
use crate::{BenchmarkResults, CellResult, Metric};

const STYLESHEET: &str = include_str!("style.css");

/// The rows and charts of one `[[group]]` of a suite.
struct ReportSection<'a> {
    rows: &'a [CaseRow<'a>],
    charts: Vec<Chart>,
    row_charts: Vec<Vec<Chart>>,
}

impl<'a> ReportSection<'a> {
    fn new(rows: &'a [CaseRow<'a>]) -> anyhow::Result<Self> {
        let mut rate_sweeps = BTreeMap::<_, Vec<_>>::new();
        for row in rows
            .iter()
            .filter(|row| row.case().search.is_none() && row.cells[0].latency_rate.is_some())
        {
            let non_rate_settings: Vec<_> =
                row.case().list_settings().into_iter().filter(|(key, _)| key != "rate").collect();
            rate_sweeps.entry(non_rate_settings).or_default().push(row);
        }
        let mut charts = charts::render_group_charts(rows)?;
        for rows in rate_sweeps.values().filter(|rows| rows.len() > 1) {
            charts.extend(charts::render_load_chart(rows)?);
        }
        Ok(Self {
            rows,
            charts,
            row_charts: rows.iter().map(charts::render_row_charts).collect::<Result<_, _>>()?,
        })
    }
}

fn embed_charts<'a>(charts: impl IntoIterator<Item = &'a Chart>) -> Html {
    // plotters has already escaped the text in each SVG.
    html! { @for chart in charts { figure { (Html::from_already_escaped(chart.svg.clone())) } } }
}

fn render_html_report(
    summary: &ResultSummary<'_>,
    [headline_chart, baseline_chart]: &[Option<Chart>; 2],
    sections: &[ReportSection<'_>],
) -> Html {
    let results = summary.results;
    let warning_groups = summary.collect_warnings();
    let body = html! {
        p.conclusion { (summary.format_conclusion()) }
        h2 { "Workload" }
        @if !results.description.is_empty() { p { (results.description) } }
        (summary.build_workload_table().to_html())
        h2 { "Results" }
        @for table in summary.build_headline_tables() { (table.to_html()) }
        p.note { (summary.format_method_note()) " " (summary.format_totals()) }
        (embed_charts(headline_chart))
        @if !warning_groups.is_empty() { h2 { "Warnings" } }
        @for group in &warning_groups {
            h3 { (group.title) }
            ul.warning { @for warning in &group.warnings { li { (warning) } } }
        }
        h2 { "Environment" }
        dl { @for (name, value) in summary.describe_environment() { dt { (name) } dd { (value) } } }
        @if !results.baselines.is_empty() {
            h2 { "Hardware baselines" }
            (ResultSummary::build_baseline_table(&results.baselines).to_html())
            (embed_charts(baseline_chart))
            @let startup_table = summary.build_startup_table();
            @if !startup_table.rows.is_empty() { h2 { "Startup and idle usage" } (startup_table.to_html()) }
        }
        @for section in sections {
            h2 { (section.rows[0].case().name) }
            (embed_charts(&section.charts))
            (ResultSummary::build_details_table(section.rows).to_html())
            @for (row, charts) in section.rows.iter().zip(&section.row_charts).filter(|(_, charts)| !charts.is_empty()) {
                details open[section.rows.len() <= 2 && charts.len() > 1] { summary { "Curves: " (row.full_label) } (embed_charts(charts)) }
            }
        }
    };
    render_page_template(&results.suite, body)
}

/// Wraps `body` in an HTML page that loads no external resources.
pub(crate) fn render_page_template(title: &str, body: Html) -> Html {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) " · uringlog" }
                style { (Html::from_already_escaped_const(STYLESHEET)) }
            }
            body {
                h1 { (title) }
                (body)
            }
        }
    }
}

fn render_markdown_report(
    summary: &ResultSummary<'_>,
    has_chart: bool,
    sections: &[ReportSection<'_>],
) -> String {
    let mut markdown_blocks = vec![format!("# {}\n", escape_markdown(&summary.results.suite))];
    markdown_blocks
        .push(format!("**{}**\n\n## Workload\n", escape_markdown(&summary.format_conclusion())));
    let description = &summary.results.description;
    markdown_blocks
        .extend((!description.is_empty()).then(|| format!("{}\n", escape_markdown(description))));
    markdown_blocks.push(summary.build_workload_table().to_markdown());
    markdown_blocks.push("## Results\n".into());
    markdown_blocks.extend(summary.build_headline_tables().iter().map(Table::to_markdown));
    let note_text = format!("{} {}", summary.format_method_note(), summary.format_totals());
    markdown_blocks.push(format!("{}\n", escape_markdown(note_text.trim())));
    markdown_blocks.extend(has_chart.then(|| "![The ratios](charts/headline.svg)\n".into()));
    let warning_groups = summary.collect_warnings();
    markdown_blocks.extend((!warning_groups.is_empty()).then(|| "## Warnings\n".into()));
    for WarningGroup { title, warnings } in warning_groups {
        markdown_blocks.push(format!("### {title}\n"));
        markdown_blocks.push(
            warnings.iter().map(|warning| format!("- {}\n", escape_markdown(warning))).collect(),
        );
    }
    markdown_blocks.push("## Environment\n".into());
    markdown_blocks.push(
        summary
            .describe_environment()
            .iter()
            .map(|(name, value)| {
                format!("- {}: {}\n", escape_markdown(name), escape_markdown(value))
            })
            .collect(),
    );
    if !summary.results.baselines.is_empty() {
        let tables = [
            ResultSummary::build_baseline_table(&summary.results.baselines),
            summary.build_baseline_fraction_table(),
            summary.build_startup_table(),
        ];
        markdown_blocks
            .extend(tables.iter().filter(|table| !table.rows.is_empty()).map(Table::to_markdown));
    }
    for ReportSection { rows, .. } in sections {
        markdown_blocks.push(format!(
            "## {}\n\n{}",
            escape_markdown(&rows[0].case().name),
            ResultSummary::build_details_table(rows).to_markdown()
        ));
    }
    markdown_blocks.join("\n")
}

/// Returns the `limited_by` CSV value for `bottleneck`. The CSV values are a stable format,
/// independent of `Bottleneck::name`.
fn get_csv_bottleneck_name(bottleneck: Bottleneck) -> &'static str {
    match bottleneck {
        Bottleneck::Rate => "the rate",
        Bottleneck::Generator => "generator",
        Bottleneck::Broker => "broker",
        Bottleneck::SharedCores => "shared cores",
        Bottleneck::Waiting => "waiting",
        Bottleneck::Cluster => "cluster",
    }
}

/// Builds the CSV table: one row per cell, with its settings and unformatted metrics.
fn build_csv_table(results: &BenchmarkResults) -> Table {
    type CsvColumn = (&'static str, fn(&CellResult) -> Option<f64>);
    let metric_columns: [CsvColumn; 31] = [
        ("records_per_s", |cell| Some(cell.estimate_metric(Metric::Throughput)?.value)),
        ("records_per_s_low", |cell| Some(cell.records_per_s_interval?[0])),
        ("records_per_s_high", |cell| Some(cell.records_per_s_interval?[1])),
        ("payload_mb_per_s", |cell| {
            compute_mean(&cell.select_throughput_runs(), |run| Some(run.payload_mb_per_s))
        }),
        ("wire_mb_per_s", |cell| {
            compute_mean(&cell.select_throughput_runs(), |run| Some(run.wire_mb_per_s))
        }),
        ("read_mb_per_s", |cell| Some(cell.estimate_metric(Metric::Read)?.value)),
        ("records_per_batch", |cell| {
            compute_mean(&cell.select_throughput_runs(), |run| Some(run.records_per_batch))
        }),
        ("broker_cpu", |cell| compute_mean(&cell.select_throughput_runs(), |run| run.broker_cpu)),
        ("generator_cpu", |cell| {
            compute_mean(&cell.select_throughput_runs(), |run| Some(run.generator_cpu))
        }),
        ("broker_peak_bytes", |cell| {
            Some(cell.runs.iter().filter_map(|run| run.broker_peak_bytes).max()? as f64)
        }),
        ("syncs_per_s", |cell| compute_mean(&cell.select_throughput_runs(), |run| run.syncs_per_s)),
        ("latency_rate", |cell| cell.latency_rate),
        ("ack_p50_us", |cell| Some(cell.ack_latency_us?.p50)),
        ("ack_p99_us", |cell| Some(cell.ack_latency_us?.p99)),
        ("ack_p999_us", |cell| Some(cell.ack_latency_us?.p999)),
        ("ack_max_us", |cell| Some(cell.ack_latency_us?.max)),
        ("e2e_p50_us", |cell| Some(cell.e2e_latency_us?.p50)),
        ("e2e_p99_us", |cell| Some(cell.e2e_latency_us?.p99)),
        ("e2e_p999_us", |cell| Some(cell.e2e_latency_us?.p999)),
        ("e2e_max_us", |cell| Some(cell.e2e_latency_us?.max)),
        ("sent", |cell| Some(cell.counts.sent as f64)),
        ("lost", |cell| Some(cell.counts.lost as f64)),
        ("duplicated", |cell| Some(cell.counts.duplicated as f64)),
        ("reordered", |cell| Some(cell.counts.reordered as f64)),
        ("corrupt", |cell| Some(cell.counts.corrupt as f64)),
        ("aborted_read", |cell| Some(cell.counts.aborted_read as f64)),
        ("compression_ratio", |cell| {
            compute_mean(&cell.select_throughput_runs(), |run| run.compression_ratio)
        }),
        ("sustained_mb_per_s", |cell| Some(cell.estimate_metric(Metric::Sustained)?.value)),
        ("ack_p99_stall_adjusted_us", |cell| cell.compute_stall_adjusted_latency(Metric::AckP99)),
        ("e2e_p99_stall_adjusted_us", |cell| cell.compute_stall_adjusted_latency(Metric::E2eP99)),
        ("disturbed_runs", |cell| Some(cell.disturbed_runs.len() as f64)),
    ];
    let settings: Vec<BTreeMap<_, _>> =
        results.cells.iter().map(|cell| cell.case.list_settings().into_iter().collect()).collect();
    let setting_keys: std::collections::BTreeSet<_> =
        settings.iter().flat_map(BTreeMap::keys).map(String::as_str).collect();
    let mut table = Table::new(
        &[
            &["name", "broker", "limited_by", "error"],
            &metric_columns.map(|(name, _)| name)[..],
            &Vec::from_iter(setting_keys.clone()),
        ]
        .concat(),
    );
    for (cell, settings) in results.cells.iter().zip(&settings) {
        let bottleneck =
            cell.find_bottleneck(Metric::Throughput).map_or("", get_csv_bottleneck_name);
        let mut row = vec![
            cell.case.name.clone(),
            cell.broker.clone(),
            bottleneck.into(),
            cell.error.clone().unwrap_or_default(),
        ];
        row.extend(metric_columns.map(|(_, get_value)| {
            get_value(cell).map_or(String::new(), |value| ((value * 1e3).round() / 1e3).to_string())
        }));
        row.extend(setting_keys.iter().map(|key| settings.get(*key).cloned().unwrap_or_default()));
        table.rows.push(row);
    }
    table
}

/// Writes report.html, report.md, report.csv, `charts/` and `hdr/` into `directory`.
pub fn write_report(results: &BenchmarkResults, directory: &Path) -> anyhow::Result<()> {
    let summary = ResultSummary::new(results);
    let row_groups = summary.rows.chunk_by(|a, b| a.case().name == b.case().name);
    let sections = row_groups.map(ReportSection::new).collect::<Result<Vec<_>, _>>()?;
    let summary_charts = [summary.render_headline_chart()?, summary.render_baseline_chart()?];
    let write_files = || {
        let chart_directory = directory.join("charts");
        fs::create_dir_all(&chart_directory)?;
        for Chart { kind, svg } in summary_charts.iter().flatten() {
            fs::write(chart_directory.join(format!("{kind}.svg")), svg)?;
        }
        let section_charts = sections
            .iter()
            .flat_map(|section| section.charts.iter().chain(section.row_charts.iter().flatten()));
        for (chart_number, Chart { kind, svg }) in (1..).zip(section_charts) {
            fs::write(chart_directory.join(format!("{chart_number:03}-{kind}.svg")), svg)?;
        }
        fs::write(
            directory.join("report.html"),
            render_html_report(&summary, &summary_charts, &sections).into_string(),
        )?;
        fs::write(
            directory.join("report.md"),
            render_markdown_report(&summary, summary_charts[0].is_some(), &sections),
        )?;
        build_csv_table(results).write_csv(fs::File::create(directory.join("report.csv"))?)?;
        results.write_interval_logs(&directory.join("hdr"))
    };
    write_files().with_context(|| format!("cannot write the report in {}", directory.display()))
}
