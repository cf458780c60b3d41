//! `uringlog report`, `compare` and `merge`, which process saved benchmark results.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use uringlog_config::parse_percent;
use uringlog_harness::compare::{ChangeVerdict, ResultComparison};
use uringlog_harness::report::{Table, format_metric_value, format_spread};
use uringlog_harness::{BenchmarkResults, Estimate};

use crate::target;

#[derive(clap::Args)]
pub(crate) struct ReportArguments {
    /// A result.json file, or its directory
    results: PathBuf,
    /// Output directory [default: the directory of the results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Also write a small result.json, for version control. It has no timelines, except for a
    /// failover, and its latencies have two significant digits
    #[arg(long, requires = "out")]
    compact: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is 1 if a metric is worse or a cell failed, and 2 if A and B cannot be compared."
)]
pub(crate) struct CompareArguments {
    /// Baseline results: a result.json file, or its directory
    #[arg(value_name = "A")]
    baseline: PathBuf,
    /// Candidate results
    #[arg(value_name = "B")]
    candidate: PathBuf,
    /// The minimum change that is reported as better or worse
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value = "10%")]
    threshold: f64,
}

#[derive(clap::Args)]
pub(crate) struct MergeArguments {
    /// The results of each generator. All must have run with the same --start-at
    #[arg(num_args = 2.., required = true)]
    results: Vec<PathBuf>,
    /// Output directory for result.json and the report
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

fn create_output_directory(output_directory: &Path) -> anyhow::Result<()> {
    ensure!(
        !output_directory.join("result.json").exists(),
        "{} has results already; choose another --out",
        output_directory.display()
    );
    std::fs::create_dir_all(output_directory)
        .with_context(|| format!("cannot create directory {}", output_directory.display()))
}

pub(crate) fn run_report(arguments: &ReportArguments) -> anyhow::Result<ExitCode> {
    let results_directory = BenchmarkResults::resolve_path(&arguments.results).with_file_name("");
    let output_directory = arguments.out.as_ref().unwrap_or(&results_directory);
    let mut results = BenchmarkResults::read(&arguments.results)?;
    if arguments.compact {
        create_output_directory(output_directory)?;
        results.save_compacted(output_directory)?;
    }
    target::write_report(&results, output_directory).map(|()| ExitCode::SUCCESS)
}

pub(crate) fn run_merge(arguments: &MergeArguments) -> anyhow::Result<ExitCode> {
    let mut merged_results = BenchmarkResults::read(&arguments.results[0])?;
    for path in &arguments.results[1..] {
        merged_results
            .merge(&BenchmarkResults::read(path)?)
            .with_context(|| format!("cannot merge {}", path.display()))?;
    }
    let output_directory = &arguments.out;
    create_output_directory(output_directory)?;
    merged_results.save(output_directory)?;
    target::write_report(&merged_results, output_directory).map(|()| ExitCode::SUCCESS)
}

fn build_comparison_table(comparison: &ResultComparison) -> Table {
    let mut table = Table::new(&["Cell", "Broker", "Metric", "A", "B", "Change", "Verdict"]);
    for change in &comparison.changes {
        let format_percent = |ratio: f64| format!("{:+.0}%", (ratio - 1.0) * 100.0);
        let difference_text = change.candidate.map(|candidate| {
            let ratio = candidate.divide_by(change.baseline);
            format_percent(ratio.value)
                + &format_spread(ratio, |bounds| bounds.map(format_percent).join(".."))
        });
        let format_value = |estimate: Estimate| format_metric_value(change.metric, estimate.value);
        let [candidate_text, difference_text] =
            [change.candidate.map(format_value), difference_text]
                .map(|value_text| value_text.unwrap_or("-".into()));
        let label = change.label.clone();
        let metric_title = change.metric.title().into();
        table.rows.push(vec![
            label,
            change.broker_name.clone(),
            metric_title,
            format_value(change.baseline),
            candidate_text,
            difference_text,
            change.verdict.to_string(),
        ]);
    }
    table.without_empty_columns()
}

pub(crate) fn run_compare(arguments: &CompareArguments) -> anyhow::Result<ExitCode> {
    let comparison = match [&arguments.baseline, &arguments.candidate]
        .map(|path| BenchmarkResults::read(path))
    {
        [Ok(baseline), Ok(candidate)] => {
            ResultComparison::new(&baseline, &candidate, arguments.threshold)
        }
        [Err(error), _] | [_, Err(error)] => {
            eprintln!("error: {error:#}");
            return Ok(ExitCode::from(2));
        }
    };
    let mut output = io::stdout();
    comparison
        .differences
        .iter()
        .try_for_each(|difference_text| writeln!(output, "Note: {difference_text}"))?;
    if comparison.changes.is_empty() {
        eprintln!("error: the baseline and the candidate have no cell in common");
        return Ok(ExitCode::from(2));
    }
    build_comparison_table(&comparison).write_text(&mut output)?;
    let verdict_counts = [
        ChangeVerdict::Better,
        ChangeVerdict::Worse,
        ChangeVerdict::WithinNoise,
        ChangeVerdict::Failed,
    ]
    .map(|verdict| (comparison.count_changes(verdict), verdict));
    let verdict_summaries = verdict_counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, verdict)| format!("{count} {verdict}"));
    writeln!(output, "{}", verdict_summaries.collect::<Vec<_>>().join(", "))?;
    let regression_count = comparison.count_changes(ChangeVerdict::Worse)
        + comparison.count_changes(ChangeVerdict::Failed)
        + comparison.failed_cell_count;
    Ok(ExitCode::from(u8::from(regression_count > 0)))
}
