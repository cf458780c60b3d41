//! `uringlog install`: downloads the brokers and client libraries that benchmarks use.

use std::process::ExitCode;

use clap::ValueEnum;
use uringlog_harness::PeerPackage;

#[derive(clap::Args)]
pub(crate) struct InstallArguments {
    /// The packages to install [default: all]
    #[arg(value_name = "PACKAGE", ignore_case = true)]
    packages: Vec<PeerPackage>,
}

pub(crate) fn run_install(arguments: &InstallArguments) -> anyhow::Result<ExitCode> {
    let packages = match &arguments.packages[..] {
        [] => PeerPackage::value_variants(),
        packages => packages,
    };
    for package in packages {
        let directory = package.get_default_directory();
        eprintln!("Installing into {}", directory.display());
        package.install(&directory)?;
    }
    Ok(ExitCode::SUCCESS)
}
