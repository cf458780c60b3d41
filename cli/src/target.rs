//! The code that `bench` and `suite` share: selecting the target broker, and running a
//! `BenchmarkSession`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use uringlog_bench::{FileSystemInfo, HostInfo, create_scratch_directory};
use uringlog_config::{CoreList, parse_size, sanitize_text};
use uringlog_harness::report::{self, ResultSummary};
use uringlog_harness::values::parse_broker_setting;
use uringlog_harness::{BenchmarkResults, BenchmarkSession, BrokerUnderTest, CorePlacement};
use uringlog_io::Backend;
use uringlog_storage::raw::Clock;

use crate::external_clusters::{EXTERNAL_GROUP, ExternalClusterArguments};
use crate::process;
use crate::progress::ProgressReporter;

#[derive(clap::Args)]
#[command(next_help_heading = "Target")]
pub(crate) struct TargetArguments {
    /// Parent of the broker's scratch directory [default: the current directory, or /var/tmp]
    #[arg(long, value_name = "DIR", conflicts_with = EXTERNAL_GROUP)]
    data_dir: Option<PathBuf>,
    /// CPU cores for the broker [default: the first half of the allowed cores]
    #[arg(long, value_name = "LIST", conflicts_with = EXTERNAL_GROUP)]
    broker_cores: Option<CoreList>,
    /// A uringlog broker setting. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_broker_setting, conflicts_with = EXTERNAL_GROUP)]
    pub(crate) set: Vec<(String, String)>,
    /// CPU cores for the generator [default: the cores that the broker does not use]
    #[arg(long, value_name = "LIST")]
    generator_cores: Option<CoreList>,
    /// Stop a run once it has written this many bytes [default: half the free disk space, or no
    /// limit for an external cluster]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_disk: Option<u64>,
    #[command(flatten)]
    external: ExternalClusterArguments,
}

impl TargetArguments {
    /// Creates a `BenchmarkSession` named `session_name`, with no benchmark cells.
    pub(crate) fn create_session(&self, session_name: &str) -> anyhow::Result<BenchmarkSession> {
        process::raise_open_file_limit()?;
        let mut brokers = Vec::from_iter(
            self.external.list_clusters()?.into_iter().map(BrokerUnderTest::ExternalCluster),
        );
        let mut file_system = None;
        if brokers.is_empty() {
            let scratch_directory = create_scratch_directory(self.data_dir.as_deref())?;
            file_system = Some(FileSystemInfo::from_path(scratch_directory.path())?);
            brokers.push(BrokerUnderTest::Uringlog(std::env::current_exe()?));
        }
        let get_core_numbers =
            |core_list: &Option<CoreList>| core_list.clone().map(|cores| cores.0);
        Ok(BenchmarkSession {
            brokers,
            kafka_installation: None,
            librdkafka_installation: None,
            core_placement: CorePlacement {
                broker_cores: get_core_numbers(&self.broker_cores),
                generator_cores: get_core_numbers(&self.generator_cores),
            },
            data_directory: self.data_dir.clone(),
            disk_bytes_max: self
                .max_disk
                .or(file_system.as_ref().map(|file_system_info| file_system_info.free_bytes / 2))
                .unwrap_or(u64::MAX),
            measures_baselines: false,
            is_prefault_time_limited: false,
            shared_schedule: None,
            output_directory: None,
            results: BenchmarkResults {
                version: env!("CARGO_PKG_VERSION").into(),
                commit: option_env!("URINGLOG_COMMIT").map(String::from),
                optimized: !cfg!(debug_assertions),
                arguments: std::env::args_os()
                    .skip(1)
                    .map(|argument| argument.to_string_lossy().into())
                    .collect(),
                suite: session_name.into(),
                description: String::new(),
                started_unix_ms: Clock::default().now().unix_ms,
                generator_ids: vec![fastrand::u32(..)],
                complete: false,
                host: HostInfo::detect()?,
                other_hosts: Vec::new(),
                file_system,
                generator_backend: Backend::detect().0.to_string(),
                brokers: Default::default(),
                clients: Default::default(),
                baselines: Vec::new(),
                sustained_write_mb_per_s: Vec::new(),
                cells: Vec::new(),
            },
        })
    }
}

/// Records each external cluster in `session.results.brokers`, and returns the lowest node count.
/// Returns 1 if there is no external cluster.
pub(crate) fn register_external_clusters(session: &mut BenchmarkSession) -> anyhow::Result<usize> {
    let mut node_counts = Vec::new();
    for broker in &session.brokers {
        if let (BrokerUnderTest::ExternalCluster(cluster), Some(cell_result)) =
            (broker, session.results.cells.first())
        {
            let cell = &cell_result.case.cell;
            let (broker_info, node_count) =
                cluster.describe_cluster(&cell.client_id, cell.producer.request_timeout)?;
            session.results.brokers.insert(cluster.label.clone(), broker_info);
            node_counts.push(node_count);
        }
    }
    Ok(node_counts.into_iter().min().unwrap_or(1))
}

/// Runs `session`, calls `print_results` even if the session was interrupted, and returns the exit
/// code.
pub(crate) fn run_session(
    mut session: BenchmarkSession,
    print_results: impl FnOnce(&BenchmarkSession) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    if let Some(directory) = &session.output_directory {
        std::fs::create_dir_all(directory)
            .with_context(|| format!("cannot create directory {}", directory.display()))?;
    }
    let mut progress_reporter = ProgressReporter::new()?;
    let completion_result = session.run_cells(&mut progress_reporter);
    progress_reporter.clear_progress_bar();
    print_results(&session)?;
    if !completion_result? {
        return Ok(progress_reporter.get_exit_code());
    }
    let cells = &session.results.cells;
    let failed_cell_count = cells.iter().filter(|cell| !cell.is_error_free()).count();
    ensure!(failed_cell_count == 0, "{failed_cell_count} of {} cells failed", cells.len());
    Ok(ExitCode::SUCCESS)
}

/// Writes the record totals and the warnings of `summary`.
pub(crate) fn write_notes(output: &mut impl Write, summary: &ResultSummary<'_>) -> io::Result<()> {
    writeln!(output, "\n{}", summary.format_totals())?;
    for warning in summary.collect_warnings().iter().flat_map(|group| &group.warnings) {
        writeln!(
            output,
            "Warning: {}",
            Vec::from_iter(warning.lines().map(sanitize_text)).join("\n")
        )?;
    }
    Ok(())
}

/// Writes the report of `results` into `output_directory`, and prints its summary.
pub(crate) fn write_report(
    results: &BenchmarkResults,
    output_directory: &Path,
) -> anyhow::Result<()> {
    report::write_report(results, output_directory)?;
    let summary = ResultSummary::new(results);
    let mut output = io::stdout();
    writeln!(output, "\n{}", sanitize_text(&summary.format_conclusion()))?;
    for table in summary.build_headline_tables() {
        writeln!(output)?;
        table.write_text(&mut output)?;
    }
    let method_note = sanitize_text(&summary.format_method_note());
    if !method_note.is_empty() {
        writeln!(output, "\n{method_note}")?;
    }
    write_notes(&mut output, &summary)?;
    Ok(writeln!(output, "The report is {}", output_directory.join("report.html").display())?)
}
