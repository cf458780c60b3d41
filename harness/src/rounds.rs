//! Runs the cells of a benchmark in rounds of one run per cell, so that drift in host performance
//! affects all cells equally. Brokers that are not being measured are suspended.

use std::time::{Duration, Instant};

use uringlog_bench::{Error, RunResult};

use crate::doctor::HardwareBaselines;
use crate::executor::{ProcessPool, is_interruption};
use crate::run_estimate::estimate_remaining_work;
use crate::schedule::{ScheduledRun, select_next_run};
use crate::{
    BenchmarkSession, BrokerUnderTest, CellResult, CoreLayout, Durability, ProducerClient,
    SessionObserver, build_labels,
};

/// The minimum interval between saves of intermediate results.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// The maximum number of times that one run is repeated because host stalls disturbed it.
const STALL_RETRIES_MAX: usize = 2;
/// The total time for such repeats, as a fraction of the session's estimated duration.
const STALL_RETRY_BUDGET_FRACTION: f64 = 0.05;
const STALL_RETRY_BUDGET_MIN: Duration = Duration::from_secs(30);
/// The longest time for which syncs must be free of stalls after the hardware baselines.
const STABLE_SYNC_DURATION_MAX: Duration = Duration::from_secs(5);

/// The state that persists across the runs of a session.
struct RoundState {
    pool: ProcessPool,
    /// The label of each cell.
    labels: Vec<String>,
    /// The remaining time for repeating disturbed runs.
    stall_retry_budget: Duration,
    last_save_time: Instant,
}

impl BenchmarkSession {
    /// Groups cell indexes into stages whose runs are interleaved. Each stage has only one Kafka
    /// configuration, because each Kafka JVM has a 2 GiB heap.
    fn group_cells_into_stages(&self) -> Vec<Vec<usize>> {
        let cells = &self.results.cells;
        let has_kafka = self
            .brokers
            .iter()
            .any(|broker_under_test| matches!(broker_under_test, BrokerUnderTest::Kafka(_)));
        let mut stages = Vec::<Vec<usize>>::new();
        for (cell_index, cell) in cells.iter().enumerate() {
            match stages
                .iter_mut()
                .find(|stage| !has_kafka || cells[stage[0]].case.can_share_process(&cell.case))
            {
                Some(stage) => stage.push(cell_index),
                None => stages.push(vec![cell_index]),
            }
        }
        stages
    }

    fn estimate_remaining_duration_s(&self) -> f64 {
        let cells = self.results.cells.iter().filter(|cell| cell.error.is_none());
        cells.map(|cell| estimate_remaining_work(cell).duration_s).sum()
    }

    /// Performs all remaining runs. A failed cell records its error, and the other cells continue.
    /// Returns false if the session was interrupted.
    pub fn run_cells(&mut self, observer: &mut dyn SessionObserver) -> anyhow::Result<bool> {
        let cases = Vec::from_iter(self.results.cells.iter().map(|cell| &cell.case));
        let budget_s = self.estimate_remaining_duration_s() * STALL_RETRY_BUDGET_FRACTION;
        let mut state = RoundState {
            pool: ProcessPool::default(),
            labels: build_labels(&cases, &[]),
            stall_retry_budget: Duration::from_secs(budget_s as u64).max(STALL_RETRY_BUDGET_MIN),
            last_save_time: Instant::now(),
        };
        let result = self
            .group_cells_into_stages()
            .iter()
            .try_for_each(|stage| self.run_stage(stage, &mut state, observer));
        drop(state);
        observer.set_scratch_directories(Vec::new());
        self.results.complete = self.results.cells.iter().all(CellResult::is_finished);
        self.save_results()?;
        match result {
            Err(error) if is_interruption(&error) => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn save_results(&self) -> anyhow::Result<()> {
        self.output_directory.as_deref().map_or(Ok(()), |directory| self.results.save(directory))
    }

    /// Returns the next run of each cell of `stage` that has runs remaining.
    fn select_round(&self, stage: &[usize]) -> Vec<(usize, ScheduledRun)> {
        let get_next_run = |cell_index: &usize| {
            let cell = &self.results.cells[*cell_index];
            Some((
                *cell_index,
                select_next_run(&cell.case, &cell.runs).filter(|_| cell.error.is_none())?,
            ))
        };
        stage.iter().filter_map(get_next_run).collect()
    }

    fn run_stage(
        &mut self,
        stage: &[usize],
        state: &mut RoundState,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<()> {
        // Warm up all code paths first, since a new path can deoptimize compiled code. Cells on shared
        // cores go first, so that each JVM starts and compiles with all cores.
        let mut warmup_runs = self.select_round(stage);
        warmup_runs.sort_by_key(|(cell_index, _)| {
            self.results.cells[*cell_index].case.layout != CoreLayout::Shared
        });
        for (cell_index, scheduled_run) in warmup_runs {
            let CellResult { broker, case, error, .. } = &self.results.cells[cell_index];
            let has_jvm = matches!(self.find_broker(broker), BrokerUnderTest::Kafka(_))
                || case.client == ProducerClient::Java;
            if has_jvm && case.outage.is_none() && error.is_none() {
                let description = format!("{broker}: warming up for {}", state.labels[cell_index]);
                observer.begin_step(&description, 0.0, self.estimate_remaining_duration_s());
                if let Err(error) =
                    self.execute_run(cell_index, scheduled_run, true, &mut state.pool, observer)
                {
                    self.record_failure(cell_index, error)?;
                }
            }
        }
        for round_index in 0.. {
            let scheduled_runs = self.select_round(stage);
            if scheduled_runs.is_empty() {
                break;
            }
            if self.measures_baselines && round_index < 3 {
                self.measure_baselines(stage, observer)?;
            }
            for (cell_index, scheduled_run) in scheduled_runs {
                if self.results.cells[cell_index].error.is_none()
                    && let Err(error) =
                        self.run_until_undisturbed(cell_index, scheduled_run, state, observer)
                {
                    self.record_failure(cell_index, error)?;
                }
                self.results.cells[cell_index].update_aggregates();
                if state.last_save_time.elapsed() >= SAVE_INTERVAL {
                    self.save_results()?;
                    state.last_save_time = Instant::now();
                }
            }
        }
        state.pool.stop_brokers();
        Ok(())
    }

    /// Adds one sample to `baselines`. If a cell of `stage` syncs, then waits until sync latency is stable.
    fn measure_baselines(
        &mut self,
        stage: &[usize],
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<()> {
        observer.begin_step("hardware baselines", 0.0, self.estimate_remaining_duration_s());
        let baselines = HardwareBaselines::measure(self.data_directory.as_deref())?;
        self.results.baselines.push(baselines);
        let cases = stage.iter().map(|cell_index| &self.results.cells[*cell_index].case);
        let window_duration_max = cases
            .filter(|case| case.durability == Durability::Synced)
            .map(|case| case.cell.duration)
            .max();
        window_duration_max.map_or(Ok(()), |window_duration| {
            baselines.wait_for_stable_syncs(
                self.data_directory.as_deref(),
                window_duration.min(STABLE_SYNC_DURATION_MAX),
                || observer.should_continue(0.0).then_some(()).ok_or(Error::Interrupted),
            )
        })
    }

    /// Adds one run to the cell at `cell_index`. A run that host stalls disturbed is kept in
    /// `disturbed_runs` and repeated, within `STALL_RETRIES_MAX` and `stall_retry_budget`.
    fn run_until_undisturbed(
        &mut self,
        cell_index: usize,
        scheduled_run: ScheduledRun,
        state: &mut RoundState,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<()> {
        let cell = &self.results.cells[cell_index];
        let remaining_work = estimate_remaining_work(cell);
        observer.begin_step(
            &format!("{}: {}", cell.broker, state.labels[cell_index]),
            remaining_work.duration_s / remaining_work.run_count as f64,
            self.estimate_remaining_duration_s(),
        );
        let is_repeatable = self.shared_schedule.is_none() && cell.case.outage.is_none();
        for retry_count in 0.. {
            let start_time = Instant::now();
            let run =
                self.execute_run(cell_index, scheduled_run, false, &mut state.pool, observer)?;
            let run = RunResult {
                is_probe: scheduled_run.is_probe,
                ..run.expect("the run is not a warm-up")
            };
            let should_repeat = is_repeatable
                && retry_count < STALL_RETRIES_MAX
                && run.is_p99_dominated_by_stalls()
                && run.is_error_free();
            let cell = &mut self.results.cells[cell_index];
            match state
                .stall_retry_budget
                .checked_sub(start_time.elapsed())
                .filter(|_| should_repeat)
            {
                Some(remaining_budget) => {
                    state.stall_retry_budget = remaining_budget;
                    cell.disturbed_runs.push(run);
                }
                None => {
                    cell.runs.push(run);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Fails the cell at `cell_index`, or every unfinished cell of its cluster if that is
    /// unreachable. Returns `error` if the session cannot continue.
    fn record_failure(&mut self, cell_index: usize, error: anyhow::Error) -> anyhow::Result<()> {
        if is_interruption(&error) || self.shared_schedule.is_some() {
            return Err(error);
        }
        let is_unreachable = matches!(error.downcast_ref(), Some(Error::ClusterUnreachable(_)));
        let broker_name = self.results.cells[cell_index].broker.clone();
        for (index, cell) in self.results.cells.iter_mut().enumerate() {
            if index == cell_index
                || (is_unreachable && cell.broker == broker_name && !cell.is_finished())
            {
                cell.error.get_or_insert(format!("{error:#}"));
            }
        }
        Ok(())
    }
}
