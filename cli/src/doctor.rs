//! `uringlog doctor`: checks the host's configuration, and measures its hardware baselines.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use uringlog_bench::{FileSystemInfo, HostInfo, create_scratch_directory};
use uringlog_harness::doctor::{self, HardwareBaselines};
use uringlog_harness::report::{ResultSummary, Table};

const MEASUREMENT_COUNT: usize = 3;

#[derive(clap::Args)]
pub(crate) struct DoctorArguments {
    /// A directory on the disk to measure [default: the current directory, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run_doctor(arguments: &DoctorArguments) -> anyhow::Result<ExitCode> {
    let parent_directory = arguments.data_dir.as_deref();
    let host_info = HostInfo::detect()?;
    let mut output = io::stdout();
    let file_system =
        FileSystemInfo::from_path(create_scratch_directory(parent_directory)?.path())?;
    let host_checks = doctor::run_host_checks(&host_info, &file_system)?;
    if !arguments.json {
        let build_row = |check: &doctor::HostCheck| {
            vec![
                check.subject.into(),
                check.observed_value.clone(),
                check.advice.unwrap_or("none").into(),
            ]
        };
        Table {
            rows: host_checks.iter().map(build_row).collect(),
            ..Table::new(&["Check", "Value", "Recommended change"])
        }
        .write_text(&mut output)?;
        writeln!(output)?;
    }
    let baselines = (0..MEASUREMENT_COUNT)
        .map(|_| HardwareBaselines::measure(parent_directory))
        .collect::<Result<Vec<_>, _>>()?;
    if arguments.json {
        writeln!(
            output,
            "{:#}",
            serde_json::json!({ "host": host_info, "file_system": file_system, "checks": host_checks, "floors": baselines })
        )?;
    } else {
        ResultSummary::build_baseline_table(&baselines).write_text(&mut output)?;
    }
    Ok(ExitCode::SUCCESS)
}
