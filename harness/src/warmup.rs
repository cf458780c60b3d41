//! Warms up Kafka and the Java client before measurement, so that JIT compilation penalizes neither.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use uringlog_bench::{
    BenchmarkRunner, CellConfig, Error, LoadSpec, ProgressListener, Rate, ReadMode,
};

use crate::{CellResult, Durability};

/// The warm-up ends after this number of consecutive runs at no more than [`IMPROVEMENT_FACTOR`]
/// times the highest earlier rate.
const PLATEAU_RUN_COUNT: usize = 2;
const IMPROVEMENT_FACTOR: f64 = 1.05;
const WARMUP_RUNS_MAX: usize = 20;
const WARMUP_RUN_DURATION: Duration = Duration::from_millis(750);
/// The duration of a run through a client library, whose clients take a second to start and close.
const DRIVER_WARMUP_RUN_DURATION: Duration = Duration::from_secs(2);
/// Bounds the records that a client library must still send after a warm-up run's window.
const DRIVER_WARMUP_BUFFER_BYTES: usize = 1 << 20;
const WARMUP_COMMIT_INTERVAL_MS: u64 = 20;
/// The JVMs are warm once their JIT compilers use fewer cores than this for `JIT_SAMPLE_INTERVAL`.
const IDLE_JIT_CPU: f64 = 0.12;
const JIT_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// The longest time to wait for idle JIT compilers in one workload, per broker node.
const JIT_TIMEOUT: Duration = Duration::from_secs(45);

/// Calls `measure_rate` until `PLATEAU_RUN_COUNT` consecutive rates are at most
/// `IMPROVEMENT_FACTOR` times the highest earlier rate, or `max_run_count` calls are made.
pub(crate) fn run_until_plateau(
    max_run_count: usize,
    mut measure_rate: impl FnMut() -> Result<f64, Error>,
) -> Result<(), Error> {
    let mut max_rate = 0.0;
    let mut plateau_count = 0;
    for _ in 0..max_run_count {
        let measured_rate = measure_rate()?;
        plateau_count =
            if measured_rate > max_rate * IMPROVEMENT_FACTOR { 0 } else { plateau_count + 1 };
        max_rate = measured_rate.max(max_rate);
        if plateau_count == PLATEAU_RUN_COUNT {
            break;
        }
    }
    Ok(())
}

fn count_nodes(runner: &BenchmarkRunner<'_>) -> u32 {
    runner.broker.map_or(1, |broker| broker.addresses().len() as u32)
}

/// A maximum-rate load on the code paths that a cell uses.
struct WarmupLoad {
    cell: CellConfig,
    read_mode: ReadMode,
}

impl WarmupLoad {
    fn new(runner: &BenchmarkRunner<'_>, cell: &CellConfig, load: LoadSpec) -> Self {
        let run_duration = match runner.driver {
            Some(_) => DRIVER_WARMUP_RUN_DURATION,
            // JVMs on the same host compete for CPU during JIT compilation.
            None => WARMUP_RUN_DURATION * count_nodes(runner),
        };
        let mut cell = CellConfig {
            warmup: Duration::ZERO,
            duration: run_duration,
            topics: 1,
            partitions: cell.partitions.min(8),
            ..cell.clone()
        };
        cell.consumer.backlog_bytes = 0;
        cell.consumer.cold = false;
        cell.consumer.commit_interval_ms =
            cell.consumer.commit_interval_ms.map(|_| WARMUP_COMMIT_INTERVAL_MS);
        cell.producer.partition = None;
        cell.topic_config.remove("retention.bytes");
        if load.rate != Rate::Max {
            // JIT compilation depends on the request count, so a fixed-rate warm-up sets `batch_size`
            // to 1, for one record per batch.
            cell.producer.batch_size = 1;
            if runner.driver.is_some() {
                let min_buffer_bytes = 4 * cell
                    .shape
                    .record_sizes
                    .as_ref()
                    .map_or(cell.record_size, |sizes| sizes.max());
                cell.producer.buffer_memory = DRIVER_WARMUP_BUFFER_BYTES.max(min_buffer_bytes);
            }
        }
        Self { cell, read_mode: load.read_mode }
    }

    /// Returns a key that is equal for the loads that use the same code paths in one client.
    fn build_key(&self) -> String {
        let cell = &self.cell;
        let producer = &cell.producer;
        format!(
            "{:?}",
            (
                producer.acks,
                producer.compression,
                producer.batch_size < 4096,
                cell.partitions > 1,
                self.read_mode,
                cell.consumer.commit_interval_ms,
                producer.transactions.map(|transactions| transactions.kip_890)
            )
        )
    }

    /// Runs the load until its throughput plateaus.
    fn run_until_warm(
        &self,
        runner: &BenchmarkRunner<'_>,
        listener: &mut dyn ProgressListener,
    ) -> Result<(), Error> {
        let load = LoadSpec { rate: Rate::Max, read_mode: self.read_mode };
        run_until_plateau(WARMUP_RUNS_MAX, || {
            Ok(runner.run_cell(&self.cell, load, listener)?.records_per_s)
        })
    }
}

/// Ends a run's window once the JIT compilers are idle.
struct JitMonitor<'a> {
    runner: &'a BenchmarkRunner<'a>,
    listener: &'a mut dyn ProgressListener,
    /// The start of the current sample, and the JIT CPU time at that start.
    sample_start: Option<(Instant, Duration)>,
}

impl ProgressListener for JitMonitor<'_> {
    fn should_continue(&mut self, _: f64) -> bool {
        self.listener.should_continue(0.0)
    }

    fn should_end_window(&mut self) -> bool {
        if self
            .sample_start
            .is_some_and(|(start_time, _)| start_time.elapsed() < JIT_SAMPLE_INTERVAL)
        {
            return false;
        }
        let cpu_time = self.runner.read_jit_cpu_time();
        self.sample_start.replace((Instant::now(), cpu_time)).is_some_and(
            |(start_time, start_cpu_time)| {
                cpu_time.saturating_sub(start_cpu_time).div_duration_f64(start_time.elapsed())
                    < IDLE_JIT_CPU
            },
        )
    }

    fn set_active_topics(&mut self, topic_pattern: Option<&str>) {
        self.listener.set_active_topics(topic_pattern);
    }

    fn report_warning(&mut self, message: &str) {
        self.listener.report_warning(message);
    }
}

/// Runs `loads`, without a backlog, until the JIT compilers of the broker and the driver are idle.
fn run_until_jit_is_idle(
    runner: &BenchmarkRunner<'_>,
    loads: &[(CellConfig, LoadSpec)],
    listener: &mut dyn ProgressListener,
) -> Result<(), Error> {
    let cells = Vec::from_iter(loads.iter().map(|(cell, _)| {
        let duration = JIT_TIMEOUT * count_nodes(runner);
        let mut cell = CellConfig { warmup: Duration::ZERO, duration, ..cell.clone() };
        cell.consumer.backlog_bytes = 0;
        cell
    }));
    let loads = Vec::from_iter(cells.iter().zip(loads).map(|(cell, (_, load))| (cell, *load)));
    runner
        .run_concurrent_loads(&loads, &mut JitMonitor { runner, listener, sample_start: None })?;
    Ok(())
}

/// The keys of the completed warm-ups of each JVM in a run. `None` means that the broker or the
/// client is not a JVM.
pub(crate) struct WarmJvms<'a> {
    pub(crate) kafka_keys: Option<&'a mut HashSet<String>>,
    pub(crate) java_client_keys: Option<&'a mut HashSet<String>>,
}

impl WarmJvms<'_> {
    /// Records a warm-up's keys, and returns whether either JVM lacked its key.
    fn insert_keys(&mut self, kafka_key: String, java_client_key: String) -> bool {
        let is_kafka_cold = self.kafka_keys.as_mut().is_some_and(|keys| keys.insert(kafka_key));
        let is_client_cold =
            self.java_client_keys.as_mut().is_some_and(|keys| keys.insert(java_client_key));
        is_kafka_cold || is_client_cold
    }

    /// Performs the warm-ups that `loads` of `cell_result` still need.
    ///
    /// A maximum-rate load first raises the invocation counts. It leaves little CPU for the JIT
    /// compilers, so with a client library, a fixed-rate workload then runs until they are idle.
    pub(crate) fn warm_up(
        &mut self,
        runner: &BenchmarkRunner<'_>,
        cell_result: &CellResult,
        loads: &[(CellConfig, LoadSpec)],
        listener: &mut dyn ProgressListener,
    ) -> Result<(), Error> {
        let case = &cell_result.case;
        let is_synced = case.durability == Durability::Synced;
        let waits_for_jit = runner.driver.is_some()
            && case.search.is_none()
            && loads.iter().all(|(_, load)| load.rate != Rate::Max);
        for (cell, load) in loads {
            let warmup_load = WarmupLoad::new(runner, cell, *load);
            let load_key = if waits_for_jit { String::new() } else { warmup_load.build_key() };
            let kafka_key = format!("{load_key} {}", is_synced && !waits_for_jit);
            if self.insert_keys(kafka_key, load_key) {
                warmup_load.run_until_warm(runner, listener)?;
            }
        }
        let workload_key = format!("{:?}", (case.client, Vec::from_iter(case.iter_cells())));
        let java_client_key = format!("{workload_key} {}", cell_result.broker);
        // All workloads share Kafka's flush path, so only the first synced one needs a warm-up for it.
        let is_flush_cold = waits_for_jit
            && is_synced
            && self.kafka_keys.as_mut().is_some_and(|keys| keys.insert("flush".into()));
        if waits_for_jit && (self.insert_keys(workload_key, java_client_key) || is_flush_cold) {
            run_until_jit_is_idle(runner, loads, listener)?;
        }
        Ok(())
    }
}
