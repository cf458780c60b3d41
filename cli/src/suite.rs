//! `uringlog suite`: lists, plans and runs benchmark suites.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use uringlog_config::{parse_duration, parse_key_value, sanitize_text};
use uringlog_harness::report::Table;
use uringlog_harness::{
    BUILT_IN_SUITES, BenchmarkCase, BenchmarkResults, BenchmarkSession, BrokerUnderTest,
    KafkaInstallation, LibrdkafkaInstallation, ProducerClient, ResourceRequirements,
    SharedSchedule, Suite, build_labels,
};

use crate::external_clusters::EXTERNAL_GROUP;
use crate::target::{self, TargetArguments};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum PeerBroker {
    Kafka,
}

/// Each flag overrides the suite key that it corresponds to. A comma-separated list is a parameter
/// sweep over its values.
#[derive(clap::Args)]
#[command(next_help_heading = "Scaling a suite")]
struct SuiteOverrides {
    /// Measurement window of each run
    #[arg(long, value_name = "TIME")]
    duration: Option<String>,
    /// Warm-up time before each measurement window
    #[arg(long, value_name = "TIME")]
    warmup: Option<String>,
    /// Number of repeats of each cell
    #[arg(long, value_name = "N")]
    repeats: Option<String>,
    /// Total rate of the producers of each load: 10000, 75MB/s or max
    #[arg(long, value_name = "RATE")]
    rate: Option<String>,
    /// Find the highest rate that meets a latency bound, such as 'p99 < 5ms'
    #[arg(long, value_name = "BOUND", conflicts_with = "rate")]
    search: Option<String>,
    /// Number of topics
    #[arg(long, value_name = "N")]
    topics: Option<String>,
    /// Partitions per topic
    #[arg(long, value_name = "N")]
    partitions: Option<String>,
    /// Producers per topic
    #[arg(long, value_name = "N")]
    producers: Option<String>,
    /// Size of the backlog that consumers must drain
    #[arg(long, value_name = "SIZE")]
    backlog: Option<String>,
    /// Replicas per partition
    #[arg(long, value_name = "N")]
    replication_factor: Option<String>,
    /// Any other suite key. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    with: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub(crate) struct SuiteArguments {
    /// A built-in suite, a TOML file or an OpenMessaging workload [default: list the built-in suites]
    #[arg(value_name = "NAME|FILE")]
    suite: Option<PathBuf>,
    /// OpenMessaging driver file with the client and topic settings
    #[arg(long, value_name = "FILE")]
    driver: Option<PathBuf>,
    /// Also start this broker, and run each cell on both
    #[arg(long, value_name = "PEER", ignore_case = true, conflicts_with = EXTERNAL_GROUP)]
    against: Option<PeerBroker>,
    /// Kafka installation directory [default: the one that `uringlog install` creates]
    #[arg(long, value_name = "DIR")]
    kafka_home: Option<PathBuf>,
    /// Print the cells and check their resource requirements, without running them
    #[arg(long)]
    dry_run: bool,
    /// Output directory for result.json and the report [default: a new directory in uringlog-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Resume the suite saved in --out, and retry its failed cells
    #[arg(long, requires = "out")]
    resume: bool,
    /// Start at this UTC time, such as 2027-03-01T12:00:00Z, to synchronize generators on several hosts
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_rfc3339_weak, requires = EXTERNAL_GROUP, conflicts_with = "resume")]
    start_at: Option<SystemTime>,
    /// Time between runs with --start-at, for verifying records and creating the next topics
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    gap: Duration,
    #[command(flatten)]
    overrides: SuiteOverrides,
    #[command(flatten)]
    target: TargetArguments,
}

fn list_suites() -> anyhow::Result<ExitCode> {
    let mut table = Table::new(&["Suite", "Measures"]);
    for (name, _) in BUILT_IN_SUITES {
        table.rows.push(vec![name.to_string(), Suite::load(Path::new(name), None)?.description]);
    }
    table.write_text(io::stdout())?;
    Ok(ExitCode::SUCCESS)
}

impl SuiteArguments {
    /// Loads the suite `suite_name` with `overrides` applied. Returns the suite, and the cases whose
    /// `broker_cores` does not exceed the allowed core count.
    fn load_suite(&self, suite_name: &Path) -> anyhow::Result<(Suite, Vec<BenchmarkCase>)> {
        let mut suite = Suite::load(suite_name, self.driver.as_deref())?;
        let overrides = &self.overrides;
        let flag_overrides = [
            ("duration", &overrides.duration),
            ("warmup", &overrides.warmup),
            ("repeats", &overrides.repeats),
            ("rate", &overrides.rate),
            ("search", &overrides.search),
            ("topics", &overrides.topics),
            ("partitions", &overrides.partitions),
            ("producers", &overrides.producers),
            ("backlog", &overrides.backlog),
            ("replication-factor", &overrides.replication_factor),
        ];
        flag_overrides
            .into_iter()
            .filter_map(|(key, value)| Some((key, value.as_ref()?)))
            .try_for_each(|(key, value)| suite.override_setting(key, value))?;
        overrides.with.iter().try_for_each(|(key, value)| suite.override_setting(key, value))?;
        self.target.set.iter().try_for_each(|(name, value)| {
            suite.override_setting(&format!("uringlog.{name}"), value)
        })?;
        let mut cases = suite.expand_cases(self.against.is_some())?;
        let core_count = uringlog_io::cores::get_allowed_cores()?.len();
        let case_count = cases.len();
        cases.retain(|case| {
            case.broker_cores
                .is_none_or(|required_core_count| usize::from(required_core_count) <= core_count)
        });
        if cases.len() < case_count {
            suite.notes.push(format!(
                "{} cells are skipped, since they need more than {core_count} cores",
                case_count - cases.len()
            ));
        }
        for cell in cases
            .iter_mut()
            .flat_map(|case| {
                case.topic_loads.iter_mut().map(|load| &mut load.cell).chain([&mut case.cell])
            })
            .filter(|_| overrides.replication_factor.is_some())
        {
            if let (Some(min_isr), Some(replication_factor)) =
                (cell.topic_config.get_mut("min.insync.replicas"), cell.replication_factor)
                && min_isr.parse().is_ok_and(|min_isr: i16| min_isr > replication_factor)
            {
                *min_isr = replication_factor.to_string();
                suite.notes.push(format!(
                    "min.insync.replicas is lowered to {replication_factor} to match --replication-factor"
                ));
            }
        }
        suite.notes.dedup();
        Ok((suite, cases))
    }

    /// Sets `session.output_directory`, and loads its saved results if `--resume` is set.
    fn select_output_directory(&self, session: &mut BenchmarkSession) -> anyhow::Result<()> {
        let build_default_directory = || {
            let name = session
                .results
                .suite
                .replace(|character: char| !character.is_ascii_alphanumeric(), "-");
            let timestamp =
                humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
            Path::new("uringlog-results").join(format!("{name:.60}-{timestamp}"))
        };
        let output_directory = self.out.clone().unwrap_or_else(build_default_directory);
        if self.resume {
            session.resume(BenchmarkResults::read(&output_directory)?)?;
        } else if !self.dry_run && output_directory.join("result.json").exists() {
            bail!(
                "{} has results already; continue with --resume, or choose another --out",
                output_directory.display()
            );
        }
        session.output_directory = Some(output_directory);
        Ok(())
    }
}

fn write_plan(output: &mut impl Write, session: &BenchmarkSession) -> io::Result<()> {
    let cells = &session.results.cells;
    let mut table = Table::new(&[
        "Cell",
        "Broker",
        "Durability",
        "acks",
        "Rate",
        "Record",
        "Batch",
        "Topics",
        "Partitions",
        "Producers",
        "Readers",
        "Runs",
    ]);
    let column_keys = [
        "durability",
        "acks",
        "rate",
        "record-size",
        "batch-size",
        "topics",
        "partitions",
        "producers",
    ];
    for (result, label) in cells
        .iter()
        .zip(build_labels(&cells.iter().map(|cell| &cell.case).collect::<Vec<_>>(), &column_keys))
    {
        let case = &result.case;
        let cell = &result.case.cell;
        let settings = result.case.list_settings();
        let get_column_value = |key: &str| match case.search.filter(|_| key == "rate") {
            Some(target) => format!("highest with {target}"),
            None => settings
                .iter()
                .find(|(name, _)| name == key)
                .map(|(_, value)| value.clone())
                .unwrap_or_default(),
        };
        let consumer_counts_text =
            format!("{} × {}", cell.consumer.fan_out, cell.consumer.consumers.unwrap_or(1));
        let [warmup, duration] = [cell.warmup, cell.duration].map(humantime::format_duration);
        let runs_text = format!(
            "{} × ({warmup} + {duration})",
            case.repeats as usize * cell.loads.len() + case.max_rate_repeats as usize
        );
        table.rows.push(
            [
                vec![label, result.broker.clone()],
                column_keys.map(get_column_value).into(),
                vec![consumer_counts_text, runs_text],
            ]
            .concat(),
        );
    }
    table.write_text(output)
}

pub(crate) fn run_suite(arguments: &SuiteArguments) -> anyhow::Result<ExitCode> {
    let Some(name) = &arguments.suite else { return list_suites() };
    let (suite, cases) = arguments.load_suite(name)?;
    let mut output = io::stdout();
    let mut session = arguments.target.create_session(&suite.name)?;
    let mut error_messages = Vec::new();
    session.results.description.clone_from(&suite.description);
    let uses_client = |client| cases.iter().any(|case| case.client == client);
    if uses_client(ProducerClient::Librdkafka) {
        match LibrdkafkaInstallation::find() {
            Ok(librdkafka) => session.librdkafka_installation = Some(librdkafka),
            Err(error) => error_messages.push(error.to_string()),
        }
    }
    if arguments.against.is_some()
        || uses_client(ProducerClient::ProducerPerformance)
        || uses_client(ProducerClient::Java)
    {
        match KafkaInstallation::find(arguments.kafka_home.as_deref()) {
            Ok(kafka) => session.kafka_installation = Some(kafka),
            Err(error) => error_messages.push(error.to_string()),
        }
    }
    session.brokers.extend(
        session
            .kafka_installation
            .clone()
            .filter(|_| arguments.against.is_some())
            .map(BrokerUnderTest::Kafka),
    );
    session.measures_baselines = session.results.file_system.is_some();
    session.shared_schedule = arguments.start_at.map(|start_time| SharedSchedule {
        next_start_time: start_time,
        inter_run_delay: arguments.gap,
    });
    session.plan_cells(cases)?;
    error_messages
        .extend(session.results.cells.is_empty().then(|| "no cell is left to run".into()));
    arguments.select_output_directory(&mut session)?;
    let node_count = target::register_external_clusters(&mut session).unwrap_or_else(|error| {
        error_messages.push(error.to_string());
        1
    });
    let requirements =
        ResourceRequirements::estimate(&session, &session.results.cells, node_count)?;
    error_messages.extend(requirements.violations);

    if arguments.dry_run {
        write_plan(&mut output, &session)?;
    }
    suite.notes.iter().try_for_each(|note| writeln!(output, "Note: {note}"))?;
    let duration = humantime::format_duration(requirements.total_duration);
    let disk_size = bytesize::ByteSize(requirements.disk_bytes);
    let name = sanitize_text(&suite.name);
    let cell_count = session.results.cells.len();
    writeln!(
        output,
        "{name}: {cell_count} cells, {} runs, about {duration}, and up to {disk_size} of disk",
        requirements.run_count
    )?;
    let reasons_text: String = error_messages.iter().map(|error| format!("\n- {error}")).collect();
    if arguments.dry_run {
        writeln!(
            output,
            "{}{reasons_text}",
            if error_messages.is_empty() { "It fits this host." } else { "It does not fit:" }
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(error_messages.is_empty(), "this run does not fit:{reasons_text}");
    target::run_session(session, |session| {
        let output_directory =
            session.output_directory.as_deref().expect("select_output_directory has set it");
        target::write_report(&session.results, output_directory)?;
        if !session.results.complete {
            writeln!(
                output,
                "To continue, run the same command with --resume --out {}",
                output_directory.display()
            )?;
        }
        Ok(())
    })
}
