//! A benchmark run whose producer is an external program. Throughput is measured from the increase
//! in the end offsets, and records are not consumed.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use uringlog_storage::raw::Clock;

use crate::local::ChildProcess;
use crate::meter::UsageMeter;
use crate::results::RunMeasurements;
use crate::run::PreparedLoad;
use crate::run_coordinator::LIMIT_BEFORE_WINDOW_MESSAGE;
use crate::runner::MONITOR_INTERVAL;
use crate::stats::WorkerStats;
use crate::timeline::to_nanos;
use crate::{BenchmarkRunner, CellConfig, Error, LoadSpec, ProgressListener, RunResult};

impl BenchmarkRunner<'_> {
    /// Performs one run of `cell` with an external producer process. `build_command` receives the
    /// topic name, and must return a command that produces until it is killed.
    pub fn run_external_producer(
        &self,
        cell: &CellConfig,
        load: LoadSpec,
        build_command: impl FnOnce(&str) -> Command,
        listener: &mut dyn ProgressListener,
    ) -> Result<RunResult, Error> {
        self.run_with_temporary_topics(&[(cell, load)], listener, |_, loads, listener| {
            let PreparedLoad { topics, routes, .. } = &loads[0];
            let memory_reserve = self.allocate_memory_reserve()?;
            let start_time = Instant::now();
            let started_unix_ms = Clock::default().now().unix_ms;
            let mut command = build_command(&topics.topic_names[0]);
            let producer_process = ChildProcess::spawn(
                command.stdout(Stdio::null()).stderr(Stdio::null()),
                &self.cores,
            )?;
            let fetch_record_count = || {
                Ok::<_, Error>(
                    self.cluster_admin
                        .fetch_end_offsets(&topics.topic_names, routes)?
                        .iter()
                        .sum::<i64>() as u64,
                )
            };
            let mut monitor_run_until = |end_time: Duration| {
                while let Some(remaining_time) = end_time.checked_sub(start_time.elapsed()) {
                    std::thread::sleep(remaining_time.min(MONITOR_INTERVAL));
                    producer_process.check_process_running("the producer")?;
                    let written_bytes = match self.broker {
                        Some(broker) => broker.measure_stored_bytes(&topics.name_prefix)?,
                        None => fetch_record_count()? * cell.record_size as u64,
                    };
                    memory_reserve.iter().try_for_each(|memory_reserve| {
                        memory_reserve.release_pages(written_bytes)
                    })?;
                    if self.is_disk_limit_reached(
                        [cell].into_iter(),
                        &topics.name_prefix,
                        written_bytes,
                    ) || cell
                        .volume_bytes
                        .is_some_and(|volume_bytes| written_bytes >= volume_bytes)
                    {
                        return Ok(false);
                    }
                    let progress_fraction =
                        start_time.elapsed().div_duration_f64(cell.warmup + cell.duration);
                    listener
                        .should_continue(progress_fraction.min(1.0))
                        .then_some(())
                        .ok_or(Error::Interrupted)?;
                }
                Ok::<_, Error>(true)
            };
            if !monitor_run_until(cell.warmup)? {
                return Err(Error::InvalidSettings(LIMIT_BEFORE_WINDOW_MESSAGE.into()));
            }
            let start_record_count = fetch_record_count()?;
            let usage_meter = UsageMeter::start(vec![producer_process.pid()], self.broker)?;
            let is_window_truncated = !monitor_run_until(start_time.elapsed() + cell.duration)?;
            let end_record_count = fetch_record_count()?;
            let usage = usage_meter.stop()?;
            let mut stats = WorkerStats {
                window_record_count: end_record_count - start_record_count,
                batch_bytes: end_record_count * cell.record_size as u64,
                ..WorkerStats::default()
            };
            stats.window_batch_bytes = (stats.window_record_count * cell.record_size as u64) as f64;
            let measurements = RunMeasurements {
                start_time_unix_ms: started_unix_ms,
                window_ns: to_nanos(cell.warmup)
                    ..to_nanos(cell.warmup + Duration::from_secs_f64(usage.elapsed_s)),
                is_window_truncated,
                usage,
                thread_counts: self.compute_thread_counts([cell].into_iter(), self.cores.len()),
                catch_up_read: None,
                stalls_ns: None,
                is_busy_polling: false,
            };
            Ok(RunResult::new(cell, load, stats, &measurements))
        })
    }
}
