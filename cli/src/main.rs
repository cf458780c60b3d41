//! The `uringlog` command.

mod admin;
mod bench;
mod bench_groups;
mod cluster;
mod doctor;
mod dump;
mod external_clusters;
mod install;
mod plan;
mod process;
mod progress;
mod results;
mod serve;
mod suite;
mod target;
mod usage_error;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::usage_error::UsageError;

/// The global allocator, mimalloc. glibc's malloc unmaps freed buffers above `M_MMAP_THRESHOLD`, so
/// each reallocation would cause page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A thread-per-core io_uring log, served over the Kafka protocol
#[derive(Parser)]
#[command(version, max_term_width = 100)]
enum Command {
    /// Run a broker for Kafka clients
    Serve(serve::ServeArguments),
    /// Run a local cluster for testing, with three nodes by default
    Cluster(cluster::ClusterArguments),
    /// List, create, describe, alter and delete topics
    Topics(admin::topics::TopicsArguments),
    /// Describe and alter the settings of topics and brokers
    Configs(admin::configs::ConfigsArguments),
    /// List, describe and delete consumer groups, and reset their offsets
    Groups(Box<admin::groups::GroupsArguments>),
    /// List, add and delete SASL users
    Users(admin::users::UsersArguments),
    /// List, add and remove ACLs
    Acls(Box<admin::acls::AclsArguments>),
    /// List, set and delete the byte rate quotas of clients and users
    Quotas(admin::quotas::QuotasArguments),
    /// Produce each line of standard input as a record
    Produce(admin::produce::ProduceArguments),
    /// Print a topic's records, one per line
    Consume(admin::consume::ConsumeArguments),
    /// Measure throughput and latency, and verify every record
    Bench(Box<bench::BenchArguments>),
    /// Measure offset commit throughput and the time to first record with many consumer groups
    BenchGroups(Box<bench_groups::BenchGroupsArguments>),
    /// Run a built-in suite, a TOML suite or an OpenMessaging workload, optionally against Kafka
    Suite(Box<suite::SuiteArguments>),
    /// Download Apache Kafka and librdkafka, for --against kafka and for suites with stock clients
    Install(install::InstallArguments),
    /// Check this host's configuration, and measure its hardware baselines
    Doctor(doctor::DoctorArguments),
    /// Write results as an HTML page, SVG, Markdown and CSV
    Report(results::ReportArguments),
    /// Report whether each metric in B is better than in A, worse, or within noise
    Compare(results::CompareArguments),
    /// Merge the results of generators that ran concurrently
    Merge(results::MergeArguments),
    /// Estimate the hardware for a workload, or the capacity of a cluster
    Plan(Box<plan::PlanArguments>),
    /// Check a data directory for corruption, without modifying it
    Verify(verify::VerifyArguments),
    /// Repair a corrupt data directory, and save any removed bytes in .cut files
    Repair(verify::RepairArguments),
    /// Print the batches and records of a partition or a segment
    Dump(dump::DumpArguments),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut completion_script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "uringlog", &mut completion_script);
    Ok(io::stdout().write_all(&completion_script).map(|()| ExitCode::SUCCESS)?)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(arguments) => serve::run_serve(arguments),
        Command::Cluster(arguments) => cluster::run_cluster(arguments),
        Command::Topics(arguments) => admin::topics::run_topics(&arguments),
        Command::Configs(arguments) => admin::configs::run_configs(&arguments),
        Command::Groups(arguments) => admin::groups::run_groups(&arguments),
        Command::Users(arguments) => admin::users::run_users(&arguments),
        Command::Acls(arguments) => admin::acls::run_acls(&arguments),
        Command::Quotas(arguments) => admin::quotas::run_quotas(&arguments),
        Command::Produce(arguments) => admin::produce::run_produce(&arguments),
        Command::Consume(arguments) => admin::consume::run_consume(&arguments),
        Command::Completions { shell } => print_completions(shell),
        Command::BenchGroups(arguments) => bench_groups::run_bench_groups(&arguments),
        Command::Bench(arguments) => bench::run_bench(&arguments),
        Command::Suite(arguments) => suite::run_suite(&arguments),
        Command::Install(arguments) => install::run_install(&arguments),
        Command::Doctor(arguments) => doctor::run_doctor(&arguments),
        Command::Report(arguments) => results::run_report(&arguments),
        Command::Compare(arguments) => results::run_compare(&arguments),
        Command::Merge(arguments) => results::run_merge(&arguments),
        Command::Plan(arguments) => plan::run_plan(*arguments),
        Command::Verify(arguments) => verify::run_verify(&arguments),
        Command::Repair(arguments) => verify::run_repair(&arguments),
        Command::Dump(arguments) => dump::run_dump(&arguments),
    };
    result.unwrap_or_else(|error| {
        // Do not report `BrokenPipe`, which means that the reader of stdout, such as `head`, has
        // exited.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            eprintln!("error: {error:#}");
        }
        ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
    })
}
