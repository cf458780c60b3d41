//! Executes one run: creates its topics, starts and joins the generator threads, and deletes the
//! topics.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use uringlog_io::cores;

use crate::cluster::{ProducerIdentity, RoutingTable};
use crate::cluster_monitor::monitor_cluster;
use crate::driver::DriverClients;
use crate::group_member::GroupMember;
use crate::local::set_thread_affinity;
use crate::log_sample::LogSample;
use crate::results::RunMeasurements;
use crate::run_coordinator::{RunCoordinator, TaskOutcomes};
use crate::runner::{BACKGROUND_REQUEST_TIMEOUT, MONITOR_INTERVAL};
use crate::stalls::StallLog;
use crate::stats::{ClientTask, WorkerStats};
use crate::timeline::{RunTimeline, to_nanos};
use crate::worker::{assign_clients, run_worker};
use crate::worker_context::{LoadState, RunTopics};
use crate::{
    BenchmarkRunner, CellConfig, Error, LoadSpec, LocalBroker, PayloadGenerator, ProgressListener,
    Rate, ReadMode, RunResult, meter,
};

/// The maximum time to wait for a locally started broker to remove a run's files.
const TOPIC_DELETION_TIMEOUT: Duration = Duration::from_secs(120);

/// One load of a run, whose topics exist.
pub(crate) struct PreparedLoad<'a> {
    pub(crate) cell: &'a CellConfig,
    pub(crate) load: LoadSpec,
    pub(crate) topics: &'a RunTopics,
    pub(crate) routes: RoutingTable,
    payload_generator: PayloadGenerator,
}

/// The clients of one load, before their threads start.
enum LoadClients {
    /// uringlog's own clients, with the identity of each idempotent producer.
    Generator(Vec<ProducerIdentity>),
    Driver(DriverClients),
}

/// Unblocks and stops all threads of a run on drop, so also after a panic.
struct StopGuard<'a> {
    timeline: &'a RunTimeline,
    clients: &'a [LoadClients],
}

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.timeline.stop_run();
        for clients in self.clients {
            if let LoadClients::Driver(clients) = clients {
                clients.shut_down_connections();
            }
        }
    }
}

impl BenchmarkRunner<'_> {
    /// Performs one run of `cell` under `load`, on new topics that are deleted after the run.
    pub fn run_cell(
        &self,
        cell: &CellConfig,
        load: LoadSpec,
        listener: &mut dyn ProgressListener,
    ) -> Result<RunResult, Error> {
        self.run_concurrent_loads(&[(cell, load)], listener)
    }

    /// Performs one run in which each of `loads` has its own topics and clients. All loads use the
    /// warm-up and the measurement window of the first.
    pub fn run_concurrent_loads(
        &self,
        loads: &[(&CellConfig, LoadSpec)],
        listener: &mut dyn ProgressListener,
    ) -> Result<RunResult, Error> {
        self.run_with_temporary_topics(loads, listener, |topic_prefix, loads, listener| {
            self.run_clients(topic_prefix, loads, listener)
        })
    }

    pub(crate) fn run_with_temporary_topics(
        &self,
        loads: &[(&CellConfig, LoadSpec)],
        listener: &mut dyn ProgressListener,
        run_workload: impl FnOnce(
            &str,
            &[PreparedLoad<'_>],
            &mut dyn ProgressListener,
        ) -> Result<RunResult, Error>,
    ) -> Result<RunResult, Error> {
        loads
            .iter()
            .try_for_each(|(cell, _)| cell.validate().and_then(|()| cell.validate_scale()))?;
        let topic_prefix = format!("uringlog-bench-{:016x}", fastrand::u64(..));
        let load_topics =
            Vec::from_iter(loads.iter().enumerate().map(|(load_index, (cell, _))| {
                let name_prefix = format!("{topic_prefix}-l{load_index}");
                let topic_names =
                    (0..cell.topics).map(|index| format!("{name_prefix}-t{index}")).collect();
                RunTopics { name_prefix, topic_names }
            }));
        let topic_pattern = format!("{topic_prefix}-*");
        listener.set_active_topics(Some(&topic_pattern));
        self.broker.into_iter().flat_map(LocalBroker::pids).for_each(meter::reset_peak_rss);
        let prepared_loads = loads
            .iter()
            .zip(&load_topics)
            .map(|(&(cell, load), topics)| self.prepare_load(cell, load, topics));
        let run_result = prepared_loads.collect::<Result<Vec<_>, _>>().and_then(|prepared_loads| {
            self.list_generator_pids().into_iter().for_each(meter::reset_peak_rss);
            run_workload(&topic_prefix, &prepared_loads, listener)
        });
        if let (Err(_), Some(driver)) = (&run_result, &self.driver) {
            // A producer that is still flushing would create its topic again.
            driver.process.kill_process();
        }
        let deletion_result = match &run_result {
            // The broker's directory is removed with the broker.
            Err(Error::BrokerFailed(_)) => Ok(()),
            Err(Error::ClusterUnreachable(reason)) => {
                Err(Error::ClusterUnreachable(reason.clone()))
            }
            _ => load_topics
                .iter()
                .try_for_each(|topics| self.cluster_admin.delete_topics(&topics.topic_names))
                .and_then(|()| self.wait_for_topic_deletion(&topic_prefix)),
        };
        listener.set_active_topics(None);
        // If both `run_result` and `deletion_result` are `Error::Unauthorized`, no topic was
        // created, so the deletion error is not reported.
        let is_unauthorized = matches!(
            (&run_result, &deletion_result),
            (Err(Error::Unauthorized(_)), Err(Error::Unauthorized(_)))
        );
        let cleanup_error = deletion_result
            .err()
            .filter(|_| !is_unauthorized)
            .map(|error| format!("failed to delete topic {topic_pattern}: {error}"));
        let mut run_result = run_result.inspect_err(|_| {
            cleanup_error
                .iter()
                .filter(|_| self.broker.is_none())
                .for_each(|cleanup_error| listener.report_warning(cleanup_error))
        })?;
        run_result.errors.extend(cleanup_error);
        Ok(run_result)
    }

    fn prepare_load<'a>(
        &self,
        cell: &'a CellConfig,
        load: LoadSpec,
        topics: &'a RunTopics,
    ) -> Result<PreparedLoad<'a>, Error> {
        let payload_generator = PayloadGenerator::from_cell(cell)?;
        let max_record_bytes = payload_generator.compute_max_record_bytes();
        self.cluster_admin.create_topics(&topics.topic_names, cell, max_record_bytes)?;
        let routes = self.cluster_admin.wait_for_routes(&topics.topic_names, cell.partitions)?;
        Ok(PreparedLoad { cell, load, topics, routes, payload_generator })
    }

    /// Waits up to `TOPIC_DELETION_TIMEOUT` for the partition directories with `topic_prefix` to be
    /// removed, so that the removal does not affect the next run.
    fn wait_for_topic_deletion(&self, topic_prefix: &str) -> Result<(), Error> {
        let start_time = Instant::now();
        while let Some(broker) = self.broker
            && !broker.list_partition_directories(topic_prefix)?.is_empty()
            && start_time.elapsed() < TOPIC_DELETION_TIMEOUT
        {
            broker.check_nodes_running()?;
            thread::sleep(MONITOR_INTERVAL);
        }
        Ok(())
    }

    pub(crate) fn list_generator_pids(&self) -> Vec<Pid> {
        [Pid::this()]
            .into_iter()
            .chain(self.driver.as_ref().map(|driver| driver.process.pid()))
            .collect()
    }

    fn create_clients(&self, shared_state: &LoadState<'_>) -> Result<LoadClients, Error> {
        let LoadState { cell, topics, .. } = *shared_state;
        match &self.driver {
            Some(driver) => DriverClients::create(driver, shared_state).map(LoadClients::Driver),
            None => self
                .cluster_admin
                .init_producers(cell, &topics.name_prefix)
                .map(LoadClients::Generator),
        }
    }

    /// Builds the tasks of uringlog's own clients for `shared_state`. Also returns the number of
    /// threads that are active in the measurement window. The threads take the cores after those of
    /// the `previous_thread_count` threads of other loads.
    fn build_generator_tasks<'a>(
        &self,
        shared_state: &'a LoadState<'a>,
        identities: &[ProducerIdentity],
        is_only_load: bool,
        previous_thread_count: usize,
    ) -> (Vec<ClientTask<'a>>, usize) {
        let LoadState { cell, load, .. } = *shared_state;
        let assignments = assign_clients(cell, load, self.cores.len(), identities);
        let active_assignments = assignments.iter().filter(|assignment| {
            !assignment.producer_assignments.is_empty() || load.read_mode == ReadMode::Tail
        });
        let active_thread_count = active_assignments.count();
        shared_state.producing_thread_count.store(assignments.len() as u64, SeqCst);
        shared_state.consuming_thread_count.store(assignments.len() as u64, SeqCst);
        let is_pinned = self.get_shared_core_count().is_none_or(|core_count| core_count == 1);
        let backend = self.backend;
        let mut tasks = Vec::<ClientTask<'a>>::new();
        for (assignment, &core_index) in
            assignments.into_iter().zip(self.cores.iter().cycle().skip(previous_thread_count))
        {
            let is_busy_polling =
                is_only_load && self.can_busy_poll(core_index, active_thread_count);
            tasks.push(Box::new(move || {
                if is_pinned {
                    cores::pin_current_thread(core_index)?;
                }
                Ok(run_worker(shared_state, backend, is_busy_polling, assignment)?)
            }));
        }
        let cluster_admin = self.cluster_admin.with_max_timeout(BACKGROUND_REQUEST_TIMEOUT);
        for subscription in &shared_state.subscriptions {
            for assignment in &subscription.members {
                let cluster = cluster_admin.create_cluster_client();
                let member = GroupMember { shared_state, subscription, assignment, cluster };
                tasks.push(Box::new(|| {
                    member.run_until_finished().map(|()| WorkerStats::default())
                }));
            }
        }
        (tasks, active_thread_count)
    }

    fn run_clients(
        &self,
        topic_prefix: &str,
        prepared_loads: &[PreparedLoad<'_>],
        listener: &mut dyn ProgressListener,
    ) -> Result<RunResult, Error> {
        let first_cell = prepared_loads[0].cell;
        // With a backlog, `RunCoordinator` sets the window once the backlog exists.
        let has_backlog = prepared_loads.iter().any(|load| load.cell.consumer.backlog_bytes > 0);
        let timeline = RunTimeline::new(match has_backlog {
            true => u64::MAX / 2..u64::MAX / 2,
            false => to_nanos(first_cell.warmup)..to_nanos(first_cell.warmup + first_cell.duration),
        });
        let loads = Vec::from_iter(prepared_loads.iter().map(|prepared_load| {
            let PreparedLoad { cell, load, topics, routes, payload_generator } = prepared_load;
            LoadState::new(cell, *load, topics, routes.clone(), payload_generator, &timeline)
        }));
        let clients =
            loads.iter().map(|load| self.create_clients(load)).collect::<Result<Vec<_>, _>>()?;
        let (measurements, load_stats) =
            self.run_tasks(topic_prefix, &loads, &clients, listener)?;
        let mut results = Vec::new();
        for (shared_state, mut stats) in loads.iter().zip(load_stats) {
            if self.driver.is_some() {
                LogSample::fetch_sample(&self.cluster_admin, shared_state)?
                    .extrapolate_batch_stats(&mut stats);
            }
            self.verify_committed_offsets(shared_state, &mut stats)?;
            stats.stored_record_count =
                shared_state.end_offsets.get().into_iter().flatten().sum::<i64>() as u64;
            results.push(RunResult::new(
                shared_state.cell,
                shared_state.load,
                stats,
                &measurements,
            ));
        }
        let group_ids =
            loads.iter().flat_map(|load| &load.subscriptions).map(|group| &*group.group_id);
        self.cluster_admin.delete_groups(group_ids);
        Ok(RunResult::combine_loads(results))
    }

    /// Runs the threads of `clients` to completion, and returns the statistics of each of `loads`.
    fn run_tasks<'a>(
        &self,
        topic_prefix: &str,
        loads: &'a [LoadState<'a>],
        clients: &'a [LoadClients],
        listener: &mut dyn ProgressListener,
    ) -> Result<(RunMeasurements, Vec<WorkerStats>), Error> {
        let timeline = loads[0].timeline;
        let memory_reserve = self.allocate_memory_reserve()?;
        let monitor_admin = &self.cluster_admin.with_max_timeout(BACKGROUND_REQUEST_TIMEOUT);
        let outcomes = &TaskOutcomes::default();
        let generator_cores = &self.cores[..];
        let detects_stalls =
            loads.iter().any(|load| load.load.rate != Rate::Max) && StallLog::is_supported();
        thread::scope(|scope| {
            let stop_guard = StopGuard { timeline, clients };
            let mut task_handles = Vec::new();
            let mut monitor_handles = Vec::new();
            let mut active_thread_count = 0;
            for (load_index, (shared_state, clients)) in loads.iter().zip(clients).enumerate() {
                let (identities, (tasks, thread_count)) = match clients {
                    LoadClients::Generator(identities) => (
                        &identities[..],
                        self.build_generator_tasks(
                            shared_state,
                            identities,
                            loads.len() == 1,
                            active_thread_count,
                        ),
                    ),
                    LoadClients::Driver(clients) => {
                        (&[][..], (clients.build_tasks(shared_state), generator_cores.len()))
                    }
                };
                active_thread_count += thread_count;
                task_handles.extend(tasks.into_iter().map(|task| {
                    scope.spawn(move || {
                        let result = set_thread_affinity(generator_cores)
                            .map_err(Error::from)
                            .and_then(|()| task());
                        (load_index, outcomes.record_outcome(result))
                    })
                }));
                monitor_handles.push(
                    scope.spawn(move || monitor_cluster(monitor_admin, shared_state, identities)),
                );
            }
            for core_index in self.list_used_cores().into_iter().filter(|_| detects_stalls) {
                scope.spawn(move || {
                    timeline.wait_for_start();
                    let get_time_ns =
                        || (!timeline.is_stopped()).then(|| timeline.get_elapsed_ns());
                    if let Err(error) = timeline.stall_log.detect_stalls(core_index, get_time_ns) {
                        outcomes.record_error(error.into());
                    }
                });
            }
            let thread_counts =
                self.compute_thread_counts(loads.iter().map(|load| load.cell), active_thread_count);
            let measurements = RunCoordinator {
                runner: self,
                timeline,
                loads,
                topic_prefix,
                listener,
                task_handles: &task_handles,
                outcomes,
                memory_reserve,
                outage_start_time: None,
            }
            .coordinate_run(thread_counts, detects_stalls);
            drop(stop_guard);
            monitor_handles.iter().for_each(|handle| handle.thread().unpark());
            let mut load_stats = vec![WorkerStats::default(); loads.len()];
            for handle in task_handles {
                let (load_index, stats) =
                    handle.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload));
                load_stats[load_index].merge(stats);
            }
            Ok((measurements?, load_stats))
        })
    }

    /// Records an error in `stats` for each group that has not committed every record that it
    /// consumed.
    fn verify_committed_offsets(
        &self,
        shared_state: &LoadState<'_>,
        stats: &mut WorkerStats,
    ) -> Result<(), Error> {
        let auto_commit = shared_state.cell.consumer_config.get("enable.auto.commit");
        if auto_commit.is_some_and(|value| value.eq_ignore_ascii_case("false")) {
            return Ok(());
        }
        let mut cluster = self.cluster_admin.create_cluster_client();
        for subscription in &shared_state.subscriptions {
            let group_id = &subscription.group_id;
            let topic_name = &shared_state.topics.topic_names[subscription.topic_index];
            let committed_offsets = cluster.fetch_committed_offsets(group_id)?;
            for partition in 0..shared_state.cell.partitions {
                let consumed_offset = subscription.get_consumed_offset(partition);
                let committed_offset = committed_offsets
                    .get(&(topic_name.clone(), partition as i32))
                    .copied()
                    .unwrap_or(0);
                if committed_offset < consumed_offset {
                    stats.record_error(format!(
                        "group {group_id} consumed partition {partition} up to offset \
                         {consumed_offset}, but its committed offset is {committed_offset}"
                    ));
                }
            }
        }
        Ok(())
    }
}
