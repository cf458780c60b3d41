//! `uringlog bench`: runs a workload given by flags, and prints throughput and latency tables.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use uringlog_bench::{LatencyPercentiles, RunResult};
use uringlog_config::{CoreList, format_exact_size};
use uringlog_harness::report::{
    ResultSummary, Table, format_host_stalls, format_number, format_time,
};
use uringlog_harness::{BenchmarkResults, CellResult, ConditionArgs, WorkloadArgs, build_labels};

use crate::target::{self, TargetArguments};

#[derive(clap::Args)]
pub(crate) struct BenchArguments {
    /// Write DIR/result.json
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadArgs,
    #[command(flatten)]
    target: TargetArguments,
}

pub(crate) fn run_bench(arguments: &BenchArguments) -> anyhow::Result<ExitCode> {
    let cells = arguments.workload.expand_cells()?;
    let conditions = ConditionArgs::with_single_repeat(&arguments.target.set);
    cells
        .iter()
        .try_for_each(|cell| cell.validate_scale().and_then(|()| cell.validate_for_generator()))?;
    let mut session = arguments.target.create_session("bench")?;
    session.output_directory = arguments.out.clone();
    session.is_prefault_time_limited = true;
    session
        .plan_cells(cells.iter().flat_map(|cell| conditions.expand_cases(cell, false)).collect())?;
    target::register_external_clusters(&mut session)?;
    target::run_session(session, |session| Ok(write_tables(&mut io::stdout(), &session.results)?))
}

fn format_throughput_row(cell: &CellResult, run: &RunResult) -> Vec<String> {
    let format_percent = |cpu_usage: f64| format!("{:.0}%", cpu_usage * 100.0);
    vec![
        cell.case.durability.to_string(),
        format_number(run.records_per_s),
        format_number(run.payload_mb_per_s),
        run.compression_ratio.map_or("-".into(), |ratio| format!("{}×", format_number(ratio))),
        run.broker_cpu.map_or("-".into(), format_percent),
        format_percent(run.generator_cpu),
        run.limited_by.name().into(),
    ]
}

fn format_latency_row(run: &RunResult) -> Vec<String> {
    let format_optional_time = |time_us: Option<f64>| time_us.map_or("-".into(), format_time);
    let mut row = vec![run.target_rate.map(format_number).unwrap_or_default()];
    for (histogram_index, latency) in
        [run.ack_latency_us, run.e2e_latency_us].into_iter().enumerate()
    {
        let adjusted_p99 = run
            .host_stalls
            .as_ref()
            .and_then(|stalls| stalls.adjusted_histograms[histogram_index].get_quantile_us(0.99));
        let times_us =
            latency.map_or([None; 5], |LatencyPercentiles { p50, p99, p999, max, .. }| {
                [Some(p50), Some(p99), adjusted_p99, Some(p999), Some(max)]
            });
        row.extend(times_us.map(format_optional_time));
    }
    row.extend(
        [run.service_time_us, run.schedule_lag_us]
            .map(|latency| format_optional_time(latency.map(|latency| latency.p99))),
    );
    row.push(format_host_stalls(&[run]));
    row
}

fn write_run_description(output: &mut impl Write, cell_result: &CellResult) -> io::Result<()> {
    let cell = &cell_result.case.cell;
    let broker_cores = cell_result.cores.broker.clone();
    let generator_cores = cell_result.cores.generator.clone();
    let broker_description = if broker_cores.is_empty() {
        String::new()
    } else {
        format!("the broker on {} and ", CoreList(broker_cores))
    };
    writeln!(
        output,
        "Each run: {:?} timed after {:?} of warm-up, with {broker_description}the generator on {}",
        cell.duration,
        cell.warmup,
        CoreList(generator_cores)
    )
}

fn write_tables(output: &mut impl Write, results: &BenchmarkResults) -> io::Result<()> {
    let summary = ResultSummary::new(results);
    for (name, value) in summary.describe_environment().iter().skip(2) {
        writeln!(output, "{name}: {value}")?;
    }
    write_run_description(output, &results.cells[0])?;

    let axis_names = ["cluster", "acks", "batch", "record", "other"];
    let create_table = |metric_columns: &str| {
        Table::new(&axis_names.into_iter().chain(metric_columns.split(',')).collect::<Vec<_>>())
    };
    let mut throughput_table =
        create_table("durability,records/s,MB/s,compression,broker CPU,generator CPU,limit");
    let mut latency_table = create_table(
        "records/s,ack p50,p99,adjusted,p99.9,max,e2e p50,p99,adjusted,p99.9,max,service p99,lag p99,host stalls",
    );
    let cases: Vec<_> = results.cells.iter().map(|cell| &cell.case).collect();
    for (result, label) in results
        .cells
        .iter()
        .zip(build_labels(&cases, &["acks", "batch-size", "record-size", "durability"]))
    {
        let cell = &result.case.cell;
        let axis_names = [
            if results.brokers.len() > 1 { result.broker.clone() } else { String::new() },
            cell.producer.acks.to_string(),
            format_exact_size(cell.producer.batch_size as u64),
            format_exact_size(cell.record_size as u64),
            label,
        ];
        throughput_table.rows.extend(
            result
                .runs
                .first()
                .map(|run| [&axis_names[..], &format_throughput_row(result, run)].concat()),
        );
        let fixed_rate_runs = result.runs.iter().filter(|run| run.target_rate.is_some());
        latency_table.rows.extend(
            fixed_rate_runs.map(|run| [&axis_names[..], &format_latency_row(run)].concat()),
        );
    }
    let is_max_rate = results
        .cells
        .iter()
        .flat_map(|cell| cell.runs.first())
        .all(|run| run.target_rate.is_none());
    let table_titles = [
        if is_max_rate { "Throughput at the maximum rate" } else { "Throughput" },
        "Latency from each record's scheduled send time, at a fixed rate; adjusted is the p99 with host stalls subtracted",
    ];
    for (title, table) in table_titles
        .into_iter()
        .zip([throughput_table, latency_table])
        .filter(|(_, table)| !table.rows.is_empty())
    {
        writeln!(output, "\n{title}")?;
        table.without_empty_columns().write_text(&mut *output)?;
    }
    target::write_notes(output, &summary)
}
