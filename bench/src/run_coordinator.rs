//! The coordinator thread of a benchmark run, which starts and ends the measurement window,
//! enforces `log_bytes_max`, injects outages, and publishes the end offsets to the consumers.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use crate::bottleneck::ThreadCounts;
use crate::meter::{ResourceUsage, UsageMeter};
use crate::results::RunMeasurements;
use crate::runner::{BACKGROUND_REQUEST_TIMEOUT, MONITOR_INTERVAL};
use crate::stats::WorkerStats;
use crate::subscription::Subscription;
use crate::timeline::{RunTimeline, to_nanos};
use crate::worker_context::LoadState;
use crate::{BenchmarkRunner, Error, LocalBroker, MemoryReserve, ProgressListener, ReadMode};

const PHASE_END_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The timeout for the end offsets to advance while their sum is below `delivered_count`. On
/// expiry, the missing records count as lost.
const END_OFFSET_STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// The fraction of the initial consumer lag at which a backlog counts as drained.
const BACKLOG_DRAINED_FRACTION: f64 = 0.01;
const CLIENT_STARTUP_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_OUTAGE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) const LIMIT_BEFORE_WINDOW_MESSAGE: &str =
    "--volume or --max-disk was reached before the measurement window opened";

/// The number of a run's tasks that have succeeded, and the error of the first that has failed.
#[derive(Default)]
pub(crate) struct TaskOutcomes {
    success_count: AtomicUsize,
    first_error: Mutex<Option<Error>>,
}

impl TaskOutcomes {
    pub(crate) fn record_error(&self, error: Error) {
        self.first_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }

    pub(crate) fn record_outcome(&self, result: Result<WorkerStats, Error>) -> WorkerStats {
        self.success_count.fetch_add(result.is_ok().into(), SeqCst);
        result.map_err(|error| self.record_error(error)).unwrap_or_default()
    }
}

/// A `UsageMeter` for one phase of a run, which excludes the generator's busy polling from CPU
/// time.
struct PhaseMeter<'a> {
    usage_meter: UsageMeter<'a>,
    start_busy_poll_ns: u64,
}

pub(crate) struct RunCoordinator<'a, T> {
    pub(crate) runner: &'a BenchmarkRunner<'a>,
    pub(crate) timeline: &'a RunTimeline,
    pub(crate) loads: &'a [LoadState<'a>],
    /// The common prefix of the topics of all `loads`.
    pub(crate) topic_prefix: &'a str,
    pub(crate) listener: &'a mut dyn ProgressListener,
    pub(crate) task_handles: &'a [ScopedJoinHandle<'a, T>],
    pub(crate) outcomes: &'a TaskOutcomes,
    pub(crate) memory_reserve: Option<MemoryReserve>,
    /// The time since which a partition leader has been unreachable.
    pub(crate) outage_start_time: Option<Instant>,
}

impl<'a, T> RunCoordinator<'a, T> {
    pub(crate) fn coordinate_run(
        &mut self,
        thread_counts: ThreadCounts,
        detects_stalls: bool,
    ) -> Result<RunMeasurements, Error> {
        let timeline = self.timeline;
        self.wait_for_clients()?;
        self.wait_for_scheduled_start()?;
        timeline.start_clock();
        self.wait_until(to_nanos(self.loads[0].cell.warmup))?;
        let has_backlog = self.iter_backlog_loads().next().is_some();
        if has_backlog {
            self.build_backlog()?;
        }
        let meter = self.start_meter()?;
        let backlog_read = has_backlog.then(|| self.drain_backlog()).transpose()?;
        self.inject_outage()?;
        self.wait_until(u64::MAX)?;
        let usage = self.stop_meter(meter)?;
        while self.is_producing() {
            self.sleep_and_check_limits(PHASE_END_POLL_INTERVAL)?;
        }
        let from_start_read = self.read_to_end_offsets()?;
        while !self.task_handles.iter().all(ScopedJoinHandle::is_finished) {
            self.sleep_and_check_limits(PHASE_END_POLL_INTERVAL)?;
        }
        self.sleep_and_check_limits(Duration::ZERO)?;
        let window_ns = timeline.get_window_ns();
        if window_ns.is_empty() {
            return Err(Error::InvalidSettings(LIMIT_BEFORE_WINDOW_MESSAGE.into()));
        }
        // Restart killed nodes, since only a running node deletes the run's partition directories.
        self.runner.broker.map(LocalBroker::restart_killed_nodes).transpose()?;
        Ok(RunMeasurements {
            start_time_unix_ms: timeline.wait_for_start().unix_ms,
            window_ns,
            is_window_truncated: timeline.is_window_truncated.load(Relaxed),
            usage,
            thread_counts,
            catch_up_read: from_start_read.or(backlog_read),
            stalls_ns: detects_stalls.then(|| timeline.stall_log.read_stalls(<[_]>::to_vec)),
            is_busy_polling: timeline.busy_poll_ns.load(Relaxed) > 0,
        })
    }

    /// Waits until every producer has started and every consumer group is stable.
    fn wait_for_clients(&mut self) -> Result<(), Error> {
        let start_time = Instant::now();
        while !self.loads.iter().all(|load| {
            load.starting_producer_count.load(SeqCst) == 0
                && load.subscriptions.iter().all(Subscription::is_stable)
        }) {
            if start_time.elapsed() > CLIENT_STARTUP_TIMEOUT {
                return Err(Error::ClientFailed(format!(
                    "a producer did not start, or a consumer group was not stable, within \
                     {CLIENT_STARTUP_TIMEOUT:?}"
                )));
            }
            self.sleep_and_check_limits(MONITOR_INTERVAL)?;
        }
        Ok(())
    }

    fn wait_for_scheduled_start(&mut self) -> Result<(), Error> {
        let Some(start_time) = self.runner.scheduled_start_time else { return Ok(()) };
        if let Ok(delay) = start_time.elapsed() {
            return Err(Error::InvalidSettings(format!(
                "the run's scheduled start time passed {delay:.1?} ago; use a later --start-at or \
                 a longer --gap"
            )));
        }
        while let Ok(remaining_time) = start_time.duration_since(SystemTime::now()) {
            self.sleep_and_check_limits(remaining_time.min(MONITOR_INTERVAL))?;
        }
        Ok(())
    }

    /// Publishes the end offsets, and waits until all consumers have reached them. Returns the
    /// record count and resource usage of the loads that read from the log start, if there are any.
    fn read_to_end_offsets(&mut self) -> Result<Option<(u64, ResourceUsage)>, Error> {
        let loads = self.loads;
        let end_offsets = loads
            .iter()
            .map(|load| self.wait_for_end_offsets(load))
            .collect::<Result<Vec<_>, _>>()?;
        let from_start_loads = Vec::from_iter(loads.iter().filter(|load| {
            load.load.read_mode == ReadMode::FromStart && load.cell.consumer.fan_out > 0
        }));
        from_start_loads.iter().try_for_each(|load| self.evict_page_cache(load))?;
        let meter = self.start_meter()?;
        for (load, end_offsets) in loads.iter().zip(end_offsets) {
            load.end_offsets.get_or_init(|| end_offsets);
        }
        while loads.iter().any(LoadState::is_consuming) {
            self.sleep_and_check_limits(PHASE_END_POLL_INTERVAL)?;
        }
        let record_count =
            from_start_loads.iter().map(|load| load.received_record_count.load(Relaxed)).sum();
        (!from_start_loads.is_empty())
            .then(|| Ok((record_count, self.stop_meter(meter)?)))
            .transpose()
    }

    fn inject_outage(&mut self) -> Result<(), Error> {
        let (Some(outage), Some(broker)) = (self.runner.outage, self.runner.broker) else {
            return Ok(());
        };
        let window_start_ns = self.timeline.get_window_ns().start;
        self.wait_until(window_start_ns + outage.kill_at_ms * 1_000_000)?;
        let LoadState { topics, cell, .. } = self.loads[0];
        let routes =
            self.runner.cluster_admin.fetch_routes(&topics.topic_names, cell.partitions)?;
        let port = routes.leader_nodes[routes.leader_indexes[0]].endpoint.address.port();
        broker.kill_node(
            broker
                .addresses()
                .iter()
                .position(|address| address.port == port)
                .expect("the partition leader is a locally started node"),
        )?;
        if let Some(restart_at_ms) = outage.restart_at_ms {
            self.wait_until(window_start_ns + restart_at_ms * 1_000_000)?;
            broker.restart_killed_nodes()?;
        }
        Ok(())
    }

    fn start_meter(&self) -> Result<PhaseMeter<'a>, Error> {
        Ok(PhaseMeter {
            usage_meter: UsageMeter::start(self.runner.list_generator_pids(), self.runner.broker)?,
            start_busy_poll_ns: self.timeline.busy_poll_ns.load(Relaxed),
        })
    }

    fn stop_meter(
        &self,
        PhaseMeter { usage_meter, start_busy_poll_ns }: PhaseMeter<'a>,
    ) -> Result<ResourceUsage, Error> {
        let busy_poll_s =
            (self.timeline.busy_poll_ns.load(Relaxed) - start_busy_poll_ns) as f64 / 1e9;
        let usage = usage_meter.stop()?;
        Ok(ResourceUsage {
            generator_cpu_s: (usage.generator_cpu_s - busy_poll_s).max(0.0),
            ..usage
        })
    }

    fn evict_page_cache(&self, load: &LoadState<'_>) -> Result<(), Error> {
        let broker = self.runner.broker.filter(|_| load.cell.consumer.cold);
        Ok(broker.map_or(Ok(()), |broker| {
            broker.evict_page_cache(&format!("{}-", load.topics.name_prefix))
        })?)
    }

    fn is_producing(&self) -> bool {
        self.loads.iter().any(LoadState::is_producing)
    }

    fn iter_backlog_loads(&self) -> impl Iterator<Item = &'a LoadState<'a>> + use<'a, T> {
        self.loads.iter().filter(|load| load.cell.consumer.backlog_bytes > 0)
    }

    /// Pauses the consumers until the backlog reaches `backlog_bytes`, then opens the measurement
    /// window.
    fn build_backlog(&mut self) -> Result<(), Error> {
        self.iter_backlog_loads().for_each(|load| load.are_consumers_paused.store(true, Relaxed));
        for load in self.iter_backlog_loads() {
            let consumer = &load.cell.consumer;
            let target_lag =
                consumer.backlog_bytes / load.cell.record_size as u64 * consumer.fan_out as u64;
            while load.get_consumer_lag() < target_lag && load.is_producing() {
                self.sleep_and_check_limits(MONITOR_INTERVAL)?;
            }
        }
        self.iter_backlog_loads().try_for_each(|load| self.evict_page_cache(load))?;
        self.timeline.window_start_ns.store(self.timeline.get_elapsed_ns(), Relaxed);
        Ok(())
    }

    /// Resumes the consumers and waits until the backlog is drained, then sets `window_end_ns` to
    /// `duration` later. Returns the received record count and the resource usage while draining.
    fn drain_backlog(&mut self) -> Result<(u64, ResourceUsage), Error> {
        let timeline = self.timeline;
        let loads = Vec::from_iter(self.iter_backlog_loads());
        let get_lag = || loads.iter().map(|load| load.get_consumer_lag()).sum::<u64>();
        let get_received_count =
            || loads.iter().map(|load| load.received_record_count.load(Relaxed)).sum::<u64>();
        let meter = self.start_meter()?;
        let initial_lag = get_lag();
        let start_received_count = get_received_count();
        loads.iter().for_each(|load| load.are_consumers_paused.store(false, Relaxed));
        let mut is_lag_bounded = true;
        // The number of records produced in one `MONITOR_INTERVAL` is a lower bound on the lag
        // threshold, because the number can exceed `BACKLOG_DRAINED_FRACTION` of `initial_lag`.
        let estimate_in_flight_count = || {
            get_received_count() as f64
                * (MONITOR_INTERVAL.as_nanos() as f64 / timeline.get_elapsed_ns() as f64)
        };
        while get_lag() as f64
            > (initial_lag as f64 * BACKLOG_DRAINED_FRACTION).max(estimate_in_flight_count())
            && self.is_producing()
            && is_lag_bounded
        {
            self.sleep_and_check_limits(MONITOR_INTERVAL / 5)?;
            is_lag_bounded = get_lag() < 3 * initial_lag;
        }
        let window_end_ns = timeline.get_elapsed_ns() + to_nanos(self.loads[0].cell.duration);
        timeline.window_end_ns.fetch_min(window_end_ns, Relaxed);
        if !is_lag_bounded {
            return Err(Error::RequestRejected(
                "the backlog tripled while consumers were draining it; lower --rate".into(),
            ));
        }
        Ok((get_received_count() - start_received_count, self.stop_meter(meter)?))
    }

    /// Waits until `target_time_ns` or `window_end_ns` is reached, or all producers have stopped.
    fn wait_until(&mut self, target_time_ns: u64) -> Result<(), Error> {
        loop {
            let deadline_ns = target_time_ns.min(self.timeline.get_window_ns().end);
            let remaining_time =
                Duration::from_nanos(deadline_ns.saturating_sub(self.timeline.get_elapsed_ns()));
            if remaining_time.is_zero() || !self.is_producing() {
                return Ok(());
            }
            self.sleep_and_check_limits(remaining_time.min(MONITOR_INTERVAL))?;
        }
    }

    /// Ends the window if a load has reached `volume_bytes`, or all loads `log_bytes_max`.
    fn enforce_byte_limits(&self, now_ns: u64) -> Result<(), Error> {
        let timeline = self.timeline;
        let mut written_bytes = 0;
        for load in self.loads {
            let batch_bytes = load.total_batch_bytes.load(Relaxed);
            if load.cell.volume_bytes.is_some_and(|volume_bytes| batch_bytes >= volume_bytes) {
                timeline.window_end_ns.fetch_min(now_ns, Relaxed);
            }
            written_bytes += batch_bytes * self.runner.get_replica_count(load.cell);
        }
        let cells = self.loads.iter().map(|load| load.cell);
        if self.runner.is_disk_limit_reached(cells, self.topic_prefix, written_bytes) {
            timeline.is_disk_limit_reached.store(true, Relaxed);
            let is_truncated = timeline.window_end_ns.fetch_min(now_ns, Relaxed) > now_ns;
            timeline.is_window_truncated.fetch_or(is_truncated, Relaxed);
        }
        Ok(self
            .memory_reserve
            .iter()
            .try_for_each(|reserve| reserve.release_pages(written_bytes))?)
    }

    /// Warns when a partition leader becomes unreachable, and fails once the outage timeout has
    /// elapsed. An injected outage is exempt.
    fn check_leaders(&mut self) -> Result<(), Error> {
        let leader_failure = self.loads.iter().find_map(|load| {
            load.leader_failure.lock().unwrap_or_else(PoisonError::into_inner).clone()
        });
        let Some(reason) = leader_failure.filter(|_| self.runner.outage.is_none()) else {
            self.outage_start_time = None;
            return Ok(());
        };
        let timeout = self.loads[0]
            .cell
            .outage_timeout_ms
            .map_or(DEFAULT_OUTAGE_TIMEOUT, Duration::from_millis);
        let start_time = self.outage_start_time.get_or_insert_with(|| {
            let message = format!("{reason}; the run fails unless a leader is reachable within {timeout:?} (outage-timeout)");
            self.listener.report_warning(&message);
            Instant::now()
        });
        if start_time.elapsed() < timeout { Ok(()) } else { Err(Error::ClusterUnreachable(reason)) }
    }

    /// Sleeps for `duration`, then enforces the byte limits. Fails if the broker, the driver or a
    /// task has failed, or `listener` requests a stop.
    fn sleep_and_check_limits(&mut self, duration: Duration) -> Result<(), Error> {
        thread::sleep(duration);
        let now_ns = self.timeline.get_elapsed_ns();
        self.enforce_byte_limits(now_ns)?;
        if self.timeline.get_window_ns().start < now_ns && self.listener.should_end_window() {
            self.timeline.window_end_ns.fetch_min(now_ns, Relaxed);
        }
        self.runner.broker.map(LocalBroker::check_nodes_running).transpose()?;
        self.runner.driver.as_ref().map(|driver| driver.process.check_running()).transpose()?;
        self.check_leaders()?;
        let finished_count = self.task_handles.iter().filter(|handle| handle.is_finished()).count();
        if let Some(error) =
            self.outcomes.first_error.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            return Err(error);
        }
        // A task that finished without an outcome has panicked, which `join` propagates.
        let has_task_panicked = finished_count > self.outcomes.success_count.load(SeqCst);
        let cell = self.loads[0].cell;
        let progress_fraction = now_ns as f64 / to_nanos(cell.warmup + cell.duration) as f64;
        (self.listener.should_continue(progress_fraction.min(1.0)) && !has_task_panicked)
            .then_some(())
            .ok_or(Error::Interrupted)
    }

    /// Returns the end offset of each partition of `load`, once the sum of the offsets reaches the
    /// delivered record count or has not advanced for `END_OFFSET_STALL_TIMEOUT`.
    fn wait_for_end_offsets(&mut self, load: &LoadState<'_>) -> Result<Vec<i64>, Error> {
        let delivered_count = load.delivered_record_count.load(SeqCst);
        let cluster_admin = self.runner.cluster_admin.with_max_timeout(BACKGROUND_REQUEST_TIMEOUT);
        let mut last_offset_sum = -1;
        let mut last_progress_time = Instant::now();
        loop {
            let end_offsets =
                cluster_admin.fetch_end_offsets(&load.topics.topic_names, &load.routes.load());
            let stall_duration = last_progress_time.elapsed();
            match end_offsets.as_ref().map(|end_offsets| end_offsets.iter().sum::<i64>()) {
                Ok(offset_sum) if offset_sum >= delivered_count as i64 => return end_offsets,
                Ok(offset_sum) if offset_sum > last_offset_sum => {
                    last_offset_sum = offset_sum;
                    last_progress_time = Instant::now();
                }
                Ok(_) if stall_duration > END_OFFSET_STALL_TIMEOUT => return end_offsets,
                Ok(_) => {}
                Err(_)
                    if stall_duration
                        > load.cell.producer.request_timeout.max(END_OFFSET_STALL_TIMEOUT) =>
                {
                    return end_offsets;
                }
                Err(_) => load.are_routes_stale.store(true, Relaxed),
            }
            self.sleep_and_check_limits(MONITOR_INTERVAL / 5)?;
        }
    }
}
