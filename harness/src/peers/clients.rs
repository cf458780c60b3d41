//! Installs Kafka and librdkafka, and builds and starts the drivers of the client libraries.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use uringlog_bench::{ClientLibrary, DriverProcess};

const INSTALL_SCRIPT: &str = include_str!("../../peers/install");
const MAVEN_PROJECT: &str = include_str!("../../peers/pom.xml");
const LIBRDKAFKA_DRIVER_SOURCE: &str = include_str!("../../peers/driver.c");

/// A third-party package that benchmarks use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PeerPackage {
    /// Apache Kafka's broker and Java client; requires JDK 25 and Maven 3.10
    Kafka,
    /// librdkafka, built from source; requires cargo, CMake and a C++ compiler
    Librdkafka,
}

impl PeerPackage {
    /// Returns the directory in the user's cache that holds the package.
    pub fn get_default_directory(self) -> PathBuf {
        let cache_directory = std::env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or(std::env::home_dir().map(|home| home.join(".cache")));
        cache_directory
            .unwrap_or_default()
            .join("uringlog")
            .join(crate::values::get_enum_name(&self))
    }

    /// Downloads the package into `directory`.
    pub fn install(self, directory: &Path) -> anyhow::Result<()> {
        let package_name = crate::values::get_enum_name(&self);
        let script_directory = tempfile::tempdir()?;
        let script_path = script_directory.path().join("install");
        fs::write(&script_path, INSTALL_SCRIPT)?;
        fs::write(script_directory.path().join("pom.xml"), MAVEN_PROJECT)?;
        let status =
            Command::new("bash").arg(script_path).arg(&package_name).arg(directory).status();
        let status = status.context("cannot run bash")?;
        ensure!(status.success(), "the installation of {package_name} failed ({status})");
        Ok(())
    }
}

/// Runs `command`, and returns its stdout. The error includes its stderr.
pub(super) fn run_command(command: &mut Command) -> anyhow::Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// An installation of librdkafka.
#[derive(Clone, Debug)]
pub struct LibrdkafkaInstallation {
    compiler_flags: Vec<String>,
}

impl LibrdkafkaInstallation {
    /// Finds librdkafka with pkg-config: in `PKG_CONFIG_PATH`, then in the directory that `uringlog
    /// install` uses, and then among the system's libraries.
    pub fn find() -> anyhow::Result<Self> {
        let mut search_path: OsString = std::env::var_os("PKG_CONFIG_PATH").unwrap_or_default();
        search_path.push(":");
        search_path.push(PeerPackage::Librdkafka.get_default_directory().join("lib/pkgconfig"));
        let query_flags = |arguments: &[&str]| {
            let mut command = Command::new("pkg-config");
            run_command(command.env("PKG_CONFIG_PATH", &search_path).args(arguments).arg("rdkafka"))
                .context("librdkafka was not found; run `uringlog install librdkafka`")
        };
        let mut compiler_flags =
            shlex::split(&query_flags(&["--cflags", "--libs"])?).unwrap_or_default();
        // Unlike DT_RUNPATH, DT_RPATH takes precedence over LD_LIBRARY_PATH.
        compiler_flags.push(format!(
            "-Wl,--disable-new-dtags,-rpath,{}",
            query_flags(&["--variable=libdir"])?.trim()
        ));
        Ok(Self { compiler_flags })
    }

    /// Compiles the driver, and starts it on `cores`.
    pub(crate) fn start_driver(&self, cores: &[usize]) -> anyhow::Result<DriverProcess> {
        let directory = tempfile::tempdir()?;
        let source_path = directory.path().join("driver.c");
        let program_path = directory.path().join("driver");
        fs::write(&source_path, LIBRDKAFKA_DRIVER_SOURCE)?;
        run_command(
            Command::new("cc")
                .args(["-std=gnu23", "-O2", "-pthread", "-o"])
                .args([&program_path, &source_path])
                .args(&self.compiler_flags),
        )?;
        Ok(DriverProcess::start(
            ClientLibrary::Librdkafka,
            Command::new(program_path),
            directory,
            cores,
        )?)
    }
}
