//! The configuration, planned cells and accumulated results of one benchmark.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use uringlog_bench::ProgressListener;

use crate::{
    BenchmarkCase, BenchmarkResults, BrokerUnderTest, CellResult, CoreLayout, CorePlacement,
    KafkaInstallation, LibrdkafkaInstallation,
};

/// Receives progress notifications from a session.
pub trait SessionObserver: ProgressListener {
    /// Reports the start of the step `description`. `step_duration_s` is the step's estimated duration, and
    /// `remaining_duration_s` is the estimated duration of all remaining steps, in seconds.
    fn begin_step(&mut self, description: &str, step_duration_s: f64, remaining_duration_s: f64);

    /// Reports the current scratch directories after each change, so that a forced exit can remove
    /// them.
    fn set_scratch_directories(&mut self, _directories: Vec<PathBuf>) {}
}

/// A run schedule shared by generators on several hosts.
#[derive(Clone, Copy, Debug)]
pub struct SharedSchedule {
    /// The start time of the next run.
    pub next_start_time: SystemTime,
    /// The time between the end of one run's measurement window and the start of the next run.
    pub inter_run_delay: Duration,
}

/// The configuration and accumulated results of one benchmark.
pub struct BenchmarkSession {
    /// The brokers to measure.
    pub brokers: Vec<BrokerUnderTest>,
    /// The Kafka installation that provides the Java client and the ProducerPerformance tool.
    pub kafka_installation: Option<KafkaInstallation>,
    /// The installation of librdkafka, if a case uses it.
    pub librdkafka_installation: Option<LibrdkafkaInstallation>,
    /// The cores that the user selected for the broker and the load generator.
    pub core_placement: CorePlacement,
    /// The parent of the brokers' scratch directories.
    pub data_directory: Option<PathBuf>,
    /// The maximum disk space that one run may use.
    pub disk_bytes_max: u64,
    /// Whether to measure hardware baselines and broker startup.
    pub measures_baselines: bool,
    /// Whether to limit memory prefaulting before a run to half of the run's duration.
    pub is_prefault_time_limited: bool,
    /// The schedule shared with generators on other hosts, if any.
    pub shared_schedule: Option<SharedSchedule>,
    /// The directory in which intermediate and final results are saved.
    pub output_directory: Option<PathBuf>,
    /// The results of the completed runs.
    pub results: BenchmarkResults,
}

impl BenchmarkSession {
    pub(crate) fn find_broker(&self, broker_name: &str) -> &BrokerUnderTest {
        self.brokers
            .iter()
            .find(|broker_under_test| broker_under_test.name() == broker_name)
            .expect("every cell names one of the session's brokers")
    }

    /// Adds a cell to `results` for each distinct combination of case and broker.
    pub fn plan_cells(&mut self, cases: Vec<BenchmarkCase>) -> anyhow::Result<()> {
        let mut planned_cells = HashSet::new();
        for case in cases {
            for broker_under_test in &self.brokers {
                let mut cell = CellResult::new(
                    broker_under_test.name(),
                    broker_under_test.adapt_case(case.clone()),
                );
                cell.cores = self.core_placement.assign_cores(&cell.case, broker_under_test)?;
                if planned_cells.insert(serde_json::to_string(&(&cell.broker, &cell.case))?) {
                    self.results.cells.push(cell);
                }
            }
        }
        self.deduplicate_max_rate_runs();
        Ok(())
    }

    /// Clears `max_rate_repeats` of each cell whose workload also runs on shared cores, or at its
    /// broker's default durability. Each workload's maximum rate is then measured once per broker.
    fn deduplicate_max_rate_runs(&mut self) {
        let build_key = |broker_name: &str, case: &BenchmarkCase| {
            (broker_name.to_string(), case.name.clone(), case.list_settings())
        };
        let cell_keys: HashSet<_> =
            self.results.cells.iter().map(|cell| build_key(&cell.broker, &cell.case)).collect();
        let mut cells = std::mem::take(&mut self.results.cells);
        for CellResult { broker, case, .. } in
            cells.iter_mut().filter(|cell| cell.case.max_rate_repeats > 0)
        {
            let preferred_cases = [
                BenchmarkCase { layout: CoreLayout::Shared, ..case.clone() },
                BenchmarkCase {
                    durability: self.find_broker(broker).get_default_durability(),
                    ..case.clone()
                },
            ];
            if preferred_cases
                .iter()
                .any(|other| other != case && cell_keys.contains(&build_key(broker, other)))
            {
                case.max_rate_repeats = 0;
            }
        }
        self.results.cells = cells;
    }

    /// Adopts the completed runs in `previous_results`, and resets the cells that failed. The
    /// cells, the host and the commit must match this session's.
    pub fn resume(&mut self, mut previous_results: BenchmarkResults) -> anyhow::Result<()> {
        let list_cells = |results: &BenchmarkResults| {
            results
                .cells
                .iter()
                .map(|cell| (cell.broker.clone(), cell.case.clone()))
                .collect::<Vec<_>>()
        };
        anyhow::ensure!(
            list_cells(&previous_results) == list_cells(&self.results),
            "cannot resume: the saved results have other cells; specify the same suite and flags"
        );
        anyhow::ensure!(
            previous_results.host == self.results.host
                && previous_results.commit == self.results.commit,
            "cannot resume: the saved results come from a different host or commit"
        );
        for cell in previous_results.cells.iter_mut().filter(|cell| !cell.is_error_free()) {
            *cell = CellResult {
                cores: cell.cores.clone(),
                ..CellResult::new(&cell.broker, cell.case.clone())
            };
        }
        self.results = previous_results;
        Ok(())
    }
}
