//! `uringlog bench-groups`: measures offset commits and group joins with many consumer groups.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use uringlog_bench::HostInfo;
use uringlog_config::{parse_duration, parse_key_value};
use uringlog_harness::groups::GroupBenchmark;
use uringlog_harness::{BrokerUnderTest, KafkaInstallation};

use crate::external_clusters::{EXTERNAL_GROUP, ExternalClusterArguments};
use crate::progress::ProgressReporter;
use crate::suite::PeerBroker;

#[derive(clap::Args)]
pub(crate) struct BenchGroupsArguments {
    /// Number of long-lived groups, each with its own connection
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), default_value = "1000")]
    groups: u16,
    /// Number of times that each measurement is repeated
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000), default_value = "4")]
    repeats: u16,
    /// Length of each commit throughput measurement
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1s")]
    duration: Duration,
    /// Also start this broker, and interleave the measurements of both
    #[arg(long, value_name = "PEER", ignore_case = true, conflicts_with = EXTERNAL_GROUP)]
    against: Option<PeerBroker>,
    /// A uringlog broker setting. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value, conflicts_with = EXTERNAL_GROUP)]
    set: Vec<(String, String)>,
    /// Kafka installation directory [default: the one that `uringlog install` creates]
    #[arg(long, value_name = "DIR")]
    kafka_home: Option<PathBuf>,
    /// Parent of the brokers' scratch directories [default: the current directory, or /var/tmp]
    #[arg(long, value_name = "DIR", conflicts_with = EXTERNAL_GROUP)]
    data_dir: Option<PathBuf>,
    /// Output directory for groups.json and groups.md
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    external: ExternalClusterArguments,
}

pub(crate) fn run_bench_groups(arguments: &BenchGroupsArguments) -> anyhow::Result<ExitCode> {
    crate::process::raise_open_file_limit()?;
    let kafka_installation = arguments
        .against
        .map(|PeerBroker::Kafka| KafkaInstallation::find(arguments.kafka_home.as_deref()))
        .transpose()?;
    let mut brokers = Vec::from_iter(
        arguments.external.list_clusters()?.into_iter().map(BrokerUnderTest::ExternalCluster),
    );
    if brokers.is_empty() {
        brokers.push(BrokerUnderTest::Uringlog(std::env::current_exe()?));
        brokers.extend(kafka_installation.map(BrokerUnderTest::Kafka));
    }
    let benchmark = GroupBenchmark {
        uringlog_settings: arguments.set.iter().cloned().collect(),
        brokers,
        group_count: arguments.groups.into(),
        repeat_count: arguments.repeats.into(),
        measurement_duration: arguments.duration,
        data_directory: arguments.data_dir.as_deref(),
    };
    arguments.out.iter().try_for_each(|output_directory| {
        std::fs::create_dir_all(output_directory)
            .with_context(|| format!("cannot create directory {}", output_directory.display()))
    })?;
    let host_info = HostInfo::detect()?;
    let mut progress_reporter = ProgressReporter::new()?;
    let result = benchmark.run_benchmark(&mut progress_reporter);
    progress_reporter.clear_progress_bar();
    let measurements = result?;
    measurements.build_table().write_text(io::stdout())?;
    if let Some(output_directory) = &arguments.out {
        let command_arguments: Vec<_> = std::env::args_os()
            .skip(1)
            .map(|argument| argument.to_string_lossy().into_owned())
            .collect();
        let json_report = serde_json::json!({
            "commit": option_env!("URINGLOG_COMMIT"),
            "arguments": command_arguments,
            "groups": benchmark.group_count,
            "host": host_info,
            "found": measurements,
        });
        std::fs::write(output_directory.join("groups.json"), format!("{json_report:#}\n"))
            .and_then(|()| {
                std::fs::write(
                    output_directory.join("groups.md"),
                    measurements.build_table().to_markdown(),
                )
            })
            .with_context(|| {
                format!("cannot write the results to {}", output_directory.display())
            })?;
    }
    Ok(ExitCode::SUCCESS)
}
