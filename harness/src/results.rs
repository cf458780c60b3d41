//! Reads, writes and merges result.json, which records every run with its settings and host.
//!
//! Files written by earlier releases must still load, so serialized field names do not change.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use uringlog_bench::{CellConfig, FileSystemInfo, HostInfo, StartupMetrics};

use crate::CellResult;
use crate::doctor::HardwareBaselines;

const RESULT_FILE_NAME: &str = "result.json";
/// The maximum size of a result.json that `BenchmarkResults::read` accepts.
const RESULT_FILE_BYTES_MAX: u64 = 2 << 30;
/// The maximum difference between the start times of two runs that are merged.
const START_TIME_SKEW_MAX_MS: u64 = 250;

/// The version and configuration of a benchmarked broker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BrokerInfo {
    /// The broker's version, or the address and node count of an external cluster.
    pub version: String,
    /// uringlog's I/O back end, or Kafka's JDK version and JVM flags.
    pub runtime: String,
    /// The broker settings common to all cells.
    pub settings: BTreeMap<String, String>,
    /// One entry for each measured startup.
    #[serde(rename = "starts")]
    pub startups: Vec<StartupMetrics>,
}

/// The contents of result.json.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BenchmarkResults {
    /// The uringlog version that produced the results.
    pub version: String,
    /// The git commit of the uringlog build that produced the results.
    pub commit: Option<String>,
    /// Whether a release build produced the results.
    pub optimized: bool,
    /// The command-line arguments of the benchmark.
    pub arguments: Vec<String>,
    /// The suite's name.
    pub suite: String,
    /// The suite's description.
    #[serde(default)]
    pub description: String,
    /// A random id for each load generator, used to detect results that are merged twice.
    pub generator_ids: Vec<u32>,
    /// The benchmark's start time, in milliseconds since the Unix epoch.
    pub started_unix_ms: i64,
    /// Whether all runs of all cells have completed.
    pub complete: bool,
    /// The host of the generator and of any locally started broker.
    pub host: HostInfo,
    /// The hosts of the other load generators whose results `merge` has added.
    pub other_hosts: Vec<HostInfo>,
    /// The file system that held the data of the locally started brokers.
    pub file_system: Option<FileSystemInfo>,
    /// The generator's I/O back end.
    pub generator_backend: String,
    /// The version and configuration of each benchmarked broker, keyed by broker name.
    pub brokers: BTreeMap<String, BrokerInfo>,
    /// The version of each client library that a cell used.
    #[serde(default)]
    pub clients: BTreeMap<String, String>,
    /// The hardware baselines, measured before each of the first three rounds.
    #[serde(rename = "floors")]
    pub baselines: Vec<HardwareBaselines>,
    /// For each run that wrote more than host memory, the MB/s of a raw write of the same size.
    #[serde(rename = "sustained_floors")]
    pub sustained_write_mb_per_s: Vec<f64>,
    /// One entry for each combination of case and broker.
    pub cells: Vec<CellResult>,
}

impl BenchmarkResults {
    /// Returns a warning if the mean CPU steal time of the runs is 2% or more.
    pub fn format_steal_time_warning(&self) -> Option<String> {
        let steal_percentages: Vec<_> = self
            .cells
            .iter()
            .flat_map(|cell| &cell.runs)
            .map(|run| run.steal_fraction * 100.0)
            .collect();
        let mean_percent = steal_percentages.iter().sum::<f64>() / steal_percentages.len() as f64;
        let max_percent = steal_percentages.iter().copied().fold(0.0, f64::max);
        (mean_percent >= 2.0).then(|| {
            format!(
                "CPU steal time averaged {mean_percent:.0}% and reached {max_percent:.0}% in one run, which \
                 lowers throughput and raises tail latency"
            )
        })
    }

    /// Returns `path`, or the result.json in it if `path` is a directory.
    pub fn resolve_path(path: &Path) -> PathBuf {
        if path.is_dir() { path.join(RESULT_FILE_NAME) } else { path.into() }
    }

    /// Reads the results at `path`, which is a result.json or its directory.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let path = Self::resolve_path(path);
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            file.metadata()?.len() <= RESULT_FILE_BYTES_MAX,
            "{} exceeds the 2 GiB size limit of a result.json",
            path.display()
        );
        let reader = uringlog_config::decode_stream_lossy(file);
        let results: Self = serde_json::from_reader(BufReader::new(reader))
            .with_context(|| format!("{} is not a result.json", path.display()))?;
        for cell in &results.cells {
            cell.case.iter_cells().try_for_each(CellConfig::validate).with_context(|| {
                format!(
                    "{} has invalid settings in case '{}'",
                    path.display(),
                    cell.case.name.escape_debug()
                )
            })?;
        }
        Ok(results)
    }

    /// Atomically replaces the result.json in `directory`.
    pub fn save(&self, directory: &Path) -> anyhow::Result<()> {
        self.save_with(directory, |output| serde_json::to_writer_pretty(output, self))
    }

    /// Removes the detail that [`RunResult::reduce_serialized_size`](uringlog_bench::RunResult::reduce_serialized_size) names, and
    /// saves the results in `directory` without whitespace. Only a failover keeps its timeline.
    pub fn save_compacted(&mut self, directory: &Path) -> anyhow::Result<()> {
        for cell in &mut self.cells {
            let keeps_series = cell.case.outage.is_some();
            cell.runs
                .iter_mut()
                .chain(&mut cell.disturbed_runs)
                .for_each(|run| run.reduce_serialized_size(keeps_series));
        }
        self.save_with(directory, |output| serde_json::to_writer(output, self))
    }

    fn save_with(
        &self,
        directory: &Path,
        write_json: impl FnOnce(&mut BufWriter<File>) -> serde_json::Result<()>,
    ) -> anyhow::Result<()> {
        let path = directory.join(RESULT_FILE_NAME);
        let temporary_path = directory.join("result.json.tmp");
        let write_file_atomically = || {
            let mut output = BufWriter::new(File::create(&temporary_path)?);
            write_json(&mut output)?;
            writeln!(output)?;
            output.into_inner()?.sync_data()?;
            std::fs::rename(&temporary_path, &path)
        };
        write_file_atomically().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Writes an HdrHistogram interval log for each fixed-rate run to `directory`, named `{cell
    /// index}-{run index}.hlog`.
    pub fn write_interval_logs(&self, directory: &Path) -> anyhow::Result<()> {
        std::fs::create_dir_all(directory)?;
        for (cell_index, cell) in self.cells.iter().enumerate() {
            for (run_index, run) in
                cell.runs.iter().enumerate().filter(|(_, run)| {
                    run.target_rate.is_some() && !run.series.intervals.is_empty()
                })
            {
                let mut output = BufWriter::new(File::create(
                    directory.join(format!("{cell_index}-{run_index}.hlog")),
                )?);
                run.series
                    .write_interval_log(&mut output, run.started_unix_ms)
                    .and_then(|()| output.flush())?;
            }
        }
        Ok(())
    }

    /// Merges `other`, the results of another generator that ran the same suite concurrently.
    pub fn merge(&mut self, other: &Self) -> anyhow::Result<()> {
        ensure!(
            self.file_system.is_none() && other.file_system.is_none(),
            "only runs against one --bootstrap-server can be merged"
        );
        ensure!(
            other
                .generator_ids
                .iter()
                .all(|generator_id| !self.generator_ids.contains(generator_id)),
            "the results of one generator are given twice"
        );
        self.generator_ids.extend(&other.generator_ids);
        let is_same_cell = |(cell, other_cell): (&CellResult, &CellResult)| {
            cell.broker == other_cell.broker
                && cell.case.is_equivalent(&other_cell.case)
                && cell.runs.len() == other_cell.runs.len()
        };
        ensure!(
            self.cells.len() == other.cells.len()
                && self.cells.iter().zip(&other.cells).all(is_same_cell),
            "the results have different cells or run counts; run the same suite on all hosts"
        );
        for (cell, other_cell) in self.cells.iter_mut().zip(&other.cells) {
            for (run, other_run) in cell.runs.iter_mut().zip(&other_cell.runs) {
                let skew_ms = run.started_unix_ms.abs_diff(other_run.started_unix_ms);
                ensure!(
                    skew_ms <= START_TIME_SKEW_MAX_MS,
                    "two runs started {skew_ms} ms apart; use one --start-at on all hosts"
                );
                run.merge(other_run);
            }
            cell.error = cell.error.take().or(other_cell.error.clone());
            cell.update_aggregates();
        }
        self.complete &= other.complete;
        self.other_hosts.extend([&other.host].into_iter().chain(&other.other_hosts).cloned());
        Ok(())
    }
}
